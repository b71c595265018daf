"""A workload: which prompts are sent, and how long their replies are."""

from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta
from msgspec.structs import fields, replace

from pertoken.errors import InputError
from pertoken.spec.limits import MOST_TOKENS, MOST_WORKING_SET
from pertoken.spec.values import FilePath, Natural, Positive, Seconds, Spec, Users

Length = Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
ExtraLength = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
# A ratio of 1 is refused by `check_range_ratio`, which says why.
Ratio = Annotated[float, Meta(ge=0, le=1)]
Endpoint = Literal["completions", "chat", "responses", "embeddings", "rerank"]
# Each endpoint's path, after /v1.
ROUTES: dict[Endpoint, str] = {
    "chat": "/chat/completions",
    "completions": "/completions",
    "responses": "/responses",
    "embeddings": "/embeddings",
    "rerank": "/rerank",
}
# For a field such as "input_tokens", the file's column that holds it.
Columns = dict[str, str]
MOST_BATCH = 100_000


def check_range_ratio(ratio: float | None) -> None:
    if ratio == 1:
        raise InputError(
            "a range ratio must be below 1, since a length L is drawn from L × (1 ± the ratio). "
            "In SGLang and older vLLM, 1 means fixed lengths; here that is 0"
        )


class _Workload(Spec, frozen=True, kw_only=True, tag_field="kind"):
    endpoint: Endpoint = "completions"
    seed: Natural = 0
    ignore_eos: bool = True
    # With token ids, the server need not tokenize. Only synthetic prompts can be sent as ids.
    prompt_format: Literal["text", "token_ids"] = "text"
    # Send the same prompts in every run, so that they can hit the server's prefix cache.
    reuse_prompts: bool = False
    extra_body: dict[str, Any] = {}
    # Limit chat replies with max_tokens, for a server that does not know max_completion_tokens.
    legacy_max_tokens: bool = False
    # Each request names one of these adapters as its model.
    lora_modules: tuple[str, ...] = ()
    lora_assignment: Literal["random", "round-robin"] = "random"
    _file_key: ClassVar[str] = "path"

    @property
    def file(self) -> str | None:
        return getattr(self, self._file_key, None)

    @property
    def sends_messages(self) -> bool:
        """Whether the server applies its chat template."""
        return self.endpoint in ("chat", "responses")

    @property
    def generates(self) -> bool:
        """Whether replies have tokens. Embeddings and rerank scores have none."""
        return self.endpoint not in ("embeddings", "rerank")

    @property
    def states_output(self) -> bool:
        """Whether `output_tokens` differs from its default."""
        return any(
            field.name == "output_tokens" and getattr(self, field.name) != field.default
            for field in fields(self)
        )

    def with_file(self, path: str) -> Self:
        return replace(self, **{self._file_key: path})

    def __post_init__(self) -> None:
        if self.endpoint == "rerank" and not isinstance(self, Random):
            raise InputError("the rerank endpoint needs a query and documents: send random prompts")
        if not self.generates and isinstance(self, Trace | Sessions):
            raise InputError(
                "traces and sessions need replies, and the embeddings endpoint gives none; send "
                "random prompts, or a dataset"
            )
        if self.prompt_format == "text":
            return
        if self.endpoint not in ("completions", "embeddings"):
            raise InputError(
                f"the {self.endpoint} endpoint takes no token ids; send text, or use completions"
            )
        if not isinstance(self, Random | Trace):
            raise InputError("only random and trace workloads can be sent as token ids")


class Random(_Workload, frozen=True, kw_only=True, tag="random"):
    input_tokens: Length = 1024
    output_tokens: Length = 128
    # A length L is drawn from L × (1 ± the ratio).
    range_ratio: Ratio = 0.0
    # The default is the same as `range_ratio`.
    output_range_ratio: Ratio | None = None
    # One of `prefixes` shared prefixes comes before the input, on top of its length.
    prefix_tokens: ExtraLength = 0
    prefixes: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    # A text file from which the prompts are cut, in place of made-up words.
    text: FilePath | None = None
    # The texts in a request for embeddings, or the documents in one to rerank.
    batch_size: Annotated[int, Meta(ge=1, le=MOST_BATCH)] = 1
    # A reranker reads the query with each document, and `input_tokens` is the length of that pair.
    # An embedding model reads them apart: each has that length, and the query is one of the batch.
    reranker: bool = True
    _file_key: ClassVar[str] = "text"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range_ratio(self.range_ratio)
        check_range_ratio(self.output_range_ratio)
        if self.batch_size > 1 and self.generates:
            raise InputError("only the embeddings and rerank endpoints take a batch size")
        if self.batch_size > 1 and self.prompt_format != "text":
            raise InputError("a batch cannot be sent as token ids; send text")
        if self.endpoint == "rerank" and self.prefix_tokens:
            raise InputError("a query and its documents take no shared prefix; leave it out")
        if not self.reranker and (self.endpoint != "rerank" or self.batch_size < 2):
            raise InputError(
                "without a reranker, give the rerank endpoint and a batch size of at least 2: "
                "the query and a document"
            )


class ShareGpt(_Workload, frozen=True, kw_only=True, tag="sharegpt"):
    path: FilePath
    # The default is the length of the recorded reply.
    output_tokens: Length | None = None
    shuffle: bool = True
    # Start again, with a new salt, when the rows run out.
    oversample: bool = True


class Custom(_Workload, frozen=True, kw_only=True, tag="custom"):
    path: FilePath
    # The default is a row's own length, or else 256.
    output_tokens: Length | None = None
    shuffle: bool = True
    oversample: bool = True
    # Wrap prompts for the completions endpoint in the model's chat template, if it has one.
    chat_template: bool = True
    columns: Columns = {}


class Trace(_Workload, frozen=True, kw_only=True, tag="trace"):
    path: FilePath
    # The columns show the format. With "log", all of a published trace is read before it is sent.
    format: Literal["auto", "mooncake", "azure", "burstgpt", "log"] = "auto"
    # The tokens per hash id, and the seconds per unit of time. The defaults are Mooncake's.
    block_tokens: Length = 512
    time_unit: Positive = 0.001
    # Keep only this model's rows.
    model: str | None = None
    # Draw rows at random and without end, and ignore their times.
    shuffle: bool = False
    # The rows' own requests, or made-up words of their lengths. "auto" sends what the rows have.
    send: Literal["auto", "requests", "lengths"] = "auto"
    columns: Columns = {}


class Sessions(_Workload, frozen=True, kw_only=True, tag="sessions"):
    """Conversations: a turn carries the system prompt, the user's history and earlier replies."""

    users: Users = 16
    # The size of all conversations as a multiple of the KV capacity. It replaces `users`.
    working_set: Annotated[float, Meta(gt=0, le=MOST_WORKING_SET)] | None = None
    system_tokens: ExtraLength = 256
    history_tokens: ExtraLength = 2048
    turns: Annotated[int, Meta(ge=1, le=1000)] = 3
    input_tokens: Length = 64
    output_tokens: Length = 64
    # The mean wait between a reply's end and the user's next message.
    pause: Seconds = 0.0
    pause_distribution: Literal["constant", "exponential", "lognormal"] = "exponential"
    # A ShareGPT file, whose messages and reply lengths replace `input_tokens` and `output_tokens`.
    path: FilePath | None = None


Workload = Random | ShareGpt | Custom | Trace | Sessions
