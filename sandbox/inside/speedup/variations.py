"""Makes seeded variations of a call's arguments, without knowing what the function does.

A small variation changes one value and keeps every size, so the call does about the same work. A large one tries
an edge: an empty, shorter, longer, zero or negative value. Both keep the types, the order of a sorted list, the
symmetry of a matrix, and equal lengths of sibling arguments, on which a function may rely.
"""

from __future__ import annotations

import contextlib
import string
import sys
from collections.abc import Sized
from itertools import pairwise
from random import Random
from typing import Any

from .call_runner import Arguments

MAX_DEPTH = 12
CHARACTER_CLASSES = (string.ascii_lowercase, string.ascii_uppercase, string.digits)
INSERTED_TEXTS = (" ", "\n", "\t", "\r\n", "é", "İ", "²", "\U0001f600", "0", "'", '"', "\\", "_")
_VARIABLE_TYPES = (bool, int, float, str, bytes, bytearray, list, tuple, dict, set, frozenset)


class ArgumentVariator:
    def __init__(self, rng: Random, is_large: bool) -> None:
        self._rng, self._is_large = rng, is_large
        self._numpy, self._pandas = sys.modules.get("numpy"), sys.modules.get("pandas")

    def vary_arguments(self, arguments: Arguments) -> Arguments:
        """Return `arguments`, which may be modified, with one of them changed if any can be."""
        positional, keywords = arguments
        values = self._vary_one_of({**dict(enumerate(positional)), **keywords}, 0, True)
        return tuple(values.pop(index) for index in range(len(positional))), values

    def _vary_one_of(self, values: dict[Any, Any], depth: int, can_resize: bool) -> dict[Any, Any]:
        """Prefer the larger values. An object's attributes may depend on each other, so objects come last."""
        keys = [key for key, value in values.items() if self._is_data(value)] or [*values]
        if keys:
            lengths = {key: _get_length(values[key]) for key in keys}
            weights = [(lengths[key] + 1) ** (0.5 if self._is_large else 2) for key in keys]
            [key] = self._rng.choices(keys, weights)
            is_paired = (
                not isinstance(values[key], str | bytes) and [*lengths.values()].count(lengths[key]) > 1
            )
            values[key] = self._vary_value(values[key], depth + 1, can_resize and not is_paired)
        return values

    def _is_data(self, value: Any) -> bool:
        return type(value) in _VARIABLE_TYPES or self._is_array(value) or self._is_table(value)

    def _is_array(self, value: Any) -> bool:
        return self._numpy is not None and type(value) is self._numpy.ndarray

    def _is_table(self, value: Any) -> bool:
        return self._pandas is not None and isinstance(value, self._pandas.DataFrame | self._pandas.Series)

    def _vary_value(self, value: Any, depth: int, can_resize: bool) -> Any:
        rng, value_type = self._rng, type(value)
        should_resize = self._is_large and can_resize and rng.random() < 0.5
        if depth > MAX_DEPTH:
            return value
        if value_type in (bool, int, float):
            return self._vary_number(value)
        if value_type is str:
            return self._vary_text(value)
        if value_type in (bytes, bytearray):
            return value_type(self._vary_text(value.decode("latin-1")).encode("latin-1", "replace"))
        if value_type in (list, tuple):
            return value_type(self._vary_sequence([*value], depth, should_resize and value_type is list))
        if value_type is dict:
            return self._vary_one_of(value, depth, can_resize)
        if value_type in (set, frozenset):
            return value_type(self._vary_sequence([*value], depth, should_resize))
        if self._is_array(value):
            return self._vary_array(value, should_resize) if value.ndim and value.size else value
        if self._is_table(value):
            return self._vary_table(value, should_resize)
        if not (callable(value) or value_type.__module__ == "builtins" or hasattr(value_type, "__members__")):
            attributes = getattr(value, "__dict__", {})
            public_attributes = {name: item for name, item in attributes.items() if not name.startswith("_")}
            attributes.update(self._vary_one_of(public_attributes, depth, False))
        return value

    def _vary_number(self, value: Any) -> Any:
        rng = self._rng
        if type(value) is bool:
            return not value
        if self._is_large:
            return type(value)(rng.choice([0, 1, -value, value + 1, value - 1, value // 2, value * 2]))
        if type(value) is float:
            return (value or 1e-3) * rng.uniform(0.99, 1.01)
        return value + rng.choice([-1, 1] if abs(value) > 1 else [1]) * rng.randint(
            1, max(abs(value) // 100, 1)
        )

    def _vary_text(self, text: str) -> str:
        rng = self._rng
        start = rng.randrange(len(text) + 1)
        if not self._is_large:
            for index in (*range(start, min(start + 200, len(text))), *range(min(start, 200))):
                for characters in CHARACTER_CLASSES:
                    if text[index] in characters:
                        return (
                            text[:index] + rng.choice(characters.replace(text[index], "")) + text[index + 1 :]
                        )
            return text[start:] + text[:start]
        end = min(start + rng.choice([1, 3, 10, 30]), len(text))
        head, part, tail = text[:start], text[start:end], text[end:]
        edits = [
            "",
            part * 2,
            part.swapcase(),
            rng.choice(INSERTED_TEXTS) + part,
            rng.choice(text or " ") + part,
        ]
        return rng.choice(
            [head, part + tail, text[:1] * rng.randrange(2), *(head + edit + tail for edit in edits)]
        )

    def _vary_sequence(self, items: list[Any], depth: int, should_resize: bool) -> list[Any]:
        if not items:
            return items
        was_sorted, index = _is_sorted(items), self._rng.randrange(len(items))
        is_square = type(items[0]) is list and len(items[0]) == len(items)
        if should_resize and not is_square and len({*map(type, items)}) == 1:
            return self._rng.choice(
                [[], items[:1], items[:2], items[:index], items[: index + 1] + items[index:]]
            )
        items[index] = self._vary_value(items[index], depth + 1, False)
        return sorted(items) if was_sorted else items

    def _vary_array(self, array: Any, should_resize: bool) -> Any:
        numpy, rng = self._numpy, self._rng
        assert numpy
        is_square = array.ndim == 2 and array.shape[0] == array.shape[1]
        if should_resize and not is_square:
            return array[: rng.choice([0, 1, 2, len(array) // 2, len(array) - 1])].copy("K")
        was_sorted = array.ndim == 1 and array.dtype.kind in "iuf" and bool((array[:-1] <= array[1:]).all())
        was_symmetric, array = is_square and numpy.array_equal(array, array.T), array.copy("K")
        if array.dtype.kind in "fc":
            array *= rng.choice([-1, 1e-3, 1e3, 1]) if self._is_large else rng.uniform(0.95, 1.05)
        if self._is_large or array.dtype.kind not in "fc":
            index, source_index = (tuple(map(rng.randrange, array.shape)) for _ in range(2))
            array[index] = array[source_index]
            if was_symmetric:
                array[index[::-1]] = array[index]
        return numpy.sort(array) if was_sorted else array

    def _vary_table(self, table: Any, should_resize: bool) -> Any:
        if should_resize:
            return table.iloc[: self._rng.choice([0, 1, 2, len(table) // 2])].copy()
        table = table.copy()
        if len(table) > 1:  # a row of the same table has valid values in every column
            index, source_index = self._rng.sample(range(len(table)), 2)
            column: Any = (self._rng.randrange(table.shape[1]),) if table.ndim == 2 and table.shape[1] else ()
            table.iloc[(index, *column)] = table.iloc[(source_index, *column)]
        return table


def _get_length(value: Any) -> int:
    with contextlib.suppress(TypeError):  # an array with no dimensions has no length
        return len(value) if isinstance(value, Sized) else 0
    return 0


def _is_sorted(items: list[Any]) -> bool:
    is_comparable = len({*map(type, items)}) == 1 and type(items[0]) in (int, float, str)
    return is_comparable and len(items) > 2 and all(a <= b for a, b in pairwise(items))
