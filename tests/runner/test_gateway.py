import gzip
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.kernel.ledger import Ledger
from ratchet.kernel.stop_reasons import BudgetSpentError
from ratchet.runner.config.model_config import ModelConfig
from ratchet.runner.config.settings import Budget
from ratchet.runner.llm.gateway import ModelGateway, restore_reply
from ratchet.runner.llm.providers.base import ModelError, ModelRefusedError, Reply, Usage
from ratchet.runner.llm.providers.keys import Redactor
from ratchet.runner.llm.providers.transport import MAX_RESPONSE_BYTES
from tests.support.ledger_sql import connect_to_ledger, execute_sql, fetch_scalar
from tests.support.model_server import ModelServer, Response

OPENAI, GEMINI, LITELLM = "openai/m", "gemini/m", "hosted_vllm/m"
PRICE = {"input": 15, "output": 75}
BILLED_USAGE, BILLED_USD = (1000, 8000), 0.615


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr("ratchet.runner.llm.providers.retries._backoff", lambda _: 0)


@pytest.fixture
def server():
    with ModelServer(lambda _: "ok") as server:
        yield server


@pytest.fixture
def branch_ledger(tmp_path):
    with Ledger(tmp_path) as ledger:
        yield ledger.open_branch("evolve/test")


def call_model(branch_ledger, server, response, name=OPENAI, prompt="p", retry_count=0, **options):
    server.answer = response if callable(response) else lambda _: response
    url = server.openai_url if name in (OPENAI, LITELLM) else server.gemini_url
    config = ModelConfig(name=name, api_base=url, **{"price": PRICE, **options})
    return ModelGateway(branch_ledger, Budget(), retry_count, []).call_model(config, prompt, "propose", 1)


def build_completion(**usage):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}
    return {"choices": [choice], "usage": {"prompt_tokens": 1000, "completion_tokens": 100, **usage}}


@pytest.mark.parametrize("name", [OPENAI, LITELLM])
@pytest.mark.parametrize(
    ("response", "is_usage_reported"),
    [
        (Response("partial", finish="error", usage=BILLED_USAGE), True),
        (Response(status=500, body={"usage": {"prompt_tokens": 1000, "completion_tokens": 8000}}), True),
        (Response(drop=True), False),
        (Response("gateway timeout", 504), False),
    ],
)
def test_gateway_keeps_budget_when_billed_attempts_are_retried(
    branch_ledger, server, name, response, is_usage_reported
):
    with pytest.raises(ModelError):
        call_model(branch_ledger, server, response, name, "p" * 1000, retry_count=100, max_tokens=8000)
    totals = branch_ledger.state.get_state()
    assert len(server.requests) == len(execute_sql(branch_ledger.ledger.root, "SELECT id FROM calls")) >= 7
    if is_usage_reported:
        assert (totals.usd, totals.held_usd) == pytest.approx((len(server.requests) * BILLED_USD, 0))
    else:
        billed_usd = sum(1000 * 15e-6 + request.body["max_tokens"] * 75e-6 for request in server.requests)
        assert totals.usd == 0
        assert billed_usd <= totals.held_usd <= 5


@pytest.mark.parametrize("name", [OPENAI, GEMINI, LITELLM])
def test_gateway_keeps_reservation_after_timeout_but_not_after_rejection(branch_ledger, server, name):
    for status in (400, 429, 503):
        with pytest.raises(ModelError):
            call_model(branch_ledger, server, Response("no", status), name)
    assert tuple(
        getattr(branch_ledger.state.get_state(), key) for key in ("usd", "held_tokens", "unpriced_calls")
    ) == (0, 0, 0)
    release_event = threading.Event()
    with pytest.raises(ModelError):
        call_model(
            branch_ledger,
            server,
            lambda _: release_event.wait(30) and "",
            name,
            timeout=0.05,
            max_tokens=1000,
        )
    release_event.set()
    assert branch_ledger.state.get_state().held_usd == pytest.approx(513 * 15e-6 + 1000 * 75e-6)


def test_gateway_does_not_lower_max_tokens_below_mean_reply_length(branch_ledger, server):
    with pytest.raises(BudgetSpentError):
        for _ in range(20):
            call_model(branch_ledger, server, Response("ok", usage=(100, 7000)))
    assert min(request.body["max_tokens"] for request in server.requests) >= 7000
    assert 4.3 < branch_ledger.state.get_state().usd <= 5


def test_gateway_keeps_remaining_reservation_when_reply_omits_usage(branch_ledger, server):
    reply = call_model(branch_ledger, server, Response("ok", usage=None), max_tokens=1000)
    assert branch_ledger.state.get_state().usd == reply.usage.usd > 0
    assert reply.usage.usd + branch_ledger.state.get_state().held_usd == pytest.approx(
        513 * 15e-6 + 1000 * 75e-6
    )


@pytest.mark.parametrize("name", [OPENAI, "openrouter/acme/m"])
@pytest.mark.parametrize(
    ("usage", "expected_usd"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": {"total_cost": 0.25}}, 0.25),
        ({"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1.05),
        ({"cost": -1}, 0.0225),
    ],
)
def test_gateway_counts_reported_cost(branch_ledger, server, name, usage, expected_usd):
    call_model(branch_ledger, server, Response(body=build_completion(**usage)), name)
    assert branch_ledger.state.get_state().usd == pytest.approx(expected_usd)


def test_gateway_discounts_cached_tokens(branch_ledger, server):
    body = build_completion(prompt_tokens_details={"cached_tokens": 800})
    reply = call_model(branch_ledger, server, Response(body=body), "openai/gpt-4o", price=None)
    assert reply.usage.usd == pytest.approx(200 * 2.5e-6 + 800 * 1.25e-6 + 100 * 10e-6)


def test_gateway_stops_unpriced_model_at_budget_when_it_reports_costs(branch_ledger, monkeypatch):
    class CostReportingModel:
        name = "acme/m"

        def ask(self, prompt, temperature=None):
            return Reply("ok", "complete", "m", Usage(1, 1, 1.5))

        def ceiling(self, prompt):
            return Usage(1, 1)

    monkeypatch.setattr("ratchet.runner.llm.gateway.create_model", lambda *_: CostReportingModel())
    gateway = ModelGateway(branch_ledger, Budget(), 0, [])
    with pytest.raises(BudgetSpentError, match=r"budget\.usd"):
        for _ in range(10):
            gateway.call_model(ModelConfig(name="command", command="unused"), "p", "propose")
    assert branch_ledger.state.get_state().usd == 4.5


def test_gateway_refuses_unpriced_remote_model_without_token_budget(branch_ledger):
    """Constructing a model through the gateway sends no request."""
    remote = ModelConfig(name=OPENAI, api_base="https://models.invalid/v1")
    with pytest.raises(ModelRefusedError, match=r"`price: .*budget\.tokens"):
        ModelGateway(branch_ledger, Budget(), 0, []).get_model(remote)
    assert ModelGateway(branch_ledger, Budget(tokens=1000), 0, []).get_model(remote)
    assert ModelGateway(branch_ledger, Budget(), 0, []).get_model(
        ModelConfig(name=OPENAI, api_base="http://localhost:1/v1")
    )


def test_gateway_syncs_reservation_before_request_and_reply_before_return(branch_ledger, server, monkeypatch):
    synced = []

    def record_sync(_database):
        with connect_to_ledger(branch_ledger.ledger.root) as reader:  # sees committed rows only
            synced.append((fetch_scalar(reader, "SELECT state FROM calls"), len(server.requests)))

    monkeypatch.setattr("ratchet.kernel.ledger.database.Database.sync_to_disk", record_sync)
    call_model(branch_ledger, server, "ok")
    assert synced == [("asked", 0), ("answered", 1)]


@pytest.mark.parametrize("name", [OPENAI, LITELLM])
@pytest.mark.parametrize(
    ("reason", "expected_finish"),
    [
        ("eos", "complete"),
        ("model_length", "truncated"),
        ("sensitive", "blocked"),
        ("future_reason", "incomplete"),
        ("network_error", None),
        ("insufficient_system_resource", None),
    ],
)
def test_reply_is_complete_only_for_known_finish_reasons(
    branch_ledger, server, caplog, name, reason, expected_finish
):
    if expected_finish:
        assert (
            call_model(branch_ledger, server, Response("half", finish=reason), name).finish == expected_finish
        )
    else:
        with pytest.raises(ModelError, match=reason):
            call_model(branch_ledger, server, Response("half", finish=reason), name)
    assert branch_ledger.state.get_state().tokens == 120
    assert not [record for record in caplog.records if record.name.startswith("LiteLLM")]


@pytest.mark.parametrize("name", [OPENAI, LITELLM])
@pytest.mark.parametrize("status", [413, 429])
def test_model_lowers_default_max_tokens_when_request_is_too_large(branch_ledger, server, name, status):
    too_large = Response("Request too large on tokens per minute (TPM): Limit 3000", status)
    server.answer = lambda _: too_large if server.requests[-1].body["max_tokens"] > 3000 else "ok"
    gateway, config = (
        ModelGateway(branch_ledger, Budget(), 0, []),
        ModelConfig(name=name, api_base=server.openai_url),
    )
    assert [gateway.call_model(config, "p", "propose").text for _ in range(2)] == ["ok", "ok"]
    assert [request.body["max_tokens"] for request in server.requests] == [8192, 4096, 2048, 2048]


def test_model_is_refused_when_server_truncates_prompt(branch_ledger, server):
    line = "total = total + compute_value(index, 17)\n"
    assert (
        call_model(branch_ledger, server, Response("ok", usage=(2048, 9)), prompt=line * 200).finish
        == "complete"
    )
    with pytest.raises(ModelRefusedError, match=r"to 2,048\. Raise its context window"):
        call_model(branch_ledger, server, Response("ok", usage=(2048, 9)), prompt=line * 1000)
    assert branch_ledger.state.get_state().tokens == 2 * 2057


def test_model_is_refused_when_different_prompts_all_fill_the_window(branch_ledger, server):
    server.answer = lambda _: Response("ok", usage=(4096, 9))
    gateway, config = (
        ModelGateway(branch_ledger, Budget(), 0, []),
        ModelConfig(name=OPENAI, api_base=server.openai_url),
    )
    for word_count in (4000, 4100):
        gateway.call_model(config, "word " * word_count, "propose")
    with pytest.raises(ModelRefusedError, match="context window"):
        gateway.call_model(config, "word " * 4400, "propose")


@pytest.mark.parametrize("name", [OPENAI, GEMINI, LITELLM, "anthropic/m", "azure/m"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_model_stops_reading_at_response_limit(branch_ledger, server, name, is_compressed):
    body = b" " * (MAX_RESPONSE_BYTES + 1)
    if is_compressed:
        response = Response(body=gzip.compress(body), headers={"Content-Encoding": "gzip"})
    else:  # the rest never arrives, so a client that reads to the end would time out
        response = Response(body=body, headers={"Content-Length": 100 << 20})
    with pytest.raises(ModelError, match="exceeds the limit of 4 MiB"):
        call_model(branch_ledger, server, response, name, retry_count=2, timeout=20)
    assert len(server.requests) == 1
    assert branch_ledger.state.get_state().held_usd > 0


@pytest.mark.parametrize("name", [OPENAI, GEMINI, LITELLM, "anthropic/m"])
def test_model_does_not_follow_redirect(branch_ledger, server, name):
    with ModelServer(str) as other_server, pytest.raises(ModelError):
        call_model(branch_ledger, server, Response("", 307, {"Location": other_server.openai_url}), name)
    assert other_server.requests == []


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PARTITION_KEY", "customer_id"), ("CACHE_KEY", "user:12345:v2"), ("EOS_TOKEN", "<|endoftext|>")],
)
def test_reply_is_unaltered_when_variable_is_no_credential(
    branch_ledger, server, monkeypatch, variable, value
):
    monkeypatch.setenv(variable, value)
    code = f"row.get({value!r})"
    reply = call_model(branch_ledger, server, code)
    assert (reply.text, reply.finish, restore_reply(branch_ledger.calls.find_reply(candidate_id=1)).text) == (
        code,
        "complete",
        code,
    )


@pytest.mark.parametrize("variable", ["ACME_API_KEY", "SIGNING_KEY", "DATABASE_PASSWORD"])
def test_reply_is_never_applicable_when_it_contains_credential(branch_ledger, server, monkeypatch, variable):
    monkeypatch.setenv(variable, "q7Zx81kQ0aLmN4pRt7Vb2C")
    replies = (
        call_model(branch_ledger, server, "KEY = 'q7Zx81kQ0aLmN4pRt7Vb2C'"),
        restore_reply(branch_ledger.calls.find_reply(candidate_id=1)),
    )
    assert {(reply.text, reply.finish) for reply in replies} == {("KEY = '[key]'", "redacted")}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text(alphabet="/+=-_\"'\\&% .ab1", min_size=1, max_size=8))
def test_redactor_removes_key_in_any_escaping(infix):
    key = f"canary1{infix}canary2"
    escaped = json.dumps(key).replace("/", "\\/")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINE", key)
        redactor = Redactor(ModelConfig(name=OPENAI, api_key_env="MINE"))
    for text in (escaped, json.dumps(escaped), repr(escaped), quote(key, safe=""), quote(quote(key))):
        assert "canary" not in redactor.redact_message(text)


def test_gateway_serializes_agent_calls_until_cost_is_reported(branch_ledger, monkeypatch):
    class SlowAgent:
        name = "claude-code"

        def ask(self, prompt, temperature=None):
            time.sleep(0.2)
            return Reply("ok", "complete", "m", Usage(1, 1, 1.5))

        def ceiling(self, prompt):
            return Usage(1, 1)

    monkeypatch.setattr("ratchet.runner.llm.gateway.create_model", lambda *_: SlowAgent())
    gateway = ModelGateway(branch_ledger, Budget(), 0, [])
    with ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            pool.submit(gateway.call_model, ModelConfig(name="claude-code"), "p", "propose")
    assert branch_ledger.state.get_state().usd == 4.5
