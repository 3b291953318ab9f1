"""What the models' proposals gained and cost, for planning later ones. It has no holdout fields."""

from typing import NamedTuple

from ..outcomes import Outcome, ResultCause
from .calls import CallState
from .repository import BranchScopedRepository

_SCREENED_PROPOSALS = """
    FROM candidates c LEFT JOIN candidates p ON p.id = c.parent
    WHERE c.branch = ? AND c.generation > ? AND c.layer = ? AND c.basis = ? AND c.model != ''
    AND EXISTS (SELECT 1 FROM calls WHERE candidate = c.id)
"""
_RESULT_COLUMNS = """
    c.model, c.strategy, c.note, c.outcome, c.cause, c.score, p.score AS parent_score,
    (SELECT total(input_tokens + output_tokens) FROM calls WHERE candidate = c.id) AS tokens,
    (SELECT sum(usd) FROM calls WHERE candidate = c.id AND state = 'answered') AS usd
"""


class ProposalResult(NamedTuple):
    model: str
    strategy: str
    note: str
    outcome: Outcome
    is_duplicate: bool
    score: float | None
    parent_score: float | None
    tokens: int  # of all its calls
    usd: float | None  # None where the price is unknown


class ProposalQueries(BranchScopedRepository):
    """Only candidates that a model call produced, and that were screened under `fingerprint`, have results."""

    def list_results(
        self, layer: str, fingerprint: str, limit: int, strategy_prefix: str = ""
    ) -> list[ProposalResult]:
        """Return the latest `limit` results, oldest first."""
        query = (
            f"SELECT {_RESULT_COLUMNS} {_SCREENED_PROPOSALS} AND instr(c.strategy, ?) = 1 "
            "ORDER BY c.generation DESC, c.id DESC LIMIT ?"
        )
        rows = self._database.fetch_all(query, self._branch, 0, layer, fingerprint, strategy_prefix, limit)
        return [
            ProposalResult(
                *(row["model"], row["strategy"], row["note"], Outcome(row["outcome"])),
                row["cause"] == ResultCause.DUPLICATE,
                *(row["score"], row["parent_score"], int(row["tokens"]), row["usd"]),
            )
            for row in reversed(rows)
        ]

    def count_results_since(self, layer: str, fingerprint: str, candidate_id: int) -> int:
        """Count the results that are newer than a candidate, and belong to later generations."""
        generation = self._database.fetch_scalar(
            "SELECT generation FROM candidates WHERE id = ?", candidate_id
        )
        query = f"SELECT count(*) {_SCREENED_PROPOSALS} AND +c.id > ?"
        return int(
            self._database.fetch_scalar(query, self._branch, generation, layer, fingerprint, candidate_id)
        )

    def count_strategy_uses(self, strategy: str, parent_id: int) -> int:
        """Count the children of `parent_id`, at any stage, that were given `strategy`."""
        query = "SELECT count(*) FROM candidates WHERE id > ?1 AND parent = ?1 AND strategy = ?2"
        return int(self._database.fetch_scalar(query, parent_id, strategy))

    def list_replies(self, purpose: str) -> list[str]:
        """Return a text for each answered or in-flight call with `purpose`. It is empty unless it is complete."""
        query = "SELECT reply, finish FROM calls WHERE purpose = ? AND +branch = ? AND state IN (?, ?) ORDER BY id"
        rows = self._database.fetch_all(query, purpose, self._branch, CallState.ANSWERED, CallState.ASKED)
        return [self._database.load_text(row["reply"]) if row["finish"] == "complete" else "" for row in rows]
