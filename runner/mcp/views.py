"""The ledger data that a client can read.

Every function called here returns a type without holdout fields. The JSON has the same keys as that of the
command line, so each holdout key is added with a constant empty value.
"""

from pathlib import Path
from typing import Any

from ..reporting.branch_history import open_branch_history
from ..reporting.show import PublicCandidateView, read_public_candidate, read_public_generation
from ..reporting.status import get_public_status


def get_status(root: Path, generation_count: int, branch: str | None = None) -> dict[str, Any]:
    status = get_public_status(root, branch, generation_count)
    return vars(status) | {"champion": vars(status.champion) | {"holdout_score": None}, "final": None}


def get_generation(root: Path, number: int | None, branch: str | None) -> dict[str, Any]:
    with open_branch_history(root, branch) as history, history.ledger.transaction("DEFERRED"):
        view = read_public_generation(history, number)
    return vars(view) | {
        "best": view.best and _serialize_candidate(view.best),
        "reason": None,
        "seconds": None,
    }


def get_candidate(root: Path, candidate_id: int, branch: str | None) -> dict[str, Any]:
    with open_branch_history(root, branch) as history, history.ledger.transaction("DEFERRED"):
        return _serialize_candidate(read_public_candidate(history, candidate_id))


def get_report(root: Path, branches: list[str]) -> dict[str, str]:
    from ..reporting.report import render_public_markdown  # slow to import, and no job needs it

    return {"markdown": render_public_markdown(root, branches)}


def _serialize_candidate(view: PublicCandidateView) -> dict[str, Any]:
    trial = view.trial and vars(view.trial) | {"evidence": None}
    return vars(view) | {"trial": trial, "output": None, "checks": []}
