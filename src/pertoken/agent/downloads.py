"""The agent's model downloads: the one that is needed now, and the next one in the background."""

from collections.abc import Callable

from pertoken import engines
from pertoken.agent.channel import Channel
from pertoken.deploy import models
from pertoken.deploy.prefetch import BackgroundDownload
from pertoken.engines.base import Engine
from pertoken.errors import ServerError
from pertoken.observe import timeouts
from pertoken.spec.deployment import Deployment

_POLL_SECONDS = 0.02


class Downloads:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._background: BackgroundDownload | None = None

    def fetch(self, engine: Engine) -> models.FetchedModel:
        """Fetch in a thread that can be abandoned, since a download cannot be cancelled."""
        if background := self._unfinished(engine):
            self._channel.progress(f"finishing the download of {engine.repository}")
            background.resume()
            self._wait_until(lambda: background.ended)
        outcome = timeouts.in_thread(models.fetch, engine, self._channel.progress)
        self._wait_until(outcome.done)
        return outcome.result()

    def prefetch(self, deployment: Deployment) -> None:
        if background := self._unfinished(engines.of(deployment)):
            background.resume()
        else:
            self.close()
            self._background = BackgroundDownload(deployment)

    def pause(self) -> None:
        if self._background:
            self._background.pause()

    def close(self) -> None:
        if self._background:
            self._background.close()

    def _unfinished(self, engine: Engine) -> BackgroundDownload | None:
        found = self._background
        is_its_own = found and found.repository == engine.repository and not found.ended
        return found if is_its_own else None

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if (self._channel.stop.wait(_POLL_SECONDS) or self._channel.lost) and not condition():
                raise ServerError("interrupted while the model was being fetched")
