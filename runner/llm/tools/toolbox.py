"""The interface between the conversation loop and the code that runs tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from pydantic import BaseModel, ConfigDict

from .result import ToolResult as ToolResult


class ToolArguments(BaseModel):
    """The base class of a tool's parameters. The model reads each field's `description`.

    Use flat fields of type str, int, float, bool, Literal or a list of those, which every provider accepts.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments_type: type[ToolArguments]


class Toolbox(Protocol):
    """The tools of one conversation. Its methods are called from one thread, in the order of the calls."""

    @property
    def tools(self) -> Sequence[Tool]:
        """The same tools for the whole conversation."""

    def run_tool(self, name: str, arguments: ToolArguments) -> ToolResult:
        """Run the tool `name`. `arguments` is a validated instance of its `arguments_type`.

        Return a failure that the model caused as a result with `is_error`. An exception propagates to the
        loop's caller, and the call runs again when the conversation resumes.
        """

    def restore_state(self, state_change: str) -> None:
        """Apply the non-empty `state_change` of a recorded result, whose tool does not run again."""
