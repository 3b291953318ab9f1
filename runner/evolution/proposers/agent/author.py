"""Obtains a candidate's files from a conversation with tools."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from .....kernel.file_trees import Files
from .....kernel.ledger import BranchLedger
from .....kernel.ledger.candidates import Candidate
from .....kernel.outcomes import Outcome, ScreeningResult
from .....kernel.stop_reasons import BudgetSpentError, TimeLimitError
from ....config.settings import Settings
from ....llm import prompts
from ....llm.gateway import ModelGateway
from ....llm.providers.base import ModelError, ModelRefusedError, Reply, Usage
from ....llm.replies import extract_summary
from ....llm.router import get_strongest_model
from ....llm.tools.conversation import (
    ConversationEnd,
    ConversationLimits,
    ConversationRequest,
    ConversationResult,
    run_conversation,
)
from ....llm.tools.transcript import Transcript, read_transcript
from ....runtime.task_evaluator import TaskEvaluator
from ....runtime.workspace.files import apply_changes, read_file_changes
from ..planner import ProposalRequest
from ..single_reply import SingleReplyAuthor
from .admission import ConversationAdmission
from .evaluation import EVALUATE_TOOL_NAME
from .history import format_notes_section
from .tool_lanes import ToolLanes
from .toolbox import AgentToolbox, create_toolbox

MAX_FILES_CHARS = 30_000  # in the first prompt, which every step sends again
# Of a mean step to the first prompt's ceiling, which counts one token per byte: about four times too many.
STEP_COST_RATIO = 0.5
UNFINISHED_SUMMARY = "The edits of an unfinished conversation."
EARLIER_VERSION_SUMMARY = "The best version that an unfinished conversation evaluated."
INSTRUCTIONS = Path(__file__).with_name("instructions.md").read_text(encoding="utf-8")


def should_use_agent(settings: Settings, champion_files: Files) -> bool:
    proposer = settings.search.proposer
    return not prompts.fits_one_prompt(champion_files) if proposer == "auto" else proposer == "agent"


@dataclass
class AgentAuthor:
    task_evaluator: TaskEvaluator
    lanes: ToolLanes
    branch: BranchLedger
    gateway: ModelGateway
    settings: Settings
    deadline: float  # by time.monotonic
    _admission: ConversationAdmission = field(default_factory=ConversationAdmission)

    @property
    def prompt_style(self) -> prompts.PromptStyle:
        notes = format_notes_section(self.branch.public_history, self.task_evaluator.task.layer)
        return prompts.PromptStyle(
            MAX_FILES_CHARS, f"{notes}\n\n{INSTRUCTIONS}".strip(), "You can also read and edit these files"
        )

    def obtain_files(self, request: ProposalRequest) -> None:
        """Edits that were made before the budget ran out or the provider failed become the candidate.

        Also raises ConversationSuspendedError.
        """
        candidate, limits = request.candidate, self.settings.search.agent
        assert request.model
        toolbox = create_toolbox(
            self.task_evaluator, self.lanes, self.branch, limits, candidate, request.parent_files
        )
        conversation = ConversationRequest(
            request.model,
            request.prompt,
            "propose",
            candidate.id,
            ConversationLimits(limits.max_steps, limits.max_output_characters),
            reserve_review_budget=self.settings.review,
        )
        try:
            with self._admission.admit_conversation(
                partial(self._count_affordable, conversation), self._raise_if_stopped
            ):
                result = run_conversation(self.gateway, conversation, toolbox, self._raise_if_stopped)
        except (BudgetSpentError, ModelError) as error:
            is_stopping = isinstance(error, ModelRefusedError) or self.lanes.is_closed
            if is_stopping or not self._apply_unsubmitted_edits(candidate, toolbox, ""):
                raise
            return
        self._apply_result(request, toolbox, result)

    def build_resume_request(self, candidate: Candidate) -> ProposalRequest:
        """The conversation continues with another model if its own is no longer configured."""
        models = self.settings.models
        model = next(
            (model for model in models if model.name == candidate.model), get_strongest_model(models)
        )
        parent_files = self.branch.public_history.load_candidate_files(candidate.parent) or {}
        return ProposalRequest(candidate, parent_files, model=model)

    def _count_affordable(self, conversation: ConversationRequest) -> float:
        """Estimate how many such conversations the budget covers. A resumed one has no prompt, so never waits."""
        prompt_count = self.gateway.count_affordable_prompts(conversation.model, conversation.prompt)
        return prompt_count / (conversation.limits.max_steps * STEP_COST_RATIO)

    def _raise_if_stopped(self) -> None:
        self.lanes.raise_if_closed()
        if time.monotonic() > self.deadline:
            raise TimeLimitError

    def _apply_result(
        self, request: ProposalRequest, toolbox: AgentToolbox, result: ConversationResult
    ) -> None:
        candidate = request.candidate
        transcript = read_transcript(self.branch, candidate.id)
        assert transcript
        if result.end is ConversationEnd.SUBMITTED:
            candidate.files, candidate.note = toolbox.workspace.files, transcript.steps[-1].results[-1].text
        elif self._apply_unsubmitted_edits(candidate, toolbox, result.text):
            return
        elif result.end is ConversationEnd.ANSWERED:
            self._apply_plain_reply(request, transcript)
        elif result.end is ConversationEnd.UNUSABLE_REPLIES:
            candidate.screening = ScreeningResult(Outcome.GENERATION_FAILED, result.reason)
        else:
            candidate.screening = ScreeningResult(Outcome.NO_CHANGES, f"{result.reason}, with no edit")

    def _apply_unsubmitted_edits(self, candidate: Candidate, toolbox: AgentToolbox, last_reply: str) -> bool:
        """Give `candidate` the conversation's best version. Return False if that is the parent."""
        workspace, transcript = toolbox.workspace, read_transcript(self.branch, candidate.id)
        versions = _list_evaluated_versions(transcript, workspace.initial_files) if transcript else []
        if (files := toolbox.evaluation.select_best_files(versions)) == workspace.initial_files:
            return False
        summary = extract_summary(last_reply) or UNFINISHED_SUMMARY
        candidate.files, candidate.note = (
            files,
            summary if files == workspace.files else EARLIER_VERSION_SUMMARY,
        )
        return True

    def _apply_plain_reply(self, request: ProposalRequest, transcript: Transcript) -> None:
        """Read the last reply as one with edits. A model that has used no tool also gets the repair."""
        candidate, reply = request.candidate, Reply(transcript.steps[-1].text, "complete", "", Usage())
        author = SingleReplyAuthor(self.task_evaluator, self.branch, self.gateway, self.settings.review)
        author.apply_reply(candidate, request.parent_files, reply)
        if not any(step.calls for step in transcript.steps):
            task_text = transcript.prompt.rpartition(INSTRUCTIONS.strip())[0] or transcript.prompt
            prompt = prompts.join_sections(
                task_text.rstrip(), prompts.format_reply_instructions(request.parent_files)
            )
            author.repair_reply(replace(request, prompt=prompt), reply)
        elif candidate.files is None:
            candidate.screening = ScreeningResult(Outcome.NO_CHANGES, "the model gave up, with no edit")


def _list_evaluated_versions(transcript: Transcript, parent_files: Files) -> list[Files]:
    """Return the edited files of each successful `evaluate_public` call, oldest first."""
    files, versions = parent_files, []
    for step in transcript.steps:
        for call, result in step.calls:
            if result and not result.is_error:
                files = apply_changes(files, read_file_changes(result.state_change))
                if call.name == EVALUATE_TOOL_NAME and files != parent_files:
                    versions.append(files)
    return versions
