"""Runs batches of calls in the candidate's or the reference's process. The judge calls it through the proxy.

In the candidate's process nothing here is trusted, so the judge uses only the reference's measurements.
"""

from __future__ import annotations

import ctypes
import io
import pickle
import pkgutil
import time
from collections.abc import Callable, Coroutine
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from ..runtime import job_server
from ..runtime.turn_server import read_wait_seconds
from .snapshots import SnapshotEncoder
from .warm_up import run_warm_up_call

MAX_MESSAGE_LENGTH = 300
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # the parameters of mallopt

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class CallRunner:
    """`target` is MODULE:NAME, and `cpu_count` is `limits.cpus`."""

    def __init__(self, target: str, cpu_count: float) -> None:
        self._function, self._cpu_count = resolve_target(target), cpu_count
        _retain_freed_memory()
        self._inputs: list[bytes] = []
        self._arguments: list[Arguments] = []
        self._results: list[Any] = []

    def load_inputs(self, inputs: list[bytes], random_seed: int) -> None:
        """Unpickle a batch. The first one is the warm-up."""
        self._is_warm_up = not self._inputs
        self._inputs, self._arguments = inputs, [*map(pickle.loads, inputs)]
        job_server.seed_global_generators(random_seed)

    def run_calls(self) -> tuple[bytearray, float, float]:
        """Call the target with each loaded input.

        Return a snapshot of the outcomes and the printed text, the seconds in the target, and the seconds that
        the snapshot took.
        """
        call = partial(run_warm_up_call, call_target) if self._is_warm_up else call_target
        with redirect_stdout(io.StringIO()) as printed:
            start_wait, start_cpu, start_time = read_wait_seconds(), time.process_time(), time.perf_counter()
            self._results = [call(self._function, arguments) for arguments in self._arguments]
            wall_time, end_cpu = time.perf_counter() - start_time, time.process_time()
            wait_time = (read_wait_seconds() - start_wait) * (self._cpu_count == 1)
            encoder = SnapshotEncoder()
            snapshot = encoder.encode_snapshot((self._results, printed.getvalue()))
        call_seconds = max(wall_time - wait_time, (end_cpu - start_cpu) / self._cpu_count)
        snapshot_seconds = time.process_time() - end_cpu - encoder.iteration_seconds
        return snapshot, call_seconds + encoder.iteration_seconds, snapshot_seconds

    def snapshot_arguments(self) -> bytearray:
        """Return a snapshot of the arguments as the last calls left them, and release the results."""
        self._results = []
        return SnapshotEncoder().encode_snapshot(self._arguments)

    def snapshot_inputs(self) -> bytearray:
        """Return a snapshot of the last calls' arguments as they were before the calls."""
        return SnapshotEncoder().encode_snapshot([*map(pickle.loads, self._inputs)])


def _retain_freed_memory() -> None:
    """Fix glibc's two adaptive thresholds, so that the transport's page faults do not depend on what a call frees."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(M_MMAP_THRESHOLD, 32 << 20)
        set_option(M_TRIM_THRESHOLD, 512 << 20)


def resolve_target(target: str) -> Callable[..., Any]:
    value = pkgutil.resolve_name(target)
    function: Callable[..., Any] = getattr(value, "fget", value)
    return function


def call_target(function: Callable[..., Any], arguments: Arguments) -> tuple[str | None, Any]:
    """Return None and the result, or the exception's type and message."""
    try:
        result = function(*arguments[0], **arguments[1])
        if isinstance(result, Coroutine):
            import asyncio

            result = asyncio.run(result)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the exception's type is the outcome
        error_type = type(error)
        name = f"{error_type.__module__}.{error_type.__qualname__}".removeprefix("builtins.")
        return name, str(error)[:MAX_MESSAGE_LENGTH]
    return None, result
