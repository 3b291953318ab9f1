"""Gemini, through google-genai."""

import contextlib
import json
import math

import httpx2
from google import genai
from google.genai import errors, types

from ...config.model_config import ModelConfig
from .base import Finish, ModelError
from .failures import classify_http_error, classify_transport_error
from .keys import PLACEHOLDER_KEY, build_missing_key_error, find_key
from .messages import Chat, ToolCall
from .metered import Answer, Request
from .pricing import TokenDetails
from .transport import TLS_CONTEXT, create_http_client

_FINISHES: dict[str | None, Finish] = {
    None: "complete",
    "STOP": "complete",
    "MAX_TOKENS": "truncated",
    "CONTINUATION": "truncated",
    "MALFORMED_FUNCTION_CALL": "incomplete",
    "MALFORMED_RESPONSE": "incomplete",
    "UNEXPECTED_TOOL_CALL": "incomplete",
}


class Provider:
    def __init__(self, config: ModelConfig, http: httpx2.Client | None = None) -> None:
        key = find_key(config, "GOOGLE_API_KEY", "GEMINI_API_KEY")
        if not key and not config.api_base:
            raise build_missing_key_error(config, "GEMINI_API_KEY")
        self._model = config.name.removeprefix("gemini/")
        options = types.HttpOptions(
            base_url=config.api_base,
            timeout=math.ceil(config.timeout * 1000),
            httpx_client=http or create_http_client(),
            client_args={
                "verify": TLS_CONTEXT
            },  # otherwise the SDK loads the certificates for unused clients
            async_client_args={"verify": TLS_CONTEXT, "ssl": TLS_CONTEXT},
        )
        self._client = genai.Client(vertexai=False, api_key=key or PLACEHOLDER_KEY, http_options=options)

    def __call__(self, request: Request) -> Answer:
        settings = types.GenerateContentConfig(
            temperature=request.temperature,
            max_output_tokens=request.max_tokens,
            automatic_continuation=False,  # it would bill several requests for one call
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
            tools=[_build_tool(request.chat)] if request.chat else None,
        )
        try:
            response = self._client.models.generate_content(
                model=self._model,
                contents=_build_contents(request.chat) if request.chat else request.prompt,
                config=settings,
            )
        except errors.APIError as error:
            raise classify_http_error(
                error.code, str(error.details), getattr(error.response, "headers", {})
            ) from None
        except httpx2.RequestError as error:
            raise classify_transport_error(error) from None
        except (ValueError, TypeError, AttributeError) as error:  # raised by the SDK for a malformed body
            raise ModelError(f"the answer is not Gemini's: {error}") from None
        return _parse_response(response)


def _build_tool(chat: Chat) -> types.Tool:
    return types.Tool(
        function_declarations=[
            types.FunctionDeclaration(
                name=tool.name, description=tool.description, parameters_json_schema=tool.parameters
            )
            for tool in chat.tools
        ]
    )


def _build_contents(chat: Chat) -> list[types.ContentUnion]:
    """Each reply is sent back part for part, with its thought signatures, and followed by all of its outputs."""
    contents: list[types.ContentUnion] = [types.Content(role="user", parts=[types.Part(text=chat.prompt)])]
    for turn in chat.turns:
        responses = [
            types.FunctionResponse(
                id=output.call.id or None,
                name=output.call.name,
                response={"error" if output.is_error else "output": output.text},
            )
            for output in turn.outputs
        ]
        contents += [
            types.Content.model_validate_json(turn.provider_message),
            types.Content(
                role="user", parts=[types.Part(function_response=response) for response in responses]
            ),
        ]
    return contents


def _parse_response(response: types.GenerateContentResponse) -> Answer:
    candidate = response.candidates[0] if response.candidates else types.Candidate()
    parts = (candidate.content and candidate.content.parts) or []
    text = "".join(part.text for part in parts if part.text and not part.thought)
    finish = _FINISHES.get(candidate.finish_reason and candidate.finish_reason.value, "blocked")
    if response.prompt_feedback and response.prompt_feedback.block_reason:
        finish = "blocked"
    usage = response.usage_metadata or types.GenerateContentResponseUsageMetadata()
    output_tokens = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
    details = TokenDetails(usage.cached_content_token_count or 0, 0, usage.thoughts_token_count or 0)
    answer = Answer(
        text, finish, response.model_version, usage.prompt_token_count, output_tokens, details=details
    )
    tool_calls = tuple(
        ToolCall(call.id or "", call.name or "unnamed", json.dumps(call.args or {}, ensure_ascii=False))
        for part in parts
        if (call := part.function_call)
    )
    if not tool_calls:
        return answer
    content = types.Content(role="model", parts=parts).model_dump(mode="json", exclude_none=True)
    return answer._replace(tool_calls=tool_calls, provider_message=json.dumps(content, ensure_ascii=False))


def _warm_up_sdk() -> None:
    """Make one call through a mock transport.

    The SDK builds its schemas during the first call, so forked processes inherit them.
    """
    body = {"candidates": [{"content": {"parts": [{"text": "."}]}}], "usageMetadata": {}}
    mock_client = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=body)))
    config = ModelConfig(name="gemini/warm-up", api_base="http://warm-up.invalid")
    with contextlib.suppress(ModelError):  # `create_model` reports a malformed key
        Provider(config, mock_client)(Request(".", None, 1))


_warm_up_sdk()
