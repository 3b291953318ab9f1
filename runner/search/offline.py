"""The built-in proposer: genetic programming on source text, which it parses and never runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from random import Random

from . import constant_mutations, structural_mutations
from .island import Files
from .moves import ANY_MOVE, MOVES, parse_move, parse_step_size
from .mutation import Mutation, SpanEdit
from .sites import find_sites

_MAX_ATTEMPTS = 8  # per move, before falling back to another
_FALLBACK_MOVES = ("nudge", "grow", "condition")  # these create the structure that the other moves need
MUTATION_OPERATORS: dict[str, Callable[[Mutation], list[SpanEdit]]] = {
    "nudge": constant_mutations.perturb_constants,
    "blend": constant_mutations.blend_constants,
    "swap": structural_mutations.swap_operator,
    "grow": structural_mutations.grow_expression,
    "prune": structural_mutations.prune_expression,
    "condition": structural_mutations.add_condition,
    "crossover": structural_mutations.apply_crossover,
    "rewrite": structural_mutations.rewrite_expression,
}


def propose_mutation(
    strategy: str, parent: Files, inspirations: Sequence[Files], rng: Random
) -> dict[str, str]:
    """Return `parent` with one file mutated, by the move of `strategy` if it applies and otherwise by
    another.
    """
    paths, step = [path for path in sorted(parent) if is_program(path)], parse_step_size(strategy)
    for move in _iterate_moves(parse_move(strategy), rng):
        path = _choose_file(paths, parent, rng)
        if path is None:
            break
        uses_relatives = move in ("blend", "crossover")
        relatives = [find_sites(other[path]) for other in inspirations if uses_relatives and path in other]
        if edits := MUTATION_OPERATORS[move](Mutation(find_sites(parent[path]), relatives, step, rng)):
            return {**parent, path: apply_edits(edits, parent[path])}
    return dict(parent)


def _choose_file(paths: list[str], files: Files, rng: Random) -> str | None:
    """Select a file that has mutation sites, weighted by size.

    Only sampled files are parsed, and those without sites are removed from `paths`.
    """
    while paths:
        path = rng.choices(paths, [len(files[path]) + 1 for path in paths])[0]
        source = find_sites(files[path])
        if source.constants or source.numeric_sites or source.conditions or source.comparisons:
            return path
        paths.remove(path)
    return None


def _iterate_moves(requested_move: str, rng: Random) -> Iterator[str]:
    if requested_move != ANY_MOVE:
        yield from [requested_move] * _MAX_ATTEMPTS
        yield from rng.sample(_FALLBACK_MOVES, len(_FALLBACK_MOVES))
    for _ in range(_MAX_ATTEMPTS):
        yield from rng.sample(MOVES, len(MOVES))


def is_program(path: str) -> bool:
    return path.endswith(".py") and not PurePosixPath(path).name.startswith("test_")


def apply_edits(edits: list[SpanEdit], text: str) -> str:
    pieces, position = [], 0
    for edit in sorted(edits):
        pieces += [text[position : edit.start], edit.text]
        position = edit.end
    return "".join([*pieces, text[position:]])
