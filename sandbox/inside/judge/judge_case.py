"""The `case` argument of a judge's `evaluate`, and its random number generators."""

from __future__ import annotations

import hashlib
import random
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from .random_sources import RandomSource

BLOCK_SIZE = 4096  # bytes of output for each SHAKE-256 call


class KeyedRandom(random.Random):
    """A `random.Random` on SHAKE-256 in counter mode, so its output reveals neither the key nor later output."""

    _buffer: bytes

    def seed(self, a: Any = None, version: int = 2) -> None:
        self.setstate((random.Random(a).randbytes(32) if not isinstance(a, bytes) else a, 0, b"", 0, None))

    def getstate(self) -> tuple[Any, ...]:
        return self._key, self._block_index, self._buffer, self._offset, self.gauss_next

    def setstate(self, state: tuple[Any, ...]) -> None:
        self._key, self._block_index, self._buffer, self._offset, self.gauss_next = state

    def random(self) -> float:
        return (int.from_bytes(self.randbytes(7)) >> 3) * 2.0**-53

    def getrandbits(self, k: int, /) -> int:
        if k < 0:
            raise ValueError("number of bits must be non-negative")
        return int.from_bytes(self.randbytes((k + 7) // 8)) >> (-k % 8)

    def randbytes(self, n: int) -> bytes:
        if self._offset + n > len(self._buffer):
            block = hashlib.shake_256(self._key + self._block_index.to_bytes(8))
            self._buffer, self._offset = block.digest(max(n, BLOCK_SIZE)), 0
            self._block_index += 1
        self._offset += n
        return self._buffer[self._offset - n : self._offset]


class Case:
    """One problem instance. Records in `random_sources` which sources of randomness the judge reads."""

    def __init__(
        self, seed: int, path: Path | None, key: str, get_reference: Callable[[], Any] = lambda: None
    ) -> None:
        self.path, self._get_reference = path, get_reference
        self.random_sources: set[RandomSource] = set()
        self._seed, self._key = seed, key

    def __repr__(self) -> str:
        return f"Case(path={self.path!r})"

    @property
    def seed(self) -> int:
        self.random_sources.add(RandomSource.CASE_SEED)
        return self._seed

    @property
    def reference(self) -> Any:
        """The initial program, in a container of its own. It is called like `candidate`."""
        return self._get_reference()

    @cached_property
    def random(self) -> random.Random:
        return KeyedRandom(self._derive_key("random"))

    @cached_property
    def numpy_random(self) -> Any:
        """A NumPy `Generator` on Philox, with a secret 128-bit key and a secret 256-bit counter."""
        from numpy.random import Generator, Philox

        entropy, counter = (int.from_bytes(self._derive_key(label)) for label in ("entropy", "counter"))
        return Generator(Philox(entropy, counter=counter))

    def _derive_key(self, label: str) -> bytes:
        self.random_sources.add(RandomSource.CASE_GENERATOR)
        return hashlib.sha256(f"{self._key} {label}".encode()).digest()


class GlobalGeneratorMonitor:
    """Detects draws from the global generators, which are seeded with `case.seed`, until the judge reseeds them."""

    def __init__(self) -> None:
        self._was_used = False
        self._checks: dict[str, Callable[[], bool]] = {}
        self._watch_module("random", random.getstate)
        if numpy_random := sys.modules.get("numpy.random"):
            self._watch_module("numpy.random", lambda: _get_numpy_state(numpy_random))

    @property
    def was_used(self) -> bool:
        return self._was_used or any(has_advanced() for has_advanced in self._checks.values())

    def _watch_module(self, name: str, get_state: Callable[[], object]) -> None:
        module: Any = sys.modules[name]
        initial_state, set_seed = get_state(), module.seed

        def reseed_generator(*arguments: Any, **options: Any) -> None:
            if has_advanced := self._checks.pop(name, None):
                self._was_used |= has_advanced()
            set_seed(*arguments, **options)

        self._checks[name] = lambda: get_state() != initial_state
        module.seed = reseed_generator


def _get_numpy_state(numpy_random: Any) -> tuple[bytes, int]:
    _, words, index, *_ = numpy_random.get_state()
    return words.tobytes(), index
