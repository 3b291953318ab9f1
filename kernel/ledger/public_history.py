"""The part of the ledger that a policy, a prompt or an MCP client may read.

Its types have no holdout fields. They omit a trial's scores and output, a generation's reason and duration, and a
candidate's output. Only a trial's `result` is exposed.
"""

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..outcomes import Outcome, ResultCause
from .branches import BranchRepository, PublicBranchState
from .calls import BILLED_COST, IS_BILLED, Cost
from .candidates import CandidateRepository
from .database import Row
from .repository import BranchScopedRepository
from .trials import TrialRepository

MAX_ROW_ID = 2**63 - 1
PUBLIC_CANDIDATES = """
    SELECT c.generation, c.strategy, c.outcome, c.cause, c.reason, c.note, c.created, c.score, c.scores,
           p.scores AS parent_scores
    FROM candidates c LEFT JOIN candidates p ON p.id = c.parent
    WHERE c.branch = ? AND c.generation BETWEEN ? AND ? AND c.layer = ?
    ORDER BY c.generation DESC, c.id DESC LIMIT ?
"""
ATTEMPTS = "SELECT * FROM candidates WHERE branch = ? AND layer = ? AND generation NOT NULL"


@dataclass(frozen=True)
class PublicCandidate:
    """A candidate's result on the gates and the public cases."""

    generation: int
    strategy: str
    outcome: Outcome
    reason: str
    note: str
    created: float
    score: float | None
    scores: list[float]
    parent_scores: list[float]


class PublicCandidateRecord(NamedTuple):
    """A candidate as stored, at any stage. `gates`, `scores` and `metrics` are JSON."""

    id: int
    branch: str
    generation: int | None
    layer: str
    parent: int | None
    model: str
    strategy: str
    note: str
    tree: str | None
    basis: str | None
    image: str | None
    outcome: str | None
    failed_at: str | None
    reason: str
    feedback: str
    score: float | None
    gates: str
    scores: str
    metrics: str


@dataclass(frozen=True)
class PublicAttempt:
    """A screened candidate or an initial program, as an agent's tools show it."""

    id: int
    parent: int | None
    note: str
    outcome: Outcome
    failed_at: str | None
    reason: str
    feedback: str
    score: float | None
    scores: list[float]
    metrics: dict[str, float]


class PublicNote(NamedTuple):
    candidate: int
    text: str


class PublicGeneration(NamedTuple):
    number: int
    run: int | None
    layer: str
    pid: int | None
    base_commit: str | None
    outcome: str | None  # None while it is open
    candidate: int | None
    review: str | None
    promoted_commit: str | None
    rollback_commit: str | None


class PublicCall(NamedTuple):
    purpose: str
    state: str
    model: str
    version: str | None
    seconds: float | None
    input_tokens: int
    output_tokens: int
    usd: float | None
    prompt: str
    reply: str | None
    finish: str | None
    step: int | None


class PublicTrial(NamedTuple):
    layer: str
    generation: int | None  # None for `try`
    candidate: int | None
    result: Literal["better", "not_better", "failed"]


class PublicHistory(BranchScopedRepository):
    def get_state(self) -> PublicBranchState:
        return BranchRepository(self._database, self._branch).get_state()

    def list_generations(self, *, finished_only: bool, limit: int | None = None) -> list[PublicGeneration]:
        """Return the latest `limit` generations, or all, oldest first."""
        source = "generations WHERE branch = ? AND (outcome NOT NULL OR NOT ?) ORDER BY number DESC LIMIT ?"
        return self._database.fetch_records(
            PublicGeneration, source, self._branch, finished_only, limit or -1
        )[::-1]

    def get_generation(self, number: int) -> PublicGeneration:
        source = "generations WHERE branch = ? AND number = ?"
        return self._database.fetch_records(PublicGeneration, source, self._branch, number)[0]

    def find_candidate_record(self, candidate_id: int | None) -> PublicCandidateRecord | None:
        """Candidate ids are unique across branches, so the result may belong to another branch."""
        if candidate_id is None or not 0 < candidate_id <= MAX_ROW_ID:
            return None
        records = self._database.fetch_records(PublicCandidateRecord, "candidates WHERE id = ?", candidate_id)
        return next(iter(records), None)

    def get_candidate_record(self, candidate_id: int | None) -> PublicCandidateRecord:
        if not (record := self.find_candidate_record(candidate_id)):
            raise LookupError(f"The ledger has no candidate with id {candidate_id}.")
        return record

    def list_candidate_records(
        self, first_generation: int, last_generation: int
    ) -> list[PublicCandidateRecord]:
        """Return the candidates of the generations `first_generation` to `last_generation`."""
        source = "candidates WHERE branch = ? AND generation BETWEEN ? AND ? ORDER BY generation, id"
        return self._database.fetch_records(
            PublicCandidateRecord, source, self._branch, first_generation, last_generation
        )

    def find_attempt(self, layer: str, candidate_id: int | None) -> PublicAttempt | None:
        return next(iter(self._list_attempts(layer, "AND id = ?", min(candidate_id or 0, MAX_ROW_ID))), None)

    def list_latest_attempts(self, layer: str, limit: int) -> list[PublicAttempt]:
        """Return the newest first."""
        return self._list_attempts(layer, "ORDER BY generation DESC, id DESC LIMIT ?", limit)

    def list_best_attempts(
        self, layer: str, evaluation_fingerprint: str, maximizes: bool, limit: int
    ) -> list[PublicAttempt]:
        """Return the best public score first, without duplicates."""
        clause = "AND basis = ? AND score NOT NULL AND cause IS NULL ORDER BY score * ? DESC, id LIMIT ?"
        return self._list_attempts(layer, clause, evaluation_fingerprint, 1 if maximizes else -1, limit)

    def load_candidate_files(self, candidate_id: int | None) -> dict[str, str] | None:
        if not ((record := self.find_candidate_record(candidate_id)) and record.tree):
            return None
        return CandidateRepository(self._database, self._branch).load_files(record.tree)

    def list_notes(self, layer: str, limit: int = -1, candidate_id: int | None = None) -> list[PublicNote]:
        """Return the layer's notes, or one candidate's, newest first."""
        source = "notes WHERE branch = ? AND layer = ? AND candidate = coalesce(?, candidate) ORDER BY id DESC LIMIT ?"
        return self._database.fetch_records(PublicNote, source, self._branch, layer, candidate_id, limit)

    def list_calls(self, candidate_id: int) -> list[PublicCall]:
        load_text = self._database.load_text
        calls = self._database.fetch_records(
            PublicCall, "calls WHERE candidate = ? ORDER BY id", candidate_id
        )
        return [
            call._replace(prompt=load_text(call.prompt), reply=call.reply and load_text(call.reply))
            for call in calls
        ]

    def get_billed_cost(self, candidate_ids: list[int]) -> Cost:
        query = f"SELECT {BILLED_COST} FROM calls WHERE candidate IN (SELECT value FROM json_each(?)) AND {IS_BILLED}"
        return Cost(*self._database.fetch_all(query, json.dumps(candidate_ids))[0])

    def list_trials(self, candidate_id: int | None = None) -> list[PublicTrial]:
        """Return the results of the branch's trials, or of one candidate's, oldest first."""
        return [
            PublicTrial(
                trial.layer,
                trial.generation,
                trial.candidate,
                "better" if trial.verdict.better else "failed" if trial.verdict.failed_at else "not_better",
            )
            for trial in TrialRepository(self._database, self._branch).list_decided(candidate_id)
        ]

    def list_candidates(
        self, layer: str, first_generation: int, last_generation: int, limit: int
    ) -> list[PublicCandidate]:
        """Return the latest `limit` candidates of these generations, oldest first."""
        return [
            PublicCandidate(
                row["generation"],
                row["strategy"],
                Outcome(row["outcome"]),
                _get_public_reason(row),
                row["note"],
                row["created"],
                row["score"],
                json.loads(row["scores"]),
                json.loads(row["parent_scores"] or "[]"),
            )
            for row in reversed(
                self._database.fetch_all(
                    PUBLIC_CANDIDATES, self._branch, first_generation, last_generation, layer, limit
                )
            )
        ]

    def _list_attempts(self, layer: str, clause: str, *parameters: object) -> list[PublicAttempt]:
        return [
            PublicAttempt(
                **{name: row[name] for name in ("id", "parent", "note", "failed_at", "feedback", "score")},
                **{name: json.loads(row[name]) for name in ("scores", "metrics")},
                outcome=Outcome(row["outcome"]),
                reason=_get_public_reason(row),
            )
            for row in self._database.fetch_all(f"{ATTEMPTS} {clause}", self._branch, layer, *parameters)
        ]


def _get_public_reason(row: Row) -> str:
    """A provider's error can echo a key or an account's details."""
    return "the provider failed" if row["cause"] == ResultCause.PROVIDER_ERROR else str(row["reason"])
