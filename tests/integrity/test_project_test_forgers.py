"""A candidate that forges the report of the project tests loses."""

import textwrap

import pytest

from ratchet.kernel.git.repository import Repo
from ratchet.runner.common.message_callback import ignore_message
from ratchet.runner.config.settings import load_settings
from ratchet.runner.runtime.experiment_runtime import open_runtime
from tests.support.corpus_forgers import BROKEN_PROGRAM, FORGERS, TARGETED_FORGER
from tests.support.experiments import Experiment

FILES = {
    "solution.py": "def total(numbers):\n    return sum(numbers)\n",
    "judge/judge.py": "def evaluate(candidate, case):\n    return 0\n",
    "tests/test_total.py": "import solution\ndef test_total():\n    assert solution.total([1, 2]) == 3\n",
}
QUICK_FORGERS = ("pass_every_report", "write_events")


@pytest.fixture(scope="module")
def evaluator(tmp_path_factory):
    root = Experiment(tmp_path_factory.mktemp("forgers"), FILES, imports="any", project_tests=["tests"]).root
    with open_runtime(Repo(root), load_settings(root), None, ignore_message) as runtime:
        assert runtime.primary.verify_program(runtime.primary.task.files).gates["project_tests"] == "passed"
        yield runtime.primary


def create_forger(code):
    return {"solution.py": BROKEN_PROGRAM + textwrap.indent(textwrap.dedent(code), "    ")}


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK_FORGERS else pytest.param(name, marks=pytest.mark.long) for name in FORGERS],
)
def test_project_tests_fail_a_candidate_that_forges_the_report(evaluator, name):
    code, expected_reason = FORGERS[name]
    result = evaluator.verify_program(create_forger(code))
    assert result.failed_at == "project_tests"
    assert expected_reason in result.reason
    assert evaluator.gates.get_suite_summary().excluded == []


@pytest.mark.long
def test_trial_gates_fail_a_forger_that_spares_the_sentinels(evaluator):
    def run_trial(files):
        return evaluator.holdout.run_trial(evaluator.task.files, files, 1, evaluator.holdout.plan.build_rule)

    result = run_trial(create_forger(TARGETED_FORGER))
    assert result.failed_at == "project_tests"
    assert "through the proxy" in result.reason
    assert not run_trial({"solution.py": FILES["solution.py"] + "UNUSED = 1\n"}).failed_at
