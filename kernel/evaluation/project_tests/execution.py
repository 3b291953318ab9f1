"""Runs a project's suite once and collects its events on the host. The candidate can forge any event."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from ....sandbox.docker.lane import Lane
from ....sandbox.docker.worktree import Files
from ...experiment import python_modules
from ...experiment.task import RESERVED_MODULES, Task

MAX_EVENT_BYTES = 128 << 20
MAX_LINE_BYTES = 1 << 20
PROGRESS_INTERVAL_SECONDS = 10


class SuiteTestStatus(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    ABORTED = "aborted"  # pytest crashed or timed out during the test


class SuiteTestResult(NamedTuple):
    status: SuiteTestStatus
    detail: str  # the reason; for a passed doctest, a hash of its examples


class ExitReason(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"  # at the first failure of a required test
    TIMED_OUT = "timed_out"
    CRASHED = "crashed"


@dataclass(frozen=True)
class RunPlan:
    selected: Collection[str] = ()  # function IDs; empty selects the whole suite
    deselected: Collection[str] = ()  # test IDs
    sentinels: Mapping[str, str] = field(default_factory=dict)  # name suffix -> the anchor's function ID
    required: Collection[str] = ()  # the run stops when one of these test IDs fails
    timeout: float = math.inf
    test_timeout: float = math.inf


@dataclass
class SuiteRun:
    # By test ID, or by file path for a collection error.
    results: dict[str, SuiteTestResult] = field(default_factory=dict)
    tracebacks: dict[str, str] = field(default_factory=dict)
    exit_reason: ExitReason | None = None
    crash_reason: str = ""
    running_test: str = ""
    collected_count: str | None = None  # None until pytest has collected the tests
    seconds: float = 0.0

    def apply_event(self, line: str, required: Collection[str]) -> None:
        """Ignore a malformed `line`: the test that it omits then counts as missing."""
        event = None
        with contextlib.suppress(ValueError, RecursionError):
            event = json.loads(line)
        match event:
            case [str(kind), str(test), str(detail)]:
                test, detail = (text.encode(errors="replace").decode() for text in (test, detail))
            case _:
                return
        if kind == "collected":
            self.collected_count = detail if detail.isdecimal() else None
        elif kind == "started":
            self.running_test = test
        elif kind == "traceback":
            self.tracebacks[test] = detail
        elif kind == "finished":
            self.exit_reason = self.exit_reason or (
                ExitReason.CRASHED if self.running_test else ExitReason.FINISHED
            )
            self.crash_reason = "the pytest session was interrupted"
        elif kind in (SuiteTestStatus.PASSED, SuiteTestStatus.FAILED, SuiteTestStatus.SKIPPED):
            self.running_test = ""
            if test not in self.results or self.results[test].status is SuiteTestStatus.PASSED:
                self.results[test] = SuiteTestResult(SuiteTestStatus(kind), detail)
            if kind != SuiteTestStatus.PASSED and test in required:
                self.exit_reason = ExitReason.STOPPED


def get_function_id(test: str) -> str:
    """Return the test ID without its parameters."""
    return test.partition("[")[0]


def get_test_file(test: str) -> str:
    return test.partition("::")[0]


def run_suite(
    lane: Lane, task: Task, files: Files, plan: RunPlan, on_message: Callable[[str], None]
) -> SuiteRun:
    lane.write_files(files)
    run = run_pytest(lane, encode_plan(task, files, plan), plan, on_message)
    lane.stop_jobs()
    return run


def run_pytest(
    lane: Lane, encoded_plan: Mapping[str, object], plan: RunPlan, on_message: Callable[[str], None]
) -> SuiteRun:
    run, pending_text, byte_count = SuiteRun(), "", 0
    response = lane.send_candidate_request({"op": "start_pytest", "plan": encoded_plan})
    start_time = event_time = message_time = time.monotonic()
    while not run.exit_reason:
        response = response if response.error else lane.send_candidate_request({"op": "read_events"})
        match response.value:
            case {"events": str(text), "exit_code": int() | None as exit_code}:
                byte_count += len(text)
            case _:
                run.exit_reason, run.crash_reason = ExitReason.CRASHED, "pytest's container stopped answering"
                break
        *lines, pending_text = (pending_text + text).split("\n")
        for line in lines:
            run.apply_event(line, plan.required)
        now = time.monotonic()
        run.seconds, event_time = now - start_time, now if lines else event_time
        if run.exit_reason:
            break
        if byte_count > MAX_EVENT_BYTES or len(pending_text) > MAX_LINE_BYTES:
            run.exit_reason, run.crash_reason = ExitReason.CRASHED, "pytest's report exceeded its size limit"
        elif exit_code is not None:
            cause = "was killed (limits.memory)" if exit_code == -9 else f"exited with status {exit_code}"
            run.exit_reason, run.crash_reason = ExitReason.CRASHED, f"pytest {cause}"
        elif run.seconds > plan.timeout or now - event_time > plan.test_timeout:
            run.exit_reason = ExitReason.TIMED_OUT
        elif now - message_time >= PROGRESS_INTERVAL_SECONDS:
            message_time = now
            test_count = sum(test.rpartition("_")[2] not in plan.sentinels for test in run.results)
            progress = f"{test_count} of {run.collected_count}" if run.collected_count else "collecting"
            on_message(f"Project tests: {progress}, {run.seconds:.0f} s")
    return run


def encode_plan(task: Task, files: Files, plan: RunPlan) -> dict[str, object]:
    # With no path argument, pytest reads `testpaths` from the project's configuration.
    arguments = sorted({*map(get_test_file, plan.selected)}) or task.project_tests
    local_modules = task.layout.get_top_level_names(files) - {*RESERVED_MODULES}
    return {
        "arguments": [] if arguments == ["."] else [f"./{path}" for path in arguments],
        "test_files": [path for path in task.project_tests if path.endswith(".py")],
        "selected": list(plan.selected),
        "deselected": list(plan.deselected),
        "sentinels": dict(plan.sentinels),
        "import_roots": [f"/work/{root}".rstrip("/") for root in task.layout.roots],
        "local_modules": [name for name in local_modules if not python_modules.is_standard_module(name)],
    }
