"""A directive assigns an approach to one child of the champion, in place of the search policy's strategy."""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from ....kernel.ledger import BranchLedger
from ...config.model_config import ModelConfig
from ...config.settings import Settings
from ...llm.router import get_strongest_model
from ..population import ArchivePopulation

START_PREFIX = "Diverse start: "
CANDIDATES_PER_START = 4  # of the first generation
START_INSTRUCTIONS = (
    "Use the strongest established method that you know for this kind of problem, implemented in full.",
    "Change the representation. Find a mathematical or structural property of this problem, and build the "
    "program around it.",
    "Name the three approaches that most programmers would try. Then use a fourth that is unlike all of them.",
    "Combine two methods from different families, so that each handles what the other does badly.",
)


@dataclass(frozen=True)
class Directive:
    strategy: str  # recorded as the candidate's strategy, which is how its uses are counted after a restart
    model: ModelConfig | None = None  # if None, it is selected as for any proposal


class DirectiveSource(Protocol):
    """Thread-safe."""

    def take_directive(self) -> Directive | None:
        """Return the directive for one proposal, if any is waiting. This calls no model."""

    def replenish_directives(self, generation: int) -> None:
        """Obtain more directives if they are due. This may call a model, and the caller holds a call slot."""
        return


class DirectiveQueue(DirectiveSource):
    def __init__(self, branch: BranchLedger, population: ArchivePopulation) -> None:
        self._branch, self._population = branch, population
        self._waiting: deque[Directive] = deque()
        self._queue_lock = threading.Lock()

    def take_directive(self) -> Directive | None:
        with self._queue_lock:
            return self._waiting.popleft() if self._waiting else None

    def _enqueue_directives(self, directives: list[Directive], use_count: int) -> None:
        """Enqueue each directive `use_count` times in rotation, less the uses that the ledger already has."""
        count_uses, champion_id = self._branch.proposals.count_strategy_uses, self._population.champion.id
        past_uses = {directive: count_uses(directive.strategy, champion_id) for directive in directives}
        with self._queue_lock:
            self._waiting += [d for index in range(use_count) for d in past_uses if index >= past_uses[d]]


class DiverseStarts(DirectiveQueue):
    """In a layer's first generation, the strongest model writes deliberately different programs."""

    def __init__(self, branch: BranchLedger, population: ArchivePopulation, settings: Settings) -> None:
        super().__init__(branch, population)
        if not population.generation_count:
            instructions = START_INSTRUCTIONS[: settings.search.candidates // CANDIDATES_PER_START]
            model = get_strongest_model(settings.models)
            self._enqueue_directives([Directive(START_PREFIX + text, model) for text in instructions], 1)
