"""Every other hosted provider, through litellm."""

import json
import logging
import os
import threading
import warnings
from typing import Any

from ...config.model_config import ModelConfig
from .base import ModelError, ModelRefusedError, ToolsUnsupportedError
from .chat import read_completion, read_error_usage
from .chat_messages import build_chat_parameters
from .failures import classify_http_error, detect_unreachable, find_cause
from .keys import PLACEHOLDER_KEY, build_missing_key_error, find_key
from .messages import Chat
from .metered import Answer, Request
from .transport import ResponseTooLargeError, create_http_client, limit_response_size

# Without these, the import fetches a price table and loads any .env that it finds.
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_OFFLINE_MODE="true", LITELLM_MODE="PRODUCTION")
os.environ["LITELLM_RUST"] = "false"  # its native HTTP client would bypass the response hooks below

import litellm
import openai
from litellm.llms.custom_httpx.http_handler import HTTPHandler
from litellm.utils import supports_prompt_caching

# litellm logs to the terminal, and its messages can quote unredacted responses.
for _logger_name in ("LiteLLM", "LiteLLM Router", "LiteLLM Proxy"):
    logging.getLogger(_logger_name).disabled = True
warnings.filterwarnings("ignore", module=r"(litellm|pydantic)\b")  # pydantic warns about litellm's types

litellm.suppress_debug_info = True
_ = litellm.encoding  # loads its bundled tokenizer once, not in every fork

_thread_state = threading.local()  # `response`: the last HTTP response of this thread's current call
_create_litellm_client = HTTPHandler.create_client


def _record_response(response: Any) -> None:
    _thread_state.response = response
    if response.is_redirect:  # httpx would forward a key in a header such as x-api-key to the new host
        raise ModelRefusedError(f"HTTP {response.status_code}: the server redirects; check api_base")


def _create_hooked_client(handler: HTTPHandler) -> Any:
    client = _create_litellm_client(handler)
    client.event_hooks["response"] += [limit_response_size, _record_response]
    return client


# Routes through OpenAI's SDK use `client_session`. The others create clients, and have no option for a hook.
_session: Any = create_http_client()
_session.event_hooks["response"].append(_record_response)
litellm.client_session = _session
HTTPHandler.create_client = _create_hooked_client  # type: ignore[method-assign,assignment]


class Provider:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        try:
            model, provider, *_ = litellm.get_llm_provider(config.name, api_base=config.api_base)
        except openai.APIError:
            raise ModelRefusedError(
                f"No provider is known for the model {config.name}. Write PROVIDER/MODEL, as in "
                "anthropic/claude-sonnet-5, or openai/MODEL with an api_base for a local server."
            ) from None
        self._model, self._provider = model, provider
        if config.api_base:
            # Without an explicit key, litellm falls back to OPENAI_API_KEY for many providers.
            key_variables = [] if provider == "openai" else [f"{provider.upper()}_API_KEY"]
            self._key: str | None = find_key(config, *key_variables) or PLACEHOLDER_KEY
            return
        self._key = find_key(config)
        # Only an API key is certainly missing: cloud credentials and addresses have other sources.
        for variable in litellm.validate_environment(config.name)["missing_keys"]:
            if variable.endswith("_API_KEY") and not self._key:
                raise build_missing_key_error(config, variable)

    def __call__(self, request: Request) -> Answer:
        _thread_state.response = None
        tool_options = self._build_tool_options(request.chat) if request.chat else {}
        try:
            response = litellm.completion(
                model=self._config.name,
                temperature=request.temperature,
                max_tokens=request.max_tokens,
                api_base=self._config.api_base,
                api_key=self._key,
                timeout=self._config.timeout,
                max_retries=0,
                drop_params=True,
                **build_chat_parameters(request),
                **tool_options,
            )
        except Exception as error:  # noqa: BLE001 - each provider's own library can raise through litellm
            raise _classify_error(error) from None
        body = response.model_dump(warnings=False)
        for message in (choice.get("message") or {} for choice in body.get("choices") or ()):
            # litellm moves OpenRouter's signed reasoning into a field that it never sends back.
            message["reasoning_details"] = (message.get("provider_specific_fields") or {}).get(
                "reasoning_details"
            )
        return read_completion(body, _find_native_finish_reason())

    def _build_tool_options(self, chat: Chat) -> dict[str, Any]:
        # On such a route, litellm would drop the tools or emulate them with a prompt of its own.
        if "tools" not in (litellm.get_supported_openai_params(self._model, self._provider) or ()):
            raise ToolsUnsupportedError(f"litellm sends no tools to {self._config.name}")
        is_cacheable_claude = self._provider == "anthropic" or (
            "claude" in self._model and supports_prompt_caching(self._model, self._provider)
        )
        if not is_cacheable_claude:  # the others cache a repeated prefix without a marker
            return {}
        # Claude searches only 20 blocks before a marker, so the end of the previous request is marked too.
        indexes = [-1, *(-2 - len(turn.outputs) for turn in chat.turns[-1:])]
        return {
            "cache_control_injection_points": [{"location": "message", "index": index} for index in indexes]
        }


def _read_response_text() -> str:
    try:
        return str(_thread_state.response.text)
    except (AttributeError, RuntimeError):  # no response, or its body was not read to the end
        return ""


def _find_native_finish_reason() -> str | None:
    """Read the reason from an Anthropic, Bedrock, Ollama or Cohere response, since litellm discards it."""
    try:
        body = json.loads(_read_response_text())
        keys = ("stop_reason", "stopReason", "done_reason", "finish_reason")
        return next((body[key] for key in keys if isinstance(body.get(key), str)), None)
    except (ValueError, AttributeError):
        return None


def _classify_error(error: Exception) -> ModelError:
    if isinstance(cause := find_cause(error, (ResponseTooLargeError, ModelRefusedError)), ModelError):
        return cause
    response, text = _thread_state.response, _read_response_text()
    usage = read_error_usage(text)
    if response is not None and response.is_error:  # litellm rewrites some statuses, such as 413
        return classify_http_error(response.status_code, text or str(error), response.headers, usage)
    if not isinstance(error, openai.APIError):
        return ModelError(f"{type(error).__name__}: {error}", usage=usage)
    if unreachable_error := detect_unreachable(error):
        return unreachable_error
    failure = classify_http_error(getattr(error, "status_code", 500), str(error), {}, usage)
    if response is not None:  # the server accepted the request, whatever status litellm assigns
        failure.usage = usage
    return failure
