"""Measures the candidates that a policy saves: `python -m benchmarks.policy_gain DIR/policies/strategy.py`.

The policy and a baseline policy search the held-back problems with the same random seeds, in a container.
"""

import argparse
import random
import sys
from pathlib import Path
from statistics import quantiles

from benchmarks.ablation import (
    CANDIDATES_PER_GENERATION,
    REQUIREMENTS,
    compute_mean_curve,
    count_candidates_to_reach,
    measure_progress_curve,
)
from benchmarks.contained import ROOT, load_module, run_in_container
from benchmarks.held_back import HELD_BACK
from benchmarks.variants import Variant
from ratchet.runner.common.intervals import estimate_mean

GENERATION_BUDGETS = (6, 16)  # the first has as many candidates as the policy's judge allows
MAX_GENERATIONS = 20  # above both budgets, for a policy that is slower than the baseline
RESAMPLE_COUNT = 1000


def compute_saving(curve_pairs, budget):
    """Return the percentage of `budget` left when the policy reaches the baseline's score at `budget`."""
    baseline, evolved = map(compute_mean_curve, zip(*curve_pairs, strict=True))
    count = count_candidates_to_reach(evolved, baseline[budget - 1])
    generation_count = (
        count / CANDIDATES_PER_GENERATION if count else MAX_GENERATIONS
    )  # a lower bound if None
    return 100 * (1 - generation_count / budget)


def compare_policies(baseline_source, policy_source, seed_count, has_tuner):
    """Print the saving at each budget, with a bootstrap interval over the random seeds."""
    variants = [Variant(load_module(source), has_tuner) for source in (baseline_source, policy_source)]
    curve_pairs = [
        [
            compute_mean_curve(
                measure_progress_curve(make_problem, random_seed, variant, MAX_GENERATIONS)
                for make_problem in HELD_BACK
            )
            for variant in variants
        ]
        for random_seed in range(seed_count)
    ]
    rng = random.Random(0)
    for budget in GENERATION_BUDGETS:
        savings = [
            compute_saving(rng.choices(curve_pairs, k=seed_count), budget) for _ in range(RESAMPLE_COUNT)
        ]
        lower_bound, *_, upper_bound = quantiles(savings, n=40)
        gain = estimate_mean(
            [evolved[budget - 1] - baseline[budget - 1] for baseline, evolved in curve_pairs]
        )
        print(
            f"Against {budget * CANDIDATES_PER_GENERATION} candidates of the baseline policy: "
            f"{compute_saving(curve_pairs, budget):.0f}% fewer (95% interval: {lower_bound:.0f} to {upper_bound:.0f}), "
            f"or {gain} points more of the loss removed"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", type=Path, help="an evolved strategy.py")
    parser.add_argument(
        "--baseline",
        type=Path,
        default=ROOT / "policies" / "strategy.py",
        help="by default, the shipped policy",
    )
    parser.add_argument("--seeds", type=int, default=100, help="runs of each policy on each problem")
    parser.add_argument("--no-tuning", action="store_true", help="as with `search.tune_constants: false`")
    options = parser.parse_args()
    for path in (options.policy, options.baseline):
        if not path.is_file():
            parser.error(f"a policy must be the path of a strategy.py, but {path} is not a file")
    if options.seeds < 2:
        parser.error(f"--seeds must be at least 2, not {options.seeds}")
    return run_in_container(
        compare_policies,
        REQUIREMENTS,
        baseline_source=options.baseline.read_text(),
        policy_source=options.policy.read_text(),
        seed_count=options.seeds,
        has_tuner=not options.no_tuning,
    )


if __name__ == "__main__":
    sys.exit(main())
