import re
import sys
from datetime import UTC, datetime

import genai_prices
import pytest

from pertoken.errors import InputError
from pertoken.spec.price_api import ApiPrice
from pertoken.spec.report_settings import ReportSettings


@pytest.mark.parametrize(
    "name", ["groq/qwen/qwen3-32b", "OpenAI/GPT-4o-mini", "openai/text-embedding-3-small"]
)
def test_a_named_price_is_what_the_package_charges_and_says_when_it_was_looked_up(name):
    price, (provider, model) = ApiPrice.parse(name), name.lower().split("/", 1)
    usage = genai_prices.Usage(input_tokens=3000, output_tokens=1000)
    charged = genai_prices.calc_price(usage, model, provider_id=provider).total_price
    assert 3 * price.input + price.output == pytest.approx(1000 * float(charged))
    assert price.source == f"{name.lower()} in genai-prices {genai_prices.__version__}"
    assert 0 <= (datetime.now(UTC).date() - datetime.fromisoformat(price.date).date()).days <= 1


def test_a_price_that_rises_with_the_prompt_says_so():
    name, tiered = next(
        (f"{provider.id}/{model.id}", price)
        for provider in genai_prices.data_snapshot.get_snapshot().providers
        for model in provider.models
        if hasattr(price := getattr(model.prices, "input_mtok", None), "tiers")
    )
    price = ApiPrice.parse(name)
    assert price.input == float(tiered.base)
    assert f"prompts of up to {tiered.tiers[0].start:,} tokens" in price.source


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("grok-cloud/qwen3-32b", "no provider"),
        ("groq/qwen3-32b", 'did you mean "qwen/qwen3-32b"'),
        ("openai/whisper-1", "no price per token"),
        ("gpt-4o-mini", "a provider and a model"),
    ],
)
def test_an_unknown_price_is_never_free(name, cause):
    with pytest.raises(InputError, match=cause):
        ApiPrice.parse(name)


def test_only_a_lookup_needs_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert ApiPrice.parse("USD 0.15/USD 0.60") == ApiPrice(input=0.15, output=0.6)
    with pytest.raises(InputError, match=re.escape("pertoken[prices]")):
        ApiPrice.parse("openai/gpt-4o-mini")


def test_a_models_price_covers_its_family():
    own, other = ApiPrice(input=1, output=2), ApiPrice(input=3, output=4)
    settings = ReportSettings(api_prices={"*": other, "Qwen/Qwen3-32B": own})
    assert settings.api_price("Qwen/Qwen3-32B-FP8", "qwen3-32b") == own
    assert settings.api_price("Qwen/Qwen3-8B", "Qwen3-8B") == other
