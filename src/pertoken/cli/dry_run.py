"""Prints what `run --dry-run` found."""

from collections.abc import Iterator, Sequence
from itertools import count
from textwrap import indent

from pertoken import workloads
from pertoken.deploy.service import Service
from pertoken.results.names import load_label
from pertoken.study import preview
from pertoken.study.durations import USUAL_PROBES
from pertoken.study.preview import AssignmentPreview, HostPreview, ScenarioPreview
from pertoken.units import duration_text, usd_text


def lines(hosts: Sequence[HostPreview]) -> Iterator[str]:
    numbers = count(1)
    for host in hosts:
        for assignment in host.assignments:
            yield f"Deployment {next(numbers)}: {assignment.assignment.label} on {host.name}"
            yield from (indent(line, "  ") for line in _deployment(assignment))
            yield ""
    yield from _estimate(hosts)
    contacted = dict.fromkeys(name for host in hosts for name in host.contacted)
    yield f"Contacted: {'; '.join(contacted) or 'nothing outside this machine'}."
    yield "Nothing was started. Ports and private folders are picked when the study runs."


def _deployment(shown: AssignmentPreview) -> Iterator[str]:
    assignment, plan, previews, resume_notes = shown
    if assignment.problem:
        yield f"It cannot start here yet: {assignment.problem}"
    length = assignment.deployment.max_model_len
    if length != assignment.stated.max_model_len and not assignment.misfit:
        yield f"It gets a max_model_len of {length:,}, for its workloads and a chat template."
    yield from (*assignment.notes, *plan.notes, *resume_notes)
    yield "Trials:"
    yield from (f"  {_scenario(preview, assignment.deployment.starts)}" for preview in previews)
    for service in plan.services:
        yield f"{service.name}{_placement(service, len(assignment.devices))}:"
        yield f"  {service.shell_line}"
        for path, text in service.files.items():
            yield f"{path}:"
            yield indent(text.rstrip(), "  ")


def _scenario(preview: ScenarioPreview, starts: int) -> str:
    scenario, row = preview.scenario, preview.prediction
    sent = f"search for the {scenario.search}" if scenario.search else load_label(scenario.load)
    load = [f"{sent} in steady state" if scenario.load.steady else sent]
    counts = {"starts": starts, "repeats": scenario.load.repeats}
    load += [f"{count} {name}" for name, count in counts.items() if count > 1]
    parts = [workloads.kind(scenario.workload).label, ", ".join(load)]
    if done := preview.finished:
        parts.append("finished" if done == starts * scenario.load.repeats else f"{done} finished")
    if row and row.output_throughput and not scenario.load.paced:
        at = f" at concurrency {row.max_concurrency}" if scenario.search else ""
        parts.append(f"predicted {row.output_throughput:,.0f} output tok/s{at}")
    return "; ".join(parts)


def _placement(service: Service, nodes: int) -> str:
    names = ", ".join(f"{gpu.id if gpu.index is None else gpu.index}" for gpu in service.gpus)
    where = [f"node {service.node + 1}"] if nodes > 1 else []
    if service.gpus:
        first = service.gpus[0]
        where.append(f"GPU {names} ({' '.join(filter(None, [first.name, first.mig_profile]))})")
    elif service.role == "replica":
        where.append("the CPU")
    return f" on {', '.join(where)}" if where else ""


def _estimate(hosts: Sequence[HostPreview]) -> Iterator[str]:
    for host in hosts:
        yield f"{host.name}: {_host_estimate(host)}"
    if len(hosts) > 1 and all(host.usd is not None for host in hosts):
        longest, usd = max(host.seconds for host in hosts), sum(host.usd or 0 for host in hosts)
        yield f"In parallel: {_amounts(longest, usd, any(host.unknown for host in hosts))}"
    if any(host.seconds for host in hosts):
        rents = any(host.acquired for host in hosts)
        renting = " It leaves out acquire and release." if rents else ""
        yield (
            f"The estimate allows {preview.START_SECONDS} s for a start, "
            f"{preview.DOWNLOAD_MIB_PER_S} MiB/s for downloads and {USUAL_PROBES} runs "
            f"for a search.{renting}"
        )


def _host_estimate(host: HostPreview) -> str:
    if host.failure:
        return f"could not be checked: {host.failure}"
    misfits = sum(one.assignment.misfit for one in host.assignments)
    parts = [_amounts(host.seconds, host.usd, bool(host.unknown))] if host.seconds else []
    parts += [f"no estimate for some trials, because {reason}" for reason in host.unknown]
    parts += [f"{misfits} of {len(host.assignments)} deployments do not fit"] if misfits else []
    return "; ".join(parts) or "nothing is left to measure"


def _amounts(seconds: float, usd: float | None, partial: bool) -> str:
    cost = "no price" if usd is None else usd_text(usd)
    return f"{'at least' if partial else 'predicted'} {duration_text(seconds)}, {cost}"
