"""A lane: one judge container, plus one container and worktree for each side (candidate) that it evaluates."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ..errors import ContainerLostError
from ..inside.runtime import frames
from .confinement import require_confined
from .container import Container, ContainerSpec, ran_out_of_memory
from .job import DisconnectedError, FailureKind, JobFailedError, PeerFailedError, SandboxJob, TimedOutError
from .judge_session import JudgeSession
from .worktree import Files, Worktree

Request = dict[str, Any]
REFERENCE_SIDE = -1  # in a lane that has a reference, it is the last side
_CANDIDATE_DISCONNECTED = JobFailedError(FailureKind.TERMINATED, "the candidate hung up")


@dataclass(frozen=True)
class JobResponse:
    value: Any = None
    error: str | None = None
    output: str = ""  # stdout and stderr, for display to the user
    failure_kind: FailureKind | None = None  # set whenever `error` is
    profile_reports: Sequence[Any] = ()  # untrusted; one for each of the candidate's jobs that was profiled
    candidate_output: str = ""  # the part of `output` that the candidate's own container wrote

    @classmethod
    def from_failure(cls, failure: JobFailedError, output: str, candidate_output: str) -> "JobResponse":
        return cls(None, str(failure), output, failure.kind, candidate_output=candidate_output)


@dataclass(frozen=True)
class LaneSpec:
    candidate: ContainerSpec
    judge: ContainerSpec | None
    timeout_seconds: float
    executable_paths: frozenset[str] = frozenset()
    has_reference: bool = False


class Lane(Protocol):
    """Not thread-safe. After a `ContainerLostError`, call `discard_containers` and restart from `write_files`."""

    def write_files(self, files: Files, side: int = 0) -> None:
        """Write a candidate's `files` into the worktree of `side`."""

    def send_candidate_request(self, request: Request, side: int = 0) -> JobResponse:
        """Send `request` to the job of `side`, forking one if none is running. An error ends the job."""

    def send_judge_request(
        self, request: Request, side: int = 0, timeout: float | None = None
    ) -> JobResponse:
        """Connect the job of `side` to a new judge job, run `request`, and end both.

        `timeout` overrides the lane's timeout. If `request["load"]` is set, the judge may start new jobs for
        `side` and for the reference, and each gets that request first.
        """

    def stop_jobs(self) -> None:
        """End all running jobs."""

    def discard_containers(self) -> None:
        """Close the containers. The next job starts new ones."""

    def start(self) -> None:
        """Start the containers before their first job."""


class LocalLane:
    def __init__(self, spec: LaneSpec, directories: Sequence[Path], run_directory: Path) -> None:
        self.spec = spec
        self.run_directory = run_directory
        self.worktrees = [Worktree(directory, spec.executable_paths) for directory in directories]
        self._specs = [
            replace(spec.candidate, mounts=(*spec.candidate.mounts, (directory, "/work")))
            for directory in directories
        ]
        self._specs += [spec.judge] if spec.judge else []
        self._containers: dict[int, Container] = {}
        self._jobs: dict[int, SandboxJob] = {}

    def start(self) -> None:
        def start_container(index: int) -> None:
            container = Container.start(self._specs[index], self.run_directory)
            require_confined(container, self._specs[index], self.run_directory)
            self._containers[index] = container

        missing_indices = [
            i for i in range(len(self._specs)) if i not in self._containers or self._containers[i].is_closed
        ]
        with ThreadPoolExecutor() as executor:
            list(executor.map(start_container, missing_indices))

    def write_files(self, files: Files, side: int = 0) -> None:
        self.stop_jobs()
        self.worktrees[side].write_files(files)

    def send_candidate_request(self, request: Request, side: int = 0) -> JobResponse:
        return self._run_with_oom_detection(self._run_candidate_request, request, side)

    def send_judge_request(
        self, request: Request, side: int = 0, timeout: float | None = None
    ) -> JobResponse:
        return self._run_with_oom_detection(
            partial(self._run_judge_request, timeout=timeout or self.spec.timeout_seconds), request, side
        )

    def stop_jobs(self) -> None:
        while self._jobs:
            # The responses have arrived, and the next job starts a new container.
            with contextlib.suppress(ContainerLostError):
                self._end_jobs()

    def discard_containers(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].close_descriptors()
        for container in self._containers.values():
            container.close()

    def send_to_process(self, sock: socket.socket) -> None:
        """Send a copy of this lane to another process. Only one of the two may use it afterwards."""
        self.stop_jobs()
        containers = {
            index: container for index, container in self._containers.items() if not container.is_closed
        }
        message = {
            "worktrees": {str(worktree.directory): worktree.candidate_files for worktree in self.worktrees},
            "boxes": [(index, container.container_id) for index, container in containers.items()],
        }
        frames.send_message(sock, message, [container.control.fileno() for container in containers.values()])

    @classmethod
    def receive_from_process(cls, sock: socket.socket, spec: LaneSpec, run_directory: Path) -> "LocalLane":
        message, descriptors = frames.receive_message(sock)
        lane = cls(spec, [Path(directory) for directory in message["worktrees"]], run_directory)
        for worktree, candidate_files in zip(lane.worktrees, message["worktrees"].values(), strict=True):
            worktree.candidate_files = candidate_files
        for (index, container_id), descriptor in zip(message["boxes"], descriptors, strict=True):
            os.set_inheritable(descriptor, False)
            lane._containers[index] = Container(container_id, socket.socket(fileno=descriptor))
        return lane

    def _end_jobs(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].terminate()

    def _run_with_oom_detection(
        self, step: Callable[[Request, int], JobResponse], request: Request, side: int
    ) -> JobResponse:
        """Run `step`.

        A lost container is a sandbox error, unless an OOM kill shows that the candidate caused it.
        """
        start_time = self._jobs[side].start_time if side in self._jobs else time.time()
        try:
            return step(request, side)
        except ContainerLostError:
            self.discard_containers()
            if side in self._containers and ran_out_of_memory(
                self._containers[side].container_id, start_time
            ):
                message = "the candidate's container ran out of memory (limits.memory)"
                return JobResponse(error=message, failure_kind=FailureKind.OUT_OF_MEMORY)
            raise

    def _run_candidate_request(self, request: Request, side: int) -> JobResponse:
        job = self._get_or_start_job(side)
        deadline = time.monotonic() + self.spec.timeout_seconds
        try:
            return JobResponse(
                job.run_request(request, deadline), None, job.output, candidate_output=job.output
            )
        except DisconnectedError:
            failure = job.get_exit_reason() or _CANDIDATE_DISCONNECTED
        except TimedOutError as error:
            failure = _explain_timeout(error, job)
        except JobFailedError as error:
            failure = error
        self._end_jobs()
        return JobResponse.from_failure(failure, job.output, job.output)

    def _run_judge_request(self, request: Request, side: int, timeout: float) -> JobResponse:
        sides = {"candidate": side} | (
            {"reference": len(self.worktrees) - 1} if self.spec.has_reference else {}
        )

        def start_job(role: str) -> SandboxJob:
            self._jobs.pop(sides[role], None)
            return self._get_or_start_job(sides[role], role)

        candidate, judge = self._get_or_start_job(side), self._get_or_start_job(len(self.worktrees), "judge")
        session = JudgeSession(judge, candidate, start_job, sides.keys(), time.monotonic() + timeout)
        value = failure = None
        try:
            value = session.run_request(request)
        except (DisconnectedError, ConnectionError):
            failure = (
                judge.get_exit_reason() or session.candidate.get_exit_reason() or _CANDIDATE_DISCONNECTED
            )
        except TimedOutError as error:
            failure = _explain_timeout(error, session.candidate)
        except PeerFailedError as error:
            failure = session.candidate.get_exit_reason() or error
        except JobFailedError as error:
            failure = error
        self._end_jobs()
        output, candidate_output = session.format_output(), session.get_output("candidate")
        if failure:
            return JobResponse.from_failure(failure, output, candidate_output)
        return JobResponse(
            value, None, output, profile_reports=session.profile_reports, candidate_output=candidate_output
        )

    def _get_or_start_job(self, index: int, role: str = "candidate") -> SandboxJob:
        if index not in self._jobs:
            if index not in self._containers or self._containers[index].is_closed:
                self.start()
            self._jobs[index] = SandboxJob(self._containers[index], role)
        return self._jobs[index]


def _explain_timeout(timeout: TimedOutError, job: SandboxJob) -> JobFailedError:
    """End `job` and return the failure.

    It may have exited before the deadline while a child process kept its socket open.
    """
    return JobFailedError(FailureKind.TIMEOUT, str(job.get_exit_reason(wait_for_exit=False) or timeout))
