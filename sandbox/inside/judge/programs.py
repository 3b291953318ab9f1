"""The judge's control of the candidate and the reference: their processes, and the turns in which they are timed.

During one program's turn the other is paused. All measurements come from the judge's clock and from the kernel.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..runtime import frames
from ..runtime.turn_server import read_wait_seconds
from .candidate_proxy import Candidate, Connection
from .repeated_calls import RepeatedCallMonitor


class Usage:
    """What one or more turns cost, in seconds. It is no dataclass, since that import slows every fork of a judge."""

    def __init__(self, wall_time: float = 0.0, own_time: float = 0.0, cpu_time: float = 0.0) -> None:
        self.wall_time = wall_time
        self.own_time = own_time  # the wall time, less the judge's work and any waiting for a CPU
        self.cpu_time = cpu_time  # of all the program's threads and processes, divided by `limits.cpus`

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def charged_seconds(self) -> float:
        return max(self.own_time, self.cpu_time)


class ProgramGroup:
    """The programs of one case. `cpus` is `limits.cpus`, and `is_expected` says that the judge calls `timed`."""

    def __init__(self, host: socket.socket, peer: int, cpus: float = 1, is_expected: bool = False) -> None:
        self.cpu_count, self.is_timing_expected = max(cpus, 1), is_expected
        self.programs: list[Program] = []
        self._host = host
        self.candidate = Program(self, "candidate", peer)

    @cached_property
    def reference(self) -> Program:
        return Program(self, "reference", self.send_request("start", "reference")[1][0])

    def send_request(self, operation: str, role: str) -> tuple[Any, list[int]]:
        frames.send_message(self._host, {"request": [operation, role]})
        return frames.receive_message(self._host)


class Program:
    """The current process of the candidate or of the reference."""

    def __init__(self, group: ProgramGroup, role: str, descriptor: int) -> None:
        self.role, self.cpu_count, self._group = role, group.cpu_count, group
        group.programs.append(self)
        self._connect(descriptor)

    @property
    def proxy(self) -> Candidate:
        return self.connection.candidate

    def run_turn(self, call: Callable[[], Any]) -> tuple[Any, Usage]:
        """Run `call`, which sends requests to this program, and pause the program afterwards.

        The usage includes any CPU time that the program has used since it was last paused.
        """
        for program in self._group.programs:
            if program._is_running:
                program.pause_process()
        start_cpu_seconds, start_wait_seconds = self._cpu_seconds_at_pause, self.resume_process()
        judge_start_seconds, start_time = _read_judge_seconds(), time.perf_counter()
        try:
            result = call()
            wall_time = time.perf_counter() - start_time
            judge_seconds = _read_judge_seconds() - judge_start_seconds
        finally:
            wait_seconds = self.pause_process() - start_wait_seconds
        cpu_time = (self._cpu_seconds_at_pause - start_cpu_seconds) / self.cpu_count
        return result, Usage(wall_time, wall_time - judge_seconds - wait_seconds, cpu_time)

    def measure_import(self) -> Usage:
        """Pause the program, and return the cost of loading it. Call this before any other request."""
        wait_seconds = self.pause_process()
        return Usage(self._load_seconds, self._load_seconds - wait_seconds, self._cpu_seconds_at_pause)

    def pause_process(self) -> float:
        """Stop all of the program's threads until its next request. Return its total waiting time."""
        self._cpu_seconds_at_pause, wait_seconds = self._send_command(frames.PAUSE)
        self._is_running, self.connection.client.on_next_request = False, self.resume_process
        return wait_seconds

    def resume_process(self) -> float:
        self._is_running, self.connection.client.on_next_request = True, None
        return self._send_command(frames.RESUME)[1]

    def stop_process(self) -> int:
        """Kill the program's processes, and return their peak memory in bytes."""
        self.resume_if_paused()
        peak_memory_bytes: int | None = self._group.send_request("stop", self.role)[0]
        self.connection.close()
        if self._turn_socket:
            self._turn_socket.close()
        self._is_running = False
        if peak_memory_bytes is None and self.role == "candidate":
            raise ChildProcessError("the candidate exited before the end of the case")
        return peak_memory_bytes or 0

    def start_process(self) -> None:
        """After `stop_process`, load the program again, in a process that has seen no input."""
        self._connect(self._group.send_request("start", self.role)[1][0])

    def resume_if_paused(self) -> None:
        """The host may have a last request for the process, such as for its profile."""
        if self.connection.client.on_next_request:
            self.resume_process()

    def _connect(self, descriptor: int) -> None:
        self.connection = Connection(socket.socket(socket.AF_UNIX, fileno=descriptor), False, self._time_call)
        vars(self.proxy)["__program__"], self.connection.client.peer_role = self, self.role
        self._turn_socket: socket.socket | None = None
        self._is_running, self._cpu_seconds_at_pause = True, 0.0
        self._repeated_calls = RepeatedCallMonitor(self.connection.client)
        if self._group.is_timing_expected:
            self._repeated_calls.start_monitoring()

    def _time_call(self, call: Callable[[], Any]) -> tuple[Any, float]:
        """Time a call of `candidate.timed`, whose duration includes copying the data."""
        with self._repeated_calls.defer_recording():
            result, usage = self.run_turn(call)
        return result, self._repeated_calls.charge_timed_call(max(usage.wall_time, usage.cpu_time))

    def _send_command(self, command: bytes) -> tuple[float, float]:
        if not self._turn_socket:
            self._load_seconds, [descriptor] = self._group.send_request("attach", self.role)
            self._turn_socket = socket.socket(socket.AF_UNIX, fileno=descriptor)
        self._turn_socket.sendall(command)
        cpu_seconds, wait_seconds = frames.USAGE.unpack(self._turn_socket.recv(frames.USAGE.size))
        # With several CPUs, a thread that only waits could hide the serial work of another.
        return cpu_seconds, wait_seconds if self.cpu_count == 1 else 0.0


def get_program(proxy: Candidate) -> Program:
    """Return the program behind `candidate` or `case.reference`."""
    program: Program = vars(proxy)["__program__"]
    return program


def _read_judge_seconds() -> float:
    return time.thread_time() + read_wait_seconds()
