"""The holdout trial: runs the champion and the challenger on the same secret cases until a rule decides."""

import math
from collections.abc import Callable, Iterator

from ...sandbox.docker.lane import Lane
from ...sandbox.docker.worktree import Files
from ..experiment.cases import Case
from ..ledger.trials import TrialResult
from ..outcomes import CaseResult
from .gates import GateFailedError, GateRun, Gates
from .objectives_rule import ObjectivesRule
from .significance import ALPHA, MIN_PAIRS
from .trial_rules import TrialDecision, TrialRule

CHALLENGER, CHAMPION = 0, 1

CaseScorer = Callable[[Case], CaseResult]  # raises GateFailedError where the program fails the case


def run_trial(
    lane: Lane,
    gates: Gates,
    champion: Files,
    challenger: Files,
    cases: Iterator[Case],
    build_rule: Callable[[], TrialRule],
) -> TrialResult:
    """Run the gates on the challenger, then the trial. `lane` must have two candidate containers."""
    screening = gates.verify_candidate(lane, challenger, score=False, side=CHALLENGER)
    if screening.failed_at:
        return TrialResult(False, screening.outcome, screening.failed_at, screening.reason, screening.output)
    lane.write_files(champion, CHAMPION)
    challenger_run, champion_run = (
        GateRun(gates, lane, challenger, CHALLENGER),
        GateRun(gates, lane, champion, CHAMPION),
    )
    judge = gates.task.experiment.judge
    trial_type = SpeedupTrial if judge.is_speedup else Trial
    verdict = trial_type(
        judge.sign, challenger_run.score_case, champion_run.score_case, build_rule()
    ).run_cases(cases)
    if verdict.failed_at:
        verdict.output = challenger_run.result.output
    return verdict


class Trial:
    """Passes paired scores to a rule. `sign` is 1 if a higher score is better, and -1 otherwise."""

    def __init__(self, sign: int, challenger: CaseScorer, champion: CaseScorer, rule: TrialRule) -> None:
        self._sign, self._rule, self._evidence = sign, rule, rule.evidence
        self._scorers = {CHALLENGER: challenger, CHAMPION: champion}
        self._verdict = TrialResult(level=rule.level)
        self._first_errors: dict[int, GateFailedError] = {}
        self._error_types: set[str] = set()

    def run_cases(self, cases: Iterator[Case]) -> TrialResult:
        """`cases` must not end before the rule decides."""
        evidence = self._evidence
        while True:
            challenger_result, champion_result = self._score_pair(next(cases))
            if isinstance(challenger_result, GateFailedError) and not isinstance(
                champion_result, GateFailedError
            ):
                return self._build_failure_result(challenger_result)
            self._record_pair(challenger_result, champion_result)
            decision = self._rule.decide_trial()
            if evidence.shared_failure_count == evidence.case_count and (
                decision or evidence.case_count >= MIN_PAIRS
            ):
                self._verdict.both_fail = len(self._error_types) == 1
                return self._build_failure_result(self._first_errors[CHALLENGER])
            if decision:
                return self._build_result(decision)

    def _score_pair(self, case: Case) -> tuple[CaseResult | GateFailedError, CaseResult | GateFailedError]:
        """Score both programs on `case`. The order alternates, so that drift in machine speed biases neither."""
        results: dict[int, CaseResult | GateFailedError] = {}
        for side in (CHAMPION, CHALLENGER) if self._evidence.case_count % 2 else (CHALLENGER, CHAMPION):
            try:
                results[side] = self._scorers[side](case)
            except GateFailedError as error:
                results[side] = error
                self._first_errors.setdefault(side, error)
                self._error_types.add(str(error).partition(":")[0])
        return results[CHALLENGER], results[CHAMPION]

    def _record_pair(
        self, challenger_result: CaseResult | GateFailedError, champion_result: CaseResult | GateFailedError
    ) -> None:
        evidence, verdict = self._evidence, self._verdict
        evidence.case_count += 1
        if isinstance(challenger_result, GateFailedError):
            evidence.shared_failure_count += 1
            verdict.shared_failure_count += 1
            return
        verdict.challenger.append(challenger_result["score"])
        if isinstance(champion_result, GateFailedError):
            evidence.champion_failure_count += 1
            verdict.champion.append(None)
            return
        verdict.champion.append(champion_result["score"])
        if isinstance(self._rule, ObjectivesRule):
            self._rule.add_metrics(challenger_result["metrics"], champion_result["metrics"])
        # Lists of different lengths cannot be paired by item, so the case counts as a single pair.
        has_same_items = challenger_result["items"] and len(challenger_result["items"]) == len(
            champion_result["items"]
        )
        pairs = (
            zip(challenger_result["items"], champion_result["items"], strict=True)
            if has_same_items
            else [(challenger_result["score"], champion_result["score"])]
        )
        self._rule.add_gains([self._compute_gain(*pair) for pair in pairs])

    def _compute_gain(self, challenger_score: float, champion_score: float) -> float:
        return self._sign * (challenger_score - champion_score)

    def _format_gain(self, gain: float) -> str:
        return f"mean gain {gain:.4g}"

    def _build_failure_result(self, error: GateFailedError) -> TrialResult:
        verdict = self._verdict
        verdict.outcome, verdict.failed_at = error.outcome, error.step
        verdict.reason, verdict.min_case_count = f"failed a holdout case: {error}", self._rule.min_case_count
        return verdict

    def _build_result(self, decision: TrialDecision) -> TrialResult:
        evidence, verdict = self._evidence, self._verdict
        verdict.better, verdict.p, verdict.gain = decision.is_better, decision.p_value, evidence.mean_gain
        verdict.min_case_count = self._rule.min_case_count
        parts = [decision.explanation]
        if verdict.gain is not None and not isinstance(self._rule, ObjectivesRule):
            parts = [
                f"{self._format_gain(verdict.gain)} over {len(evidence.gains)} holdout pairs, {decision.explanation}"
            ]
        if decision.is_better and not decision.is_exact:
            failure_rate = 1 - ALPHA ** (1 / len(verdict.challenger))
            parts.append(
                f"{len(verdict.challenger)} cases rule out a failure rate above {failure_rate:.1%} "
                "where the champion succeeds (99% confidence)"
            )
        if evidence.champion_failure_count:
            parts.append(
                f"the champion alone failed {evidence.champion_failure_count} of {evidence.case_count} cases"
            )
        if evidence.shared_failure_count:
            parts.append(
                f"both failed {evidence.shared_failure_count} of {evidence.case_count} cases, which are ties"
            )
        if CHAMPION in self._first_errors:
            parts.append(f"the champion's first error was {self._first_errors[CHAMPION]}")
        verdict.reason = "; ".join(parts)
        return verdict


class SpeedupTrial(Trial):
    """Scores are ratios, so halving the time gains as much as doubling it loses."""

    def _compute_gain(self, challenger_score: float, champion_score: float) -> float:
        return math.log(challenger_score / champion_score)

    def _format_gain(self, gain: float) -> str:
        return f"{math.exp(abs(gain)):.2f}x {'slower' if gain < 0 else 'faster'} than the champion"
