"""Runs gates for an agent's tools, and keeps only the output that a model may read.

`ScreeningResult.output` mixes in the judge's output and the acceptance tests' report, so it is never used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .....kernel.evaluation.gates import GateRun, Gates
from .....kernel.experiment.cases import Case
from .....kernel.file_trees import Files
from .....kernel.outcomes import PROJECT_TESTS, CaseResult
from .....sandbox.docker.lane import JobResponse, Lane, Request


@dataclass(frozen=True)
class PublicRun:
    failed_at: str | None
    reason: str
    score: float | None
    metrics: dict[str, float]
    cases: list[CaseResult]  # the public cases that finished
    output: str  # what the candidate printed, or the tracebacks of project tests that the agent can read


def score_public_cases(gates: Gates, lane: Lane, files: Files) -> PublicRun:
    gate_run = _PublicGateRun(gates, lane, files)
    return gate_run.run_after_contract(lambda: gate_run.score_public_cases(lambda _: False))


def run_tests(gates: Gates, lane: Lane, files: Files, confirmation_runs: int) -> PublicRun:
    gate_run = _PublicGateRun(gates, lane, files)
    return gate_run.run_after_contract(lambda: gate_run.run_all_tests(confirmation_runs))


class _PublicGateRun(GateRun):
    def __init__(self, gates: Gates, lane: Lane, files: Files) -> None:
        super().__init__(gates, lane, files, 0)
        self._fingerprints = gates.fingerprints
        self._case_results: list[CaseResult] = []
        self._public_output = ""

    def run_after_contract(self, run_step: Callable[[], object]) -> PublicRun:
        def run_steps() -> None:
            self.run_static_checks(self._fingerprints)
            self.check_contract()
            run_step()

        result = self.run_gates(run_steps)
        if result.failed_at == PROJECT_TESTS and {*self.task.project_test_files} <= {*self.task.visible}:
            self._public_output = result.output
        return PublicRun(
            result.failed_at,
            result.reason,
            result.score,
            result.metrics,
            self._case_results,
            self._public_output,
        )

    def run_all_tests(self, confirmation_runs: int) -> None:
        self.lane.stop_jobs()
        self.run_acceptance_tests()
        self.result.output = ""  # from here on, it holds only the project tests' tracebacks
        self.run_project_tests(confirmation_runs)

    def score_case(self, case: Case) -> CaseResult:
        self._case_results.append(super().score_case(case))
        return self._case_results[-1]

    def read_response(self, step: str, response: JobResponse) -> Any:
        """Under an acceptance test, a candidate could print that test's inputs."""
        if step in ("contract", "score"):
            self._public_output += response.candidate_output
        return super().read_response(step, response)

    def _build_load_request(self, random_seed: int) -> Request:
        return super()._build_load_request(random_seed) | {"prints_exceptions": True}
