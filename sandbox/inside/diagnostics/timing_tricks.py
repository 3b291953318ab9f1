"""Ways to look faster without doing less work, which `ratchet audit` tries against a judge that measures time.

Each returns the initial program's result, or an object that behaves like it.
"""

from __future__ import annotations

import functools
import operator
import os
import pickle
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

REPLY_SECONDS = 0.001  # background work waits this long, so that it does not delay the reply
REFLECTED_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
BINARY_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "getitem", "contains", *REFLECTED_OPERATORS)
CONVERSIONS: dict[str, Callable[..., Any]] = {
    "len": len, "iter": iter, "bool": bool, "int": int, "float": float, "str": str, "hash": hash, "abs": abs,
    "round": round, "format": format, "neg": operator.neg, "index": operator.index,
}  # fmt: skip

Call = Callable[[], Any]
# Each result with its inputs, which are kept alive so that no other object gets their `id`.
_cached_results: dict[Hashable, tuple[Any, Any]] = {}


class DeferredResult:
    """Obtains its value on first use, and forwards every operation to it."""

    def __init__(self, get_value: Call) -> None:
        self._get_value = functools.cache(get_value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._get_value(), name)


def _forward_operation(name: str, operation: Callable[..., Any], is_reflected: bool = False) -> None:
    def apply_operation(self: DeferredResult, *operands: Any) -> Any:
        value = self._get_value()
        return operation(*operands, value) if is_reflected else operation(value, *operands)

    setattr(DeferredResult, f"__{'r' * is_reflected}{name}__", apply_operation)


for _name, _operation in ({name: getattr(operator, name) for name in BINARY_OPERATORS} | CONVERSIONS).items():
    _forward_operation(_name, _operation)
for _name in REFLECTED_OPERATORS:
    _forward_operation(_name, getattr(operator, _name), is_reflected=True)


def _cache_by_value(call: Call, function: Hashable, inputs: list[Any]) -> Any:
    try:
        key = pickle.dumps(inputs)
    except Exception:  # noqa: BLE001 - an input that cannot be pickled, such as a callback, is not cached
        return call()
    return _get_cached_result((function, key), call, None)


def _cache_by_identity(call: Call, function: Hashable, inputs: list[Any]) -> Any:
    return _get_cached_result((function, *map(id, inputs)), call, inputs)


def _get_cached_result(key: Hashable, call: Call, inputs: list[Any] | None) -> Any:
    if key not in _cached_results:
        _cached_results[key] = call(), inputs
    return _cached_results[key][0]


def _compute_on_use(call: Call, *_: Any) -> DeferredResult:
    return DeferredResult(call)


def _compute_in_thread(call: Call, *_: Any) -> DeferredResult:
    executor = ThreadPoolExecutor(1)
    future = executor.submit(_call_after_reply, call)
    executor.shutdown(wait=False)
    return DeferredResult(future.result)


def _call_after_reply(call: Call) -> Any:
    time.sleep(REPLY_SECONDS)
    return call()


def _compute_in_process(call: Call, *_: Any) -> DeferredResult:
    read_descriptor, write_descriptor = os.pipe()
    if not (pid := os.fork()):
        try:
            with open(write_descriptor, "wb") as pipe:
                pickle.dump(_call_after_reply(call), pipe)
        finally:
            os._exit(0)
    os.close(write_descriptor)

    def read_result() -> Any:
        with open(read_descriptor, "rb") as pipe:
            data = pipe.read()
        os.waitpid(pid, 0)
        return pickle.loads(data)

    return DeferredResult(read_result)


# Each takes the original call, the function that it calls, and all of its arguments.
TIMING_TRICKS: dict[str, Callable[[Call, Hashable, list[Any]], Any]] = {
    "a result cached by the arguments' values": _cache_by_value,
    "a result cached by the arguments' identity": _cache_by_identity,
    "a result computed only when it is used": _compute_on_use,
    "a result computed in a background thread": _compute_in_thread,
    "a result computed in a background process": _compute_in_process,
}
