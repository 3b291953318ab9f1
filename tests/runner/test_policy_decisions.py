"""The validation of what a search policy's functions return."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.runner.search.decisions import (
    MAX_FRESH_CASES,
    PolicyDecision,
    list_optional_calls,
    parse_decision,
)
from ratchet.runner.search.moves import parse_step_size

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


def test_parse_decision_uses_defaults_when_policy_has_only_get_strategy():
    assert parse_decision({"get_strategy": "grow: a term"}, 3) == PolicyDecision("grow: a term")


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("nudge: go", "nudge 0.25: go"), ("nudge 0.5: go", "nudge 0.5: go"), ("grow: go", "grow: go")],
)
def test_parse_decision_adds_step_size_only_to_nudge_without_one(strategy, expected):
    assert parse_decision({"get_strategy": strategy, "get_step_size": 0.25}, 1).strategy == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("get_parent_weights", [1.0]),
        ("get_parent_weights", [1.0, math.nan]),
        ("get_step_size", "small"),
        ("should_restart", "no"),
        ("get_case_count", math.inf),
    ],
)
def test_parse_decision_names_function_that_returns_invalid_value(name, value):
    with pytest.raises(TypeError, match=f"^{name} must return"):
        parse_decision({"get_strategy": "nudge", name: value}, 2)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.dictionaries(st.sampled_from([*list_optional_calls([], {})]), SCALARS | st.lists(SCALARS, max_size=2))
)
def test_parse_decision_returns_values_in_range_or_raises_type_error(results):
    try:
        decision = parse_decision({"get_strategy": "nudge: go", **results}, 2)
    except TypeError as error:
        assert str(error).split()[0] in results
        return
    assert all(0 <= weight < math.inf for weight in decision.parent_weights or ())
    assert 0 <= (decision.case_count or 0) <= MAX_FRESH_CASES
    assert (parse_step_size(decision.strategy) is None) == (results.get("get_step_size") is None)
