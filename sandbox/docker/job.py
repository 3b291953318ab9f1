"""The host side of one forked process in a container. All data that it sends is untrusted."""

import contextlib
import json
import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from ..errors import SandboxError
from ..inside.runtime import frames
from .container import Container, JobReport

MAX_REPLY_BYTES = 8 << 20
MAX_PARTS = 250_000  # in a candidate's reply: `[],` is 3 bytes there, and 64 once parsed
MAX_OUTPUT_BYTES = 8000
TRUNCATION_MARKER = "[earlier output was cut]\n"


class FailureKind(StrEnum):
    """How a job failed. A lost container is no failure of a job: it raises ContainerLostError."""

    EXCEPTION = "exception"  # the requested operation raised
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    TERMINATED = "terminated"  # the process exited, crashed or closed its socket without a reply
    PROTOCOL_ERROR = "protocol_error"  # a reply was malformed or too large


class JobFailedError(Exception):
    """The code in the job failed. This is not a sandbox error."""

    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class DisconnectedError(JobFailedError):
    """The job closed its socket. `SandboxJob.get_exit_reason` returns the cause."""

    def __init__(self) -> None:
        super().__init__(FailureKind.TERMINATED, "the job hung up")


class TimedOutError(JobFailedError):
    def __init__(self) -> None:
        super().__init__(FailureKind.TIMEOUT, "timed out (limits.seconds)")


class PeerFailedError(JobFailedError):
    """The job reports that its peer disconnected or violated the protocol."""

    def __init__(self, message: str) -> None:
        super().__init__(FailureKind.PROTOCOL_ERROR, message)


class ProgramRequest(NamedTuple):
    """A judge's request for an operation on the candidate or the reference, in place of its response."""

    operation: str
    role: str


class SandboxJob:
    def __init__(self, container: Container, role: str) -> None:
        self.container = container
        self.role = role
        self.start_time = time.time()
        self.profile_request: dict[str, Any] | None = None  # set if the job runs under the profiler
        self.busy_seconds = 0.0  # spent on the host's requests
        self.channel, remote_socket = socket.socketpair()
        self._output_descriptor, output_writer = os.pipe()
        os.set_blocking(self._output_descriptor, False)
        self._is_truncated = False
        self._output_tail = b""
        self._has_ended = False
        try:
            container.start_job(remote_socket.fileno(), output_writer)
        except SandboxError:
            self.close_descriptors()
            raise
        finally:
            remote_socket.close()
            os.close(output_writer)

    @property
    def output(self) -> str:
        """The last `MAX_OUTPUT_BYTES` of the job's stdout and stderr."""
        return TRUNCATION_MARKER * self._is_truncated + self._output_tail.decode(errors="replace")

    def run_request(self, request: dict[str, Any], deadline: float) -> Any:
        start_time = time.monotonic()
        if request["op"] == "profile":
            self.profile_request = request
        self.send_request(request, deadline)
        value = self.receive_response(deadline)
        self.busy_seconds += time.monotonic() - start_time
        return value

    def send_request(self, request: dict[str, Any], deadline: float) -> None:
        pending = memoryview(frames.encode_message(request))
        while pending:
            try:
                pending = pending[self.channel.send(pending, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                self._wait_for_event(select.POLLOUT, deadline, ())
            except ConnectionError:
                raise DisconnectedError from None

    def receive_response(self, deadline: float, peer_jobs: Sequence["SandboxJob"] = ()) -> Any:
        """Return the value of the next response.

        While waiting, drain the output of this job and of `peer_jobs`.
        """
        data = bytearray()
        expected_size = frames.HEADER.size
        while len(data) < expected_size:
            self._wait_for_event(select.POLLIN, deadline, peer_jobs)
            try:
                chunk = self.channel.recv(1 << 16)
            except ConnectionError:
                chunk = b""
            if not chunk:
                raise DisconnectedError
            data += chunk
            if len(data) >= frames.HEADER.size:
                expected_size = frames.HEADER.size + frames.HEADER.unpack_from(data)[0]
            if expected_size > MAX_REPLY_BYTES:
                raise JobFailedError(
                    FailureKind.PROTOCOL_ERROR,
                    f"the {self.role} sent a malformed reply, or one over {MAX_REPLY_BYTES >> 20} MB",
                )
        if self.role != "judge" and sum(map(data.count, b"[{,")) > MAX_PARTS:
            raise JobFailedError(
                FailureKind.PROTOCOL_ERROR,
                f"the {self.role} sent a reply with more than {MAX_PARTS:,} parts",
            )
        with contextlib.suppress(ValueError, RecursionError):
            match _parse_json(data[frames.HEADER.size :]):
                case {"value": value}:
                    return value
                case {"error": str(error), "out_of_memory": True}:
                    raise JobFailedError(FailureKind.OUT_OF_MEMORY, error[:2000])
                case {"error": str(error)}:
                    raise JobFailedError(FailureKind.EXCEPTION, error[:2000])
                case {"request": [str(operation), str(role)]} if self.role == "judge":
                    return ProgramRequest(operation, role)
                case {"peer_error": str(error)}:
                    raise PeerFailedError(error[:2000])
        raise JobFailedError(FailureKind.PROTOCOL_ERROR, f"the {self.role} sent a malformed reply")

    def terminate(self, wait_for_exit: bool = False) -> JobReport:
        """Kill the job and wait until its container is clean."""
        if self._has_ended:
            return JobReport()
        try:
            report = self.container.end_job(wait_for_exit)
            self._drain_output()
            return report
        finally:
            self.close_descriptors()

    def get_exit_reason(self, wait_for_exit: bool = True) -> JobFailedError | None:
        """End the job.

        Return the failure if it had already exited, else None. With `wait_for_exit`, first wait briefly for
        it to exit.
        """
        exit_code = self.terminate(wait_for_exit=wait_for_exit).exit_code
        if exit_code is None:
            return None
        if exit_code == -signal.SIGKILL:
            return JobFailedError(
                FailureKind.OUT_OF_MEMORY, f"the {self.role} was killed: out of memory (limits.memory)"
            )
        if exit_code < 0:
            return JobFailedError(
                FailureKind.TERMINATED, f"the {self.role} crashed: {signal.strsignal(-exit_code)}"
            )
        return JobFailedError(
            FailureKind.TERMINATED, f"the {self.role} exited with status {exit_code} instead of answering"
        )

    def close_descriptors(self) -> None:
        """Close the host's socket and pipe, without ending the job in the container."""
        if not self._has_ended:
            self._has_ended = True
            self.channel.close()
            os.close(self._output_descriptor)

    def _wait_for_event(self, event: int, deadline: float, peer_jobs: Sequence["SandboxJob"]) -> None:
        jobs_by_output = {job._output_descriptor: job for job in (self, *peer_jobs)}
        poller = select.poll()
        poller.register(self.channel, event)
        for output in jobs_by_output:
            poller.register(output, select.POLLIN)
        while True:
            remaining_seconds = deadline - time.monotonic()
            ready = dict(poller.poll(max(remaining_seconds, 0) * 1000))
            for output in ready.keys() & jobs_by_output.keys():
                if not jobs_by_output[output]._drain_output():
                    poller.unregister(output)
            if self.channel.fileno() in ready:
                return
            if remaining_seconds <= 0:
                raise TimedOutError

    def _drain_output(self) -> bool:
        """Read the available output. Return False at end of file."""
        try:
            chunk = os.read(self._output_descriptor, 1 << 20)
        except BlockingIOError:
            return True
        self._is_truncated |= len(self._output_tail) + len(chunk) > MAX_OUTPUT_BYTES
        self._output_tail = (self._output_tail + chunk)[-MAX_OUTPUT_BYTES:]
        return bool(chunk)


def _parse_json(body: bytearray) -> Any:
    """Parse `body`, replacing lone surrogates: JSON allows them, but the ledger and model APIs cannot encode
    them.
    """
    value = json.loads(body.decode("ascii"))
    if b"\\ud" in body or b"\\uD" in body:
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value
