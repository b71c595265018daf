"""Energy, the engines' counters and findings about the hardware, from a run's samples."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pertoken import catalog
from pertoken.records.finding import Finding
from pertoken.records.run import Run
from pertoken.records.samples import EngineSample, GpuSample, HostSample, Xid
from pertoken.results import faults, grouped, xids
from pertoken.results.request_table import Span

Sample = TypeVar("Sample", EngineSample, GpuSample, HostSample)
EngineCounter = Literal[
    "preemptions",
    "prompt_tokens",
    "computed_tokens",
    "local_hit_tokens",
    "external_hit_tokens",
    "drafts",
    "accepted_tokens",
    "late_seconds",
]

# Energy is not interpolated between two readings that are more seconds apart than this.
_LONGEST_GAP = 10.0
_CAPPED_SHARE = 0.1
_IDLE_BELOW = 0.7
_UNUSED_BELOW = 0.02
_BUSY = 0.9
# The share of the time for which a sped-up simulator may be late.
_MOST_LATE = 0.1
# NVML averages utilization over up to a second, so its first readings include the idle start.
_UTILIZATION_LAG = 1.0
_SHORTEST_IDLE_SPAN = 3.0


class Energy(Struct, frozen=True, kw_only=True):
    """What the run's GPUs drew in the measured span, without the rest of the host."""

    # This uses each GPU's energy counter, or its integrated power if it has no counter.
    joules: float
    mean_watts: float
    counter_joules: float | None
    integrated_joules: float | None
    cards: int


def energy(run: Run, samples: Iterable[GpuSample]) -> Energy | None:
    """The energy is unknown unless every GPU was read from the span's start to its end."""
    span, cards = _measured_span(run), _by(samples, lambda sample: sample.gpu)
    if not span or span.end <= span.start or run.source != "measured":
        return None
    counted = [_counted(card, span) for card in cards.values()]
    integrated = [_integrated(card, span) for card in cards.values()]
    joules = _total([first or second for first, second in zip(counted, integrated, strict=True)])
    if not joules or not _all_cards_among(run, cards):
        return None
    return Energy(
        joules=joules,
        mean_watts=joules / (span.end - span.start),
        counter_joules=_total(counted),
        integrated_joules=_total(integrated),
        cards=len(cards),
    )


def _measured_span(run: Run) -> Span | None:
    """A steady run's window, or else the whole run. Like the samples, it is in wall-clock time."""
    if not (client := run.client):
        return None
    window = client.window
    return Span(window.start, window.end) if window else Span(client.started, client.ended)


def _all_cards_among(run: Run, cards: Iterable[str]) -> bool:
    devices = Counter(gpu.card for machine in run.machines for gpu in machine.gpus)
    return sum(devices[card] or 1 for card in cards) >= sum(g.count or 0 for g in run.used_gpus)


def _total(parts: list[float | None]) -> float | None:
    return None if None in parts else sum(filter(None, parts))


def _counted(card: list[GpuSample], span: Span) -> float | None:
    times, joules = _across(span, [(sample.time, sample.energy_joules) for sample in card])
    if not times or joules != sorted(joules):  # Reloading the driver starts the counter again.
        return None
    if max(times[1] - times[0], times[-1] - times[-2]) > _LONGEST_GAP:
        return None
    before, after = np.interp([span.start, span.end], times, joules)
    return float(after - before) or None


def _integrated(card: list[GpuSample], span: Span) -> float | None:
    times, watts = _across(span, [(sample.time, sample.watts) for sample in card])
    if not times or np.diff(times).max() > _LONGEST_GAP:
        return None
    inside = np.clip(times, span.start, span.end)
    return float(np.trapezoid(np.interp(inside, times, watts), inside))


def _across(
    span: Span, readings: list[tuple[float, float | None]]
) -> tuple[list[float], list[float]]:
    """The readings in the span and the nearest on each side of it, or none if a side has none."""
    known = [(time, value) for time, value in readings if value is not None]
    before = [reading for reading in known if reading[0] <= span.start]
    after = [reading for reading in known if reading[0] >= span.end]
    if not before or not after:
        return [], []
    kept = [before[-1], *known[len(before) : -len(after)], after[0]]
    return [time for time, _ in kept], [value for _, value in kept]


def counter_growth(
    run: Run, samples: Iterable[EngineSample], counter: EngineCounter
) -> dict[str, float] | None:
    """What each replica's counter gained in the measured span, if that is known for all of them."""
    replicas = _by(samples, lambda sample: sample.replica)
    span, steady = _measured_span(run), run.client and run.client.window
    if not span or len(replicas) < max(1, len(run.replicas)):
        return None
    growth = {}
    for name, own in replicas.items():
        edges = [(s.time, getattr(s, counter)) for s in own if s.edge or steady]
        _, values = _across(span, edges)
        if not values or values[-1] < values[0]:
            return None
        growth[name] = values[-1] - values[0]
    return growth


def findings(
    run: Run,
    gpu_samples: Sequence[GpuSample],
    engine_samples: Sequence[EngineSample],
    host_samples: Sequence[HostSample],
) -> list[Finding]:
    found = [*_declared(run), *_kv_exhausted(run, engine_samples)]
    found += _simulator_starved(run, engine_samples, within(run, host_samples))
    cards = _by(gpu_samples, lambda sample: sample.gpu)
    for uuid, card in cards.items():
        name, measured = _name(run, uuid), within(run, card)
        found += _errors(name, card)
        for check in (_throttled, _link, _shared):
            found += check(name, measured)
    # Every GPU's samples list the errors of the NVSwitches that they share.
    found += _xids("", [x for sample in gpu_samples for x in sample.logged_xids if x.switch])
    return [*found, *_idle(run, cards.values(), engine_samples, within(run, host_samples))]


def _declared(run: Run) -> Iterator[Finding]:
    if run.source != "measured":
        return
    seen = [gpu for machine in run.machines for gpu in machine.gpus]
    billed = {g.kind: g.count for g in run.trial.gpus if g.kind and g.kind != "cpu"}
    if billed and not seen:
        yield Finding(
            "hardware-unverified",
            "info",
            f"The hardware is as declared ({_listed(billed)}): no GPU was detected.",
            "Check it on the server, since the cost depends on it.",
        )
    if not seen or not (declared := run.declared_gpus):
        return
    found = Counter(catalog.kind(gpu.name, gpu.mig_profile) for gpu in seen if not gpu.fault)
    # A declared family like "h100" matches all its editions, and fewer GPUs may be declared.
    others = declared.kind and not all(catalog.price_key(kind, [declared.kind]) for kind in found)
    if others or found.total() < (declared.count or 0):
        wanted = _listed({declared.kind: declared.count}) if declared.kind else None
        yield Finding(
            "hardware-mismatch",
            "warning",
            f"The study declares {wanted or f'{declared.count} GPUs'}, but the host has "
            f"{_listed(found)} in working order. The run is billed by what was found.",
            "Correct `gpu` and `gpu_count`, or leave them out to use what is detected.",
        )


def _listed(counts: Mapping[str, int | None]) -> str:
    names = [(f"{n}× " if n else "") + catalog.label(kind) for kind, n in counts.items()]
    return " and ".join(names) or "no GPU"


def _kv_exhausted(run: Run, samples: Sequence[EngineSample]) -> Iterator[Finding]:
    if preemptions := sum((counter_growth(run, samples, "preemptions") or {}).values()):
        peak = max((sample.kv_usage or 0 for sample in within(run, samples)), default=0)
        seen = f" (its use peaked at {peak:.0%})" if peak >= _BUSY else ""
        yield Finding(
            "kv-exhausted",
            "warning",
            f"The KV cache ran out{seen}. Requests preempted and computed again: "
            f"{preemptions:,.0f}.",
            "Lower the concurrency, or make room: more tensor parallel, or --kv-cache-dtype fp8.",
        )


def _simulator_starved(
    run: Run, engines: Sequence[EngineSample], hosts: list[HostSample]
) -> Iterator[Finding]:
    """Any wait for a core is multiplied by the simulator's speed-up."""
    if run.engine.speed_up == 1 or not (span := _measured_span(run)):
        return
    # A simulator that does not count its lateness is judged by the cores' load.
    starved = any((sample.cpu_share or 0) >= _BUSY for sample in hosts)
    if late := counter_growth(run, engines, "late_seconds"):
        starved = max(late.values()) > _MOST_LATE * span.seconds
    if starved:
        yield Finding(
            "client-bound",
            "warning",
            f"This machine could not keep up with {run.engine.speed_up:g} times real speed, so "
            "the simulated figures are too slow.",
            "Lower --speed-up.",
        )


def _xids(name: str, seen: list[Xid]) -> Iterator[Finding]:
    for xid in xids.to_report(sorted(dict.fromkeys(seen), key=lambda xid: xid.code)):
        yield xids.finding(name, xid, "during the run")


def _errors(name: str, card: list[GpuSample]) -> Iterator[Finding]:
    logged = [replace(x, address=None) for s in card for x in s.logged_xids if not x.switch]
    yield from _xids(name, [*logged, *(Xid(None, code) for s in card for code in s.xids)])
    if any(sample.lost for sample in card):
        message = f"{name} stopped answering during the run."
        yield Finding("gpu-unreachable", "invalid", message, "Run `pertoken doctor` on its host.")


def _throttled(name: str, card: list[GpuSample]) -> Iterator[Finding]:
    reasons = {why for sample in card for why in faults.slowdowns(sample.clock_reasons or 0)}
    capped = _mean(card, lambda sample: bool((sample.clock_reasons or 0) & faults.POWER_CAP))
    if reasons:
        share = _mean(card, lambda sample: bool(faults.slowdowns(sample.clock_reasons or 0)))
        hottest = max(sample.celsius or 0 for sample in card)
        message = f"{name} was throttled ({', '.join(sorted(reasons))}) for {_percent(share)} of "
        message += f"the run, at up to {hottest} °C." if hottest else "the run."
        yield Finding("gpu-throttled", "warning", message, faults.COOL_IT)
    elif capped and capped >= _CAPPED_SHARE:
        limit = f" of {watts:g} W" if (watts := card[-1].power_limit_watts) else ""
        yield Finding(
            "gpu-power-capped",
            "info",
            f"{name} was at its power cap{limit} for {capped:.0%} of the run. Busy GPUs often are.",
            "Compare it only with cards that have the same cap.",
        )


def _link(name: str, card: list[GpuSample]) -> Iterator[Finding]:
    """An idle GPU lowers its PCIe speed and width, so only the best reading under load counts."""
    loaded = [
        s for s in card if s.utilization is None or s.utilization >= faults.FULL_LINK_UTILIZATION
    ]

    def best(field: str) -> int:
        return max((getattr(sample, field) or 0 for sample in loaded), default=0)

    generations = best("link_generation"), best("max_link_generation")
    return faults.link_findings(name, generations, (best("link_width"), best("max_link_width")))


def _shared(name: str, card: list[GpuSample]) -> Iterator[Finding]:
    if pids := sorted({pid for sample in card for pid in sample.foreign_pids}):
        yield Finding(
            "gpu-shared",
            "warning",
            f"{name} was also used by process {', '.join(map(str, pids))}, whose work is in this "
            "run's speed and energy.",
            "Stop it, or choose other GPUs with CUDA_VISIBLE_DEVICES, and run again.",
        )


def _idle(
    run: Run,
    cards: Iterable[list[GpuSample]],
    engines: Sequence[EngineSample],
    hosts: list[HostSample],
) -> Iterator[Finding]:
    means = [_mean(within(run, card, _UTILIZATION_LAG), lambda s: s.utilization) for card in cards]
    busiest = max((mean for mean in means if mean is not None), default=1.0)
    if busiest >= _IDLE_BELOW or not _always_had_work(run, engines):
        return
    message = f"The busiest GPU worked {busiest:.0%} of the time, though requests were in progress"
    cpu = [sample.cpu_share for sample in hosts if sample.cpu_share is not None]
    by_host = grouped((s for s in hosts if s.server_cpu_share is not None), lambda s: s.host)
    server = max(
        (fmean(s.server_cpu_share or 0 for s in own) for own in by_host.values()), default=0
    )
    if busiest >= _UNUSED_BELOW and server >= _BUSY:
        yield Finding(
            "host-bound",
            "warning",
            f"{message}, and one server process used {server:.0%} of a core. The host's CPU "
            "limited this result, so the same GPU may do better in another host.",
            "Put a second replica on each GPU, add API servers (--api-server-count in vLLM), or "
            "use a host with faster cores.",
        )
        return
    if busiest < _UNUSED_BELOW:
        cause, remedy = "the engine seems not to use it", "Check that the engine is a GPU build."
    elif cpu and fmean(cpu) >= _BUSY:
        cause, remedy = "all of the host's cores were busy", "Use a host with more cores."
    else:
        cause = "the host's CPU is the likely limit"
        remedy = "A second replica on each GPU may help, and so may faster cores."
    yield Finding("gpu-idle", "info", f"{message}: {cause}.", remedy)


def _always_had_work(run: Run, engines: Sequence[EngineSample]) -> bool:
    """Whether neither a light load nor the layout explains why a GPU waits."""
    load, deployment = run.trial.load, run.trial.deployment
    if not (span := _measured_span(run)) or span.seconds < _SHORTEST_IDLE_SPAN:
        return False
    if deployment.pipeline_parallel > 1 or deployment.roles:
        return False
    if running := [s.running > 0 for s in within(run, engines) if s.running is not None]:
        return fmean(running) >= _BUSY
    return not load.paced


def _name(run: Run, uuid: str) -> str:
    for machine in run.machines:
        for gpu in machine.gpus:
            if gpu.card == uuid and gpu.index is not None:
                node = f" of {machine.hostname}" if len(run.machines) > 1 else ""
                return f"GPU {gpu.index}{node}"
    return uuid


def _by(samples: Iterable[Sample], key: Callable[[Sample], str]) -> dict[str, list[Sample]]:
    return grouped(sorted(samples, key=lambda sample: sample.time), key)


def within(run: Run, samples: Sequence[Sample], lag: float = 0) -> list[Sample]:
    span = _measured_span(run)
    return [s for s in samples if span and span.start + lag < s.time <= span.end]


def _mean(card: list[GpuSample], value: Callable[[GpuSample], float | None]) -> float | None:
    """The mean is weighted by time, since samples are closer together at the start of a run."""
    known = [(sample.time, reading) for sample in card if (reading := value(sample)) is not None]
    if not known:
        return None
    times, values = np.array(known, dtype=float).T
    weights = np.gradient(times) if times[-1] > times[0] else None
    return float(np.average(values, weights=weights))


def _percent(share: float | None) -> str:
    return f"{share:.0%}" if share and share >= 0.01 else "under 1%"
