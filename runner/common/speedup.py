"""Scores of an experiment with `judge.unit: speedup`, which are ratios of run times."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .formatting import format_ratio
from .intervals import Estimate, estimate_mean


@dataclass(frozen=True)
class Speedup:
    """The geometric mean of the cases' ratios, and its 95% interval, which one case cannot give."""

    ratio: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return format_ratio(self.ratio)
        low, high = (self.low, self.high) if self.ratio >= 1 else (1 / self.high, 1 / self.low)
        return f"{format_ratio(self.ratio)} (95%: {low:.2f} to {high:.2f})"


@dataclass(frozen=True)
class RatioEstimate(Estimate):
    """`mean` is geometric, so the interval from `low` to `high` is not centred on it."""

    low: float | None
    high: float | None

    def __str__(self) -> str:
        return str(Speedup(self.mean, self.low, self.high))


def estimate_score(scores: Sequence[float], is_speedup: bool) -> Estimate | None:
    """Return the mean of `scores`, which is geometric if they are ratios."""
    if not (is_speedup and (speedup := estimate_speedup(scores))):
        return estimate_mean(scores)
    margin = (speedup.high - speedup.low) / 2 if speedup.low and speedup.high else None
    return RatioEstimate(speedup.ratio, margin, len(scores), speedup.low, speedup.high)


def estimate_speedup(ratios: Iterable[float]) -> Speedup | None:
    if not (estimate := estimate_mean([math.log(ratio) for ratio in ratios])):
        return None
    if estimate.margin is None:
        return Speedup(math.exp(estimate.mean))
    return Speedup(*(math.exp(estimate.mean + sign * estimate.margin) for sign in (0, -1, 1)))
