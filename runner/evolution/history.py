"""The `history` argument of the search policy, built from the ledger's public view alone."""

from collections import deque
from datetime import UTC, datetime
from statistics import fmean, geometric_mean
from typing import Any

from ...kernel.ledger.public_history import PublicCandidate, PublicHistory
from ...kernel.outcomes import Outcome
from ..search.moves import parse_move

MAX_ENTRIES = 200
MAX_TEXT_LENGTH = 300


class PolicyHistory:
    def __init__(self, source: PublicHistory, layer: str, sign: int, is_speedup: bool = False) -> None:
        self._source, self._layer, self._sign = source, layer, sign
        self._is_speedup = is_speedup
        self.entries = deque[dict[str, Any]](maxlen=MAX_ENTRIES)

    def append_generations(self, first: int, last: int) -> None:
        self.entries += map(
            self._build_entry, self._source.list_candidates(self._layer, first, last, MAX_ENTRIES)
        )

    def _compute_gain(self, pairs: list[tuple[float, float]]) -> float:
        """`pairs` are a candidate's and its parent's scores. Between ratios, 0.5 means 1.50x faster."""
        if self._is_speedup:
            return geometric_mean(new / old for new, old in pairs) - 1
        return self._sign * fmean(new - old for new, old in pairs)

    def _build_entry(self, candidate: PublicCandidate) -> dict[str, Any]:
        """A pruned candidate has a gain too, over the cases that it ran."""
        has_failed = candidate.outcome not in (Outcome.REJECTED, Outcome.DEPLOYED, Outcome.NO_CHANGES)
        pairs = list(zip(candidate.scores, candidate.parent_scores, strict=False))
        return {
            "generation": candidate.generation,
            "strategy": candidate.strategy[:MAX_TEXT_LENGTH],
            "move": parse_move(candidate.strategy),
            "outcome": str(candidate.outcome),
            "gain": self._compute_gain(pairs) if pairs and not has_failed else None,
            "score": candidate.score,
            "error": candidate.reason[:MAX_TEXT_LENGTH] if has_failed else "",
            "note": candidate.note,
            "timestamp": datetime.fromtimestamp(candidate.created, UTC).isoformat(timespec="seconds"),
        }
