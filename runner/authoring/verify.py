"""`verify`: the gates and the public cases, with no model and no change to the repository."""

from dataclasses import dataclass
from pathlib import Path

from ...kernel.evaluation.project_tests.baseline import SuiteSummary
from ...kernel.outcomes import GateStatus
from ...kernel.promotion.precheck import find_experiment
from ..common.message_callback import MessageCallback, ignore_message
from ..common.speedup import Speedup, estimate_speedup
from ..config.settings import load_settings
from ..runtime.experiment_runtime import open_runtime


@dataclass(frozen=True)
class Verification:
    passed: bool
    failed_at: str | None
    reason: str
    public_score: float | None
    gates: dict[str, GateStatus]
    metrics: dict[str, float]
    feedback: str
    output: str  # stdout, stderr and tracebacks of the candidate and the judge
    scores: list[float]  # one for each public case
    tests_passed: int
    skipped: list[str]  # acceptance tests that the initial program skips, so that a candidate may too
    excused: list[str]  # those that fail, and that the judge's excused.txt names
    project_tests: SuiteSummary
    warnings: list[str]  # each excluded test with its reason, and whether no test is enforced
    speedup: Speedup | None = None  # on the public cases, with `judge.unit: speedup`


def verify(folder: str | Path, say: MessageCallback = ignore_message) -> Verification:
    repo = find_experiment(folder)
    with open_runtime(repo, load_settings(repo.root), None, say) as runtime:
        result = runtime.primary.verify_program(runtime.primary.task.files)
        tests = runtime.primary.gates.baseline.tests or {}
    is_speedup = runtime.primary.task.experiment.judge.is_speedup
    return Verification(
        not result.failed_at,
        result.failed_at,
        result.reason,
        result.score,
        result.gates,
        result.metrics,
        result.feedback,
        result.output,
        result.scores,
        sum(status == "passed" for status in tests.values()),
        [name for name, status in tests.items() if status == "skipped"],
        [name for name, status in tests.items() if status == "excused"],
        runtime.primary.gates.get_suite_summary(),
        runtime.primary.gates.get_test_warnings(),
        estimate_speedup(result.scores) if is_speedup and result.score else None,
    )
