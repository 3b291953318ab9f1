"""Selects each proposal's model: by recent gain for its cost where the ledger has evidence, otherwise by tier."""

import math
from random import Random

from ....kernel.ledger import BranchLedger
from ....kernel.ledger.proposals import ProposalResult
from ...config.model_config import ModelConfig
from ...config.settings import Settings
from ...llm.model_choice import MAX_OBSERVATIONS, GainPerCostChooser, Observation, compute_budget_share
from ..population import ArchivePopulation
from .directives import START_PREFIX


class ModelSelector:
    def __init__(self, branch: BranchLedger, population: ArchivePopulation, settings: Settings) -> None:
        self._branch, self._population, self._settings = branch, population, settings
        self._is_learning = settings.search.model_choice == "gain_per_cost" and len(settings.models) > 1
        self._chooser, self._chooser_generation = GainPerCostChooser(settings.models, []), 0

    def select_model(self, generation: int, complexity: float, rng: Random) -> ModelConfig:
        if self._is_learning and generation != self._chooser_generation:
            self._chooser, self._chooser_generation = self._build_chooser(), generation
        models = self._settings.models
        return self._chooser.select_model(rng) or self._population.router.select_model(
            models, complexity, rng
        )

    def _build_chooser(self) -> GainPerCostChooser:
        """Diverse starts are left out: one model gets them all, and the first gains are the easiest."""
        population, settings = self._population, self._settings
        results = self._branch.proposals.list_results(
            population.layer, population.context.fingerprint, MAX_OBSERVATIONS
        )
        observations = [
            Observation(
                result.model,
                self._compute_gain(result),
                compute_budget_share(settings, result.tokens, result.usd),
            )
            for result in results
            if not result.strategy.startswith(START_PREFIX)
        ]
        return GainPerCostChooser(settings.models, observations)

    def _compute_gain(self, result: ProposalResult) -> float:
        if result.is_duplicate or result.score is None or result.parent_score is None:
            return 0
        gain = self._population.sign * (result.score - result.parent_score)
        return gain if 0 < gain < math.inf else 0
