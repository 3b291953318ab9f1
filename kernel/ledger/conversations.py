"""The steps of conversations: rows of `calls` that have a `step`, and their rows of `tool_results`.

A step stores only what it adds to the conversation, so storage grows linearly.
"""

from typing import NamedTuple

from .repository import Repository


class StoredStep(NamedTuple):
    call_id: int
    number: int
    model: str
    prompt: str
    reply: str
    finish: str
    message: str  # JSON
    input_tokens: int
    output_tokens: int
    results: list[str]  # JSON, for the tool calls that have run


class ConversationRepository(Repository):
    def list_steps(
        self, purpose: str | None, candidate_id: int | None, first_step: int = 1
    ) -> list[StoredStep]:
        """Return the answered steps, from `first_step` on, that match each argument that is not None."""
        filters = {"purpose": purpose, "candidate": candidate_id}
        filters = {column: value for column, value in filters.items() if value is not None}
        # With a candidate, the unary plus keeps SQLite from scanning every call of the purpose.
        condition = " AND ".join(
            f"{'+' * (column == 'purpose' and len(filters) > 1)}{column} = ?" for column in filters
        )
        query = f"SELECT * FROM calls WHERE {condition} AND step >= ? AND state = 'answered' ORDER BY id"
        load_text = self._database.load_text
        return [
            StoredStep(
                row["id"],
                row["step"],
                row["model"],
                load_text(row["prompt"]),
                load_text(row["reply"]),
                row["finish"],
                load_text(row["message"]),
                row["input_tokens"],
                row["output_tokens"],
                self._list_results(row["id"]),
            )
            for row in self._database.fetch_all(query, *filters.values(), first_step)
        ]

    def save_result(self, call_id: int, call_index: int, result: str) -> None:
        """Record a tool's result. It is flushed with the next call, and can be computed again until then."""
        with self._database.transaction():
            result_hash = self._database.store_text(result)
            self._database.insert_row("tool_results", call=call_id, call_index=call_index, result=result_hash)

    def _list_results(self, call_id: int) -> list[str]:
        query = "SELECT result FROM tool_results WHERE call = ? ORDER BY call_index"
        return [self._database.load_text(row["result"]) for row in self._database.fetch_all(query, call_id)]
