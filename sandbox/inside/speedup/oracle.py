"""Decides whether a batch that differs from the reference's is wrong. It runs after all timing has ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .batches import BatchResult, RemoteRunner
from .comparison import ANY_INDEX, Difference, Path, find_differences
from .snapshots import decode_snapshot

MIN_RERUNS, MAX_RERUNS, RERUN_SECONDS = 2, 10, 1.0
MAX_FAILING_INPUT_LENGTH = 600
RESULT, OUTCOME, PRINTED_TEXT = (
    "the result",
    "the call",
    "the text printed by a batch that starts with this call",
)


class WrongResultError(Exception):
    pass


class ComparisonRules(NamedTuple):
    tolerance: float
    compare_arguments: bool
    compare_dict_order: bool


class DifferingBatch(NamedTuple):
    inputs: list[bytes]
    random_seed: int
    reference: BatchResult
    candidate: BatchResult
    is_timed: bool
    is_repeat: bool  # in a round after the first, so its calls have been counted


@dataclass
class Oracle:
    """`runner` and `planner` belong to a new process of the reference."""

    name: str
    runner: RemoteRunner
    planner: Any
    rules: ComparisonRules
    unstable_inputs: set[bytes] = field(default_factory=set)  # the reference differs from itself in some part
    unchecked_call_count: int = 0  # timed calls whose whole result is unstable, with no checker
    excess_transport_seconds: float = 0.0
    _unstable_patterns: set[tuple[int, Path]] = field(default_factory=set)

    def verify_batch(self, batch: DifferingBatch) -> None:
        """Raise WrongResultError, unless every difference is in a part where the reference differs from itself."""
        differences = list_differences(batch.reference, batch.candidate, self.rules)
        if has_checker := self.planner.has_checker():
            differences = self._apply_checker(batch, differences)
        self._unstable_patterns.clear()
        rerun_reference, unstable_indices = self._create_rerunner(batch), set()
        for index, difference in differences:
            while not self._is_unstable(index, difference):
                if not rerun_reference():
                    path = "".join(difference.path)
                    raise self._create_error(batch.inputs[index], f"{path} {difference.description}")
            unstable_indices.add(index)
        self.unstable_inputs.update(batch.inputs[index] for index in unstable_indices)
        if batch.is_timed and not (batch.is_repeat or has_checker):
            unchecked_indices = {index for index, path in self._unstable_patterns if _is_whole_result(path)}
            self.unchecked_call_count += len(unstable_indices & unchecked_indices)

    def _apply_checker(
        self, batch: DifferingBatch, differences: Iterator[tuple[int, Difference]]
    ) -> Iterator[tuple[int, Difference]]:
        """Pass each differing result to `check_result`, and yield the other differences."""
        checked_inputs = {}
        for index, difference in differences:
            if difference.path[0] == RESULT:
                checked_inputs[index] = batch.inputs[index]
            else:
                yield index, difference
        if not checked_inputs:
            return
        index, failure, snapshot_seconds = self.planner.check_results(
            checked_inputs, bytes(batch.candidate.outcomes)
        )
        if failure:
            raise self._create_error(batch.inputs[index], failure)
        # Another valid result, such as an array for a list, may cost less to send.
        if batch.is_timed and not batch.is_repeat:
            size_ratio = min(len(batch.candidate.outcomes) / len(batch.reference.outcomes), 1)
            credited_seconds = (
                batch.reference.snapshot_seconds * size_ratio * len(checked_inputs) / len(batch.inputs)
            )
            self.excess_transport_seconds += max(credited_seconds - snapshot_seconds, 0)

    def _create_rerunner(self, batch: DifferingBatch) -> Callable[[], bool]:
        """Return a function that reruns the reference to find unstable parts, or returns False after enough runs."""
        rerun_count, deadline = 0, time.monotonic() + RERUN_SECONDS

        def rerun_reference() -> bool:
            nonlocal rerun_count
            if rerun_count >= (MAX_RERUNS if time.monotonic() < deadline else MIN_RERUNS):
                return False
            rerun_count += 1
            rerun = self.runner.run_batch(batch.inputs, batch.random_seed)
            for index, difference in list_differences(batch.reference, rerun, self.rules):
                self._unstable_patterns.add(
                    (index, difference.pattern + ("type",) * difference.is_type_different)
                )
                self._unstable_patterns.add((index, difference.pattern))
            return True

        return rerun_reference

    def _is_unstable(self, index: int, difference: Difference) -> bool:
        """An unstable part must keep its type, unless that is unstable too."""
        pattern = difference.pattern + ("type",) * difference.is_type_different
        prefixes = [pattern, *(difference.pattern[:length] for length in range(1, len(difference.pattern)))]
        return any((index, prefix) in self._unstable_patterns for prefix in prefixes)

    def _create_error(self, pickled_input: bytes, description: str) -> WrongResultError:
        arguments = self.planner.format_input(pickled_input, MAX_FAILING_INPUT_LENGTH)
        return WrongResultError(f"{description[:600]}, for {self.name}({arguments})")


def list_differences(
    expected: BatchResult, actual: BatchResult, rules: ComparisonRules
) -> Iterator[tuple[int, Difference]]:
    """Yield each difference with the index of its call. A path starts with the name of what differs."""

    def compare_part(
        index: int, name: str, expected_part: Any, actual_part: Any
    ) -> Iterator[tuple[int, Difference]]:
        for found in find_differences(expected_part, actual_part, rules.tolerance, rules.compare_dict_order):
            yield index, found._replace(path=(name, *found.path), pattern=(name, *found.pattern))

    if expected.outcomes != actual.outcomes:
        expected_outcomes, expected_text = decode_snapshot(expected.outcomes)
        actual_outcomes, actual_text = decode_snapshot(actual.outcomes)
        for index, outcomes in enumerate(zip(expected_outcomes, actual_outcomes, strict=True)):
            (expected_error, expected_result), (actual_error, actual_result) = outcomes
            if type(actual_error) is not type(expected_error) or actual_error != expected_error:
                description = (
                    f"{_describe_outcome(*outcomes[1])}, and the original {_describe_outcome(*outcomes[0])}"
                )
                yield index, Difference((OUTCOME,), (OUTCOME,), description, False)
            elif not expected_error:
                yield from compare_part(index, RESULT, expected_result, actual_result)
        yield from compare_part(0, PRINTED_TEXT, expected_text, actual_text)
    if rules.compare_arguments and expected.arguments != actual.arguments:
        pairs = zip(decode_snapshot(expected.arguments), decode_snapshot(actual.arguments), strict=True)
        for index, ((expected_positional, expected_keywords), (positional, keywords)) in enumerate(pairs):
            yield from compare_part(index, "after the call, args", expected_positional, positional)
            yield from compare_part(index, "after the call, kwargs", expected_keywords, keywords)


def _is_whole_result(pattern: Path) -> bool:
    """Return whether `pattern` is the result or all of its items. The step to a record's data is empty."""
    return pattern[0] == RESULT and {*pattern[1:]} <= {ANY_INDEX, ""}


def _describe_outcome(exception_name: Any, message: Any) -> str:
    return f"raises {exception_name} ({message!s:.200})" if exception_name else "returns"
