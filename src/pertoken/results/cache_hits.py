"""Whether a run's prompts came from a KV cache, and whether they should have."""

from collections.abc import Iterator, Sequence

import numpy as np

from pertoken import workloads
from pertoken.records.finding import Finding
from pertoken.records.run import Run
from pertoken.records.samples import EngineSample
from pertoken.results import hardware
from pertoken.results.request_table import RequestTable, known
from pertoken.results.row import Row, hit_rate
from pertoken.results.run_findings import TEMPLATE_TOKENS
from pertoken.spec.deployment import EXTERNAL_TIERS

_FEWEST_HITS = 0.02
# A store holds whole chunks, so the end of a prompt is always computed.
_LARGEST_CHUNK = 256
_MOST_TURNS = 100


def hit_rates(
    run: Run, table: RequestTable, samples: Sequence[EngineSample]
) -> dict[str, float | None]:
    """The hit rates, from the replicas' counters or else from the usage in the replies."""
    if run.api_price:
        # An API bills by its usage, and may leave out a count of 0.
        cached, inputs = known(table["cached_tokens"]), table.total("input_tokens")
        return (
            {"local_cache_hit_rate": float(cached.sum()) / inputs} if len(cached) and inputs else {}
        )

    def counted(counter: hardware.EngineCounter) -> float | None:
        growth = hardware.counter_growth(run, samples, counter)
        return sum(growth.values()) if growth else None

    local, external = counted("local_hit_tokens"), counted("external_hit_tokens")
    prompts = counted("prompt_tokens") or table.total("input_tokens")
    # Usage does not tell a local hit from an external one.
    if local is None and not _has_store(run):
        local, prompts = table.total("cached_tokens"), table.total("input_tokens")
    rates = {"local_cache_hit_rate": local, "external_cache_hit_rate": external}
    return {key: hits / prompts for key, hits in rates.items() if hits is not None and prompts}


def ttft_by_turn(table: RequestTable) -> tuple[float | None, ...]:
    turns = range(min(int(known(table["turn"]).max(initial=-1)) + 1, _MOST_TURNS))
    times = (known(table["ttft"][table["turn"] == turn]) for turn in turns)
    return tuple(float(np.median(ttft)) * 1000 if len(ttft) else None for ttft in times)


def prefill_speed(table: RequestTable) -> float | None:
    """Prompt tokens a second, from the fastest first turns, since those did not queue."""
    first = (table["turn"] == 0) & (table["ttft"] > 0)
    computed = table["input_tokens"] - np.nan_to_num(table["cached_tokens"])
    speeds = known(computed[first] / table["ttft"][first])
    return float(np.percentile(speeds, 90)) if len(speeds) else None


def findings(run: Run, row: Row, table: RequestTable) -> Iterator[Finding]:
    if not (inputs := table.total("input_tokens")):
        return
    repeated = (table.total("shared_tokens") or 0) / inputs
    # An encoder has no cache to hit.
    problem = _why_not_hit(run, row, repeated) or _computed_twice(run, table)
    if problem and table.generates:
        yield Finding("cache-not-hit", "warning", f"{problem[0]} No gain is claimed.", problem[1])
    # A request to rerank repeats its query with each document.
    workload = run.trial.workload
    if workload.reuse_prompts or workload.endpoint == "rerank" or run.trial.deployment.roles:
        return
    hits = hit_rate(row)
    # Every prompt begins with the same special token or chat template.
    alike = TEMPLATE_TOKENS if workload.sends_messages else 1
    intended = 0 if row.kv_cache == "none" else repeated
    if hits > intended + alike * len(table) / inputs + 0.05:
        yield Finding(
            "unintended-cache-hits",
            "warning",
            f"{hits:.0%} of prompt tokens came from a cache, where {intended:.0%} were meant to. "
            "Throughput and TTFT look better than they are.",
            "Send prompts that the server has not seen, restart it, or turn its prefix cache off.",
        )


def _has_store(run: Run) -> bool:
    return run.trial.deployment.kv_tier in EXTERNAL_TIERS or bool(run.trial.deployment.roles)


def _why_not_hit(run: Run, row: Row, repeated: float) -> tuple[str, str] | None:
    """The problem and its remedy, if the cache did not serve what the workload repeats."""
    local, external = row.local_cache_hit_rate, row.external_cache_hit_rate
    if run.kv_store and not run.kv_store.alive:
        return (
            f"The store ({run.kv_store.description}) stopped answering during the run.",
            "Look in the store's log, then run it again.",
        )
    if not row.valid:
        return None  # The turns that would have hit may never have been sent.
    if run.kv_store and run.kv_store.stored_bytes == 0:
        return (
            f"Nothing reached the store ({run.kv_store.description}), so no hit came from it.",
            "Look for failed writes in the logs of the replicas and their cache servers.",
        )
    if not _has_store(run):
        should_hit = row.kv_cache == "gpu" and repeated > 0.2 and not _overflows(run, row)
        if should_hit and local is not None and local < _FEWEST_HITS:
            return (
                f"The workload repeats {repeated:.0%} of its prompts, and {local:.1%} hit.",
                "Check that prefix caching is on, and that users return to the same replica.",
            )
        return None
    if external is None:
        return (
            "The replicas reported no external cache hits, so none are proven.",
            "Use a vLLM whose /metrics has vllm:prompt_tokens_by_source_total.",
        )
    missed = max(repeated - (local or 0), 0)
    if external >= max(_FEWEST_HITS, 0.1 * missed):
        return None
    if missed < 0.2 and not run.trial.deployment.roles:
        return (
            f"Only {external:.1%} of prompt tokens came from the store: it was hardly needed.",
            "Use conversations that outgrow the GPUs' own cache: a working_set above 1.",
        )
    return (
        f"Only {external:.1%} of prompt tokens came from the store, though the GPUs' own cache "
        "did not hold them.",
        "Look for the connector's errors in the replicas' logs, and check the store's size.",
    )


def _computed_twice(run: Run, table: RequestTable) -> tuple[str, str] | None:
    """Later turns hit even if the KV handoff failed, so each request's own count is checked."""
    computed = known(table["input_tokens"] - table["cached_tokens"])
    again = int((computed > _LARGEST_CHUNK).sum())
    if not run.trial.deployment.roles or again <= 0.1 * len(computed):
        return None
    return (
        f"For {again:,} of {len(computed):,} requests, a decode replica computed the prompt again.",
        "Give the KV longer to reach the store: raise `handoff` under `roles`, or --handoff.",
    )


def _overflows(run: Run, row: Row) -> bool:
    """Conversations that outgrow the GPUs' cache are meant to miss it."""
    capacity = (run.engine.kv_cache_tokens or 0) * (row.replicas or 1)
    return workloads.kind(run.trial.workload).outgrows(capacity, (row.mean_lengths or (0, 0))[0])
