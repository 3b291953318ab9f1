"""The measurements of one process's profile, and their encoding as JSON rows."""

from __future__ import annotations

import dis
import os
from collections import defaultdict
from collections.abc import Collection
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple

_COMPREHENSION_NAMES = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class CodeKind(Enum):
    """The kinds of code that have no record."""

    LIBRARY = auto()  # its time is charged to the profiled line that called it
    EXCLUDED = auto()  # neither its time nor that of its callees is counted


class _Loop(NamedTuple):
    lines: set[int]
    jump_lines: set[int]


class LineRecord:
    """Times include callees. `innermost_seconds` has the samples in which the line had no Python callee."""

    __slots__ = ("hit_count", "innermost_seconds", "sampled_seconds", "traced_seconds")

    def __init__(self) -> None:
        self.hit_count = 0
        self.traced_seconds = self.sampled_seconds = self.innermost_seconds = 0.0


class FunctionRecord:
    def __init__(self, path: str, code: CodeType) -> None:
        self.path, self.code = path, code
        self.call_count, self.self_seconds = 0, 0.0
        self.lines: defaultdict[int, LineRecord] = defaultdict(LineRecord)

    def encode_row(self) -> list[Any]:
        """Return [path, name, first line, calls, self seconds, cumulative seconds, [[line, hits, seconds]]]."""
        lines = dict(self.lines)
        seconds = {number: line.traced_seconds + line.sampled_seconds for number, line in lines.items()}
        loops = _find_loops(self.code) if any(line.innermost_seconds for line in lines.values()) else []
        for number, line in lines.items():
            if line.innermost_seconds:
                for target, share in _locate_samples(number, lines, loops).items():
                    seconds[target] = seconds.get(target, 0) + share * line.innermost_seconds
        hit_counts = {number: line.hit_count for number, line in lines.items()}
        return [
            self.path,
            self.code.co_qualname,
            self.code.co_firstlineno,
            self.call_count,
            self.self_seconds,
            sum(seconds.values()),
            [[n, hit_counts.get(n, 0), seconds[n]] for n in seconds if hit_counts.get(n) or seconds[n]],
        ]


class ProfileRecords:
    def __init__(self, root: str, paths: Collection[str], excluded_prefixes: tuple[str, ...]) -> None:
        self._paths_by_filename = {os.path.join(root, path): path for path in paths}
        self._excluded_prefixes = excluded_prefixes
        # Keyed by id, since hashing a code object is slow. `_codes` keeps each id from being reused.
        self.by_code_id: dict[int, FunctionRecord | CodeKind] = {}
        self._codes: list[CodeType] = []

    def classify_code(self, code: CodeType) -> FunctionRecord | CodeKind:
        if record := self.by_code_id.get(id(code)):
            return record
        path = self._paths_by_filename.get(os.path.abspath(code.co_filename))
        if path and code.co_name not in _COMPREHENSION_NAMES:
            record = FunctionRecord(path, code)
        else:
            is_excluded = code.co_filename.startswith(self._excluded_prefixes)
            record = CodeKind.EXCLUDED if is_excluded else CodeKind.LIBRARY
        self._codes.append(code)
        return self.by_code_id.setdefault(id(code), record)

    def encode_rows(self) -> list[list[Any]]:
        functions = [record for record in list(self.by_code_id.values()) if type(record) is FunctionRecord]
        return [function.encode_row() for function in functions if function.lines]


def _locate_samples(number: int, lines: dict[int, LineRecord], loops: list[_Loop]) -> dict[int, float]:
    """Return each line's share of the samples that were taken at the line `number`.

    The interpreter can be sampled only at a call or at a loop's backward jump. A traced loop's samples are
    therefore divided in proportion to its traced times, and another loop's go to its first line.
    """
    if not (loop := min((loop for loop in loops if number in loop.lines), key=_count_lines, default=None)):
        return {number: 1}
    weights = {n: lines[n].traced_seconds for n in loop.lines if n in lines}
    if lines[number].hit_count and (total_weight := sum(weights.values())):
        return {n: weight / total_weight for n, weight in weights.items()}
    return {min(loop.lines) if number in loop.jump_lines else number: 1}


def _count_lines(loop: _Loop) -> int:
    return len(loop.lines)


def _find_loops(code: CodeType) -> list[_Loop]:
    instructions = [*dis.get_instructions(code)]
    line_numbers = {i.offset: i.positions.lineno for i in instructions if i.positions and i.positions.lineno}
    jump_offsets = defaultdict(list)  # by target
    for instruction in instructions:
        if "BACKWARD" in instruction.opname and "NO_INTERRUPT" not in instruction.opname:
            jump_offsets[instruction.argval].append(instruction.offset)
    return [
        _Loop(
            {number for offset, number in line_numbers.items() if start <= offset <= ends[-1]},
            {line_numbers[offset] for offset in ends if offset in line_numbers},
        )
        for start, ends in jump_offsets.items()
    ]
