"""The verdict on a batch that differs from the reference's, with both programs in this process."""

import itertools
from types import SimpleNamespace

import pytest

from ratchet.sandbox.inside.judge.programs import Usage
from ratchet.sandbox.inside.speedup.batches import BatchResult
from ratchet.sandbox.inside.speedup.input_planner import InputPlanner, pickle_arguments
from ratchet.sandbox.inside.speedup.oracle import ComparisonRules, DifferingBatch, Oracle, WrongResultError
from ratchet.sandbox.inside.speedup.snapshots import SnapshotEncoder

INPUT = pickle_arguments(((1,), {}))


def make_batch_result(result):
    return BatchResult(
        SnapshotEncoder().encode_snapshot(([(None, result)], "")), b"", Usage(), Usage(), Usage(), 0, 0
    )


def verify_result(make_reference_result, candidate_result, compare_dict_order=True):
    """`make_reference_result` takes the index of the reference's run. Return the oracle."""
    results = (make_batch_result(make_reference_result(index)) for index in itertools.count())
    runner = SimpleNamespace(run_batch=lambda *_: next(results))
    oracle = Oracle("f", runner, InputPlanner("math:sqrt", ""), ComparisonRules(0, True, compare_dict_order))
    oracle.verify_batch(
        DifferingBatch([INPUT], 0, next(results), make_batch_result(candidate_result), True, False)
    )
    return oracle


def test_oracle_rejects_other_dict_order_unless_setting_allows_it():
    with pytest.raises(WrongResultError, match=r"the result.keys\(\) has another order, with 'b' before 'a'"):
        verify_result(lambda _: {"a": 2, "b": 1}, {"b": 1, "a": 2})
    assert not verify_result(lambda _: {"a": 2, "b": 1}, {"b": 1, "a": 2}, False).unstable_inputs


def test_oracle_compares_values_of_dict_whose_order_is_nondeterministic():
    def make_result(index):
        return {"b": 1, "a": 2} if index else {"a": 2, "b": 1}

    assert verify_result(make_result, {"b": 1, "a": 2}).unstable_inputs == {INPUT}
    with pytest.raises(WrongResultError, match="is 3, not 2"):
        verify_result(make_result, {"b": 1, "a": 3})


@pytest.mark.parametrize(
    ("make_result", "unchecked_count"),
    [
        (lambda index: index, 1),
        (lambda index: [index, index], 1),
        (lambda index: iter([[index]]), 1),
        (lambda index: [("name", index)], 0),
    ],
)
def test_oracle_counts_call_as_unchecked_if_whole_result_is_nondeterministic(make_result, unchecked_count):
    assert verify_result(make_result, make_result(-1)).unchecked_call_count == unchecked_count
