"""Mutation operators that change the structure of an expression."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from . import terms
from .mutation import Mutation, SpanEdit
from .sites import ParsedSource, Site
from .terms import Term, join_terms
from .type_inference import get_callee_name, get_literal_value, is_math_call

MAX_OPERATIONS = 30  # per statement; growth becomes less likely toward this limit
_OPERATOR = re.compile(r"#[^\r\n]*|([-+*/<>=!]+|and|or)")
_SWAPS = {
    "+": ("-", "*"),
    "-": ("+", "*", "/"),
    "*": ("+", "-", "/"),
    "/": ("*", "-"),
    "<": (">", "<="),
    "<=": (">", "<"),
    ">": ("<", ">="),
    ">=": ("<", ">"),
    "and": ("or",),
    "or": ("and",),
}
_OPPOSITES = {"min": "max", "max": "min", "minimum": "maximum", "maximum": "minimum"}


def swap_operator(mutation: Mutation) -> list[SpanEdit]:
    """Exchange one operator, variable or `min` for another."""
    source, rng = mutation.source, mutation.rng
    sites = (
        source.numeric_sites
        + source.comparisons
        + [s for s in source.conditions if isinstance(s.node, ast.BoolOp)]
    )
    if not sites:
        return []
    site = rng.choice(sites)
    node = site.node
    if isinstance(node, ast.BinOp | ast.Compare | ast.BoolOp):
        left, right = _get_operands(node)[:2]
        for match in _OPERATOR.finditer(source.text, source.get_span(left)[1], source.get_span(right)[0]):
            if match[1] in _SWAPS:
                return [SpanEdit(*match.span(), rng.choice(_SWAPS[match[1]]))]
        return []
    if isinstance(node, ast.Call) and get_callee_name(node) in _OPPOSITES:
        end = source.get_span(node.func)[1]
        return [SpanEdit(end - len(get_callee_name(node)), end, _OPPOSITES[get_callee_name(node)])]
    if isinstance(node, ast.UnaryOp | ast.IfExp) or not mutation.list_inputs(site):
        return []
    return mutation.replace_site(site, mutation.sample_variable(site, excluded=site.term))


def grow_expression(mutation: Mutation) -> list[SpanEdit]:
    """Add a term or a factor to an expression."""
    site = _select_growable_site(mutation, mutation.source.numeric_sites)
    if site is None:
        return []
    rng, old_term, sample = mutation.rng, site.term, mutation.rng.random()
    if sample < 0.45:
        new_term = join_terms(
            old_term,
            rng.choice("+-"),
            join_terms(mutation.sample_coefficient(), "*", mutation.sample_expression(site)),
        )
    elif sample < 0.7:
        symbol = rng.choice("+-*/")
        new_term = join_terms(
            old_term, symbol, mutation.sample_variable(site, excluded=None if symbol == "*" else old_term)
        )
    elif get_literal_value(site.node) is not None:
        return []
    elif sample < 0.85:
        new_term = join_terms(old_term, rng.choice("+-*"), mutation.sample_coefficient())
    elif sample < 0.93:
        new_term = Term(f"abs({join_terms(old_term, '-', mutation.sample_coefficient()).text})")
    else:
        new_term = join_terms(
            old_term,
            "/",
            join_terms(
                Term(f"abs({mutation.sample_variable(site).text})"), "+", mutation.sample_coefficient()
            ),
        )
    return mutation.replace_site(site, new_term)


def add_condition(mutation: Mutation) -> list[SpanEdit]:
    """Make a value depend on a threshold, or add a clause to a test."""
    source, rng = mutation.source, mutation.rng
    site = _select_growable_site(mutation, source.numeric_sites + source.conditions * 3)
    if site is None:
        return []
    if site in source.conditions:
        clause = mutation.sample_comparison(site)
        return mutation.replace_site(site, join_terms(site.term, rng.choice(("and", "or")), clause))
    # Multiplying by a comparison works on arrays too, where `if` does not.
    sample = rng.random()
    if sample < 0.45:  # this form and the next are independent of the value's scale
        return mutation.replace_site(site, join_terms(site.term, "*", mutation.sample_comparison(site)))
    if sample < 0.7:
        change = _apply_region(mutation, site, mutation.sample_threshold())
        factor = join_terms(terms.make_number(1.0), rng.choice("+-"), change)
        return mutation.replace_site(site, join_terms(site.term, "*", factor))
    offset = mutation.sample_threshold() if sample < 0.93 else mutation.sample_expression(site)
    return mutation.replace_site(
        site, join_terms(site.term, rng.choice("+-"), _apply_region(mutation, site, offset))
    )


def _apply_region(mutation: Mutation, site: Site, value: Term) -> Term:
    """Return a term that equals `value` where a comparison holds or an input is in an interval, and 0 elsewhere."""
    if mutation.rng.random() < 0.3:
        return join_terms(value, "*", mutation.sample_comparison(site))
    variable, bounds = mutation.sample_variable(site), [mutation.sample_threshold() for _ in range(2)]
    low, high = sorted(bounds, key=lambda bound: float(bound.text))
    above_low = join_terms(value, "*", join_terms(variable, ">", low))
    return join_terms(above_low, "*", join_terms(variable, "<", high))


def prune_expression(mutation: Mutation) -> list[SpanEdit]:
    """Replace an operation by one of its operands."""
    source = mutation.source
    choices = [
        (site, operand)
        for site in source.numeric_sites
        for operand in _get_operands(site.node)
        if site.context.types.is_numeric(operand) and get_literal_value(site.node) is None
        if get_literal_value(operand) is None or not isinstance(site.parent, ast.stmt)
    ]
    choices += [
        (s, clause) for s in source.conditions if isinstance(s.node, ast.BoolOp) for clause in s.node.values
    ]
    if not choices:
        return []
    site, operand = mutation.rng.choice(choices)
    return mutation.replace_site(site, source.make_term(operand))


def rewrite_expression(mutation: Mutation) -> list[SpanEdit]:
    """Replace an expression or a comparison by a new one."""
    source = mutation.source
    site = _select_growable_site(mutation, source.numeric_sites + source.comparisons)
    if site is None:
        return []
    if isinstance(site.node, ast.Compare):
        return mutation.replace_site(site, mutation.sample_comparison(site))
    new_term = mutation.sample_expression(site)
    if mutation.rng.random() < 0.5:
        new_term = join_terms(mutation.sample_coefficient(), mutation.rng.choice("*/-"), new_term)
    return mutation.replace_site(site, new_term)


def apply_crossover(mutation: Mutation) -> list[SpanEdit]:
    """Copy an expression that a related program has and this program lacks."""
    if not mutation.relatives:
        return []
    operator = _copy_subexpression if mutation.rng.random() < 0.6 else _copy_statement
    return operator(mutation, mutation.rng.choice(mutation.relatives))


def _copy_statement(mutation: Mutation, relative: ParsedSource) -> list[SpanEdit]:
    """Copy the version of one statement from `relative`."""
    own_sites, donor_sites = _index_statements(mutation.source), _index_statements(relative)
    differing = [
        (site, donor_sites[key])
        for key, site in own_sites.items()
        if key in donor_sites
        and donor_sites[key].term != site.term
        and donor_sites[key].names <= site.context.bound_names
    ]
    if len(differing) < 2:  # copying the only difference would duplicate `relative`
        return []
    site, donor = mutation.rng.choice(differing)
    return mutation.replace_site(site, donor.term)


def _index_statements(source: ParsedSource) -> dict[tuple[str, type, int], Site]:
    sites = [
        s
        for s in source.numeric_sites + source.conditions + source.constants
        if isinstance(s.parent, ast.stmt)
    ]
    return {(site.context.function, type(site.parent), site.node.lineno): site for site in sites}


def _copy_subexpression(mutation: Mutation, relative: ParsedSource) -> list[SpanEdit]:
    """Replace an expression with a subexpression of `relative`, or combine the two."""
    source, rng = mutation.source, mutation.rng
    site = _select_growable_site(mutation, source.numeric_sites + source.conditions)
    if site is None:
        return []
    is_condition = site in source.conditions
    donors = [
        donor
        for donor in (relative.conditions if is_condition else relative.numeric_sites)
        if donor.context.function == site.context.function
        and donor.term.text not in source.text
        and donor.names <= site.context.bound_names
    ]
    if not donors:
        return []
    donor = rng.choice(donors)
    if type(donor.parent) is type(site.parent) and rng.random() < 0.5:
        return mutation.replace_site(site, donor.term)
    if is_condition:
        return mutation.replace_site(site, join_terms(site.term, rng.choice(("and", "or")), donor.term))
    is_subtraction = isinstance(donor.parent, ast.BinOp) and isinstance(donor.parent.op, ast.Sub)
    symbol = "-" if is_subtraction and donor.min_precedence > terms.SUM else "+"
    return mutation.replace_site(site, join_terms(site.term, symbol, donor.term))


def _select_growable_site(mutation: Mutation, sites: Sequence[Site]) -> Site | None:
    """Select a random site, or None if its statement is too large to grow or it has no inputs."""
    if not sites:
        return None
    site = mutation.rng.choices(sites, [_get_site_weight(site) for site in sites])[0]
    can_grow = mutation.rng.random() > (site.context.operation_count / MAX_OPERATIONS) ** 2
    return site if can_grow and mutation.list_inputs(site) else None


def _get_site_weight(site: Site) -> float:
    """Weight return values highest, then whole right-hand sides, and literals and compared operands lowest."""
    if isinstance(site.parent, ast.stmt):
        return 8 if isinstance(site.parent, ast.Return) else 3
    return 0.4 if isinstance(site.parent, ast.Compare) or get_literal_value(site.node) is not None else 1


def _get_operands(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.BoolOp):
        return node.values
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    return node.args if isinstance(node, ast.Call) and is_math_call(node) else []
