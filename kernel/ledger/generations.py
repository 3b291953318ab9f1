"""The `generations` table. At most one generation of a branch is open, that is, without an outcome."""

import json
import time
from dataclasses import asdict, dataclass, field, fields

from ..outcomes import Outcome
from .database import Row
from .repository import BranchScopedRepository


@dataclass
class Generation:
    """The open generation, which its controller updates and saves."""

    number: int
    layer: str
    base_commit: str
    candidate: int | None = None
    strategy: str = ""
    changed_files: list[str] = field(default_factory=list)
    review: str | None = None
    promoted_commit: str | None = None
    rollback_commit: str | None = None


@dataclass(frozen=True)
class GenerationRecord:
    """A generation as stored. `reason` may quote the holdout, and is for the terminal only."""

    number: int
    run: int | None
    layer: str
    pid: int | None
    started: float
    ended: float | None
    base_commit: str | None
    outcome: Outcome | None
    reason: str
    candidate: int | None
    strategy: str
    changed_files: list[str]
    review: str | None
    promoted_commit: str | None
    rollback_commit: str | None


class GenerationRepository(BranchScopedRepository):
    def get_last_finished_number(self) -> int:
        query = "SELECT number FROM generations WHERE branch = ? AND outcome NOT NULL ORDER BY number DESC LIMIT 1"
        return self._database.fetch_scalar(query, self._branch) or 0

    def find_record(self, number: int) -> GenerationRecord | None:
        row = self._database.fetch_one(
            "SELECT * FROM generations WHERE branch = ? AND number = ?", self._branch, number
        )
        return _read_record(row) if row else None

    def list_finished(self) -> list[GenerationRecord]:
        query = "SELECT * FROM generations WHERE branch = ? AND outcome NOT NULL ORDER BY number"
        return [_read_record(row) for row in self._database.fetch_all(query, self._branch)]

    def find_open_generation(self) -> Generation | None:
        record = self.find_record(self.get_last_finished_number() + 1)
        if not record:
            return None
        return Generation(**{field.name: getattr(record, field.name) for field in fields(Generation)})

    def count_since_promotion(self, layer: str) -> int:
        """Return the number of finished generations of `layer` after its last deployed one."""
        query = (
            "SELECT outcome FROM generations WHERE branch = ? AND layer = ? AND outcome NOT NULL "
            "ORDER BY number DESC"
        )
        outcomes = [row["outcome"] for row in self._database.fetch_all(query, self._branch, layer)]
        return [*outcomes, Outcome.DEPLOYED].index(Outcome.DEPLOYED)

    def find_last_layer(self, other_than: str) -> str | None:
        query = "SELECT layer FROM generations WHERE branch = ? AND layer != ? ORDER BY number DESC LIMIT 1"
        layer: str | None = self._database.fetch_scalar(query, self._branch, other_than)
        return layer

    def begin_generation(self, layer: str, base_commit: str, run_id: int, pid: int) -> Generation:
        """Start the next generation, or resume the open one, which keeps its own layer."""
        with self._database.transaction():
            generation = self.find_open_generation()
            if not generation:
                generation = Generation(self.get_last_finished_number() + 1, layer, base_commit)
                self._database.insert_row(
                    "generations", branch=self._branch, started=time.time(), **vars(generation)
                )
            generation.base_commit = base_commit
            self._update_generation(generation, run=run_id, pid=pid)
        return generation

    def insert_imported_generation(self, record: GenerationRecord) -> None:
        self._database.insert_row("generations", branch=self._branch, **asdict(record))

    def save_generation(self, generation: Generation, reason: str = "") -> None:
        self._update_generation(generation, reason=reason)

    def finish_generation(self, generation: Generation, outcome: Outcome, reason: str) -> None:
        """`reason` may quote the holdout, so the winning candidate's row gets only `outcome`."""
        with self._database.transaction(durable=True):
            self._update_generation(generation, outcome=outcome, reason=reason, ended=time.time())
            if generation.promoted_commit or outcome is Outcome.COMMIT_FAILED:
                self._database.update_rows("candidates", {"id": generation.candidate}, outcome=outcome)

    def _update_generation(self, generation: Generation, **columns: object) -> None:
        key = {"branch": self._branch, "number": generation.number}
        self._database.update_rows("generations", key, **vars(generation), **columns)


def _read_record(row: Row) -> GenerationRecord:
    values = {field.name: row[field.name] for field in fields(GenerationRecord)}
    values["outcome"] = row["outcome"] and Outcome(row["outcome"])
    values["changed_files"] = json.loads(row["changed_files"])
    return GenerationRecord(**values)
