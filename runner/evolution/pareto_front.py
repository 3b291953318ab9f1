"""The Pareto front of `judge.objectives` on the public cases. It holds no holdout data but verdicts."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...kernel.experiment.objectives import Metrics, Objective
from ...kernel.ledger import BranchLedger

Item = TypeVar("Item")

TRIAL_LABELS = {"better": "won its trial", "not_better": "did not win its trial", None: "had no trial"}


@dataclass(frozen=True)
class FrontPoint:
    candidate: int
    generation: int  # 0 for a program that was scored but not proposed, such as the initial one
    metrics: dict[str, float]  # each objective's mean over the public cases
    trial: str | None  # `better` or `not_better`, against the champion of its day; None if it had no trial

    def describe_trial(self) -> str:
        return TRIAL_LABELS[self.trial]

    def format_metrics(self) -> str:
        return ", ".join(f"{name} {value:z.6g}" for name, value in self.metrics.items())


def describe_objectives(objectives: Sequence[Objective]) -> str:
    """Return a paragraph for the goal that a model reads, or "" if there are no objectives."""
    if not objectives:
        return ""
    descriptions = (
        f"{each.direction} {each.name}"
        + (f" (a loss of up to {each.margin} is tolerated)" if each.margin else "")
        for each in objectives
    )
    return (
        f"\n\nThe objectives are these metrics: {'; '.join(descriptions)}. The score is only the first of them. "
        "A program is promoted if it is better in at least one and no worse in the others. "
        "One that trades an objective for another is kept as an alternative, if no other program beats it in all."
    )


def is_at_least_as_good(objectives: Iterable[Objective], metrics: Metrics, other: Metrics) -> bool:
    return all(objective.compute_gain(metrics, other) >= 0 for objective in objectives)


def select_front(
    objectives: Sequence[Objective], items: Iterable[Item], get_metrics: Callable[[Item], Metrics]
) -> list[Item]:
    """Return the items that no other dominates, best first in the first objective. Of equal items the first stays."""
    front: list[Item] = []
    # In this order, no item can dominate an earlier one.
    for item in sorted(
        items, key=lambda item: [-each.sign * get_metrics(item)[each.name] for each in objectives]
    ):
        if not any(
            is_at_least_as_good(objectives, get_metrics(kept), get_metrics(item)) for kept in reversed(front)
        ):
            front.append(item)
    return front


def read_points(
    branch: BranchLedger, layer: str, objectives: Sequence[Objective], basis: str
) -> list[FrontPoint]:
    """Return the candidates that passed every gate under the evaluation fingerprint `basis`, oldest first.

    A program that was vetoed or failed in its trial is omitted, with its duplicates.
    """
    history, rows = branch.public_history, branch.reports.list_passing_candidates(layer, basis)
    verdicts = {trial.candidate: trial.result for trial in history.list_trials()}
    reviewed_ids = {
        row.candidate for row in history.list_generations(finished_only=True) if row.review is not None
    }
    denied_fingerprints = {
        row.fingerprint
        for row in rows
        if verdicts.get(row.id) == "failed" or (row.id in reviewed_ids and row.id not in verdicts)
    }
    return [
        FrontPoint(
            row.id,
            row.generation,
            {each.name: metrics[each.name] for each in objectives},
            verdicts.get(row.id),
        )
        for row in rows
        if row.fingerprint not in denied_fingerprints and (metrics := json.loads(row.metrics))
    ]
