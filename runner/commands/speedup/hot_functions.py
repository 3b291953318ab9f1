"""Lists the functions that are worth speeding up, from a profile of the project's workload."""

from collections.abc import Collection
from dataclasses import dataclass

from ....kernel.errors import UsageError
from ...common.profile import Profile
from .target import get_module_name

MAX_FUNCTIONS = 15
MIN_TIME_FRACTION = 0.02


@dataclass(frozen=True)
class HotFunction:
    target: str  # as `speedup` takes it
    share: float  # of the time in the project's code, including the functions that it calls
    own_share: float  # without the project's other functions
    calls: int  # a lower bound, since a long workload is only sampled after its start


def list_hot_functions(profile: Profile, paths: Collection[str]) -> list[HotFunction]:
    """Return those with the most time of their own, and those with the most in all, by descending `share`."""
    if profile.failure:
        raise UsageError(
            f"There is nothing to list: {profile.failure} Give --record COMMAND to profile a program."
        )
    total_seconds = profile.total_seconds or 1
    functions = [
        HotFunction(
            f"{get_module_name(function.path, paths)}:{function.name}",
            min(function.cumulative_seconds / total_seconds, 1),
            function.self_seconds / total_seconds,
            function.call_count,
        )
        for function in profile.functions
        if "<" not in function.name and function.cumulative_seconds >= MIN_TIME_FRACTION * total_seconds
    ]
    by_share = sorted(functions, key=lambda function: -function.share)
    selected = [*dict.fromkeys([*functions[: MAX_FUNCTIONS // 2], *by_share])][:MAX_FUNCTIONS]
    return sorted(selected, key=lambda function: -function.share)
