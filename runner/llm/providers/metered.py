"""Adapts a provider to `Model`, adding retries, usage and cost accounting, and redaction."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...config.model_config import ModelConfig, Price
from .base import (
    NOT_BILLED,
    Finish,
    ModelError,
    ModelRefusedError,
    PromptTooLongError,
    Reply,
    ToolsUnsupportedError,
    Usage,
)
from .catalog import Card
from .context_window import TruncationDetector
from .failures import (
    BadRequestError,
    RequestTooLargeError,
    UnreachableError,
    is_size_rejection,
    is_tool_rejection,
)
from .keys import Redactor
from .messages import Chat, ToolCall
from .pricing import TokenDetails
from .retries import build_retry_policy

BYTES_PER_TOKEN = 4
TEMPLATE_TOKENS = 512  # the maximum that a server's chat template adds to a prompt
MIN_OUTPUT_TOKENS = 512
ERROR_EXCERPT_CHARS = 400  # characters kept at each end of a long error message

_MAX_TOKENS_ERROR = re.compile(
    r"max_?(completion_|output_?|new_)?tokens|in the completion|output tokens", re.I
)


class Request(NamedTuple):
    prompt: str
    temperature: float | None
    max_tokens: int
    chat: Chat | None = None  # if set, it is sent instead of `prompt`. Only for a `Card` with `takes_tools`


class Answer(NamedTuple):
    """A provider's raw reply. Fields that the provider omitted are None."""

    text: str | None
    finish: Finish = "complete"
    version: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    usd: float | None = None  # the cost that the provider states, which overrides the price table
    details: TokenDetails | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    # With `tool_calls`: the reply in the provider's own format, signatures included, for later requests.
    provider_message: str = ""


Provider = Callable[[Request], Answer]


class MeteredModel:
    def __init__(
        self,
        config: ModelConfig,
        provider: Provider,
        card: Card,
        retries: int,
        added_tokens: int = TEMPLATE_TOKENS,
    ) -> None:
        self.name = config.name
        self._config = config
        self._provider = provider
        self.card = card.overridden_by(config)
        self._added_tokens = added_tokens
        self._takes_temperature = card.takes_temperature
        self._has_answered = False
        # The last prompt length that needed a lower `max_tokens`, and that value.
        self._lowered_limit = (math.inf, 0)
        self._redactor = Redactor(config)
        self._truncation_detector = TruncationDetector()
        self._retry = build_retry_policy(retries)

    def ask(self, prompt: str, temperature: float | None = None) -> Reply:
        return self._request_reply(prompt, temperature, None)

    def ceiling(self, prompt: str) -> Usage:
        # No tokenizer produces more than one token per byte.
        return self._price_ceiling(len(replace_surrogates(prompt).encode()))

    def send_chat(self, chat: Chat, temperature: float | None = None) -> Reply:
        """Request the next reply of `chat`. Raises ToolsUnsupportedError if the server rejects its tools."""
        return self._request_reply(chat.join_text(), temperature, chat)

    def compute_chat_ceiling(self, chat: Chat) -> Usage:
        return self._price_ceiling(chat.count_max_tokens())

    def _price_ceiling(self, prompt_tokens: int) -> Usage:
        token_counts = prompt_tokens + self._added_tokens, self.card.output_cap
        return Usage(*token_counts, self.card.compute_max_cost(*token_counts))

    def _request_reply(self, prompt: str, temperature: float | None, chat: Chat | None) -> Reply:
        if temperature is None:
            temperature = self._config.temperature
        # Prompts of similar length reuse the lowered limit, since rejections count against rate limits.
        prompt_length, lowered_limit = self._lowered_limit
        max_tokens = lowered_limit if 0.8 < len(prompt) / prompt_length < 1.25 else self.card.output_cap
        request = Request(
            replace_surrogates(prompt), temperature if self._takes_temperature else None, max_tokens, chat
        )
        try:
            answer = self._retry(self._send_with_fallback, request)
            self._has_answered = True
            return self._build_reply(request, answer)
        except ModelError as error:
            failure = self._sanitize_error(error)
        # Outside the handler, so that it has no reference to the SDK error, which contains the key.
        raise failure

    def _send_request(self, request: Request) -> Answer:
        try:
            return self._provider(request)
        except ModelError as error:
            if request.chat and (isinstance(error, ToolsUnsupportedError) or is_tool_rejection(error)):
                self.card = replace(self.card, takes_tools=False)
                raise ToolsUnsupportedError(str(error), usage=NOT_BILLED) from None
            raise

    def _send_with_fallback(self, request: Request) -> Answer:
        """Send `request`.

        If the server rejects the temperature or the default `max_tokens`, retry without the temperature or
        with half the limit.
        """
        try:
            return self._send_request(request)
        except BadRequestError as error:
            if error.usage not in (None, NOT_BILLED):  # another request would need its own reservation
                raise
            if request.temperature is not None and "temperature" in str(error).lower():
                answer = self._send_with_fallback(request._replace(temperature=None))
                self._takes_temperature = False
                return answer
            is_too_large = isinstance(error, RequestTooLargeError) or _MAX_TOKENS_ERROR.search(str(error))
            if not is_too_large or self._config.max_tokens or request.max_tokens <= MIN_OUTPUT_TOKENS:
                raise
            max_tokens = max(request.max_tokens // 2, MIN_OUTPUT_TOKENS)
            self._lowered_limit = (max(len(request.prompt), 1), max_tokens)
            try:
                return self._send_with_fallback(request._replace(max_tokens=max_tokens))
            except ModelError:
                self._lowered_limit = (math.inf, 0)
                raise

    def _build_reply(self, request: Request, answer: Answer) -> Reply:
        text = replace_surrogates(answer.text or "")
        provider_message = replace_surrogates(answer.provider_message)
        tool_calls = tuple(ToolCall(*map(replace_surrogates, call)) for call in answer.tool_calls)
        tool_text = "".join(field for call in tool_calls for field in call)
        # A truncated reply used all of `max_tokens`, possibly on hidden reasoning.
        estimated_output_tokens = (
            request.max_tokens if answer.finish == "truncated" else _estimate_tokens(text + tool_text)
        )
        usage = self._price_usage(
            Usage(
                answer.input_tokens or _estimate_tokens(request.prompt),
                answer.output_tokens or min(estimated_output_tokens, request.max_tokens),
                answer.usd,
            ),
            answer.details,
        )
        if self._truncation_detector.detect_truncation(request.prompt, answer.input_tokens or 0):
            raise ModelRefusedError(
                f"the server truncated a prompt of about {_estimate_tokens(request.prompt):,} tokens to "
                f"{answer.input_tokens:,}. Raise its context window (OLLAMA_CONTEXT_LENGTH for Ollama, "
                "--ctx-size for llama.cpp) to fit the prompt and the reply, or reduce the evolvable files.",
                usage=usage,
            )
        is_empty = not (text.strip() or (request.chat and tool_calls))
        finish = "empty" if answer.finish == "complete" and is_empty else answer.finish
        # Redaction would alter the reply's code, so a redacted reply must never be applied.
        redacted_text = self._redactor.redact_reply(text, request.prompt)
        hidden_text = tool_text + provider_message if request.chat else ""
        if redacted_text != text or self._redactor.redact_reply(hidden_text, request.prompt) != hidden_text:
            finish = "redacted"
        has_usable_calls = request.chat and finish == "complete"
        has_stated_usage = answer.usd is not None or (answer.input_tokens and answer.output_tokens)
        return Reply(
            redacted_text,
            finish,
            self._redactor.redact_message(replace_surrogates(answer.version or self.name)),
            usage,
            # A program's price is defined on the estimate, since it has no way to state usage.
            is_usage_estimated=not has_stated_usage and not self._config.command,
            tool_calls=tool_calls if has_usable_calls else (),
            provider_message=provider_message if has_usable_calls else "",
        )

    def _price_usage(self, usage: Usage, details: TokenDetails | None = None) -> Usage:
        """Keep a stated cost, unless a zero `price` declares the calls free, as under a subscription."""
        if usage.usd is not None and self._config.price != Price(input=0, output=0):
            return usage
        token_counts = usage.input_tokens, usage.output_tokens
        return Usage(*token_counts, self.card.compute_cost(*token_counts, details))

    def _sanitize_error(self, error: ModelError) -> ModelError:
        message = self._redactor.redact_message(str(error))
        if len(message) > 2 * ERROR_EXCERPT_CHARS:  # a program's traceback ends with its cause
            message = f"{message[:ERROR_EXCERPT_CHARS]} ... {message[-ERROR_EXCERPT_CHARS:]}"
        printable = "".join(character if character.isprintable() else " " for character in message)
        usage = error.usage and self._price_usage(error.usage)
        failure = self._select_error_type(error)(f"{self.name}: {' '.join(printable.split())}", usage=usage)
        failure.is_transient, failure.delay = error.is_transient, error.delay
        return failure

    def _select_error_type(self, error: ModelError) -> type[ModelError]:
        is_wrong_address = isinstance(error, UnreachableError) and not self._has_answered
        if is_wrong_address or isinstance(error, ModelRefusedError):
            return ModelRefusedError
        if isinstance(error, ToolsUnsupportedError):
            return ToolsUnsupportedError
        return PromptTooLongError if is_size_rejection(error) else ModelError


def _estimate_tokens(text: str) -> int:
    return max(1, math.ceil(len(text.encode()) / BYTES_PER_TOKEN))


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON allows but neither a request nor the ledger can encode."""
    return text.encode(errors="replace").decode()
