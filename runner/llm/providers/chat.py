"""Parses a response in OpenAI's chat completion format, which litellm also returns."""

import json
from typing import Annotated

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    WrapValidator,
)
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from .base import Finish, ModelError, Usage
from .chat_messages import ChatToolCall, read_tool_calls
from .failures import TransientError, classify_http_error
from .messages import ToolCall
from .metered import Answer
from .pricing import TokenDetails

_FINISH_REASONS: dict[Finish, tuple[str, ...]] = {
    "complete": ("stop", "stop_sequence", "end_turn", "eos", "eos_token", "complete", "completed"),
    "truncated": (
        "length",
        "max_tokens",
        "max_output_tokens",
        "model_length",
        "model_context_window_exceeded",
    ),
    "blocked": ("content_filter", "content_filtered", "sensitive", "refusal", "safety", "recitation"),
}
_FINISHES = {reason: finish for finish, reasons in _FINISH_REASONS.items() for reason in reasons}
_TOOL_FINISH_REASONS = {"tool_calls", "tool_call", "tool_use", "function_call"}
_TRANSIENT_FINISH_REASONS = {"error", "abort", "network_error", "insufficient_system_resource"}


def _ignore_invalid(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Return None for an invalid value.

    Optional usage fields vary between providers, and a malformed one must not discard a paid reply.
    """
    try:
        return validate(value)
    except ValidationError:
        return None


_TokenCount = Annotated[Annotated[NonNegativeInt, Field(lt=1 << 40)] | None, WrapValidator(_ignore_invalid)]
_Cost = Annotated[Annotated[float, Field(ge=0, allow_inf_nan=False)] | None, WrapValidator(_ignore_invalid)]


class _ContentPart(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[ChatToolCall] | None = None


class _ProviderFields(BaseModel):
    native_finish_reason: str | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None
    provider_specific_fields: _ProviderFields | None = None


class _Details(BaseModel):
    cached_tokens: _TokenCount = None
    cache_write_tokens: _TokenCount = None
    cache_creation_tokens: _TokenCount = None
    reasoning_tokens: _TokenCount = None
    upstream_inference_cost: _Cost = None


_OptionalDetails = Annotated[_Details | None, WrapValidator(_ignore_invalid)]


class _Usage(BaseModel):
    prompt_tokens: _TokenCount = None
    completion_tokens: _TokenCount = None
    total_tokens: _TokenCount = None
    prompt_tokens_details: _OptionalDetails = None
    completion_tokens_details: _OptionalDetails = None
    cost: _Cost = Field(default=None, validation_alias=AliasChoices(AliasPath("cost", "total_cost"), "cost"))
    cost_details: _OptionalDetails = None
    is_byok: object = None

    def get_output_tokens(self) -> int:
        # Some servers count reasoning in the total only.
        non_prompt_tokens = (self.total_tokens or 0) - self.prompt_tokens if self.prompt_tokens else 0
        return max(self.completion_tokens or 0, non_prompt_tokens)

    def get_cost(self) -> float | None:
        if self.cost is None or not self.is_byok:
            return self.cost
        # With the user's own upstream key, OpenRouter's `cost` is only its fee.
        upstream_cost = (self.cost_details or _Details()).upstream_inference_cost
        return None if upstream_cost is None else self.cost + upstream_cost

    def get_details(self) -> TokenDetails:
        details = self.prompt_tokens_details or _Details()
        return TokenDetails(
            details.cached_tokens or 0,
            details.cache_write_tokens or details.cache_creation_tokens or 0,
            (self.completion_tokens_details or _Details()).reasoning_tokens,
        )

    def get_stated_usage(self) -> Usage | None:
        """Return None if all values are zero, which gateways send for unknown usage."""
        usage = Usage(self.prompt_tokens or 0, self.get_output_tokens(), self.get_cost())
        return usage if usage.tokens or usage.usd else None


class _ErrorBody(BaseModel):
    code: int | str | None = None
    message: str = ""


class _Completion(BaseModel):
    choices: list[_Choice] | None = None
    model: str | None = None
    usage: _Usage | None = None
    error: _ErrorBody | str | None = None


def read_error_usage(body: str) -> Usage | None:
    """Return the usage that the body of an error response states."""
    try:
        return _Usage.model_validate(json.loads(body)["usage"]).get_stated_usage()
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def read_completion(body: object, native_finish_reason: str | None = None) -> Answer:
    """Parse a chat completion.

    If litellm translated `body`, `native_finish_reason` is the provider's original value.
    """
    try:
        completion = _Completion.model_validate(body)
    except ValidationError:
        raise ModelError(f"the answer is not a chat completion: {body}") from None
    usage = completion.usage or _Usage()
    if error_body := completion.error:  # gateways report a late failure with HTTP status 200
        status = (
            error_body.code
            if isinstance(error_body, _ErrorBody) and isinstance(error_body.code, int)
            else 502
        )
        raise classify_http_error(status, str(error_body), {}, usage.get_stated_usage())
    choice = completion.choices[0] if completion.choices else _Choice()
    # litellm maps an unknown or error reason to "stop".
    native_reason = (
        native_finish_reason or (choice.provider_specific_fields or _ProviderFields()).native_finish_reason
    )
    reasons = [reason.lower() for reason in (choice.finish_reason, native_reason) if reason]
    if failure_reasons := _TRANSIENT_FINISH_REASONS.intersection(reasons):
        raise TransientError(
            f"the provider failed in the middle of its reply (finish reason {min(failure_reasons)})",
            usage=usage.get_stated_usage(),
        )
    message = choice.message or _Message()
    text = message.content
    if isinstance(text, list):
        text = "".join(part.text for part in text if part.type == "text")
    tool_calls: tuple[ToolCall, ...] = ()
    provider_message = ""
    if message.tool_calls:
        reasons = [reason for reason in reasons if reason not in _TOOL_FINISH_REASONS]
        tool_calls, provider_message = read_tool_calls(
            message.tool_calls, message.model_dump(exclude_unset=True)
        )
    finishes = (_FINISHES.get(reason, "incomplete") for reason in reasons)
    finish: Finish = next((finish for finish in finishes if finish != "complete"), "complete")
    return Answer(
        text,
        "blocked" if message.refusal else finish,
        completion.model,
        usage.prompt_tokens,
        usage.get_output_tokens(),
        usage.get_cost(),
        usage.get_details(),
        tool_calls,
        provider_message,
    )
