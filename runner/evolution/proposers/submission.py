"""Proposes one program that a user or their coding agent wrote."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....kernel.ledger import BranchLedger
from ....kernel.ledger.candidates import Candidate
from ....kernel.outcomes import Outcome, ScreeningResult
from ...runtime.submission import SubmittedProgram
from ..protocols import LayerUnavailableError, Population, Proposer

SUBMISSION_MODEL = "submit"  # in the ledger's `model` column
SUBMISSION_STRATEGY = "submission: a change that was written outside Ratchet"


@dataclass(frozen=True)
class PendingSubmission:
    program: SubmittedProgram
    generation: int  # the generation whose only candidate it is
    note: str
    is_checkout: (
        bool  # whether it was read from the experiment's checkout, which therefore has uncommitted edits
    )


@dataclass
class SubmissionProposer(Proposer):
    """Its candidate arrives screened, because the author needs the feedback that pruning would skip."""

    branch: BranchLedger
    population: Population
    submission: PendingSubmission

    def propose_candidates(self, generation: int, screened: Sequence[Candidate]) -> Iterator[Candidate]:
        if generation != self.submission.generation:
            raise LayerUnavailableError("it was interrupted, and a submission followed")
        program, champion = self.submission.program, self.population.champion
        evaluator, files, pruner = program.evaluator, program.files, _ChampionOnlyPruner(champion)
        candidate = Candidate(
            champion.layer,
            champion.id,
            strategy=SUBMISSION_STRATEGY,
            model=SUBMISSION_MODEL,
            note=self.submission.note,
            files=files,
        )
        candidate.screening = program.failure or evaluator.lanes.run_in_lane(
            lambda lane: evaluator.gates.screen_candidate(lane, files or {}, pruner)
        )
        self.branch.candidates.save_proposal(candidate, champion.files or {})
        yield candidate


@dataclass(frozen=True)
class _ChampionOnlyPruner:
    """Evaluates every program in full, except a copy of the champion."""

    champion: Candidate

    def find_duplicate(self, fingerprint: str) -> ScreeningResult | None:
        if self.champion.screening and fingerprint == self.champion.screening.fingerprint:
            return ScreeningResult(
                Outcome.NO_CHANGES, "the same program as the champion", fingerprint=fingerprint
            )
        return None

    def should_prune(self, first_scores: Sequence[float]) -> bool:
        return False

    def would_enter_archive(self, result: ScreeningResult) -> bool:
        return True
