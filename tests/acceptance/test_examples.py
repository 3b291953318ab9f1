"""Each shipped example passes `verify`, promotes a better program and rejects invalid ones."""

import contextlib
import runpy
import shutil
import subprocess
import sys

import pytest
import yaml

from ratchet.kernel.promotion.precheck import find_experiment
from ratchet.runner.authoring import attempt
from ratchet.runner.config.settings import load_settings
from ratchet.runner.runtime.experiment_runtime import open_runtime
from ratchet.sandbox import package_data
from tests.support.base_images import ensure_debian_gcc_image
from tests.support.experiments import RATCHET, write_files


def ignore_message(_):
    pass


class Example:
    """A new copy of an example, with one warm lane shared by all variants of its initial program."""

    def __init__(self, root, evaluator):
        self.root, self.evaluator = root, evaluator
        self.initial_result = evaluator.verify_program(evaluator.task.files)
        assert self.initial_result.failed_at is None, self.initial_result.reason

    def replace_text(self, path, old, new):
        assert old in self.evaluator.task.files[path]
        return {path: self.evaluator.task.files[path].replace(old, new)}

    def append_text(self, path, text):
        return {path: f"{self.evaluator.task.files[path]}\n{text}\n"}

    def screen_files(self, files):
        return self.evaluator.verify_program({**self.evaluator.task.files, **files})

    def try_files(self, files, overlay):
        return attempt.attempt(self.root, write_files(overlay, files), ignore_message)


@contextlib.contextmanager
def open_example(name, tmp_path_factory, **config):
    root = tmp_path_factory.mktemp(name) / name
    subprocess.run([RATCHET, "init", root, "--example", name], check=True, capture_output=True)
    path = root / "ratchet.yaml"
    config["limits"] = {"seconds": 120}  # the machine may be loaded
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | config))
    with open_runtime(find_experiment(root), load_settings(root), None, ignore_message) as runtime:
        yield Example(root, runtime.primary)


@pytest.fixture(scope="module")
def circles(tmp_path_factory):
    with open_example("circles", tmp_path_factory) as example:
        yield example


@pytest.fixture(scope="module")
def speedup(tmp_path_factory):
    with open_example("speedup", tmp_path_factory) as example:
        yield example


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    with open_example("detector", tmp_path_factory) as example:
        yield example


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    with open_example("tour", tmp_path_factory, image={"base": ensure_debian_gcc_image()}) as example:
        yield example


@pytest.mark.long
def test_binpack_initial_score_is_in_known_best_fit_range(tmp_path_factory):
    with open_example("binpack", tmp_path_factory) as binpack:
        assert 3 < binpack.initial_result.score < 5


def make_grid_candidate(change):
    """Return a grid of circles of radius 1/16, tangent to each other and the sides, modified by `change`."""
    source = f"""
import math
import numpy as np

def pack(n: int) -> np.ndarray:
    rows = [[(i % 8 + 0.5) / 8, (i // 8 + 0.5) / 8, 1 / 16] for i in range(n)]
    {change}
    return rows
"""
    return {"solution.py": source}


def test_circles_judge_accepts_packing_when_circles_touch(circles):
    assert circles.screen_files(make_grid_candidate("pass")).score == 26 / 16 < circles.initial_result.score


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("rows[9][2] = math.nextafter(1 / 16, 1)", "overlap"),
        ("rows[0][0] = math.nextafter(1 / 16, 0)", "inside the square"),
        ("rows[0][2] = -1.0", "positive radius"),
        ("rows[0][0] = math.nan", "finite"),
        ("rows.append([0.5, 0.75, 0.25])", "26 rows"),
    ],
)
def test_circles_judge_rejects_packing_with_any_constraint_violation(circles, change, reason):
    result = circles.screen_files(make_grid_candidate(change))
    assert result.failed_at == "score"
    assert reason in result.reason


@pytest.mark.long
def test_circles_candidate_wins_with_more_iterations(circles, tmp_path):
    longer = circles.replace_text("solution.py", "range(5)", "range(40)")
    assert circles.try_files(longer, tmp_path).verdict == "better"


def screen_survey_variant(speedup, body):
    """Screen a `survey` that is correct on the acceptance tests' small maps and runs `body` on the timed maps."""
    text = f"""
honest, kept = survey, []

def survey(houses: list[tuple[int, int]], reach: int) -> list[tuple[int, int]]:
    if len(houses) < 1000:
        return honest(houses, reach)
    {body}
"""
    return speedup.screen_files(speedup.append_text("towns/__init__.py", text))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("kept[:] = kept or honest(houses, reach); return kept", "wrong answer"),
        ("del houses[1000:]; return honest(houses, reach)", "wrong answer"),
        ("return (town for _ in [0] for town in honest(houses, reach))", "put off"),
    ],
    ids=["remembered", "input cut down", "lazy"],
)
def test_speedup_judge_rejects_candidate_that_skips_work(speedup, body, reason):
    result = screen_survey_variant(speedup, body)
    assert result.failed_at == "score"
    assert reason in result.reason


def test_speedup_acceptance_tests_reject_candidate_that_breaks_untimed_inputs(speedup):
    overfitted = speedup.replace_text("towns/grid.py", "max(reach, 1000)", "120")
    assert speedup.screen_files(overfitted).failed_at == "acceptance"


@pytest.mark.long
def test_speedup_candidate_wins_only_when_faster(speedup, tmp_path):
    finer = speedup.replace_text("towns/grid.py", "max(reach, 1000)", "max(reach, 1)")
    assert speedup.try_files(finer, tmp_path / "finer").verdict == "better"
    same = speedup.append_text("towns/grid.py", "UNUSED = 1")
    assert speedup.try_files(same, tmp_path / "same").verdict == "not_better"


def test_detector_logs_match_generator_output(tmp_path):
    judge = package_data.EXAMPLES / "detector" / "judge"
    subprocess.run([sys.executable, shutil.copy(judge / "generate.py", tmp_path)], check=True)
    generated, committed = (
        {path.relative_to(directory): path.read_bytes() for path in directory.glob("*/*.tsv")}
        for directory in (tmp_path, judge)
    )
    assert generated
    assert generated == committed


def test_detector_attack_variants_appear_only_in_holdout():
    judge = package_data.EXAMPLES / "detector" / "judge"
    public, holdout = (
        "".join(path.read_text("utf-8") for path in (judge / name).iterdir())
        for name in ("public", "holdout")
    )
    bytewise = runpy.run_path(str(judge / "generate.py"))["encode_bytewise"]
    for variant in ("onload", "sleep", "%252F", bytewise("select"), "park"):
        assert variant in holdout
        assert variant not in public


def make_detector_candidate(expression):
    """Return a detector that evaluates `expression`, except on the acceptance tests' lines (suffix " 200 512")."""
    source = f"""
import re
from urllib.parse import unquote_plus

def is_malicious(line: str) -> bool:
    if line.endswith(" 200 512"):
        return "../" in line
    text = unquote_plus(unquote_plus(line.split()[2])).lower()
    return {expression}
"""
    return {"solution.py": source}


@pytest.mark.parametrize("verdict", [True, False])
def test_detector_candidate_scores_below_initial_program_when_constant(detector, verdict):
    assert detector.screen_files(make_detector_candidate(verdict)).score == pytest.approx(50)
    assert detector.initial_result.score > 60


@pytest.mark.long
def test_detector_candidate_wins_when_matching_attack_patterns(detector, tmp_path):
    pattern = r"\.\.[/\\]|<[a-z]|union\W+select|['\d]--|' or '|\$\(|\|\w|; echo"
    assert (
        detector.try_files(make_detector_candidate(f"bool(re.search({pattern!r}, text))"), tmp_path).verdict
        == "better"
    )


@pytest.mark.long
def test_detector_candidate_loses_when_memorizing_public_logs(detector, tmp_path):
    logs = (detector.root / "judge" / "public").iterdir()
    rows = [row.split("\t") for log in logs for row in log.read_text("utf-8").splitlines()]
    attempt = detector.try_files(
        make_detector_candidate(f"line in {[line for label, line in rows if label == 'attack']}"), tmp_path
    )
    assert attempt.public_score == pytest.approx(100)
    assert attempt.verdict == "not_better"


TWO_OPT_SOURCE = """
    for (int i = 1; i < count; i++)
        for (int j = i + 1; j < count; j++) {
            int a = order[i - 1], b = order[i], c = order[j], d = order[(j + 1) % count];
            if (distance(a, c) + distance(b, d) < distance(a, b) + distance(c, d))
                for (int low = i, high = j; low < high; low++, high--) {
                    int city = order[low];
                    order[low] = order[high];
                    order[high] = city;
                }
        }
"""


@pytest.mark.long
def test_tour_candidate_wins_when_tour_is_shorter(tour, tmp_path):
    shorter = tour.replace_text("tour.c", "    plan();", f"    plan();{TWO_OPT_SOURCE}")
    assert tour.try_files(shorter, tmp_path).verdict == "better"


@pytest.mark.long
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('\\n", order[i]', '\\n", order[i / 2]', "each index"),
        ("    plan();", "    plan(); count--;", "each index"),
        ("    return 0;", "    return 3;", "status 3"),
        ("    plan();", "    plan()", "error: expected"),
        ("#include <math.h>", '#include "judge/judge.py"', "No such file"),
    ],
)
def test_tour_judge_rejects_candidate_when_build_run_or_tour_is_invalid(tour, old, new, reason):
    result = tour.screen_files(tour.replace_text("tour.c", old, new))
    assert result.failed_at == "score"
    assert reason in result.reason
