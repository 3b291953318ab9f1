import socket
from datetime import UTC, datetime

import pytest

from ratchet.runner.config.model_config import ModelConfig
from ratchet.runner.llm.providers.addresses import resolve_billing_name
from ratchet.runner.llm.providers.catalog import find_entry, get_model_card, load_price_table
from ratchet.runner.llm.providers.pricing import TokenDetails, compute_cost, compute_max_cost

# For these, litellm's lookup contacts a server or starts a login.
ONLINE_PROVIDERS = ("ollama", "lemonade", "huggingface", "github_copilot", "chatgpt", "microsoft_365_copilot")


@pytest.fixture(scope="module")
def table():
    return load_price_table()


def list_model_names(table):
    for key, entry in table.items():
        entry = table[entry.get("alias_of", key)]
        provider = entry.get("litellm_provider", "").split("-")[0].replace("bedrock_converse", "bedrock")
        has_rates = {"input_cost_per_token", "output_cost_per_token"} <= set(
            entry
        ) or "tiered_pricing" in entry
        if (
            entry.get("mode") in ("chat", "responses")
            and has_rates
            and not provider.startswith(ONLINE_PROVIDERS)
        ):
            yield key if "/" in key else f"{provider}/{key}"
            if entry["litellm_provider"] == "bedrock_converse" and "/" not in key:
                yield f"bedrock/converse/{key}"


@pytest.mark.filterwarnings("ignore::UserWarning:pydantic")
@pytest.mark.parametrize(
    ("input_tokens", "cached_tokens"),
    [(1000, 400), *(pytest.param(*counts, marks=pytest.mark.long) for counts in [(1000, 0), (300_000, 400)])],
)
def test_compute_cost_agrees_with_litellm_for_whole_table(table, monkeypatch, input_tokens, cached_tokens):
    from ratchet.runner.llm.providers.via_litellm import litellm  # too slow for every worker's collection

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("litellm attempted a connection"))
    names, mismatches = list(list_model_names(table)), {}
    usage = litellm.Usage(
        prompt_tokens=input_tokens,
        completion_tokens=500,
        total_tokens=input_tokens + 500,
        prompt_tokens_details={"cached_tokens": cached_tokens},
        completion_tokens_details={"reasoning_tokens": 200},
    )
    for name in names:
        entry, start_time = find_entry(table, name), datetime.now(UTC)
        provider = name.partition("/")[0].replace("amazon-nova", "amazon_nova")
        expected = sum(
            litellm.cost_per_token(name, input_tokens, 500, custom_llm_provider=provider, usage_object=usage)
        )
        costs = [  # at two times, in case an off-peak window opens in between
            compute_cost(entry or {}, input_tokens, 500, TokenDetails(cached_tokens, 0, 200), now)
            for now in (start_time, datetime.now(UTC))
        ]
        # For Perplexity, litellm omits the request fees and long-prompt rates that its own table lists.
        is_above_known_undercount = provider == "perplexity" and costs[0] > expected
        if pytest.approx(expected) not in costs and not is_above_known_undercount:
            mismatches[name] = (costs[0], expected)
        else:
            assert compute_max_cost(entry, input_tokens, 500, start_time) >= costs[0] - 1e-12, name
    assert len(names) > 5000
    # litellm resolves this name to the entry of perplexity/sonar, although it has its own.
    assert mismatches.keys() <= {"perplexity/perplexity/sonar"}, mismatches


def test_compute_cost_applies_scheduled_price_from_effective_time(table):
    entry = find_entry(table, "gemini/gemini-3.7-flash")
    times = datetime(2027, 1, 1, 7, 59, tzinfo=UTC), datetime(2027, 1, 1, 8, tzinfo=UTC)
    costs = [compute_cost(entry, 100_000, 0, TokenDetails(), now) for now in times]
    assert costs == pytest.approx([0.075, 0.15])


@pytest.mark.parametrize(("hour", "expected"), [(13, 2), (14, 1), (23, 1), (0, 2)])
def test_compute_cost_discounts_off_peak_hours_but_not_the_ceiling(hour, expected):
    off_peak = {"hours_utc": "14:00-00:00", "input_cost_per_token": 1}
    entry = {"input_cost_per_token": 2, "output_cost_per_token": 0, "off_peak_pricing": off_peak}
    now = datetime(2027, 1, 4, hour, tzinfo=UTC)
    assert (compute_cost(entry, 1, 0, TokenDetails(), now), compute_max_cost(entry, 1, 0, now)) == (
        expected,
        2,
    )


@pytest.mark.parametrize(
    ("model", "api_base", "expected_name"),
    [
        (
            "gemini-2.5-pro",
            "https://generativelanguage.googleapis.com/v1beta/openai/",
            "gemini/gemini-2.5-pro",
        ),
        ("google/gemini-2.5-pro", "https://openrouter.ai/api/v1", "gemini/gemini-2.5-pro"),
        ("anthropic/claude-sonnet-4.5", "https://openrouter.ai/api/v1", "anthropic/claude-sonnet-4-5"),
        ("openai/gpt-oss-120b", "https://api.groq.com/openai/v1", "groq/openai/gpt-oss-120b"),
    ],
)
def test_resolve_billing_name_finds_price_from_address(model, api_base, expected_name):
    name = resolve_billing_name(ModelConfig(name=f"openai/{model}", api_base=api_base))
    assert (
        get_model_card(name).compute_cost(1000, 1000)
        == get_model_card(expected_name).compute_cost(1000, 1000)
        > 0
    )
