"""A conversation as the ledger records it."""

import json
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, cast

from ....kernel.ledger import BranchLedger
from ....kernel.ledger.conversations import StoredStep
from ..providers.base import Finish
from ..providers.messages import ToolCall
from .result import ToolResult


class Message(NamedTuple):
    """What a conversation records of a reply, besides the raw text."""

    prose: str | None  # the text outside the tool calls, if it differs from the raw text
    tool_calls: tuple[ToolCall, ...] = ()
    provider_message: str = ""  # empty under the text protocol
    format_error: str = ""  # why none of the calls in a complete reply can run

    def to_json(self) -> str:
        return json.dumps(self._asdict())


@dataclass(frozen=True)
class TranscriptStep:
    """One reply, and the results of its tool calls."""

    call_id: int
    model: str
    notice: str  # what Ratchet told the model before this reply, such as the number of remaining steps
    text: str
    finish: Finish
    format_error: str
    provider_message: str
    input_tokens: int
    output_tokens: int
    calls: list[tuple[ToolCall, ToolResult | None]]  # the result is None if the call has not run

    @property
    def is_usable(self) -> bool:
        return self.finish == "complete" and not self.format_error

    @property
    def results(self) -> list[ToolResult]:
        return [result for _, result in self.calls if result]


class Transcript(NamedTuple):
    model: str
    prompt: str
    steps: list[TranscriptStep]


def read_transcript(
    branch_ledger: BranchLedger, candidate_id: int | None, purpose: str | None = None
) -> Transcript | None:
    """Return the conversation of `candidate_id` or with `purpose`, or None if it has no answered step."""
    return decode_transcript(branch_ledger.conversations.list_steps(purpose, candidate_id))


def decode_transcript(stored_steps: list[StoredStep]) -> Transcript | None:
    if not stored_steps:
        return None
    return Transcript(stored_steps[0].model, stored_steps[0].prompt, [*map(decode_step, stored_steps)])


def decode_step(stored: StoredStep) -> TranscriptStep:
    message = Message(**json.loads(stored.message))
    calls = [ToolCall(*call) for call in message.tool_calls]
    return TranscriptStep(
        stored.call_id,
        stored.model,
        stored.prompt if stored.number > 1 else "",
        stored.reply if message.prose is None else message.prose,
        cast(Finish, stored.finish),
        message.format_error,
        message.provider_message,
        stored.input_tokens,
        stored.output_tokens,
        list(zip_longest(calls, [ToolResult(**json.loads(result)) for result in stored.results])),
    )
