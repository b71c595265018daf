"""What the engines, the GPUs and the host reported during a run. Shares run from 0 to 1."""

from msgspec import Struct


class EngineSample(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of engine.jsonl. Those from `preemptions` on are counters since the start."""

    time: float
    replica: str
    # Taken just before or just after the measured span, with none of the run's requests in flight.
    edge: bool = False
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    # Of speculative decoding, over the engine's last few steps, if it has no counters for that.
    acceptance_length: float | None = None
    preemptions: float | None = None
    prompt_tokens: float | None = None
    computed_tokens: float | None = None
    local_hit_tokens: float | None = None
    external_hit_tokens: float | None = None
    # Of speculative decoding: the steps of a request that had a draft, and the tokens accepted.
    drafts: float | None = None
    accepted_tokens: float | None = None
    # For how long the simulator has been behind its own schedule.
    late_seconds: float | None = None


class Xid(Struct, frozen=True, omit_defaults=True):
    """An error that the driver reported for a GPU, or, as an SXid, for an NVSwitch."""

    # The device's PCI address.
    address: str | None
    code: int
    switch: bool = False
    # What only the kernel log says: whether it was fatal, the Xid that led to it, and, for Xid 154,
    # the recovery that the GPU needs.
    fatal: bool | None = None
    cause: int | None = None
    recovery: str | None = None


class GpuSample(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of gpu.jsonl. It covers a whole GPU, however many replicas or slices share it."""

    time: float
    gpu: str
    utilization: float | None = None
    memory_used_mib: float | None = None
    watts: float | None = None
    power_limit_watts: float | None = None
    # A counter since the driver was loaded.
    energy_joules: float | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    # NVML's bit mask of throttle reasons.
    clock_reasons: int | None = None
    celsius: int | None = None
    link_generation: int | None = None
    link_width: int | None = None
    max_link_generation: int | None = None
    max_link_width: int | None = None
    # Compute processes, and those of them that are known not to be the run's.
    pids: tuple[int, ...] | None = None
    foreign_pids: tuple[int, ...] = ()
    # Since the previous sample.
    xids: tuple[int, ...] = ()
    # The same from the kernel log, if it is readable, with those of the host's NVSwitches.
    logged_xids: tuple[Xid, ...] = ()
    lost: bool = False


class HostSample(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of host.jsonl. Each share covers the time since the host's previous sample."""

    time: float
    host: str | None = None
    # The load on all the cores that the run may use.
    cpu_share: float | None = None
    # The share of one core that the busiest server process used.
    server_cpu_share: float | None = None
