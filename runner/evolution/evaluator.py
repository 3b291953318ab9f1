"""Screens one layer's candidates in the sandbox, selects a challenger, and holds its trial."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from ...kernel.evaluation.approval import Rejection, TrialRunner
from ...kernel.ledger import BranchLedger
from ...kernel.ledger.candidates import Candidate
from ...kernel.ledger.generations import Generation
from ...kernel.outcomes import Outcome, ResultCause, ScreeningResult
from ..common.formatting import format_score
from ..runtime.task_evaluator import TaskEvaluator
from ..runtime.workspace.secret_files import SecretRedactor
from ..search.racing import Racer
from .fresh_cases import create_racer
from .population import ArchivePopulation
from .protocols import Decision


class SandboxEvaluator:
    def __init__(
        self,
        task_evaluator: TaskEvaluator,
        branch: BranchLedger,
        population: ArchivePopulation,
        pause_tool_calls: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._pause_tool_calls = pause_tool_calls
        self._task_evaluator, self._branch, self._population = task_evaluator, branch, population
        self._champion_files = population.champion.files or {}

    def screen_candidate(self, candidate: Candidate, generation: int) -> None:
        if not candidate.screening:  # a proposal that could not be applied already has its result
            pruner, files = ArchivePruner(self._branch, self._population, candidate), candidate.files or {}
            candidate.screening = self._task_evaluator.lanes.run_in_lane(
                lambda lane: self._task_evaluator.gates.screen_candidate(lane, files, pruner)
            )
            if candidate.screening.failed_at:  # later prompts quote the reason
                candidate.screening.reason = self._redactor.redact_text(candidate.screening.reason, files)
        self._branch.candidates.save_screening_result(candidate, generation, self._population.context)
        self._population.router.record_result(candidate.screening.outcome is Outcome.REJECTED)

    def verify_champion(self) -> None:
        self._task_evaluator.require_passing(self._champion_files)

    def select_challenger(
        self, generation: Generation, candidates: Sequence[Candidate]
    ) -> Candidate | Rejection:
        """The best untried candidate challenges if it beats the champion.

        The highest of several public scores is partly luck, so fresh cases decide where they can differ.
        """
        racer = self._racer if len(candidates) > 1 else None
        fitness = self._population.race_candidates(candidates, racer) if racer else {}
        trials = self._create_trial_runner(generation)
        # If a run was killed after its decision, the archive holds its challenger, and a race no longer ranks that.
        was_decided = generation.number <= self._population.last_added_generation

        def get_sort_key(candidate: Candidate) -> tuple[object, ...]:
            was_selected = was_decided and trials.has_begun_trial(generation, self._merge_files(candidate))
            return was_selected, fitness.get(candidate.id, -math.inf), self._get_rank(candidate)

        ranked = sorted(candidates, key=get_sort_key, reverse=True)
        untried = (
            candidate
            for candidate in ranked
            if (result := _get_result(candidate)).outcome is Outcome.REJECTED
            and result.fingerprint not in self._population.denied_fingerprints
            and not trials.has_lost_trial(generation, candidate)
        )
        if best := next(untried, None):
            challenger = self._merge_files(best)
            was_selected = trials.has_begun_trial(generation, challenger)  # by a killed run
            if (
                was_selected
                or (not racer and self._beats_public_score(best))
                or self._wins_on_fresh_cases(best)
            ):
                if generation.candidate != best.id:
                    generation.candidate, generation.review = best.id, None
                return replace(challenger, screening=best.screening)
            if self._beats_public_score(best):
                score = _get_result(best).score
                reason = f"the best public score, {score:.6g}, is not confirmed on fresh public cases"
                return Rejection(best, Outcome.REJECTED, reason)
        return self._explain_no_challenger(ranked[0])

    def decide_challenge(self, generation: Generation, challenger: Candidate) -> Decision:
        with self._pause_tool_calls():
            return self._create_trial_runner(generation).decide_challenge(
                generation, challenger, self.verify_champion
            )

    @cached_property
    def _redactor(self) -> SecretRedactor:
        return SecretRedactor(self._task_evaluator.task)

    @cached_property
    def _racer(self) -> Racer | None:
        champion = self._population.create_program(self._population.champion)
        return create_racer(self._task_evaluator, champion, self._population.id_offset)

    def _merge_files(self, candidate: Candidate) -> Candidate:
        files = self._task_evaluator.merge_evaluated_files(self._champion_files, candidate.files or {})
        return replace(candidate, files=files)

    def _create_trial_runner(self, generation: Generation) -> TrialRunner:
        task_evaluator = self._task_evaluator
        return TrialRunner(
            task_evaluator.repo,
            self._branch,
            task_evaluator.gates,
            task_evaluator.holdout,
            self._champion_files,
            generation.base_commit,
        )

    def _get_rank(self, candidate: Candidate) -> tuple[tuple[int, int], bool, float]:
        result = _get_result(candidate)
        return (
            result.get_progress_key(),
            result.score is not None,
            self._population.sign * fmean(result.scores or [0]),
        )

    def _beats_public_score(self, candidate: Candidate) -> bool:
        return _get_result(candidate).is_fully_evaluated and self._population.beats_champion(candidate)

    def _wins_on_fresh_cases(self, candidate: Candidate) -> bool:
        files, min_gain = candidate.files or {}, self._task_evaluator.task.experiment.judge.min_gain
        challenger, champion = map(self._population.create_program, (candidate, self._population.champion))
        if not (self._racer and self._racer.is_ahead(challenger, champion, min_gain)):
            return False
        if not _get_result(candidate).is_fully_evaluated:  # screening stopped early at its low public score
            candidate.screening = self._task_evaluator.verify_program(files)
            self._branch.candidates.replace_screening_result(candidate)
        return _get_result(candidate).is_fully_evaluated

    def _explain_no_challenger(self, best: Candidate) -> Rejection:
        result = _get_result(best)
        if result.score is None:
            return Rejection(best, result.outcome, result.reason)
        is_ahead = self._population.beats_champion(best)
        cause = "has already lost a trial or a review" if is_ahead else "does not beat the champion's"
        score = format_score(result.score, self._task_evaluator.task.experiment.judge.is_speedup)
        return Rejection(best, result.outcome, f"the best public score, {score}, {cause}")


@dataclass(frozen=True)
class ArchivePruner:
    """Skips a duplicate, and stops a candidate that cannot enter the archive."""

    branch: BranchLedger
    population: ArchivePopulation
    candidate: Candidate

    def find_duplicate(self, fingerprint: str) -> ScreeningResult | None:
        if fingerprint == _get_result(self.population.champion).fingerprint:
            return ScreeningResult(
                Outcome.NO_CHANGES, "the same program as the champion", fingerprint=fingerprint
            )
        if not (
            found := self.branch.candidates.find_result(fingerprint, self.population.context.fingerprint)
        ):
            return None
        earlier_id, result = found
        outcome = result.outcome if result.failed_at else Outcome.REJECTED
        output = f"Not run again: the same program as candidate {earlier_id}."
        return replace(result, outcome=outcome, output=output, cause=ResultCause.DUPLICATE)

    def should_prune(self, first_scores: Sequence[float]) -> bool:
        """Compare with `candidate.island` only. The exploration island scores lower, and would prune too few."""
        return self.population.should_prune(first_scores, self.candidate.island)

    def would_enter_archive(self, result: ScreeningResult) -> bool:
        return self.population.would_enter_archive(replace(self.candidate, screening=result))


def _get_result(candidate: Candidate) -> ScreeningResult:
    assert candidate.screening
    return candidate.screening
