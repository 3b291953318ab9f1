"""Implementations of `EventSink` that belong to the loop."""

import contextlib
import threading
from dataclasses import dataclass, field

from ...kernel.evaluation.holdout import Holdout
from ...kernel.git.repository import GitError
from ...sandbox.errors import SandboxError
from .events import Event, GenerationEnded
from .protocols import EventSink


@dataclass(frozen=True)
class EventBroadcaster:
    sinks: list[EventSink] = field(default_factory=list)

    def emit_event(self, event: Event) -> None:
        for sink in self.sinks:
            sink.emit_event(event)


@dataclass(frozen=True)
class TrialContainerPrestarter:
    """Starts the next trial's containers in the background."""

    holdout: Holdout
    last_generation: int

    def emit_event(self, event: Event) -> None:
        if (
            isinstance(event, GenerationEnded)
            and event.generation < self.last_generation
            and not self.holdout.is_prestarted
        ):
            threading.Thread(target=self._start_containers, daemon=True).start()

    def _start_containers(self) -> None:
        with contextlib.suppress(SandboxError, GitError, OSError):  # the trial will report the error
            self.holdout.prestart_containers()
