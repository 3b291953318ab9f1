"""Commits an approved candidate, and hands the run over to a successor process."""

from collections.abc import Callable
from dataclasses import dataclass

from ...kernel.evaluation.approval import Approval
from ...kernel.git.repository import Repo
from ...kernel.ledger import BranchLedger
from ...kernel.ledger.candidates import Candidate
from ...kernel.promotion import promote
from ...kernel.promotion.handshake import HandshakeError
from ..common.formatting import format_score
from .events import GenerationEnded, Notice
from .protocols import EventSink, Layer

MAX_STRATEGY_LENGTH = 160  # in a commit message


@dataclass(frozen=True)
class Promoter:
    repo: Repo
    branch: BranchLedger
    hand_over: Callable[[int], None]  # takes the generation, and raises HandshakeError if the successor fails
    events: EventSink
    allow_edits: bool = False  # whether the checkout may have uncommitted edits

    def complete_pending_deployment(self) -> None:
        """Record the promotion that this process was started for, or that a killed run had made."""
        generation = self.branch.generations.find_open_generation()
        if generation and generation.promoted_commit:
            promote.record_deployment(self.branch, generation)
            self.events.emit_event(GenerationEnded(generation.number))

    def deploy_candidate(self, layer: Layer, approval: Approval) -> bool:
        """Return whether a successor has taken over. If none could, the promotion has been reverted."""
        generation = approval.generation
        try:
            notices = promote.promote_candidate(
                self.repo, self.branch, approval, _format_commit_message(layer, approval), self.allow_edits
            )
        finally:
            if self.branch.generations.get_last_finished_number() == generation.number:  # as `commit_failed`
                self.events.emit_event(GenerationEnded(generation.number))
        for text in notices:
            self.events.emit_event(Notice(text))
        try:
            self.hand_over(generation.number)
        except HandshakeError as error:
            promote.revert_promotion(self.repo, self.branch, generation, str(error))
            return False
        return True


def _format_commit_message(layer: Layer, approval: Approval) -> str:
    winner = approval.candidate
    new_score, old_score = (
        format_score(_get_score(candidate), layer.is_speedup)
        for candidate in (winner, layer.population.champion)
    )
    scores = f"{'is' if layer.is_speedup else 'scores'} {new_score}, from {old_score}"
    summary = "".join(filter(str.isprintable, winner.note or winner.strategy[:MAX_STRATEGY_LENGTH]))
    return (
        f"Generation {approval.generation.number}: {layer.name} {scores}\n\n"
        f"Candidate {winner.id}, by {winner.model}: {summary}\nIt won its holdout trial."
    )


def _get_score(candidate: Candidate) -> float | None:
    return candidate.screening.score if candidate.screening else None
