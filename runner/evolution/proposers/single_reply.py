"""Obtains a candidate's files from one reply of a model. A reply that cannot be applied gets one repair."""

from dataclasses import dataclass

from ....kernel.experiment.write_boundary import BoundaryError
from ....kernel.file_trees import Files
from ....kernel.ledger import BranchLedger
from ....kernel.ledger.candidates import Candidate
from ....kernel.outcomes import Outcome, ScreeningResult
from ....kernel.stop_reasons import BudgetSpentError
from ...llm import prompts
from ...llm.gateway import ModelGateway
from ...llm.providers.base import ModelError, ModelRefusedError, Reply
from ...llm.replies import EditError, apply_reply, extract_summary
from ...runtime.task_evaluator import TaskEvaluator
from .planner import ProposalRequest


@dataclass
class SingleReplyAuthor:
    task_evaluator: TaskEvaluator
    branch: BranchLedger
    gateway: ModelGateway
    needs_review: bool
    prompt_style: prompts.PromptStyle = prompts.SINGLE_REPLY_STYLE

    def obtain_files(self, request: ProposalRequest) -> None:
        candidate, model = request.candidate, request.model
        assert model
        reply = self.gateway.call_model(
            model, request.prompt, "propose", candidate.id, reserve_review_budget=self.needs_review
        )
        self.apply_reply(candidate, request.parent_files, reply)
        self.repair_reply(request, reply)

    def repair_reply(self, request: ProposalRequest, reply: Reply) -> None:
        """If `apply_reply` could not apply `reply`, apply one more. A recorded repair is not paid for again."""
        candidate, model = request.candidate, request.model
        assert model
        if not (candidate.screening and candidate.screening.outcome is Outcome.VALIDATION_FAILED):
            return
        repair_prompt = prompts.build_repair_prompt(request.prompt, reply.text, candidate.screening.reason)
        try:
            reply = self.gateway.find_reply(
                candidate_id=candidate.id, purpose="mend"
            ) or self.gateway.call_model(
                model, repair_prompt, "mend", candidate.id, reserve_review_budget=self.needs_review
            )
        except ModelRefusedError:
            raise
        except (BudgetSpentError, ModelError):
            return  # the first reply's failure stands
        self.apply_reply(candidate, request.parent_files, reply)

    def recover_proposal(self, candidate: Candidate) -> None:
        candidates = self.branch.candidates
        if (reply := self.gateway.find_reply(candidate_id=candidate.id)) and candidate.parent:
            parent_files = candidates.get_candidate(candidate.parent).files or {}
            self.apply_reply(candidate, parent_files, reply)
            candidates.save_proposal(candidate, parent_files)
        else:
            candidates.delete_candidate(candidate.id)

    def apply_reply(self, candidate: Candidate, parent_files: Files, reply: Reply) -> None:
        """Set the candidate's note and files from `reply`, or the result that explains why it has no files."""
        candidate.files = candidate.screening = None
        if reply.finish != "complete":
            cause = ", since it contained a secret from the environment" if reply.finish == "redacted" else ""
            candidate.screening = ScreeningResult(
                Outcome.GENERATION_FAILED, f"the reply was {reply.finish}{cause}"
            )
            return
        candidate.note = extract_summary(reply.text)
        try:
            files = apply_reply(reply.text, parent_files)
            self.task_evaluator.check_edit(parent_files, files)
        except (EditError, BoundaryError) as error:
            candidate.screening = ScreeningResult(Outcome.VALIDATION_FAILED, str(error), "write")
            candidate.screening.gates["write"] = "failed"
            return
        candidate.files = files
        if files == parent_files:
            candidate.screening = ScreeningResult(Outcome.NO_CHANGES, "the reply changed nothing")
