import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratchet.runner.evolution.proposers.agent.tool_lanes import ConversationSuspendedError, ToolLanes
from tests.support.experiments import wait_until


class BlockingPool:
    """Each call blocks until the test releases `permits`."""

    lane_count = 2

    def __init__(self):
        self.permits, self.started = threading.Semaphore(0), []

    def run_in_lane(self, operation):
        self.started.append(operation)
        assert self.permits.acquire(timeout=60)
        return operation(None)


def test_pause_waits_for_running_calls_and_close_suspends_waiting_ones():
    pool = BlockingPool()
    lanes, finished = ToolLanes(pool), []

    def hand_over():
        with lanes.pause_calls():
            lanes.close()
            return len(finished)

    with ThreadPoolExecutor(7) as executor:
        calls = [executor.submit(lanes.run_in_lane, finished.append) for _ in range(6)]
        wait_until(lambda: len(pool.started) == 2)
        handover = executor.submit(hand_over)
        wait_until(lambda: lanes._pause_count)
        pool.permits.release(6)
        assert handover.result() == 2
    assert sum(isinstance(call.exception(), ConversationSuspendedError) for call in calls) == 4
    with pytest.raises(ConversationSuspendedError):
        lanes.raise_if_closed()


def test_calls_continue_after_failed_handover():
    pool = BlockingPool()
    lanes = ToolLanes(pool)
    pool.permits.release(20)
    with ThreadPoolExecutor(20) as executor:
        with pytest.raises(OSError), lanes.pause_calls():
            calls = [executor.submit(lanes.run_in_lane, lambda _: "done") for _ in range(20)]
            raise OSError
        assert [call.result() for call in calls] == ["done"] * 20
