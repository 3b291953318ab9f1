"""An execution profile, parsed from the reports of the profiler in a candidate's container.

A report is untrusted. A profile can inform a model or a person, and never affects a score.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

_Count = Annotated[int, Field(ge=0, le=10**15)]
_Seconds = Annotated[float, Field(ge=0, le=10**9)]
_Name = Annotated[str, Field(max_length=1000, pattern=r"^[\w.<> ]+$")]
_LineRow = tuple[_Count, _Count, _Seconds]


class _Report(BaseModel):
    functions: list[tuple[str, _Name, _Count, _Count, _Seconds, _Seconds, list[_LineRow]]]
    is_sampled: bool


@dataclass
class FunctionProfile:
    """`self_seconds` includes library calls, and excludes only the other profiled functions."""

    path: str
    name: str  # its `__qualname__`
    first_line: int
    call_count: int = 0  # each resumption of a generator is a call
    self_seconds: float = 0
    cumulative_seconds: float = 0
    line_hits: Counter[int] = field(default_factory=Counter)
    line_seconds: dict[int, float] = field(default_factory=dict)  # these include callees


@dataclass(frozen=True)
class Profile:
    functions: tuple[FunctionProfile, ...] = ()  # by descending `self_seconds`
    is_sampled: bool = False  # if so, call and hit counts cover only the beginning of the run
    failure: str = ""  # why there is no profile

    @property
    def total_seconds(self) -> float:
        return sum(function.self_seconds for function in self.functions)

    def get_file_seconds(self) -> dict[str, float]:
        """Return the total `self_seconds` of each file whose functions ran, in descending order."""
        seconds: dict[str, float] = {}
        for function in self.functions:
            seconds[function.path] = seconds.get(function.path, 0) + function.self_seconds
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def parse_profile(reports: Iterable[object], paths: Collection[str]) -> Profile:
    """Sum `reports`, each a result of `Profiler.build_report`. Functions outside `paths` are ignored."""
    try:
        parsed_reports = [_Report.model_validate(report) for report in reports]
    except ValidationError:
        return Profile(failure="the profiler's report was missing or malformed")
    functions: dict[tuple[str, str, int], FunctionProfile] = {}
    for report in parsed_reports:
        for path, name, first_line, call_count, self_seconds, cumulative_seconds, lines in report.functions:
            if path not in paths:
                continue
            function = functions.setdefault((path, name, first_line), FunctionProfile(path, name, first_line))
            function.call_count += call_count
            function.self_seconds += self_seconds
            function.cumulative_seconds += cumulative_seconds
            for number, hit_count, seconds in lines:
                function.line_hits[number] += hit_count
                function.line_seconds[number] = function.line_seconds.get(number, 0) + seconds
    if not functions:
        return Profile(failure="no Python function of the evolvable files ran in the profiled process")
    return Profile(
        tuple(sorted(functions.values(), key=lambda function: -function.self_seconds)),
        any(report.is_sampled for report in parsed_reports),
    )
