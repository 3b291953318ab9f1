"""The job that `ratchet speedup` runs on the initial program, to obtain and measure the inputs."""

from __future__ import annotations

import difflib
import io
import json
import os
import pickle
import pkgutil
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

from ..candidate.command_job import CommandProcess
from ..candidate.project_job import PytestProcess
from ..runtime import job_server
from .call_runner import call_target, resolve_target
from .input_planner import InputPlanner
from .recorded_calls import RecordedCall, encode_calls

CHUNK_LENGTH = 4 << 20
MAX_CALLS, MAX_TOTAL_BYTES = 2000, 192 << 20
ENOUGH_CALLS, WORKLOAD_SECONDS, MAX_REPLAY_SECONDS = 50, 3.0, 120.0
FAST_CALL_SECONDS, MAX_CALL_SECONDS = 0.25, 20.0  # a slow call is used only if there are not enough fast ones
MIN_DRAWS, MAX_DRAWS, CALIBRATION_SECONDS = 3, 50, 0.5


class SetupJob:
    def __init__(self) -> None:
        self._directory, self._encoded_calls = Path(tempfile.mkdtemp()), ""

    def load_target(self, target: str, import_roots: list[str], local_modules: list[str]) -> bool:
        """Import the target, and return whether it is a class."""
        sys.path[:0] = import_roots
        job_server.unload_modules(local_modules)
        owner_name, _, name = target.replace(":", ":.").rpartition(".")
        owner = pkgutil.resolve_name(owner_name.replace(":.", ":"))
        if not hasattr(owner, name):
            suggestions = [f"; did you mean {one}?" for one in difflib.get_close_matches(name, dir(owner), 1)]
            raise AttributeError(f"{owner.__name__} has no {name}{''.join(suggestions)}")
        if not callable(function := resolve_target(target)):
            raise TypeError(f"{name} is a {type(function).__name__}, and not a function or a method")
        return isinstance(function, type)

    def install_observer(self, function: str, argument: Any, import_roots: list[str]) -> str:
        """Make new Python processes call `function` of the recorder. Return the directory to add to their path."""
        from ..candidate.project_pytest import install_console_scripts

        call = f"recorder.{function}({str(self._directory)!r}, {argument!r})"
        (self._directory / "sitecustomize.py").write_text(f"from {__package__} import recorder\n{call}\n")
        os.environ["PYTHONPATH"] = str(self._directory)
        install_console_scripts(import_roots)
        return str(self._directory)

    def read_profiles(self) -> list[Any]:
        return [json.loads(file.read_text()) for file in self._directory.glob("*.profile")]

    def select_calls(self, target: str) -> dict[str, Any]:
        """Replay a sample of the distinct recorded calls, for `read_chunk`. Return why others were left out."""
        entries = self._read_entries()
        inputs = sorted({entry for entry in entries if isinstance(entry, bytes)})
        Random(0).shuffle(inputs)
        planner, calls = InputPlanner(target, ""), dict[bytes, RecordedCall]()
        start_time, seconds, byte_count = time.monotonic(), 0.0, 0
        for pickled_input in inputs[:MIN_DRAWS]:  # so that lazy initialization is not measured
            planner.replay_input(pickled_input, FAST_CALL_SECONDS)
        for timeout, max_count in ((FAST_CALL_SECONDS, MAX_CALLS), (MAX_CALL_SECONDS, ENOUGH_CALLS)):
            for pickled_input in inputs:
                has_enough = len(calls) >= ENOUGH_CALLS and seconds > WORKLOAD_SECONDS
                if (
                    has_enough
                    or len(calls) >= max_count
                    or time.monotonic() > start_time + MAX_REPLAY_SECONDS
                ):
                    break
                if pickled_input in calls or byte_count + len(pickled_input) > MAX_TOTAL_BYTES:
                    continue
                if replay := planner.replay_input(pickled_input, timeout):
                    calls[pickled_input] = RecordedCall(pickled_input, *replay)
                    seconds, byte_count = seconds + replay.seconds, byte_count + len(pickled_input)
        self._encoded_calls = encode_calls(calls.values()).decode()
        errors = Counter(entry for entry in entries if isinstance(entry, str))
        return {"distinct_count": len(inputs), "errors": errors.most_common(3), "error_count": errors.total()}

    def read_chunk(self, index: int) -> str:
        return self._encoded_calls[index * CHUNK_LENGTH : (index + 1) * CHUNK_LENGTH]

    def calibrate_inputs(self, target: str, source: str) -> dict[str, Any]:
        """Draw a few inputs from the `--inputs` file `source`, and measure the target on them."""
        planner, start_time = InputPlanner(target, source), time.monotonic()
        inputs, replays = list[bytes](), []
        while len(inputs) < MAX_DRAWS and (
            len(inputs) < MIN_DRAWS or time.monotonic() < start_time + CALIBRATION_SECONDS
        ):
            inputs.append(planner.generate_input(len(inputs)))
            arguments = pickle.loads(inputs[-1])
            if not (replay := planner.replay_input(inputs[-1], MAX_CALL_SECONDS)):
                raise ValueError(
                    f"one call takes over {MAX_CALL_SECONDS:g} s, or its result exceeds 64 MB or the memory"
                )
            replays.append(replay)
        if all(replay.raises for replay in replays):
            exception_name, message = call_target(resolve_target(target), arguments)
            raise ValueError(f"the function raises for every input, such as {exception_name}: {message}")
        return {
            "call_seconds": statistics.fmean(replay.seconds for replay in replays[1:]),
            "input_bytes": max(map(len, inputs)),
            "draw_count": len(inputs),
            "distinct_count": len({*inputs}),
        }

    def _read_entries(self) -> list[bytes | str]:
        entries = []
        for file in self._directory.glob("*.calls"):
            stream = io.BytesIO(file.read_bytes())
            file.unlink()
            try:
                while True:
                    entries.append(pickle.load(stream))
            except (EOFError, pickle.UnpicklingError):  # a process may have been killed as it wrote
                continue
        return entries


def main(sock: socket.socket) -> None:
    parts = SetupJob(), PytestProcess(), CommandProcess()
    operations = {
        name: getattr(part, name) for part in parts for name in dir(part) if not name.startswith("_")
    }
    job_server.serve_requests(sock, operations)
