"""Compares two decoded snapshots. Types must match exactly, and floats within a tolerance."""

from __future__ import annotations

import cmath
import reprlib
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from .snapshots import ObjectRecord

SCALE_FRACTION = 1e-3  # of the tolerance, relative to the largest number in the same array or list
EPSILON_MULTIPLE = 100  # the tolerance of a dtype is at least this many times its machine epsilon
MAX_KEY_DEPTH = 10
ANY_INDEX = "[*]"

Path = tuple[str, ...]
_Pair = tuple[Any, Any, Any, Any]  # the parent pair, the step from it, and the expected and actual values


class Difference(NamedTuple):
    path: Path  # Python's syntax for each step from the root
    pattern: Path  # the same, with ANY_INDEX for each index of a list
    description: str
    is_type_different: bool


def find_differences(
    expected: Any, actual: Any, tolerance: float, compare_dict_order: bool = True
) -> Iterator[Difference]:
    """Yield where `actual` differs. The order of an object's attributes, and extra attributes, do not count."""
    pending: list[_Pair] = [(None, None, expected, actual)]
    visited_records: set[tuple[ObjectRecord, ObjectRecord]] = set()
    while pending:
        _, _, expected, actual = pair = pending.pop()
        if (expected_type := _get_type_name(expected)) != (actual_type := _get_type_name(actual)):
            yield _build_difference(pair, f"has the type {actual_type}, not {expected_type}", True)
            continue
        if type(expected) is ObjectRecord:
            if (expected, actual) in visited_records:
                continue
            visited_records.add((expected, actual))
        comparison = _compare_values(expected, actual, tolerance)
        if isinstance(comparison, str):
            yield _build_difference(pair, comparison, False)
            continue
        is_ordered = isinstance(expected, dict if compare_dict_order else OrderedDict)
        # The order has a path of its own, so that the values are still compared where it is nondeterministic.
        if is_ordered and (description := _compare_key_order(expected, actual)):
            yield _build_difference((pair, ".keys()", None, None), description, False)
        pending += [(pair, step, left, right) for step, left, right in reversed(comparison)]


def format_value(value: Any, max_length: int = 200) -> str:
    formatter = reprlib.Repr()
    formatter.maxstring = formatter.maxother = formatter.maxlong = max_length
    formatter.maxlist = formatter.maxtuple = formatter.maxdict = formatter.maxset = max_length // 20
    try:
        return formatter.repr(value)[: 2 * max_length]
    except ValueError:  # an integer with more digits than `str` converts
        return f"<a very large {type(value).__name__}>"


def _compare_values(expected: Any, actual: Any, tolerance: float) -> str | list[tuple[Any, Any, Any]]:
    """Return how two values of one type differ, or else their pairs of children, each after its step."""
    numpy = sys.modules.get("numpy")
    if type(expected) is ObjectRecord:
        if missing_names := [name for name in expected.attributes if name not in actual.attributes]:
            return f"lacks the attribute {missing_names[0]}"
        attributes = [
            (f".{name}", item, actual.attributes[name]) for name, item in expected.attributes.items()
        ]
        return [("", expected.data, actual.data), *attributes]
    if isinstance(expected, list | tuple | deque):
        return _compare_sequences(expected, actual, tolerance)
    if isinstance(expected, dict | set | frozenset):
        return _compare_tables(expected, actual)
    if numpy and isinstance(expected, numpy.ndarray | numpy.generic):
        return _compare_arrays(numpy, numpy.asarray(expected), numpy.asarray(actual), tolerance) or []
    if isinstance(expected, float | complex):
        return (
            []
            if _is_close(expected, actual, tolerance, 1.0 * (expected == 0))
            else _describe(expected, actual)
        )
    if (
        hasattr(expected, "__dict__")
        and not isinstance(expected, type)
        and type(expected).__module__ != "uuid"
    ):
        return [("", dict(sorted(vars(expected).items())), dict(sorted(vars(actual).items())))]
    # Equal decimals can differ in their digits, and equal times in their zones.
    is_equal = (
        expected == actual if isinstance(expected, int | str | bytes) else repr(expected) == repr(actual)
    )
    return [] if is_equal else _describe(expected, actual)


def _compare_sequences(expected: Any, actual: Any, tolerance: float) -> str | list[tuple[Any, Any, Any]]:
    if len(expected) != len(actual):
        return f"has {len(actual)} items, not {len(expected)}"
    item_types = {*map(type, expected), *map(type, actual)}
    if len(item_types) == 1 and item_types <= {int, str, float} and expected == actual:
        return []
    pairs = list(zip(range(len(expected)), expected, actual, strict=True))
    if item_types == {float}:
        scale = max(map(abs, filter(cmath.isfinite, expected)), default=0.0)
        return [pair for pair in pairs if not _is_close(pair[1], pair[2], tolerance, scale)]
    return [(f"[{index}]", *items) for index, *items in pairs] if type(expected) is tuple else pairs


def _compare_tables(expected: Any, actual: Any) -> str | list[tuple[Any, Any, Any]]:
    expected_keys, actual_keys = ({_freeze_key(key): key for key in table} for table in (expected, actual))
    for keys, other_keys, verb in (
        (expected_keys, actual_keys, "lacks"),
        (actual_keys, expected_keys, "also has"),
    ):
        for frozen_key in keys.keys() - other_keys.keys():
            return f"{verb} {format_value(keys[frozen_key])}"
    if len(expected) != len(actual):
        return f"has {len(actual)} items, not {len(expected)}"
    if not isinstance(expected, dict):
        return []
    return [((key,), expected[key], actual[actual_keys[frozen]]) for frozen, key in expected_keys.items()]


def _compare_key_order(expected: dict[Any, Any], actual: dict[Any, Any]) -> str | None:
    """Both have the same keys."""
    for expected_key, actual_key in zip(expected, actual, strict=True):
        if _freeze_key(expected_key) != _freeze_key(actual_key):
            return f"has another order, with {format_value(actual_key)} before {format_value(expected_key)}"
    return None


def _freeze_key(key: Any, depth: int = 0) -> Any:
    """Return a hashable value that is equal for equal keys, although records are compared by identity."""
    if depth > MAX_KEY_DEPTH:
        return None
    if type(key) is ObjectRecord:
        return key.class_name, _freeze_key(key.data, depth + 1), _freeze_key(key.attributes, depth + 1)
    if isinstance(key, dict | set | frozenset):
        return frozenset(
            _freeze_key(item, depth + 1) for item in (key.items() if isinstance(key, dict) else key)
        )
    if isinstance(key, list | tuple):
        return tuple(_freeze_key(item, depth + 1) for item in key)
    return key if type(key) in (str, int) else (type(key), key if key.__hash__ and key == key else repr(key))


def _compare_arrays(numpy: Any, expected: Any, actual: Any, tolerance: float) -> str | None:
    if expected.shape != actual.shape:
        return f"has the shape {actual.shape}, not {expected.shape}"
    if expected.dtype.kind in "fc":
        tolerance = tolerance and max(tolerance, EPSILON_MULTIPLE * float(numpy.finfo(expected.dtype).eps))
        scale = numpy.abs(expected[numpy.isfinite(expected)]).max(initial=0.0)
        scale = scale if expected.ndim else 1.0 * (expected == 0)
        with numpy.errstate(all="ignore"):
            is_equal = numpy.isclose(actual, expected, tolerance, SCALE_FRACTION * tolerance * scale, True)
    else:
        is_equal = (expected == actual) | ((expected != expected) & (actual != actual))  # NaT is equal to NaT
    if is_equal.all():
        return None
    index = tuple(map(int, numpy.unravel_index(is_equal.argmin(), is_equal.shape)))
    return _describe(expected[index].item(), actual[index].item()) + f" at {[*index]}" * bool(index)


def _is_close(expected: complex, actual: complex, tolerance: float, scale: float) -> bool:
    if not (cmath.isfinite(expected) and cmath.isfinite(actual)):
        return repr(expected) == repr(actual)
    return cmath.isclose(expected, actual, rel_tol=tolerance, abs_tol=SCALE_FRACTION * tolerance * scale)


def _describe(expected: Any, actual: Any) -> str:
    if isinstance(expected, str | bytes):
        common_length = next(
            (index for index, (a, b) in enumerate(zip(expected, actual, strict=False)) if a != b),
            min(len(expected), len(actual)),
        )
        if start := max(common_length - 40, 0):
            return f"is {actual[start : start + 100]!r}, not {expected[start : start + 100]!r}, from index {start}"
    return f"is {format_value(actual)}, not {format_value(expected)}"


def _get_type_name(value: Any) -> str:
    value_type = type(value)
    if value_type is ObjectRecord:
        return f"<{value.class_name}>"
    if value_type.__module__ != "numpy":
        return value_type.__name__
    dtype = value.dtype  # the width of a string dtype is not compared
    return f"numpy.{value_type.__name__}" + f" of {dtype.kind if dtype.kind in 'SU' else dtype}" * bool(
        value.ndim or dtype.kind in "mM" or value_type.__name__ == "ndarray"
    )


def _build_difference(pair: _Pair, description: str, is_type_different: bool) -> Difference:
    """A step is text, the index of a list's item, or a dict's key in a tuple."""
    steps = []
    while pair[0]:
        steps.append(pair[1])
        pair = pair[0]
    path = [
        step if type(step) is str else f"[{format_value(step[0] if type(step) is tuple else step, 40)}]"
        for step in steps
    ]
    pattern = [ANY_INDEX if type(step) is int else text for step, text in zip(steps, path, strict=True)]
    return Difference(tuple(path[::-1]), tuple(pattern[::-1]), description, is_type_different)
