"""`replay`: re-runs recorded generations without a model, and compares the results. It writes nothing."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Literal

from ...kernel.errors import UsageError
from ...kernel.evaluation.holdout import Holdout
from ...kernel.evaluation.significance import ALPHA, MIN_PAIRS
from ...kernel.evaluation.trial_rules import Evidence, TrialDecision, TrialRule
from ...kernel.experiment.write_boundary import BoundaryError
from ...kernel.file_trees import Files
from ...kernel.ledger.calls import CallState
from ...kernel.ledger.candidates import Candidate
from ...kernel.ledger.public_history import PublicCall, PublicCandidateRecord, PublicGeneration
from ...kernel.ledger.trials import TrialRecord, TrialResult
from ...kernel.names import SPEC_LAYER, STATE
from ...kernel.outcomes import PROJECT_TESTS, Outcome, ScreeningResult
from ..common.formatting import format_score
from ..common.message_callback import MessageCallback, ignore_message
from ..common.speedup import estimate_score
from ..evolution.prompt_evaluation import CachedPromptResponder
from ..llm.replies import EditError, apply_reply, is_approval
from ..llm.tools.transcript import read_transcript
from ..reporting.branch_history import BranchHistory, open_branch_history
from ..runtime.experiment_runtime import ExperimentRuntime
from ..runtime.task_evaluator import TaskEvaluator
from .conversation_replay import replay_edits
from .recorded_runtime import open_recorded_runtime
from .spec_replay import replay_attempts

MIN_TOLERANCE = 1e-9
TIMED_NOTE = (
    "The judge measures time, so only verdicts were compared, and a trial that was close may end otherwise. "
    "--tolerance 0.2 also requires mean scores within 20%."
)
POST_SCREENING_OUTCOMES = (Outcome.DEPLOYED, Outcome.DEPLOY_FAILED, Outcome.COMMIT_FAILED)


@dataclass(frozen=True)
class Check:
    generation: int
    candidate: int | None
    kind: Literal["champion", "reply", "gates", "review", "trial"]
    same_verdict: bool
    same_score: bool | None = None  # None where there is no score to compare
    difference: str = ""

    @property
    def reproduced(self) -> bool:
        return self.same_verdict and self.same_score is not False


@dataclass
class Replay:
    branch: str
    reproduced: bool = True
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # possible causes of a difference


def replay(
    folder: str | Path,
    generation: int | None = None,
    say: MessageCallback = ignore_message,
    *,
    branch: str | None = None,
    tolerance: float | None = None,
) -> Replay:
    """Replay `generation`, or every finished generation.

    `tolerance` is the allowed relative difference of scores. By default they must be equal, but those of a
    judge that measures time are not compared.
    """
    with open_branch_history(folder, branch) as branch_history:
        if generation is None:
            selected_generations = branch_history.history.list_generations(finished_only=True)
        else:
            branch_history.validate_generation_number(generation)
            selected_generations = [branch_history.history.get_generation(generation)]
        if not selected_generations or not selected_generations[0].outcome:
            raise UsageError(f"Generation {generation or 1} has not ended, so it cannot be replayed yet.")
        result = Replay(branch_history.branch)
        if attempts := [row for row in selected_generations if row.layer == SPEC_LAYER]:
            result.checks += [
                Check(row.number, row.candidate, kind, not difference, difference=difference)
                for row, (kind, difference) in replay_attempts(branch_history, attempts, say)
            ]
        evolved = [row for row in selected_generations if row.layer != SPEC_LAYER]
        for run_id, group in groupby(evolved, lambda row: row.run):
            run, rows = branch_history.repositories.runs.find_run(run_id), list(group)
            if not (run_id and run):
                raise UsageError(f"Generation {rows[0].number} was imported, so it cannot be replayed.")
            with open_recorded_runtime(branch_history, run, say) as runtime:
                for layer in dict.fromkeys(row.layer for row in rows):
                    replayer = _LayerReplayer(branch_history, runtime, layer, run.start_commit, tolerance)
                    replayer.replay_generations([row for row in rows if row.layer == layer], result, say)
    result.checks.sort(key=lambda check: check.generation)
    result.notes = list(dict.fromkeys(result.notes))
    result.reproduced = all(check.reproduced for check in result.checks)
    return result


@dataclass(frozen=True)
class _RecordedPruner:
    """A pruner that skips exactly the work that the recorded search skipped.

    A duplicate is evaluated in full.
    """

    recorded_result: ScreeningResult

    def find_duplicate(self, fingerprint: str) -> ScreeningResult | None:
        was_champion = (
            self.recorded_result.outcome is Outcome.NO_CHANGES
            and fingerprint == self.recorded_result.fingerprint
        )
        return self.recorded_result if was_champion else None

    def should_prune(self, first_scores: Sequence[float]) -> bool:
        was_pruned = self.recorded_result.score is None and not self.recorded_result.failed_at
        return was_pruned and len(first_scores) >= len(self.recorded_result.scores)

    def would_enter_archive(self, result: ScreeningResult) -> bool:
        return self.recorded_result.gates["acceptance"] != "skipped"


@dataclass
class _RecordedRule:
    """The rule for a trial of ledger format 1: it re-runs the same cases, and returns the recorded verdict."""

    verdict: TrialResult
    level: float = ALPHA
    min_case_count: int = 0
    evidence: Evidence = field(default_factory=Evidence)

    def add_gains(self, gains: Sequence[float]) -> None:
        self.evidence.add_gain(fmean(gains))

    def decide_trial(self) -> TrialDecision | None:
        if self.evidence.case_count < len(self.verdict.challenger) + bool(self.verdict.failed_at):
            return None
        return TrialDecision(self.verdict.better, "decided by an earlier version's rule")


class _LayerReplayer:
    """Replays the generations of one run in one evolution layer."""

    def __init__(
        self,
        branch_history: BranchHistory,
        runtime: ExperimentRuntime,
        layer: str,
        commit: str,
        tolerance: float | None,
    ) -> None:
        self._branch_history, self._commit, self._tolerance = branch_history, commit, tolerance
        self._evaluator: TaskEvaluator = runtime.get_evaluator(layer)
        self._is_speedup = self._evaluator.task.experiment.judge.is_speedup
        self._is_timed = self._is_speedup
        if self._evaluator is runtime.prompts:
            self._evaluator.gates.respond_to_judge = CachedPromptResponder(branch_history.repositories)
        self._holdout = Holdout(
            self._evaluator.gates, runtime.repo, runtime.run_directory, None, self._evaluator.lanes.lane_count
        )

    def replay_generations(
        self, generations: Sequence[PublicGeneration], result: Replay, on_message: MessageCallback
    ) -> None:
        evaluator, branch_history = self._evaluator, self._branch_history
        champion = evaluator.read_files(self._commit)
        first, last = generations[0].number, generations[-1].number
        candidates = branch_history.history.list_candidate_records(first, last)
        if not any(PROJECT_TESTS in json.loads(candidate.gates) for candidate in candidates):
            evaluator.gates.project_suite = None  # the recorded run predates this gate
        try:
            baseline_result = evaluator.measure_baseline(champion, self._commit)
        except UsageError as error:
            result.checks.append(Check(first, None, "champion", False, difference=str(error)))
            return
        if evaluator.task.judge_uses_timing and not self._is_timed:  # the time may be only a metric
            self._is_timed = evaluator.verify_program(champion).scores != baseline_result.scores
        candidates = [candidate for candidate in candidates if candidate.layer == evaluator.task.layer]
        trials = [
            trial
            for trial in branch_history.repositories.trials.list_decided()
            if trial.layer == evaluator.task.layer and first <= (trial.generation or 0) <= last
        ]
        if trials and not (branch_history.repo.root / STATE / "secret").exists():
            raise UsageError(f"{STATE}/secret is gone, and the trials' cases cannot be drawn without it.")
        on_message(
            f"Replaying {len(candidates)} candidates and {len(trials)} trials of generations {first} to {last}."
        )
        checks: list[Check] = []
        with ThreadPoolExecutor(evaluator.lanes.lane_count) as pool:
            for replayed_count, candidate_checks in enumerate(
                pool.map(lambda row: list(self._replay_candidate(row)), candidates), 1
            ):
                checks += candidate_checks
                if not replayed_count % 200:
                    on_message(f"{replayed_count} of {len(candidates)} candidates")
            checks += pool.map(self._replay_trial, trials)
        result.checks += [*checks, *_replay_reviews(generations, trials)]
        if any(row.image != evaluator.task.image.id for row in candidates):
            result.notes.append("The image is not the one that the run had.")
        elif any(row.basis != evaluator.gates.evaluation_fingerprint for row in candidates):
            result.notes.append(
                f"The {evaluator.task.layer}'s judge, cases or data are not those that the run had."
            )
        if self._is_timed:
            result.notes += [TIMED_NOTE] * (self._tolerance is None)
        elif (
            any(check.same_score is False for check in checks)
            and evaluator.verify_program(champion).scores != baseline_result.scores
        ):
            result.notes.append(
                "The judge scores one program differently from run to run, as a timed judge does. "
                "--tolerance 0.2 accepts scores within 20%."
            )

    def _load_candidate(self, number: int) -> Candidate:
        return self._branch_history.repositories.candidates.get_candidate(number)

    def _replay_candidate(self, row: PublicCandidateRecord) -> Iterator[Check]:
        candidate = self._load_candidate(row.id)
        assert row.generation
        check_key, files, expected = (row.generation, candidate.id), candidate.files, candidate.screening
        proposals = [
            call
            for call in self._branch_history.history.list_calls(candidate.id)
            if call.state == CallState.ANSWERED and call.purpose in ("propose", "mend")
        ]
        if candidate.parent and proposals:
            is_same = self._rebuild_files(candidate, candidate.parent, proposals[-1]) == files
            yield Check(
                *check_key, "reply", is_same, difference="" if is_same else "the reply now gives other files"
            )
        if (
            files is None
            or not expected
            or (expected.outcome is Outcome.NO_CHANGES and not expected.fingerprint)
        ):
            return  # the candidate was never evaluated in a container
        actual = self._evaluator.lanes.run_in_lane(
            lambda lane: self._evaluator.gates.screen_candidate(lane, files, _RecordedPruner(expected))
        )
        outcome = Outcome.REJECTED if expected.outcome in POST_SCREENING_OUTCOMES else expected.outcome
        is_same = (actual.outcome, actual.failed_at) == (outcome, expected.failed_at)
        scores = (
            None
            if expected.failed_at or not expected.scores
            else self._are_close(expected.scores, actual.scores)
        )
        old, new = (_format_screening(result, self._is_speedup) for result in (expected, actual))
        difference = "" if is_same and scores is not False else f"was {old}; now {new}"
        yield Check(*check_key, "gates", is_same, scores, difference)

    def _rebuild_files(self, candidate: Candidate, parent_id: int, last_call: PublicCall) -> Files | None:
        """Return the files that the recorded conversation or reply gives, or None if it gives none."""
        parent, reply = self._load_candidate(parent_id).files or {}, last_call.reply or ""
        if last_call.step and (
            transcript := read_transcript(self._branch_history.repositories, candidate.id)
        ):
            versions = replay_edits(self._evaluator, transcript, parent)
            if (edited_files := candidate.files if candidate.files in versions else versions[-1]) != parent:
                return edited_files
            last_step = transcript.steps[-1]
            reply = last_step.text if last_step.is_usable and not last_step.calls else ""
        if last_call.finish != "complete":
            return None
        try:
            files = apply_reply(reply, parent)
            self._evaluator.check_edit(parent, files)
        except (EditError, BoundaryError):
            return None
        return files

    def _replay_trial(self, row: TrialRecord) -> Check:
        assert row.generation and row.candidate
        evaluator, expected = self._evaluator, row.verdict
        champion = evaluator.read_files(row.champion_commit)
        challenger = evaluator.merge_evaluated_files(
            champion, self._load_candidate(row.candidate).files or {}
        )
        plan = self._holdout.plan
        build_rule: Callable[[], TrialRule] = partial(_RecordedRule, expected)
        draw_cases = plan.cases.draw_holdout
        if expected.level:
            build_rule, draw_cases = (
                partial(plan.build_rule, expected.level, expected.min_case_count),
                plan.draw_cases,
            )
        elif plan.cases.judge.holdout_cases == 1 and plan.baseline.pairs_per_case < MIN_PAIRS:
            draw_cases = plan.cases.draw_repetitions
        actual = self._holdout.run_trial(champion, challenger, row.id, build_rule, draw_cases)
        if (
            not expected.level and actual.shared_failure_count
        ):  # format 1 counted that as the challenger's failure
            actual = replace(actual, outcome=Outcome.VERIFICATION_FAILED, failed_at="score")
        is_same = (actual.better, actual.outcome, actual.failed_at) == (
            expected.better,
            expected.outcome,
            expected.failed_at,
        )
        scores = self._are_close(expected.challenger, actual.challenger) and self._are_close(
            expected.champion, actual.champion
        )
        difference = (
            ""
            if is_same and scores is not False
            else f"was {_format_verdict(expected, self._is_speedup)}; now {_format_verdict(actual, self._is_speedup)}"
        )
        return Check(row.generation, row.candidate, "trial", is_same, scores, difference)

    def _are_close(self, expected: Sequence[float | None], actual: Sequence[float | None]) -> bool | None:
        """Return None if the scores are not compared. A timed trial may end at another case, so it has means."""
        if self._is_timed:
            if self._tolerance is None:
                return None
            expected, actual = ([_compute_mean(scores, self._is_speedup)] for scores in (expected, actual))
        tolerance = max(self._tolerance or 0, MIN_TOLERANCE)
        return len(expected) == len(actual) and all(
            old == new if old is None or new is None else math.isclose(old, new, rel_tol=tolerance)
            for old, new in zip(expected, actual, strict=True)
        )


def _replay_reviews(
    generations: Sequence[PublicGeneration], trials: Sequence[TrialRecord]
) -> Iterator[Check]:
    """Check that each recorded review parses as an approval if and only if a trial followed it."""
    tried = {(row.generation, row.candidate) for row in trials}
    for row in generations:
        if row.review is not None:
            check_key = row.number, row.candidate
            is_same = is_approval(row.review) == (check_key in tried)
            yield Check(
                *check_key, "review", is_same, difference="" if is_same else "the review now reads otherwise"
            )


def _compute_mean(scores: Sequence[float | None], is_speedup: bool) -> float | None:
    estimate = estimate_score([score for score in scores if score is not None], is_speedup)
    return estimate.mean if estimate else None


def _format_screening(result: ScreeningResult, is_speedup: bool) -> str:
    if result.failed_at:
        return f"failed at {result.failed_at} ({result.reason[:200]})"
    return (
        f"scored {', '.join(format_score(score, is_speedup, 10) for score in result.scores[:5]) or 'nothing'}"
    )


def _format_verdict(verdict: TrialResult, is_speedup: bool) -> str:
    mean = None if verdict.failed_at else _compute_mean(verdict.challenger, is_speedup)
    score = "" if mean is None else f" at {format_score(mean, is_speedup, 10)}"
    return f"{'better' if verdict.better else 'not better'}{score} ({verdict.reason[:200]})"
