"""A workload: which prompts are sent, and how long their replies are."""

from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta
from msgspec.structs import fields, replace

from pertoken.errors import InputError
from pertoken.spec.images import check_images
from pertoken.spec.limits import MOST_TOKENS, MOST_WORKING_SET
from pertoken.spec.values import FilePath, Natural, Positive, Seconds, Spec, Users

Length = Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
ExtraLength = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
# A ratio of 1 is refused by `check_range_ratio`, which says why.
Ratio = Annotated[float, Meta(ge=0, le=1)]
Endpoint = Literal["completions", "chat", "responses", "embeddings", "rerank"]
# The endpoints whose replies have no tokens.
WITHOUT_OUTPUT: tuple[Endpoint, ...] = ("embeddings", "rerank")
# The sampling parameters that have a flag in `bench`, which stores them in `extra_body`.
SAMPLING = (
    *("temperature", "top_p", "min_p", "top_k"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# Each endpoint's path, after /v1. Chat comes before completions, whose ending it shares.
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
MOST_IMAGES = 255
Images = Annotated[int, Meta(ge=0, le=MOST_IMAGES)]


def check_range_ratio(ratio: float | None) -> None:
    if ratio == 1:
        raise InputError(
            "a range ratio must be below 1, since a length L is drawn from L × (1 ± the ratio). "
            "In SGLang and older vLLM, 1 means fixed lengths; here that is 0"
        )


class _Workload(Spec, frozen=True, kw_only=True, tag_field="kind"):
    """Which prompts are sent, and how long the replies are. Every kind of workload has these
    keys."""

    endpoint: Endpoint = "completions"
    """The API that is called. Only `pertoken bench` can measure `embeddings` and `rerank`."""
    seed: Natural = 0
    """Decides the lengths, the rows and the arrival times."""
    ignore_eos: bool = True
    """Whether a reply runs to its full length, even if the model would end it sooner."""
    prompt_format: Literal["text", "token_ids"] = "text"
    """With token ids, the server need not tokenize. Only made-up prompts can be sent as ids."""
    reuse_prompts: bool = False
    """Whether every run sends the same prompts, so that they can hit the server's prefix cache."""
    extra_body: dict[str, Any] = {}
    """More keys for each request's body, like `{temperature: 0}`. They replace pertoken's own."""
    legacy_max_tokens: bool = False
    """Limits chat replies with `max_tokens`, for a server that does not know
    `max_completion_tokens`."""
    lora_modules: tuple[str, ...] = ()
    """LoRA adapters that the server has. Each request names one of them as its model."""
    lora_assignment: Literal["random", "round-robin"] = "random"
    """How a request's adapter is picked."""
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
        return self.endpoint not in WITHOUT_OUTPUT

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
    """Prompts of exact lengths."""

    input_tokens: Length = 1024
    """The length of a prompt."""
    output_tokens: Length = 128
    """The length of a reply."""
    range_ratio: Ratio = 0.0
    """Each length L is drawn from L × (1 ± this ratio), so 0 gives fixed lengths. It must be below
    1."""
    output_range_ratio: Ratio | None = None
    """The same for the replies alone. Default: `range_ratio`."""
    prefix_tokens: ExtraLength = 0
    """The length of a shared prefix, which comes on top of `input_tokens`."""
    prefixes: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    """How many different shared prefixes there are."""
    text: FilePath | None = None
    """A text from which the prompts are cut. Default: made-up words."""
    batch_size: Annotated[int, Meta(ge=1, le=MOST_BATCH)] = 1
    """The number of texts in a request for embeddings, or of documents in one to rerank."""
    reranker: bool = True
    """A reranker reads the query with each document, and `input_tokens` is the length of that pair.
    With `false`, an embedding model reads them apart: each has that length, and the query is one of
    the batch."""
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
    """The first question of each conversation in a ShareGPT file."""

    path: FilePath
    """The ShareGPT file."""
    output_tokens: Length | None = None
    """The length of a reply. Default: that of the recorded reply."""
    shuffle: bool = True
    """Whether the rows are sent in random order."""
    oversample: bool = True
    """Whether to start again when the rows run out. Repeated rows get new first tokens, so that
    they miss the prefix cache."""


class Custom(_Workload, frozen=True, kw_only=True, tag="custom"):
    """Your own prompts, messages or request bodies, or an OpenAI batch file."""

    path: FilePath
    """The file of prompts."""
    output_tokens: Length | None = None
    """The length of a reply. Default: the row's own, or else 256."""
    shuffle: bool = True
    """Whether the rows are sent in random order."""
    oversample: bool = True
    """Whether to start again when the rows run out. Repeated rows get new first tokens, so that
    they miss the prefix cache."""
    chat_template: bool = True
    """Whether prompts for the completions endpoint are wrapped in the model's chat template, if it
    has one."""
    columns: Columns = {}
    """The file's names for its columns, like `{input_tokens: size}`. Default: detected."""


class Trace(_Workload, frozen=True, kw_only=True, tag="trace"):
    """Your request log, or a Mooncake, Azure or BurstGPT trace."""

    path: FilePath
    """The log, in CSV or JSON Lines."""
    format: Literal["auto", "mooncake", "azure", "burstgpt", "log"] = "auto"
    """The columns usually show the format. With `log`, all of a published trace is read before it
    is sent."""
    block_tokens: Length = 512
    """The tokens that each hash id stands for. The default is Mooncake's."""
    time_unit: Positive = 0.001
    """The seconds in one unit of the trace's times. The default is Mooncake's."""
    model: str | None = None
    """Keeps only this model's rows. Default: all rows."""
    shuffle: bool = False
    """Whether to draw rows at random and without end, and ignore their times."""
    send: Literal["auto", "requests", "lengths"] = "auto"
    """Whether to send the rows' own requests, or made-up words of their lengths. `auto` sends what
    the rows have."""
    columns: Columns = {}
    """The file's names for its columns, like `{input_tokens: size}`. Default: detected."""


class Sessions(_Workload, frozen=True, kw_only=True, tag="sessions"):
    """Conversations: a turn carries the system prompt, the user's history and earlier replies."""

    users: Users = 16
    """How many users each hold one conversation."""
    working_set: Annotated[float, Meta(gt=0, le=MOST_WORKING_SET)] | None = None
    """The size of all conversations together, as a multiple of the GPUs' KV cache. It replaces
    `users`."""
    system_tokens: ExtraLength = 256
    """The length of the system prompt, which all users share."""
    history_tokens: ExtraLength = 2048
    """The length of each user's own history before the first turn."""
    turns: Annotated[int, Meta(ge=1, le=1000)] = 3
    """How many messages each user sends."""
    input_tokens: Length = 64
    """The length of a message."""
    output_tokens: Length = 64
    """The length of a reply."""
    pause: Seconds = 0.0
    """The mean wait between the end of a reply and the user's next message."""
    pause_distribution: Literal["constant", "exponential", "lognormal"] = "exponential"
    """How the pauses are drawn."""
    path: FilePath | None = None
    """A ShareGPT file, whose messages and reply lengths replace `input_tokens` and
    `output_tokens`."""


class RandomMm(Random, frozen=True, kw_only=True, tag="random-mm"):
    """Random text with generated images, for a vision model. The lengths are those of the text.

    Its `endpoint` is `chat` by default, and may be `responses`.
    """

    endpoint: Endpoint = "chat"
    """The API that is called: chat or responses, since only messages can hold images."""
    images: Images = 1
    """The number of images in a request. With `max_images`, it is the smallest number."""
    max_images: Images | None = None
    """If this is given, a request's number of images is drawn evenly from `images` up to it."""
    image_size: str = "256x256, 1280x720"
    """The width and height in pixels. Each image is drawn from the sizes between commas, which may
    have weights, as in `256x256=0.7, 1280x720=0.3`."""

    @property
    def most_images(self) -> int:
        return self.images if self.max_images is None else self.max_images

    def __post_init__(self) -> None:
        if not self.sends_messages:
            raise InputError(
                f"the {self.endpoint} endpoint takes no images; use the chat or responses endpoint"
            )
        super().__post_init__()
        if self.most_images < self.images:
            raise InputError("max_images cannot be less than images")
        check_images(self.image_size, self.most_images)


class Sonnet(_Workload, frozen=True, kw_only=True, tag="sonnet"):
    """Prompts that ask the model to choose from random lines of a poem."""

    path: FilePath
    """A text file, whose lines are drawn at random."""
    input_tokens: Length = 550
    """The length of a prompt, with its shared prefix and the chat template."""
    output_tokens: Length = 150
    """The length of a reply."""
    prefix_tokens: ExtraLength = 200
    """All prompts begin alike for this many tokens, which are a part of `input_tokens`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prefix_tokens >= self.input_tokens:
            raise InputError(
                f"a sonnet's input of {self.input_tokens:,} tokens includes its shared prefix of "
                f"{self.prefix_tokens:,}, so it must be longer than that"
            )


class _Questions(_Workload, frozen=True, kw_only=True):
    output_tokens: Length | None = None
    """The length of a reply. Default: the one that vLLM's client has for the dataset."""
    shuffle: bool = True
    """Send the rows in a random order, which the seed decides."""
    oversample: bool = True
    """Start again, with a new salt, when the rows run out."""
    chat_template: bool = True
    """Wrap prompts for the completions endpoint in the model's chat template, if it has one."""


class SpecBench(_Questions, frozen=True, kw_only=True, tag="spec_bench"):
    """The first turn of each question in Spec-Bench, a dataset for speculative decoding."""

    path: FilePath
    """The dataset's question.jsonl, or another file with a list of `turns` in each row."""
    category: str | None = None
    """Keep only the rows of this category, such as `translation`."""


class Hf(_Questions, frozen=True, kw_only=True, tag="hf"):
    """The questions of a text dataset from the Hugging Face Hub, in JSON, JSON Lines or CSV."""

    dataset: str | None = None
    """The dataset's name on the hub, like org/name. Beside a `path`, it is only a label."""
    path: FilePath | None = None
    """The dataset's file or folder, if it is on disk."""
    subset: str | None = None
    """Of several files, take the one that has this word in its path."""
    split: str | None = None
    """The same for a split, such as `test`. Default: `train`, if there are several."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.dataset or self.path):
            raise InputError("an hf workload needs the name of a dataset, or a path")


Workload = Random | ShareGpt | Custom | Trace | Sessions | RandomMm | Sonnet | SpecBench | Hf
