import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratchet.runner.config.model_config import ModelConfig
from ratchet.runner.llm.providers.base import ModelError, ModelRefusedError, PromptTooLongError, Usage
from ratchet.runner.llm.providers.connect import create_model
from tests.support.model_server import ModelServer, Response

API_KEY = "sk-test-0123456789"
OPENAI, GEMINI, LITELLM = "openai/m", "gemini/m", "hosted_vllm/m"
RETRY_IMMEDIATELY = {"Retry-After": "0"}

parametrize_providers = pytest.mark.parametrize("name", [OPENAI, GEMINI, LITELLM])


@pytest.fixture(autouse=True)
def clear_api_keys(monkeypatch):
    for variable in [name for name in os.environ if name.endswith("_API_KEY")]:
        monkeypatch.delenv(variable)


@pytest.fixture
def server():
    """Serve the responses in `server.script` in order, then repeat the last one."""
    with ModelServer(lambda _: script.pop(0) if len(script) > 1 else script[0]) as server:
        server.script = script = ["fine"]
        yield server


def connect_model(server, name, *script, retries=1, **options):
    server.script[:] = script or server.script
    url = server.gemini_url if name.startswith("gemini") else server.openai_url
    return create_model(ModelConfig(name=name, api_base=url, **options), retries)


@parametrize_providers
def test_reply_includes_text_version_usage_and_cost(server, name):
    reply = connect_model(server, name, "héllo", price={"input": 1, "output": 10}).ask("wörld")
    assert (reply.text, reply.finish, server.prompts) == ("héllo", "complete", ["wörld"])
    assert reply.version.endswith("m-001")
    assert reply.usage == Usage(100, 20, pytest.approx(300e-6))


@parametrize_providers
@pytest.mark.parametrize(
    ("response", "expected_finish"),
    [
        (Response("half", finish="length"), "truncated"),
        (Response(None, finish="content_filter"), "blocked"),
        (Response(None), "empty"),
        (Response(" \n"), "empty"),
    ],
)
def test_reply_reports_finish_reason_and_usage_when_unusable(server, name, response, expected_finish):
    reply = connect_model(server, name, response).ask("p")
    assert (reply.finish, reply.usage) == (expected_finish, Usage(100, 20, None))


@parametrize_providers
def test_usage_is_estimated_within_ceiling_when_missing(server, name):
    hosted_model = connect_model(server, name, Response("x" * 400, usage=None), max_tokens=300)
    usage, ceiling = hosted_model.ask("p" * 80).usage, hosted_model.ceiling("p" * 80)
    assert 0 < usage.input_tokens <= ceiling.input_tokens
    assert 0 < usage.output_tokens <= ceiling.output_tokens == 300
    body = server.requests[0].body
    assert (body.get("max_tokens") or body["generationConfig"]["maxOutputTokens"]) == 300


@parametrize_providers
@pytest.mark.parametrize("status", [429, 500, 503])
def test_model_retries_configured_number_of_times_when_overloaded(server, name, status):
    with pytest.raises(ModelError) as exception_info:
        connect_model(server, name, Response("busy", status, RETRY_IMMEDIATELY), retries=2).ask("p")
    assert (type(exception_info.value), len(server.prompts)) == (ModelError, 3)


@parametrize_providers
@pytest.mark.parametrize(
    ("status", "message", "expected_type"),
    [
        (401, "no", ModelRefusedError),
        (404, "no such model", ModelRefusedError),
        (400, "API key not valid. Please pass a valid API key.", ModelRefusedError),
        (429, "insufficient_quota", ModelRefusedError),
        (429, "GenerateRequestsPerDayPerProjectPerModel", ModelRefusedError),
        (400, "This model's maximum context length is 8 tokens", PromptTooLongError),
        (400, "Invalid value for messages", ModelError),
    ],
)
def test_model_does_not_retry_or_expose_key_on_permanent_error(
    server, monkeypatch, name, status, message, expected_type
):
    monkeypatch.setenv("MINE", API_KEY)
    hosted_model = connect_model(
        server, name, Response(f"{message} {API_KEY}\x1b[2J", status), api_key_env="MINE"
    )
    with pytest.raises(ModelError) as exception_info:
        hosted_model.ask("p")
    assert (type(exception_info.value), len(server.prompts)) == (expected_type, 1)
    assert API_KEY in str(server.requests[0].headers)
    assert API_KEY not in "".join(traceback.format_exception(exception_info.value)) + repr(vars(hosted_model))
    assert exception_info.value.__context__ is None


@parametrize_providers
def test_model_retries_after_timeout_or_dropped_connection(server, name, monkeypatch):
    monkeypatch.setattr("ratchet.runner.llm.providers.retries._backoff", lambda _: 0)
    assert connect_model(server, name, Response(drop=True), "fine").ask("p").text == "fine"
    release_event = threading.Event()
    server.answer = lambda _: release_event.wait(30) and "late"
    with pytest.raises(ModelError, match=r"(?i)timed? ?out"):
        connect_model(server, name, timeout=0.05).ask("p")
    release_event.set()


@parametrize_providers
def test_model_is_refused_when_port_is_closed(name):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        config = ModelConfig(name=name, api_base=f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        with pytest.raises(ModelRefusedError, match="cannot connect"):
            create_model(config, 0).ask("p")


@parametrize_providers
@pytest.mark.parametrize("body", [b"<html>", b'{"choices": 1, "candidates": 1}', b"\xff"])
def test_model_raises_model_error_when_body_is_malformed(server, name, body):
    with pytest.raises(ModelError):
        connect_model(server, name, Response(body=body), retries=0).ask("p")


@pytest.mark.parametrize("name", [OPENAI, LITELLM])
def test_model_raises_model_error_when_finish_reason_is_error(server, name):
    with pytest.raises(ModelError):
        connect_model(server, name, Response("half", finish="error"), retries=0).ask("p")


@pytest.mark.parametrize("name", [OPENAI, LITELLM])
def test_openai_key_is_not_sent_to_other_server(server, monkeypatch, name):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.setenv("OPENAI_ADMIN_KEY", API_KEY)
    connect_model(server, name).ask("p")
    assert API_KEY not in str(server.requests[0].headers)


def test_model_honors_retry_delay_up_to_limit(server):
    rate_limited = Response(status=429, body={"error": {"code": 429, "details": [{"retryDelay": "0.2s"}]}})
    hosted_model, start_time = connect_model(server, GEMINI, rate_limited, "fine"), time.monotonic()
    assert hosted_model.ask("p").text == "fine"
    assert time.monotonic() - start_time >= 0.2
    with pytest.raises(ModelError):
        connect_model(server, OPENAI, Response("later", 429, {"Retry-After": "3600"})).ask("p")
    assert len(server.prompts) == 3


def test_model_lowers_default_max_tokens_when_server_rejects_it(server):
    too_large = Response("'max_tokens' is too large", 400)
    assert connect_model(server, OPENAI, too_large, too_large, "fine", retries=0).ask("p").text == "fine"
    assert [request.body["max_tokens"] for request in server.requests] == [8192, 4096, 2048]


def test_model_omits_parameters_after_server_rejects_them(server):
    max_tokens_error = Response(
        "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.", 400
    )
    hosted_model = connect_model(
        server,
        OPENAI,
        max_tokens_error,
        Response("Unsupported value: 'temperature'", 400),
        "fine",
        temperature=0.5,
    )
    assert [hosted_model.ask("p").text, hosted_model.ask("p").text, len(server.requests)] == [
        "fine",
        "fine",
        4,
    ]
    assert server.requests[0].body["temperature"] == 0.5
    assert set(server.requests[-1].body) == {"model", "messages", "max_completion_tokens"}


def test_model_omits_temperature_when_catalog_marks_it_unsupported(server):
    connect_model(server, "openai/gpt-5").ask("p", temperature=0.5)
    assert "temperature" not in server.requests[0].body


def test_gemini_bills_reasoning_tokens_and_reports_blocked_prompt(server, monkeypatch):
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.gemini_url)
    monkeypatch.setenv("GEMINI_API_KEY", API_KEY)
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 2, "thoughtsTokenCount": 40}
    server.script[:] = [Response(body={"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": usage})]
    reply = create_model(ModelConfig(name="gemini-3-flash-preview"), 0).ask("p")
    assert (reply.finish, reply.usage.output_tokens) == ("blocked", 42)
    assert reply.usage.usd > 0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"name": "gemini/m"}, "export GEMINI_API_KEY"),
        ({"name": "openai/gpt-4o"}, "export OPENAI_API_KEY"),
        ({"name": "gemini/m", "api_key_env": "UNSET_KEY"}, "export UNSET_KEY"),
        ({"name": "no-such-model"}, "PROVIDER/MODEL"),
    ],
)
def test_connect_refuses_missing_key_or_provider_before_any_call(options, expected_message):
    with pytest.raises(ModelRefusedError, match=expected_message):
        create_model(ModelConfig(**options), 0)


@pytest.mark.parametrize("name", [OPENAI, GEMINI])
def test_model_reuses_connections_and_matches_replies_across_threads(server, name):
    server.answer = str.upper
    prompts = [f"p{index}" for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert [reply.text for reply in pool.map(connect_model(server, name).ask, prompts)] == [
            prompt.upper() for prompt in prompts
        ]
    assert len({request.port for request in server.requests}) <= 8


@pytest.mark.parametrize(
    "name", [OPENAI, *(pytest.param(name, marks=pytest.mark.long) for name in (GEMINI, LITELLM))]
)
def test_preload_leaves_process_safe_to_fork(server, name):
    program = f"""
import sys, psutil
from ratchet.runner.llm.providers.connect import ModelConfig, preload_provider
preload_provider(ModelConfig(name={name!r}, api_base={server.openai_url!r}))
print(psutil.Process().num_threads(), psutil.Process().net_connections(), "litellm" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"1 [] {name == LITELLM}\n"


@pytest.mark.long
def test_litellm_route_prints_nothing_when_litellm_warns(server):
    server.script[:] = [Response("half", finish="future_reason")]
    program = f"""
from ratchet.runner.llm.providers.connect import ModelConfig, create_model
for provider in ("hosted_vllm", "mistral", "groq"):
    create_model(ModelConfig(name=provider + "/m", api_base={server.openai_url!r}), 0).ask("p", temperature=0.5)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_connect_loads_model_from_entry_point(tmp_path, monkeypatch):
    (tmp_path / "acme_models.py").write_text("def make(config, retries, hidden): return config.name, retries")
    metadata = tmp_path / "acme-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[ratchet.models]\nacme = acme_models:make\nbroken = acme_models:no\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert create_model(ModelConfig(name="acme/large"), 3) == ("acme/large", 3)
    with pytest.raises(ModelRefusedError, match="acme_models:no"):
        create_model(ModelConfig(name="broken"), 3)


@pytest.mark.parametrize("name", ["openai/new", "gemini/new", "hosted_vllm/new"])
def test_connect_names_variable_when_proxy_scheme_is_unsupported(server, monkeypatch, name):
    monkeypatch.setenv("all_proxy", server.gemini_url.replace("http", "socks"))
    with pytest.raises(ModelRefusedError, match="ALL_PROXY"):
        connect_model(server, name)
