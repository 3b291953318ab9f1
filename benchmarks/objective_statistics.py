"""Simulates trials with two objectives through the real rule, with the default judge settings.

python -m benchmarks.objective_statistics [--runs 200] [--trials 1000] [--seed 0]

An effect is the mean of an objective's gain, in standard deviations of that gain.
"""

import argparse
import math
from itertools import repeat
from random import Random
from statistics import NormalDist, fmean

from benchmarks.trial_statistics import DISTRIBUTIONS, make_scorers
from ratchet.kernel.evaluation.gates import Baseline
from ratchet.kernel.evaluation.objectives_rule import WORSE_LOSS_RATE
from ratchet.kernel.evaluation.significance import get_trial_level
from ratchet.kernel.evaluation.trial import Trial
from ratchet.kernel.evaluation.trial_plan import TrialPlan
from ratchet.kernel.experiment.cases import Case, Cases
from ratchet.kernel.experiment.config import Judge

TRIALS_PER_RUN = 50
BOUNDARY_EFFECT = -NormalDist().inv_cdf(WORSE_LOSS_RATE)  # normal gains with this effect lose 2 cases in 3
TIED_SCORERS = (lambda rng: 0.0, lambda rng: 0.0)
RARE_LOSS_SCORERS = (lambda rng: -float(rng.random() < 0.02), lambda rng: 0.0)


def simulate_trial(first_scorers, second_scorers, trial_index, rng, **judge_settings):
    """Each pair of scorers is the challenger's and the champion's, for one objective."""

    def score_case(side):
        metrics = {"first": first_scorers[side](rng), "second": second_scorers[side](rng)}
        return {"score": metrics["first"], "items": [], "metrics": metrics}

    judge = Judge(objectives={"first": "maximize", "second": "maximize"}, **judge_settings)
    rule = TrialPlan(Cases(judge, (), ()), Baseline()).build_rule(get_trial_level(trial_index))
    return Trial(1, lambda _: score_case(0), lambda _: score_case(1), rule).run_cases(
        repeat(Case(0, None, 0))
    )


def measure_false_promotion_rate(first_scorers, second_scorers, run_count, rng, **judge_settings):
    """Return the fraction of runs in which any of a champion's first trials promotes."""
    return fmean(
        any(
            simulate_trial(first_scorers, second_scorers, index + 1, rng, **judge_settings).better
            for index in range(TRIALS_PER_RUN)
        )
        for _ in range(run_count)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--runs", type=int, default=200, help=f"runs of {TRIALS_PER_RUN} equal challengers each"
    )
    parser.add_argument("--trials", type=int, default=1000, help="trials for each win rate")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = Random(options.seed)
    for distribution in DISTRIBUTIONS:
        scorers = make_scorers(distribution, 0)
        rate = measure_false_promotion_rate(scorers, scorers, options.runs, rng)
        print(f"{distribution}: {rate:.1%} of runs promote a challenger that is equal in both", flush=True)
    margin = {"margins": {"second": math.sqrt(2)}}  # one standard deviation of the gain
    for label, second_scorers, judge_settings in (
        ("tied on every case", TIED_SCORERS, {}),
        ("equal, with noise", make_scorers("normal", 0), {}),
        ("equal, with noise and a margin of 1", make_scorers("normal", 0), margin),
        ("an effect of -0.2", make_scorers("normal", -0.2), {}),
        ("loses 2 cases in 3", make_scorers("normal", BOUNDARY_EFFECT), {}),
        ("an effect of -1, with a margin of 1", make_scorers("normal", -1), margin),
        ("loses 1 case in 50, and ties the others", RARE_LOSS_SCORERS, {}),
    ):
        rates = [
            fmean(
                simulate_trial(
                    make_scorers("normal", 0.5), second_scorers, index, rng, **judge_settings
                ).better
                for _ in range(options.trials)
            )
            for index in (1, 20)
        ]
        print(
            f"an effect of 0.5 in the first objective, and in the second {label}: "
            f"wins {rates[0]:.1%} of first and {rates[1]:.1%} of 20th trials",
            flush=True,
        )


if __name__ == "__main__":
    main()
