"""`.ratchet/state.json`: a view of the ledger, in schema 2, for tools that do not read SQLite."""

import json
import os
from datetime import UTC, datetime
from typing import Any

from ...kernel.ledger import BranchLedger
from ...kernel.ledger.generations import GenerationRecord
from ...kernel.names import STATE
from ...kernel.outcomes import Outcome

OUTCOMES_WITHOUT_ERROR = (Outcome.DEPLOYED, Outcome.NO_CHANGES, Outcome.REJECTED)


def write_state(branch: BranchLedger) -> None:
    history = [_build_entry(record) for record in branch.generations.list_finished()]
    generation = history[-1]["generation"] if history else 0
    state = {"schema_version": 2, "branch": branch.name, "generation": generation, "history": history}
    path = branch.ledger.root / STATE / "state.json"
    temporary_path = path.with_suffix(".draft")
    temporary_path.write_text(json.dumps(state))
    os.replace(temporary_path, path)


def _build_entry(record: GenerationRecord) -> dict[str, Any]:
    end_time = record.ended or record.started
    optional_fields = {
        "duration_seconds": round(end_time - record.started, 3),
        "changed_files": record.changed_files or None,
        "commit": record.promoted_commit,
        "rollback_commit": record.rollback_commit,
        "review": record.review,
        "error": None if record.outcome in OUTCOMES_WITHOUT_ERROR else record.reason,
    }
    return {
        "generation": record.number,
        "strategy": record.strategy,
        "outcome": record.outcome,
        "timestamp": datetime.fromtimestamp(end_time, UTC).isoformat(),
        **{key: value for key, value in optional_fields.items() if value is not None},
    }
