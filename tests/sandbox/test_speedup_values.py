"""Snapshots, their comparison, and variations of arguments. All of it runs on this file's own values."""

import copy
import dataclasses
import datetime
import decimal
import enum
import io
import re
from collections import Counter, OrderedDict, defaultdict, namedtuple
from contextlib import suppress
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.sandbox.inside.protocol.codec import MalformedFrameError
from ratchet.sandbox.inside.speedup.comparison import find_differences
from ratchet.sandbox.inside.speedup.input_planner import InputPlanner, UnportableInputError, pickle_arguments
from ratchet.sandbox.inside.speedup.snapshots import SnapshotEncoder, convert_to_plain, decode_snapshot
from ratchet.sandbox.inside.speedup.variations import ArgumentVariator

Point = namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED GREEN")
NAN = float("nan")
quick_settings = settings(max_examples=60, deadline=None, derandomize=True, database=None)
plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=5),
    lambda items: (
        st.lists(items, max_size=4) | st.tuples(items, items) | st.dictionaries(st.text(max_size=2), items)
    ),
    max_leaves=12,
)


class Node:
    def __init__(self, value, **attributes):
        vars(self).update(value=value, **attributes)


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str


class AlwaysEqual:
    def __eq__(self, other):
        return True

    def __sub__(self, other):
        return 0


class LazyList(list):
    def __iter__(self):
        return iter([1, 2])


def make_cycle(value):
    parent = Node(0)
    parent.children = [Node(value, parent=parent)]
    return parent


def make_nested_list(depth, value):
    for _ in range(depth):
        value = [value]
    return value


def take_snapshot(value):
    return decode_snapshot(SnapshotEncoder().encode_snapshot(value))


def describe_differences(expected, actual, tolerance=1e-9):
    differences = find_differences(take_snapshot(expected), take_snapshot(actual), tolerance)
    return [f"{''.join(difference.path)} {difference.description}".strip() for difference in differences]


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (0.1 + 0.2, 0.3),
        (0.0, 1e-17),
        ([NAN, 1.0], [NAN, 1.0 + 1e-12]),
        ([1e6, 1e-17], [1e6, 0.0]),
        (np.array([1, NAN], "f4"), np.array([1 + 1e-6, NAN], "f4")),
        (np.arange(6.0).reshape(2, 3), np.asfortranarray(np.arange(6.0).reshape(2, 3))),
        ([1j] * 9, [1j + 1e-13] * 9),
        (np.array(["a"], "U5"), np.array(["a"])),
        ({Key("a"): 1, Key("b"): 2}, {Key("a"): 1, Key("b"): 2}),
        (SimpleNamespace(a=1, b=2), SimpleNamespace(b=2, a=1)),
        (Node(1, a=1, b=2), Node(1, b=2, a=1)),
        (defaultdict(lambda: 0, a=1), defaultdict(lambda: 0, a=1)),
        (Node(1), Node(1, _cache={})),
        ([Node(1), Node(1)], [Node(1)] * 2),
        (make_cycle(1), make_cycle(1)),
        (make_nested_list(300, 1), make_nested_list(300, 1)),
        (iter([1, 2]), (number for number in (1, 2))),
        (re.match("a", "ab"), re.match("a", "ab")),
        (decimal.Decimal("NaN"), decimal.Decimal("NaN")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_comparison_accepts_equivalent_values(expected, actual):
    assert describe_differences(expected, actual) == []


@pytest.mark.parametrize(
    ("expected", "actual", "description"),
    [
        (1, True, "has the type bool, not int"),
        (1, np.int64(1), "has the type numpy.int64, not int"),
        ([1], (1,), "has the type tuple, not list"),
        ([1, 2], iter([1, 2]), "has the type <iterator>, not list"),
        ([1, 2], LazyList(), "LazyList>, not list"),
        (1.0, AlwaysEqual(), "AlwaysEqual>, not float"),
        (1e-30, 0.0, "is 0.0, not 1e-30"),
        (1.0, NAN, "is nan, not 1.0"),
        (float("inf"), 1e308, "is 1e+308, not inf"),
        ([1.0, 2.0], [1.0, 2.00001], "[1] is 2.00001, not 2.0"),
        (np.zeros(2), np.zeros(2, "f4"), "of float32, not numpy.ndarray of float64"),
        (np.zeros((2, 1)), np.zeros(2), "has the shape (2,), not (2, 1)"),
        (np.eye(2), np.ones((2, 2)), "is 1.0, not 0.0 at [0, 1]"),
        (np.array([{"a": 1}]), np.array([{"a": 2}]), "[0]['a'] is 2, not 1"),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2]), "['mask'] is False, not True at [1]"),
        ({1: 0}, {1: 0, 2: 0}, "also has 2"),
        ({1}, {True}, "lacks 1"),
        (Counter(a=1), Counter(a=2), "['a'] is 2, not 1"),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), ".keys() has another order"),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, ".keys() has another order, with 'b' before 'a'"),
        (defaultdict(int, a=1, b=2), defaultdict(int, b=2, a=1), ".keys() has another order"),
        (re.match("(a)b", "ab"), re.match("a(b)", "ab"), "['regs'][1][0] is 1, not 0"),
        (Point(1, 2), Point(1, 3), "[1] is 3, not 2"),
        (Colour.RED, Colour.GREEN, "not"),
        (Key("a"), Key("b"), "is 'b', not 'a'"),
        (Node(1, _items=[]), Node(1), "lacks the attribute _items"),
        (make_cycle(1), make_cycle(2), ".children[0].value is 2, not 1"),
        (make_nested_list(300, 1), make_nested_list(300, 2), "is 2, not 1"),
        (io.StringIO("a"), io.StringIO("b"), "is 'b', not 'a'"),
        (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), "not datetime.date(2020, 1, 1)"),
        (decimal.Decimal("1.0"), decimal.Decimal("1.00"), "is Decimal('1.00'), not Decimal('1.0')"),
        ("x" * 500 + "a", "x" * 500 + "b", "from index 460"),
        (map(int, "12"), map(int, "1x"), "[1] has the type <name>, not int"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_comparison_describes_different_values(expected, actual, description):
    assert description in describe_differences(expected, actual)[0]


@quick_settings
@given(plain_values)
def test_comparison_accepts_copy_of_any_plain_value(value):
    assert describe_differences(Node(value), Node(copy.deepcopy(value)), tolerance=0) == []


@quick_settings
@given(plain_values, st.randoms())
def test_decode_snapshot_raises_only_its_own_error_for_damaged_data(value, rng):
    snapshot = SnapshotEncoder().encode_snapshot([Node(value), Key("a")])
    snapshot[rng.randrange(len(snapshot))] = rng.randrange(256)
    with suppress(MalformedFrameError):
        decode_snapshot(snapshot)
    with pytest.raises(MalformedFrameError):
        decode_snapshot(SnapshotEncoder().encode_snapshot(Node(value))[:-1])


@pytest.mark.parametrize(
    "value",
    [
        [complex(index, -1) for index in range(9)],
        [*np.arange(9, dtype="f4")],
        [*np.arange(8), 8],
        [*np.arange(9).astype("m8[s]")],
        np.asfortranarray(np.arange(6).reshape(2, 3)),
        np.arange(9)[::2],
        np.zeros((0, 3)),
        np.array(1.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_snapshot_restores_packed_numbers_and_any_array_layout(value):
    assert repr(take_snapshot(value)) == repr(value)


def test_convert_to_plain_keeps_data_and_drops_behaviour():
    plain = convert_to_plain(take_snapshot({"lazy": LazyList([7]), "node": Node([Point(1, 2)], __array__=1)}))
    assert type(plain["lazy"]) is list
    assert vars(plain["node"]) == {"value": [(1, 2)]}


def test_convert_to_plain_restores_masked_array():
    restored = convert_to_plain(take_snapshot(np.ma.array([1.0, 2.0, 6.0], mask=[0, 1, 0])))
    assert type(restored) is np.ma.MaskedArray
    assert restored.sum() == 7


@pytest.mark.parametrize("shape", [(), (0,), (2,), (2, 3)])
def test_convert_to_plain_restores_object_array_whose_items_are_lists(shape):
    array = np.empty(shape, object)
    array.fill([1, 2])
    restored = convert_to_plain(take_snapshot(array))
    assert (restored.shape, restored.dtype, restored.tolist()) == (shape, object, array.tolist())


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([0, 2], (0, "")),
        ([0, 1, 3], (1, "check_result rejects the result")),
        ([3], (3, "check_result raised TypeError for the result")),
    ],
)
def test_check_results_returns_first_invalid_result_among_indices(indices, expected):
    source = "def check_result(arguments, result):\n    return abs(result - arguments[0]) < 1"
    snapshot = SnapshotEncoder().encode_snapshot(([(None, one) for one in (0.5, 9, 2, AlwaysEqual())], ""))
    inputs = {index: pickle_arguments(((index,), {})) for index in indices}
    assert InputPlanner("math:sqrt", source).check_results(inputs, bytes(snapshot))[:2] == expected


def test_pickle_arguments_refuses_class_of_test_module():
    with pytest.raises(UnportableInputError, match="Node is defined in test_speedup_values"):
        pickle_arguments(((Node(1),), {}))


def make_variations(arguments, is_large, count=40):
    variator = ArgumentVariator(Random(0), is_large)
    return [variator.vary_arguments((copy.deepcopy(arguments), {}))[0] for _ in range(count)]


@quick_settings
@given(st.tuples(plain_values, plain_values), st.booleans())
def test_variator_keeps_types_and_repeats_with_same_seed(arguments, is_large):
    variations = make_variations(arguments, is_large, 3)
    assert all([*map(type, variation)] == [*map(type, arguments)] for variation in variations)
    assert repr(variations) == repr(make_variations(arguments, is_large, 3))


def test_small_variation_changes_value_and_keeps_size():
    for text, option in make_variations(("select a from b where c = 12", 2), False):
        assert (text, option) != ("select a from b where c = 12", 2)
        assert len(text) == 28


def test_large_variations_include_empty_input():
    assert ([],) in make_variations(([5, 3, 8, 1],), True)


@pytest.mark.parametrize("is_large", [False, True])
def test_variator_keeps_order_symmetry_and_paired_lengths(is_large):
    symmetric = np.arange(9).reshape(3, 3) + np.arange(9).reshape(3, 3).T
    for items, weights, matrix in make_variations(([1, 5, 9, 14], np.arange(4.0), symmetric), is_large):
        assert items == sorted(items) and len(items) == len(weights) == 4
        assert (np.diff(weights) >= 0).all() and (matrix == matrix.T).all()


def test_variator_changes_public_attribute_when_only_argument_is_object():
    nodes = [node for (node,) in make_variations((Node(1000, _size=1),), False)]
    assert all(node.value != 1000 and node._size == 1 for node in nodes)
