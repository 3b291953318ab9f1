"""Read-only bulk queries for `status` and `report`. No rule depends on them, and they read no holdout data."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from .calls import BILLED_COST, IS_BILLED, Cost
from .repository import BranchScopedRepository, Repository

GENERATIONS_PER_BATCH = 200


class CandidateSummary(NamedTuple):
    id: int
    layer: str
    stage: str
    generation: int
    parent: int | None
    strategy: str
    model: str
    outcome: str
    failed_at: str | None
    reason: str
    score: float | None


class CandidateExport(NamedTuple):
    """`scores`, `metrics` and `gates` are JSON."""

    id: int
    branch: str
    generation: int
    layer: str
    stage: str
    parent: int | None
    island: int
    model: str
    strategy: str
    note: str
    outcome: str
    failed_at: str | None
    reason: str
    basis: str | None
    score: float | None
    scores: str
    metrics: str
    gates: str


class BaselineRecord(NamedTuple):
    """A program that was scored but not proposed. A new judge or image always begins with one."""

    id: int
    parent: int | None
    basis: str | None
    image: str | None
    gates: str  # JSON
    finished_generation_count: int | None  # when it was scored; None if it has a parent


class PassingCandidate(NamedTuple):
    id: int
    generation: int
    fingerprint: str | None
    metrics: str  # JSON


class LedgerSummary(Repository):
    """Queries over all branches."""

    def list_branches(self, *, evolved_only: bool) -> list[str]:
        query = "SELECT name FROM branches WHERE seed_commit NOT NULL OR NOT ?"
        return [name for (name,) in self._database.fetch_all(query, evolved_only)]

    def count_trials(self, *, branch: str | None = None, layer: str | None = None) -> int:
        query = (
            "SELECT count(*) FROM trials WHERE branch = coalesce(?, branch) AND layer = coalesce(?, layer)"
        )
        return int(self._database.fetch_scalar(query, branch, layer))

    def find_last_candidate_id(self) -> int | None:
        candidate_id: int | None = self._database.fetch_scalar("SELECT max(id) FROM candidates")
        return candidate_id


class ReportQueries(BranchScopedRepository):
    def count_promotions(self) -> int:
        query = "SELECT count(*) FROM generations WHERE branch = ? AND outcome = 'deployed'"
        return int(self._database.fetch_scalar(query, self._branch))

    def list_candidate_summaries(self) -> list[CandidateSummary]:
        source = "candidates WHERE branch = ? AND generation NOT NULL ORDER BY generation, id"
        return self._database.fetch_records(CandidateSummary, source, self._branch)

    def export_candidates(self) -> Iterator[CandidateExport]:
        """Yield every candidate that has a generation, reading in batches to bound memory."""
        query = "SELECT max(generation) FROM candidates WHERE branch = ?"
        source = "candidates WHERE branch = ? AND generation >= ? AND generation < ? ORDER BY generation, id"
        for first in range(
            0, (self._database.fetch_scalar(query, self._branch) or 0) + 1, GENERATIONS_PER_BATCH
        ):
            end = first + GENERATIONS_PER_BATCH
            yield from self._database.fetch_records(CandidateExport, source, self._branch, first, end)

    def list_passing_candidates(self, layer: str, basis: str) -> list[PassingCandidate]:
        """Return those that passed every gate under the evaluation fingerprint `basis`, oldest first."""
        source = (
            "candidates WHERE branch = ? AND layer = ? AND basis = ? AND score NOT NULL "
            "AND json_extract(gates, '$.acceptance') != 'skipped' ORDER BY id"
        )
        return self._database.fetch_records(PassingCandidate, source, self._branch, layer, basis)

    def list_baselines(self, layer: str) -> list[BaselineRecord]:
        source = (
            "(SELECT *, CASE WHEN parent IS NULL THEN "
            "(SELECT count(*) FROM generations WHERE branch = ?1 AND ended <= created) "
            "END AS finished_generation_count FROM candidates) "
            "WHERE branch = ?1 AND generation = 0 AND layer = ?2 ORDER BY id"
        )
        return self._database.fetch_records(BaselineRecord, source, self._branch, layer)

    def get_candidate_costs(self) -> dict[int, Cost]:
        """Return the billed cost of each candidate, its review included, by id."""
        query = (
            f"SELECT candidate, {BILLED_COST} FROM calls WHERE branch = ? AND {IS_BILLED} GROUP BY candidate"
        )
        rows = self._database.fetch_all(query, self._branch)
        return {candidate_id: Cost(tokens, usd) for candidate_id, tokens, usd in rows}

    def list_distinct_values(
        self, table: Literal["runs", "calls"], column: Literal["version", "seed"]
    ) -> list[str]:
        query = f"SELECT DISTINCT {column} FROM {table} WHERE branch = ? AND {column} NOT NULL"
        return [str(value) for (value,) in self._database.fetch_all(query, self._branch)]
