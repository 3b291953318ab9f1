"""Adds the constant tuner's samples to the candidates that a model proposes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....kernel.ledger import BranchLedger
from ....kernel.ledger.candidates import Candidate
from ..constant_tuner import TUNING_STRATEGY
from ..population import ArchivePopulation
from ..protocols import Proposer
from .offline import create_offline_candidate


@dataclass
class TuningProposer(Proposer):
    """The samples are free, so they do not count towards `search.candidates`."""

    branch: BranchLedger
    population: ArchivePopulation
    model_proposer: Proposer

    def propose_candidates(self, generation: int, screened: Sequence[Candidate]) -> Iterator[Candidate]:
        model_candidates = [candidate for candidate in screened if candidate.strategy != TUNING_STRATEGY]
        known_files = [candidate.files for candidate in screened]
        for candidate in self.model_proposer.propose_candidates(generation, model_candidates):
            known_files.append(candidate.files)
            yield candidate
        # Without candidates the run ends, since no budget or time is left to review a tuned challenger.
        if known_files and generation > self.population.last_added_generation:
            for selection, files in self.population.propose_tuning_samples():
                if files not in known_files:
                    candidate = create_offline_candidate(self.population.layer, selection, files)
                    self.branch.candidates.save_proposal(candidate, selection.parent.files)
                    yield candidate

    def raise_if_stopped(self, has_candidates: bool) -> None:
        self.model_proposer.raise_if_stopped(has_candidates)

    def abort_requests(self, cause: BaseException) -> None:
        self.model_proposer.abort_requests(cause)

    def pause_requests(self) -> None:
        self.model_proposer.pause_requests()

    def drain_requests(self) -> None:
        self.model_proposer.drain_requests()
