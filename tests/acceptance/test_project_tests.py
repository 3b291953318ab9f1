"""Tests of the `project_tests` gate in real containers."""

import signal
import subprocess

import pytest

from ratchet.kernel.errors import UsageError
from ratchet.kernel.git.repository import Repo
from ratchet.runner.authoring.attempt import attempt
from ratchet.runner.authoring.verify import verify
from ratchet.runner.common.message_callback import ignore_message
from ratchet.runner.config.settings import load_settings
from ratchet.runner.reporting.report import markdown, report
from ratchet.runner.runtime.experiment_runtime import open_runtime
from tests.support.commands import create_repository, run_git
from tests.support.experiments import RATCHET, Experiment, make_program, write_files

CALC_SOURCE = '''
from importlib.metadata import version

__version__ = version("calc")


def add(a, b):
    """
    >>> add(1, 1)
    2
    """
    return a + b
'''
CALC_PROJECT = {
    "pyproject.toml": """
        [project]
        name = "calc"
        version = "1.5"
        scripts = {calc = "calc.cli:main"}
        [tool.setuptools_scm]
        version_file = "src/calc/_version.py"
        [tool.pytest.ini_options]
        python_files = ["test_*.py", "check_*.py"]
        addopts = "--doctest-modules -x --strict-config -p no:logging"
    """,
    "src/calc/__init__.py": CALC_SOURCE,
    "src/calc/cli.py": "def work():\n    print('ran')\ndef main():\n    return work()\n",
    "src/calc/tests/__init__.py": "",
    "src/calc/tests/test_nested.py": """
        import calc._version
        def test_version(): assert calc._version.version == calc.__version__ == "1.5"
    """,
    "tests/data.txt": "4",
    "tests/check_calc.py": """
        import os, pathlib, subprocess, unittest, uuid
        import pytest
        from calc import add

        def test_broken(): assert add(1, 1) == 3
        def test_crash(): os._exit(3)
        def test_interrupt(): raise KeyboardInterrupt
        def test_files(tmp_path, cache):
            pathlib.Path("output.txt").write_text("x")
            assert add(2, 2) == int(open("tests/data.txt").read())
        def test_script(): assert subprocess.check_output(["calc"]) == b"ran\\n"
        @pytest.mark.parametrize("text", [str(uuid.uuid4())])
        def test_random_id(text): assert add(text, "") == text
        class Case(unittest.TestCase):
            def test_subtests(self):
                with self.subTest(): self.assertEqual(add(1, 2), 3)
    """,
    "tests/acceptance/test_hidden.py": "import calc\ndef test_hidden(): assert calc.add(0, 0) == 0\n",
}
GUESS_TESTS = """
    import solution
    def test_zero(): assert solution.guess(0) == 0
    def test_subclass():
        class Items(list): ...
        assert solution.guess(Items([1])) == []
    def test_broken(): assert solution.guess(0) == 1
"""


@pytest.mark.long
def test_project_tests_enforce_an_ordinary_suite_with_its_own_configuration(tmp_path):
    config = {"evolvable": ["src/**/*.py"], "entry": "src/calc/__init__.py", "imports": "any"}
    judge = {"judge/judge.py": "def evaluate(candidate, case):\n    return 0\n"}
    root = Experiment(tmp_path, CALC_PROJECT | judge, project_tests=True, **config).root
    with open_runtime(Repo(root), load_settings(root), None, ignore_message) as runtime:
        evaluator, files = runtime.primary, runtime.primary.task.files
        assert evaluator.verify_program(files).gates["project_tests"] == "passed"
        summary = evaluator.gates.get_suite_summary()
        assert {exclusion.test.partition("::")[2]: exclusion.reason for exclusion in summary.excluded} == {
            "test_broken": "fails on the initial program: assert 2 == 3",
            "test_crash": "does not finish on the initial program: pytest exited with status 3",
            "test_interrupt": "does not finish on the initial program: the pytest session was interrupted",
        }
        assert summary.enforced == 6
        assert not evaluator.task.boundary.allows_path("src/calc/tests/test_nested.py")
        assert not evaluator.verify_program({**files, "src/calc/new.py": ""}).failed_at
        edited_doctest = CALC_SOURCE.replace("add(1, 1)", "2")
        assert (
            "doctest changed"
            in evaluator.verify_program({**files, "src/calc/__init__.py": edited_doctest}).reason
        )


@pytest.mark.long
def test_project_tests_enforce_excused_tests_when_the_key_is_unset(tmp_path):
    excused = "tests/test_guess.py::test_subclass\ntests/test_guess.py::test_broken\n"
    files = {"tests/test_guess.py": GUESS_TESTS, "judge/excused.txt": excused}
    experiment = Experiment(tmp_path, files, acceptance=["tests"])
    result = attempt(experiment.root, {"solution.py": "def guess(x):\n    return 100 * abs(x)\n"})
    assert (result.failed_at, result.project_tests.enforced) == ("project_tests", 2)
    assert "test_subclass" in result.reason
    assert [exclusion.test for exclusion in result.project_tests.excluded] == [
        "tests/test_guess.py::test_broken"
    ]


@pytest.mark.long
def test_project_tests_appear_in_the_report_and_catch_a_committed_regression(tmp_path):
    experiment = Experiment(tmp_path, {"tests/test_guess.py": GUESS_TESTS}, project_tests=["tests"])
    experiment.run_cli("evolve", "--seed", 1)
    assert "fails on the initial program" in markdown(report(experiment.root).stories)
    experiment.commit_files({"solution.py": make_program(1)})
    assert verify(experiment.root).failed_at == "project_tests"


@pytest.mark.long
def test_init_commits_the_whole_gate_before_it_runs_the_tests(tmp_path):
    test = "import time, pkg\ndef test_slow():\n    time.sleep(600)\n"
    root = create_repository(write_files(tmp_path, {"pkg/__init__.py": "", "tests/test_slow.py": test}))
    with subprocess.Popen([RATCHET, "init", root], stderr=subprocess.PIPE, text=True) as process:
        assert any("Running the project's tests" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
    assert load_settings(root).project_tests == ["tests"]
    assert run_git(root, "status", "--porcelain") == ""
    assert not list(root.rglob("excused.txt"))


def test_verify_scores_a_judge_and_a_candidate_that_print_over_8_mb(tmp_path):
    judge = "def evaluate(candidate, case):\n    print('j' * (9 << 20))\n    return candidate.guess(1)\n"
    solution = "def guess(x):\n    print('c' * (9 << 20))\n    return 5\n"
    result = verify(Experiment(tmp_path, {"judge/judge.py": judge, "solution.py": solution}).root)
    assert result.public_score == 5
    assert "earlier output was cut" in result.output
    assert "No working test gate" in result.warnings[0]


def test_staging_refuses_an_initial_program_over_the_size_limit(tmp_path):
    experiment = Experiment(tmp_path, {"solution.py": make_program(1) + "#" * (1 << 20)})
    with pytest.raises(UsageError, match=r"solution\.py.*1,048,576"):
        verify(experiment.root)
