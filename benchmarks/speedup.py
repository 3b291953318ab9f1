"""Measures the accuracy of `ratchet speedup` on programs whose true ratio is known, and its start-up time.

    python -m benchmarks.speedup identical busy gain array [--repeats N]
    python -m benchmarks.speedup startup --project DIRECTORY --target MODULE:FUNCTION

`startup` needs an unpacked project whose test suite runs in this environment.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import ratchet
from ratchet.kernel.evaluation.significance import get_trial_level
from ratchet.kernel.git.repository import Repo
from ratchet.runner.common.message_callback import ignore_message
from ratchet.runner.common.speedup import estimate_speedup
from ratchet.runner.config.settings import load_settings
from ratchet.runner.runtime.experiment_runtime import open_runtime
from tests.support.experiments import RATCHET, write_files

# Each pass does the same work and gives the same result, so the run time is proportional to PASS_COUNT.
TEXT_PROGRAM = """\
PASS_COUNT = {pass_count}


def count_words(text):
    for _ in range(PASS_COUNT):
        counts = {{}}
        for word in text.split():
            counts[word.lower()] = counts.get(word.lower(), 0) + 1
    return sorted(counts.items())
"""
TEXT_INPUTS = """\
def make_arguments(rng):
    return (" ".join("".join(rng.choices("abcDE", k=3)) for _ in range(rng.randint(200, 400))),)
"""
ARRAY_PROGRAM = """\
import numpy as np

PASS_COUNT = {pass_count}


def transform(values):
    for _ in range(PASS_COUNT):
        result = {expression}
    return result
"""
ARRAY_EXPRESSIONS = {"8 MB in, one number out": "float(values.sum())", "8 MB in and out": "np.sqrt(values)"}
ARRAY_INPUTS = """\
import numpy as np


def make_arguments(rng):
    return (np.random.default_rng(rng.getrandbits(64)).random(1_000_000),)
"""
TRIAL_TIME_LIMIT_SECONDS = 60


@contextmanager
def open_trials(program, function_name, inputs):
    """Yield a function that holds one trial, in new containers, of a challenger against `program`."""
    with tempfile.TemporaryDirectory() as name:
        directory = write_files(Path(name), {"project/work.py": program, "inputs.py": inputs})
        options = {"inputs": directory / "inputs.py", "output": directory / "experiment", "generations": 0}
        root = ratchet.speedup(directory / "project", f"work:{function_name}", **options).directory
        with open_runtime(Repo(root), load_settings(root), None, ignore_message) as runtime:
            evaluator, champion = runtime.primary, {"work.py": program}
            evaluator.measure_baseline(champion, runtime.repo.resolve_commit())
            build_rule = partial(evaluator.holdout.plan.build_rule, get_trial_level(1))

            def run_trial(challenger, trial_id):
                start_time = time.monotonic()
                verdict = evaluator.holdout.run_trial(champion, {"work.py": challenger}, trial_id, build_rule)
                assert not verdict.failed_at, verdict.reason
                return verdict, time.monotonic() - start_time

            yield run_trial


def measure_identical(arguments, label="idle"):
    program = TEXT_PROGRAM.format(pass_count=100)
    with open_trials(program, "count_words", TEXT_INPUTS) as run_trial:
        verdicts = [run_trial(program, index)[0] for index in range(arguments.repeats)]
    ratios = sorted(estimate_speedup(verdict.challenger).ratio for verdict in verdicts)
    print(f"Identical code, {label}: {' '.join(f'{ratio:.3f}' for ratio in ratios)}")
    print(f"  promoted in {sum(verdict.better for verdict in verdicts)} of {len(verdicts)} trials")


def measure_busy(arguments):
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        measure_identical(arguments, "with every core busy")


def measure_gain(arguments):
    with open_trials(TEXT_PROGRAM.format(pass_count=110), "count_words", TEXT_INPUTS) as run_trial:
        for pass_count in arguments.pass_counts:
            trials = [
                run_trial(TEXT_PROGRAM.format(pass_count=pass_count), index)
                for index in range(arguments.repeats)
            ]
            win_count = sum(
                verdict.better and seconds <= TRIAL_TIME_LIMIT_SECONDS for verdict, seconds in trials
            )
            print(
                f"A true ratio of {110 / pass_count:.3f}: won {win_count} of {len(trials)} trials within a minute; "
                f"the longest took {max(seconds for _, seconds in trials):.1f} s"
            )


def measure_array(_):
    for label, expression in ARRAY_EXPRESSIONS.items():
        slow, fast = (ARRAY_PROGRAM.format(pass_count=count, expression=expression) for count in (100, 1))
        with open_trials(slow, "transform", ARRAY_INPUTS) as run_trial:
            print(f"100 passes against 1, {label}: {estimate_speedup(run_trial(fast, 0)[0].challenger)}")


def measure_startup(arguments):
    """The model is a command that creates a file, and the run is stopped when that file appears."""
    start_time = time.monotonic()
    subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-qq", "-p", "no:cacheprovider"],
        cwd=arguments.project,
        capture_output=True,
        check=True,
    )
    suite_seconds = time.monotonic() - start_time
    with tempfile.TemporaryDirectory() as directory:
        command = [
            RATCHET,
            "-C",
            arguments.project,
            "speedup",
            arguments.target,
            "--output",
            f"{directory}/experiment",
        ]
        start_time = time.monotonic()
        with subprocess.Popen(
            [*command, "--model", f"command:touch {directory}/called"], stdout=subprocess.DEVNULL
        ) as process:
            while not os.path.exists(f"{directory}/called"):
                assert process.poll() is None, "the command ended before it called the model"
                time.sleep(0.02)
            seconds = time.monotonic() - start_time
            process.send_signal(signal.SIGINT)
    print(
        f"First model call after {seconds:.1f} s; the suite takes {suite_seconds:.1f} s: {seconds / suite_seconds:.1f}x"
    )


MEASUREMENTS = {
    "identical": measure_identical,
    "busy": measure_busy,
    "gain": measure_gain,
    "array": measure_array,
    "startup": measure_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurements", nargs="+", choices=MEASUREMENTS)
    parser.add_argument("--repeats", type=int, default=10, help="trials for each figure")
    parser.add_argument(
        "--pass-counts", type=int, nargs="+", default=[100, 107], help="for gain, against 110"
    )
    parser.add_argument("--project", type=Path)
    parser.add_argument("--target")
    arguments = parser.parse_args()
    for name in arguments.measurements:
        MEASUREMENTS[name](arguments)


if __name__ == "__main__":
    main()
