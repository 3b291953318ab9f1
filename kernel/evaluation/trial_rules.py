"""The rules that decide a trial from its paired scores. They run no candidate code. See docs/explanation/trial.md."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, Protocol

from .significance import ALPHA, MAX_BLOCKS, MIN_PAIRS, SymmetryMartingale, compute_sign_flip_p_value

MIN_WINNER_CASES = 20
WINNER_TIME_LIMIT_SECONDS = 60.0
MAX_TARGET_EFFECT = 0.4  # in standard deviations of the gain
FUTILITY_LOG_LIKELIHOOD_RATIO = -2.5
MIN_GAIN_SHORTFALL_ERRORS = 4.0  # standard errors below `judge.min_gain` at which a trial stops
MIN_TOTAL_TO_LOSS_RATIO = 7.0


@dataclass
class Evidence:
    """Running totals over the pairs of one trial. A gain is positive where the challenger is better."""

    case_count: int = 0
    champion_failure_count: int = 0  # cases that only the champion failed
    shared_failure_count: int = 0  # cases that both sides failed, which are ties
    gains: list[float] = field(default_factory=list)
    win_count: int = 0
    loss_count: int = 0
    total: float = 0.0
    norm: float = 0.0  # the Euclidean norm of all gains
    loss_norm: float = 0.0  # the Euclidean norm of the negative gains

    @property
    def mean_gain(self) -> float | None:
        return self.total / len(self.gains) if self.gains else None

    def add_gain(self, gain: float) -> None:
        self.gains.append(gain)
        self.win_count += gain > 0
        self.loss_count += gain < 0
        self.total += gain
        self.norm = math.hypot(self.norm, gain)
        self.loss_norm = math.hypot(self.loss_norm, min(gain, 0))


class TrialDecision(NamedTuple):
    is_better: bool
    explanation: str
    p_value: float | None = None
    is_exact: bool = False  # whether the cases were repetitions, which bound no failure rate


class TrialRule(Protocol):
    level: float
    min_case_count: int  # the number of cases that a winner must have run
    evidence: Evidence

    def add_gains(self, gains: Sequence[float]) -> None:
        """Record a case that both sides finished: one gain, or one for each item."""

    def decide_trial(self) -> TrialDecision | None:
        """Return the decision, or None to request another case. It is called once after each case."""


@dataclass
class ExactProblemRule:
    """For a single problem: the challenger must win every repetition.

    The probability of a false positive is at most `level`.
    """

    level: float
    min_gain: float
    evidence: Evidence = field(default_factory=Evidence)
    min_case_count: int = field(init=False)

    def __post_init__(self) -> None:
        self.min_case_count = math.ceil(-math.log2(self.level))

    def add_gains(self, gains: Sequence[float]) -> None:
        self.evidence.add_gain(fmean(gains))

    def decide_trial(self) -> TrialDecision | None:
        evidence = self.evidence
        if evidence.gains and (smallest := min(evidence.gains)) <= self.min_gain:
            return TrialDecision(False, f"no strict gain that repeats: {smallest:.4g} at worst")
        if evidence.case_count < self.min_case_count:
            return None
        if evidence.shared_failure_count:
            return TrialDecision(False, "no strict gain that repeats")
        return TrialDecision(
            True,
            f"a strict gain in all {evidence.case_count} runs of the holdout, which is declared exact",
            is_exact=True,
        )


@dataclass
class FixedSampleRule:
    """For a holdout that a winner must run in full: an exact test, with one pair for each item."""

    level: float
    min_gain: float
    min_case_count: int
    pairs_per_case: int
    max_level: float = ALPHA  # for a holdout with too few pairs to reach `level`
    evidence: Evidence = field(default_factory=Evidence)
    _case_gains: list[float] = field(default_factory=list)

    def add_gains(self, gains: Sequence[float]) -> None:
        self._case_gains.append(fmean(gains))
        for gain in gains:
            self.evidence.add_gain(gain)

    def decide_trial(self) -> TrialDecision | None:
        evidence = self.evidence
        if evidence.case_count < self.min_case_count:
            planned_pair_count = self.min_case_count * self.pairs_per_case
            return (
                _check_futility(evidence, self.min_gain, planned_pair_count) if evidence.total < 0 else None
            )
        p_value, level = self._run_test(evidence.gains)
        level = min(level, self.max_level)
        test_summary = _format_test(p_value, level)
        if self.level < level < self.max_level:
            test_summary += ", the strictest that the untied pairs allow"
        if p_value > level:
            return TrialDecision(False, f"not significant: {test_summary}", p_value)
        # The items of one case may share their noise, so the gain must also hold with one pair for each case.
        case_p_value, case_level = self._run_test(self._case_gains)
        if case_p_value > case_level:
            return TrialDecision(
                False, f"not significant across cases: {_format_test(case_p_value, case_level)}", p_value
            )
        return _check_gain(evidence, self.min_gain, level, p_value, test_summary)

    def _run_test(self, gains: Sequence[float]) -> tuple[float, float]:
        """Return the p-value and the level, which is never below the smallest p-value that `gains` could give."""
        failure_factor = 0.5**self.evidence.champion_failure_count
        min_p_value = 0.5 ** min(sum(map(bool, gains)), MAX_BLOCKS) * failure_factor
        return compute_sign_flip_p_value(gains) * failure_factor, max(self.level, min_p_value)


@dataclass
class SequentialRule:
    """Draws cases until the challenger wins, the futility test stops it, or `max_case_count` is reached.

    Each case is one pair.
    """

    level: float
    min_gain: float
    min_case_count: int
    max_case_count: int
    planned_case_count: int  # determines the smallest gain that the trial aims to detect
    is_time_limited: bool = False  # whether WINNER_TIME_LIMIT_SECONDS may lower `min_case_count`
    evidence: Evidence = field(default_factory=Evidence)
    _martingale: SymmetryMartingale = field(default_factory=SymmetryMartingale)
    _start_time: float = field(default_factory=time.monotonic)

    def add_gains(self, gains: Sequence[float]) -> None:
        self.evidence.add_gain(gain := fmean(gains))
        self._martingale.add_gain(gain)

    def decide_trial(self) -> TrialDecision | None:
        evidence = self.evidence
        if self.is_time_limited and time.monotonic() - self._start_time >= WINNER_TIME_LIMIT_SECONDS:
            self.min_case_count = min(self.min_case_count, max(evidence.case_count, MIN_WINNER_CASES))
        # A case that only the challenger fails ends the trial, so each that only the champion fails halves the
        # p-value.
        p_value = self._martingale.p_value * 0.5**evidence.champion_failure_count
        if p_value <= self.level and evidence.case_count >= self.min_case_count:
            decision = _check_gain(
                evidence, self.min_gain, self.level, p_value, _format_test(p_value, self.level)
            )
            # A few large losses suggest more in the cases not drawn, which the sign of each gain cannot show.
            is_stable = evidence.total >= MIN_TOTAL_TO_LOSS_RATIO * evidence.loss_norm
            if is_stable or not decision.is_better or _do_failures_suffice(evidence, self.level):
                return decision
        if evidence.case_count < self.max_case_count:
            return _check_futility(evidence, self.min_gain, self.planned_case_count)
        cause = "its losses are too large for its total gain" if p_value <= self.level else "not significant"
        test_summary = _format_test(p_value, self.level)
        return TrialDecision(
            False,
            f"undecided after the last case (judge.max_holdout_cases): {cause}, {test_summary}",
            p_value,
        )


def get_target_effect(planned_pair_count: int) -> float:
    """Return the smallest gain that a trial keeps running for, in standard deviations of the gain."""
    return min(MAX_TARGET_EFFECT, 3 / math.sqrt(planned_pair_count))


def _check_gain(
    evidence: Evidence, min_gain: float, level: float, p_value: float, test_summary: str
) -> TrialDecision:
    """Decide a statistically significant result. The champion's failures never compensate for lower scores."""
    if (evidence.mean_gain or 0) > min_gain or (
        _do_failures_suffice(evidence, level) and evidence.total >= 0
    ):
        return TrialDecision(True, test_summary, p_value)
    return TrialDecision(False, f"not above min_gain ({min_gain:g})", p_value)


def _do_failures_suffice(evidence: Evidence, level: float) -> bool:
    return 0.5**evidence.champion_failure_count <= level


def _check_futility(evidence: Evidence, min_gain: float, planned_pair_count: int) -> TrialDecision | None:
    """Stop a trial that is unlikely to be won, by Wald's likelihood ratio.

    This can only lower the rate of false promotions.
    """
    gain_count = len(evidence.gains)
    pair_count = gain_count + evidence.champion_failure_count + evidence.shared_failure_count
    if pair_count < MIN_PAIRS:
        return None
    effect = get_target_effect(planned_pair_count)

    def is_futile(total: float, norm: float) -> bool:
        standardized_total = total / norm * math.sqrt(pair_count) if norm else 0.0
        log_ratio = effect * standardized_total - pair_count * effect**2 / 2
        return log_ratio + evidence.champion_failure_count * math.log(2) < FUTILITY_LOG_LIKELIHOOD_RATIO

    win_count, loss_count, mean = evidence.win_count, evidence.loss_count, evidence.mean_gain or 0
    # One outlier inflates the norm, so a positive mean also requires futility by the signs of the gains.
    if is_futile(evidence.total, evidence.norm) and (
        mean <= 0 or is_futile(win_count - loss_count, (win_count + loss_count) ** 0.5)
    ):
        return TrialDecision(False, "stopped early, as a win had become unlikely")
    if min_gain and win_count + loss_count >= MIN_PAIRS and not evidence.champion_failure_count:
        standard_error = math.sqrt(max(evidence.norm**2 / pair_count - mean**2, 0) / (pair_count - 1))
        if mean + MIN_GAIN_SHORTFALL_ERRORS * standard_error <= min_gain:
            return TrialDecision(False, f"not above min_gain ({min_gain:g})")
    return None


def _format_test(p_value: float, level: float) -> str:
    return f"p = {p_value:.2g} against a level of {level:.2g}"
