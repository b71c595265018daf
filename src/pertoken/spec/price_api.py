"""An API's price per million tokens: typed in, or looked up offline in genai-prices."""

import re
from datetime import UTC, datetime
from typing import Any

from pertoken.errors import InputError, did_you_mean
from pertoken.spec.document import YamlNode
from pertoken.spec.price import plain_number
from pertoken.spec.values import Spec

ANY_MODEL = "*"
_NAMED = re.compile(r"(?!usd|us ?\$)([a-z][\w.-]*)\s*/\s*(\S.*)", re.I)


class ApiPrice(Spec, frozen=True, kw_only=True, omit_defaults=True):
    """USD per million tokens."""

    input: float
    """US dollars per million input tokens."""
    output: float
    """US dollars per million output tokens."""
    cached_input: float | None = None
    """US dollars per million input tokens that a hosted API reports to `bench` as cached."""
    # Where it was looked up, and on which day.
    source: str | None = None
    date: str | None = None

    @classmethod
    def parse(cls, text: str) -> "ApiPrice":
        if named := _NAMED.fullmatch(text.strip()):
            return _looked_up(named[1], named[2])
        parts = text.split("/")
        if len(parts) not in (2, 3):
            raise InputError(
                f'"{text}" is not an API price; give the dollars per million input and output '
                "tokens, like 0.15/0.60 (0.02/0 for embeddings, 0.15/0.60/0.075 with cached "
                "input), or a provider and a model, like groq/qwen/qwen3-32b"
            )
        inputs, outputs, *cached = map(plain_number, parts)
        return cls(input=inputs, output=outputs, cached_input=cached[0] if cached else None)

    @property
    def text(self) -> str:
        """As `parse` reads it. It has no exponent."""
        amounts = (self.input, self.output, self.cached_input)
        return "/".join(f"{usd:.12f}".rstrip("0").rstrip(".") for usd in amounts if usd is not None)

    def per_million(self, inputs: float, total: float, cached_share: float = 0.0) -> float:
        """The price of a million tokens, if `inputs` of every `total` are input."""
        saved = 0 if self.cached_input is None else (self.input - self.cached_input) * cached_share
        return ((self.input - saved) * inputs + self.output * (total - inputs)) / total


def read_api_prices(node: YamlNode) -> dict[str, ApiPrice]:
    """Read either one price for all models, or a mapping from models to prices."""
    is_one = not isinstance(node.value, dict) or {"input", "output"} & set(node.value)
    prices = {}
    for model, value in ({ANY_MODEL: node} if is_one else node.mapping("api_prices")).items():
        with value.located():
            if not isinstance(value.value, dict):
                prices[model] = ApiPrice.parse(value.scalar("an API price"))
            elif set(value.value) - {"cached_input"} == {"input", "output"}:
                usd = {side: plain_number(each.scalar(side)) for side, each in value.value.items()}
                prices[model] = ApiPrice(
                    input=usd["input"], output=usd["output"], cached_input=usd.get("cached_input")
                )
            else:
                raise InputError(
                    "an API price is written like {input: 0.15, output: 0.60}, and may have "
                    "cached_input too"
                )
    return prices


def _looked_up(provider_name: str, model_name: str) -> ApiPrice:
    try:
        import genai_prices
        from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
    except ImportError:
        raise InputError(
            f"looking up {provider_name}/{model_name} needs genai-prices; install "
            "pertoken[prices], or give the price yourself, like 0.15/0.60"
        ) from None
    providers = get_snapshot().providers
    if not (provider := find_provider_by_id(providers, provider_name)):
        hint = did_you_mean(provider_name, (each.id for each in providers))
        raise InputError(f'genai-prices has no provider "{provider_name}"{hint}')
    if not (model := provider.find_model(model_name.lower(), all_providers=providers)):
        hint = did_you_mean(model_name, (each.id.lower() for each in provider.models))
        raise InputError(f'genai-prices has no model "{model_name}" at {provider.id}{hint}')
    # Some prices depend on the time of day, and a report must not.
    noon = datetime.now(UTC).replace(hour=12, minute=0)
    prices, name = model.get_prices(noon), f"{provider.id}/{model.id}"
    sides: list[Any] = [prices.input_mtok, prices.output_mtok]
    if sides[0] is None:
        raise InputError(f"genai-prices has no price per token for {name}")
    steps = [tier.start for side in sides for tier in getattr(side, "tiers", ())]
    notes = [
        f"{name} in genai-prices {genai_prices.__version__}",
        steps and f"for prompts of up to {min(steps):,} tokens",
        prices.requests_kcount and "without its fee per request",
        any(model.get_prices(noon.replace(hour=hour)) != prices for hour in range(24))
        and "at noon UTC",
    ]
    input_usd, output_usd = (float(getattr(side, "base", side) or 0) for side in sides)
    source = ", ".join(note for note in notes if isinstance(note, str))
    cached: Any = prices.cache_read_mtok
    return ApiPrice(
        input=input_usd,
        output=output_usd,
        cached_input=None if cached is None else float(getattr(cached, "base", cached)),
        source=source,
        date=str(noon.date()),
    )
