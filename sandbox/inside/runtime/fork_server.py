"""PID 1 of every container: forks one process for each job, and cleans up after it.

The host sends START with two descriptors, the job's socket and its output pipe, and later sends END. This
process never reads either descriptor or any file name that a job chose, so a fork inherits no data from an
earlier job. It receives all experiment data before the first job: the modules to preload, and the sources of
its own side to compile. After ATTACH, it also pauses and resumes the job for the judge.
It has no timer: the host enforces timeouts. When the control socket closes, because
its owner closed it or died, this process exits, and the kernel and Docker destroy the container.

Jobs run as the same user but cannot affect this process. The kernel drops their signals to a PID 1 that has
no handler, the non-dumpable flag protects its memory and descriptors, and images/seccomp.json denies every
system call that would change its limits or scheduling.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from . import bytecode_cache, turn_server
from .frames import ATTACH, END, READY, REPORT, SCRATCH_DIRECTORIES, START, receive_message

CONTROL_SOCKET_PATH = "/run/ratchet/control"
PR_SET_DUMPABLE = 4
EXIT_TIMEOUT_SECONDS = 0.25

prctl = ctypes.CDLL(None).prctl


def main(program: str, *preload: str) -> None:
    if prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("cannot protect the fork server's memory")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    control = socket.socket(socket.AF_UNIX)
    control.connect(CONTROL_SOCKET_PATH)
    module = importlib.import_module(f"..{program}", __package__)
    bytecode_cache.install_cache(receive_message(control)[0])
    for name in preload:
        # Preloading is optional: a job reports the error.
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(name)
    if hasattr(module, "warm_up_imports"):  # otherwise lazy initialization would be repeated in every fork
        module.warm_up_imports()
    gc.freeze()  # garbage collection in a fork would copy every page that it visits
    _clean_scratch_directories()
    control.sendall(READY)
    job_pid, start_cpu_seconds = 0, 0.0
    while True:
        command, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if not command:
            os._exit(0)
        if command == START:
            start_cpu_seconds = turn_server.read_cpu_seconds()
            job_pid = os.fork()
            if not job_pid:
                control.close()
                _run_job(module.main, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
        elif command == ATTACH:
            turn_server.serve_turns(descriptors[0], control, job_pid, start_cpu_seconds)
        else:
            exit_code = _wait_for_exit_code(job_pid, 0 if command == END else EXIT_TIMEOUT_SECONDS)
            report = exit_code is not None, exit_code or 0, _kill_all_processes()
            control.sendall(REPORT.pack(_clean_scratch_directories(), *report))


def _run_job(job_main: Callable[[socket.socket], None], channel: int, output: int) -> NoReturn:
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.set_inheritable(channel, False)
        os.setsid()
        os.chdir("/work")
        prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # otherwise it could not access its own files under /proc
        adjustment = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(adjustment, b"1000")  # the OOM killer then selects the job, not the server
        os.close(adjustment)
        job_main(socket.socket(socket.AF_UNIX, fileno=channel))
    except BaseException:  # noqa: BLE001  (a fork must never return into the server's loop)
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait_for_exit_code(job_pid: int, timeout: float) -> int | None:
    """Return the job's exit code, or None after `timeout`.

    A process closes its socket shortly before it can be reaped.
    """
    deadline = time.monotonic() + timeout
    while True:
        reaped_pid, status = os.waitpid(job_pid, os.WNOHANG)
        if reaped_pid:
            return os.waitstatus_to_exitcode(status)
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.002)


def _kill_all_processes() -> int:
    """Return the sum of the killed processes' peak resident sizes, in bytes."""
    peak_kilobytes = 0
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        while True:
            os.kill(-1, signal.SIGKILL)
            peak_kilobytes += os.wait3(0)[2].ru_maxrss
    return peak_kilobytes << 10


def _clean_scratch_directories() -> bool:
    """Empty the scratch directories and return whether that succeeded.

    Runs in a fork, so that no file name remains in this process's memory.
    """
    if all(usage.f_files - usage.f_ffree == 1 for usage in map(os.statvfs, SCRATCH_DIRECTORIES)):
        return True
    cleanup_pid = os.fork()
    if not cleanup_pid:
        try:
            for directory in SCRATCH_DIRECTORIES:
                shutil.rmtree(directory, ignore_errors=True)
            has_used_blocks = any(
                usage.f_blocks != usage.f_bfree for usage in map(os.statvfs, SCRATCH_DIRECTORIES)
            )
            # A deleted file still uses space if its descriptor is queued in a socket.
            os._exit(has_used_blocks or any(map(os.listdir, SCRATCH_DIRECTORIES)))
        finally:
            os._exit(1)
    return os.waitpid(cleanup_pid, 0)[1] == 0


if __name__ == "__main__":
    del sys.path[0]  # the working directory, which `-m` adds
    main(*sys.argv[1:])
