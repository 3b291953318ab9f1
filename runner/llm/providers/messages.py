"""A request with tools, in a form that is the same for every provider."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

TOOL_TEMPLATE_TOKENS = 1024  # the maximum that a server's instructions on tool use add to a request
OUTPUT_TEMPLATE_TOKENS = 64  # the maximum that a chat template adds around one tool call and its output


class ToolSchema(NamedTuple):
    name: str
    description: str
    parameters: Mapping[str, Any]  # the JSON Schema of an object


class ToolCall(NamedTuple):
    id: str  # empty if the provider assigns none
    name: str
    arguments: str  # JSON text as the model wrote it, so it may be malformed


class ToolOutput(NamedTuple):
    call: ToolCall
    text: str
    is_error: bool


class Turn(NamedTuple):
    """One reply that called tools, and the output of each call in order."""

    provider_message: str  # the reply's `Answer.provider_message`
    output_tokens: int  # the reply's, including hidden reasoning
    outputs: Sequence[ToolOutput]


class Chat(NamedTuple):
    prompt: str
    tools: Sequence[ToolSchema]
    turns: Sequence[Turn] = ()

    def join_text(self) -> str:
        """Return the prompt with the arguments and the output of every tool call."""
        exchanges = (
            f"{output.call.arguments}\n{output.text}" for turn in self.turns for output in turn.outputs
        )
        return "\n".join([self.prompt, *exchanges])

    def count_max_tokens(self) -> int:
        """Return an upper bound on the input tokens, at one token per byte.

        A server may expand a reply's signature into the reasoning that it stands for, so each reply counts as
        at least its output tokens.
        """
        token_count = TOOL_TEMPLATE_TOKENS + len(json.dumps(self.tools, indent=4)) + len(self.prompt.encode())
        for turn in self.turns:
            token_count += max(len(turn.provider_message.encode()), turn.output_tokens)
            # Some servers give the model an output as a JSON string.
            token_count += sum(
                OUTPUT_TEMPLATE_TOKENS + len(json.dumps(output.text)) for output in turn.outputs
            )
        return token_count
