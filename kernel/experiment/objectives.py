"""One entry of `judge.objectives`, with its entry of `judge.margins`."""

from collections.abc import Mapping
from typing import NamedTuple

Metrics = Mapping[str, float]


class Objective(NamedTuple):
    name: str
    direction: str
    margin: float | str = 0.0  # in the metric's unit, or a percentage of the champion's value, such as "5%"

    @property
    def sign(self) -> int:
        return 1 if self.direction == "maximize" else -1

    def compute_gain(self, challenger: Metrics, champion: Metrics) -> float:
        """Positive where the challenger is better."""
        return self.sign * (challenger[self.name] - champion[self.name])

    def compute_surplus(self, challenger: Metrics, champion: Metrics) -> float:
        """Return the gain plus the margin. It is negative where the challenger loses more than the margin."""
        margin = self.margin
        if isinstance(margin, str):
            margin = float(margin.removesuffix("%")) / 100 * abs(champion[self.name])
        return self.compute_gain(challenger, champion) + margin


def list_objectives(directions: Mapping[str, str], margins: Mapping[str, float | str]) -> list[Objective]:
    return [Objective(name, direction, margins.get(name, 0.0)) for name, direction in directions.items()]
