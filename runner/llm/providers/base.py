"""The `Model` protocol, with its result and error types."""

from dataclasses import dataclass
from typing import Literal, Protocol

from .errors import ModelError as ModelError
from .errors import ModelRefusedError as ModelRefusedError
from .errors import PromptTooLongError as PromptTooLongError
from .errors import ToolsUnsupportedError as ToolsUnsupportedError
from .messages import ToolCall
from .usage import NOT_BILLED as NOT_BILLED
from .usage import Usage as Usage

# Only a complete reply is applied. "incomplete" is an unknown finish reason; "redacted" contained an API key.
Finish = Literal["complete", "truncated", "blocked", "empty", "incomplete", "redacted"]

PROVIDER_FAILED = "the provider failed: "  # prefixes a provider's error in a candidate's `reason`


@dataclass(frozen=True)
class Reply:
    text: str
    finish: Finish
    version: str  # the provider's name for the model that replied
    usage: Usage
    is_usage_estimated: bool = False
    tool_calls: tuple[ToolCall, ...] = ()  # only in a complete reply to a request with tools
    provider_message: str = ""  # set with `tool_calls`, as in `Answer`


class Model(Protocol):
    """A text model. Implementations must be thread-safe."""

    @property
    def name(self) -> str: ...

    def ask(self, prompt: str, temperature: float | None = None) -> Reply: ...

    def ceiling(self, prompt: str) -> Usage:
        """Return the maximum usage of `ask(prompt)`, which is reserved while the call is in flight."""
