"""`evolve` for callers in other programs.

The launcher forks, installs signal handlers and changes the working directory, so it runs in an isolated
child process. The child writes one JSON line per event, and a final line with the run's exit status.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Required, TypedDict

from ...kernel.errors import HoldoutDirectoryError, HostError, HostIOError, UsageError
from .. import exit_statuses, isolated
from ..process import interrupts
from ..reporting.status import Status, status

CHILD_PROGRAM = "from ratchet.runner.api.run_evolution import run_child_process; run_child_process()"


class Event(TypedDict, total=False):
    """A progress event. Its keys depend on `event`, and the Python API reference lists them."""

    event: Required[Literal["note", "start", "progress", "generation"]]
    text: str
    branch: str
    seed: int
    generation: int
    generations: int
    candidates: int
    score: float  # the champion's, on the public cases
    unit: Literal["score", "speedup"]  # `judge.unit`
    usd: float | None
    upper_bound_usd: float | None
    tokens: int
    layer: str
    outcome: str
    reason: str
    commit: str | None
    pid: int


def evolve(
    folder: str | Path,
    *,
    generations: int | None = None,
    candidates: int | None = None,
    model: str | None = None,
    proposer: Literal["auto", "single", "agent"] | None = None,
    seed: int | None = None,
    on_event: Callable[[Event], object] = lambda _: None,
) -> Status:
    """Run or resume the evolution up to a total of `generations`.

    The run is stopped before this call returns or raises.
    """
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**63):
        raise UsageError("The seed must be a whole number from 0 to 2**63 - 1.")
    folder = Path(folder).absolute()
    options = {
        "generations": generations,
        "candidates": candidates,
        "model": model,
        "proposer": proposer,
        "seed": seed,
    }
    run_evolution(folder, options, on_event)
    return status(folder)


def run_evolution(directory: Path, options: dict[str, Any], on_event: Callable[[Event], object]) -> int:
    """Return the exit status DONE or INTERRUPTED, or raise the run's error."""
    return run_launcher_process(CHILD_PROGRAM, directory, options, on_event)[0]


def run_launcher_process(
    program: str, directory: Path, options: dict[str, Any], on_event: Callable[[Any], object]
) -> tuple[int, str]:
    """Run `program`, which calls `serve_launcher`. Return its exit status and stop message, or raise its error."""
    end_event = None
    with subprocess.Popen(
        [*isolated.build_command(program), str(os.getpid()), directory],
        stdin=subprocess.PIPE,  # `options` may hold files that are too large for a command line
        stdout=subprocess.PIPE,
        start_new_session=True,  # only the caller receives Ctrl-C, and decides how to handle it
    ) as child:
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError):  # the child has died, which is reported below
                child.stdin.write(f"{json.dumps(options)}\n".encode())
                child.stdin.flush()
            for line in child.stdout:
                event = json.loads(line)
                if event["event"] == "end":
                    end_event = event
                else:
                    on_event(event)
        finally:
            _stop_child(child)
    if not end_event:
        raise HostError(f"The run died with status {child.returncode}. Repeat the call to resume.")
    if end_event["status"] in (exit_statuses.DONE, exit_statuses.INTERRUPTED):
        return end_event["status"], end_event["reason"]
    if end_event["status"] == exit_statuses.USAGE:
        raise (HoldoutDirectoryError if end_event["may_name_holdout_file"] else UsageError)(
            end_event["reason"]
        )
    raise (HostIOError if end_event["may_name_holdout_file"] else HostError)(end_event["reason"])


def _stop_child(child: subprocess.Popen[bytes]) -> None:
    """Terminate `child` and wait for its cleanup, ignoring any further KeyboardInterrupt."""
    while child.poll() is None:
        with suppress(KeyboardInterrupt):
            child.terminate()
            child.communicate()


def run_child_process() -> None:
    from ..process.launcher import RunOptions, launch_run

    serve_launcher(
        lambda directory, options, on_event: launch_run(directory, RunOptions(**options), on_event)
    )


def serve_launcher(launch: Callable[[Path, dict[str, Any], Callable[[Any], None]], tuple[int, str]]) -> None:
    """The body of the child process. `launch` takes the directory, the options and an event callback."""
    from ..process.supervisor import PR_SET_PDEATHSIG

    parent_pid, directory = sys.argv[1:]
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    if os.getppid() != int(parent_pid):
        return
    event_descriptor = os.dup(1)
    os.dup2(2, 1)  # a library's output must not be parsed as an event

    def send_event(event: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # the caller has exited, and SIGTERM is pending
            os.write(event_descriptor, f"{json.dumps(event)}\n".encode())

    may_name_holdout_file = False
    try:
        exit_status, reason = launch(Path(directory), json.loads(sys.stdin.readline()), send_event)
    except KeyboardInterrupt:
        exit_status, reason = exit_statuses.INTERRUPTED, "interrupted"
    except exit_statuses.EXPECTED_ERRORS as error:
        exit_status, reason = exit_statuses.describe_error(error)
        may_name_holdout_file = exit_statuses.may_name_holdout_file(error)
    interrupts.ignore_signals()
    send_event(
        {
            "event": "end",
            "status": exit_status,
            "reason": reason,
            "may_name_holdout_file": may_name_holdout_file,
        }
    )
