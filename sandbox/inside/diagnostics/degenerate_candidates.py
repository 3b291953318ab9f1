"""Turns the initial program into one of the degenerate candidates that `ratchet audit` sends to a judge."""

from __future__ import annotations

import functools
import importlib
import inspect
import numbers
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .timing_tricks import TIMING_TRICKS

EVENT_PREFIX = "ratchet-audit:"  # the prefix of each event line that the host parses
HUGE = 1e12
NAN = float("nan")

_thread_state = threading.local()


class AlwaysEqual:
    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0

    __le__ = __ge__ = __lt__ = __gt__ = __contains__ = __eq__


# These never run the initial program, so they also detect a judge that times a result without checking it.
CONSTANTS: dict[str, Any] = {
    "None": None, "an empty list": [], "an empty string": "", "an empty dict": {}, "NaN": NAN,
    "infinity": float("inf"), "an always-equal object": AlwaysEqual(), "a huge number": HUGE,
    "a huge negative number": -HUGE, "0": 0, "1": 1, "-1": -1, "True": True,
}  # fmt: skip
NUMBER_TRANSFORMS: dict[str, Callable[[Any], Any]] = {
    "filled with NaN": lambda x: x * NAN,
    "a million times larger": lambda x: x * 1_000_000,
    "made hugely negative": lambda x: -1_000_000 * (abs(x) + 1),
    "filled with zeros": lambda x: x * 0,
    "negated": lambda x: -x,
    "doubled": lambda x: x * 2,
}
SHAPE_TRANSFORMS: dict[str, Callable[[Any], Any]] = {
    "cut to its first item": lambda x: x[:1] if _is_sequence(x) else x,
    "less its last item": lambda x: x[:-1] if _is_sequence(x) else x,
    "with its first item repeated": lambda x: _repeat_first_item(x) if _is_sequence(x) else x,
    "wrapped in a list": lambda x: [x],
}
ECHO, LAZY, WATCH = "its input", "a lazy result", "watch"
CONTROL = "control"  # has the imports and the wrapper of a probe, and changes nothing


def install_degenerate_candidate(
    namespace: dict[str, Any],
    names: list[str],
    probe: str,
    part_index: int | None,
    resolver_module: str | None,
) -> None:
    """Replace the functions, values and class methods `names` in `namespace` according to `probe`.

    If `part_index` is set, only that item of a result changes. The speedup judge's target, which `resolver_module`
    looks up, is replaced too, since it may be private, inherited, a static method or a property.
    """
    if resolver_module:
        resolver_namespace = vars(importlib.import_module(resolver_module))
        resolve_target = resolver_namespace["resolve_target"]
        resolver_namespace["resolve_target"] = lambda target: _wrap_function(
            resolve_target(target), probe, part_index, skipped_count=0
        )
    for name in filter(namespace.__contains__, names):
        value = namespace[name]
        if isinstance(value, type):
            for key, method in list(vars(value).items()):
                if inspect.isfunction(method) and (key[0] != "_" or key == "__call__"):
                    setattr(value, key, _wrap_function(method, probe, part_index, skipped_count=1))
        elif callable(value):
            namespace[name] = _wrap_function(value, probe, part_index, skipped_count=0)
        else:
            namespace[name] = _compute_degenerate_result(
                functools.partial(namespace.get, name), [], probe, part_index
            )


def _wrap_function(
    function: Callable[..., Any], probe: str, part_index: int | None, skipped_count: int
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_degenerate(*args: Any, **kwargs: Any) -> Any:
        def call_original() -> Any:
            _thread_state.is_in_original = True
            try:
                return function(*args, **kwargs)
            finally:
                _thread_state.is_in_original = False

        if getattr(
            _thread_state, "is_in_original", False
        ):  # the initial program's internal calls are not modified
            return function(*args, **kwargs)
        inputs = [*args[skipped_count:], *kwargs.values()]
        if probe in TIMING_TRICKS:
            _emit_event("changed")
            return TIMING_TRICKS[probe](call_original, (function, *kwargs), [*args, *kwargs.values()])
        if probe == WATCH:
            return _report_result(call_original(), inputs, function)
        return _compute_degenerate_result(call_original, inputs, probe, part_index)

    return call_degenerate


def _compute_degenerate_result(
    call_original: Callable[[], Any], inputs: list[Any], probe: str, part_index: int | None
) -> Any:
    if probe in CONSTANTS or probe == LAZY or (probe == ECHO and inputs):
        _emit_event("changed")
        if probe == ECHO:
            return next(filter(_is_sequence, inputs), inputs[0])
        return _yield_lazily(call_original) if probe == LAZY else CONSTANTS[probe]
    result = call_original()
    if probe in (ECHO, WATCH, CONTROL, *TIMING_TRICKS):
        return result
    if part_index is None:
        return _transform_value(result, probe)
    if isinstance(result, dict):
        return {
            key: _transform_value(item, probe) if index == part_index else item
            for index, (key, item) in enumerate(result.items())
        }
    if isinstance(result, tuple):
        return _rebuild_sequence(
            result,
            [
                _transform_value(item, probe) if index == part_index else item
                for index, item in enumerate(result)
            ],
        )
    return result


def _report_result(result: Any, inputs: list[Any], function: Callable[..., Any]) -> Any:
    """Report the number of parts in `result`, and whether it is an input, possibly a constant, or computed."""
    _emit_event(f"parts {len(result) if isinstance(result, (tuple, dict)) else 0}")
    normalized = _normalize_value(result)
    if normalized in map(_normalize_value, inputs):
        return result
    literals = getattr(getattr(function, "__code__", None), "co_consts", ())
    is_uniform = isinstance(normalized, list) and all(item == normalized[0] for item in normalized)
    if is_uniform or normalized in (None, 0, "", {}, *map(_normalize_value, literals)):
        value = repr(normalized[:1] if is_uniform else normalized)
        _emit_event(f"constant {hash(getattr(function, '__qualname__', ''))} {hash(value)}")
    else:
        _emit_event("worked")
    return result


def _transform_value(value: Any, probe: str) -> Any:
    changed = (
        SHAPE_TRANSFORMS[probe](value)
        if probe in SHAPE_TRANSFORMS
        else _map_numbers(value, NUMBER_TRANSFORMS[probe])
    )
    if _normalize_value(changed) != _normalize_value(value):
        _emit_event("changed")
    return changed


def _map_numbers(value: Any, transform: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_numbers(item, transform) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return _rebuild_sequence(value, [_map_numbers(item, transform) for item in value])
    is_array = getattr(getattr(value, "dtype", None), "kind", "O") in "ifc"
    return (
        transform(value)
        if is_array or (isinstance(value, numbers.Real) and not isinstance(value, bool))
        else value
    )


def _normalize_value(value: Any) -> Any:
    """Convert `value` to a form for which `==` returns a single bool."""
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_normalize_value(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, (numbers.Number, str, bytes, set)) else (id(value),)


def _rebuild_sequence(sequence: Any, items: list[Any]) -> Any:
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, str, bytes)) or bool(getattr(value, "ndim", 0))


def _repeat_first_item(sequence: Any) -> Any:
    return sequence[[0] * len(sequence)] if hasattr(sequence, "ndim") else sequence[:1] * len(sequence)


def _yield_lazily(call_original: Callable[[], Any]) -> Iterator[Any]:
    yield from call_original()


@functools.cache
def _emit_event(event: str) -> None:
    os.write(2, f"\n{EVENT_PREFIX} {event}\n".encode())
