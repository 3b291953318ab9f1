"""A client for OpenAI-compatible chat APIs. The SDK would double the host's work per request."""

import json

import httpx2

from ...config.model_config import ModelConfig
from .addresses import resolve_billing_name
from .base import ModelError
from .chat import read_completion, read_error_usage
from .chat_messages import build_chat_parameters
from .failures import classify_http_error, classify_transport_error
from .keys import PLACEHOLDER_KEY, find_key
from .metered import Answer, Request
from .transport import create_http_client


class Provider:
    def __init__(self, config: ModelConfig) -> None:
        self._model = config.name.removeprefix("openai/")
        self._max_tokens_parameter = "max_tokens"
        # Claude caches a prompt only on request. OpenRouter then marks the last message.
        self._needs_cache_marker = resolve_billing_name(config).startswith("openrouter/anthropic/")
        base_url = httpx2.URL(config.api_base or "")
        self._url = base_url.copy_with(path=f"{base_url.path.rstrip('/')}/chat/completions")
        self._client = create_http_client()
        self._client.timeout = httpx2.Timeout(config.timeout)
        self._client.headers["Authorization"] = f"Bearer {find_key(config) or PLACEHOLDER_KEY}"

    def __call__(self, request: Request) -> Answer:
        body: dict[str, object] = {
            "model": self._model,
            **build_chat_parameters(request),
            self._max_tokens_parameter: request.max_tokens,
        }
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if request.chat and self._needs_cache_marker:
            body["cache_control"] = {"type": "ephemeral"}
        try:
            response = self._client.post(self._url, json=body)
        except httpx2.RequestError as error:
            raise classify_transport_error(error) from None
        if not response.is_success:
            if "max_tokens" in body and "'max_completion_tokens' instead" in response.text:
                self._max_tokens_parameter = "max_completion_tokens"  # OpenAI's reasoning models
                return self(request)
            raise classify_http_error(
                response.status_code, response.text, response.headers, read_error_usage(response.text)
            )
        try:
            completion = json.loads(response.content)
        except (ValueError, RecursionError):
            raise ModelError(f"the answer is not JSON; is api_base right? {response.content!r}") from None
        return read_completion(completion)
