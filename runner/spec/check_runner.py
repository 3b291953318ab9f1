"""Runs checks on a project's files in a pool of lanes, and caches their results."""

import os
import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...kernel.evaluation.lane_pool import LanePool
from ...kernel.evaluation.static_gates import GateFailedError, StaticGateRun
from ...kernel.experiment.task import CandidateSide
from ...kernel.experiment.write_boundary import BoundaryError, WriteBoundary
from ...kernel.file_trees import Files, build_file_manifest, compute_file_changes, hash_text
from ...kernel.git.repository import Repo
from ...kernel.outcomes import Outcome, ScreeningResult
from ...kernel.promotion.promote import TRAILER
from ...sandbox.docker.job import FailureKind
from ...sandbox.docker.lane import Lane
from ...sandbox.docker.worktree import hash_directory
from ...sandbox.inside.judge.check_job import CheckFailure
from .checkout import Checkout
from .plans import Check, Command, is_test_path
from .project import find_nested_experiments
from .session import start_background_task

CHECK_STEP = "check"
TESTS_RAN_PATTERN = r"\b[1-9]\d* passed|\bRan [1-9]"
PYTEST_FILE_PATTERN = re.compile(r"(^|/)test_[^/]*\.py$|_test\.py$")
# Each row: a step of the mechanical stage, the file that enables it, a marker in that file, and the command.
PROJECT_CHECKS = (
    ("lint", "ruff.toml", "", "ruff check --no-cache ."),
    ("lint", "pyproject.toml", "[tool.ruff", "ruff check --no-cache ."),
    ("lint", "package.json", '"lint"', "npm run lint"),
    ("build", "package.json", '"build"', "npm run build"),
    ("build", "Cargo.toml", "", "cargo build --offline"),
    ("build", "go.mod", "", "go build ./..."),
    ("tests", "package.json", '"test"', "npm test"),
    ("tests", "Cargo.toml", "", "cargo test --offline"),
    ("tests", "go.mod", "", "go test ./..."),
)


@dataclass(frozen=True)
class CheckResult:
    """The result of one check.

    A proposer may read `failure_reason`, and `transcript` only for a project's own check.
    """

    check: Check
    passed: bool
    failure_reason: str = ""
    invalid_reason: str = ""  # why no code could pass it
    transcript: str = ""
    timed_out: bool = False  # it neither passed nor failed


class CheckRunner:
    def __init__(
        self,
        project: CandidateSide,
        lane_pool: LanePool,
        repo: Repo,
        run_directory: Path,
        head: str,
        withheld_paths: Sequence[str],
        requirements: Sequence[str],
        working_tree: Checkout | None,
    ) -> None:
        """`working_tree` is set if the files are not those of `head`."""
        self.working_tree, self.run_directory = working_tree, run_directory
        self.project, self.lane_pool, self.repo, self.requirements = project, lane_pool, repo, requirements
        self.head, self.files = head, project.files
        logged_paths = self.repo.read_git_records(
            "log", f"--grep=^{TRAILER}: ", "--format=", "--name-only", "--no-renames", head
        )
        self.proposer_paths = {*logged_paths}  # every path that a proposer has changed
        self._withheld_paths = {*withheld_paths}
        user_test_paths = [
            path for path in self.files if is_test_path(path) and path not in self.proposer_paths
        ]
        self._write_boundary = WriteBoundary(["**"], [*withheld_paths, *user_test_paths], ())
        self._parsed_hashes = {
            (path, text): hash_text(text)
            for path, text in self.files.items()
            if path not in self.proposer_paths
        }
        self._result_cache: dict[tuple[str, str], CheckResult] = {}

        self._source_directory, self._fixed_paths = project.staging_directory / "source", {*project.visible}

    @property
    def revision(self) -> str:
        """Identifies the code under evaluation."""
        return f"{self.head}+{hash_directory(self._source_directory)}" if self.working_tree else self.head

    def is_visible(self, path: str) -> bool:
        """Whether the candidate's container has this path, or would have if it had not been deleted."""
        if path in self.files or path in self._fixed_paths:
            return True
        is_withheld = path in self._withheld_paths or path.startswith(
            tuple(find_nested_experiments(self._withheld_paths))
        )
        return not is_withheld and self.project.boundary.allows_path(path)

    def read_file(self, path: str) -> bytes | None:
        """Return the content of a visible file or the target of a link, or None if the path is neither."""
        if path in self.files:
            return self.files[path].encode()
        if path not in self._fixed_paths:
            return None
        file = self._source_directory / path
        return os.fsencode(os.readlink(file)) if file.is_symlink() else file.read_bytes()

    def advance_head(self, commit: str, files: Files) -> None:
        """Move the head to `commit` after a promotion."""
        self.proposer_paths |= {*compute_file_changes(self.files, files)}
        self.head, self.files = commit, files

    def read_files_at(self, commit: str) -> Files:
        if commit == self.head:
            return self.files
        return {
            path: text
            for path, text in self.project.read_evolvable_files(self.repo, commit).items()
            if path not in self._withheld_paths
        }

    def validate_changes(self, before: Files, after: Files) -> None:
        """Raise BoundaryError for a forbidden change. A proposer may not change tests that the user wrote."""
        self.project.boundary.validate_changes(before, after)
        self._write_boundary.validate_changes(before, after)

    def run_static_gates(self, files: Files, base_files: Files | None = None) -> ScreeningResult:
        """Run the write boundary, on the changes from `base_files` or else the head, and the syntax gate."""

        def run_in_lane(lane: Lane) -> ScreeningResult:
            gate_run = StaticGateRun(self.project, lane, files)

            def run_gates() -> None:
                try:
                    self._write_boundary.validate_changes(
                        self.files if base_files is None else base_files, files
                    )
                except BoundaryError as error:
                    raise GateFailedError("write", str(error), Outcome.VALIDATION_FAILED) from None
                gate_run.run_static_checks(self._parsed_hashes)

            return gate_run.run_gates(run_gates)

        return self.lane_pool.run_in_lane(run_in_lane)

    def run_checks(
        self, files: Files, checks: Sequence[Check], *, validate: bool = False, ignore_cache: bool = False
    ) -> list[CheckResult]:
        """Run `checks` on `files`.

        Results are cached unless `ignore_cache` is set. `validate` first detects checks that no code could
        pass.
        """
        with self.run_in_background(files, checks, validate=validate, ignore_cache=validate or ignore_cache):
            manifest = build_file_manifest(files)
        return [replace(self._result_cache[manifest, check.hash], check=check) for check in checks]

    @contextmanager
    def run_in_background(
        self,
        files: Files,
        checks: Sequence[Check],
        *,
        follow_up_checks: Sequence[Check] = (),
        validate: bool = False,
        ignore_cache: bool = False,
    ) -> Iterator[None]:
        """Run `checks` across the lanes while the `with` block executes, each in a cleaned container.

        `follow_up_checks` run afterwards on any free lane, unless a check has failed.
        """
        manifest, lane_pool, has_failed = build_file_manifest(files), self.lane_pool, threading.Event()
        ordered_checks = [
            check
            for group in (checks, follow_up_checks)
            for check in sorted(group, key=_get_cost_key, reverse=True)
        ]
        pending_checks = deque(
            {
                check.hash: check
                for check in ordered_checks
                if ignore_cache or (manifest, check.hash) not in self._result_cache
            }.values()
        )
        primary_hashes = {check.hash for check in checks}

        def run_pending_checks() -> None:
            with suppress(IndexError):
                while (check := pending_checks.popleft()).hash in primary_hashes or not has_failed.is_set():
                    check_result = lane_pool.run_in_lane(
                        lambda lane: self._run_check(lane, files, check, validate)
                    )
                    self._result_cache[manifest, check.hash] = check_result
                    if not check_result.passed:
                        has_failed.set()

        try:
            futures = [
                start_background_task(run_pending_checks)
                for _ in range(min(lane_pool.lane_count, len(pending_checks)))
            ]
            yield
            for future in futures:
                future.result()
        finally:
            pending_checks.clear()  # after an interruption, no thread starts another check

    def passes_all(self, checks: Sequence[Check]) -> bool:
        """Return whether the head passes all `checks`. Stops at the first failure."""
        return all(self.run_checks(self.files, [check])[0].passed for check in checks)

    def get_passed_checks(self, checks: Sequence[Check]) -> list[Check]:
        """Return those of `checks` that have already passed on the head, without running any."""
        manifest = build_file_manifest(self.files)
        return [
            check
            for check in checks
            if (check_result := self._result_cache.get((manifest, check.hash))) and check_result.passed
        ]

    def create_empty_files(self, planned_paths: Sequence[str]) -> Files:
        """Return the project's files and `planned_paths`, all with empty contents."""
        files = dict.fromkeys(self.files, "")
        for path in planned_paths:
            with suppress(BoundaryError):
                self.project.boundary.validate_changes(files, files | {path: ""})
                files[path] = ""
        return files

    def get_project_checks(self, files: Files) -> list[Check]:
        """Return the project's lint, build and test checks.

        They can fail a step, but never verify a criterion.
        """
        manifest_paths = self._fixed_paths & {path for _, path, _, _ in PROJECT_CHECKS}
        files = {path: (self.read_file(path) or b"").decode(errors="replace") for path in manifest_paths} | {
            **files
        }
        commands = {
            command_line: (step, Command(run=command_line))
            for step, path, marker, command_line in PROJECT_CHECKS
            if path in files and marker in files[path]
        }
        if any(map(PYTEST_FILE_PATTERN.search, (*files, *self._fixed_paths))):
            command_line = "PYTHONPATH=src python -m pytest -q -p no:cacheprovider"
            commands[command_line] = "tests", Command(run=command_line, matches=TESTS_RAN_PATTERN)
        return [Check(name=step, commands=[command], origin="project") for step, command in commands.values()]

    def _run_check(self, lane: Lane, files: Files, check: Check, validate: bool) -> CheckResult:
        lane.write_files(files)
        commands = [command.model_dump() for command in check.commands]
        response = lane.send_judge_request({"op": "run_check", "commands": commands, "vet": validate})
        gate_run = StaticGateRun(self.project, lane, files)
        try:
            failure: CheckFailure | None = gate_run.read_response(CHECK_STEP, response)
        except GateFailedError as error:
            timed_out = error.kind is FailureKind.TIMEOUT
            failure_reason = "it ran past a limit of the sandbox"
            if timed_out:
                failure_reason = (
                    f"it timed out after {self.project.experiment.limits.seconds:g} s (limits.seconds)"
                )
            return CheckResult(
                check, False, failure_reason, "", f"{gate_run.result.output}{error}", timed_out
            )
        if failure is None:
            return CheckResult(check, True, transcript=gate_run.result.output)
        failure_reason = failure.get("miss", "")
        if failure.get("crashed_in") in files:
            failure_reason += f", after a {failure['crash']} of {failure['crashed_in']}"
        return CheckResult(check, False, failure_reason, failure.get("broken", ""), gate_run.result.output)


def _get_cost_key(check: Check) -> tuple[bool, int]:
    return check.origin == "project", len(check.commands)
