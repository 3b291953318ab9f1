"""The holdout data of a report. All other report data comes from queries that return no holdout data."""

from dataclasses import dataclass, field

from ..branch_history import BranchHistory
from ..show import Evidence, build_evidence


@dataclass(frozen=True)
class HoldoutData:
    """Empty in a public report. It includes durations, in which a candidate could encode a holdout case."""

    evidence_by_generation: dict[int | None, Evidence] = field(default_factory=dict)
    evidence_by_candidate: dict[int | None, Evidence] = field(default_factory=dict)
    reason_by_generation: dict[int, str] = field(default_factory=dict)
    seconds_by_generation: dict[int, float] = field(default_factory=dict)


def read_holdout_data(branch_history: BranchHistory) -> HoldoutData:
    data = HoldoutData()
    for trial in branch_history.repositories.trials.list_decided():
        evidence = build_evidence(trial.verdict, branch_history.has_speedup_scores(trial.layer))
        data.evidence_by_generation[trial.generation] = data.evidence_by_candidate[trial.candidate] = evidence
    for generation in branch_history.repositories.generations.list_finished():
        data.reason_by_generation[generation.number] = generation.reason
        if generation.ended:
            data.seconds_by_generation[generation.number] = generation.ended - generation.started
    return data
