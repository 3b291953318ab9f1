"""Splits recorded calls into a warm-up file and case files of about equal run time."""

import heapq
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from ....kernel.errors import UsageError
from ....sandbox.inside.speedup.recorded_calls import RecordedCall
from ...common.pluralization import format_count
from .target import Target
from .workload_runner import Recording

MIN_FILE_COUNT, MAX_FILE_COUNT = 18, 46  # the fewest give 3 public cases, 12 for trials and 3 final ones
MIN_CALL_COUNT = MIN_FILE_COUNT + 2
MIN_FILE_SECONDS = 0.0002
PUBLIC_FILE_DIVISOR = 7
WARM_UP_SECONDS, MAX_WARM_UP_CALLS = 0.01, 20
INPUTS_ADVICE = (
    "--inputs FILE, with a `make_arguments(rng)` that returns a tuple of arguments of a realistic size"
)


class CallSplit(NamedTuple):
    warm_up: list[RecordedCall]
    public: list[list[RecordedCall]]
    holdout: list[list[RecordedCall]]  # the kernel reserves a fifth of these for the final score


def split_calls(recording: Recording, target: Target, workload_name: str) -> CallSplit:
    """Raise UsageError if the calls are too few or too short to measure a change."""
    calls = [call for call in recording.calls if not call.raises]
    if len(calls) < MIN_CALL_COUNT:
        raise UsageError(_explain_too_few_calls(recording, target, workload_name, len(calls)))
    Random(0).shuffle(calls)
    warm_up = _select_warm_up_calls(calls)
    calls = [call for call in calls if call not in warm_up]
    for file_count in range(min(MAX_FILE_COUNT, len(calls)), MIN_FILE_COUNT - 1, -1):
        files = _balance_files(calls, file_count)
        if min(map(_sum_seconds, files)) >= MIN_FILE_SECONDS:
            break
    else:
        typical_microseconds = 1e6 * sorted(call.seconds for call in calls)[len(calls) // 2]
        raise UsageError(
            f"The {len(recording.calls)} recorded calls of {target} are too short to time: a typical one takes "
            f"{typical_microseconds:.0f} microseconds. Name a function that does more of the work, or give "
            f"--record COMMAND, which calls it on larger inputs, or {INPUTS_ADVICE}."
        )
    for index, call in enumerate(call for call in recording.calls if call.raises):
        files[index % len(files)].append(call)
    files.sort(key=_sum_seconds)
    public = files[PUBLIC_FILE_DIVISOR // 2 :: PUBLIC_FILE_DIVISOR]
    return CallSplit(warm_up, public, [file for file in files if file not in public])


def _select_warm_up_calls(calls: Sequence[RecordedCall]) -> list[RecordedCall]:
    """Every case repeats the warm-up, so it is a few calls from the faster half."""
    median_seconds = sorted(call.seconds for call in calls)[len(calls) // 2]
    count = min(len(calls) // 10, MAX_WARM_UP_CALLS, max(int(WARM_UP_SECONDS / max(median_seconds, 1e-6)), 2))
    return [call for call in calls if call.seconds <= median_seconds][:count]


def _balance_files(calls: Sequence[RecordedCall], file_count: int) -> list[list[RecordedCall]]:
    files: list[list[RecordedCall]] = [[] for _ in range(file_count)]
    totals = [(0.0, index) for index in range(file_count)]
    for call in sorted(calls, key=lambda call: -call.seconds):
        seconds, index = totals[0]
        heapq.heapreplace(totals, (seconds + call.seconds, index))
        files[index].append(call)
    return files


def _sum_seconds(calls: Sequence[RecordedCall]) -> float:
    return sum(call.seconds for call in calls)


def _explain_too_few_calls(
    recording: Recording, target: Target, workload_name: str, usable_count: int
) -> str:
    sentences = [
        f"{workload_name} made {format_count(usable_count, 'distinct usable call')} of {target}, and at least "
        f"{MIN_CALL_COUNT} are needed, so that some can stay unseen."
    ]
    if raising_count := len(recording.calls) - usable_count:
        sentences.append(f"Another {raising_count} raise an exception when they are repeated.")
    if skipped_count := recording.distinct_count - len(recording.calls):
        sentences.append(
            f"Another {skipped_count} are too slow or too large, or their arguments cannot be restored."
        )
    if recording.errors:
        sentences.append(
            f"The arguments of {format_count(recording.error_count, 'call')} cannot be pickled: "
            f"{recording.errors[0][0]}."
        )
    advice = f"Give --record COMMAND, which calls it on many different inputs, or {INPUTS_ADVICE}."
    return " ".join(filter(None, [*sentences, recording.problem, advice]))
