"""Times one thread's calls and lines with `sys.settrace`, and subtracts the cost of tracing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

from .profile_records import CodeKind, FunctionRecord, ProfileRecords

EVENTS_PER_REPORT = 1000
_CALIBRATION_ITERATIONS = 100


class _Activation:
    """A running call. `outer` is the enclosing call of the same function, if it is recursive."""

    __slots__ = ("frame", "function", "line", "line_start", "outer", "start")

    def __init__(
        self, frame: FrameType, function: FunctionRecord, outer: _Activation | None, clock: float
    ) -> None:
        self.frame, self.function, self.outer = frame, function, outer
        self.line = function.lines[frame.f_lineno or 0]
        self.start = self.line_start = clock


class LineTracer:
    """`may_continue` is called after each `EVENTS_PER_REPORT` events, and `on_idle` after each outermost call."""

    def __init__(
        self,
        records: ProfileRecords,
        event_seconds: float,
        may_continue: Callable[[], bool],
        on_idle: Callable[[], None],
    ) -> None:
        self._records, self._event_seconds = records, event_seconds
        self._may_continue, self._on_idle = may_continue, on_idle
        self._stack: list[_Activation] = []
        self._innermost: dict[FunctionRecord, _Activation | None] = {}
        self._is_suspended = False
        self._resume_time = 0.0
        self.clock = 0.0  # the seconds charged so far
        self.event_count = 0

    def trace_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """The function for `sys.settrace`."""
        if self._is_suspended:
            return None
        if self._stack and not self._charge_time(perf_counter()):
            return None
        record = self._records.by_code_id.get(id(frame.f_code)) or self._records.classify_code(frame.f_code)
        local_tracer = None
        if type(record) is FunctionRecord:
            record.call_count += 1
            activation = _Activation(frame, record, self._innermost.get(record), self.clock)
            self._innermost[record] = activation
            self._stack.append(activation)
            local_tracer = self._trace_profiled_frame
        elif record is CodeKind.EXCLUDED:
            self._is_suspended, frame.f_trace_lines = True, False
            local_tracer = self._trace_excluded_frame
        self._resume_time = perf_counter()
        return local_tracer

    def stop_tracing(self) -> None:
        """Stop tracing the calling thread, and charge its running calls."""
        sys.settrace(None)
        while self._stack:
            self._end_activation()

    def _trace_profiled_frame(self, frame: FrameType, event: str, argument: Any) -> None:
        now = perf_counter()
        # A frame that began before a fork is not on the child's stack.
        if not self._stack or self._stack[-1].frame is not frame or not self._charge_time(now):
            return
        if event == "line":
            activation = self._stack[-1]
            activation.line.traced_seconds += self.clock - activation.line_start
            activation.line, activation.line_start = activation.function.lines[frame.f_lineno], self.clock
            activation.line.hit_count += 1
        elif event == "return":
            self._end_activation()
            if not self._stack:
                self._on_idle()
        self._resume_time = perf_counter()

    def _trace_excluded_frame(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":
            self._is_suspended, self._resume_time = False, perf_counter()

    def _charge_time(self, now: float) -> bool:
        """Charge the time since the last event to the innermost call. Return False if tracing has stopped."""
        seconds = now - self._resume_time - self._event_seconds
        if seconds > 0:
            self.clock += seconds
            self._stack[-1].function.self_seconds += seconds
        self.event_count += 1
        if self.event_count % EVENTS_PER_REPORT or self._may_continue():
            return True
        self.stop_tracing()
        return False

    def _end_activation(self) -> None:
        activation = self._stack.pop()
        activation.line.traced_seconds += self.clock - activation.line_start
        self._innermost[activation.function] = outer = activation.outer
        if outer:  # otherwise a recursive call's time would count twice
            outer.line_start += self.clock - activation.start


def measure_event_seconds() -> float:
    """Return the cost of one event that the tracer cannot time itself: the interpreter's dispatch to it."""

    def return_argument(value: int) -> int:
        return value

    def run_loop() -> None:
        for index in range(_CALIBRATION_ITERATIONS):
            return_argument(index)

    def measure_once() -> float:
        start_time = perf_counter()
        run_loop()
        untraced_seconds = perf_counter() - start_time
        tracer = LineTracer(ProfileRecords("", [__file__], ()), 0, lambda: True, lambda: None)
        sys.settrace(tracer.trace_call)
        run_loop()
        sys.settrace(None)
        return (tracer.clock - untraced_seconds) / tracer.event_count

    return max(sorted(measure_once() for _ in range(5))[1], 0)
