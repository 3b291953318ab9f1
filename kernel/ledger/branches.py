"""The `branches` table: each branch's champion, running totals and last stop."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..stop_reasons import Stop, StopReason
from .repository import BranchScopedRepository


@dataclass(frozen=True)
class PublicBranchState:
    name: str
    seed_commit: str | None
    champion_commit: str | None
    public_score: float | None
    stop: Stop | None
    candidates: int
    tokens: int
    usd: float
    unpriced_calls: int
    held_tokens: int  # an upper bound on the tokens that unconfirmed calls used
    held_usd: float
    seconds: float
    policy_seconds: float


@dataclass(frozen=True)
class BranchState(PublicBranchState):
    """`holdout_score`, `final_comparison` and the message of `stop` are for the terminal only."""

    holdout_score: float | None
    final_comparison: dict[str, Any] | None


class BranchRepository(BranchScopedRepository):
    def create_branch(self) -> None:
        self._database.fetch_all("INSERT OR IGNORE INTO branches (name) VALUES (?)", self._branch)

    def get_state(self) -> PublicBranchState:
        values, stop = self._read_row()
        del values["holdout_score"], values["final_comparison"]
        return PublicBranchState(**values, stop=stop and Stop(stop.reason, stop.public_message))

    def get_full_state(self) -> BranchState:
        values, stop = self._read_row()
        values["final_comparison"] = json.loads(values["final_comparison"] or "null")
        return BranchState(**values, stop=stop)

    def set_champion_commit(self, commit: str) -> None:
        """The first commit that is set also becomes the branch's `seed_commit`."""
        query = "UPDATE branches SET champion_commit = ?1, seed_commit = coalesce(seed_commit, ?1) WHERE name = ?2"
        self._database.fetch_all(query, commit, self._branch)

    def set_champion_scores(self, public_score: float | None, holdout_score: float | None) -> None:
        self._update_branch(public_score=public_score, holdout_score=holdout_score)

    def set_final_comparison(self, comparison: Mapping[str, Any] | None) -> None:
        self._update_branch(final_comparison=comparison)

    def set_stop(self, stop: Stop | None) -> None:
        self._update_branch(stop_kind=stop and stop.reason, stop_reason=stop and stop.message)

    def add_run_time(self, seconds: float) -> None:
        self._increment_totals(seconds=seconds)

    def add_self_improvement_time(self, seconds: float) -> None:
        self._increment_totals(policy_seconds=seconds)

    def _read_row(self) -> tuple[dict[str, Any], Stop | None]:
        values = dict(self._database.fetch_all("SELECT * FROM branches WHERE name = ?", self._branch)[0])
        kind, message = values.pop("stop_kind"), values.pop("stop_reason")
        return values, Stop(StopReason(kind), message) if kind else None

    def _update_branch(self, **columns: Any) -> None:
        self._database.update_rows("branches", {"name": self._branch}, **columns)
