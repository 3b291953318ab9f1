"""The names of the moves (mutation operators), and the parsing of a move from a strategy."""

from __future__ import annotations

import re

MOVES = ("nudge", "blend", "swap", "grow", "prune", "condition", "crossover", "rewrite")
ANY_MOVE = "any"
_STRATEGY_PREFIX = re.compile(r"\W*([A-Za-z]*)(?: +(\d*\.?\d+(?:e-?\d+)?)\b)?")


def parse_move(strategy: str) -> str:
    """Return the move that `strategy` starts with, or "any"."""
    word = _parse_prefix(strategy)[0].lower()
    return word if word in MOVES else ANY_MOVE


def parse_step_size(strategy: str) -> float | None:
    """Return the relative step size after the move name, as in "nudge 0.05: ...", clamped to [1e-9, 10]."""
    step = _parse_prefix(strategy)[1]
    return _clamp_step_size(float(step)) if step else None


def add_step_size(strategy: str, step_size: float) -> str:
    """Insert `step_size` into a `nudge` strategy that has none. Return any other strategy unchanged."""
    match = _STRATEGY_PREFIX.match(strategy[:80])
    if not match or match[1].lower() != "nudge" or match[2]:
        return strategy
    return f"{match[0]} {_clamp_step_size(step_size):.2g}{strategy[match.end() :]}"


def _clamp_step_size(step_size: float) -> float:
    return min(max(step_size, 1e-9), 10.0)


def _parse_prefix(strategy: str) -> tuple[str, str]:
    match = _STRATEGY_PREFIX.match(strategy[:80])
    return (match[1], match[2] or "") if match else ("", "")
