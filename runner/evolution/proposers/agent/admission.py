"""Starts only as many concurrent conversations as the remaining budget can probably finish.

Otherwise they would share a small budget equally, and all run out before their first edit.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.2  # the budget also changes without a notification, as reservations are released


class ConversationAdmission:
    """Thread-safe. One conversation may always run, so the gateway alone decides when the budget is spent."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running_count = 0

    @contextmanager
    def admit_conversation(
        self, count_affordable: Callable[[], float], raise_if_stopped: Callable[[], None]
    ) -> Iterator[None]:
        """Wait until the budget covers this conversation and the running ones."""
        with self._changed:
            while self._running_count and count_affordable() < self._running_count + 1:
                raise_if_stopped()
                self._changed.wait(POLL_SECONDS)
            self._running_count += 1
        try:
            yield
        finally:
            with self._changed:
                self._running_count -= 1
                self._changed.notify_all()
