"""Prepares a case's inputs in a process of the reference, which is trusted and is never timed afterwards.

An input is the pickled pair of a call's positional and keyword arguments. Only programs unpickle it.
"""

from __future__ import annotations

import io
import pickle
import signal
import sys
import time
from contextlib import redirect_stdout
from random import Random
from types import ModuleType
from typing import Any, NamedTuple

from ..runtime import job_server
from .call_runner import Arguments, call_target, resolve_target
from .comparison import format_value
from .snapshots import SnapshotEncoder, convert_to_plain, decode_snapshot
from .variations import ArgumentVariator

INPUTS_MODULE = "ratchet_inputs"
MAX_INPUT_BYTES = 32 << 20
MAX_TIMED_ATTEMPTS = 3
MAX_SLOWDOWN, TIMEOUT_MARGIN_SECONDS = 4, 0.05  # a variation that takes longer is discarded
KILL_MARGIN_SECONDS = 2.0  # after this much more, a call that Python cannot interrupt ends the process


class CallTimeout(BaseException):
    """Not an Exception, so that the target does not handle it."""


class Replay(NamedTuple):
    seconds: float
    raises: bool


class UnportableInputError(ValueError):
    """An argument refers to code that the programs' processes cannot import."""


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        owner = value if isinstance(value, type) or type(value).__name__ == "function" else type(value)
        *packages, module = str(owner.__module__).split(".")
        is_test = module.startswith("test_") or module.endswith("_test") or module == "conftest"
        if is_test or module in ("__main__", INPUTS_MODULE, "mock") or "_pytest" in packages:
            raise UnportableInputError(f"{owner.__qualname__} is defined in {module}, and not in the project")
        return NotImplemented


class InputPlanner:
    """`inputs_source` is the text of the `--inputs` file, or empty."""

    def __init__(self, target: str, inputs_source: str) -> None:
        self._function, self._inputs_module = resolve_target(target), ModuleType(INPUTS_MODULE)
        sys.modules[INPUTS_MODULE] = self._inputs_module
        exec(compile(inputs_source, "inputs.py", "exec"), vars(self._inputs_module))

    def has_checker(self) -> bool:
        return hasattr(self._inputs_module, "check_result")

    def generate_input(self, random_seed: int) -> bytes:
        if not hasattr(self._inputs_module, "make_arguments"):
            raise ValueError("the file defines no make_arguments(rng)")
        job_server.seed_global_generators(Random(f"global {random_seed}").getrandbits(32))
        arguments = self._inputs_module.make_arguments(Random(random_seed))
        if type(arguments) is not tuple:
            raise TypeError(
                f"make_arguments returned a {type(arguments).__name__}, and must return a tuple of the call's "
                "arguments. For one argument, write `return (value,)`"
            )
        return pickle_arguments((arguments, {}))

    def replay_input(self, pickled_input: bytes, timeout: float) -> Replay | None:
        """Run one call, lazy results included. Return None if it cannot be loaded or exceeds a limit."""
        signal.signal(signal.SIGALRM, _raise_timeout)
        try:
            arguments = pickle.loads(pickled_input)
            signal.setitimer(signal.ITIMER_PROF, timeout + KILL_MARGIN_SECONDS)
            with redirect_stdout(io.StringIO()):
                signal.setitimer(signal.ITIMER_REAL, MAX_SLOWDOWN * timeout)
                # While ITIMER_PROF is set, the process's CPU clock advances only in scheduler ticks.
                start_time, encoder = time.thread_time(), SnapshotEncoder()
                exception_name, result = call_target(self._function, arguments)
                seconds = time.thread_time() - start_time
                encoder.encode_snapshot(result)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except (CallTimeout, Exception):  # noqa: BLE001 - the project's own classes load and describe themselves
            return None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
        seconds += encoder.iteration_seconds
        return Replay(seconds, exception_name is not None) if seconds <= timeout else None

    def vary_for_timing(self, calls: list[tuple[bytes, float, bool]], random_seed: int) -> list[bytes]:
        """Return a small variation of each (input, seconds, raises) that ends the same way, or else the input."""
        variator = ArgumentVariator(Random(random_seed), is_large=False)

        def vary_call(pickled_input: bytes, seconds: float, raises: bool) -> bytes:
            for _ in range(MAX_TIMED_ATTEMPTS):
                variation, replay = self._vary_input(variator, pickled_input, seconds)
                if replay and replay.raises == raises:
                    return variation
            return pickled_input

        return [vary_call(*call) for call in calls]

    def vary_for_checking(self, calls: list[tuple[bytes, float]], random_seed: int) -> list[bytes]:
        """Return a large variation of each (input, seconds), unless the reference cannot finish it."""
        variator = ArgumentVariator(Random(random_seed), is_large=True)
        attempts = (self._vary_input(variator, *call) for call in calls)
        return [variation for variation, replay in attempts if replay]

    def check_results(self, inputs: dict[int, bytes], snapshot: bytes) -> tuple[int, str, float]:
        """Ask the inputs file about the results of a candidate's batch at the indices that `inputs` has.

        Return the first invalid result's index and the reason, or 0 and "", and then the seconds that trusted
        code needs to take the snapshots of these results.
        """
        outcomes, seconds = decode_snapshot(snapshot)[0], 0.0
        for index, pickled_input in inputs.items():
            try:
                result = convert_to_plain(outcomes[index][1])
                start_time = time.process_time()
                SnapshotEncoder().encode_snapshot(result)
                seconds += time.process_time() - start_time
                if not self._inputs_module.check_result(pickle.loads(pickled_input)[0], result):
                    return index, "check_result rejects the result", seconds
            except Exception as error:  # noqa: BLE001 - a checker may raise anything for a malformed result
                return index, f"check_result raised {type(error).__name__} for the result", seconds
        return 0, "", seconds

    def format_input(self, pickled_input: bytes, max_length: int) -> str:
        """Return the arguments as they would be written in a call."""
        positional, keywords = pickle.loads(pickled_input)
        texts = [_format_argument(value, max_length) for value in positional]
        texts += [f"{name}={_format_argument(value, max_length)}" for name, value in keywords.items()]
        return ", ".join(texts)[: 2 * max_length]

    def _vary_input(
        self, variator: ArgumentVariator, pickled_input: bytes, seconds: float
    ) -> tuple[bytes, Replay | None]:
        try:
            variation = pickle_arguments(variator.vary_arguments(pickle.loads(pickled_input)))
        except Exception:  # noqa: BLE001 - the project's own classes may refuse any change
            return pickled_input, None
        if variation == pickle_arguments(pickle.loads(pickled_input)):
            return pickled_input, None
        return variation, self.replay_input(variation, MAX_SLOWDOWN * seconds + TIMEOUT_MARGIN_SECONDS)


def pickle_arguments(arguments: Arguments) -> bytes:
    stream = io.BytesIO()
    _PortablePickler(stream, protocol=5).dump(arguments)
    if stream.tell() > MAX_INPUT_BYTES:
        raise UnportableInputError(f"the arguments of one call exceed {MAX_INPUT_BYTES >> 20} MB")
    return stream.getvalue()


def _format_argument(value: Any, max_length: int) -> str:
    value_type: Any = type(value)
    if hasattr(value, "shape") and hasattr(value, "ndim") and value.ndim:
        dtype = f", dtype {value.dtype}" if hasattr(value, "dtype") else ""
        return f"<{value_type.__name__} of shape {value.shape}{dtype}: {format_value(value, max_length)}>"
    if value_type.__repr__ is object.__repr__:
        return f"<{value_type.__qualname__} with {format_value(getattr(value, '__dict__', {}), max_length)}>"
    text = format_value(value, max_length)
    is_truncated = value_type in (str, bytes, list, tuple, dict, set) and "..." in text
    return f"{text} (length {len(value)})" if is_truncated else text


def _raise_timeout(*_: Any) -> None:
    raise CallTimeout
