"""The gates that need no judge: write, syntax and policy."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from ...sandbox.docker.job import FailureKind
from ...sandbox.docker.lane import JobResponse, Lane, Request
from ...sandbox.docker.worktree import INVALID_PATH_ERRNOS, Files
from ..experiment import python_modules
from ..experiment.task import CandidateSide
from ..experiment.write_boundary import BoundaryError
from ..outcomes import Outcome, ScreeningResult

MAX_OUTPUT_LENGTH = 16_000
CONFIG_KEY_BY_ERROR_TEXT = {
    "MemoryError": "limits.memory",
    "No space left on device": "limits.scratch",
    "Resource temporarily unavailable": "limits.pids",
    "can't start new thread": "limits.pids",
    "No module named": "requirements",
}


class GateFailedError(Exception):
    """`kind` is set if a job failed, and None if the gate rejected a job's result."""

    def __init__(
        self,
        step: str,
        reason: str,
        outcome: Outcome = Outcome.VERIFICATION_FAILED,
        kind: FailureKind | None = None,
    ) -> None:
        super().__init__(reason)
        self.step, self.outcome, self.kind = step, outcome, kind


class StaticGateRun:
    """Evaluates one candidate in one lane on the gates that need no judge: write, syntax and policy."""

    def __init__(self, candidate_side: CandidateSide, lane: Lane, files: Files, side: int = 0) -> None:
        self._candidate_side = candidate_side
        self.lane, self.files, self.side = lane, files, side
        self.result = ScreeningResult()

    def run_gates(self, run_steps: Callable[[], None]) -> ScreeningResult:
        try:
            self._write_files()
            run_steps()
        except GateFailedError as failure:
            result = self.result
            result.outcome, result.failed_at, result.reason = failure.outcome, failure.step, str(failure)
            result.gates[failure.step], result.score = "failed", None
        self.lane.stop_jobs()
        return self.result

    def run_static_checks(self, fingerprint_cache: dict[tuple[str, str], str]) -> str:
        """Run the syntax and policy gates, and return the candidate's fingerprint.

        Files in the fingerprint cache are skipped, and files that pass are added to it.
        """
        imports = self._get_import_rules()
        unchecked_files = {
            path: self._get_allowed_imports(path, imports)
            for path in self.files
            if (path, self.files[path]) not in fingerprint_cache
        }
        if unchecked_files:
            report = self._send_candidate_request(
                "syntax", {"op": "check", "files": unchecked_files, "local": self._get_local_modules()}
            )
            if "gate" in report:
                self.result.gates["syntax"] = "passed"
                raise GateFailedError(report["gate"], report["reason"])
            fingerprint_cache |= {
                (path, self.files[path]): fingerprint for path, fingerprint in report["fingerprints"].items()
            }
        file_fingerprints = [
            (path, fingerprint_cache[path, text]) for path, text in sorted(self.files.items())
        ]
        self.result.gates |= {"syntax": "passed", "policy": "none" if imports is None else "passed"}
        self.result.fingerprint = hashlib.sha256(json.dumps(file_fingerprints).encode()).hexdigest()[:32]
        return self.result.fingerprint

    def read_response(self, step: str, response: JobResponse) -> Any:
        """Add the job's output to `result`, and return its value or raise GateFailedError."""
        self._append_output(response.output)
        if response.error is not None:
            config_keys = [
                key for fragment, key in CONFIG_KEY_BY_ERROR_TEXT.items() if fragment in response.error
            ]
            reason = response.error + (f" (see {config_keys[0]})" if config_keys else "")
            raise GateFailedError(step, reason, kind=response.failure_kind)
        return response.value

    def _check_write(self) -> None:
        self._candidate_side.boundary.validate_changes(self._candidate_side.files, self.files)

    def _write_files(self) -> None:
        try:
            self._check_write()
            self.lane.write_files(self.files, self.side)
        except BoundaryError as error:
            raise GateFailedError("write", str(error), Outcome.VALIDATION_FAILED) from None
        except OSError as error:
            if error.errno not in INVALID_PATH_ERRNOS:
                raise
            raise GateFailedError(
                "write", f"a file cannot be written: {error.strerror}", Outcome.WRITE_FAILED
            ) from None
        self.result.gates["write"] = "passed"

    def _get_import_rules(self) -> Sequence[str] | None:
        """Return the modules that the candidate may import, or None for any."""
        return None

    def _get_local_modules(self) -> list[str]:
        return []

    def _get_allowed_imports(self, path: str, imports: Sequence[str] | None) -> list[str] | None:
        if imports is None:
            return None
        imported_names = {name.partition(".")[0] for name in python_modules.find_imports(self.files[path])}
        local_names = imported_names.intersection(self._get_local_modules())
        return [*imports, *local_names, *(["pytest", "unittest"] if python_modules.is_test(path) else [])]

    def _send_candidate_request(self, step: str, request: Request) -> Any:
        response = self.lane.send_candidate_request(request, self.side)
        return self.read_response(step, response) if response.error else response.value

    def _append_output(self, output: str) -> None:
        if output:
            self.result.output = f"{self.result.output}{output.rstrip()}\n"[-MAX_OUTPUT_LENGTH:]
