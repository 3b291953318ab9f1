"""Chooses the layer of each generation."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...kernel.ledger import BranchLedger
from .protocols import Layer, LayerUnavailableError

SELF_IMPROVEMENT_TIME_FRACTION = 0.1
EXPECTED_SELF_IMPROVEMENT_SECONDS = 20.0  # for one generation
FINAL_PRIMARY_GENERATIONS = 5


class LayerProvider:
    """Builds one layer on first use, and says when it should run. This class is always due."""

    def __init__(self, name: str, build_layer: Callable[[], Layer]) -> None:
        self.name, self._build_layer = name, build_layer
        self.built_layer: Layer | None = None

    def get_layer(self) -> Layer:
        self.built_layer = self.built_layer or self._build_layer()
        return self.built_layer

    def is_due(self) -> bool:
        return True

    def handle_error(self, error: Exception) -> None:
        """Raise LayerUnavailableError if `error` should end only this layer's generation."""


@dataclass(frozen=True)
class Scheduler:
    branch: BranchLedger
    providers: Sequence[LayerProvider]  # by priority; the last is the primary layer's
    on_activation: Callable[[Layer], None]

    @property
    def built_layers(self) -> list[Layer]:
        return [provider.built_layer for provider in self.providers if provider.built_layer]

    def select_layer(self) -> str:
        return next(provider.name for provider in self.providers if provider.is_due())

    def find_layer(self, name: str) -> Layer | None:
        return next((layer for layer in self.built_layers if layer.name == name), None)

    @contextmanager
    def activate_layer(self, name: str) -> Iterator[Layer]:
        """Pause the other layers, and charge the time of any but the primary one to self-improvement."""
        provider = next((provider for provider in self.providers if provider.name == name), None)
        if not provider:
            raise LayerUnavailableError(f"a killed run left it open, and this run has no {name} layer")
        start_time = time.monotonic()
        try:
            layer = provider.get_layer()
            for other in self.built_layers:
                if other is not layer:
                    other.proposer.pause_requests()
            self.on_activation(layer)
            yield layer
        except Exception as error:
            provider.handle_error(error)
            raise
        finally:
            if provider is not self.providers[-1]:
                self.branch.state.add_self_improvement_time(time.monotonic() - start_time)


class SelfImprovementBudget:
    """Keeps self-improvement within SELF_IMPROVEMENT_TIME_FRACTION of the run.

    The fraction halves with each generation of `backoff_layer` that promotes nothing, until one promotes.
    """

    def __init__(self, branch: BranchLedger, last_generation: int, backoff_layer: str) -> None:
        self._branch, self._last_generation, self._backoff_layer = branch, last_generation, backoff_layer
        self._spent_seconds, self._fruitless_count = 0.0, 0

    def has_time(self, backs_off: bool) -> bool:
        """Whether one more generation fits."""
        generations, state = self._branch.generations, self._branch.state.get_state()
        # Its generation replaces one of the primary layer, whose replies may be paid for already.
        if generations.get_last_finished_number() + FINAL_PRIMARY_GENERATIONS > self._last_generation:
            return False
        if state.policy_seconds != self._spent_seconds:  # only then can the count have changed
            self._spent_seconds = state.policy_seconds
            self._fruitless_count = generations.count_since_promotion(self._backoff_layer)
        fraction = SELF_IMPROVEMENT_TIME_FRACTION * (0.5**self._fruitless_count if backs_off else 1)
        return state.policy_seconds + EXPECTED_SELF_IMPROVEMENT_SECONDS <= fraction * state.seconds
