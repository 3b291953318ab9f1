"""The result of `submit`, read from the ledger."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...kernel.errors import UsageError
from ...kernel.evaluation.project_tests.baseline import Exclusion, SuiteSummary
from ...kernel.outcomes import Outcome, ScreeningResult
from ..authoring.attempt import PUBLIC, Attempt, build_attempt_fields
from .branch_history import open_branch_history


@dataclass(frozen=True)
class Submission(Attempt):
    promoted: bool = field(default=False, metadata=PUBLIC)
    outcome: str = field(default=Outcome.VALIDATION_FAILED, metadata=PUBLIC)
    generation: int | None = field(default=None, metadata=PUBLIC)  # None if nothing was recorded
    candidate: int | None = field(default=None, metadata=PUBLIC)
    commit: str | None = field(default=None, metadata=PUBLIC)  # its promotion, which `deploy_failed` reverts


def read_submission(root: Path, details: dict[str, Any], stop_message: str) -> Submission:
    """`details` are the launcher's `submission` events, merged. Raise UsageError if the run reached no outcome."""
    values = {key: details[key] for key in ("left_out", "merged", "objectives")}
    if "failure" in details:
        return Submission(**build_attempt_fields(ScreeningResult(**details["failure"]), None, None), **values)
    with open_branch_history(root, details["branch"]) as history:
        branch = history.repositories
        record = branch.generations.find_record(details["generation"])
        if not (record and record.outcome and record.candidate):
            raise UsageError(f"The submission was not decided, because the run stopped: {stop_message}.")
        candidate = branch.candidates.get_candidate(record.candidate)
        champion = branch.candidates.get_candidate(candidate.parent or 0)
        assert candidate.screening
        trial = branch.trials.find_generation_result(record.number)
        is_speedup = history.has_speedup_scores(record.layer)
    values |= build_attempt_fields(candidate.screening, champion.screening, trial, is_speedup)
    values["reason"] = record.reason
    tests = details["project_tests"]
    return Submission(
        **values,
        project_tests=SuiteSummary(tests["enforced"], [Exclusion(**each) for each in tests["excluded"]]),
        warnings=details["warnings"],
        promoted=record.outcome is Outcome.DEPLOYED,
        outcome=record.outcome,
        generation=record.number,
        candidate=candidate.id,
        commit=record.promoted_commit,
    )
