"""Measures the best program that `offline` finds: `python -m benchmarks.quality {weibull,or,circles}`.

The real archive, policy, proposer, tuner, races and trial rule run on an example's initial program, judge and
settings, in one process in a container. The proxy and the gates are omitted.
"""

import argparse
import itertools
import math
import random
import signal
import sys
import time
import warnings
from collections import Counter
from functools import lru_cache, partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from types import SimpleNamespace

from benchmarks.contained import ROOT, load_module, run_in_container
from benchmarks.variants import BASELINE_VARIANT, VARIANTS
from ratchet.kernel.evaluation.gates import Baseline, GateFailedError
from ratchet.kernel.evaluation.significance import get_trial_level
from ratchet.kernel.evaluation.trial import Trial
from ratchet.kernel.evaluation.trial_plan import TrialPlan
from ratchet.kernel.experiment.cases import Case, Cases
from ratchet.kernel.experiment.config import Judge
from ratchet.runner.search.loop import SearchLoop
from ratchet.runner.search.racing import Racer

ENTRY = "solution.py"
EXAMPLE_BY_TASK = {"weibull": "binpack", "or": "binpack", "circles": "circles"}
TRIAL_DEPENDENCIES = ("docker", "packaging", "pydantic", "pyyaml")  # imported by the kernel's trial modules
SEARCH_DEPENDENCIES = ("cmaes", "numba")
UNSEEN_CASE_COUNT = 100
CHECKED_CASE_COUNT = 10  # of those, on which the judge itself must give the same score
# An OR case has as many items in total as a Weibull case.
OR_CAPACITY, OR_ITEM_COUNT, OR_INSTANCE_COUNT = 150, 500, 10
FIRST_FIT = "def priority(item, bins):\n    return 0 * bins\n"


def compute_excess_percent(judge, source, instances):
    """Return the percentage of bins above the lower bound, summed over `instances` as in FunSearch."""
    priority = load_module(source).priority
    bin_count = sum(judge.pack(priority, items, OR_CAPACITY) for items in instances)
    return 100 * (bin_count / sum(math.ceil(sum(items) / OR_CAPACITY) for items in instances) - 1)


def read_or_instances(path):
    """Parse an instance count, and then each instance's name, capacity, item count, best result and sizes."""
    tokens, instances = iter(path.read_text().split()), []
    for _ in range(int(next(tokens))):
        _name, _capacity, item_count, _best_result = islice(tokens, 4)
        instances.append([int(size) for size in islice(tokens, int(item_count))])
    return instances


def make_table_scorer(judge, task):
    """Return a fast equivalent of the judge's score for a source and a case's random seed."""
    import numpy as np

    from benchmarks.packing_table import count_bins, rank_priorities, tabulate_priority

    capacity, scores = OR_CAPACITY if task == "or" else judge.CAPACITY, {}

    @lru_cache(maxsize=256)
    def generate_instances(case_seed):
        rng = np.random.default_rng(case_seed)
        if task == "or":  # the item distribution of the OR-Library's instances
            return rng.integers(20, 101, (OR_INSTANCE_COUNT, OR_ITEM_COUNT))
        return judge.draw_items(rng)[None]

    @lru_cache(maxsize=128)
    def get_ranks(source):
        ranks = rank_priorities(tabulate_priority(load_module(source).priority, capacity))
        return ranks, hash(ranks.tobytes())

    def score_program(source, case_seed):
        ranks, ranks_hash = get_ranks(source)
        if (key := (ranks_hash, case_seed)) not in scores:
            instances = generate_instances(case_seed)
            lower_bound = np.ceil(instances.sum(1) / capacity).sum()
            scores[key] = float(
                100 * (sum(count_bins(ranks, items) for items in instances) / lower_bound - 1)
            )
        return scores[key]

    return score_program


def evolve_program(source, score_program, random_seed, candidate_count, settings, variant):
    """Return the champion's source after at most `candidate_count` candidates, and the number of cases run."""
    judge_config, generation_size = Judge(**settings["judge"]), settings["search"]["candidates"]
    case_rng = random.Random(f"cases {random_seed}")

    case_counter = itertools.count()

    def score_files(case_seed, files):
        next(case_counter)
        signal.setitimer(signal.ITIMER_VIRTUAL, settings["limits"]["seconds"])
        try:
            return judge_config.sign * score_program(files[ENTRY], case_seed)
        except Exception:  # noqa: BLE001 - a proposed program may raise any exception
            return None
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    trial_counts = Counter()
    plan = TrialPlan(Cases(judge_config, (), ()), Baseline())

    def score_trial_case(program, case):
        if (score := score_files(case.seed, program.files)) is None:
            raise GateFailedError("score", "the program failed")
        return {"score": score, "items": []}

    def wins_trial(challenger, champion):
        if plan.is_exact:  # `offline` adds no randomness that would need repetitions
            return challenger.score - champion.score > judge_config.min_gain
        trial_counts[champion.id] += 1
        rule = plan.build_rule(get_trial_level(trial_counts[champion.id]))
        trial = Trial(1, partial(score_trial_case, challenger), partial(score_trial_case, champion), rule)
        return trial.run_cases(Case(case_rng.getrandbits(32), None, 0) for _ in itertools.count()).better

    random.seed(random_seed)
    public_scorers = [
        partial(score_files, case_rng.getrandbits(32)) for _ in range(judge_config.public_cases)
    ]

    def score_fresh_case(program, leader_id, index):
        return score_files(
            random.Random(f"fresh {random_seed} {leader_id} {index}").getrandbits(32), program.files
        )

    search = SearchLoop(
        {ENTRY: source},
        public_scorers,
        variant.create_decider(),
        generation_size,
        random_seed,
        racer=Racer(score_fresh_case) if variant.has_races and not plan.is_exact else None,
        tuner=variant.create_tuner(),
        wins_trial=wins_trial,
    )
    with variant.apply_patches():
        *_, champion = islice(search.run_generations(), max(candidate_count // generation_size, 1))
    return champion.files[ENTRY], next(case_counter)


def _raise_timeout(*_):
    raise TimeoutError


def measure_quality(task, random_seeds, candidate_count, settings, or_sets, variant):
    """Print the initial program's score, and each run's champion with its score on unseen instances."""
    import numpy as np

    warnings.simplefilter("ignore")
    signal.signal(signal.SIGVTALRM, _raise_timeout)
    example_directory = ROOT / "examples" / EXAMPLE_BY_TASK[task]
    judge = load_module((example_directory / "judge" / "judge.py").read_text())
    initial_source = (example_directory / ENTRY).read_text()

    def score_with_judge(source, case_seed):
        case = SimpleNamespace(numpy_random=np.random.default_rng(case_seed))
        return judge.evaluate(load_module(source), case)["score"]

    score_program = score_with_judge if task == "circles" else make_table_scorer(judge, task)

    def compute_final_score(source):
        if task == "or":
            return compute_excess_percent(judge, source, or_sets[-1])
        case_seeds = range(2**32, 2**32 + (UNSEEN_CASE_COUNT if task == "weibull" else 1))
        for case_seed in case_seeds[:CHECKED_CASE_COUNT]:
            if score_program(source, case_seed) != score_with_judge(source, case_seed):
                raise AssertionError(
                    f"the table scorer and the judge differ on case {case_seed} of:\n{source}"
                )
        return fmean(score_program(source, case_seed) for case_seed in case_seeds)

    if task == "or":
        for name, source in (("first fit", FIRST_FIT), ("best fit", initial_source)):
            percentages = (f"{compute_excess_percent(judge, source, instances):.2f}" for instances in or_sets)
            print(f"{name} on OR1 to OR3:", *percentages)
    print(f"the initial program: {compute_final_score(initial_source):.6f}")
    final_scores = []
    for random_seed in random_seeds:
        start_time = time.process_time()
        champion_source, case_count = evolve_program(
            initial_source, score_program, random_seed, candidate_count, settings, VARIANTS[variant]
        )
        final_scores.append(compute_final_score(champion_source))
        cpu_seconds = time.process_time() - start_time
        print(f"\nrandom seed {random_seed}: {final_scores[-1]:.6f}; {case_count} cases, {cpu_seconds:.0f} s")
        print(
            *(line for line in champion_source.splitlines() if line not in initial_source.splitlines()),
            sep="\n",
        )
    print(f"\nmedian: {median(final_scores):.6f}")


def main():
    from ratchet.runner.config.settings import load_settings  # imported on the host only

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=EXAMPLE_BY_TASK)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[11, 12, 13, 14, 15], help="the random seed of each run"
    )
    parser.add_argument("--candidates", type=int, default=5000, help="candidates in each run")
    parser.add_argument("--or-library", type=Path, help="the directory of binpack1.txt to binpack3.txt")
    parser.add_argument("--variant", default=BASELINE_VARIANT, choices=VARIANTS)
    options = parser.parse_args()
    or_sets = []
    if options.task == "or":
        paths = [(options.or_library or Path()) / f"binpack{number}.txt" for number in (1, 2, 3)]
        if not all(path.is_file() for path in paths):
            parser.error("--or-library must be a directory that contains binpack1.txt to binpack3.txt")
        or_sets = [read_or_instances(path) for path in paths]
    settings = load_settings(ROOT / "examples" / EXAMPLE_BY_TASK[options.task])
    return run_in_container(
        measure_quality,
        [
            *settings.requirements,
            *SEARCH_DEPENDENCIES,
            *(f"{name}=={version(name)}" for name in TRIAL_DEPENDENCIES),
        ],
        task=options.task,
        random_seeds=options.seeds,
        candidate_count=options.candidates,
        settings=settings.model_dump(mode="json", include={"judge", "limits", "search"}),
        or_sets=or_sets,
        variant=options.variant,
    )


if __name__ == "__main__":
    sys.exit(main())
