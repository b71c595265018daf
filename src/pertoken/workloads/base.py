"""The interface that every kind of workload implements."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Generic, TypeVar, cast

from msgspec.structs import replace

from pertoken.errors import InputError
from pertoken.files import cached_per_file, regular_file
from pertoken.spec.workload import Workload
from pertoken.workloads.context import Context, with_room
from pertoken.workloads.prompt import Prompt, PromptBuilder

W = TypeVar("W", bound=Workload)
# How many rows of a file stand for all of them in an estimate.
SAMPLED_ROWS = 1000
NO_TIMES = (
    "a replay at recorded times needs a workload of kind trace, with a column of times and without "
    "shuffle; otherwise give a rate"
)


class WorkloadKind(ABC, Generic[W]):
    """The behaviour of one workload. A length is None if it depends on the workload's file."""

    # Whether a prompt leads to later turns, which the same shard must send.
    multi_turn = False
    # A load with no count and no duration is measured in steady state, if the workload is endless.
    steady_by_default = True
    # What it sends that the planner and the simulator have no model of, like "images".
    not_modelled: str | None = None
    # How the length check's error begins.
    too_long = "input plus output reaches {:,} tokens"

    def __init__(self, workload: W) -> None:
        self.workload = workload

    @abstractmethod
    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]: ...

    def lengths(self, builder: PromptBuilder) -> Iterator[tuple[int, int]]:
        """Each prompt's input and output tokens. Without a tokenizer, inputs count as equal."""
        return ((one.input_tokens or 1, one.output_tokens) for one in self.prompts(builder))

    def size(self, kv_cache_tokens: int | None = None) -> int | None:
        """The number of requests that the workload holds, or None if it has no end."""
        return None

    @property
    def endless(self) -> bool:
        return True

    @property
    def made_up(self) -> bool:
        """Whether its prompts are random words, on which drafts and experts behave unusually."""
        return False

    def settled(self) -> W:
        """The workload with the settings that its file decides, such as the chat endpoint."""
        return self.workload

    @property
    def note(self) -> str | None:
        """What was found in the workload's file, and how it is sent."""
        return " ".join(self._notes()) or None

    def _notes(self) -> Iterator[str]:
        workload = self.workload
        if not workload.generates and workload.states_output:
            yield f"The {workload.endpoint} endpoint generates nothing, so output_tokens is unused."

    def check_endless(self) -> None:
        if not self.endless:
            raise InputError(
                "a steady load needs a workload that never runs out: random prompts, a dataset "
                "with oversample, or a trace with shuffle"
            )

    def check_timed(self) -> None:
        if self.recorded_seconds(1) is None:
            raise InputError(NO_TIMES)

    def max_concurrency(self) -> int | None:
        """The most requests that can be in flight at once, if the workload limits that."""
        return None

    def mean_lengths(self) -> tuple[int, int] | None:
        """The input and output tokens of an average request."""
        return None

    def typical_lengths(self) -> tuple[int, int]:
        """Like `mean_lengths`, but estimated from the first rows where they are in a file."""
        lengths = self.mean_lengths()
        assert lengths, "a kind with a file overrides this"
        return lengths

    def recorded_seconds(self, requests: int | None) -> float | None:
        """When the last of its first `requests` is due, if the workload has times of its own."""
        return None

    def pause_seconds(self) -> float:
        """The mean wait before a request that follows a reply."""
        return 0

    def longest(self) -> int | None:
        """The input plus output tokens of the longest request."""
        return None

    def context(self) -> Context:
        """The context that its longest request needs, with room for a chat template."""
        likely, most = self._longest_request()
        # A template writes tools and the like into the prompt.
        extra = len(json.dumps(self.workload.extra_body, default=str)) // 2
        turns = getattr(self.workload, "turns", 1)
        return Context(with_room(likely + extra, turns), most and with_room(most + extra, turns))

    def _longest_request(self) -> Context:
        return Context(self.longest() or 0, self.longest())

    def reusable_tokens(self) -> int | None:
        """The length of the prefix that a KV cache could serve again."""
        return None

    def stored_tokens(self, requests: Callable[[], int | None], kv_cache_tokens: int | None) -> int:
        """How many tokens a run leaves in a KV store, or 0 if that is unknown.

        `requests` is called only if needed, since counting them may read a whole trace.
        """
        return longest * (requests() or 0) if (longest := self.longest()) else 0

    def outgrows(self, kv_cache_tokens: int, mean_input: float) -> bool:
        """Whether the prefixes that it reuses are too many for a KV cache of this size."""
        return False

    def sped_up(self, factor: float) -> W:
        """The workload with its own waits shortened, for a simulator that runs faster."""
        return self.workload

    def _for_messages(self) -> W:
        """The workload with an endpoint that takes the chat requests in its file."""
        if not self.workload.generates:
            raise InputError(
                f"{self.path}: the rows are chat requests, and the embeddings endpoint takes only "
                'text; give each row a "prompt"'
            )
        if self.workload.sends_messages:
            return self.workload
        return replace(self.workload, endpoint="chat")

    def with_path(self, path: str) -> W:
        """The workload with its file in another place."""
        return cast(W, self.workload.with_file(path))

    def check(self, max_model_len: int | None = None, *, skip_long: bool = False) -> None:
        """Raise InputError if the workload's file is unusable or its requests are too long.

        With `skip_long`, it is enough that a typical request fits. The longer ones are then
        skipped and counted, as the long rows of a file always are.
        """
        tokens = self._length_to_fit(skip_long)
        if tokens and max_model_len and tokens > max_model_len:
            too_long = self.too_long if self.workload.generates else "an input has {:,} tokens"
            raise InputError(
                f"{too_long.format(tokens)}, and max_model_len is {max_model_len:,}; "
                "shorten the workload, or raise max_model_len"
            )

    @property
    def label(self) -> str:
        """The workload's name in a report. Runs with the same label are ranked together."""
        reused = ["reused prompts"] if self.workload.reuse_prompts else []
        endpoint = [] if self.workload.generates else [self.workload.endpoint]
        adapters = len(self.workload.lora_modules)
        lora = [f"{adapters:,}×LoRA"] if adapters else []
        return ", ".join([*endpoint, *self._label_parts(), *lora, *reused])

    @property
    def path(self) -> str | None:
        return self.workload.file

    @property
    def file_hash(self) -> str | None:
        """A hash of the workload's file, so that an edited file makes a new trial."""
        return _hash(self.path) if self.path else None

    @abstractmethod
    def _length_to_fit(self, skip_long: bool) -> int | None:
        """The tokens that the model's context must hold. It raises if the file is unusable."""

    @abstractmethod
    def _label_parts(self) -> list[str]:
        """Every setting that changes the work, like ["1,024 in", "128 out"]."""

    @property
    def _file_name(self) -> str:
        return PurePath(self.path or "").name


def mean_of(lengths: Sequence[tuple[int, int]]) -> tuple[int, int]:
    inputs, outputs = (round(sum(each) / len(lengths)) for each in zip(*lengths, strict=True))
    return max(1, inputs), max(1, outputs)


@cached_per_file
def _hash(path: str) -> str:
    try:
        with regular_file(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
