"""Findings from a run's requests, or from an import's summary."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from pertoken import units, workloads
from pertoken.records.finding import Finding
from pertoken.records.request import ClientFacts
from pertoken.records.run import Run
from pertoken.results import failures
from pertoken.results.request_table import RequestTable, Span, known, paused_seconds
from pertoken.results.row import Row
from pertoken.units import time_text

# A chat template adds at most this many tokens to the prompt that was asked for.
TEMPLATE_TOKENS = 100
_QUEUE_REMEDY = "Lower the load or add replicas, and set an SLO so that such a run cannot win."
# Speculative decoding puts a few tokens in a chunk. More than this were buffered or hidden.
_MOST_TOKENS_PER_CHUNK = 10


def of_requests(
    run: Run,
    row: Row,
    everything: RequestTable,
    measured: RequestTable,
    per_replica: Mapping[str, int],
) -> Iterator[Finding]:
    table = measured.completed()
    yield from unfinished(run, len(everything.completed()) + len(everything.failures))
    yield from _empty_window(run, row, measured)
    yield from failures.of_requests(run.trial.workload, row, everything.failures, table.failures)
    yield from _few_samples(row)
    yield from _imbalance(per_replica)
    yield from _notes(run, table)
    if not len(table):
        return
    yield from _lengths(run, _means(table, "input_tokens"), _means(table, "output_tokens"))
    yield from _output_long(run, table)
    # Without a first token, a wait cannot be told from a batch. An API's queue is not the user's.
    if table.generates and not row.hosted:
        yield from _server_queue(table)
    yield from _client_queue(run, table)


def of_client(run: Run, table: RequestTable, span: Span) -> Iterator[Finding]:
    """Whether the load generator, or something before it, distorted the times in this span."""
    found = list(_client_paused(run, span))
    if run.engine.speed_up == 1 and len(table):
        # A pause explains any lag, so it is the only finding.
        found = found or (list(_client_bound(run.client)) if run.client else [])
        found += _buffered(table, bool(found))
    yield from found


def of_import(run: Run, row: Row) -> Iterator[Finding]:
    if row.completed is not None:
        yield from unfinished(run, row.completed + (row.failed or 0))
    yield from failures.of_import(row)
    yield from _imported_queue(row)
    # Only fixed lengths are checked, because tools disagree on what a range of lengths means.
    workload, counted = workloads.kind(run.trial.workload), row.mean_lengths
    if counted and (asked := workload.mean_lengths()) and sum(asked) == workload.longest():
        yield from _lengths(run, (asked[0], counted[0]), (asked[1], counted[1]))
    yield from _few_samples(row)
    if row.gpu:
        yield Finding(
            "hardware-unverified",
            "info",
            "The GPUs were not detected: they were named by the imported file, or with --gpu.",
            "Measure with `pertoken run` to have them detected and monitored.",
        )


def unfinished(run: Run, requests: int) -> Iterator[Finding]:
    if run.status in ("running", "interrupted"):
        how = "was interrupted" if run.status == "interrupted" else "was killed, or is still going,"
        yield Finding(
            "interrupted",
            "invalid",
            f"The run {how} after {requests:,} requests. Any still in flight are missing.",
            "Run it again. A study resumes where it stopped.",
        )
    elif run.status == "failed" or not requests:
        yield Finding(
            "run-failed",
            "invalid",
            run.error or "The run recorded no requests.",
            "Fix the cause and run it again. The run's folder holds the logs.",
        )


def _empty_window(run: Run, row: Row, measured: RequestTable) -> Iterator[Finding]:
    empty = row.basis == "steady" and not (len(measured) or measured.failures)
    if empty and run.status == "finished" and not row.stopped_early:
        yield Finding(
            "run-failed",
            "invalid",
            f"No request was sent in the measured window of {time_text(row.duration or 0)}.",
            "Give a longer `duration`, or leave it out.",
        )


def _few_samples(row: Row) -> Iterator[Finding]:
    if row.completed and row.completed < 100:
        unreliable = "P99" if row.completed >= 20 else "even P95"
        requests = units.counted(row.completed, "request")
        yield Finding(
            "few-samples",
            "info",
            f"With {requests}, {unreliable} shows little more than the slowest one.",
            "Send at least 100 requests for a P99, and 1,000 for a stable one.",
        )


def _lengths(
    run: Run, inputs: tuple[float, float] | None, outputs: tuple[float, float] | None
) -> Iterator[Finding]:
    """Each pair is the mean that was asked for, and the mean that the server counted."""
    if inputs:
        asked, counted = inputs
        # An imported file may not say which endpoint it used.
        chat = run.trial.workload.sends_messages or run.reported
        if not 0.9 * asked - 2 <= counted <= 1.1 * asked + (TEMPLATE_TOKENS if chat else 2):
            yield Finding(
                "prompt-drift",
                "warning",
                f"The server counted {counted:,.0f} tokens in prompts meant to have {asked:,.0f}. "
                "Cost uses the server's count.",
                "Use the served model's own tokenizer, and check that prompts are not truncated.",
            )
    if outputs and outputs[1] < 0.95 * outputs[0]:
        yield Finding(
            "output-short",
            "warning",
            f"Replies had {outputs[1]:,.1f} tokens on average, of {outputs[0]:,.0f} asked for. "
            "Cost uses the server's count.",
            "Check that the server honours ignore_eos, and that max_model_len holds the reply.",
        )


def _output_long(run: Run, table: RequestTable) -> Iterator[Finding]:
    limit, counted = (
        np.fmax(table["asked_output_tokens"], table["max_tokens"]),
        table["output_tokens"],
    )
    # A count that was made here may be a few tokens off.
    if not (over := counted > 1.05 * limit + 2 * table["counted_locally"]).any():
        return
    if (counted - limit)[over].sum() < 0.01 * np.nansum(counted):
        return
    remedy = "Check which key limits a reply on this server, and set it with --extra-body."
    if run.trial.workload.endpoint == "chat" and not run.trial.workload.legacy_max_tokens:
        remedy = (
            "A server such as Ollama ignores max_completion_tokens. Send it max_tokens, with "
            "--legacy-max-tokens (`legacy_max_tokens: true` in a study's workload)."
        )
    yield Finding(
        "output-long",
        "warning",
        f"{over.sum():,} of {len(table):,} replies were longer than asked: "
        f"{counted[over].mean():,.0f} tokens on average, for a limit of {limit[over].mean():,.0f}. "
        "Cost uses that count.",
        remedy,
    )


def _means(table: RequestTable, column: str) -> tuple[float, float] | None:
    asked, counted = table[f"asked_{column}"], table[column]
    both = ~np.isnan(asked + counted)
    return (float(asked[both].mean()), float(counted[both].mean())) if both.any() else None


def _imbalance(per_replica: Mapping[str, int]) -> Iterator[Finding]:
    most, least = max(per_replica.values(), default=0), min(per_replica.values(), default=0)
    # The second condition ignores differences that chance could cause among few requests.
    if most > 1.5 * least and most - least > 2 * math.sqrt(most + least):
        counts = ", ".join(f"{name} got {count:,}" for name, count in per_replica.items())
        yield Finding(
            "replica-imbalance",
            "warning",
            f"The replicas had unequal shares of the requests: {counts}.",
            "Look in the log of the one with fewest for a late start or a slow GPU. NGINX needs "
            "`zone` beside `least_conn`; session routing needs many more users than replicas.",
        )


def _server_queue(table: RequestTable) -> Iterator[Finding]:
    ttft, e2el = table["ttft"], table["e2el"]
    computed = np.nan_to_num(table["input_tokens"], nan=1).clip(1)
    # The uncached request with the fastest prefill per token is assumed not to have queued.
    reused = np.fmax(table["shared_tokens"], table["cached_tokens"])
    cold = (reused <= computed / 2) & ~np.isnan(ttft + e2el)
    if not cold.any():
        return
    wait = ttft - computed * float((ttft / computed)[cold].min())
    waited, served = (float(np.median(known(times))) for times in (wait, e2el - wait))
    if waited > max(2 * served, 0.25):
        yield Finding(
            "queueing",
            "warning",
            f"The median request waited about {time_text(waited)} in the server, and was then "
            f"served in {time_text(served)}.",
            _QUEUE_REMEDY,
        )


def _imported_queue(row: Row) -> Iterator[Finding]:
    """A summary cannot tell prefill from queueing, so only a TTFT beyond any prefill counts."""
    if row.median_tpot_ms and (lengths := row.mean_lengths):
        decoding = row.median_tpot_ms / 1000 * (lengths[1] - 1)
    elif row.median_e2el_ms and row.median_ttft_ms:
        decoding = max(row.median_e2el_ms - row.median_ttft_ms, 0) / 1000
    else:
        return
    median, p99 = ((ms or 0) / 1000 for ms in (row.median_ttft_ms, row.p99_ttft_ms))
    if median > max(decoding, 10) or median > 60:
        evidence = f"Median TTFT is {time_text(median)}"
    elif p99 > max(decoding, 60):
        evidence = f"P99 TTFT is {time_text(p99)}"
    else:
        return
    message = f"{evidence}, while a whole reply takes about {time_text(decoding)} to generate."
    yield Finding("queueing", "warning", message, _QUEUE_REMEDY)


def _client_queue(run: Run, table: RequestTable) -> Iterator[Finding]:
    delays, e2el = known(table["sent"] - table["planned"]), known(table["e2el"])
    if not (cap := run.trial.load.concurrency) or not len(delays) or not len(e2el):
        return
    if (delay := float(np.median(delays))) > max(float(np.median(e2el)), 0.25):
        yield Finding(
            "queueing",
            "warning",
            f"At concurrency {cap:,} the planned rate was not kept: the median request was sent "
            f"{time_text(delay)} late. TTFT and E2EL leave that wait out.",
            "Judge it by planned_ttft and planned_e2el, lower the rate, or raise the concurrency.",
        )


def _client_bound(client: ClientFacts) -> Iterator[Finding]:
    signs = []
    if client.cpu_share and client.cpu_share > 0.9:
        signs.append(f"it used {client.cpu_share:.0%} of a core")
    if client.starved_share and client.starved_share > 0.25:
        signs.append(f"it waited for a core {client.starved_share:.0%} of the time")
    if client.p99_read_lag and client.p99_read_lag > 0.05:
        signs.append(f"it read replies {time_text(client.p99_read_lag)} late at P99")
    if client.p99_send_lag and client.p99_send_lag > 0.05:
        signs.append(f"it sent requests {time_text(client.p99_send_lag)} late at P99")
    if signs:
        yield Finding(
            "client-bound",
            "warning",
            f"The load generator may have been the limit: {', and '.join(signs)}.",
            "Give it a core of its own, or add processes with --workers (`workers` in a study).",
        )


def _client_paused(run: Run, span: Span) -> Iterator[Finding]:
    if seconds := paused_seconds(run, span):
        yield Finding(
            "client-bound",
            "warning",
            f"The load generator did not run for {time_text(seconds / run.engine.speed_up)}, as "
            "after Ctrl-Z or on a busy machine. It sent nothing then, so throughput is too low.",
            "Run it again without suspending it, on a machine with a free core.",
        )


def _buffered(table: RequestTable, client_bound: bool) -> Iterator[Finding]:
    gaps, merged = table.total("gaps") or 0, table.total("merged_chunks") or 0
    timed_tokens = np.fmin(table["timed_tokens"], table["output_tokens"])
    per_chunk = float(np.nansum(timed_tokens)) / (gaps + len(table))
    if per_chunk > _MOST_TOKENS_PER_CHUNK:
        yield Finding(
            "buffered-stream",
            "warning",
            f"The server counted {per_chunk:,.0f} tokens for each chunk that it streamed, so TPOT "
            "does not show the decode speed, and TTFT may include decoding.",
            "Have the server stream every token, reasoning too. Throughput and E2EL are right.",
        )
    # A client that falls behind merges some chunks by itself.
    elif merged > gaps * (0.9 if client_bound else 0.5):
        yield Finding(
            "buffered-stream",
            "warning",
            f"{merged / max(gaps, merged):.0%} of chunks arrived together with the one before, so "
            "TTFT and ITL do not show when the server sent them.",
            "Turn off buffering and compression in any proxy (`proxy_buffering off` in NGINX).",
        )


def _notes(run: Run, table: RequestTable) -> Iterator[Finding]:
    unknown = int(np.isnan(table["output_tokens"]).sum())
    if without_usage := max(table.total("counted_locally") or 0, unknown):
        how = "are unknown" if unknown else "were counted here, and may differ from the server's"
        yield Finding(
            "tokens-counted-locally",
            "info",
            f"For {without_usage:,} requests, the server sent no usage, or counted fewer tokens "
            f"than it streamed. Their tokens {how}.",
            "Have the server honour stream_options.include_usage, or name its --tokenizer.",
        )
    if run.client and run.client.skipped_rows:
        yield Finding(
            "rows-skipped",
            "info",
            f"{run.client.skipped_rows:,} rows of the workload were too long for the model, and "
            "were not sent.",
            "Raise max_model_len to send them.",
        )
    if run.workload_note:
        remedy = "If a column was misread or missed, name it with `columns`."
        yield Finding("workload-file", "info", run.workload_note, remedy)
    if run.profiled:
        yield Finding(
            "profiled",
            "warning",
            "The server's profiler ran during the load, and slowed it.",
            "Measure without --profile for a cost.",
        )
    if run.model.random_weights:
        yield Finding(
            "random-weights",
            "info",
            "The model ran with random weights. Expert routing and speculation need real ones.",
            "For such models, confirm the figures with the real weights.",
        )
