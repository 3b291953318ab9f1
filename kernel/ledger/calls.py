"""The `calls` table: one row for each attempt at a model call, with its reservation and its cost."""

import time
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ..file_trees import hash_text
from .repository import BranchScopedRepository

UNCONFIRMED = "unconfirmed"  # the `finish` of a failed attempt that may have been billed
# A failed attempt is billed if the provider stated its usage.
IS_BILLED = "(state = 'answered' OR input_tokens + output_tokens > 0 OR usd > 0)"
BILLED_COST = (
    "coalesce(sum(input_tokens + output_tokens), 0), CASE WHEN count(usd) = count(*) THEN total(usd) END"
)
RECENT_CALLS = "FROM calls WHERE id > (SELECT max(id) FROM calls) - 200 AND +branch = ? AND model = ?"
LAYER_CALLS = """
    SELECT state, finish, prompt, usd, input_tokens + output_tokens AS tokens FROM calls
    WHERE purpose = ?3 AND branch = ?1
    UNION ALL
    SELECT state, finish, prompt, usd, input_tokens + output_tokens FROM calls WHERE candidate IN (
        SELECT id FROM candidates WHERE branch = ?1 AND generation IS NULL AND layer = ?2
        UNION ALL
        SELECT c.id FROM generations g CROSS JOIN candidates c ON c.branch = g.branch AND c.generation = g.number
        WHERE g.branch = ?1 AND g.layer = ?2
    )
"""


class CallState(StrEnum):
    ASKED = "asked"
    ANSWERED = "answered"
    FAILED = "failed"
    LOST = "lost"  # its process exited while the call was in flight


class Cost(NamedTuple):
    tokens: int
    usd: float | None  # None where the price is unknown


class StoredReply(NamedTuple):
    text: str
    finish: str
    version: str
    message: str | None = None  # for a step of a conversation: JSON with its tool calls


class CallCost(NamedTuple):
    cost: Cost
    unconfirmed_prompt: str | None  # set where the cost is unknown, and only the prompt bounds it


@dataclass(frozen=True)
class CallResult:
    seconds: float
    reply: StoredReply | None = None  # None for a failed attempt
    usage: tuple[int, int, float | None] | None = None  # input tokens, output tokens and dollars, where known


class CallRepository(BranchScopedRepository):
    def begin_call(
        self,
        purpose: str,
        candidate_id: int | None,
        model: str,
        prompt: str,
        reserved: Cost,
        step: int | None = None,
    ) -> int:
        """Durably record a call that is about to be sent, and add `reserved` to the branch's reservations.

        `step` numbers the calls of a conversation from 1. After the first, `prompt` is only the text that it adds.
        """
        columns = {"branch": self._branch, "candidate": candidate_id, "purpose": purpose, "model": model}
        with self._database.transaction(durable=True):
            self._increment_totals(held_tokens=reserved.tokens, held_usd=reserved.usd or 0)
            prompt_hash = self._database.store_text(prompt)
            return self._database.insert_row(
                "calls", state=CallState.ASKED, started=time.time(), prompt=prompt_hash, step=step, **columns
            )

    def finish_call(self, call_id: int, result: CallResult, released: Cost) -> None:
        """Record the result, add its usage to the branch's spending, and subtract `released` from its reservations.

        A reply is durable. A failed attempt need not be: if its record is lost, its reservation stays in place.
        """
        input_tokens, output_tokens, usd = result.usage or (0, 0, 0.0)
        columns: dict[str, object] = {
            "state": CallState.FAILED,
            "finish": UNCONFIRMED,
            "seconds": result.seconds,
        }
        if result.usage:
            columns |= {
                "finish": None,
                "input_tokens": input_tokens,
                "output_tokens": output_tokens,
                "usd": usd,
            }
        with self._database.transaction(durable=result.reply is not None):
            if reply := result.reply:
                columns |= {"state": CallState.ANSWERED, "finish": reply.finish, "version": reply.version}
                columns["reply"] = self._database.store_text(reply.text)
                columns["message"] = reply.message and self._database.store_text(reply.message)
            self._database.update_rows("calls", {"id": call_id}, **columns)
            self._increment_totals(
                tokens=input_tokens + output_tokens,
                usd=usd or 0,
                unpriced_calls=usd is None,
                held_tokens=-released.tokens,
                held_usd=-(released.usd or 0),
            )

    def mark_calls_lost(self) -> None:
        """Mark in-flight calls as lost. They may have been billed, so their reservations are not released."""
        self._database.update_rows(
            "calls", {"branch": self._branch, "state": CallState.ASKED}, state=CallState.LOST
        )

    def assign_calls(self, purpose: str, candidate_id: int) -> None:
        self._database.update_rows("calls", {"purpose": purpose}, candidate=candidate_id)

    def find_reply(
        self, *, candidate_id: int | None = None, purpose: str | None = None, prompt: str | None = None
    ) -> StoredReply | None:
        """Return the latest paid reply, outside any conversation, that matches every argument given.

        A prompt matches on this branch only.
        """
        filters: dict[str, object] = {"candidate": candidate_id, "purpose": purpose}
        filters |= {"prompt": hash_text(prompt), "+branch": self._branch} if prompt else {}
        filters = {column: value for column, value in filters.items() if value is not None}
        condition = " AND ".join([*(f"{column} = ?" for column in filters), "step IS NULL"])
        query = f"SELECT reply, finish, version FROM calls WHERE {condition} AND state = 'answered' ORDER BY id DESC"
        row = self._database.fetch_one(f"{query} LIMIT 1", *filters.values())
        return (
            StoredReply(self._database.load_text(row["reply"]), row["finish"], row["version"] or "")
            if row
            else None
        )

    def count_in_flight(self) -> int:
        return int(
            self._database.fetch_scalar(
                "SELECT count(*) FROM calls WHERE branch = ? AND state = 'asked'", self._branch
            )
        )

    def count_unconfirmed(self) -> int:
        query = "SELECT count(*) FROM calls WHERE branch = ? AND (state = 'lost' OR finish = ?)"
        return int(self._database.fetch_scalar(query, self._branch, UNCONFIRMED))

    def list_run_states(self, run_id: int) -> set[CallState]:
        query = (
            "SELECT DISTINCT state FROM calls WHERE branch = ? "
            "AND started >= (SELECT started FROM runs WHERE id = ?)"
        )
        return {CallState(row["state"]) for row in self._database.fetch_all(query, self._branch, run_id)}

    def find_max_recent_cost(self, model: str) -> float | None:
        usd: float | None = self._database.fetch_scalar(
            f"SELECT max(usd) {RECENT_CALLS}", self._branch, model
        )
        return usd

    def get_mean_recent_output_tokens(self, model: str, purpose: str) -> float:
        query = f"SELECT avg(output_tokens) {RECENT_CALLS} AND state = 'answered' AND +purpose = ?"
        return float(self._database.fetch_scalar(query, self._branch, model, purpose) or 0)

    def get_mean_cost(self, purpose: str) -> tuple[float, float]:
        """Return the mean tokens and dollars of the answered calls with this purpose."""
        query = (
            "SELECT coalesce(avg(input_tokens + output_tokens), 0), coalesce(avg(usd), 0) FROM calls "
            "WHERE purpose = ? AND branch = ? AND state = 'answered'"
        )
        tokens, usd = self._database.fetch_all(query, purpose, self._branch)[0]
        return tokens, usd

    def list_layer_costs(self, layer: str, purpose: str) -> list[CallCost]:
        """Return the cost of each call that was made for a candidate of `layer`, or with `purpose`."""
        return [
            CallCost(
                Cost(row["tokens"], row["usd"]),
                self._database.load_text(row["prompt"])
                if row["state"] in (CallState.ASKED, CallState.LOST) or row["finish"] == UNCONFIRMED
                else None,
            )
            for row in self._database.fetch_all(LAYER_CALLS, self._branch, layer, purpose)
        ]
