"""The variants of the search that the benchmarks compare. Each removes one part."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

from policies import strategy
from ratchet.runner.evolution.constant_tuner import OFFLINE_DELAY, ConstantTuner, TunerState
from ratchet.runner.search import offline
from ratchet.runner.search.archive import Archive
from ratchet.runner.search.island import Island
from ratchet.runner.search.policy_judge import PolicyCaller

HISTORY_LENGTH = 200
BASELINE_VARIANT = "whole search"


@dataclass
class Variant:
    policy: object = strategy
    has_tuner: bool = True
    has_races: bool = True
    patches: list = field(default_factory=list)  # (object, attribute, value)

    @contextmanager
    def apply_patches(self):
        patchers = [patch.object(*arguments) for arguments in self.patches]
        for patcher in patchers:
            patcher.start()
        try:
            yield self
        finally:
            patch.stopall()

    def create_decider(self):
        return PolicyCaller(self.policy, HISTORY_LENGTH)

    def create_tuner(self):
        return ConstantTuner(TunerState(), OFFLINE_DELAY, load_program=None) if self.has_tuner else None


def make_policy(get_strategy):
    return SimpleNamespace(get_strategy=get_strategy, get_parent_weights=strategy.get_parent_weights)


def make_variant_without(move):
    def get_strategy(generation, history):
        while (text := strategy.get_strategy(generation, history)).startswith(move):
            pass
        return text

    # Otherwise the proposer would still use this move as a fallback for the others.
    operators = {**offline.MUTATION_OPERATORS, move: lambda mutation: []}
    return Variant(make_policy(get_strategy), patches=[(offline, "MUTATION_OPERATORS", operators)])


def select_initial_parent(archive, rng, decide, select_parent=Archive.select_parent):
    selection = select_parent(archive, rng, decide)
    return type(selection)(archive.initial_program, (), selection.island, selection.strategy)


VARIANTS = {
    BASELINE_VARIANT: Variant(),
    "best of N": Variant(has_tuner=False, patches=[(Archive, "select_parent", select_initial_parent)]),
    "no tuning": Variant(has_tuner=False),
    "no races": Variant(has_races=False),
    "one island": Variant(patches=[(Archive, "MAX_EXPLORATION_FRACTION", 0)]),
    "no migration": Variant(patches=[(Archive, "MIGRANT_COUNT", 0)]),
    "no niches": Variant(patches=[(Island, "NICHE_COUNT", 1)]),
    "no case leaders": Variant(patches=[(Island, "KEEPS_CASE_LEADERS", False), (strategy, "LEAD_WEIGHT", 0)]),
    "children not counted": Variant(patches=[(strategy, "CHILD_HALF_LIFE", math.inf)]),
    "only the best as parent": Variant(patches=[(strategy, "RANK_DECAY", 0), (strategy, "LEAD_WEIGHT", 0)]),
    "policy without history": Variant(
        make_policy(lambda generation, _: strategy.get_strategy(generation, []))
    ),
    "any move at random": Variant(make_policy(lambda generation, history: "any")),
    **{f"no {move}": make_variant_without(move) for move in offline.MUTATION_OPERATORS},
}
