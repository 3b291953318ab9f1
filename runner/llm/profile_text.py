"""Formats an execution profile as text, for a prompt, a tool's result or the terminal."""

from ...kernel.file_trees import Files
from ..common.profile import FunctionProfile, Profile
from ..common.source_lines import split_source_lines

MAX_FUNCTIONS, MAX_LINE_PROFILES, MAX_LINES = 20, 6, 14
MAX_SOURCE_CHARS, MAX_LOCATION_CHARS = 120, 160
MIN_FUNCTION_SHARE = 0.02  # of the total time, for a line profile
MIN_LINE_SHARE = 0.002
_SAMPLING_NOTE = (
    " Times cover the whole run, but calls and hits were counted only at its start. A `def` or loop line with `?` "
    "hits may carry the time of its body."
)


def format_profile(profile: Profile, files: Files) -> str:
    """Format the hottest functions and their hottest lines. `files` is the program that was profiled."""
    if not profile.functions:
        return f"There is no profile: {profile.failure}"
    total_seconds = profile.total_seconds or 1
    line_profiles = [
        _format_line_profile(function, files, total_seconds)
        for function in profile.functions[:MAX_LINE_PROFILES]
        if function.self_seconds >= MIN_FUNCTION_SHARE * total_seconds
    ]
    return "\n\n".join([format_function_table(profile), *filter(None, line_profiles)])


def format_function_table(profile: Profile) -> str:
    """List the functions with the most self time, and those with the most cumulative time."""
    total_seconds = profile.total_seconds or 1
    by_cumulative_time = sorted(profile.functions, key=lambda function: -function.cumulative_seconds)
    callers = by_cumulative_time[: MAX_FUNCTIONS // 4]
    hottest = [function for function in profile.functions if function not in callers]
    shown = sorted([*callers, *hottest[: MAX_FUNCTIONS - len(callers)]], key=lambda f: -f.self_seconds)
    lines = [
        f"Percentages are of the {profile.total_seconds:.3g} s spent in this code. Self time includes library "
        "calls." + _SAMPLING_NOTE * profile.is_sampled,
        f"{'self':>6} {'cumul.':>6} {'calls':>9}  function",
    ]
    lines += [
        f"{function.self_seconds / total_seconds:6.1%} {function.cumulative_seconds / total_seconds:6.1%} "
        f"{function.call_count or '?':>9}  {_format_location(function)}"
        for function in shown
    ]
    return "\n".join(lines)


def _format_line_profile(function: FunctionProfile, files: Files, total_seconds: float) -> str:
    source_lines, seconds = split_source_lines(files.get(function.path, "")), function.line_seconds
    numbers = [
        n for n in seconds if 0 < n <= len(source_lines) and seconds[n] >= MIN_LINE_SHARE * total_seconds
    ]
    rows = [
        f"{number:6} {function.line_hits[number] or '?':>9} {seconds[number] / total_seconds:6.1%}  "
        + source_lines[number - 1].rstrip()[:MAX_SOURCE_CHARS]
        for number in sorted(sorted(numbers, key=lambda number: -seconds[number])[:MAX_LINES])
    ]
    heading = [f"The hottest lines of {_format_location(function)}", f"{'line':>6} {'hits':>9} {'time':>6}"]
    return "\n".join([*heading, *rows]) if rows else ""


def _format_location(function: FunctionProfile) -> str:
    return f"{function.name} ({function.path}:{function.first_line})"[-MAX_LOCATION_CHARS:]
