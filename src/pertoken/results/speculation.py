"""What speculative decoding achieved, and whether made-up prompts distorted a run's speed."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from pertoken import engines, workloads
from pertoken.records.finding import Finding
from pertoken.records.run import Run
from pertoken.records.samples import EngineSample
from pertoken.results import hardware
from pertoken.results.row import Row

# How mixtures of experts are named, for a run that did not read its model's config.
_EXPERTS_NAME = re.compile(
    r"(?i)\d[bt]-a[\d.]+[bm]|\dx[\d.]+b|\db-\d+e\b|moe\b|gpt-oss|kimi-k2"
    r"|deepseek-(v[2-9]|r1(?!.*(qwen|llama)))"
)


def acceptance_length(run: Run, samples: Sequence[EngineSample]) -> float | None:
    """The tokens that a step with a draft gave: those accepted, and one of the model's own."""
    drafts = hardware.counter_growth(run, samples, "drafts")
    accepted = hardware.counter_growth(run, samples, "accepted_tokens")
    if drafts and accepted and (steps := sum(drafts.values())):
        return 1 + sum(accepted.values()) / steps
    # A gauge keeps its last value while its replica is idle.
    recent = [s.acceptance_length for s in hardware.within(run, samples) if s.running]
    return fmean(known) if (known := [length for length in recent if length]) else None


def findings(run: Run, row: Row) -> Iterator[Finding]:
    if not workloads.kind(run.trial.workload).made_up:
        return
    effects = []
    if row.acceptance_length or engines.of(run.trial.deployment).speculates:
        effects.append("speculative decoding, which accepts more or fewer drafts on real text")
    if _has_experts(run):
        effects.append("a mixture of experts, which routes real text to its experts differently")
    if effects:
        weights = " It needs the real weights too." if run.model.random_weights else ""
        yield Finding(
            "synthetic-prompts",
            "warning",
            f"Made-up words were sent to {', and to '.join(effects)}. Your speed may differ.",
            "Send your own text, cut to the same lengths, with "
            f"`workload: {{kind: random, text: FILE}}`.{weights}",
        )


def _has_experts(run: Run) -> bool:
    if run.model.has_experts is not None:
        return run.model.has_experts
    return bool(_EXPERTS_NAME.search(run.trial.deployment.model_name))
