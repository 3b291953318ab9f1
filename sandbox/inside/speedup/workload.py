"""Chooses the inputs of one case, on the judge's side, with the help of the reference's `InputPlanner`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any

from .batches import MAX_BATCH_BYTES
from .recorded_calls import decode_calls

PUBLIC_CASE_DIRECTORY = Path("/cases/public")
# After less than this, lazy initialization and the interpreter's specialization still hide part of a gain.
WARM_UP_SECONDS, MAX_WARM_UP_CALLS = 0.075, 500
PRIMER_FRACTION = 0.06
MAX_BATCH_COUNT, MIN_BATCH_SECONDS = 4, 0.01  # each turn adds its own noise
VARIATION_SECONDS = 0.03  # of the reference's time, beyond one variation of each recorded call
MAX_VARIATIONS_PER_CALL, MAX_GENERATED_VARIATIONS = 4, 12


@dataclass
class Workload:
    warm_up_inputs: list[bytes]
    timed_inputs: list[bytes]
    checked_inputs: list[bytes]  # compared, but not timed
    seconds: float  # about the reference's time for the timed inputs

    @property
    def batch_count(self) -> int:
        return min(math.ceil(self.seconds / MIN_BATCH_SECONDS), MAX_BATCH_COUNT)

    @property
    def primer_inputs(self) -> list[bytes]:
        """A few warm-up inputs, if the timed ones are so short that cold caches would distort their ratio."""
        is_short = self.seconds < MAX_BATCH_COUNT * MIN_BATCH_SECONDS
        return self.warm_up_inputs[: math.ceil(PRIMER_FRACTION * len(self.warm_up_inputs)) * is_short]

    def __post_init__(self) -> None:
        """Remove each timed input that its process would have seen already, unless none would be left.

        That happens by chance if a case has one call with a small integer. The warm-up then omits those inputs.
        """
        distinct_inputs, seen_inputs = dict.fromkeys(self.timed_inputs), {*self.warm_up_inputs}
        self.timed_inputs = [one for one in distinct_inputs if one not in seen_inputs]
        if not self.timed_inputs:
            self.timed_inputs = [*distinct_inputs]
            self.warm_up_inputs = [one for one in self.warm_up_inputs if one not in distinct_inputs]


def plan_recorded_workload(planner: Any, rng: Random, path: Path, warm_up_path: Path, vary: bool) -> Workload:
    """Time variations, because a candidate can read the tests from which the calls were recorded."""
    calls = decode_calls(path.read_bytes())
    rng.shuffle(calls)
    inputs, seconds = [call.pickled_input for call in calls], math.fsum(call.seconds for call in calls)
    warm_up_inputs = _select_warm_up_inputs(path, warm_up_path)
    if not vary:
        return Workload(warm_up_inputs, inputs, [], seconds)
    for pickled_input in warm_up_inputs[
        :3
    ]:  # so that lazy initialization does not make a variation look slow
        planner.replay_input(pickled_input, 60)
    timed_inputs = planner.vary_for_timing([*map(tuple, calls)], rng.getrandbits(64))
    copy_count = min(1 + int(VARIATION_SECONDS / seconds), MAX_VARIATIONS_PER_CALL)
    variations = planner.vary_for_checking([call[:2] for call in calls] * copy_count, rng.getrandbits(64))
    return Workload(warm_up_inputs, timed_inputs, inputs + variations, seconds)


def _select_warm_up_inputs(case_path: Path, warm_up_path: Path) -> list[bytes]:
    """Repeat the warm-up calls and the short calls of the other public cases, for about WARM_UP_SECONDS."""
    calls = decode_calls(warm_up_path.read_bytes())
    for path in sorted({*PUBLIC_CASE_DIRECTORY.glob("*.json")} - {case_path}):
        public_calls = decode_calls(path.read_bytes())
        calls += [call for call in public_calls if call.seconds < WARM_UP_SECONDS / 8 and not call.raises]
    inputs, seconds, byte_count = [], 0.0, 0
    for call in islice(cycle(calls), MAX_WARM_UP_CALLS):
        inputs.append(call.pickled_input)
        seconds, byte_count = seconds + call.seconds, byte_count + len(call.pickled_input)
        if seconds >= WARM_UP_SECONDS or byte_count >= MAX_BATCH_BYTES:
            break
    return inputs


def plan_generated_workload(
    planner: Any, rng: Random, call_count: int, call_seconds: float, vary: bool
) -> Workload:
    """`call_seconds` is the reference's typical time for one call."""
    warm_up_count = min(math.ceil(WARM_UP_SECONDS / call_seconds), 2 * call_count, MAX_WARM_UP_CALLS)
    random_seeds = [rng.getrandbits(128) for _ in range(warm_up_count + call_count)]
    inputs = [planner.generate_input(random_seed) for random_seed in random_seeds]
    variation_count = min(1 + int(VARIATION_SECONDS / call_seconds), MAX_GENERATED_VARIATIONS, 2 * call_count)
    sources = [(pickled_input, call_seconds) for pickled_input in rng.choices(inputs, k=variation_count)]
    variations = [
        variation
        for source in sources * vary
        for variation in planner.vary_for_checking([source], rng.getrandbits(64))
    ]
    return Workload(inputs[:warm_up_count], inputs[warm_up_count:], variations, call_count * call_seconds)
