"""Converts any Python value to plain data in the proxy's encoding, so that no reader has to unpickle it.

A snapshot is the value, followed by one record for each object in it that is not plain data. Taking it runs all
deferred work: iterators are consumed, and nothing in it refers to the process that made it.
"""

from __future__ import annotations

import copyreg
import io
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ..protocol import array_header, value_types
from ..protocol.codec import (
    ARRAY,
    MAX_FRAME_BYTES,
    Codec,
    MalformedFrameError,
    ObjectDescriptor,
    create_too_large_error,
)
from . import library_values

MAX_INLINE_DEPTH = 40  # a deeper container gets a record, so that any depth fits the codec's limit
MIN_PACKED_LENGTH = 8
MAX_ITERATOR_ITEMS = 1_000_000
LIBRARY_KIND = "__library_kind__"  # the attribute of a record that `library_values` describes
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_NAMED_TYPES = (type, FunctionType, BuiltinFunctionType, ModuleType)


@dataclass(eq=False)
class ObjectRecord:
    """An object that is not plain data. Records may refer to each other in cycles."""

    class_name: str = ""
    data: Any = None  # the items of a container or a table, or the arguments that would construct it
    attributes: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.class_name}>"


class SnapshotEncoder(Codec):
    def __init__(self) -> None:
        super().__init__()
        self.iteration_seconds = 0.0  # the CPU time spent in lazy results, which is the program's own work
        self._objects: list[Any] = []
        self._indices: dict[int, int] = {}

    def encode_snapshot(self, value: Any) -> bytearray:
        buffer = bytearray()
        self.write(buffer, value, 0)
        for item in self._objects:  # it grows as records are written
            self.write(buffer, self._describe_object(item), 0)
        return buffer

    def substitute_object(self, value: Any) -> Any:
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._objects)
            self._objects.append(value)
        return ObjectDescriptor(("record", self._indices[id(value)]))

    def _write_collection(self, buffer: bytearray, tag: int, items: Any, depth: int) -> None:
        if depth > MAX_INLINE_DEPTH and type(items) is not ObjectDescriptor:
            self.write(buffer, self.substitute_object(items), depth)
        elif type(items) is list and len(items) >= MIN_PACKED_LENGTH and (packed := _pack_numbers(items)):
            self.write(buffer, packed, depth)
        else:
            super()._write_collection(buffer, tag, items, depth)

    def _write_other(self, buffer: bytearray, value: Any, depth: int) -> None:
        if type(value) is defaultdict:  # its factory is code
            self.write(buffer, self.substitute_object(value), depth)
        elif type(value).__name__ == "ndarray" and type(value) is sys.modules["numpy"].ndarray:
            self._write_array(buffer, value, depth)
        else:
            super()._write_other(buffer, value, depth)

    def _write_array(self, buffer: bytearray, array: Any, depth: int) -> None:
        """Copy the data once and in its own order, so that the cost does not depend on the layout."""
        if not (header := array_header.encode_header(array.dtype, array.shape)):
            self.write(buffer, self.substitute_object(array), depth)
        elif array.flags.f_contiguous and not array.flags.c_contiguous:
            self.write(buffer, ObjectDescriptor(("transposed", array.T)), depth)
        elif len(buffer) + array.nbytes > MAX_FRAME_BYTES:
            raise create_too_large_error()
        else:
            buffer += bytes([ARRAY]) + header
            buffer += (
                array.data if array.flags.c_contiguous and array.dtype.kind in "iufc" else array.tobytes()
            )

    def _describe_object(self, value: Any) -> tuple[str, Any, dict[str, Any]]:
        if isinstance(value, _NAMED_TYPES):
            return "name", _get_qualified_name(value), {}
        if type(value) is re.Match:  # it cannot be pickled, and its text has no groups
            return "re.Match", {"regs": value.regs, "groups": value.groups(), "named": value.groupdict()}, {}
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return "iterator", self._consume_iterator(value), {}
        if description := library_values.describe_value(value):
            return _get_qualified_name(type(value)), description[1], {LIBRARY_KIND: description[0]}
        return _get_qualified_name(type(value)), *_get_state(value)

    def _consume_iterator(self, iterator: Iterator[Any]) -> list[Any]:
        items, start_time = list[Any](), time.thread_time()
        try:
            items.extend(islice(iterator, MAX_ITERATOR_ITEMS))
        except Exception as error:  # noqa: BLE001 - the exception's type is part of the result
            items.append(type(error))
        self.iteration_seconds += time.thread_time() - start_time
        return items


class _SnapshotDecoder(Codec):
    def __init__(self) -> None:
        super().__init__()
        self.records: defaultdict[int, ObjectRecord] = defaultdict(ObjectRecord)

    def build_object(self, name: str, parts: list[Any]) -> Any:
        if name == "record" and type(parts[0]) is int:
            return self.records[parts[0]]
        if name == "complex numbers" and [*map(type, parts)] == [list, list]:
            return [*map(complex, *parts)]
        if name in ("transposed", "scalars") and type(parts[0]) is sys.modules["numpy"].ndarray:
            return parts[0].T if name == "transposed" else [*parts[0].ravel()]
        return super().build_object(name, parts)


def _pack_numbers(items: list[Any]) -> ObjectDescriptor | None:
    """Describe a list of complex numbers or of NumPy's numbers as a whole, which is far faster than by item."""
    item_type, numpy = type(items[0]), sys.modules.get("numpy")
    is_numpy_number = (
        numpy and issubclass(item_type, numpy.inexact | numpy.integer) and item_type is not numpy.timedelta64
    )
    if not (item_type is complex or is_numpy_number) or {*map(type, items)} != {item_type}:
        return None
    if numpy and is_numpy_number:
        return ObjectDescriptor(("scalars", numpy.array(items, item_type)))
    return ObjectDescriptor(
        ("complex numbers", *([*map(attrgetter(part), items)] for part in ("real", "imag")))
    )


def decode_snapshot(snapshot: bytes | bytearray) -> Any:
    """Return the value, with an `ObjectRecord` for each object. Raise `MalformedFrameError` for invalid data."""
    decoder = _SnapshotDecoder()
    values = decoder.decode(bytes(snapshot))
    if not values or decoder.records.keys() != {*range(len(values) - 1)}:
        raise MalformedFrameError("a snapshot does not have one record for each object")
    for index, fields in enumerate(values[1:]):
        match fields:
            case (str(class_name), data, dict(attributes)):
                vars(decoder.records[index]).update(class_name=class_name, data=data, attributes=attributes)
            case _:
                raise MalformedFrameError("an object's record is not well formed")
    return values[0]


def convert_to_plain(value: Any, converted: dict[ObjectRecord, Any] | None = None) -> Any:
    """Replace each record in a decoded `value` by its data, a library's array or table, or a namespace."""
    converted = {} if converted is None else converted
    if type(value) is ObjectRecord:
        if value not in converted:
            converted[value] = namespace = SimpleNamespace()
            if kind := value.attributes.get(LIBRARY_KIND):
                converted[value] = library_values.restore_value(kind, convert_to_plain(value.data, converted))
            elif value.data is None:
                names = [name for name in value.attributes if not str(name).startswith("__")]
                vars(namespace).update(
                    {name: convert_to_plain(value.attributes[name], converted) for name in names}
                )
            else:
                converted[value] = convert_to_plain(value.data, converted)
        return converted[value]
    if type(value) is dict:
        return {key: convert_to_plain(item, converted) for key, item in value.items()}
    if type(value) in (list, tuple) and not {*map(type, value)}.isdisjoint((ObjectRecord, dict, list, tuple)):
        return type(value)(convert_to_plain(item, converted) for item in value)
    return value


def _get_qualified_name(value: Any) -> str:
    name = getattr(value, "__qualname__", None) or value.__name__
    return f"{getattr(value, '__module__', '')}.{name}".removeprefix("builtins.")


def _get_state(value: Any) -> tuple[Any, dict[str, Any]]:
    """Return the data and the attributes by which pickle would copy `value`, or else its text."""
    base_value = value_types.get_base_value(value)
    try:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # noqa: BLE001 - it cannot be pickled, as with a lock or a view of a dict
        text = bytes(value) if type(value) is memoryview else _ADDRESS.sub("", repr(value))
        return text, dict(getattr(value, "__dict__", {}))
    if isinstance(reduction, str):
        return reduction, {}
    fields: list[Any] = [*reduction, None]
    _, arguments, state, *items = fields
    parts = state if type(state) is tuple and len(state) == 2 else (state,)  # its __dict__, and its slots
    attributes = {"state": state}
    if all(part is None or type(part) is dict for part in parts):
        attributes = {name: item for part in parts for name, item in (part or {}).items()}
    if base_value is not None:
        return base_value, attributes
    data = [part for part in arguments if part is not type(value)] + [[*part] for part in items[:2] if part]
    return data or None, attributes
