"""The file format of recorded calls: JSON, with each call's pickled arguments in base64."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable
from typing import NamedTuple

FORMAT_VERSION = 1


class RecordedCall(NamedTuple):
    pickled_input: bytes  # only a program's container ever unpickles it
    seconds: float  # the initial program's CPU time
    raises: bool


def encode_calls(calls: Iterable[RecordedCall]) -> bytes:
    rows = [[base64.b64encode(call.pickled_input).decode(), call.seconds, call.raises] for call in calls]
    return json.dumps({"format": FORMAT_VERSION, "calls": rows}).encode()


def decode_calls(data: bytes) -> list[RecordedCall]:
    return [
        RecordedCall(base64.b64decode(text), float(seconds), bool(raises))
        for text, seconds, raises in json.loads(data)["calls"]
    ]
