"""The conversation loop: request a reply, run its tool calls, and repeat.

Every reply and result is in the ledger before the next request, and the loop derives its state from them alone.
Running a conversation again therefore resumes it, and pays for no recorded step.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from enum import Enum

from ...config.model_config import ModelConfig
from ..gateway import ModelGateway
from ..prompts import truncate_middle
from ..providers.base import PromptTooLongError, ToolsUnsupportedError
from ..providers.catalog import Card
from ..providers.messages import ToolCall
from ..providers.metered import MeteredModel, replace_surrogates
from .arguments import ToolCallError, build_tool_schema, parse_arguments
from .context_usage import ContextWindow
from .step_requests import MAX_CALLS_PER_STEP, NativeStepRequest, TextStepRequest
from .toolbox import Toolbox, ToolResult
from .transcript import TranscriptStep, decode_step, decode_transcript

MAX_UNUSABLE_REPLIES = 3  # consecutive
WARNING_STEP_COUNT = 3  # the model is told the number of remaining steps from this many on
MIN_OUTPUT_CHARACTERS = 200  # of one result, however full the context window is

_UNUSABLE_REPLY_CAUSES = {
    "truncated": "It reached the output limit. Think more briefly, and make smaller edits.",
    "empty": "It was empty.",
    "incomplete": "It was incomplete, or a tool call in it was malformed.",
    "redacted": "It contained a secret from the environment.",
}
_LAST_STEP_INSTRUCTION = (
    "Your next reply is the last, and you will not see its results. Finish the task in it."
)


class ConversationEnd(Enum):
    SUBMITTED = "the model submitted its work"
    ANSWERED = "the model replied without a tool call"
    STEP_LIMIT = "the conversation reached its step limit"
    CONTEXT_LIMIT = "the conversation filled the model's context window"
    UNUSABLE_REPLIES = "the model's replies were unusable"


@dataclass(frozen=True)
class ConversationLimits:
    max_steps: int = 20  # model calls
    max_output_characters: int = 16_000  # of one tool result


@dataclass(frozen=True)
class ConversationRequest:
    """`purpose` and `candidate_id` identify the conversation. If it has recorded steps, `prompt` is ignored."""

    model: ModelConfig
    prompt: str
    purpose: str
    candidate_id: int | None = None
    limits: ConversationLimits = ConversationLimits()
    temperature: float | None = None
    reserve_review_budget: bool = False


@dataclass(frozen=True)
class ConversationResult:
    end: ConversationEnd
    text: str  # of the last usable reply
    step_count: int
    reason: str


def run_conversation(
    gateway: ModelGateway,
    request: ConversationRequest,
    toolbox: Toolbox,
    before_step: Callable[[], None] = lambda: None,
) -> ConversationResult:
    """Run or resume a conversation. `toolbox` must be in its initial state.

    `before_step` is called before each model call. Its exceptions, the gateway's and the toolbox's propagate,
    and leave the conversation resumable.
    """
    return _Conversation(gateway, request, toolbox).run_steps(before_step)


class _Conversation:
    def __init__(self, gateway: ModelGateway, request: ConversationRequest, toolbox: Toolbox) -> None:
        self._gateway, self._request, self._toolbox = gateway, request, toolbox
        self._tools = {tool.name: tool for tool in toolbox.tools}
        self._schemas = [*map(build_tool_schema, toolbox.tools)]
        transcript = decode_transcript(
            gateway.conversations.list_steps(request.purpose, request.candidate_id)
        )
        self._steps = transcript.steps if transcript else []
        self._prompt = transcript.prompt if transcript else _build_first_prompt(request)
        model = gateway.get_model(request.model)
        card = model.card if isinstance(model, MeteredModel) else Card().overridden_by(request.model)
        self._window = ContextWindow(card, self._prompt)
        # Only the model that wrote a native message accepts it back, whereas any model can continue in text.
        self._is_native = card.takes_tools and all(
            step.provider_message and step.model == model.name for step in self._steps if step.calls
        )

    def run_steps(self, before_step: Callable[[], None]) -> ConversationResult:
        for step in self._steps:
            for result in step.results:
                if result.state_change:
                    self._toolbox.restore_state(result.state_change)
        self._run_pending_calls()
        while not (end := self._find_end()):
            before_step()
            try:
                self._request_step()
            except PromptTooLongError:
                if not self._steps:
                    raise
                return self._build_result(ConversationEnd.CONTEXT_LIMIT)
            self._run_pending_calls()
        return self._build_result(end)

    def _find_end(self) -> ConversationEnd | None:
        if not (steps := self._steps):
            return None
        if any(result.is_final for result in steps[-1].results):
            return ConversationEnd.SUBMITTED
        if steps[-1].is_usable and not steps[-1].calls:
            return ConversationEnd.ANSWERED
        unusable_count = sum(not step.is_usable for step in steps[-MAX_UNUSABLE_REPLIES:])
        if steps[-1].finish == "blocked" or unusable_count == MAX_UNUSABLE_REPLIES:
            return ConversationEnd.UNUSABLE_REPLIES
        if len(steps) >= self._request.limits.max_steps:
            return ConversationEnd.STEP_LIMIT
        if self._window.is_nearly_full(steps[:-1]) or self._window.count_free_tokens(steps) < 0:
            return ConversationEnd.CONTEXT_LIMIT
        return None

    def _request_step(self) -> None:
        request, step_request = self._request, self._build_step_request(self._build_notice())
        try:
            self._gateway.submit_request(
                request.model,
                step_request,
                request.purpose,
                request.candidate_id,
                request.reserve_review_budget,
            )
        except ToolsUnsupportedError:
            self._is_native = False
            self._request_step()
            return
        stored_step = self._gateway.conversations.list_steps(
            request.purpose, request.candidate_id, step_request.step_number
        )[-1]
        self._steps.append(decode_step(stored_step))

    def _build_step_request(self, notice: str) -> NativeStepRequest | TextStepRequest:
        request_type = NativeStepRequest if self._is_native else TextStepRequest
        return request_type(self._prompt, self._schemas, self._steps, notice, self._request.temperature)

    def _build_notice(self) -> str:
        if not self._steps:
            return ""
        last_step, sentences = self._steps[-1], []
        if not last_step.is_usable:
            cause = last_step.format_error or _UNUSABLE_REPLY_CAUSES[last_step.finish]
            sentences.append(f"Your last reply was discarded, and none of its tool calls ran. {cause}")
        remaining_count = self._request.limits.max_steps - len(self._steps)
        if self._window.is_nearly_full(self._steps):
            sentences.append(f"The context window is nearly full. {_LAST_STEP_INSTRUCTION}")
        elif remaining_count == 1:
            sentences.append(_LAST_STEP_INSTRUCTION)
        elif self._gateway.is_budget_nearly_spent(
            self._request.model, self._build_step_request(""), self._request.reserve_review_budget
        ):
            sentences.append(
                "The budget is nearly spent, so any reply may be the last. Finish the task soon."
            )
        elif remaining_count <= WARNING_STEP_COUNT:
            sentences.append(f"You have {remaining_count} replies left.")
        return f"[Ratchet: {' '.join(sentences)}]" if sentences else ""

    def _run_pending_calls(self) -> None:
        """Run and record the calls of the last step that have no result, up to a final one."""
        for step in self._steps[-1:]:
            for call_index, (call, result) in enumerate(step.calls):
                if not result:
                    result = self._truncate_result(self._run_call(call))
                    self._gateway.conversations.save_result(
                        step.call_id, call_index, json.dumps(asdict(result))
                    )
                    step.calls[call_index] = (call, result)
                if result.is_final:
                    return

    def _run_call(self, call: ToolCall) -> ToolResult:
        if not (tool := self._tools.get(call.name)):
            return ToolResult(
                f"There is no such tool. The tools are: {', '.join(self._tools)}.", is_error=True
            )
        try:
            arguments = parse_arguments(tool, call)
        except ToolCallError as error:
            return ToolResult(str(error), is_error=True)
        return self._toolbox.run_tool(tool.name, arguments)

    def _truncate_result(self, result: ToolResult) -> ToolResult:
        text = replace_surrogates(result.text)
        bytes_per_character = len(text.encode()) / len(text) if text else 1
        free_characters = int(self._window.count_free_bytes(self._steps) / bytes_per_character)
        limit = min(self._request.limits.max_output_characters, max(free_characters, MIN_OUTPUT_CHARACTERS))
        return replace(result, text=truncate_middle(text, limit))

    def _build_result(self, end: ConversationEnd) -> ConversationResult:
        text = next((step.text for step in reversed(self._steps) if step.is_usable), "")
        reason = (
            _describe_unusable_reply(self._steps[-1])
            if end is ConversationEnd.UNUSABLE_REPLIES
            else end.value
        )
        return ConversationResult(end, text, len(self._steps), reason)


def _build_first_prompt(request: ConversationRequest) -> str:
    return (
        f"{replace_surrogates(request.prompt)}\n\nYou may reply at most {request.limits.max_steps} times, with up to "
        f"{MAX_CALLS_PER_STEP} tool calls in each reply, so make independent calls together. A reply without a tool "
        "call ends the conversation."
    )


def _describe_unusable_reply(step: TranscriptStep) -> str:
    return (
        f"the reply was malformed: {step.format_error}"
        if step.format_error
        else f"the reply was {step.finish}"
    )
