"""Estimates a judge's noise, and the gain that a trial can detect through it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev, variance

from ....kernel.evaluation.significance import get_trial_level
from ....kernel.evaluation.trial_plan import TrialPlan
from ....kernel.evaluation.trial_rules import (
    ExactProblemRule,
    FixedSampleRule,
    SequentialRule,
    TrialRule,
    get_target_effect,
)
from ....kernel.outcomes import CaseResult

STATISTICAL_POWER = 0.9


@dataclass(frozen=True)
class NoiseEstimate:
    """Standard deviations of the seed's score, and the mean gains that a trial detects with 90% probability.

    With `judge.unit: speedup` they are relative, so 0.02 is 2%.
    """

    between_repeats: float
    between_cases: float | None
    pairs: int  # 1 for one exact problem
    steady_gain: float  # for a challenger with the same gain on every case
    uneven_gain: float | None  # for one whose scores vary across cases unlike the champion's


def estimate_noise(plan: TrialPlan, baseline_runs: Sequence[Sequence[CaseResult]]) -> NoiseEstimate:
    """`baseline_runs` are repeated runs of the initial program on the same cases."""
    judge, rule = plan.cases.judge, plan.build_rule(get_trial_level(1))
    pairs_items = isinstance(rule, FixedSampleRule)
    runs = [
        [
            math.log(score) if judge.is_speedup else score
            for case_result in run
            for score in (pairs_items and case_result["items"]) or [case_result["score"]]
        ]
        for run in baseline_runs
    ]
    repeated_scores: list[Sequence[float]] = list(zip(*runs, strict=False))
    repeat_deviation = math.sqrt(fmean(map(variance, repeated_scores)))
    case_deviation = stdev(runs[0]) if len(runs[0]) > 1 else None
    pair_count = (
        1 if plan.is_exact else plan.max_case_count * (plan.baseline.pairs_per_case if pairs_items else 1)
    )
    factor = math.sqrt(2) * _estimate_detectable_effect(rule, pair_count)
    steady_gain, uneven_gain = max(judge.min_gain, factor * repeat_deviation), None
    if plan.is_exact:
        steady_gain = judge.min_gain + factor * repeat_deviation
    elif case_deviation is not None:
        uneven_gain = max(steady_gain, factor * case_deviation)
    convert_value = math.expm1 if judge.is_speedup else float
    return NoiseEstimate(
        convert_value(repeat_deviation),
        case_deviation and convert_value(case_deviation),
        pair_count,
        convert_value(steady_gain),
        uneven_gain and convert_value(uneven_gain),
    )


def _estimate_detectable_effect(rule: TrialRule, pair_count: int) -> float:
    """Return the mean gain, in standard deviations of the gain, that `rule` promotes with STATISTICAL_POWER."""
    get_quantile = NormalDist().inv_cdf
    if isinstance(rule, SequentialRule):  # below this, trials stop for futility
        return get_target_effect(rule.planned_case_count)
    if isinstance(rule, ExactProblemRule):
        return get_quantile(STATISTICAL_POWER ** (1 / rule.min_case_count))
    threshold = get_quantile(1 - rule.level)
    return (threshold + get_quantile(STATISTICAL_POWER)) / math.sqrt(
        pair_count - threshold**2 / 2
    )  # as for a paired t-test
