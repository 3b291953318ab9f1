"""Mutation operators that change a program's constants and preserve its structure."""

from __future__ import annotations

import ast
import math

from .mutation import Mutation, SpanEdit
from .sites import ParsedSource, Site
from .terms import make_number
from .type_inference import get_literal_value


def perturb_constants(mutation: Mutation) -> list[SpanEdit]:
    """Perturb one or several constants by a random step."""
    constants, rng = mutation.source.constants, mutation.rng
    if not constants:
        return []
    # Usually 0.02 to 1, occasionally much smaller.
    step = mutation.step or 10 ** (0.1 - rng.gammavariate(2, 0.5))
    count = 1 if rng.random() < 0.5 else round(len(constants) ** rng.random())
    edits = []
    for site in rng.sample(constants, count):
        value = get_value(site)
        # Using another constant's scale lets a value leave zero or change sign.
        scale = abs(value if value and rng.random() < 0.8 else get_value(rng.choice(constants))) or 1
        change = rng.gauss(0, step * scale / math.sqrt(count))
        if requires_integer(site) and count == 1:
            change = math.copysign(max(1, abs(change)), change)
        edits += shift_constant(mutation, site, change)
    return edits


def blend_constants(mutation: Mutation) -> list[SpanEdit]:
    """Shift all constants by their differences from related programs with the same structure."""
    source, rng = mutation.source, mutation.rng
    structure = get_structure(source)
    matching_relatives = [other for other in mutation.relatives if get_structure(other) == structure]
    if not matching_relatives:
        return []
    own_values, first_values, last_values = (
        [get_value(site) for site in version.constants]
        for version in (source, matching_relatives[0], matching_relatives[-1])
    )
    sample, factor = rng.random(), rng.uniform(0.3, 1.5)
    # A value shared with the last relative is old, so the first relative's value is a surviving mutation.
    if sample < 0.3:
        changes = [
            b - a if a == c else 0 for a, b, c in zip(own_values, first_values, last_values, strict=True)
        ]
    else:
        leading_values = own_values if sample < 0.6 else first_values
        changes = [factor * (a - b) for a, b in zip(leading_values, last_values, strict=True)]
    pairs = zip(source.constants, changes, strict=True)
    return [edit for site, change in pairs for edit in shift_constant(mutation, site, change)]


def get_value(site: Site) -> float:
    value = get_literal_value(site.node)
    return 0 if value is None else value


def get_structure(source: ParsedSource) -> list[str]:
    """Return the text segments around the constants."""
    ends = [0, *(site.end for site in source.constants)]
    starts = [*(site.start for site in source.constants), len(source.text)]
    return [source.text[end:start] for end, start in zip(ends, starts, strict=True)]


def requires_integer(site: Site) -> bool:
    """Return whether a non-integer value at `site` might cause an error."""
    in_formula = isinstance(site.parent, ast.BinOp | ast.Compare) and not site.context.is_constrained
    may_be_count = not in_formula or isinstance(getattr(site.parent, "op", None), ast.FloorDiv | ast.Mod)
    tests_equality = any(isinstance(op, ast.Eq | ast.NotEq) for op in getattr(site.parent, "ops", ()))
    return isinstance(get_literal_value(site.node), int) and (may_be_count or tests_equality)


def shift_constant(mutation: Mutation, site: Site, change: float, digits: int = 2) -> list[SpanEdit]:
    """Add `change`, rounded to `digits` significant digits to keep the literal short."""
    if not change:
        return []
    old_value = get_value(site)
    new_value = (
        round(old_value + change)
        if requires_integer(site)
        else round(old_value + change, digits - 1 - math.floor(math.log10(abs(change))))
    )
    if new_value == old_value or (
        site.context.is_constrained and old_value and not 0 < new_value / old_value <= 2
    ):
        return []
    return mutation.replace_site(site, make_number(new_value))
