"""The errors of a model call. Every command imports this module, so it does not import the types of replies."""

from .usage import Usage


class ModelError(Exception):
    """One call failed, after its retries. Another prompt, or the same one later, may succeed.

    `usage` is what the provider stated for the failed attempt, and `NOT_BILLED` if it rejected the request.
    None means that the attempt may have been billed, so the budget counts it at its ceiling.
    """

    is_transient = False  # whether a retry of the same request may succeed
    delay: float | None = None  # the retry delay that the provider requested, in seconds

    def __init__(self, message: str = "", *, usage: Usage | None = None) -> None:
        super().__init__(message)
        self.usage = usage


class ModelRefusedError(ModelError):
    """A permanent failure: the API key, the model name or the command is invalid."""


class ToolsUnsupportedError(ModelError):
    """The model or its server takes no native tool definitions."""


class PromptTooLongError(ModelError):
    """The request exceeds the model's context window, or another limit on the size of one request."""
