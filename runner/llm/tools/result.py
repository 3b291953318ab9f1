"""The result of a tool call. It is apart from `toolbox`, so that `ratchet show` does not import pydantic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolResult:
    text: str  # sent to the model, truncated to `ConversationLimits.max_output_characters`
    is_error: bool = False
    is_final: bool = False  # ends the conversation; later calls in the same reply do not run
    # The call's effect on the toolbox, in any format. It is recorded for `restore_state`, and never sent.
    state_change: str = ""
