"""`--simulate`: turns a study into its rehearsal on the simulator."""

from msgspec.structs import replace

from pertoken import engines, workloads
from pertoken.engines.simulator import Simulator
from pertoken.errors import InputError
from pertoken.hosts.backends import BACKENDS
from pertoken.spec.host import Host
from pertoken.spec.study import Scenario, Study


def check_modelled(scenario: Scenario) -> None:
    if lacking := workloads.kind(scenario.workload).not_modelled:
        raise InputError(
            f"the simulator has no model of {lacking}, so its figures would leave them out; "
            "measure this workload on a real engine"
        )
    if scenario.workload.endpoint == "responses":
        raise InputError("the simulator has no responses endpoint; rehearse with `endpoint: chat`")


def simulated(study: Study, speed_up: float) -> Study:
    """The same study with every host and engine simulated on this machine."""
    Simulator.check_speed_up(speed_up)
    for name, host in study.hosts.items():
        if not host.gpu and BACKENDS[host.kind].remote:
            raise InputError(f'to simulate host "{name}", declare its gpu and gpu_count')
    for experiment in study.experiments:
        for scenario in experiment.scenarios:
            check_modelled(scenario)
    hosts = {
        name: Host(gpu=host.gpu, gpu_count=host.gpu_count) for name, host in study.hosts.items()
    }
    experiments = tuple(
        replace(one, deployment=Simulator.standing_in_for(engines.of(one.deployment), speed_up))
        for one in study.experiments
    )
    return replace(study, name=f"{study.name}-simulated", hosts=hosts, experiments=experiments)
