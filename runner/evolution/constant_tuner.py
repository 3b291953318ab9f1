"""Tunes the constants of each new program structure with CMA-ES, which takes no model call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median_high
from typing import Any

from ..search.archive import MAIN_ISLAND, Archive, ParentSelection
from ..search.island import Files, Program
from ..search.loop import Proposal, compute_gain
from ..search.tunable_constants import TunableConstants

TUNING_STRATEGY = "tune: CMA-ES adjusts the constants, and keeps the structure."
SAMPLE_COUNT = 8  # in one generation
INITIAL_STEP_SIZE = 0.3  # relative to each constant
MAX_STALLED_ROUNDS, MAX_ROUNDS = 4, 100
MAX_REMEMBERED_STRUCTURES = 50
OFFLINE_DELAY = 4  # `offline` changes the structure often, and each change would start another session

Gains = list[float | None]  # of one round's samples over their parent; None is a failure


@dataclass
class TunerState:
    """JSON data. The optimiser is rebuilt from it, by repeating its seeded samples with the recorded gains."""

    structure: str = ""  # of the main island's leader
    structure_age: int = 0  # in generations
    tuned_structures: list[str] = field(default_factory=list)
    parent_id: int | None = None  # of the open session
    rounds: list[Gains] = field(default_factory=list)


class ConstantTuner:
    """A session tunes the main island's leader, with one round of samples in each generation.

    It starts once a structure has led for `delay` generations, and ends when its samples stop improving.
    """

    def __init__(self, state: TunerState, delay: int, load_program: Callable[[int], Program]) -> None:
        self.state, self._delay, self._load_program = state, delay, load_program
        self._session: _Session | None = None
        self._leader_structure = state.structure

    def propose_samples(self, archive: Archive) -> list[Proposal]:
        """Return this generation's samples. It returns the same ones until `record_scores` is called."""
        state, leader = self.state, archive.islands[MAIN_ISLAND].leader
        initial_files = (archive.initial_program or leader).files
        constants = TunableConstants.find(leader.files, initial_files)
        self._leader_structure = structure = constants.hash_structure()
        if state.parent_id is not None and not self._session:
            parent = self._load_program(state.parent_id)
            self._session = _Session(parent, TunableConstants.find(parent.files, initial_files), state.rounds)
        if (session := self._session) and structure != session.structure and session.is_overtaken(leader):
            self._close_session()
        age = state.structure_age + 1 if structure == state.structure else 0
        if (
            not self._session
            and constants.sites
            and age >= self._delay
            and structure not in state.tuned_structures
        ):
            self._session = _Session(leader, constants, [])
        if not self._session:
            return []
        selection = ParentSelection(self._session.parent, (), MAIN_ISLAND, TUNING_STRATEGY)
        return [(selection, files) for files in self._session.samples]

    def record_scores(self, results: Sequence[tuple[Files, Sequence[float]]]) -> None:
        """End a generation. `results` has each candidate's files and case scores, where higher is better."""
        state, session = self.state, self._session
        state.structure_age = state.structure_age + 1 if self._leader_structure == state.structure else 0
        state.structure = self._leader_structure
        if not session:
            return
        gains = [
            compute_gain(next((scores for files, scores in results if files == sample), ()), session.parent)
            for sample in session.samples
        ]
        session.add_round(gains)
        state.parent_id, state.rounds = session.parent.id, session.rounds
        if (
            len(set(gains)) == 1
            or session.stalled_count >= MAX_STALLED_ROUNDS
            or len(session.rounds) >= MAX_ROUNDS
        ):
            self._close_session()

    def _close_session(self) -> None:
        assert self._session
        structures = [*self.state.tuned_structures, self._session.structure]
        self.state.tuned_structures = structures[-MAX_REMEMBERED_STRUCTURES:]
        self._session, self.state.parent_id, self.state.rounds = None, None, []


class _Session:
    def __init__(self, parent: Program, constants: TunableConstants, rounds: Sequence[Gains]) -> None:
        import cmaes  # type: ignore[import-untyped]
        import numpy as np

        self.parent, self.structure, self._constants = parent, constants.hash_structure(), constants
        mean = np.zeros(max(len(constants.sites), 2))  # CMA-ES needs two dimensions
        self._optimizer = cmaes.CMA(mean, INITIAL_STEP_SIZE, seed=parent.id, population_size=SAMPLE_COUNT)
        self.rounds: list[Gains] = []
        self.stalled_count = 0  # consecutive rounds that improved neither the best nor the median gain
        self._best_gain = self._best_median = -math.inf
        self._vectors: list[Any] = [self._optimizer.ask() for _ in range(SAMPLE_COUNT)]
        for gains in rounds:
            self.add_round(gains)

    @property
    def samples(self) -> list[Files]:
        return [self._constants.apply_changes(vector.tolist()) for vector in self._vectors]

    def add_round(self, gains: Gains) -> None:
        values = [-math.inf if gain is None else gain for gain in gains]
        self._optimizer.tell([(vector, -value) for vector, value in zip(self._vectors, values, strict=True)])
        best, median = max(values), median_high(values)
        self.stalled_count = (
            0 if best > self._best_gain or median > self._best_median else self.stalled_count + 1
        )
        self._best_gain, self._best_median = max(self._best_gain, best), max(self._best_median, median)
        self.rounds.append(gains)
        self._vectors = [self._optimizer.ask() for _ in range(SAMPLE_COUNT)]

    def is_overtaken(self, leader: Program) -> bool:
        """Whether the last round brought no progress, and `leader` is better than every sample."""
        return self.stalled_count > 0 and leader.score - self.parent.score > self._best_gain
