"""The `candidates` table. A candidate moves through the stages `asked`, `proposed` and `screened`."""

import json
import time
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

from ..file_trees import Files, build_file_manifest, compute_file_changes, hash_files
from ..outcomes import Outcome, ResultCause, ScreeningResult
from .database import Row
from .repository import BranchScopedRepository

ORIGIN_COLUMNS = ("layer", "parent", "island", "strategy", "role", "model")
# The unary plus keeps SQLite from choosing the index on the branch, which would read its whole history.
SAME_EVALUATION = "+branch = ? AND basis = ?"


class Stage(StrEnum):
    ASKED = "asked"  # a model call is in flight
    SUSPENDED = "suspended"  # an unfinished conversation with tools that no process runs
    PROPOSED = "proposed"
    SCREENED = "screened"
    GIVEN = "given"  # scored but not proposed: an initial program, or a rescored earlier one


@dataclass
class Candidate:
    layer: str
    parent: int | None = None
    island: int = 0
    strategy: str = ""
    role: str = ""
    model: str = ""
    note: str = ""
    files: Files | None = None  # None until a reply has been applied, and where none could be
    screening: ScreeningResult | None = None
    id: int = 0


@dataclass(frozen=True)
class EvaluationContext:
    """The inputs of a score other than the candidate. Scores are comparable only if `fingerprint` is equal."""

    fingerprint: str
    image_id: str


class CandidateRepository(BranchScopedRepository):
    def insert_candidate(self, candidate: Candidate) -> None:
        """Store it at the stage `asked`, and set `candidate.id`."""
        origin = {column: getattr(candidate, column) for column in ORIGIN_COLUMNS}
        candidate.id = self._database.insert_row(
            "candidates", branch=self._branch, stage=Stage.ASKED, created=time.time(), **origin
        )

    def save_proposal(self, candidate: Candidate, parent_files: Files) -> None:
        """Store its files, or the result that explains why it has none. Insert it first if it has no id."""
        columns: dict[str, Any] = {"stage": Stage.PROPOSED, "note": candidate.note}
        store_text = self._database.store_text
        with self._database.transaction():
            if not candidate.id:
                self.insert_candidate(candidate)
            if candidate.screening:
                columns |= vars(candidate.screening)
            if candidate.files is not None:
                changes = compute_file_changes(parent_files, candidate.files).items()
                columns["edits"] = {
                    path: None if text is None else store_text(text) for path, text in changes
                }
                columns["tree"] = store_text(build_file_manifest(candidate.files))
            self._update_candidate(candidate.id, **columns)

    def save_screening_result(
        self, candidate: Candidate, generation: int, context: EvaluationContext
    ) -> None:
        """Assign the candidate to `generation`, and count it."""
        with self._database.transaction():
            self._set_stage(candidate, Stage.SCREENED, generation, context)
            self._increment_totals(candidates=1)

    def replace_screening_result(self, candidate: Candidate) -> None:
        self._update_candidate(candidate.id, **vars(candidate.screening))

    def insert_baseline_candidate(self, candidate: Candidate, context: EvaluationContext) -> None:
        with self._database.transaction():
            self.save_proposal(candidate, {})
            self._set_stage(candidate, Stage.GIVEN, 0, context)

    def insert_imported_candidate(self, candidate: Candidate, generation: int, created: float) -> int:
        """Store and count a candidate that another tool screened, without files, and return its id."""
        columns = {column: getattr(candidate, column) for column in (*ORIGIN_COLUMNS, "note")}
        columns |= {"stage": Stage.SCREENED, "generation": generation, "created": created}
        with self._database.transaction():
            self._increment_totals(candidates=1)
            return self._database.insert_row(
                "candidates", branch=self._branch, **columns, **vars(candidate.screening)
            )

    def delete_candidate(self, candidate_id: int) -> None:
        """Delete a proposal that got no reply. Its id is never reused."""
        self._database.fetch_all(
            "DELETE FROM candidates WHERE id = ? AND stage = ?", candidate_id, Stage.ASKED
        )

    def suspend_candidate(self, candidate_id: int) -> None:
        self._update_candidate(candidate_id, stage=Stage.SUSPENDED)

    def claim_suspended_candidate(self, candidate_id: int) -> bool:
        """Return it to the stage `asked`. Return False if another process did so first."""
        with self._database.transaction():
            self._database.update_rows(
                "candidates", {"id": candidate_id, "stage": Stage.SUSPENDED}, stage=Stage.ASKED
            )
            return bool(self._database.fetch_scalar("SELECT changes()"))

    def reset_failed_results(self, generation: int) -> None:
        """Return the open generation's `verification_failed` candidates to the stage `proposed`."""
        self._reset_results(generation, "outcome = ?", Outcome.VERIFICATION_FAILED)

    def reset_stale_results(self, generation: int, layer: str, evaluation_fingerprint: str) -> None:
        """Return the candidates screened under another evaluation fingerprint to the stage `proposed`."""
        self._reset_results(generation, "layer = ? AND basis != ?", layer, evaluation_fingerprint)

    def clear_fingerprint(self, candidate_id: int) -> None:
        """Prevent this result from being reused for a later duplicate."""
        self._update_candidate(candidate_id, fingerprint=None)

    def find_candidate(self, candidate_id: int) -> Candidate | None:
        return next(iter(self._load_candidates("id = ?", candidate_id)), None)

    def get_candidate(self, candidate_id: int) -> Candidate:
        return self._load_candidates("id = ?", candidate_id)[0]

    def get_output(self, candidate_id: int) -> str:
        """Return the candidate's captured output, which may quote the acceptance tests."""
        return str(self._database.fetch_scalar("SELECT output FROM candidates WHERE id = ?", candidate_id))

    def list_generation(self, generation: int) -> list[Candidate]:
        return self._load_candidates("branch = ? AND generation = ?", self._branch, generation)

    def list_unscreened(self, layer: str) -> dict[int, Stage]:
        """Return the stage of each candidate that belongs to no generation yet, by id and oldest first."""
        query = "SELECT id, stage FROM candidates WHERE branch = ? AND generation IS NULL AND layer = ? ORDER BY id"
        return {
            row["id"]: Stage(row["stage"]) for row in self._database.fetch_all(query, self._branch, layer)
        }

    def find_result(
        self, fingerprint: str, evaluation_fingerprint: str
    ) -> tuple[int, ScreeningResult] | None:
        """Return the id and the result of the first screened candidate with this syntax tree."""
        query = f"SELECT * FROM candidates WHERE fingerprint = ? AND {SAME_EVALUATION} ORDER BY id LIMIT 1"
        row = self._database.fetch_one(query, fingerprint, self._branch, evaluation_fingerprint)
        return (row["id"], read_screening(row)) if row else None

    def find_first_generation(self, files: Files, evaluation_fingerprint: str) -> int | None:
        """Return the generation that first screened exactly these files."""
        query = f"SELECT generation FROM candidates WHERE tree = ? AND {SAME_EVALUATION} ORDER BY id LIMIT 1"
        generation: int | None = self._database.fetch_scalar(
            query, hash_files(files), self._branch, evaluation_fingerprint
        )
        return generation

    def find_scored_candidate(self, files: Files, evaluation_fingerprint: str) -> Candidate | None:
        condition = f"tree = ? AND {SAME_EVALUATION} AND score NOT NULL"
        candidates = self._load_candidates(
            condition, hash_files(files), self._branch, evaluation_fingerprint, limit=1
        )
        return next(iter(candidates), None)

    def find_last_provider_error(self) -> str | None:
        query = "SELECT reason FROM candidates WHERE branch = ? AND cause = ? ORDER BY id DESC LIMIT 1"
        reason: str | None = self._database.fetch_scalar(query, self._branch, ResultCause.PROVIDER_ERROR)
        return reason

    def load_files(self, tree_hash: str) -> dict[str, str]:
        load_text = self._database.load_text
        return {path: load_text(text_hash) for path, text_hash in json.loads(load_text(tree_hash)).items()}

    def _load_candidates(self, condition: str, *parameters: Any, limit: int = -1) -> list[Candidate]:
        query = f"SELECT * FROM candidates WHERE {condition} ORDER BY id LIMIT ?"
        return [
            Candidate(
                **{column: row[column] for column in (*ORIGIN_COLUMNS, "id", "note")},
                files=self.load_files(row["tree"]) if row["tree"] else None,
                screening=read_screening(row) if row["outcome"] else None,
            )
            for row in self._database.fetch_all(query, *parameters, limit)
        ]

    def _set_stage(
        self, candidate: Candidate, stage: Stage, generation: int, context: EvaluationContext
    ) -> None:
        columns = {
            "stage": stage,
            "generation": generation,
            "basis": context.fingerprint,
            "image": context.image_id,
        }
        self._update_candidate(candidate.id, **columns, **vars(candidate.screening))

    def _reset_results(self, generation: int, condition: str, *parameters: Any) -> None:
        query = (
            "UPDATE candidates SET stage = 'proposed', generation = NULL, outcome = NULL, basis = NULL "
            f"WHERE branch = ? AND generation = ? AND tree NOT NULL AND {condition}"
        )
        with self._database.transaction():
            self._database.fetch_all(query, self._branch, generation, *parameters)
            self._increment_totals(candidates=-self._database.fetch_scalar("SELECT changes()"))

    def _update_candidate(self, candidate_id: int, **columns: Any) -> None:
        self._database.update_rows("candidates", {"id": candidate_id}, **columns)


def read_screening(row: Row) -> ScreeningResult:
    values = {field.name: row[field.name] for field in fields(ScreeningResult)}
    values |= {column: json.loads(row[column]) for column in ("gates", "scores", "metrics")}
    values |= {"outcome": Outcome(row["outcome"]), "cause": row["cause"] and ResultCause(row["cause"])}
    return ScreeningResult(**values)
