"""The ledger: the durable record of an experiment. All SQL is in this package, and `schema/` describes it.

Every method is atomic and thread-safe. `Ledger.transaction` groups several calls. A commit survives a crash of any
process, and once it is flushed to disk it also survives a power failure.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from ..names import STATE
from .branches import BranchRepository
from .calls import CallRepository
from .candidates import CandidateRepository
from .conversations import ConversationRepository
from .database import FILE, Database
from .generations import GenerationRepository
from .jobs import JobRepository
from .notes import NoteRepository
from .proposals import ProposalQueries
from .public_history import PublicHistory
from .reports import LedgerSummary, ReportQueries
from .runs import RunRepository
from .searches import SearchRepository
from .specs import PlanRepository, SeedRepository
from .trials import TrialRepository


def has_ledger(root: Path) -> bool:
    return (root / STATE / FILE).exists()


class Ledger:
    """Opens the ledger of the project in `root`, and creates or migrates it where needed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._database = Database(root)
        self.jobs = JobRepository(self._database)
        self.seeds = SeedRepository(self._database)
        self.plans = PlanRepository(self._database)
        self.summary = LedgerSummary(self._database)

    @classmethod
    def open_existing(cls, root: Path) -> Self | None:
        return cls(root) if has_ledger(root) else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def transaction(self, mode: str = "IMMEDIATE") -> AbstractContextManager[None]:
        return self._database.transaction(mode)

    def sync_to_disk(self) -> None:
        self._database.sync_to_disk()

    def get_branch(self, name: str) -> "BranchLedger":
        """Return the repositories of branch `name`, without writing."""
        return BranchLedger(self, self._database, name)

    def open_branch(self, name: str) -> "BranchLedger":
        """Return the repositories of branch `name`, and create its row if there is none."""
        branch = self.get_branch(name)
        branch.state.create_branch()
        return branch


class BranchLedger:
    """One branch's repositories."""

    def __init__(self, ledger: Ledger, database: Database, name: str) -> None:
        self.ledger, self.name = ledger, name
        self.state = BranchRepository(database, name)
        self.runs = RunRepository(database, name)
        self.generations = GenerationRepository(database, name)
        self.candidates = CandidateRepository(database, name)
        self.calls = CallRepository(database, name)
        self.conversations = ConversationRepository(database)
        self.trials = TrialRepository(database, name)
        self.searches = SearchRepository(database, name)
        self.notes = NoteRepository(database, name)
        self.public_history = PublicHistory(database, name)
        self.proposals = ProposalQueries(database, name)
        self.reports = ReportQueries(database, name)
