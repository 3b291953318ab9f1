"""Asks a model for one candidate at a time, for a layer whose screening costs model calls too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from ....kernel.ledger import BranchLedger
from ....kernel.ledger.candidates import Candidate
from ..protocols import Proposer
from .model import ProposalRequester, recover_proposals
from .single_reply import SingleReplyAuthor


@dataclass
class SequentialProposer(Proposer):
    """A spent budget or a provider's failure is raised to the caller."""

    branch: BranchLedger
    requester: ProposalRequester
    author: SingleReplyAuthor
    random_seed: int
    candidate_count: int
    waits_for_results: bool = True

    def propose_candidates(self, generation: int, screened: Sequence[Candidate]) -> Iterator[Candidate]:
        layer, candidates = self.requester.layer, self.branch.candidates
        recover_proposals(self.branch, layer, self.author)
        waiting_ids = list(candidates.list_unscreened(layer))
        for index in range(len(screened), self.candidate_count):
            if waiting_ids:
                yield candidates.get_candidate(waiting_ids.pop(0))
                continue
            request = self.requester.begin_request(
                generation, Random(f"{self.random_seed} {layer} {generation} {index}")
            )
            self.requester.send_request(request)
            candidates.save_proposal(request.candidate, request.parent_files)
            yield request.candidate
