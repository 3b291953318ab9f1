"""Shares the screening lanes with the tool calls of every conversation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from .....kernel.evaluation.lane_pool import LanePool
from .....sandbox.docker.lane import Lane

Result = TypeVar("Result")


class ConversationSuspendedError(Exception):
    """This process runs no more steps. Another one resumes the conversation from the ledger."""


class ToolLanes:
    """Admits at most one tool call per lane, so a candidate's screening waits behind no queue of tool calls.

    A conversation holds a lane only during a call, and never two, so conversations cannot deadlock. Thread-safe.
    """

    def __init__(self, lanes: LanePool) -> None:
        self._lanes = lanes
        self._changed = threading.Condition()
        self._running_count = self._pause_count = 0
        self.is_closed = False

    def run_in_lane(self, operation: Callable[[Lane], Result]) -> Result:
        with self.admit_call():
            return self._lanes.run_in_lane(operation)

    @contextmanager
    def admit_call(self) -> Iterator[None]:
        """Let the block use one lane. Raises ConversationSuspendedError after `close`."""
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    self.is_closed or (not self._pause_count and self._running_count < self._lanes.lane_count)
                )
            )
            self.raise_if_closed()
            self._running_count += 1
        try:
            yield
        finally:
            with self._changed:
                self._running_count -= 1
                self._changed.notify_all()

    @contextmanager
    def pause_calls(self) -> Iterator[None]:
        """Wait for the running calls, and admit none during the block.

        A handover needs that to transfer the lanes, and a trial to keep an agent's load out of its timings.
        """
        with self._changed:
            self._pause_count += 1
            self._changed.wait_for(lambda: not self._running_count)
        try:
            yield
        finally:
            with self._changed:
                self._pause_count -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Suspend every conversation at its next model call or use of a lane."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def raise_if_closed(self) -> None:
        if self.is_closed:
            raise ConversationSuspendedError


@dataclass(frozen=True)
class CommandLanes:
    """Runs commands in `pool`, under the admission of `tool_lanes`."""

    tool_lanes: ToolLanes
    pool: LanePool

    def run_in_lane(self, operation: Callable[[Lane], Result]) -> Result:
        with self.tool_lanes.admit_call():
            return self.pool.run_in_lane(operation)
