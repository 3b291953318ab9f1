"""`judge.objectives`: its configuration, the judge's result, the trial rule and the front."""

import math
from itertools import count
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.kernel.errors import UsageError
from ratchet.kernel.evaluation.gates import Baseline
from ratchet.kernel.evaluation.objectives_rule import WORSE_LOSS_RATE, NonInferiorityTest
from ratchet.kernel.evaluation.trial import Trial
from ratchet.kernel.evaluation.trial_plan import TrialPlan
from ratchet.kernel.experiment.cases import Cases
from ratchet.kernel.experiment.config import Judge
from ratchet.kernel.experiment.config_schema import validate_config
from ratchet.runner.evolution.pareto_front import select_front
from ratchet.sandbox.inside.judge.judge_job import _parse_objectives

OBJECTIVES = {"accuracy": "maximize", "seconds": "minimize"}
LEVEL = 0.005


def build_plan(holdout_files=(), **judge_settings):
    return TrialPlan(Cases(Judge(objectives=OBJECTIVES, **judge_settings), (), holdout_files), Baseline())


def run_trial(measure_challenger, **judge_settings):
    """The champion has an accuracy of 0.5 and takes 10 seconds. `measure_challenger` takes the case's index."""

    def build_result(accuracy, seconds):
        return {"score": accuracy, "items": [], "metrics": {"accuracy": accuracy, "seconds": seconds}}

    rule = build_plan(**judge_settings).build_rule(LEVEL)
    trial = Trial(
        1, lambda index: build_result(*measure_challenger(index)), lambda _: build_result(0.5, 10), rule
    )
    return trial.run_cases(count())


def draw_noise(index):
    return Random(index).gauss(0, 0.1)


@pytest.mark.parametrize(
    ("measure_challenger", "judge_settings", "expected_summary"),
    [
        (lambda _: (0.5, 9), {}, "better in seconds"),
        (lambda index: (0.6, 10 + draw_noise(index)), {}, "better in accuracy"),
        (lambda index: (0.6, 10 + draw_noise(index)), {"holdout_cases": 1}, "better in accuracy"),
        (lambda _: (0.6, 10.4), {"margins": {"seconds": "5%"}}, "better in accuracy"),
        (lambda _: (0.6, 10.6), {"margins": {"seconds": "5%"}}, "worse in seconds"),
        (lambda _: (0.6, 10.6), {"margins": {"seconds": 0.7}}, "better in accuracy"),
        (lambda _: (0.499, 1), {}, "worse in accuracy"),
        (lambda index: (0.5 * bool(index % 50), 1), {}, "not shown to be no worse in accuracy"),
        (lambda index: (0.6, 9.9 if index % 10 else 100), {}, "not shown to be no worse in seconds"),
        (lambda index: (0.6, 10 + draw_noise(index)), {"max_holdout_cases": 20}, "not shown to be no worse"),
        (lambda _: (0.5, 10), {}, "not shown to be better"),
        (lambda _: (0.6, 10), {"min_gain": 0.2}, "not shown to be better"),
    ],
)
def test_trial_promotes_only_when_better_in_one_objective_and_no_worse_in_any(
    measure_challenger, judge_settings, expected_summary
):
    verdict = run_trial(measure_challenger, **judge_settings)
    assert verdict.reason.startswith(expected_summary)
    assert verdict.better == expected_summary.startswith("better")


def test_trial_divides_level_among_objectives():
    verdict = run_trial(lambda _: (0.5, 9))
    assert (verdict.level, "against a level of 0.0025" in verdict.reason) == (LEVEL, True)


def test_plan_refuses_holdout_when_too_small_for_divided_level():
    with pytest.raises(UsageError, match="gives 7 paired scores, and the trial needs 8"):
        build_plan(tuple("abcdefg")).validate_holdout()


def test_non_inferiority_test_keeps_its_level_when_checked_after_every_case():
    """Sums the exact probability of every path of signs that passes within 200 cases, after an initial loss."""
    level, passing_probability, probabilities = 0.05, 0.0, {1: WORSE_LOSS_RATE}  # by the number of losses
    for case_count in range(2, 200):
        previous, probabilities = probabilities, {}
        for loss_count in range(1, case_count + 1):
            probability = previous.get(loss_count, 0) * (1 - WORSE_LOSS_RATE)
            probability += previous.get(loss_count - 1, 0) * WORSE_LOSS_RATE
            probability += (loss_count == 1) * (1 - WORSE_LOSS_RATE) ** (case_count - 1) * WORSE_LOSS_RATE
            test = NonInferiorityTest(WORSE_LOSS_RATE, level)
            test.surpluses.loss_count, test.surpluses.win_count = loss_count, case_count - loss_count
            if test.is_passed:
                passing_probability += probability
            else:
                probabilities[loss_count] = probability
    assert level / 3 < passing_probability <= level


@pytest.mark.parametrize(
    ("judge", "expected_message"),
    [
        ({"objectives": {"seconds": "minimize"}}, "takes 2 to 8 metrics"),
        ({"objectives": {"a": "maximise", "b": "minimize"}}, "did you mean maximize"),
        ({"objectives": ["a", "b"]}, "takes `key: value` lines"),
        ({"objectives": OBJECTIVES, "direction": "minimize"}, "direction contradicts"),
        ({"objectives": OBJECTIVES, "margins": {"second": 1}}, "not among the objectives"),
        *(
            ({"objectives": OBJECTIVES, "margins": {"seconds": margin}}, "write a number")
            for margin in (-1, "5 s", True, math.nan)
        ),
    ],
)
def test_judge_configuration_names_cause_when_objectives_are_invalid(judge, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        validate_config(Judge, judge, "ratchet.yaml")


def test_judge_takes_score_and_direction_from_first_objective():
    assert Judge(objectives={"seconds": "minimize", "accuracy": "maximize"}).sign == -1
    parsed = _parse_objectives({"score": 1, "scores": [1], "seconds": 3, "size": 4}, ["seconds", "score"])
    assert (parsed["score"], parsed["items"], parsed["metrics"]) == (
        3,
        [],
        {"seconds": 3, "score": 1, "size": 4},
    )


@pytest.mark.parametrize(
    ("result", "expected_message"),
    [
        (1.0, "names accuracy, but the judge returned no dict"),
        ({"accuracy": 1}, "names seconds, but"),
        *(
            ({"accuracy": 1, "seconds": value}, "the objective seconds must be a finite")
            for value in (math.nan, math.inf, None)
        ),
    ],
)
def test_judge_result_fails_when_objective_is_missing_or_not_finite(result, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        _parse_objectives(result, list(OBJECTIVES))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4))))
def test_select_front_returns_exactly_the_undominated_points(points):
    front = select_front(
        Judge(objectives=OBJECTIVES).list_objectives(),
        points,
        lambda point: dict(zip(OBJECTIVES, point, strict=True)),
    )
    expected = {a for a in points if not any(b != a and b[0] >= a[0] and b[1] <= a[1] for b in points)}
    assert front == sorted(expected, reverse=True)
