"""Runs the initial program's workload in the sandbox, to record its calls, measure its inputs or profile it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any, NamedTuple, TypeVar

from ....kernel.errors import UsageError
from ....kernel.evaluation.lane_pool import LanePool
from ....kernel.evaluation.project_tests.execution import ExitReason, RunPlan, encode_plan, run_pytest
from ....sandbox.docker.lane import Lane
from ....sandbox.inside.speedup.recorded_calls import RecordedCall, decode_calls
from ...common.message_callback import MessageCallback
from ...common.profile import Profile, parse_profile
from ...runtime.experiment_runtime import ExperimentRuntime
from .target import Target

COMMAND_TIMEOUT_SECONDS, POLL_SECONDS = 1800, 10
EXIT_TIMEOUT_SECONDS = 60
MAX_OUTPUT_BYTES = 3000

Result = TypeVar("Result")


class Recording(NamedTuple):
    calls: list[RecordedCall]  # the distinct calls that the initial program can repeat
    distinct_count: int
    error_count: int  # of calls whose arguments cannot be pickled
    errors: list[tuple[str, int]]  # the most common causes, each with its count
    problem: str  # what went wrong in the workload, if anything


class Calibration(NamedTuple):
    call_seconds: float
    input_bytes: int
    draw_count: int
    distinct_count: int


@dataclass
class WorkloadRunner:
    """The workload is `command`, or else the project's tests."""

    runtime: ExperimentRuntime
    command: str | None
    on_message: MessageCallback

    def __post_init__(self) -> None:
        self._task = task = self.runtime.primary.task
        self._plan: dict[str, Any] = encode_plan(task, task.files, RunPlan())

    def record_calls(self, target: Target) -> Recording:
        def record_in_lane(lane: Lane) -> Recording:
            if self._load_target(lane, target):
                raise UsageError(f"{target} is a class. Name one of its methods, such as {target}.__init__.")
            problem = self._run_workload(lane, "record_calls", str(target))
            summary = _send_request(
                lane, "The recorded calls cannot be repeated", op="select_calls", target=str(target)
            )
            chunks = (
                _send_request(lane, "The calls cannot be read", op="read_chunk", index=index)
                for index in count()
            )
            return Recording(
                decode_calls("".join(takewhile(bool, chunks)).encode()), problem=problem, **summary
            )

        return self._run_in_lane(record_in_lane)

    def calibrate_inputs(self, target: Target, source: str) -> Calibration:
        def calibrate_in_lane(lane: Lane) -> Calibration:
            self._load_target(lane, target)
            return Calibration(
                **_send_request(lane, "--inputs", op="calibrate_inputs", target=str(target), source=source)
            )

        return self._run_in_lane(calibrate_in_lane)

    def measure_profile(self) -> Profile:
        def profile_in_lane(lane: Lane) -> Profile:
            problem = self._run_workload(lane, "profile_process", [*self._task.files])
            profile = parse_profile(
                _send_request(lane, "There is no profile", op="read_profiles"), self._task.files
            )
            return (
                replace(profile, failure=f"{profile.failure}. {problem}".strip())
                if profile.failure
                else profile
            )

        return self._run_in_lane(profile_in_lane)

    def _run_in_lane(self, operation: Callable[[Lane], Result]) -> Result:
        task, spec = self._task, self._task.create_candidate_lane_spec()
        spec = replace(spec, candidate=replace(spec.candidate, program="speedup.setup_job"))
        visible = task.project_test_files
        pool = LanePool(
            task, spec, self.runtime.repo, self.runtime.run_directory, count=1, fresh=True, visible=visible
        )

        def write_and_run(lane: Lane) -> Result:
            lane.write_files(task.files)
            return operation(lane)

        return pool.run_in_lane(write_and_run)

    def _load_target(self, lane: Lane, target: Target) -> bool:
        """Return whether it is a class."""
        options = {name: self._plan[name] for name in ("import_roots", "local_modules")}
        return bool(
            _send_request(lane, f"{target} cannot be loaded", op="load_target", target=str(target), **options)
        )

    def _run_workload(self, lane: Lane, observer: str, argument: Any) -> str:
        """Return a sentence about a test run that did not finish. A command that fails is an error."""
        roots = self._plan["import_roots"]
        request = {"function": observer, "argument": argument, "import_roots": roots}
        roots = [*roots, _send_request(lane, "The workload cannot start", op="install_observer", **request)]
        if self.command:
            self._run_command(lane, self.command, roots)
            return ""
        limits = RunPlan(test_timeout=self._task.experiment.limits.seconds)
        run = run_pytest(lane, {**self._plan, "import_roots": roots}, limits, self.on_message)
        if run.exit_reason is ExitReason.FINISHED:
            _wait_for_pytest_exit(lane)
            uncollected = [
                f"{path or 'the suite'} ({one.detail})"
                for path, one in run.results.items()
                if "::" not in path
            ]
            return f"pytest could not collect {uncollected[0]}." if uncollected else ""
        return f"The tests did not finish: {run.crash_reason or 'a test timed out'}."

    def _run_command(self, lane: Lane, command: str, import_roots: list[str]) -> None:
        options = {"stdin": "", "scratch_files": {}, "max_output_bytes": MAX_OUTPUT_BYTES}
        _send_request(
            lane, "--record", op="start_command", command=command, import_roots=import_roots, **options
        )
        for seconds in range(POLL_SECONDS, COMMAND_TIMEOUT_SECONDS + 1, POLL_SECONDS):
            if (
                status := _send_request(lane, "--record", op="wait_for_command", seconds=POLL_SECONDS)
            ) is not None:
                break
            self.on_message(f"The command has run for {seconds} s.")
        output = _send_request(lane, "--record", op="finish_command")["output"]
        if status != 0:
            outcome = (
                f"exited with status {status}" if status else f"ran for over {COMMAND_TIMEOUT_SECONDS} s"
            )
            raise UsageError(
                f"--record: the command {outcome} in the sandbox, where it has a read-only copy of the project, "
                f"no network, and /tmp to write to.\n{output}".strip()
            )


def _wait_for_pytest_exit(lane: Lane) -> None:
    """pytest reports that it has finished before its process exits, which is when its profile is written."""
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if _send_request(lane, "The tests did not finish", op="read_events")["exit_code"] is not None:
            return


def _send_request(lane: Lane, context: str, **request: Any) -> Any:
    response = lane.send_candidate_request(request)
    if response.error:
        advice = " Add the package with --requirement." * ("No module named" in response.error)
        raise UsageError(
            f"{context}: {response.error.rstrip('.')}{'.' * (response.error[-1] != '?')}{advice}"
        )
    return response.value
