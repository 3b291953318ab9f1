"""Compares ways of choosing among simulated models of known quality and price, under one budget.

Each candidate is invalid, no better than its parent, or removes a random fraction of the remaining loss. The
router, the chooser and the budget shares are the real ones. No model is called and no container is started.
"""

import argparse
import math
from random import Random
from statistics import fmean
from typing import NamedTuple

from ratchet.runner.config.model_config import ModelConfig, Tier
from ratchet.runner.config.settings import Settings
from ratchet.runner.llm.model_choice import (
    MAX_OBSERVATIONS,
    GainPerCostChooser,
    Observation,
    compute_budget_share,
)
from ratchet.runner.llm.router import TIERS, Router


class SimulatedModel(NamedTuple):
    tier: Tier
    usd: float  # for one candidate
    invalid_probability: float
    gain_probability: float
    mean_gain: float  # as a fraction of the remaining loss


SCENARIOS = {
    "The cheap model is nearly as good": [
        SimulatedModel("standard", 0.01, 0.2, 0.15, 0.03),
        SimulatedModel("standard", 0.1, 0.05, 0.25, 0.04),
    ],
    "The expensive model is worth its price": [
        SimulatedModel("frugal", 0.007, 0.1, 0.02, 0.02),
        SimulatedModel("frontier", 0.03, 0.05, 0.3, 0.05),
    ],
    "The cheap model often fails, but gains": [
        SimulatedModel("frugal", 0.007, 0.5, 0.12, 0.03),
        SimulatedModel("frontier", 0.1, 0.05, 0.3, 0.04),
    ],
    "The middle one of three is best": [
        SimulatedModel("frugal", 0, 0.3, 0.01, 0.02),
        SimulatedModel("standard", 0.015, 0.1, 0.2, 0.04),
        SimulatedModel("frontier", 0.15, 0.05, 0.3, 0.05),
    ],
    "The tiers are already right": [
        SimulatedModel("frugal", 0.007, 0.05, 0.12, 0.03),
        SimulatedModel("frontier", 0.1, 0.05, 0.2, 0.04),
    ],
}
SETTINGS = Settings(goal="Simulate.", evolvable=["solution.py"])  # $5, and 50 generations of 16 candidates


def simulate_run(models: list[SimulatedModel], learns: bool, noise: float, rng: Random) -> float:
    """Return ln(initial loss / final loss). A generation's candidates are planned before any is screened."""
    configs = [ModelConfig(name=str(index), tier=model.tier) for index, model in enumerate(models)]
    router, observations, loss, remaining_usd = Router(), list[Observation](), 1.0, SETTINGS.budget.usd
    for _ in range(SETTINGS.search.generations):
        chooser, parent_loss = GainPerCostChooser(configs, observations[-MAX_OBSERVATIONS:] * learns), loss
        for _ in range(SETTINGS.search.candidates):
            config = chooser.select_model(rng) or router.select_model(configs, 0, rng)
            model, draw = models[int(config.name)], rng.random()
            if (remaining_usd := remaining_usd - model.usd) < 0:
                return -math.log(loss)
            is_valid = draw < 1 - model.invalid_probability
            fraction = min(rng.expovariate(1 / model.mean_gain), 0.9) * (draw < model.gain_probability)
            measured_gain = max(parent_loss * (fraction + rng.gauss(0, noise)), 0) * is_valid
            loss *= 1 - fraction
            router.record_result(is_valid)
            observations.append(
                Observation(config.name, measured_gain, compute_budget_share(SETTINGS, 0, model.usd))
            )
    return -math.log(loss)


def draw_random_models(rng: Random) -> list[SimulatedModel]:
    """Return two or three models. Tiers follow the prices, and quality is only loosely related to price."""
    prices = sorted(math.exp(rng.uniform(math.log(0.003), math.log(0.15))) for _ in range(rng.choice([2, 3])))
    return [
        SimulatedModel(
            tier,
            usd,
            rng.uniform(0.02, 0.4),
            min(0.1 * (usd / 0.02) ** 0.5 * rng.lognormvariate(0, 0.7), 0.5),
            0.03 * (usd / 0.02) ** 0.25 * rng.lognormvariate(0, 0.3),
        )
        for tier, usd in zip(TIERS, prices, strict=False)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--noise", type=float, default=0, help="of a public score, relative to the loss")
    options = parser.parse_args()

    def compare_choices(models: list[SimulatedModel], run_count: int) -> list[float]:
        def measure_progress(models: list[SimulatedModel], learns: bool) -> float:
            return fmean(
                simulate_run(models, learns, options.noise, Random(index)) for index in range(run_count)
            )

        best = max(measure_progress([model], learns=False) for model in models)
        return [measure_progress(models, learns) / best for learns in (False, True)]

    print("Mean progress, as a percentage of the best single model's\n")
    print("| Scenario | `tiers` | `gain_per_cost` |\n| --- | --- | --- |")
    for name, models in SCENARIOS.items():
        print("| {} | {:.0%} | {:.0%} |".format(name, *compare_choices(models, options.runs)))
    pairs = [compare_choices(draw_random_models(Random(f"set {index}")), 5) for index in range(options.runs)]
    for label, aggregate in (("mean", fmean), ("worst", min)):
        tiers, learned = map(aggregate, zip(*pairs, strict=True))
        print(f"| {options.runs} random sets of models, {label} | {tiers:.0%} | {learned:.0%} |")


if __name__ == "__main__":
    main()
