"""Half-duplex frames over a socket: the two sides strictly alternate.

A frame is a header (body length, kind, target object ID) and a sequence of values. With copy-back, the values
are preceded by the changed containers and followed by the IDs of the released ones.
"""

from __future__ import annotations

import struct
from itertools import count
from typing import TYPE_CHECKING, Any

from .codec import (
    DESCRIPTOR,
    MAX_FRAME_BYTES,
    STR,
    TOO_LARGE_MESSAGE,
    CannotCross,
    Codec,
    MalformedFrameError,
    ObjectDescriptor,
    create_too_large_error,
)
from .shared_containers import SharedContainerTable, is_shareable

if TYPE_CHECKING:
    from collections.abc import Sequence
    from socket import socket

CALL, CALL_WITH_KEYWORDS, OPERATION, RESULT, RAISED = range(1, 6)
COPY_BACK = 0x80
WARNING_CALLBACK_ID = 0  # with copy-back, the ID of the callback that re-emits a warning in the judge
HEADER = struct.Struct("<IBI")  # 9 bytes
_APPLIED = object()
_EMPTY_HEADER = bytes(HEADER.size)


def _encode_descriptor_prefix(name: str, part_count: int) -> bytes:
    return struct.pack("<BIBI", DESCRIPTOR, part_count + 1, STR, len(name)) + name.encode()


class Channel(Codec):
    """The base class of the judge's RPC client and the candidate's RPC server."""

    def __init__(self, sock: socket, is_judge: bool) -> None:
        super().__init__()
        self.sock = sock
        self.copy_back = False
        self.shared = SharedContainerTable()
        self.shared_ids = self.shared.container_ids
        self.copy_back_error: CannotCross | None = None
        self._is_judge = is_judge
        self._container_ids = count(int(is_judge), 2)
        self._is_sharing_new = self._is_two_way = self._is_reading_changes = False
        self._added_ids: list[int] = []

    def enable_copy_back(self) -> None:
        """Switch to the slower writer, which tracks shared containers."""
        self.copy_back = True
        self.write = self._write_shared  # type: ignore[method-assign]

    def encode_frame(
        self, kind: int, target: int, values: Sequence[Any], is_attribute: bool = False
    ) -> bytearray:
        """Encode a frame, which the caller must then send. If this raises, both sides remain synchronized."""
        buffer = bytearray(_EMPTY_HEADER)
        if self.copy_back:
            kind |= COPY_BACK
            self._write_with_changes(
                buffer, values, is_attribute, trim=not self._is_judge and kind >= RESULT | COPY_BACK
            )
        else:
            for value in values:
                self.write(buffer, value, 0)
        size = len(buffer) - 9
        if size > MAX_FRAME_BYTES:
            raise create_too_large_error()
        HEADER.pack_into(buffer, 0, size, kind, target)
        return buffer

    def receive_frame(self) -> tuple[int, int, list[Any]]:
        """Return the next frame's kind, target and values. Raises EOFError, OSError or `MalformedFrameError`."""
        data = self.sock.recv(65536)
        if len(data) < 9:
            data = self._receive_remaining(data, 9)
        size, kind, target = HEADER.unpack_from(data)
        if len(data) != size + 9:
            if size > MAX_FRAME_BYTES:
                raise MalformedFrameError(f"it is {TOO_LARGE_MESSAGE}")
            if len(data) > size + 9:
                raise MalformedFrameError("more bytes follow it, out of turn")
            data = self._receive_remaining(data, size + 9)
        if kind < COPY_BACK:
            return kind, target, self.decode(data, 9)
        if not self.copy_back:
            if self._is_judge:
                raise MalformedFrameError("it tries to change the judge's arguments")
            self.enable_copy_back()
        return kind - COPY_BACK, target, self._read_with_changes(data)

    def _receive_remaining(self, prefix: bytes, size: int) -> bytes:
        # Allocate for the bytes that arrive, not for the declared length.
        data = bytearray(prefix)
        while len(data) < size:
            chunk = self.sock.recv(min(size - len(data), 1 << 18))
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)

    def _write_shared(self, buffer: bytearray, value: Any, depth: int) -> None:
        container_id = self.shared.container_ids.get(id(value))
        if container_id is not None and (self._is_sharing_new or self.shared.entries[container_id].two_way):
            Codec.write(self, buffer, ObjectDescriptor(("same", container_id)), depth)
        elif self._is_sharing_new and is_shareable(value):
            container_id = next(self._container_ids)
            buffer += _encode_descriptor_prefix("shared", 2)
            Codec.write(self, buffer, container_id, depth)
            Codec.write(self, buffer, value, depth + 1)
            self.shared.track_container(container_id, value, self._is_two_way)
            self._added_ids.append(container_id)
        else:
            Codec.write(self, buffer, value, depth)

    def _write_with_changes(
        self, buffer: bytearray, values: Sequence[Any], is_attribute: bool, trim: bool
    ) -> None:
        shared = self.shared
        changed_ids = [container_id for container_id, entry in shared.entries.items() if entry.has_changed()]
        for container_id in changed_ids:
            if not (self._is_judge or shared.entries[container_id].two_way):
                shared.release_container(container_id)
        changed_ids = [container_id for container_id in changed_ids if container_id in shared.entries]
        self._added_ids = []
        self._is_sharing_new = self._is_two_way = True
        current_id = None
        try:
            buffer += _encode_descriptor_prefix("changes", 2 * len(changed_ids))
            for current_id in changed_ids:
                Codec.write(self, buffer, current_id, 0)
                Codec.write(self, buffer, shared.entries[current_id].value, 0)
            current_id = None
            # A result is the judge's private copy, so the candidate cannot modify it after it has been checked.
            self._is_sharing_new, self._is_two_way = self._is_judge or is_attribute, self._is_judge
            for value in values:
                self.write(buffer, value, 0)
            if len(buffer) + 9 * (len(shared.entries) + len(shared.released_ids) + 1) > MAX_FRAME_BYTES:
                raise create_too_large_error()
        except BaseException:
            for container_id in self._added_ids:
                shared.untrack_container(container_id)
            if current_id is not None:
                shared.release_container(current_id)  # otherwise every later frame would fail too
            raise
        for container_id in changed_ids:
            shared.entries[container_id].mark_sent()
        shared.release_unused(trim)
        Codec.write(self, buffer, shared.released_ids, 0)
        shared.released_ids = []

    def _read_with_changes(self, data: bytes) -> list[Any]:
        self._is_reading_changes = True
        values = self.decode(data, 9)
        if len(values) < 2 or values[0] is not _APPLIED or type(values[-1]) is not list:
            raise MalformedFrameError("its changes are not well formed")
        for container_id in values[-1]:
            if type(container_id) is not int:
                raise MalformedFrameError("its changes are not well formed")
            self.shared.untrack_container(container_id)
        return values[1:-1]

    def _apply_changes(self, parts: list[Any]) -> None:
        for container_id, contents in zip(parts[::2], parts[1::2]):  # noqa: B905 - Python 3.9
            entry = self.shared.entries[container_id]
            try:
                if self._is_judge and not entry.two_way:
                    raise CannotCross("the candidate changed an argument after its timed call had returned")
                entry.replace_contents(contents)
            except CannotCross as error:
                self.copy_back_error = error
                self.shared.release_container(container_id)

    def build_object(self, name: str, parts: list[Any]) -> Any:
        """Apply changes to shared containers, register a new one, or look up an existing one."""
        if name == "changes" and self._is_reading_changes:
            self._is_reading_changes = False
            self._apply_changes(parts)
            return _APPLIED
        if not self.copy_back or name not in ("same", "shared") or type(parts[0]) is not int:
            return super().build_object(name, parts)
        if name == "same":
            return self.shared.entries[parts[0]].value
        container_id, value = parts
        if container_id % 2 == self._is_judge or not 0 <= container_id < 1 << 32:
            raise MalformedFrameError("a shared container has a number that is not the sender's to give")
        self.shared.track_container(
            container_id, value, two_way=self._is_reading_changes or not self._is_judge
        )
        return value
