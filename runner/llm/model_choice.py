"""Chooses among models by their recent gain for each share of the budget, with Thompson sampling."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from ..config.model_config import ModelConfig
from ..config.settings import Settings

BLOCK_SIZE, BLOCK_COUNT = 48, 6  # gains shrink as a search converges, so they are compared within blocks
BLOCK_DECAY = 0.7  # a block's weight relative to the next one
MAX_OBSERVATIONS = BLOCK_SIZE * BLOCK_COUNT
SAMPLE_COUNT = 32
UNTRIED_COST_FACTOR = 4  # an untried model's assumed cost, relative to the mean
PRIOR_REWARD = 0.5


class Observation(NamedTuple):
    model_name: str
    gain: float  # over the parent's public score, and 0 for a worse or failed candidate
    cost: float  # from `compute_budget_share`


def compute_budget_share(settings: Settings, tokens: int, usd: float | None) -> float:
    """Return the fraction of the run's tightest limit that one candidate used: dollars, tokens or candidates."""
    budget, search = settings.budget, settings.search
    return max(
        (usd or 0) / budget.usd,
        tokens / budget.get_token_limit(is_priced=usd is not None),
        1 / max(search.generations * search.candidates, 1),
    )


class GainPerCostChooser:
    """Models each group's rewards as a Poisson process over its cost, with a gamma prior at the pooled rate."""

    def __init__(self, models: Sequence[ModelConfig], observations: Sequence[Observation]) -> None:
        """`observations` are ordered oldest first."""
        self._groups = _group_models(models)
        self._rewards: dict[str, float] = defaultdict(float)
        self._costs: dict[str, float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)
        for age, end in enumerate(range(len(observations), 0, -BLOCK_SIZE)):
            self._add_block(observations[max(end - BLOCK_SIZE, 0) : end], BLOCK_DECAY**age)

    def select_model(self, rng: Random) -> ModelConfig | None:
        """Return None if there is no choice to make, or no candidate has gained.

        A group's share of the budget, not of the calls, is the probability that it is the best one.
        """
        if len(self._groups) < 2 or not (total_reward := sum(self._rewards.values())):
            return None
        total_cost = sum(self._costs.values())
        prior_cost = PRIOR_REWARD * total_cost / total_reward
        untried_cost = UNTRIED_COST_FACTOR * total_cost / sum(self._counts.values())
        rewards, costs, counts = map(self._sum_by_group, (self._rewards, self._costs, self._counts))
        weights = [0.0] * len(self._groups)
        for _ in range(SAMPLE_COUNT):
            rates = [
                rng.gammavariate(PRIOR_REWARD + reward, 1) / (prior_cost + cost)
                for reward, cost in zip(rewards, costs, strict=True)
            ]
            best = rates.index(max(rates))
            weights[best] += counts[best] / costs[best] if counts[best] else 1 / untried_cost
        group = rng.choices(self._groups, weights)[0]
        return rng.choices(group, [model.weight for model in group])[0]

    def _sum_by_group(self, totals: dict[str, float]) -> list[float]:
        return [
            sum(totals.get(name, 0) for name in {model.name for model in group}) for group in self._groups
        ]

    def _add_block(self, block: Sequence[Observation], weight: float) -> None:
        """A reward of 1 is a gain of the size-weighted mean, so many gains within the noise count for little."""
        max_gain = max(observation.gain for observation in block)
        gains = [observation.gain / (max_gain or 1) for observation in block]
        unit_gain = sum(gain * gain for gain in gains) / sum(gains) if max_gain else 1
        for observation, gain in zip(block, gains, strict=True):
            self._rewards[observation.model_name] += weight * gain / unit_gain
            self._costs[observation.model_name] += weight * observation.cost
            self._counts[observation.model_name] += weight


def _group_models(models: Sequence[ModelConfig]) -> list[list[ModelConfig]]:
    """A tier in which any model sets `weight` is one group, which keeps those shares. Others are alone."""
    weighted_tiers = {model.tier for model in models if "weight" in model.model_fields_set}
    groups: dict[tuple[str, str], list[ModelConfig]] = {}
    for model in models:
        groups.setdefault((model.tier, "" if model.tier in weighted_tiers else model.name), []).append(model)
    return list(groups.values())
