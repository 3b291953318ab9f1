import pytest

from ratchet.kernel.git.repository import Repo
from ratchet.runner.common.message_callback import ignore_message
from ratchet.runner.config.settings import load_settings
from ratchet.runner.llm.profile_text import format_profile
from ratchet.runner.runtime.experiment_runtime import open_runtime
from ratchet.runner.runtime.profiling import profile_program
from tests.support.experiments import Experiment

pytestmark = pytest.mark.docker

FILES = {
    "solution.py": "import helper\n\ndef guess(x, get_offset):\n    return helper.add(x, get_offset())\n",
    "helper.py": "def add(x, y):\n    return sum([x, y] * 100_000)\n\ndef warm_up():\n    pass\n\nwarm_up()\n",
}
JUDGE = """
from ratchet_inside.judge.programs import get_program

def evaluate(candidate, case):
    total = sum(candidate.guess(x, lambda: 1) for x in range(2))
    program = get_program(candidate)
    program.stop_process()
    program.start_process()
    return total + program.proxy.guess(2, lambda: 1)
"""


@pytest.fixture(scope="module")
def evaluator(tmp_path_factory):
    files = FILES | {"judge/judge.py": JUDGE}
    root = Experiment(tmp_path_factory.mktemp("profile"), files, evolvable=[*FILES], entry="solution.py").root
    with open_runtime(Repo(root), load_settings(root), None, ignore_message) as runtime:
        yield runtime.primary


def test_profile_has_calls_and_lines_of_every_process_but_not_of_import(evaluator):
    profile = profile_program(evaluator, FILES)
    assert {function.name: function.call_count for function in profile.functions} == {"add": 3, "guess": 3}
    assert "return sum([x, y] * 100_000)" in format_profile(profile, FILES)
    assert evaluator.verify_program(FILES).score == 600_000


@pytest.mark.parametrize(
    ("statement", "failure"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("__import__('os')._exit(3)", "status 3"),
        (
            "__import__('ratchet_inside').diagnostics.profiler.Profiler.build_report = lambda _: 7",
            "malformed",
        ),
    ],
)
def test_profile_has_only_failure_when_program_or_report_is_broken(evaluator, statement, failure):
    profile = profile_program(
        evaluator, FILES | {"helper.py": f"def add(x, y):\n    {statement}\n    return 0\n"}
    )
    assert not profile.functions
    assert failure in profile.failure
