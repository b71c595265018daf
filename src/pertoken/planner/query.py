"""The question that a plan answers."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from pertoken.catalog import GpuModel
from pertoken.engines.options import EngineOptions
from pertoken.planner.constants import Constants
from pertoken.planner.shape import Shape
from pertoken.planner.simulation import Demand
from pertoken.results.fleet import Sizing
from pertoken.results.row import Row
from pertoken.spec.report_settings import ReportSettings


class PlanQuery(Struct, frozen=True, kw_only=True):
    """What to predict. A size of the layout is searched if it is None, and so is the load."""

    shape: Shape
    gpus: Sequence[GpuModel]
    gpu_count: int | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    data_parallel: int | None = None
    # Unless it is given, it is on where the search adds data parallelism.
    expert_parallel: bool | None = None
    replicas: int | None = None
    rate: float | None = None
    concurrency: int | None = None
    input_tokens: float = 1024
    output_tokens: float = 128
    # With a rate, leaving this out asks for the steady state.
    requests: int | None = None
    # For a study: its closed loops are steady, and its search under an SLO is for a concurrency.
    steady: bool = False
    seeks_concurrency: bool = False
    # Its max_model_len defaults to input plus output.
    options: EngineOptions = EngineOptions()
    report_settings: ReportSettings = ReportSettings()
    # With this, set-ups are ranked by the monthly bill of a fleet. A study leaves it out, so that
    # its traffic changes none of its trials.
    sizing: Sizing | None = None
    # By GPU and engine. Any other GPU is predicted for vLLM, with the planner's own constants.
    calibrations: Mapping[str, Mapping[str, Constants]] = {}
    # The label of the workload that these lengths stand for. The default is a random workload's.
    workload_label: str | None = None

    @property
    def has_load(self) -> bool:
        return bool(self.rate or self.concurrency)

    @property
    def seeks_rate(self) -> bool:
        """Whether it asks for the highest rate that holds, within the SLO if there is one."""
        other = self.has_load or self.requests or self.seeks_concurrency
        return bool(self.report_settings.slo or self.sizing) and not other

    def holds(self, row: Row) -> bool:
        """Whether a row's load is known to be one that could be run at."""
        return bool(row.meets_slo if self.report_settings.slo else row.sustained)

    def demand(self, concurrency: int | None, rate: float | None = None) -> Demand:
        steady = self.steady or bool(rate and not self.requests)
        return Demand(
            self.input_tokens, self.output_tokens, concurrency, self.requests, rate, steady
        )
