"""Runs batches of calls on the reference or the candidate, through the proxy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..judge.programs import Program, Usage

MAX_BATCH_BYTES = 16 << 20


@dataclass
class BatchResult:
    outcomes: bytearray  # snapshots
    arguments: bytearray
    delivery_usage: Usage
    call_usage: Usage
    arguments_usage: Usage
    # These two come from the program's own process, so only the reference's are used.
    call_seconds: float
    snapshot_seconds: float


class RemoteRunner:
    """The judge's handle to a `CallRunner`. Every request is a turn, so none of the program's time is lost."""

    def __init__(self, program: Program, target: str) -> None:
        def create_runner() -> list[Any]:
            module = program.connection.import_module(f"{__package__}.call_runner")
            runner = module.CallRunner(target, program.cpu_count)
            return [runner.load_inputs, runner.run_calls, runner.snapshot_arguments, runner.snapshot_inputs]

        self.program, import_usage = program, program.measure_import()
        (self._load_inputs, self._run_calls, self._snapshot_arguments, self.snapshot_inputs), usage = (
            program.run_turn(create_runner)
        )
        self.startup_usage = import_usage + usage

    def run_batch(
        self, inputs: list[bytes], random_seed: int, primer_inputs: list[bytes] | None = None
    ) -> BatchResult:
        """`primer_inputs` run first, untimed, to refill the CPU's caches after the other program's turn."""
        idle_usage = self.measure_idle_usage() if primer_inputs else Usage()
        if primer_inputs:
            self.run_batch(primer_inputs, random_seed)
        _, delivery_usage = self.program.run_turn(lambda: self._load_inputs(inputs, random_seed))
        reply, call_usage = self.program.run_turn(self._run_calls)
        arguments, arguments_usage = self.program.run_turn(self._snapshot_arguments)
        if type(reply) is not tuple or [*map(type, (arguments, *reply))] != [
            bytearray,
            bytearray,
            float,
            float,
        ]:
            raise TypeError(f"the {self.program.role} did not return its results as plain data")
        return BatchResult(
            reply[0], arguments, idle_usage + delivery_usage, call_usage, arguments_usage, *reply[1:]
        )

    def measure_idle_usage(self) -> Usage:
        """Return the CPU time that the program has used since its last turn, although it was paused."""
        return Usage(cpu_time=self.program.run_turn(lambda: None)[1].cpu_time)


def split_batches(inputs: list[bytes], batch_count: int) -> Iterator[list[bytes]]:
    """Split `inputs` into `batch_count` batches, or fewer if there are too few, or more if they are large."""
    batch: list[bytes] = []
    byte_count, max_length = 0, -(-len(inputs) // batch_count)
    for pickled_input in inputs:
        if batch and (len(batch) == max_length or byte_count + len(pickled_input) > MAX_BATCH_BYTES):
            yield batch
            batch, byte_count = [], 0
        batch.append(pickled_input)
        byte_count += len(pickled_input)
    if batch:
        yield batch
