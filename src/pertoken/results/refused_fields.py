"""Which fields of a request a server refused, and the flags that leave them out."""

import json
import re
from collections.abc import Collection, Iterator

from pertoken.spec.workload import SAMPLING, Workload

# An error that names both names the refused one first: "max_tokens is not supported. Use ...".
_LIMIT = re.compile(r"\bmax_(completion_)?tokens\b")
# Such an error is about the limit's value, and the server knows the field.
_OUT_OF_RANGE = re.compile(
    r"(?i)too (large|long|high|small)|context|exceed|m(ax|in)imum|at (most|least)"
    r"|(less|greater) than|[<>]="
)


def remedy(workload: Workload, errors: Collection[str]) -> str:
    """It is empty unless one of these errors names a field that was sent."""
    steps = (*_of_fields(workload, errors), *_of_limit(workload, errors))
    return " ".join(f"The server refused {fields}: {how}." for fields, how in steps)


def _of_fields(workload: Workload, errors: Collection[str]) -> Iterator[tuple[str, str]]:
    named = {word for error in errors for word in re.findall(r"\w+", error)}
    own = {field for field, value in workload.extra_body.items() if value is not None}
    # A penalty of 1 is pertoken's own, and goes with ignore_eos.
    automatic = {"ignore_eos"} - own
    if workload.extra_body.get("repetition_penalty", 1) == 1:
        automatic.add("repetition_penalty")
    if fields := sorted(named & automatic):
        yield " and ".join(fields), "give --no-ignore-eos (`ignore_eos: false` in a study)"
    for field in sorted(named & own - automatic):
        flag = f"drop --{field.replace('_', '-')}, or " if field in (*SAMPLING, "logprobs") else ""
        yield field, f"{flag}remove it from --extra-body (`extra_body` in a study)"
    # pertoken adds this one too, and it has no flag of its own.
    added = "store" if workload.endpoint == "responses" else "stream_options"
    if added in named - own:
        yield added, f"give --extra-body '{json.dumps({added: None})}' (`extra_body` in a study)"


def _of_limit(workload: Workload, errors: Collection[str]) -> Iterator[tuple[str, str]]:
    found = (_LIMIT.search(error) for error in errors if not _OUT_OF_RANGE.search(error))
    named = {match[0] for match in found if match} - workload.extra_body.keys()
    if workload.endpoint != "chat":
        return
    if workload.legacy_max_tokens and "max_tokens" in named:
        yield "max_tokens", "drop --legacy-max-tokens (`legacy_max_tokens` in a study)"
    elif not workload.legacy_max_tokens and "max_completion_tokens" in named:
        how = "give --legacy-max-tokens (`legacy_max_tokens: true` in a study)"
        yield "max_completion_tokens", how
