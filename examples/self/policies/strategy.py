"""A plain search policy, for evolution to improve. It draws the move, the parent and the step's exponent uniformly."""

import random

# Each move's weight, and its advice to a language model.
MOVES = {
    "nudge": (1.0, "Keep the structure, and retune the constants."),
    "blend": (1.0, "Move the constants towards those of the other good programs."),
    "swap": (1.0, "Replace one operator, variable or data structure."),
    "grow": (1.0, "Add one term or step that uses more information."),
    "prune": (1.0, "Remove one term or step, and simplify the rest."),
    "condition": (1.0, "Treat the worst situation separately."),
    "crossover": (1.0, "Combine this program with another one."),
    "rewrite": (1.0, "Replace the weakest part with a different algorithm."),
}


def get_strategy(generation: int, history: list) -> str:
    move = random.choices(list(MOVES), [weight for weight, _ in MOVES.values()])[0]
    return f"{move}: {MOVES[move][1]}"


def get_parent_weights(parents: list) -> list:
    return [get_parent_weight(parent["rank"], parent["lead"], parent["children"]) for parent in parents]


def get_parent_weight(rank: int, lead: float, children: int) -> float:
    return 1.0


def get_step_size(state: dict) -> float:
    return 10 ** random.uniform(-2.0, 0.0)
