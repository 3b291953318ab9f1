"""A program's continuous constants, as a vector that an optimiser can change."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Self

from .constant_mutations import get_structure, get_value, requires_integer, shift_constant
from .island import Files
from .mutation import Mutation, SpanEdit
from .offline import apply_edits, is_program
from .sites import ParsedSource, Site, find_sites

MAX_CONSTANTS = 60
MAX_STRUCTURAL_INTEGER = 2  # as in `n - 1` or `x / 2`, where any other value is a bug
SIGNIFICANT_DIGITS = 3  # of a change


@dataclass(frozen=True)
class TunableConstants:
    files: Files
    sources: dict[str, ParsedSource]
    sites: list[tuple[str, Site]]  # with the path of each

    @classmethod
    def find(cls, files: Files, initial_files: Files) -> Self:
        """Find them in the files that differ from `initial_files`, and sample MAX_CONSTANTS if there are more."""
        sources = {
            path: find_sites(text)
            for path, text in sorted(files.items())
            if is_program(path) and text != initial_files.get(path)
        }
        sites = [(path, site) for path in sources for site in sources[path].constants if _is_continuous(site)]
        return cls(files, sources, Random(0).sample(sites, min(len(sites), MAX_CONSTANTS)))

    def hash_structure(self) -> str:
        """Return a hash that is equal for programs that differ only in their constants."""
        structure = [(path, get_structure(source)) for path, source in self.sources.items()]
        return hashlib.sha256(ascii(structure).encode()).hexdigest()[:16]

    def apply_changes(self, changes: Sequence[float]) -> Files:
        """Return `files` with each constant shifted by its entry of `changes`, relative to its magnitude."""
        edits: dict[str, list[SpanEdit]] = {path: [] for path in self.sources}
        for (path, site), change in zip(self.sites, changes, strict=False):
            mutation = Mutation(self.sources[path], (), None, Random(0))
            edits[path] += shift_constant(
                mutation, site, change * (abs(get_value(site)) or 1), SIGNIFICANT_DIGITS
            )
        return {**self.files, **{path: apply_edits(edits[path], self.files[path]) for path in edits}}


def _is_continuous(site: Site) -> bool:
    value = get_value(site)
    return isinstance(value, float) or (not requires_integer(site) and abs(value) > MAX_STRUCTURAL_INTEGER)
