"""The interfaces of the generation loop. A `Layer` is one thing that can evolve."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ...kernel.evaluation.approval import Approval, Rejection
from ...kernel.ledger.candidates import Candidate
from ...kernel.ledger.generations import Generation
from .events import Event

Decision = Approval | Rejection


class LayerUnavailableError(Exception):
    """The layer cannot finish its generation, but the run can continue with another."""


class Proposer(Protocol):
    """Makes candidates, and records each in the ledger. The defaults suit one that does no background work."""

    waits_for_results: bool = False  # whether each candidate must be screened before the next is proposed

    def propose_candidates(self, generation: int, screened: Sequence[Candidate]) -> Iterable[Candidate]:
        """Yield the candidates that the generation lacks. `screened` are those that a killed run had finished."""

    def raise_if_stopped(self, has_candidates: bool) -> None:
        """Raise a background failure, or the cause that left the generation without candidates."""
        return

    def abort_requests(self, cause: BaseException) -> None:
        """Start no more requests, because of `cause`."""
        return

    def pause_requests(self) -> None:
        """Start no more requests until the next `propose_candidates`."""
        return

    def drain_requests(self) -> None:
        """Pause, and return once every request in flight is in the ledger."""
        return


class Population(Protocol):
    """A layer's champion, the programs that can be parents, and the history that the search policy sees."""

    champion: Candidate

    @property
    def history(self) -> list[dict[str, Any]]: ...

    def add_results(
        self, generation: Generation, candidates: Sequence[Candidate], denied: Candidate | None
    ) -> None:
        """Learn from a generation, at most once. No copy of `denied` may become a parent."""

    def append_history(self, generation: Generation) -> None:
        """Add a finished generation to `history`."""


class Evaluator(Protocol):
    """Runs a layer's gates and trials in the sandbox."""

    def screen_candidate(self, candidate: Candidate, generation: int) -> None:
        """Set `candidate.screening`, and record it. Thread-safe."""

    def verify_champion(self) -> None:
        """Raise UsageError if the champion fails its own gates."""

    def select_challenger(
        self, generation: Generation, candidates: Sequence[Candidate]
    ) -> Candidate | Rejection:
        """Return the candidate that deserves a trial, or why none does."""

    def decide_challenge(self, generation: Generation, challenger: Candidate) -> Decision:
        """Hold the holdout trial."""


class Reviewer(Protocol):
    def review_challenger(self, generation: Generation, challenger: Candidate) -> Rejection | None:
        """Return a veto, or None to let the trial go ahead. A review can never promote."""


class EventSink(Protocol):
    def emit_event(self, event: Event) -> None:
        """Thread-safe."""


@dataclass(frozen=True)
class Layer:
    name: str
    proposer: Proposer
    population: Population
    evaluator: Evaluator
    reviewer: Reviewer
    is_speedup: bool = False  # whether its scores are ratios of run times
