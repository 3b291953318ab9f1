"""The `trials` table: every evaluation on the holdout. Nothing here may reach a prompt, a policy or MCP."""

import json
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ..outcomes import Outcome
from .repository import BranchScopedRepository


@dataclass
class TrialResult:
    """A trial's result, stored as JSON. Every field except `better` and `outcome` is for terminal output only."""

    better: bool = False
    outcome: Outcome = Outcome.REJECTED
    failed_at: str | None = None
    reason: str = ""
    output: str = ""
    gain: float | None = None  # the mean over the cases that both sides finished
    p: float | None = None
    challenger: list[float] = field(default_factory=list)
    champion: list[float | None] = field(default_factory=list)  # None where only the champion failed
    both_fail: bool = False  # both sides failed every case with one error type, so the judge may be broken
    shared_failure_count: int = 0  # cases that both sides failed, which the score lists omit
    level: float | None = None  # None in verdicts recorded with ledger format 1
    min_case_count: int | None = None

    @property
    def challenger_score(self) -> float | None:
        return None if self.failed_at else _compute_mean(self.challenger)

    @property
    def champion_score(self) -> float | None:
        return _compute_mean([score for score in self.champion if score is not None])


@dataclass(frozen=True)
class TrialSubject:
    """The programs that a trial compares, and their evaluation context. The field names are column names."""

    layer: str
    generation: int | None  # None for `try`
    candidate: int | None
    fingerprint: str | None
    challenger_tree: str
    champion_tree: str
    champion_commit: str
    basis: str
    image: str


class TrialRecord(NamedTuple):
    id: int
    layer: str
    generation: int | None
    candidate: int | None
    champion_commit: str
    verdict: TrialResult


class TrialRepository(BranchScopedRepository):
    def begin_trial(self, subject: TrialSubject) -> int:
        """Return the id of this generation's trial of `subject`, and insert it if there is none."""
        trial_id = self.find_trial(subject)
        return trial_id or self._database.insert_row(
            "trials", branch=self._branch, started=time.time(), **vars(subject)
        )

    def find_trial(self, subject: TrialSubject) -> int | None:
        columns = (
            "fingerprint",
            "generation",
            "challenger_tree",
            "champion_tree",
            "champion_commit",
            "basis",
        )
        query = f"SELECT id FROM trials WHERE branch = ? AND {' = ? AND '.join(columns)} = ?"
        trial_id: int | None = self._database.fetch_scalar(
            query, self._branch, *(getattr(subject, column) for column in columns)
        )
        return trial_id

    def get_trial_index(self, trial_id: int, subject: TrialSubject) -> int:
        """Return the trial's 1-based index among all trials against its champion, on any branch and under any judge."""
        query = (
            "SELECT count(*) FROM trials WHERE +id <= ? AND layer = ? "
            "AND (champion_tree = ? OR champion_commit = ?)"
        )
        return int(
            self._database.fetch_scalar(
                query, trial_id, subject.layer, subject.champion_tree, subject.champion_commit
            )
        )

    def save_result(self, trial_id: int, verdict: TrialResult | None) -> None:
        self._database.update_rows("trials", {"id": trial_id}, verdict=verdict and vars(verdict))

    def find_result(self, trial_id: int) -> TrialResult | None:
        stored = self._database.fetch_scalar("SELECT verdict FROM trials WHERE id = ?", trial_id)
        return read_trial_result(stored) if stored else None

    def find_generation_result(self, generation: int) -> TrialResult | None:
        query = "SELECT verdict FROM trials WHERE branch = ? AND generation = ? AND verdict NOT NULL ORDER BY id DESC"
        stored = self._database.fetch_scalar(query, self._branch, generation)
        return read_trial_result(stored) if stored else None

    def list_decided(self, candidate_id: int | None = None) -> list[TrialRecord]:
        """Return the branch's trials that have a verdict, or those of one candidate, oldest first."""
        query = (
            f"SELECT {', '.join(TrialRecord._fields)} FROM trials "
            "WHERE branch = ?1 AND (?2 IS NULL OR candidate = ?2) AND verdict NOT NULL ORDER BY id"
        )
        rows = self._database.fetch_all(query, self._branch, candidate_id)
        return [TrialRecord._make((*row[:-1], read_trial_result(row["verdict"]))) for row in rows]

    def has_lost_trial(self, subject: TrialSubject) -> bool:
        """Whether this program lost to this champion in an earlier generation."""
        query = (
            "SELECT 1 FROM trials WHERE fingerprint = ? AND branch = ? AND basis = ? AND champion_commit = ? "
            "AND generation < ? AND NOT json_extract(verdict, '$.better')"
        )
        values = subject.fingerprint, self._branch, subject.basis, subject.champion_commit, subject.generation
        return bool(self._database.fetch_scalar(query, *values))

    def has_won_trial(
        self, generation: int, champion_commit: str, champion_tree: str, challenger_tree: str
    ) -> bool:
        query = (
            "SELECT 1 FROM trials WHERE champion_tree = ? AND challenger_tree = ? AND branch = ? AND generation = ? "
            "AND champion_commit = ? AND json_extract(verdict, '$.better')"
        )
        values = champion_tree, challenger_tree, self._branch, generation, champion_commit
        return bool(self._database.fetch_scalar(query, *values))


def read_trial_result(stored: str) -> TrialResult:
    values = json.loads(stored)
    return TrialResult(**values | {"outcome": Outcome(values["outcome"])})


def _compute_mean(scores: list[float]) -> float | None:
    """Equivalent to `statistics.fmean`, whose import would add 5% to the time of `ratchet status`."""
    return math.fsum(scores) / len(scores) if scores else None
