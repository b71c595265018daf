"""The hardware and software of one node."""

from msgspec import Struct

from pertoken import catalog


class Gpu(Struct, frozen=True, kw_only=True):
    """A card or a MIG slice that this user may use."""

    # What CUDA_VISIBLE_DEVICES selects it by: its UUID where that is known.
    id: str
    # For a MIG slice, the name, the index and the address are those of its card.
    name: str
    index: int | None = None
    pci_address: str | None = None
    memory_mib: int | None = None
    # For a MIG slice, its profile, like "1g.10gb", and the id of its card.
    mig_profile: str | None = None
    parent: str | None = None
    # Its use when it was inspected. The process ids may belong to another PID namespace.
    memory_used_mib: int | None = None
    pids: tuple[int, ...] = ()
    # Why no replica may be given this GPU.
    fault: str | None = None

    @property
    def kind(self) -> str:
        """Its id in the catalogue, or else its name."""
        return catalog.kind(self.name, self.mig_profile)

    @property
    def card(self) -> str:
        return self.parent or self.id

    @property
    def portable_id(self) -> str:
        """Its index, since a UUID holds on one machine only. A MIG slice has only its UUID."""
        return self.id if self.mig_profile or self.index is None else str(self.index)


class GpuHealth(Struct, frozen=True, kw_only=True):
    """What the driver says of one GPU's state. The texts are those of nvidia-smi."""

    recovery_action: str | None = None
    compute_prohibited: bool = False
    # ECC errors since the driver was loaded, and in the GPU's life.
    volatile_uncorrectable: int = 0
    aggregate_uncorrectable: int = 0
    sram_threshold_exceeded: bool = False
    # GPUs from the A100 on remap failed rows of memory. Older ones retire pages.
    remap_pending: bool = False
    remap_failed: bool = False
    retired_pages: int = 0
    retirement_pending: bool = False
    repair_pending: bool = False
    unrepairable: bool = False
    # Its registration with the NVLink fabric, why that failed, and how the fabric is rated.
    fabric_state: str | None = None
    fabric_error: str | None = None
    fabric_health: str | None = None


class Machine(Struct, frozen=True, kw_only=True):
    hostname: str
    os: str | None = None
    cpu: str | None = None
    # The logical cores and the memory that this process may use.
    cores: int | None = None
    memory_gib: float | None = None
    disk_free_gib: float | None = None
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    # The matrix of `nvidia-smi topo -m`.
    topology: str | None = None
    # Why `gpus` may not be what the user expects.
    notes: tuple[str, ...] = ()
