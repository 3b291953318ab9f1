"""One request to a judge job. While it runs, the judge may ask the host to start, attach to or stop a program."""

import socket
from collections.abc import Callable, Collection
from typing import Any

from ..inside.runtime import frames
from .job import MAX_OUTPUT_BYTES, FailureKind, JobFailedError, ProgramRequest, SandboxJob

MAX_PROFILED_JOBS = 3  # in one case, which bounds the profiler's overhead


class JudgeSession:
    """`start_job` forks a job in the container of one of `roles`, whose previous job has ended."""

    def __init__(
        self,
        judge: SandboxJob,
        candidate: SandboxJob,
        start_job: Callable[[str], SandboxJob],
        roles: Collection[str],
        deadline: float,
    ) -> None:
        self.candidate = candidate  # the latest job of the candidate
        self._judge, self._start_job, self._roles, self._deadline = judge, start_job, roles, deadline
        self._running_jobs = {"candidate": candidate}
        self._all_jobs = [candidate, judge]
        self.profile_reports: list[Any] = []
        self._profile_request = candidate.profile_request
        self._load_request: dict[str, Any] = {}

    def run_request(self, request: dict[str, Any]) -> Any:
        request = dict(request)
        self._load_request = request.pop("load", {})
        self._connect_to_judge(self.candidate, request)
        operations = {
            "start": self._start_program,
            "attach": self._attach_program,
            "stop": self._stop_program,
        }
        while True:
            response = self._judge.receive_response(self._deadline, [*self._running_jobs.values()])
            if not isinstance(response, ProgramRequest):
                for job in self._running_jobs.values():
                    self._read_profile_report(job)
                return response
            if response.role not in self._roles:
                message = (
                    "the reference is started only for a judge whose directory has `.reference` in its source"
                )
                raise JobFailedError(FailureKind.EXCEPTION, message)
            operations[response.operation](response.role)

    def get_output(self, role: str) -> str:
        output = ""
        for job in self._all_jobs:
            if job.role == role:
                output = output[-MAX_OUTPUT_BYTES:] + job.output
        return output

    def format_output(self) -> str:
        outputs = {role: self.get_output(role) for role in ("candidate", "reference", "judge")}
        return "\n".join(f"--- the {role}'s output\n{output}" for role, output in outputs.items() if output)

    def _connect_to_judge(self, job: SandboxJob, message: Any) -> None:
        job.send_request({"op": "serve"}, self._deadline)
        frames.send_message(self._judge.channel, message, [job.channel.fileno()])

    def _read_profile_report(self, job: SandboxJob) -> None:
        if job.profile_request:  # at end of file, it stops serving and responds with its report
            job.channel.shutdown(socket.SHUT_WR)
            self.profile_reports.append(job.receive_response(self._deadline))

    def _start_program(self, role: str) -> None:
        job = self._running_jobs[role] = self._start_job(role)
        self._all_jobs.append(job)
        self.candidate = self._running_jobs.get("candidate", self.candidate)
        job.run_request(self._load_request, self._deadline)
        if self._profile_request and role == "candidate" and len(self.profile_reports) < MAX_PROFILED_JOBS:
            job.run_request(self._profile_request, self._deadline)
        self._connect_to_judge(job, None)

    def _attach_program(self, role: str) -> None:
        """Give the judge a socket to the program's fork server, and the seconds that loading it took."""
        job = self._running_jobs[role]
        judge_socket, server_socket = socket.socketpair()
        with judge_socket, server_socket:
            job.container.attach_turn_socket(server_socket.fileno())
            frames.send_message(self._judge.channel, job.busy_seconds, [judge_socket.fileno()])

    def _stop_program(self, role: str) -> None:
        """Give the judge the program's peak memory, which is known only if the program was still running."""
        self._read_profile_report(self._running_jobs[role])
        report = self._running_jobs.pop(role).terminate()
        frames.send_message(
            self._judge.channel, report.peak_memory_bytes if report.exit_code is None else None
        )
