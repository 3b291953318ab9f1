"""Keeps a cache from winning a judge that times the same call more than once.

The judge may have built state in the candidate's process, so that process cannot be replaced. Instead, a timed
call that repeats an earlier call is charged at least what the first one took.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..protocol.channel import CALL, CALL_WITH_KEYWORDS
from .rpc_client import RpcClient

MAX_RECORDED_CALLS = 200_000  # untimed calls beyond this number are not recorded


class _CallRecord(NamedTuple):
    seconds: float
    reply_hash: int
    state_version: int


class RepeatedCallMonitor:
    def __init__(self, client: RpcClient) -> None:
        self._client = client
        self._records: dict[int, _CallRecord] = {}  # by the hash of the request
        self._state_version = 0  # counts the untimed requests, which may change what a call computes
        self._is_monitoring = self._is_deferred = False
        self._request, self._reply = bytearray(), b""

    def start_monitoring(self) -> None:
        """Wrap the client's methods, so that a judge that times nothing pays nothing."""
        if self._is_monitoring:
            return
        self._is_monitoring, client = True, self._client
        send_request, encode_frame, decode = client.send_request, client.encode_frame, client.decode
        requests: list[bytearray] = []  # a stack, since a callback may send requests

        def send_monitored_request(kind: int, target: int, args: Any) -> Any:
            with client.lock:
                start_time, depth = time.perf_counter(), len(requests)
                try:
                    result = send_request(kind, target, args)
                    is_call = kind in (CALL, CALL_WITH_KEYWORDS)
                    self._request = next((one for one in requests[depth:] if is_call), bytearray())
                finally:
                    del requests[depth:]
                if not self._is_deferred:
                    self._record_untimed_request(time.perf_counter() - start_time)
                return result

        def encode_monitored_frame(kind: int, *arguments: Any) -> bytearray:
            frame = encode_frame(kind, *arguments)
            requests.extend([frame] * (kind in (CALL, CALL_WITH_KEYWORDS)))
            return frame

        def decode_monitored_frame(data: bytes, offset: int = 0) -> list[Any]:
            self._reply = data
            return decode(data, offset)

        vars(client).update(
            send_request=send_monitored_request,
            encode_frame=encode_monitored_frame,
            decode=decode_monitored_frame,
        )

    @contextmanager
    def defer_recording(self) -> Iterator[None]:
        """Hash nothing while the clock runs. `charge_timed_call` must follow."""
        self.start_monitoring()
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    def charge_timed_call(self, seconds: float) -> float:
        """Return the duration to report for the latest call, which took `seconds`."""
        return max(seconds, self._record_call(seconds))

    def _record_untimed_request(self, seconds: float) -> None:
        self._state_version += 1
        if self._request and len(self._records) < MAX_RECORDED_CALLS:
            self._record_call(seconds)

    def _record_call(self, seconds: float) -> float:
        """Record the latest call, and return the duration of its first occurrence.

        It is a new call if an untimed request has intervened and its result has changed.
        """
        key, record = hash(bytes(self._request)), _CallRecord(seconds, hash(self._reply), self._state_version)
        earlier = self._records.get(key, record)
        if earlier.reply_hash == record.reply_hash or earlier.state_version == record.state_version:
            record = record._replace(seconds=earlier.seconds)
        self._records[key] = record
        return record.seconds
