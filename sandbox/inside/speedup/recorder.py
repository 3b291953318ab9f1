"""Observes every Python process of a workload: records the calls of one function, or profiles the project.

`sitecustomize` calls one of these functions. Each process writes its own file in `directory`.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import json
import os
import pickle
import sys
import threading
from collections.abc import Callable, Collection
from importlib.machinery import SourceFileLoader
from random import Random
from types import ModuleType
from typing import Any, NoReturn

from .input_planner import pickle_arguments

UNSAMPLED_CALL_COUNT = 500  # call number N beyond these is recorded with probability UNSAMPLED_CALL_COUNT / N
MAX_RECORDED_BYTES = 200 << 20


class _CallRecorder:
    """Appends a pickle for each outermost call: its pickled arguments, or the text of the error that prevents that."""

    def __init__(self, directory: str) -> None:
        self._directory, self._thread_state = directory, threading.local()
        self._rng, self._call_count, self._byte_count = Random(0), 0, 0

    def wrap_function(self, function: Callable[..., Any], skipped_count: int) -> Callable[..., Any]:
        @functools.wraps(function)
        def record_call(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread_state, "is_in_call", False):
                return function(*args, **kwargs)
            self._thread_state.is_in_call = True
            try:
                self._save_arguments(args[skipped_count:], kwargs)
                return function(*args, **kwargs)
            finally:
                self._thread_state.is_in_call = False

        # A callable object keeps its methods, such as `cache_clear` of a function with `lru_cache`.
        for name in dir(type(function)):
            if not name.startswith("__") and inspect.isroutine(inspect.getattr_static(function, name)):
                setattr(record_call, name, getattr(function, name))
        return record_call

    def _save_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call_count += 1
        if (
            self._rng.random() * self._call_count > UNSAMPLED_CALL_COUNT
            or self._byte_count > MAX_RECORDED_BYTES
        ):
            return
        try:
            entry: bytes | str = pickle_arguments((args, kwargs))
        except Exception as error:  # noqa: BLE001 - any object may refuse to be pickled
            entry = str(error)[:200]
        self._byte_count += len(entry)
        descriptor = os.open(f"{self._directory}/{os.getpid()}.calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        with os.fdopen(descriptor, "wb") as stream:  # a test may have replaced `open`
            pickle.dump(entry, stream)


def _patch_target(module: ModuleType, qualified_name: str, recorder: _CallRecorder) -> None:
    *owner_names, name = qualified_name.split(".")
    owner = functools.reduce(getattr, owner_names, module)
    original, wrap = inspect.getattr_static(owner, name), recorder.wrap_function
    wrapper: Any
    if not isinstance(owner, type):  # an attribute of a module, or a bound method of an instance
        wrapper = wrap(getattr(owner, name), 0)
    elif isinstance(original, property) and original.fget:
        wrapper = original.getter(wrap(original.fget, 0))
    elif isinstance(original, classmethod | staticmethod):
        wrapper = type(original)(wrap(original.__func__, isinstance(original, classmethod)))
    else:
        wrapper = wrap(original, 0)
    setattr(owner, name, wrapper)
    for other_module in [*sys.modules.values()]:
        namespace = vars(other_module) if type(other_module) is ModuleType else {}
        namespace.update({alias: wrapper for alias, value in namespace.items() if value is original})


def record_calls(directory: str, target: str) -> None:
    """Patch the target as soon as its module has been executed, so that later imports get the wrapper.

    This wraps the loader and not a finder, because pytest may load a module from its path.
    """
    module_name, _, qualified_name = target.partition(":")
    recorder, execute_module = _CallRecorder(directory), SourceFileLoader.exec_module

    def execute_and_patch(loader: SourceFileLoader, module: ModuleType) -> None:
        execute_module(loader, module)
        if module.__name__ == module_name:
            _patch_target(module, qualified_name, recorder)

    SourceFileLoader.exec_module = execute_and_patch  # type: ignore[method-assign, assignment]


def profile_process(directory: str, paths: Collection[str]) -> None:
    from ..diagnostics.profiler import Profiler

    profiler, pid, exit_process = Profiler("/work", paths), os.getpid(), os._exit

    def save_report() -> None:
        if os.getpid() == pid:  # the profiler collects the reports of forked processes itself
            profiler.stop_profiling()
            with open(f"{directory}/{pid}.partial", "w") as stream:  # the process may be killed as it writes
                json.dump(profiler.build_report(), stream)
            os.replace(stream.name, f"{directory}/{pid}.profile")

    def save_and_exit(status: int) -> NoReturn:
        save_report()
        exit_process(status)

    atexit.register(save_report)
    os._exit = save_and_exit
    profiler.start_profiling()
