"""`doctor STUDY`: examines each of a study's hosts through its agent."""

from msgspec.structs import replace

from pertoken.agent.messages import Diagnose
from pertoken.doctor import HostReport
from pertoken.progress import ProgressListener
from pertoken.spec.study import Study
from pertoken.study.host_pool import HostPool
from pertoken.study.host_session import HostSession


def diagnose_hosts(study: Study) -> list[HostReport]:
    """One report for each node. For a host that cannot be reached, it holds only the error."""
    found: dict[str, list[HostReport]] = {}

    def diagnose(host: HostSession) -> None:
        host.connect().allocate()
        nodes = host.connect().ask_all(Diagnose(), HostReport)
        found[host.name] = [
            replace(node, host=f"{host.name}/{node.host}" if host.backend.queued else host.name)
            for node in nodes
        ]

    with HostPool(study, ProgressListener()) as pool:
        pool.finish(diagnose)
    if pool.interrupted:
        raise KeyboardInterrupt
    found |= {name: [HostReport(host=name, error=why)] for name, why in pool.failures.items()}
    return [report for host in pool.hosts for report in found[host.name]]
