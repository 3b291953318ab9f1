"""Classifies provider errors as retryable, fatal to the call or fatal to the run."""

import re
import socket
import ssl
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from .base import NOT_BILLED, ModelError, ModelRefusedError, Usage

_NO_CREDIT = re.compile(r"insufficient_quota|credit balance|credits are depleted|PerDay|limit: 0\b", re.I)
_BAD_KEY_OR_NAME = re.compile(
    r"API_KEY_INVALID|API key (not valid|expired)|(invalid|incorrect)[ _]api[ _]key|FAILED_PRECONDITION"
    r"|Unmapped LLM provider"
    r"|model_not_found|(invalid|unknown|unexpected|not a valid) model|model\b.{0,100}(not found|not exist)",
    re.I,
)
_TOO_LARGE = re.compile(r"too large|tokens must be reduced|reduce (your|the) (message|prompt|request)", re.I)
_CONTEXT_EXCEEDED = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|exceeds the maximum number of tokens",
    re.I,
)
# Ollama and vLLM answer with status 400, OpenRouter with 404, and llama.cpp with 500.
_TOOLS_UNSUPPORTED = re.compile(
    r"(not|n't|no endpoints found that) support (tool|function)"
    r"|\b(tools?|function calling)\b[\w '\"`]{0,40}(not (supported|enabled)|unsupported)"
    r"|(unrecognized|unknown|unsupported) (request argument supplied|parameter)\W+tools"
    r"|--enable-auto-tool-choice|--jinja",
    re.I,
)
_OVERLOADED_STATUSES = (503, 529)  # the server sheds load before it runs the model


class TransientError(ModelError):
    """A retryable failure. `delay` is the wait in seconds that the provider requested, if any."""

    is_transient = True

    def __init__(self, message: str, delay: float | None = None, *, usage: Usage | None = None) -> None:
        super().__init__(message, usage=usage)
        self.delay = delay


class UnreachableError(TransientError):
    """No connection could be opened."""


class BadRequestError(ModelError):
    """The provider rejected the prompt or one of the request parameters."""


class RequestTooLargeError(BadRequestError):
    """The prompt plus `max_tokens` exceeds a size limit or a whole rate limit, so waiting cannot help."""


def classify_http_error(
    status: int, body: str, headers: Mapping[str, str], usage: Usage | None = None
) -> ModelError:
    """Classify an error response. `usage` is what its body states."""
    message = f"HTTP {status}: {body}"
    if usage is None and ((status < 500 and status not in (408, 499)) or status in _OVERLOADED_STATUSES):
        usage = NOT_BILLED
    if status in (400, 429) and _NO_CREDIT.search(body):
        return ModelRefusedError(message, usage=usage)
    if status == 413 or (status == 429 and _TOO_LARGE.search(body)):
        return RequestTooLargeError(message, usage=usage)
    if status in (408, 429) or status >= 500:
        return TransientError(message, _parse_retry_delay(body, headers), usage=usage)
    if status == 403 and "flagged" in body:  # OpenRouter's moderation, which concerns one prompt
        return ModelError(message, usage=usage)
    if status < 400 or status in (401, 402, 403, 404, 405) or _BAD_KEY_OR_NAME.search(body):
        return ModelRefusedError(message, usage=usage)
    return BadRequestError(message, usage=usage)


def is_tool_rejection(error: ModelError) -> bool:
    """Return whether a request with tools failed, before the model ran, because it had tools."""
    return error.usage in (None, NOT_BILLED) and bool(_TOOLS_UNSUPPORTED.search(str(error)))


def is_size_rejection(error: ModelError) -> bool:
    return isinstance(error, RequestTooLargeError) or (
        isinstance(error, BadRequestError) and bool(_CONTEXT_EXCEEDED.search(str(error)))
    )


def classify_transport_error(error: BaseException) -> TransientError:
    """Classify a request without a response: a timeout, or a refused or dropped connection."""
    return detect_unreachable(error) or TransientError(f"no answer: {error}")


def detect_unreachable(error: BaseException) -> UnreachableError | None:
    cause = find_cause(error, (ConnectionRefusedError, socket.gaierror, ssl.SSLCertVerificationError))
    return UnreachableError(f"cannot connect to the server: {cause}", usage=NOT_BILLED) if cause else None


def find_cause(
    error: BaseException | None, error_types: tuple[type[BaseException], ...]
) -> BaseException | None:
    """Return the first exception in the chain of `error` that is an instance of one of `error_types`."""
    for _ in range(20):  # the exception chain can contain a cycle
        if error is None or isinstance(error, error_types):
            return error
        error = error.__cause__ or error.__context__
    return None


def _parse_retry_delay(body: str, headers: Mapping[str, str]) -> float | None:
    if body_match := re.search(r"retryDelay\W+(\d+(\.\d+)?)s", body):
        return float(body_match[1])
    header = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    date = parsedate_tz(header)
    return max(0, mktime_tz(date) - time.time()) if date and date[0] <= 9999 else None
