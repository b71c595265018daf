"""Works on all of a study's hosts in parallel, and always releases them."""

import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Self

from pertoken.deploy.placement import DoesNotFit
from pertoken.errors import HostError, InputError, PertokenError
from pertoken.progress import ProgressListener
from pertoken.spec.study import Study
from pertoken.study.host_session import HostSession

Work = Callable[[HostSession], object]


class HostPool:
    def __init__(
        self,
        study: Study,
        listener: ProgressListener,
        tick: Callable[[], None] = lambda: None,
        results: Path | None = None,
    ) -> None:
        """`tick` is called several times a second while the hosts are working."""
        self.study, self.listener, self._tick = study, listener, tick
        self.stop = threading.Event()
        self.interrupted = False
        # Why a host dropped out, by its name.
        self.failures: dict[str, str] = {}
        self.hosts = [
            HostSession(study, name, listener, self.stop, results) for name in study.used_hosts
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._tick = lambda: None
        if kind is KeyboardInterrupt:
            self.stop.set()
        # After a second Ctrl-C, do not wait. The agents and reapers finish by themselves.
        wait = not (self.interrupted and kind is KeyboardInterrupt)
        self._in_parallel(self.hosts, HostSession.close, wait=wait)

    def open(self) -> None:
        """Check every host before any download starts.

        Other hosts would be billed while a queued host waits, so beside them it is only connected
        to here. A host with `acquire` is not rented yet. `open_late` then opens both kinds.
        """

        def check(host: HostSession) -> None:
            if host.spec.acquire:
                host.check_before_renting()
            elif host.backend.queued and len(self.hosts) > 1:
                host.rent()
                host.connect()
            else:
                host.open()

        self.each(check)
        self._check_fits()

    def open_late(self, host: HostSession) -> None:
        """Open a host while the others work. A mistake that shows here must not stop them."""
        try:
            host.open()
        except InputError as error:
            raise HostError(str(error)) from None
        for at, fit in host.fits.items():
            experiment = self.study.experiments[at]
            if isinstance(fit, DoesNotFit):
                host.progress.note(f"skipping {experiment.label}: {fit}")
                if experiment.hosts == (host.name,):
                    self.failures[host.name] = f"{experiment.place}: {experiment.label}: {fit}"

    def preview(self) -> None:
        """Assign the deployments to the hosts, without installing or allocating anything."""
        self.each(HostSession.preview)
        self._check_fits()
        if self.interrupted:
            raise KeyboardInterrupt

    def each(self, work: Work) -> None:
        """Do this on every host that has not failed."""
        self._in_parallel([host for host in self.hosts if host.name not in self.failures], work)

    def finish(self, work: Work) -> None:
        """Like `each`, but no host, not even one that has failed, waits for the others to close."""

        def work_and_close(host: HostSession) -> None:
            with closing(host):
                if host.name not in self.failures:
                    work(host)
            host.progress.phase("done")

        self._in_parallel(self.hosts, work_and_close)

    def _in_parallel(self, hosts: list[HostSession], work: Work, *, wait: bool = True) -> None:
        """A host's own failure ends only its work. Bad input or a bug ends everyone's."""
        errors: list[Exception] = []

        def guarded(host: HostSession, ended: threading.Event) -> None:
            try:
                work(host)
            except Exception as error:
                if isinstance(error, InputError) or not isinstance(error, PertokenError):
                    errors.append(error)
                    self.stop.set()
                else:
                    self.failures[host.name] = str(error)
                    host.progress.note(str(error))
            finally:
                ended.set()

        # An interrupted Thread.join can mark a running thread as finished, so events are used.
        endings = [threading.Event() for _ in hosts]
        for pair in zip(hosts, endings, strict=True):
            threading.Thread(target=guarded, args=pair, daemon=True).start()
        for ended in endings if wait else ():
            self._wait(ended)
        if errors:
            raise errors[0]

    def _wait(self, ended: threading.Event) -> None:
        while not ended.is_set():
            try:
                while not ended.wait(0.2):
                    self._tick()
            except KeyboardInterrupt:
                if self.interrupted:
                    for host in self.hosts:
                        host.rental.leave()
                    raise
                self.interrupted = True
                self.stop.set()
                self.listener.note("interrupted; stopping the servers")

    def _check_fits(self) -> None:
        """A deployment is skipped on a host that is too small, and refused if all of them are."""
        if self.stop.is_set():
            return
        for at, experiment in enumerate(self.study.experiments):
            asked = [host for host in self.hosts if host.name in experiment.hosts]
            small = [host for host in asked if isinstance(host.fits.get(at), DoesNotFit)]
            if small == asked:
                reasons = "; ".join(f"on {host.name}, {host.fits[at]}" for host in small)
                raise InputError(f"{experiment.place}: {experiment.label} fits no host: {reasons}")
            for host in small:
                host.progress.note(f"skipping {experiment.label}: {host.fits[at]}")
