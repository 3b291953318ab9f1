"""`ratchet speedup` on small projects, in real containers."""

import json
import subprocess
import sys
import textwrap

import pytest

import ratchet
from ratchet.kernel.git.repository import Repo
from ratchet.runner.common.message_callback import ignore_message
from ratchet.runner.config.settings import load_settings
from ratchet.runner.runtime.experiment_runtime import open_runtime
from tests.support.experiments import RATCHET, make_reply, write_files

pytestmark = pytest.mark.docker

MODULE = '''\
import os


class Tally:
    def __init__(self):
        self.history = []

    def count_pairs(self, numbers):
        """Return the number of equal pairs, and an identifier that differs for every call."""
        if min(numbers, default=0) < 0:
            raise ValueError("negative")
        count = sum(a == b for index, a in enumerate(numbers) for b in numbers[:index])
        self.history.append(count)
        return count, os.urandom(8).hex()
'''
SLOW_LINE = "sum(a == b for index, a in enumerate(numbers) for b in numbers[:index])"
FAST_MODULE = "from collections import Counter\n" + MODULE.replace(
    SLOW_LINE, "sum(n * (n - 1) // 2 for n in Counter(numbers).values())"
)
TESTS = """
import random
import pytest
from pairs import Tally

def test_count_pairs():
    for size in range(200, 224):
        assert Tally().count_pairs(random.Random(size).choices(range(50), k=size))[0] > 0
    for size in range(1, 20):
        try:
            Tally().count_pairs([-1] * size)
        except Exception:
            pass
"""
INPUTS = """
from pairs import Tally

def make_arguments(rng):
    return Tally(), rng.choices(range(50), k=400)
"""
UNUSABLE_FUNCTIONS = """
def get_first(items):
    return items[0]

def get_noise(x):
    return sum(os.urandom(99999))
"""
TARGET = "pairs:Tally.count_pairs"


def create_project(directory, **files):
    root = write_files(directory / "project", {"pairs.py": MODULE, "tests/test_pairs.py": TESTS, **files})
    identity = "-c user.name=Test -c user.email=test@localhost"
    subprocess.run(
        f"git init -q && git add . && git {identity} commit -qm First", shell=True, cwd=root, check=True
    )
    return root


def read_tree(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def run_speedup(project, *arguments):
    return subprocess.run(
        [RATCHET, "-C", project, "speedup", *arguments], capture_output=True, text=True, check=False
    )


@pytest.fixture(scope="module")
def recorded_experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("speedup")
    project = create_project(directory)
    files_before = read_tree(project)
    ratchet.speedup(project, TARGET, output=directory / "experiment", generations=0)
    assert read_tree(project) == files_before
    return project, directory / "experiment"


@pytest.fixture(scope="module")
def score_program(recorded_experiment):
    """Return the judge's failure for a program, or its mean score. The project's tests are not run."""
    root = recorded_experiment[1]
    with open_runtime(Repo(root), load_settings(root), None, ignore_message) as runtime:
        evaluator = runtime.primary
        evaluator.gates.reference, evaluator.gates.project_suite = {"pairs.py": MODULE}, None

        def score(text):
            result = evaluator.verify_program({"pairs.py": text})
            return result.reason or result.score

        yield score


def test_judge_accepts_faster_program_despite_nondeterministic_part(score_program):
    assert score_program(FAST_MODULE) > 2


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("return count,", "return count + 1,", "the result[0] is "),
        ("return count,", "return float(count),", "the result[0] has the type float, not int"),
        ("os.urandom(8).hex()", "None", "the result[1] has the type NoneType, not str"),
        (
            "self.history.append(count)",
            "pass",
            "args[0].history has 0 items, not 1, for Tally.count_pairs(<Tally",
        ),
        (
            "self.history.append(count)",
            "self.history.append(count); numbers.sort()",
            "after the call, args[1][",
        ),
        (
            "ValueError",
            "TypeError",
            "the call raises TypeError (negative), and the original raises ValueError",
        ),
        ("        return", "        print(count)\n        return", "the text printed"),
        ("import os", "import os\nTABLE = b'x' * (300 << 20)", "peak memory is"),
        pytest.param(
            "import os", "import os, time\ntime.sleep(3)", "import and warm-up take", marks=pytest.mark.long
        ),
    ],
)
def test_judge_fails_program_that_behaves_differently(score_program, old, new, reason):
    assert reason in score_program(FAST_MODULE.replace(old, new))


def test_judge_fails_program_that_is_right_only_on_recorded_calls(score_program):
    program = FAST_MODULE.replace("return count,", "return count if len(numbers) >= 200 else -1,")
    assert "the result[0] is -1" in score_program(program)


def test_judge_times_no_input_that_cache_has_seen(score_program):
    cached_line = f"CACHE.get(tuple(numbers)) or CACHE.setdefault(tuple(numbers), {SLOW_LINE})"
    assert score_program("CACHE = {}\n" + MODULE.replace(SLOW_LINE, cached_line)) < 2


@pytest.mark.long
def test_speedup_writes_patch_with_only_source_change_and_evidence(recorded_experiment, tmp_path):
    project, root = recorded_experiment
    reply = make_reply(FAST_MODULE, "pairs.py")
    script = f"import sys\nprint('APPROVED' if 'APPROVED' in sys.stdin.read() else {reply!r})"
    model = f"command:{sys.executable} {write_files(tmp_path, {'model.py': script})}/model.py"
    options = ("--output", root, "--model", model, "--generations", "1", "--candidates", "1", "--json")
    result = json.loads(run_speedup(project, TARGET, *options).stdout)
    assert 2 < result["speedup"]["low"] <= result["speedup"]["ratio"] <= result["speedup"]["high"]
    assert result["tests_passed"] == 1 and result["checked_calls"] > 0
    patch = (root / "speedup.patch").read_text()
    assert f"Make {TARGET} " in patch and "x faster (95%: " in patch
    assert patch.count("diff --git") == 1 and "have been used" not in patch
    subprocess.run(["git", "-C", project, "apply", result["patch"]], check=True)
    assert (project / "pairs.py").read_text() == FAST_MODULE


@pytest.mark.long
def test_speedup_without_target_lists_hot_function_although_pytest_exits_slowly(tmp_path):
    conftest = "import os, time\nos._exit = lambda status, exit=os._exit: (time.sleep(1), exit(status))\n"
    process = run_speedup(create_project(tmp_path, **{"tests/conftest.py": conftest}), "--json")
    assert json.loads(process.stdout)["functions"][0]["target"] == TARGET


@pytest.mark.long
def test_speedup_records_calls_of_command(tmp_path):
    script = textwrap.dedent(TESTS).replace("import pytest", "") + "test_count_pairs()\n"
    project = create_project(tmp_path, **{"workload.py": script, "tests/test_pairs.py": ""})
    process = run_speedup(
        project, TARGET, "--record", "python workload.py", "--generations", "0", "--output", tmp_path / "out"
    )
    assert "Using 43 of 43 distinct calls." in process.stdout, process.stderr


@pytest.mark.long
def test_check_result_decides_on_result_that_differs(tmp_path):
    inputs = INPUTS + "\ndef check_result(arguments, result):\n    return result[0] >= 0\n"
    project = create_project(tmp_path, **{"inputs.py": inputs})
    root = ratchet.speedup(
        project, TARGET, inputs=project / "inputs.py", output=tmp_path / "out", generations=0
    ).directory
    assert not (root / "inputs.py").exists()
    verdicts = [
        ratchet.attempt(
            root, {"pairs.py": FAST_MODULE.replace("return count,", f"return {value},")}, trial=False
        )
        for value in ("count + 1", "count if len(numbers) < 300 else -1")
    ]
    assert verdicts[0].verdict == "untried"
    assert "check_result rejects the result" in verdicts[1].reason


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "inputs", "message"),
    [
        ("pairs:Tally.count_pair", INPUTS, "Tally has no count_pair; did you mean count_pairs?"),
        (TARGET, INPUTS.replace("rng.choices(range(50), k=400)", "[1] * 400"), "gave only 1 distinct"),
        (TARGET, INPUTS.replace("Tally(), ", ""), "make_arguments returned a list"),
        (TARGET, INPUTS.replace("range(50)", "range(-50, 0)"), "raises for every input, such as ValueError"),
        (
            "pairs:get_first",
            "def make_arguments(rng):\n    return (rng.choices('ab', k=9999),)",
            "too short to time",
        ),
        (
            "pairs:get_noise",
            "def make_arguments(rng):\n    return (rng.random(),)",
            "check_result(arguments, result)",
        ),
    ],
)
def test_speedup_explains_unusable_inputs_and_leaves_no_directory(tmp_path, target, inputs, message):
    project = create_project(tmp_path, **{"pairs.py": MODULE + UNUSABLE_FUNCTIONS, "inputs.py": inputs})
    process = run_speedup(project, target, "--inputs", "inputs.py", "--output", tmp_path / "out")
    assert (process.returncode, (tmp_path / "out").exists()) == (2, False)
    assert message in process.stderr
