"""The request for a conversation's next step, with native tool calling or in the text protocol.

Both only append to the previous request, so that a provider can serve the rest from its prompt cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from ..prompts import truncate_middle
from ..providers.base import Model, Reply, Usage
from ..providers.messages import Chat, ToolOutput, ToolSchema, Turn
from ..providers.metered import MeteredModel
from . import text_protocol
from .arguments import ToolCallError
from .toolbox import ToolResult
from .transcript import Message, TranscriptStep

MAX_CALLS_PER_STEP = 32
MAX_MALFORMED_REPLY_CHARS = 4000  # of a reply that could not be parsed, when it is shown again


@dataclass(frozen=True)
class StepRequest:
    first_prompt: str
    tools: Sequence[ToolSchema]
    steps: Sequence[TranscriptStep]
    notice: str
    temperature: float | None

    @property
    def prompt(self) -> str:
        return self.notice if self.steps else self.first_prompt

    @property
    def step_number(self) -> int:
        return len(self.steps) + 1


class NativeStepRequest(StepRequest):
    """Only for a `MeteredModel` whose card has `takes_tools`."""

    def compute_ceiling(self, model: Model) -> Usage:
        return cast(MeteredModel, model).compute_chat_ceiling(self._chat)

    def send_to_model(self, model: Model) -> Reply:
        return cast(MeteredModel, model).send_chat(self._chat, self.temperature)

    def encode_message(self, reply: Reply) -> str:
        return _encode_message(Message(None, reply.tool_calls, reply.provider_message))

    @cached_property
    def _chat(self) -> Chat:
        """Omit unusable replies, and append each notice to the last text before it.

        Servers reject an empty or partial reply, and some reject a user message after a tool's output.
        """
        prompt = self.first_prompt
        turns: list[Turn] = []
        outputs: list[ToolOutput] = []
        notices = [*(step.notice for step in self.steps[1:]), self.notice]
        for step, next_notice in zip(self.steps, notices, strict=False):
            if step.calls:
                outputs = [
                    ToolOutput(call, _format_output(result), result.is_error)
                    for call, result in step.calls
                    if result
                ]
                turns.append(Turn(step.provider_message, step.output_tokens, outputs))
            if next_notice and outputs:
                outputs[-1] = outputs[-1]._replace(text=f"{outputs[-1].text}\n\n{next_notice}")
            elif next_notice:
                prompt += f"\n\n{next_notice}"
        return Chat(prompt, self.tools, turns)


class TextStepRequest(StepRequest):
    """The whole conversation as one prompt."""

    def compute_ceiling(self, model: Model) -> Usage:
        return model.ceiling(self._text)

    def send_to_model(self, model: Model) -> Reply:
        return model.ask(self._text, self.temperature)

    def encode_message(self, reply: Reply) -> str:
        if reply.finish != "complete":
            return Message(None).to_json()
        try:
            prose, tool_calls = text_protocol.parse_reply(reply.text, self.tools)
        except ToolCallError as error:
            return Message(None, format_error=str(error)).to_json()
        return _encode_message(Message(prose if tool_calls else None, tool_calls))

    @cached_property
    def _text(self) -> str:
        parts = [self.first_prompt, text_protocol.format_instructions(self.tools)]
        for number, step in enumerate(self.steps, 1):
            parts += [step.notice, f"# Your reply {number}", *_format_step(step)]
        parts += [self.notice, f"# Your reply {self.step_number}"]
        return "\n\n".join(filter(None, parts)) + "\n"


def _encode_message(message: Message) -> str:
    if (call_count := len(message.tool_calls)) > MAX_CALLS_PER_STEP:
        message = Message(
            None, format_error=f"It has {call_count} calls, and the limit is {MAX_CALLS_PER_STEP}."
        )
    return message.to_json()


def _format_step(step: TranscriptStep) -> list[str]:
    if not step.is_usable:
        return [truncate_middle(step.text, MAX_MALFORMED_REPLY_CHARS) if step.format_error else "(discarded)"]
    return [
        step.text,
        *(text_protocol.format_call(call) for call, _ in step.calls),
        "# Results",
        *(text_protocol.format_result(call, _format_output(result)) for call, result in step.calls if result),
    ]


def _format_output(result: ToolResult) -> str:
    """Mark an error in the text, since OpenAI's format has no field for it. Some servers reject empty text."""
    return (
        f"Error: {result.text}" if result.is_error else result.text if result.text.strip() else "(no output)"
    )
