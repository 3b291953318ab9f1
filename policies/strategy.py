"""Chooses what the next candidate should try, from what has worked lately.

A strategy opens with the name of a move. "nudge 0.05: ..." also fixes the step, relative to each constant.
"""

import random

# Each move's share before there is any evidence, and its advice to a language model.
MOVES = {
    "nudge": (3.5, "Keep the structure, and retune the constants and thresholds that matter most."),
    "blend": (0.5, "See how the other good programs' constants differ, and go further the way that helped."),
    "swap": (0.5, "Replace one operator, variable, ordering or data structure with a better-suited one."),
    "grow": (2.4, "Add one term, feature or step that uses information the program now ignores."),
    "prune": (0.7, "Remove work or terms that do not earn their place, and simplify what is left."),
    "condition": (2.8, "Find the situation that the program handles worst, and treat it separately."),
    "crossover": (1.2, "Combine this program with the best idea in the other programs shown."),
    "rewrite": (0.4, "Replace the weakest part with a different algorithm, and keep the interface."),
}
MEMORY = 128  # candidates
CAUTION = 20  # tries before the evidence counts as much as the share
RANK_DECAY = 0.25  # a parent's weight relative to the next better one
LEAD_WEIGHT = 0.3
CHILD_HALF_LIFE = 64.0


def get_strategy(generation, history):
    """Draw a move by its share and by how often it has lately beaten its parent."""
    recent = history[-MEMORY:]
    tried = [entry.get("move") for entry in recent]
    won = [entry.get("move") for entry in recent if (entry.get("gain") or 0) > 0]
    usual = (len(won) + 1) / (len(tried) + 4)
    weights = {
        move: share * (won.count(move) + CAUTION * usual) / (tried.count(move) + CAUTION)
        for move, (share, _) in MOVES.items()
    }
    move = random.choices(list(weights), list(weights.values()))[0]
    return f"{move}: {MOVES[move][1]}"


def get_parent_weights(parents):
    return [get_parent_weight(parent["rank"], parent["lead"], parent["children"]) for parent in parents]


def get_parent_weight(rank, lead, children):
    """Prefer the best programs and those that lead on some public case, until they have many children."""
    return (RANK_DECAY**rank + LEAD_WEIGHT * lead) / (1 + children / CHILD_HALF_LIFE)
