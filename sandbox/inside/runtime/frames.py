"""Messages between Ratchet's own processes: a length prefix and JSON, with optional file descriptors."""

from __future__ import annotations

import json
import socket
import struct
from collections.abc import Sequence
from typing import Any

HEADER = struct.Struct("!I")
MAX_DESCRIPTORS = 8
SCRATCH_DIRECTORIES = ("/tmp", "/dev/shm")  # the only directories that a job can write to

# The fork server's control protocol: one command byte. END and WAIT_AND_END are answered with one report.
# ATTACH passes a socket on which the judge sends PAUSE and RESUME, each of which is answered with the usage.
START, END, WAIT_AND_END, ATTACH, READY = b"S", b"E", b"I", b"A", b"R"
PAUSE, RESUME = b"P", b"C"
REPORT = struct.Struct("!??iq")  # cleanup succeeded, the job had already exited, its exit code, peak bytes
USAGE = struct.Struct("!dd")  # seconds since the job started: on a CPU, and waiting for one


def encode_message(message: Any) -> bytes:
    body = json.dumps(message).encode()
    return HEADER.pack(len(body)) + body


def send_message(sock: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    frame = encode_message(message)
    sent_size = socket.send_fds(sock, [frame], descriptors) if descriptors else 0
    if sent_size < len(frame):
        sock.sendall(frame[sent_size:])


def receive_message(sock: socket.socket) -> tuple[Any, list[int]]:
    """Read one message from a trusted sender. Reads no further bytes, because another protocol may follow."""
    prefix, descriptors, _, _ = socket.recv_fds(sock, HEADER.size, MAX_DESCRIPTORS)
    (size,) = HEADER.unpack(prefix + _receive_exactly(sock, HEADER.size - len(prefix)))
    return json.loads(_receive_exactly(sock, size)), descriptors


def _receive_exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        chunk = sock.recv(size - len(data), socket.MSG_WAITALL)
        if not chunk:
            raise EOFError
        data += chunk
    return data
