"""Runs an agent's command in a lane's candidate container. Every reply from that container is untrusted."""

import base64
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....kernel.file_trees import Files
from ....sandbox.docker.lane import Lane, Request
from ....sandbox.docker.worktree import INVALID_PATH_ERRNOS
from ....sandbox.inside.candidate.command_job import SCRATCH_DIRECTORY
from .files import WorkspaceError, get_scratch_name

MAX_POLL_SECONDS = 1.0
_MALFORMED_REPLY_MESSAGE = "The command interfered with the process that reports its result."


@dataclass(frozen=True)
class CommandRequest:
    command: str | Sequence[str]  # a command line, or the arguments of a program
    stdin: str
    timeout_seconds: float
    max_output_bytes: int
    import_roots: Sequence[str]
    scratch_files: Mapping[str, str]  # base64 contents, by name


@dataclass(frozen=True)
class CommandResult:
    exit_code: int | None  # None after a timeout, and negative after a signal
    seconds: float
    output: str
    scratch_files: Mapping[str, str]
    dropped_names: Sequence[str]  # the scratch files that exceeded the limits


def run_command(lane: Lane, files: Files, request: CommandRequest, reply_timeout: float) -> CommandResult:
    """Run the command beside `files`, and then have the container cleaned.

    `reply_timeout` is the lane's timeout for one reply, which may be shorter than the command's. Raises
    WorkspaceError if the command cannot start or breaks its job.
    """
    try:
        lane.write_files(files)
    except OSError as error:
        if error.errno not in INVALID_PATH_ERRNOS:
            raise
        raise WorkspaceError(f"A file cannot be written: {error.strerror}.") from None
    try:
        parameters = {key: value for key, value in vars(request).items() if key != "timeout_seconds"}
        _send_request(lane, {"op": "start_command", **parameters})
        exit_code: int | None = None
        start_time, seconds = time.monotonic(), 0.0
        while exit_code is None and seconds < request.timeout_seconds:
            poll_seconds = min(MAX_POLL_SECONDS, reply_timeout / 4, request.timeout_seconds - seconds)
            reply = _send_request(lane, {"op": "wait_for_command", "seconds": poll_seconds})
            exit_code = reply if type(reply) is int and abs(reply) < 256 else None
            seconds = time.monotonic() - start_time
        match _send_request(lane, {"op": "finish_command"}):
            case {"output": str(output), "scratch_files": dict(scratch_files), "dropped_names": list(names)}:
                return CommandResult(
                    exit_code,
                    seconds,
                    output,
                    _validate_scratch_files(scratch_files),
                    [name for name in names if isinstance(name, str)],
                )
        raise WorkspaceError(_MALFORMED_REPLY_MESSAGE)
    finally:
        lane.stop_jobs()


def _send_request(lane: Lane, request: Request) -> Any:
    response = lane.send_candidate_request(request)
    if response.error is not None:
        raise WorkspaceError(f"The command failed: {response.error}")
    return response.value


def _validate_scratch_files(scratch_files: dict[str, Any]) -> dict[str, str]:
    """Return the files that have a valid name."""
    try:
        return {
            name: base64.b64encode(base64.b64decode(content)).decode()
            for name, content in scratch_files.items()
            if name and get_scratch_name(f"{SCRATCH_DIRECTORY}/{name}") == name
        }
    except (TypeError, ValueError):
        raise WorkspaceError(_MALFORMED_REPLY_MESSAGE) from None
