"""Runs in the fork server: pauses and resumes a job for the judge, and reports what the kernel has charged to it.

A job can undo a pause, for example with a timer that sends SIGCONT. It cannot change the container's CPU
counter, so the judge charges it for whatever it runs while paused.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import time

from .frames import PAUSE, USAGE

# The container's CPU counter and its unit in seconds, under cgroups v2 and v1. It is the file's first number.
CPU_COUNTER_UNITS = {"/sys/fs/cgroup/cpu.stat": 1e-6, "/sys/fs/cgroup/cpuacct/cpuacct.usage": 1e-9}
CPU_COUNTER_PATH = next(filter(os.path.exists, CPU_COUNTER_UNITS), None)


def serve_turns(descriptor: int, control: socket.socket, job_pid: int, start_cpu_seconds: float) -> None:
    """Answer the judge's commands on `descriptor`, until it disconnects or the host sends a command."""
    with socket.socket(fileno=descriptor) as judge, contextlib.suppress(ConnectionError):
        while control not in select.select([control, judge], [], [])[0] and (command := judge.recv(1)):
            if command == PAUSE:
                _signal_job(signal.SIGSTOP)
            # A job can inflate its waiting time, so that is usable only beside the CPU counter.
            wait_seconds = read_wait_seconds(str(job_pid)) if CPU_COUNTER_PATH else 0.0
            usage = USAGE.pack(read_cpu_seconds() - start_cpu_seconds, wait_seconds)
            if command != PAUSE:
                _signal_job(signal.SIGCONT)
            judge.sendall(usage)


def read_cpu_seconds() -> float:
    """Return the CPU time of every process that has run in this container, apart from the calling one."""
    if not CPU_COUNTER_PATH:
        return 0.0
    own_seconds = time.process_time()  # this also adds the current time slice to the counter
    return _read_numbers(CPU_COUNTER_PATH)[0] * CPU_COUNTER_UNITS[CPU_COUNTER_PATH] - own_seconds


def read_wait_seconds(process: str = "thread-self") -> float:
    """Return how long the main thread of `process` has been runnable but not running, or 0 if that is unknown."""
    try:
        return _read_numbers(f"/proc/{process}/schedstat")[1] / 1e9
    except OSError:
        return 0.0


def _read_numbers(path: str) -> list[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return [int(word) for word in os.read(descriptor, 4096).split() if word.isdigit()]
    finally:
        os.close(descriptor)


def _signal_job(signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal_number)
