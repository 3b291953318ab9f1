"""Implementations of `Reviewer`. Each can veto a challenger before its trial."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ...kernel.evaluation.approval import Rejection
from ...kernel.file_trees import Files, compute_file_changes
from ...kernel.ledger import BranchLedger
from ...kernel.ledger.candidates import Candidate
from ...kernel.ledger.generations import Generation
from ...kernel.outcomes import Outcome
from ..config.model_config import ModelConfig
from ..llm import prompts
from ..llm.gateway import ModelGateway
from ..llm.providers.base import ModelError, ModelRefusedError
from ..llm.replies import is_approval
from ..runtime.layer_staging import PROMPTS_FILE
from ..runtime.policy_client import SAMPLE_PARENTS, SAMPLE_STATE, PolicyClient, PolicyError
from .protocols import Population, Reviewer

MAX_REVIEW_LENGTH = 2000  # in a generation's `reason`


@dataclass(frozen=True)
class ReviewerChain:
    """Applies `reviewers` in order, then the generation's recorded review, which may be a killed run's."""

    reviewers: Sequence[Reviewer]

    def review_challenger(self, generation: Generation, challenger: Candidate) -> Rejection | None:
        for reviewer in self.reviewers:
            if veto := reviewer.review_challenger(generation, challenger):
                return veto
        if generation.review is None or is_approval(generation.review):
            return None
        reason = f"vetoed by the review: {generation.review[:MAX_REVIEW_LENGTH]}"
        return Rejection(challenger, Outcome.REJECTED, reason, is_denied=True)


@dataclass(frozen=True)
class ModelReviewer:
    """Has a model read the challenger's diff, and records its answer as the generation's `review`."""

    branch: BranchLedger
    population: Population
    context: prompts.PromptContext
    model: ModelConfig
    gateway: ModelGateway
    policy: PolicyClient
    acquire_call_slot: Callable[[], AbstractContextManager[None]]

    def review_challenger(self, generation: Generation, challenger: Candidate) -> Rejection | None:
        try:
            generation.review = self._request_review(challenger)
        except ModelRefusedError:
            raise
        except (ModelError, PolicyError) as error:
            return Rejection(challenger, Outcome.GENERATION_FAILED, f"the review request failed: {error}")
        self.branch.generations.save_generation(generation)
        return None

    def _request_review(self, challenger: Candidate) -> str:
        before, after = self.population.champion.files or {}, challenger.files or {}
        text = self.policy.build_review_prompt(*_select_changed_files(before, after), challenger.strategy)
        prompt = prompts.frame_review_prompt(self.context, text, prompts.format_diff(before, after))
        if not (reply := self.gateway.find_reply(candidate_id=challenger.id, prompt=prompt)):
            with self.acquire_call_slot():
                reply = self.gateway.call_model(self.model, prompt, "review", challenger.id)
        return reply.text if reply.finish == "complete" else f"(the review was {reply.finish})"


@dataclass(frozen=True)
class UnmeasuredChangeReviewer:
    """Vetoes a policy whose unmeasured functions return something else, as through a shared helper."""

    population: Population
    policy: PolicyClient  # a client of its own, since it loads the challenger
    unmeasured_functions: Sequence[str]

    def review_challenger(self, generation: Generation, challenger: Candidate) -> Rejection | None:
        before, after = self.population.champion.files or {}, challenger.files or {}
        large = {**after, "solution.py": before.get(PROMPTS_FILE, "") * 20}
        policy, strategy = self.policy, challenger.strategy
        sample_calls: list[tuple[str, Callable[[], str]]] = [
            (
                "build_review_prompt",
                lambda: policy.build_review_prompt(*_select_changed_files(before, after), strategy),
            ),
            (
                "build_review_prompt",
                lambda: policy.build_review_prompt({"gone.py": "", **before}, large, strategy),
            ),
            ("get_strategy", lambda: repr(policy.get_decision(1, 0, SAMPLE_PARENTS, SAMPLE_STATE))),
            ("build_improvement_prompt", lambda: policy.build_improvement_prompt(large, strategy, 0)),
        ]
        for name, call in sample_calls:
            if name in self.unmeasured_functions and self._call_policy(before, call) != self._call_policy(
                after, call
            ):
                reason = f"it changes what {name} returns, which this generation does not measure"
                return Rejection(challenger, Outcome.REJECTED, reason, is_denied=True)
        return None

    def _call_policy(self, files: Files, call: Callable[[], str]) -> str:
        self.policy.set_policy(files, self.population.history)
        try:
            return call()
        except PolicyError as error:
            return str(error)
        finally:
            self.policy.stop_job()


def _select_changed_files(before: Files, after: Files) -> tuple[Files, Files]:
    """Return the files that differ, as they were and as they are."""
    paths = compute_file_changes(before, after)
    return {p: before[p] for p in paths if p in before}, {p: after[p] for p in paths if p in after}
