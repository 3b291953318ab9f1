"""Decides between generations whether the run continues."""

import time
from dataclasses import dataclass

from ...kernel.git.repository import Repo
from ...kernel.ledger import BranchLedger
from ...kernel.promotion.precheck import require_unchanged
from ...kernel.stop_reasons import TIME_LIMIT, Stop, StopReason
from ..config.settings import SearchSettings
from .events import Event, GenerationEnded
from .state_file import write_state

MAINTENANCE_TIME_FRACTION = 0.02
FIRST_CHECK_DELAY_SECONDS = 1.0


@dataclass
class StopCondition:
    repo: Repo
    branch: BranchLedger
    search: SearchSettings
    deadline: float  # by time.monotonic
    stops_at_deadline: (
        bool  # False where the proposer does that, after delivering the replies that are paid for
    )
    allow_edits: bool = False  # whether the checkout may have uncommitted edits
    _delay: float = 0.0
    _next_maintenance_time: float = 0.0

    def emit_event(self, event: Event) -> None:
        if isinstance(event, GenerationEnded):
            self._delay = self.search.delay

    def get_stop(self) -> Stop | None:
        """Apply `search.delay`, and return why the run must stop, if it must. Raise if the checkout has changed."""
        if self.branch.generations.get_last_finished_number() >= self.search.generations:
            self._require_unchanged_checkout()
            return Stop(StopReason.LAST_GENERATION, f"reached generation {self.search.generations}")
        if self._delay:
            time.sleep(max(min(self._delay, self.deadline - time.monotonic()), 0))
        if self.stops_at_deadline and time.monotonic() >= self.deadline:
            return TIME_LIMIT
        self._run_maintenance()
        return None

    def _run_maintenance(self) -> None:
        """Both steps grow with the repository or the run, so they get MAINTENANCE_TIME_FRACTION of the time."""
        start_time = time.monotonic()
        if not self._next_maintenance_time and not self._delay:
            # The launcher, or the promotion that started this controller, has just checked the checkout.
            write_state(self.branch)
            self._next_maintenance_time = start_time + FIRST_CHECK_DELAY_SECONDS
        elif start_time >= self._next_maintenance_time:
            self._require_unchanged_checkout()
            write_state(self.branch)
            self._next_maintenance_time = (
                start_time + (time.monotonic() - start_time) / MAINTENANCE_TIME_FRACTION
            )

    def _require_unchanged_checkout(self) -> None:
        champion_commit = str(self.branch.state.get_state().champion_commit)
        require_unchanged(self.repo, self.branch.name, champion_commit, self.allow_edits)
