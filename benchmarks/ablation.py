"""Measures what each part of the search contributes: `python -m benchmarks.ablation [--seeds N]`.

Every variant runs on the same problems with the same random seeds, in a container.
"""

import argparse
import random
import sys
import time
from itertools import islice, pairwise
from statistics import fmean

from benchmarks.contained import run_in_container
from benchmarks.held_back import HELD_BACK
from benchmarks.variants import BASELINE_VARIANT, VARIANTS
from ratchet.runner.common.intervals import estimate_mean
from ratchet.runner.search.policy_judge import track_progress
from ratchet.runner.search.problems import TRAINING_PROBLEMS

CANDIDATES_PER_GENERATION = 16
REQUIREMENTS = ("cmaes", "numpy")
MULTI_CASE_VARIANTS = ("no races", "no case leaders")  # each problem here has one case


def measure_progress_curve(make_problem, random_seed, variant, generation_count):
    """Return the percentage of one problem's initial loss that is removed after each generation."""
    random.seed(random_seed)
    problem = make_problem(random.Random(random_seed))
    with variant.apply_patches():
        fractions = track_progress(
            problem,
            variant.create_decider(),
            CANDIDATES_PER_GENERATION,
            random_seed,
            tuner=variant.create_tuner(),
        )
        return [100 * fraction for fraction in islice(fractions, generation_count)]


def compute_mean_curve(curves):
    return [fmean(column) for column in zip(*curves, strict=True)]


def count_candidates_to_reach(curve, target_score):
    """Return the interpolated candidate count at which `curve` reaches `target_score`, or None if it does not."""
    for generation_count, (before, after) in enumerate(pairwise([0, *curve])):
        if before < target_score <= after:
            return CANDIDATES_PER_GENERATION * (generation_count + (target_score - before) / (after - before))
    return None


def compare_variants(names, seed_count, generation_count):
    """Print each variant's final progress, and its paired difference from the baseline variant."""
    print("| Variant | Loss removed, % | Difference, 95% interval | Candidates that the whole search needs |")
    print("| --- | --- | --- | --- |")
    runs = [
        (make_problem, random_seed)
        for random_seed in range(seed_count)
        for make_problem in TRAINING_PROBLEMS + HELD_BACK
    ]
    baseline_curves = None
    for name in dict.fromkeys([BASELINE_VARIANT, *names]):
        curves = [measure_progress_curve(*run, VARIANTS[name], generation_count) for run in runs]
        baseline_curves = baseline_curves or curves
        difference = estimate_mean([a[-1] - b[-1] for a, b in zip(curves, baseline_curves, strict=True)])
        score = compute_mean_curve(curves)[-1]
        count = count_candidates_to_reach(compute_mean_curve(baseline_curves), score)
        cells = (
            name,
            f"{score:.1f}",
            f"{difference.mean:+.1f} ± {difference.margin:.1f}",
            f"{count:.0f}" if count else "more",
        )
        print("|", " | ".join(cells), "|")
    print(f"\n{time.process_time():.0f} s of CPU time")


def main():
    names = [name for name in VARIANTS if name not in MULTI_CASE_VARIANTS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=30, help="runs of each variant on each problem")
    parser.add_argument(
        "--generations",
        type=int,
        default=25,
        help=f"generations of {CANDIDATES_PER_GENERATION} candidates in a run",
    )
    parser.add_argument("--variants", nargs="+", choices=names, default=names, metavar="NAME")
    options = parser.parse_args()
    return run_in_container(
        compare_variants,
        REQUIREMENTS,
        names=options.variants,
        seed_count=options.seeds,
        generation_count=options.generations,
    )


if __name__ == "__main__":
    sys.exit(main())
