"""Static model metadata: prices, token limits, and support for temperature and tools."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...config.model_config import ModelConfig
from .pricing import (
    CACHE_WRITE_RATE,
    INPUT_RATE,
    OUTPUT_RATE,
    PriceEntry,
    TokenDetails,
    compute_cost,
    compute_max_cost,
)

KNOWN_MODEL_MAX_TOKENS = 32_768
UNKNOWN_MODEL_MAX_TOKENS = 8_192
UNKNOWN_MODEL_CONTEXT_TOKENS = 128_000
CLAUDE_CACHE_WRITE_FACTOR = 1.25  # times the input rate

PriceTable = Mapping[str, dict[str, Any]]

# Path segments that select an API or a region of a provider, and are not part of the model's name.
_ROUTE_PREFIX = re.compile(
    r"(converse|converse_like|invoke|chat_completions|responses|openai|mantle|nova|nova-2|models"
    r"|[a-z]{2}(-[a-z]+)+-\d)/"
)
# OpenRouter charges the vendor's own price for these vendors' proprietary models.
_OPENROUTER_VENDORS = {"google": "gemini", "openai": "openai", "anthropic": "anthropic", "x-ai": "xai"}
_ZERO_RATES = {INPUT_RATE: 0, OUTPUT_RATE: 0}


@dataclass(frozen=True)
class Card:
    output_cap: int = UNKNOWN_MODEL_MAX_TOKENS
    prices: PriceEntry = field(default_factory=dict)
    takes_temperature: bool = True
    takes_tools: bool = False  # whether the provider handles `Request.chat`
    context_tokens: int = UNKNOWN_MODEL_CONTEXT_TOKENS

    def compute_cost(
        self, input_tokens: int, output_tokens: int, details: TokenDetails | None = None
    ) -> float | None:
        now = datetime.now(UTC)
        return compute_cost(self.prices, input_tokens, output_tokens, details or TokenDetails(), now)

    def compute_max_cost(self, input_tokens: int, output_tokens: int) -> float | None:
        return compute_max_cost(self.prices, input_tokens, output_tokens, datetime.now(UTC))

    def overridden_by(self, config: ModelConfig) -> "Card":
        price = config.price
        prices = {INPUT_RATE: price.input / 1e6, OUTPUT_RATE: price.output / 1e6} if price else self.prices
        if price and "claude" in config.name:  # a conversation's cache markers incur this rate
            prices = {**prices, CACHE_WRITE_RATE: CLAUDE_CACHE_WRITE_FACTOR * price.input / 1e6}
        return replace(
            self,
            prices=prices,
            output_cap=config.max_tokens or self.output_cap,
            takes_tools=self.takes_tools and config.tool_protocol == "auto",
            context_tokens=config.context_tokens or self.context_tokens,
        )


@cache
def get_model_card(name: str) -> Card:
    """Return the card of `provider/model` from litellm's table."""
    entry = find_entry(load_price_table(), name)
    if entry is None:
        return Card(takes_tools=True)
    only_default_sampling = entry.get("litellm_provider") in ("openai", "azure") and entry.get(
        "supports_reasoning"
    )
    return Card(
        output_cap=min(
            KNOWN_MODEL_MAX_TOKENS, int(entry.get("max_output_tokens") or UNKNOWN_MODEL_MAX_TOKENS)
        ),
        prices=entry,
        takes_temperature=entry.get("supports_sampling_params", True) and not only_default_sampling,
        takes_tools=entry.get("supports_function_calling") is not False,
        context_tokens=int(entry.get("max_input_tokens") or UNKNOWN_MODEL_CONTEXT_TOKENS),
    )


def load_price_table() -> PriceTable:
    """Read the table that litellm ships, without its 3 s import."""
    package = find_spec("litellm")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("litellm is not installed")
    with Path(package.origin).with_name("model_prices_and_context_window_backup.json").open("rb") as stream:
        table: PriceTable = json.load(stream)
    return table


def find_entry(table: PriceTable, name: str) -> dict[str, Any] | None:
    for key, provider in _iterate_keys(name):
        entry = table.get(key, {})
        entry = table.get(entry.get("alias_of", ""), entry)
        # Another provider's price for the same model does not apply.
        if entry and entry.get("litellm_provider", "").startswith(provider):
            return entry
    provider, _, model = name.partition("/")
    if provider != "openrouter":
        return None
    if model.endswith(":free"):
        return _ZERO_RATES
    vendor, _, model = model.partition("/")
    if vendor not in _OPENROUTER_VENDORS or model.startswith("gemma"):
        return None
    model = model.replace(".", "-") if vendor == "anthropic" else model
    return find_entry(table, f"{_OPENROUTER_VENDORS[vendor]}/{model}")


def _iterate_keys(name: str) -> Iterator[tuple[str, str]]:
    """Yield table keys for `name`, most specific first, each with the provider that its entry must have."""
    provider, _, model = name.partition("/")
    while True:
        yield f"{provider}/{model}" if model else name, ""
        yield model, provider
        prefix = _ROUTE_PREFIX.match(model)
        if not prefix or provider not in ("bedrock", "bedrock_mantle", "openai", "azure", "gemini"):
            break
        model = model[prefix.end() :]
    if model.startswith("ft:"):  # ft:BASE:ORGANIZATION:SUFFIX:ID
        yield ":".join(model.split(":")[:2]), provider
    if provider == "ollama_chat":
        yield f"ollama/{model}", ""
