"""One proposal from a model: a planner chooses what to request, and an author obtains the files."""

from dataclasses import dataclass
from random import Random
from typing import Protocol

from ....kernel.ledger import BranchLedger
from ....kernel.ledger.candidates import Stage
from ...llm.gateway import ModelGateway
from ...llm.prompts import PromptStyle
from ...llm.tools.transcript import read_transcript
from .agent.author import AgentAuthor
from .planner import ProposalPlanner, ProposalRequest
from .single_reply import SingleReplyAuthor


class ProposalAuthor(Protocol):
    """Obtains a planned candidate's files from a model. Thread-safe."""

    @property
    def prompt_style(self) -> PromptStyle: ...

    def obtain_files(self, request: ProposalRequest) -> None:
        """Set the candidate's note and files, or the result that explains why it has no files.

        `request.model` is not None. Raises BudgetSpentError or ModelError.
        """


@dataclass
class ProposalRequester:
    branch: BranchLedger
    planner: ProposalPlanner
    author: ProposalAuthor
    gateway: ModelGateway
    agent: AgentAuthor | None = None  # resumes suspended conversations, whichever author makes new proposals

    @property
    def layer(self) -> str:
        return self.planner.layer

    def begin_request(self, generation: int, rng: Random) -> ProposalRequest:
        """Plan a proposal, and record its candidate at the stage `asked`. This uses the search policy."""
        request = self.planner.plan_proposal(generation, rng, self.author.prompt_style)
        self.branch.candidates.insert_candidate(request.candidate)
        return request

    def send_request(self, request: ProposalRequest) -> None:
        """Make the request's model calls. This does not use the search policy."""
        if request.model:
            self.planner.replenish_directives(request.generation)
            self.author.obtain_files(request)

    def abandon_request(self, candidate_id: int) -> None:
        """Suspend a conversation that has paid steps, and delete any other unfinished proposal."""
        if read_transcript(self.branch, candidate_id):
            self.branch.candidates.suspend_candidate(candidate_id)
        else:
            self.branch.candidates.delete_candidate(candidate_id)


def recover_proposals(branch: BranchLedger, layer: str, author: SingleReplyAuthor) -> None:
    """Save or suspend each paid proposal that a killed run left at the stage `asked`, and delete the others."""
    for candidate_id, stage in branch.candidates.list_unscreened(layer).items():
        if stage is Stage.ASKED and read_transcript(branch, candidate_id):
            branch.candidates.suspend_candidate(candidate_id)
        elif stage is Stage.ASKED:
            author.recover_proposal(branch.candidates.get_candidate(candidate_id))
