"""Profiles a program in the candidate's container, while the ordinary judge runs the public cases."""

import time
from typing import Any

from ...kernel.evaluation.gates import GateRun, Gates
from ...sandbox.docker.lane import JobResponse, Lane
from ...sandbox.docker.worktree import Files
from ..common.profile import Profile, parse_profile
from .task_evaluator import TaskEvaluator

PROFILING_SECONDS = 1.0  # no further case starts after this time


def profile_program(task_evaluator: TaskEvaluator, files: Files) -> Profile:
    """Profile `files` in an idle screening lane. If they fail or time out, the result has only a `failure`."""
    return task_evaluator.lanes.run_in_lane(
        lambda lane: _ProfilingGateRun(task_evaluator.gates, lane, files).measure_profile()
    )


class _ProfilingGateRun(GateRun):
    """Its scores are discarded: the profiler slows the candidate, and the candidate can forge the report."""

    def __init__(self, gates: Gates, lane: Lane, files: Files) -> None:
        super().__init__(gates, lane, files, 0)
        self._reports: list[object] = []

    def measure_profile(self) -> Profile:
        """Return the profile of the cases that succeeded, or the reason why the first one failed."""
        result = self.run_gates(self._run_public_cases)
        if result.failed_at and not self._reports:
            return Profile(failure=f"the program failed under the profiler: {result.reason}")
        return parse_profile(self._reports, self.files)

    def read_response(self, step: str, response: JobResponse) -> Any:
        value = super().read_response(step, response)
        self._reports += response.profile_reports
        return value

    def _run_public_cases(self) -> None:
        deadline = time.monotonic() + PROFILING_SECONDS
        for case in self.task.cases.get_public_cases():
            self.score_case(case)
            if time.monotonic() > deadline:
                break

    def _load_candidate(self, step: str, random_seed: int) -> None:
        super()._load_candidate(step, random_seed)
        self._send_candidate_request(step, {"op": "profile", "paths": list(self.files)})
