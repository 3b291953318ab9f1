"""The decisions of the search policy for one candidate, and the validation of what its functions return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .moves import add_step_size

MAX_STRATEGY_LENGTH = 4000
MAX_FRESH_CASES = 100

ParentSummaries = Sequence[Mapping[str, float]]
IslandState = Mapping[str, int]


@dataclass(frozen=True)
class PolicyDecision:
    """A field is None if the policy lacks the function, and the archive then applies its default."""

    strategy: str = ""
    parent_weights: Sequence[float] | None = None
    should_restart: bool | None = None
    case_count: int | None = None


DecideFunction = Callable[[ParentSummaries, IslandState], PolicyDecision]


def list_optional_calls(parents: ParentSummaries, state: IslandState) -> dict[str, Any]:
    """Return the argument of each optional function of the policy, by the function's name."""
    return {
        "get_parent_weights": parents,
        "get_step_size": state,
        "should_restart": state,
        "get_case_count": state,
    }


def parse_text(function_name: str, value: object) -> str:
    """Return `value` without lone surrogates. Raise TypeError unless it is a string that is not blank."""
    if not isinstance(value, str) or not value.strip():
        raise TypeError(f"{function_name} must return text")
    return value.encode(errors="replace").decode()


def parse_decision(results: object, parent_count: int) -> PolicyDecision:
    """Validate `results`, a dict that is keyed by function name. Raise TypeError for an invalid value."""
    if not isinstance(results, dict):
        raise TypeError("reply is malformed")
    strategy = parse_text("get_strategy", results.get("get_strategy"))[:MAX_STRATEGY_LENGTH]
    weights, step_size, should_restart, case_count = (
        results.get(name) for name in list_optional_calls([], {})
    )
    if weights is not None and not (
        isinstance(weights, list | tuple) and len(weights) == parent_count and all(map(_is_number, weights))
    ):
        raise TypeError(f"get_parent_weights must return a list of {parent_count} finite numbers, or None")
    for name in ("get_step_size", "should_restart", "get_case_count"):
        if not (results.get(name) is None or _is_number(results[name])):
            expected = "True, False" if name == "should_restart" else "a finite number"
            raise TypeError(f"{name} must return {expected} or None")
    return PolicyDecision(
        strategy if step_size is None else add_step_size(strategy, step_size),
        None if weights is None else [max(weight, 0) for weight in weights],
        None if should_restart is None else bool(should_restart),
        None if case_count is None else min(max(round(case_count), 0), MAX_FRESH_CASES),
    )


def _is_number(value: object) -> bool:
    """The bound excludes NaN and infinity, and keeps a sum of weights finite."""
    return isinstance(value, int | float) and abs(value) < 1e300
