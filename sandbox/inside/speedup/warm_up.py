"""The profiler excludes every call from this file, so that one-time initialization does not look like hot code."""

from collections.abc import Callable
from typing import Any


def run_warm_up_call(call: Callable[..., Any], *arguments: Any) -> Any:
    return call(*arguments)
