"""Decides whether a candidate passes a project's suite. This gate can only fail a candidate."""

import json
import random
import string
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ....sandbox.docker.worktree import Files
from ...experiment.project_test_layout import is_under
from ...experiment.task import Task
from ...file_trees import hash_text
from ..lane_pool import LanePool
from .baseline import BaselineStore, SuiteBaseline, SuiteSummary, find_failures
from .execution import (
    ExitReason,
    RunPlan,
    SuiteRun,
    SuiteTestResult,
    SuiteTestStatus,
    get_function_id,
    get_test_file,
    run_suite,
)

TIMEOUT_FACTOR, TIMEOUT_MARGIN_SECONDS = 5, 20
SENTINEL_COUNT = 10
MAX_ABORTED_TESTS = 20
MAX_NAMED_TESTS = 5
MAX_UNEXPLAINED_FAILURES = 2
CONFIRMATION_RUNS = 4

_RANDOM = random.SystemRandom()


@dataclass(frozen=True)
class SuiteFailure:
    reason: str  # names only tests of the baseline, so it may enter a prompt
    output: str = ""
    tests: Sequence[str] = ()  # empty unless a rerun of these tests can explain the failure
    timed_out: bool = False


class ProjectSuite:
    """Thread-safe after `measure_baseline`, which must be called first."""

    def __init__(
        self, task: Task, lane_pool: LanePool, store: BaselineStore, on_message: Callable[[str], None]
    ) -> None:
        self.lane_pool, self.on_message = lane_pool, on_message
        self.initial_program: Files = {}
        self._task, self._store = task, store
        self._baseline = SuiteBaseline({}, 0)
        self._regressions: dict[str, SuiteTestResult] = {}
        self._has_unused_measurement = False
        self._lock = threading.RLock()

    def measure_baseline(self, initial_program: Files, earlier_programs: Sequence[Files]) -> None:
        """Enforce the tests that `initial_program` passes, and those that it broke since `earlier_programs`."""
        self.initial_program = initial_program
        stored = self._store.load_baseline(_hash_program(initial_program))
        self._baseline = stored or self._measure_program(initial_program)
        self._has_unused_measurement, self._regressions = not stored, {}
        results = self._baseline.results
        # A directory or file that cannot be collected has its path as its ID, and the whole suite has "".
        not_passing = {
            test or "." for test, result in results.items() if result.status is not SuiteTestStatus.PASSED
        }
        not_passing -= self._baseline.flaky
        uncollected = [test for test in not_passing if "::" not in test]
        for files in earlier_programs:
            if not_passing and files and files != initial_program:
                earlier = self._store.load_baseline(_hash_program(files)) or self._measure_program(files)
                self._regressions |= {
                    test: result
                    for test, result in earlier.get_passing().items()
                    if test in not_passing
                    or (test not in results and is_under(get_test_file(test), uncollected))
                }
                if self._regressions:
                    self._baseline.seconds = max(self._baseline.seconds, earlier.seconds)
        self._store.save_summary(self.get_summary())

    @property
    def seconds(self) -> float:
        """The suite's measured duration on the initial program."""
        return self._baseline.seconds

    def get_enforced(self) -> dict[str, SuiteTestResult]:
        with self._lock:
            return self._baseline.get_passing() | self._regressions

    def get_summary(self) -> SuiteSummary:
        with self._lock:
            enforced = self.get_enforced()
            excluded = [
                exclusion for exclusion in self._baseline.get_exclusions() if exclusion.test not in enforced
            ]
        return SuiteSummary(len(enforced), excluded)

    def find_failure(self, files: Files, confirmation_runs: int) -> SuiteFailure | None:
        """Return None if a full run passes.

        Otherwise return the failure, unless reruns show that the test is flaky. With `confirmation_runs=0`,
        nothing is rerun.
        """
        if files == self.initial_program and self._has_unused_measurement and not self._regressions:
            self._has_unused_measurement = False
            return None
        if not confirmation_runs:
            return self._run_enforced(files)
        unexplained_count, is_timeout_rechecked = 0, False
        while failure := self._run_enforced(files):
            enforced_count = len(self.get_enforced())
            if failure.timed_out and not is_timeout_rechecked:
                is_timeout_rechecked, previous_timeout = True, self._get_timeout()
                self._remeasure_baseline()
                if self._get_timeout() > 1.5 * previous_timeout or files == self.initial_program:
                    continue
            if not failure.tests or self._regressions.keys() & failure.tests:
                return failure
            if files == self.initial_program:
                self._exclude_flaky(failure.tests)
            elif self._is_reproducible(files, failure.tests[:MAX_NAMED_TESTS], confirmation_runs):
                return failure
            elif len(self.get_enforced()) == enforced_count:
                self._remeasure_baseline()
            unexplained_count += len(self.get_enforced()) == enforced_count
            if unexplained_count >= MAX_UNEXPLAINED_FAILURES:
                return failure
        return None

    def _get_timeout(self) -> float:
        return TIMEOUT_FACTOR * self._baseline.seconds + TIMEOUT_MARGIN_SECONDS

    def _run_suite(self, files: Files, plan: RunPlan) -> SuiteRun:
        return self.lane_pool.run_in_lane(
            lambda lane: run_suite(lane, self._task, files, plan, self.on_message)
        )

    def _run_to_completion(self, files: Files, aborted: Mapping[str, SuiteTestResult]) -> SuiteBaseline:
        """Run every test but the `aborted` ones, and resume after a test that crashes pytest or hangs."""
        baseline, test_timeout = SuiteBaseline(dict(aborted), 0), self._task.experiment.limits.seconds
        for _ in range(MAX_ABORTED_TESTS):
            run = self._run_suite(
                files, RunPlan(deselected=list(baseline.results), test_timeout=test_timeout)
            )
            baseline.results |= run.results
            baseline.seconds += run.seconds
            if run.exit_reason is ExitReason.FINISHED:
                break
            timed_out = run.exit_reason is ExitReason.TIMED_OUT
            cause = f"timed out after {test_timeout:g} s (limits.seconds)" if timed_out else run.crash_reason
            baseline.results[run.running_test] = SuiteTestResult(SuiteTestStatus.ABORTED, cause)
            baseline.seconds -= test_timeout * timed_out
            if not run.running_test:
                break
        else:
            cause = f"the tests after the first {MAX_ABORTED_TESTS} that crash or hang were not run"
            baseline.results[""] = SuiteTestResult(SuiteTestStatus.ABORTED, cause)
        return baseline

    def _measure_program(self, files: Files) -> SuiteBaseline:
        self.on_message("Running the project's tests in the sandbox, to record which ones pass.")
        baseline = self._run_to_completion(files, {})
        failed = [
            test for test, result in baseline.results.items() if result.status is SuiteTestStatus.FAILED
        ]
        if failed := [test for test in failed if "::" in test]:
            plan = RunPlan({*map(get_function_id, failed)}, _get_aborted(baseline))
            rerun = self._run_suite(files, replace(plan, test_timeout=self._task.experiment.limits.seconds))
            passed = {
                test for test, result in rerun.results.items() if result.status is SuiteTestStatus.PASSED
            }
            baseline.flaky = passed.intersection(failed)
        if "" not in baseline.results:  # a failure of the whole suite may be transient
            self._store.save_baseline(_hash_program(files), baseline)
        return baseline

    def _remeasure_baseline(self) -> None:
        """Rerun the initial program under the current machine load, to detect flaky or slower tests."""
        current = self._run_to_completion(self.initial_program, _get_aborted(self._baseline))
        if "" not in current.results:
            self._baseline.seconds = max(self._baseline.seconds, current.seconds)
            self._exclude_flaky(find_failures(self._baseline.get_passing(), current.results))

    def _exclude_flaky(self, tests: Collection[str]) -> None:
        with self._lock:
            # An earlier controller of this run may have stored flaky tests since this process was forked.
            stored = self._store.load_baseline(_hash_program(self.initial_program)) or self._baseline
            self._baseline.flaky = self._baseline.flaky | stored.flaky | {*tests}
            self._store.save_baseline(_hash_program(self.initial_program), self._baseline)
            self._store.save_summary(self.get_summary())

    def _is_reproducible(self, files: Files, tests: Sequence[str], run_count: int) -> bool:
        """Whether one of `tests`, run alone, fails again on `files` and never on the initial program."""
        expected = {test: self._baseline.results[test] for test in tests}
        plan = RunPlan(
            {*map(get_function_id, tests)}, _get_aborted(self._baseline), timeout=self._get_timeout()
        )

        def run_alone(program: Files) -> set[str]:
            return {
                *find_failures(expected, self._omit_other_tests(self._run_suite(program, plan), expected))
            }

        initial_failures = [run_alone(self.initial_program) for _ in range(run_count)]
        unstable = set.union(*initial_failures)
        # A test that always fails alone may only depend on the tests before it.
        if flaky := unstable - set.intersection(*initial_failures):
            self._exclude_flaky(flaky)
        return unstable != {*tests} and any(run_alone(files) - unstable for _ in range(run_count))

    def _omit_other_tests(self, run: SuiteRun, expected: Collection[str]) -> dict[str, SuiteTestResult]:
        """A known test outside `expected` must not count as a new parameter ID of its function."""
        known = self._baseline.results
        return {test: result for test, result in run.results.items() if test in expected or test not in known}

    def _run_enforced(self, files: Files) -> SuiteFailure | None:
        if not (enforced := self.get_enforced()):
            return None
        function_ids = list({*map(get_function_id, enforced)})
        sentinels = {
            "".join(_RANDOM.choices(string.ascii_lowercase, k=10)): _RANDOM.choice(function_ids)
            for _ in range(SENTINEL_COUNT)
        }
        deselected = _get_aborted(self._baseline).keys() - enforced.keys()
        timeout = self._get_timeout()
        run = self._run_suite(files, RunPlan((), deselected, sentinels, enforced, timeout))
        running = [run.running_test] if run.running_test in enforced else []
        location = "".join(f" in {get_function_id(test)}" for test in running)
        if run.exit_reason is ExitReason.TIMED_OUT:
            measured = f"the initial program takes {self.seconds:.1f} s"
            reason = f"the project tests timed out after {timeout:.0f} s{location}; {measured}"
            return SuiteFailure(reason, timed_out=True)
        if run.exit_reason is ExitReason.CRASHED:
            return SuiteFailure(
                f"the project tests did not finish: {run.crash_reason}{location}", "", running
            )
        failures = find_failures(enforced, self._omit_other_tests(run, enforced))
        if run.exit_reason is ExitReason.STOPPED:
            failures = [test for test in failures if test in run.results]
        if failures:
            return _describe_failures(failures, run)
        not_passing = [
            test for test, result in run.results.items() if result.status is not SuiteTestStatus.PASSED
        ]
        if sentinels.keys() - {test.rpartition("_")[2] for test in not_passing}:
            return SuiteFailure("the project tests' report is forged: a sentinel test did not fail")
        return None


def _describe_failures(tests: Sequence[str], run: SuiteRun) -> SuiteFailure:
    def describe_test(test: str) -> str:
        status = run.results[test].status if test in run.results else "did not run"
        return (
            f"{get_function_id(test)} ({'doctest changed' if status is SuiteTestStatus.PASSED else status})"
        )

    named_tests = tests[:MAX_NAMED_TESTS]
    sources = dict.fromkeys([*named_tests, *map(get_test_file, named_tests), ""])
    output = "\n\n".join(f"{test}\n{run.tracebacks[test]}" for test in sources if test in run.tracebacks)
    names = ", ".join(dict.fromkeys(map(describe_test, named_tests)))
    return SuiteFailure(f"project tests that the initial program passes did not pass: {names}", output, tests)


def _get_aborted(baseline: SuiteBaseline) -> dict[str, SuiteTestResult]:
    return {
        test: result for test, result in baseline.results.items() if result.status is SuiteTestStatus.ABORTED
    }


def _hash_program(files: Files) -> str:
    return hash_text(json.dumps(dict(files), sort_keys=True))[:16]
