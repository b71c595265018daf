"""Which fields of a request a server refused, and the flags that leave them out."""

import json
import re
from collections.abc import Iterable
from typing import Any

from pertoken.spec.workload import Workload

# `bench` has a flag for each of these, and stores its value in `extra_body`.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "logprobs"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# pertoken adds these by itself, or sends them on from a recorded request.
_OTHERS = ("stream_options", "min_tokens", "truncate_prompt_tokens", "encoding_format", *_SAMPLING)
# For each endpoint, the field that limits a reply, and the name that some servers have for it.
_LIMITS = {
    "completions": ("max_tokens", "max_completion_tokens"),
    "chat": ("max_completion_tokens", "max_tokens"),
    "responses": ("max_output_tokens", "max_tokens"),
}
# Such an error is about the limit's value, and the server knows the field.
_OUT_OF_RANGE = re.compile(
    r"(?i)too (large|long|high|small)|context|exceed|m(ax|in)imum|at (most|least)"
    r"|(less|greater) than|[<>]="
)


def remedy(workload: Workload, errors: Iterable[str]) -> str:
    """It is empty unless one of these errors names a field that was sent."""
    errors = list(errors)
    named, own = _words(errors), {k: v for k, v in workload.extra_body.items() if v is not None}
    # A penalty of 1 is pertoken's own, and goes with ignore_eos.
    automatic = {"ignore_eos"} - own.keys()
    if own.get("repetition_penalty", 1) == 1:
        automatic.add("repetition_penalty")
    steps = []
    if fields := sorted(named & automatic):
        steps.append((fields, "give --no-ignore-eos (`ignore_eos: false` in a study)"))
    for field in sorted(named & own.keys() - automatic):
        flag = f"drop --{field.replace('_', '-')}, or " * (field in _SAMPLING)
        steps.append(([field], f"{flag}remove it from --extra-body (`extra_body` in a study)"))
    body: dict[str, Any] = dict.fromkeys(sorted(named & set(_OTHERS) - automatic - own.keys()))
    limit, other = _LIMITS.get(workload.endpoint, ("", ""))
    if limit in _words(e for e in errors if not _OUT_OF_RANGE.search(e)) - own.keys():
        # Without any limit, replies would have other lengths than the workload's.
        length = getattr(workload, "output_tokens", None)
        body |= {limit: None} | ({other: length} if length else {})
    if body:
        fields = [field for field, value in body.items() if value is None]
        steps.append((fields, f"give --extra-body '{json.dumps(body)}' (`extra_body` in a study)"))
    return " ".join(f"The server refused {' and '.join(fields)}: {how}." for fields, how in steps)


def _words(errors: Iterable[str]) -> set[str]:
    return {word for error in errors for word in re.findall(r"\w+", error)}
