"""The comparison of the initial program and the champion that ends a run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ...kernel.names import STATE
from ..common.intervals import Estimate
from ..common.pluralization import format_count
from ..common.speedup import Speedup

FINAL_USES_FILE = "final-uses.jsonl"


@dataclass(frozen=True)
class ObjectiveComparison:
    initial: Estimate
    champion: Estimate
    gain: Estimate  # paired; positive is better in either direction


@dataclass(frozen=True)
class Comparison:
    """Means with 95% intervals, over the cases that both programs finished."""

    cases: int
    initial: Estimate | None
    champion: Estimate | None
    gain: Estimate | None  # paired; positive is better in either `judge.direction`
    initial_failures: int
    champion_failures: int
    objectives: dict[str, ObjectiveComparison] = field(default_factory=dict)  # of `judge.objectives`
    speedup: Speedup | None = None  # the champion's, with `judge.unit: speedup`
    metric_totals: dict[str, float] = field(default_factory=dict)  # the champion's, over these cases

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        objectives = {
            name: ObjectiveComparison(**_load_estimates(estimates))
            for name, estimates in values.get("objectives", {}).items()
        }
        loaded_values = _load_estimates(values)
        loaded_values["objectives"] = objectives
        loaded_values["speedup"] = values.get("speedup") and Speedup(**values["speedup"])
        return cls(**values | loaded_values)

    def format_summary(self) -> str:
        if not self.gain:
            summary = "the initial program and the champion finished no case in common"
        elif self.objectives:
            summary = (
                "; ".join(
                    f"{name} from {each.initial} to {each.champion}, gain {each.gain}"
                    for name, each in self.objectives.items()
                )
                + " (95% intervals)"
            )
        elif self.speedup:
            summary = f"the champion is {self.speedup}"
        elif self.gain.mean == 0 and not self.gain.margin:
            summary = f"initial program {self.initial}, and the champion scored the same on each case"
        else:
            summary = (
                f"initial program {self.initial}, champion {self.champion}, gain {self.gain} (95% intervals)"
            )
        if self.initial_failures or self.champion_failures:
            summary += f"; the initial program failed {self.initial_failures} and the champion {self.champion_failures}"
        return f"On {format_count(self.cases, 'case')} that no trial used: {summary}."


def _load_estimates(values: dict[str, Any]) -> dict[str, Any]:
    return {name: Estimate(**values[name]) for name in ("initial", "champion", "gain") if values[name]}


def count_final_uses(root: Path) -> int:
    """Return how often the final cases have been used, on any branch."""
    try:
        return (root / STATE / FINAL_USES_FILE).read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0
