"""Encodes and decodes values. The decoder treats all input as untrusted.

A value is a tag byte and a payload. A type without its own tag is sent as an `ObjectDescriptor` tuple, whose
first item names a builder: either one in `value_types.BUILDERS`, or one that the `Codec` subclass implements.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Container
from itertools import chain
from time import thread_time
from typing import Any

from . import array_header, value_types

MAX_FRAME_BYTES = 64 << 20
MAX_DEPTH = 100
MAX_CONTAINERS = 2_000_000  # an empty set is 5 bytes here and 216 in memory
MAX_KEY_INT_BYTES = 4096  # comparing with a Decimal, and reducing a Fraction, take quadratic time

NONE, TRUE, FALSE, INT, FLOAT, BIG_INT, STR, BYTES, BYTEARRAY, ARRAY, SCALAR = b"NTFidIsbBan"
LIST, TUPLE, SET, FROZENSET, DICT, INTS, FLOATS, DESCRIPTOR = b"ltezmqfo"

_SIZED, _INT, _FLOAT = struct.Struct("<BI"), struct.Struct("<Bq"), struct.Struct("<Bd")
_pack_sized, _pack_int, _pack_float = _SIZED.pack, _INT.pack, _FLOAT.pack
_read_sized, _read_int, _read_float = _SIZED.unpack_from, _INT.unpack_from, _FLOAT.unpack_from
_CONSTANTS = {NONE: None, TRUE: True, FALSE: False}
TOO_LARGE_MESSAGE = f"larger than {MAX_FRAME_BYTES >> 20} MB"
TOO_DEEP_MESSAGE = f"nested more than {MAX_DEPTH} deep"


class CannotCross(Exception):
    """A value or operation is not supported across the proxy.

    Not a TypeError, which a test may expect from the candidate.
    """


class MalformedFrameError(ValueError):
    """The received bytes are not a valid value, or the value exceeds a limit."""


class ObjectDescriptor(tuple):  # type: ignore[type-arg]
    """A builder's name and its arguments."""


_COLLECTIONS: dict[type, int] = {list: LIST, tuple: TUPLE, set: SET, frozenset: FROZENSET, dict: DICT}
_COLLECTIONS[ObjectDescriptor] = DESCRIPTOR


class Codec:
    """Encodes and decodes plain data. Subclasses define how other objects are sent."""

    def __init__(self) -> None:
        self._ndarray: type | None = None
        self._container_count = self._huge_int_count = 0
        self.shared_ids: Container[int] = ()
        self._hashing_seconds = 0.0  # the remaining budget of this frame
        self._keys_between_checks = 256

    def substitute_object(self, value: Any) -> Any:
        """Return what is sent for a `value` that is not plain data."""
        raise CannotCross(f"a {type(value).__name__} is not plain data")

    def build_object(self, name: str, parts: list[Any]) -> Any:
        """Create the object for a descriptor with the builder `name` and the arguments `parts`."""
        raise MalformedFrameError("an unknown kind of object")

    def encode(self, value: Any) -> bytes:
        """Return the encoding of `value`."""
        buffer = bytearray()
        self.write(buffer, value, 0)
        return bytes(buffer)

    def write(self, buffer: bytearray, value: Any, depth: int) -> None:
        """Append `value` to `buffer`. Only exact types match, so a subclass cannot influence the encoding."""
        value_type = type(value)
        if value_type is float:
            buffer += _pack_float(FLOAT, value)
        elif value_type is self._ndarray and (header := array_header.encode_header(value.dtype, value.shape)):
            if len(buffer) + value.nbytes > MAX_FRAME_BYTES:
                raise create_too_large_error()
            buffer.append(ARRAY)
            buffer += header
            buffer += value.tobytes()
        elif value_type is int:
            if -(1 << 63) <= value < 1 << 63:
                buffer += _pack_int(INT, value)
            else:
                _write_sized(
                    buffer, BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
                )
        elif value_type is str:
            _write_sized(buffer, STR, value.encode("utf-8", "surrogatepass"))
        elif value is None:
            buffer.append(NONE)
        elif value_type is bool:
            buffer.append(TRUE if value else FALSE)
        elif value_type is bytes or value_type is bytearray:
            _write_sized(buffer, BYTES if value_type is bytes else BYTEARRAY, value)
        elif value_type in _COLLECTIONS:
            self._write_collection(buffer, _COLLECTIONS[value_type], value, depth + 1)
        else:
            self._write_other(buffer, value, depth)

    def _write_collection(self, buffer: bytearray, tag: int, items: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise CannotCross(f"the value is {TOO_DEEP_MESSAGE}, or contains itself: send a flat form of it")
        count = len(items)
        if len(buffer) + count > MAX_FRAME_BYTES:
            raise create_too_large_error()
        if tag == LIST and count > 4:
            item_types = set(map(type, items))
            if item_types == {float} or (
                item_types == {int} and min(items) >= -(1 << 63) and max(items) < 1 << 63
            ):
                tag = FLOATS if float in item_types else INTS
                _write_sized(buffer, tag, struct.pack(f"<{count}{'d' if tag == FLOATS else 'q'}", *items))
                return
        buffer += _pack_sized(tag, count)
        write = Codec.write.__get__(self) if tag == DESCRIPTOR else self.write  # a builder's parts are copies
        for item in chain(items, items.values()) if tag == DICT else items:
            write(buffer, item, depth)

    def _write_other(self, buffer: bytearray, value: Any, depth: int) -> None:
        numpy = sys.modules.get("numpy")
        if numpy and self._ndarray is None and type(value) is numpy.ndarray:
            self._ndarray = numpy.ndarray
            Codec.write(self, buffer, value, depth)
        elif numpy and isinstance(value, numpy.generic) and not isinstance(value, numpy.void):
            array = numpy.asarray(value)
            buffer.append(SCALAR)
            buffer += array_header.encode_header(array.dtype, ()) + array.tobytes()
        else:
            parts = value_types.describe_value(value)
            Codec.write(
                self, buffer, ObjectDescriptor(parts) if parts else self.substitute_object(value), depth
            )

    def decode(self, data: bytes, offset: int = 0) -> list[Any]:
        """Return all values in `data` from `offset`, or raise `MalformedFrameError`."""
        self._container_count = 0
        end = len(data)
        self._hashing_seconds, self._keys_between_checks = 0.5 + end * 1e-6, 256
        values = []
        try:
            while offset < end:
                value, offset = self.read_value(data, offset, 0)
                values.append(value)
        except MalformedFrameError:
            raise
        except (IndexError, struct.error):
            raise MalformedFrameError("a value is cut short") from None
        except Exception as error:  # noqa: BLE001 - constructors run on the peer's arguments
            raise MalformedFrameError(f"{type(error).__name__}: {str(error)[:200]}") from None
        return values

    def read_value(self, data: bytes, offset: int, depth: int) -> tuple[Any, int]:
        """Return the value at `offset`, and the offset of the next value."""
        tag = data[offset]
        if tag == FLOAT:
            return _read_float(data, offset)[1], offset + 9
        if tag == INT:
            return _read_int(data, offset)[1], offset + 9
        if tag in _CONSTANTS:
            return _CONSTANTS[tag], offset + 1
        size = _read_sized(data, offset)[1]
        offset += 5
        end = offset + size
        if end > len(data):
            raise MalformedFrameError("a value declares more than the frame holds")
        if tag == ARRAY or tag == SCALAR:  # noqa: SIM109 - the hot path
            ndarray, shape, dtype, length, empty_row_count, is_bool = array_header.parse_header(
                data[offset:end]
            )
            if empty_row_count:
                self.count_containers(empty_row_count)
            array = ndarray(shape, dtype, data, end)  # raises if the frame is too short
            # A bool that is neither 0 nor 1 would count for more than True in some of NumPy's loops.
            array = array.view("u1").astype(bool) if is_bool else array.copy()
            return array if tag == ARRAY else array[()], end + length
        if tag == STR:
            return data[offset:end].decode("utf-8", "surrogatepass"), end
        if tag == BYTES:
            return data[offset:end], end
        if tag == BIG_INT:
            self._huge_int_count += size > MAX_KEY_INT_BYTES
            return int.from_bytes(data[offset:end], "little", signed=True), end
        self.count_containers(1)
        if tag == BYTEARRAY:
            return bytearray(data[offset:end]), end
        if depth >= MAX_DEPTH:
            raise MalformedFrameError(f"a value is {TOO_DEEP_MESSAGE}")
        if tag in (INTS, FLOATS):
            return list(struct.unpack(f"<{size // 8}{'d' if tag == FLOATS else 'q'}", data[offset:end])), end
        return self._read_collection(data, offset, depth + 1, tag, size)

    def count_containers(self, container_count: int) -> None:
        """Add `container_count` to the frame's total, and raise if that exceeds `MAX_CONTAINERS`."""
        self._container_count += container_count
        if self._container_count > MAX_CONTAINERS:
            raise MalformedFrameError(
                f"more than {MAX_CONTAINERS:,} containers or rows: send one NumPy array instead"
            )

    def _read_collection(self, data: bytes, offset: int, depth: int, tag: int, count: int) -> tuple[Any, int]:
        if tag not in (LIST, TUPLE, DICT, DESCRIPTOR, SET, FROZENSET):
            raise MalformedFrameError(f"unknown tag {tag}")
        huge_int_count = self._huge_int_count
        items, offset = self._read_items(data, offset, depth, count)
        if tag == LIST:
            return items, offset
        if tag == TUPLE:
            return tuple(items), offset
        if huge_int_count != self._huge_int_count and (
            tag != DESCRIPTOR or items[0] in ("Fraction", "range")
        ):
            raise MalformedFrameError(
                f"an integer of over {MAX_KEY_INT_BYTES} bytes in a key, set, Fraction or range"
            )
        if tag == DESCRIPTOR:
            name, *parts = items
            if any(id(part) in self.shared_ids for part in parts):
                raise MalformedFrameError(
                    "a shared container is a builder's part, which could copy it without end"
                )
            if name in value_types.BUILDERS:
                return value_types.BUILDERS[name](*parts), offset
            self._keys_between_checks = 1
            return self.build_object(name, parts), offset
        if tag == DICT:
            entries, offset = self._read_items(data, offset, depth, count)
            return self._fill_hash_table({}, list(zip(items, entries))), offset  # noqa: B905 - Python 3.9
        members = self._fill_hash_table(set(), items)
        if tag == SET:
            return members, offset
        self._keys_between_checks = 1  # from here on, one comparison of two keys can be slow by itself
        return frozenset(members), offset

    def _read_items(self, data: bytes, offset: int, depth: int, count: int) -> tuple[list[Any], int]:
        items = []
        read = self.read_value
        for _ in range(count):
            item, offset = read(data, offset, depth)
            items.append(item)
        return items, offset

    def _fill_hash_table(self, table: Any, items: list[Any]) -> Any:
        # Measure CPU time, because counting equal hashes would miss keys that only share a probe sequence.
        batch_size = self._keys_between_checks
        for start in range(0, len(items), batch_size):
            start_time = thread_time()
            table.update(items[start : start + batch_size])
            self._hashing_seconds -= thread_time() - start_time
            if self._hashing_seconds < 0:
                raise MalformedFrameError("the keys of a set or dict collide too often")
        return table


def create_too_large_error() -> CannotCross:
    """Return the sender's error for a value that exceeds `MAX_FRAME_BYTES`."""
    return CannotCross(f"the value is {TOO_LARGE_MESSAGE}: send it in parts")


def _write_sized(buffer: bytearray, tag: int, payload: bytes) -> None:
    if len(buffer) + len(payload) > MAX_FRAME_BYTES:
        raise create_too_large_error()
    buffer += _pack_sized(tag, len(payload))
    buffer += payload
