"""A branch's Pareto front, for `status`, `report` and `harvest`."""

from dataclasses import dataclass

from ...kernel.experiment.objectives import Objective, list_objectives
from ..evolution.pareto_front import FrontPoint, read_points, select_front
from .branch_history import BranchHistory


@dataclass(frozen=True)
class Front:
    objectives: dict[str, str]  # each one's direction, by name
    champion: FrontPoint | None  # it need not be among `points`, because public means decide no promotion
    points: list[FrontPoint]  # best first in the first objective

    def format_objectives(self) -> str:
        return ", ".join(f"{direction} {name}" for name, direction in self.objectives.items())

    def describe_point(self, point: FrontPoint) -> str:
        return "champion" if point == self.champion else point.describe_trial()


def read_scored_points(branch_history: BranchHistory) -> list[FrontPoint]:
    """Return every candidate that could be on the front under the latest judge. Empty without objectives."""
    if not (objectives := _list_objectives(branch_history)):
        return []
    branch, layer = branch_history.repositories, branch_history.layer
    return read_points(branch, layer, objectives, branch.searches.load_state(layer).get("basis", ""))


def read_front(branch_history: BranchHistory) -> Front | None:
    if not (points := read_scored_points(branch_history)):
        return None
    objectives, generations = (
        _list_objectives(branch_history),
        branch_history.history.list_generations(finished_only=True),
    )
    champion_ids = {row.candidate for row in generations if row.outcome == "deployed"}
    baselines = branch_history.repositories.reports.list_baselines(branch_history.layer)
    champion_ids |= {row.id for row in baselines if row.parent is None}
    # The sort is stable, so a champion stays on the front where other candidates equal it.
    champions = [point for point in reversed(points) if point.candidate in champion_ids]
    return Front(
        {objective.name: objective.direction for objective in objectives},
        next(iter(champions), None),
        select_front(objectives, [*champions, *points], lambda point: point.metrics),
    )


def _list_objectives(branch_history: BranchHistory) -> list[Objective]:
    return list_objectives(branch_history.settings.get("judge", {}).get("objectives", {}), {})
