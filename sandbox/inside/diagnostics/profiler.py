"""A function and line profiler for selected files. It needs only the standard library.

It traces the first `MAX_TRACED_EVENTS` calls and lines, which gives exact counts, and samples the rest of the
run, so its cost is bounded. It covers new threads and forked processes. Imports are not counted.

    with Profiler("/work", ["package/module.py"]) as profiler:
        run_workload()
    report = profiler.build_report()
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Collection
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, Self

from .line_tracer import EVENTS_PER_REPORT, LineTracer, measure_event_seconds
from .profile_records import CodeKind, FunctionRecord, ProfileRecords

MAX_TRACED_EVENTS = 300_000  # in all threads and processes together
SAMPLE_INTERVAL_SECONDS = 0.001
MAX_SAVE_TIME_FRACTION = 0.1
MAX_ROWS, MAX_LINE_ROWS = 5000, 30_000  # these keep a report within the limits of a job's reply
_SWITCH_INTERVAL_SECONDS = 0.0001  # a longer one biases the samples towards calls that release the GIL


class Profiler:
    """Profiles the functions in `paths`, which are relative to `root`. Each instance is started once.

    A call into a file whose name starts with one of `excluded_prefixes` is not counted, nor are its callees.
    """

    def __init__(
        self,
        root: str,
        paths: Collection[str],
        excluded_prefixes: Collection[str] = (),
        max_traced_events: int = MAX_TRACED_EVENTS,
    ) -> None:
        self._create_records = partial(ProfileRecords, root, paths, ("<frozen importlib", *excluded_prefixes))
        self._remaining_events = memoryview(mmap.mmap(-1, 8)).cast("q")  # shared with forked processes
        self._remaining_events[0] = max_traced_events
        self._is_running = False
        self._child_rows: list[list[Any]] = []

    def __enter__(self) -> Self:
        self.start_profiling()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_profiling()

    def start_profiling(self) -> None:
        self._directory, self._root_pid = tempfile.mkdtemp(prefix="profile-"), os.getpid()
        self._previous_tracer, self._previous_switch_interval = sys.gettrace(), sys.getswitchinterval()
        self._event_seconds, self._is_running = measure_event_seconds(), True
        os.register_at_fork(after_in_child=self._start_in_process)
        self._start_in_process()

    def stop_profiling(self) -> None:
        """Call it from the thread that called `start_profiling`."""
        self._is_running = False
        threading.settrace(None)
        sys.settrace(self._previous_tracer)
        if self._sampler:
            self._sampler.join()
        sys.setswitchinterval(self._previous_switch_interval)
        for file in Path(self._directory).glob("*.json"):
            self._child_rows += json.loads(file.read_text())
        shutil.rmtree(self._directory, ignore_errors=True)

    def build_report(self) -> dict[str, Any]:
        """Return JSON data, with one row for each function in each process, the most expensive first."""
        rows = sorted([*self._records.encode_rows(), *self._child_rows], key=lambda row: -row[5])[:MAX_ROWS]
        line_count = 0
        for row in rows:
            line_count += len(row[6])
            if line_count > MAX_LINE_ROWS:
                row[6] = []
        return {"functions": rows, "is_sampled": self._remaining_events[0] <= 0}

    def _start_in_process(self) -> None:
        if not self._is_running:
            return
        self._records, self._lock = self._create_records(), threading.Lock()
        self._sampler: threading.Thread | None = None
        self._traced_thread_ids: set[int] = set()
        self._next_save_time = 0.0
        sys.settrace(None)
        if self._remaining_events[0] > 0:
            threading.settrace(self._trace_first_call)
            sys.settrace(self._trace_first_call)
        else:
            self._start_sampling()

    def _trace_first_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        tracer = LineTracer(self._records, self._event_seconds, self._consume_events, self._save_child_rows)
        self._traced_thread_ids.add(threading.get_ident())
        sys.settrace(tracer.trace_call)
        return tracer.trace_call(frame, event, argument)

    def _consume_events(self) -> bool:
        """Return whether the calling thread may go on tracing. If not, it is sampled from now on."""
        if not self._is_running:
            return False
        self._remaining_events[0] -= EVENTS_PER_REPORT
        if self._remaining_events[0] > 0:
            return True
        self._traced_thread_ids.discard(threading.get_ident())
        self._start_sampling()
        return False

    def _start_sampling(self) -> None:
        with self._lock:
            if not self._sampler:
                threading.settrace(None)
                sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
                self._sampler = threading.Thread(target=self._run_sampler, daemon=True)
                self._sampler.start()

    def _run_sampler(self) -> None:
        while self._is_running:
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            time.sleep(SAMPLE_INTERVAL_SECONDS)
            # A sample is late after a long operation that holds the GIL, which counts, or after the process was
            # stopped or descheduled, which does not.
            seconds = min(
                time.perf_counter() - wall_start,
                max(time.process_time() - cpu_start, SAMPLE_INTERVAL_SECONDS),
            )
            for thread_id, frame in sys._current_frames().items():
                if thread_id not in self._traced_thread_ids:
                    self._record_sample(frame, seconds)
            self._save_child_rows()

    def _record_sample(self, innermost_frame: FrameType, seconds: float) -> None:
        positions: dict[FunctionRecord, tuple[FrameType, int]] = {}  # of each function's innermost call
        frame: FrameType | None = innermost_frame
        while frame:
            record = self._records.classify_code(frame.f_code)
            if record is CodeKind.EXCLUDED:
                return
            if type(record) is FunctionRecord and record not in positions:
                positions[record] = frame, frame.f_lineno or 0
            frame = frame.f_back
        for depth, (function, (frame, line_number)) in enumerate(positions.items()):
            if not depth:
                function.self_seconds += seconds
            if frame is innermost_frame:
                function.lines[line_number].innermost_seconds += seconds
            else:
                function.lines[line_number].sampled_seconds += seconds

    def _save_child_rows(self) -> None:
        """In a forked process, save the rows periodically, since it may be killed at any time."""
        if os.getpid() == self._root_pid or (start_time := time.perf_counter()) < self._next_save_time:
            return
        start_cpu_time = time.thread_time()
        # The directory is gone after `stop_profiling`, and a full disk must not fail the profiled code.
        with self._lock, contextlib.suppress(OSError):
            file = Path(self._directory, f"{os.getpid()}.partial")
            file.write_text(json.dumps(self._records.encode_rows()))
            file.replace(file.with_suffix(".json"))
        self._next_save_time = start_time + (time.thread_time() - start_cpu_time) / MAX_SAVE_TIME_FRACTION
