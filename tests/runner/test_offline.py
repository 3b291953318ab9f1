"""The offline proposer changes only mutable code. Its proposals are parsed here and never executed."""

import ast
import io
import tokenize
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.runner.search.moves import MOVES, parse_move, parse_step_size
from ratchet.runner.search.offline import propose_mutation

EDGE_CASE_SOURCE = '''\
"""Größe: 1 + 2."""
import math

LIMIT = 0.5  # naïve: 3 * 4


@decorate(7)
def rank(size: float, rows: list[int], scale: float = 2.5) -> "Literal[1]":
    """Keeps 5 - 6."""
    label = f"é{size + 1:.2f}{rows[0] * 2}"; total = size * 1.5 - -2  # 合計
    for row in rows[1:4]:
        if(row > 3)and not size < 0.25 or row % 2 == 0:
            total += (row  # an inner + comment
                      * scale) ** 2
    best = max(total, 1.0) if total else-size
    assert best > -100
    return-best / (1 + sum(r * 0.1 for r in rows if r > 2)) + (lambda v: v * 3)(size) + (2).real
'''
SIMPLE_SOURCE = "def f(a, b):\n    c = a * 2.0 + b\n    return c - 0.5\n"


def generate_lineage(text, random_seed, length, moves=MOVES):
    """Return `length` programs, each a mutation of the previous one, starting from `text`."""
    rng, ancestors = Random(random_seed), [{"a.py": text}]
    for _ in range(length):
        ancestors.append(propose_mutation(rng.choice(moves), ancestors[-1], ancestors[-3:-1], rng))
    return [files["a.py"] for files in ancestors[1:]]


def propose_children(text, move, count=40, relative_sources=()):
    relatives = [{"a.py": other} for other in relative_sources]
    return [
        propose_mutation(move, {"a.py": text}, relatives, Random(random_seed))["a.py"]
        for random_seed in range(count)
    ]


def count_node_types(text):
    return Counter(
        type(node) for node in ast.walk(ast.parse(text)) if type(node) not in (ast.UnaryOp, ast.USub)
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["", "\ufeff"]))
def test_propose_yields_valid_syntax_and_preserves_immutable_text(random_seed, newline, byte_order_mark):
    immutable_fragments = [EDGE_CASE_SOURCE.splitlines()[index] for index in (0, 1, 6, 7, 8, 15)]
    immutable_fragments += ['f"é{size + 1:.2f}{rows[0] * 2}"; total = ', "  # 合計", "  # naïve: 3 * 4"]
    for text in generate_lineage(byte_order_mark + EDGE_CASE_SOURCE.replace("\n", newline), random_seed, 8):
        ast.parse(text.encode())
        assert text.startswith(byte_order_mark + immutable_fragments[0] + newline)
        assert all(fragment in text for fragment in immutable_fragments)
        assert not set(text.replace(newline, "")) & {"\r", "\n"}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text("ab1.(+-)=:\n \0é#"), st.text())
def test_propose_returns_input_or_valid_syntax_for_any_text(text, strategy):
    child = propose_mutation(strategy, {"a.py": text}, [{"a.py": strategy}], Random(0))["a.py"]
    assert child == text or ast.parse(child)


@pytest.mark.parametrize("move", MOVES)
def test_propose_changes_program_deterministically_for_every_move(move):
    proposals = propose_children(SIMPLE_SOURCE, move, relative_sources=[SIMPLE_SOURCE.replace("2.0", "3.0")])
    assert SIMPLE_SOURCE not in proposals
    assert proposals == propose_children(
        SIMPLE_SOURCE, move, relative_sources=[SIMPLE_SOURCE.replace("2.0", "3.0")]
    )


def test_moves_make_the_structural_change_they_name():
    assert all(
        count_node_types(text) == count_node_types(SIMPLE_SOURCE)
        for text in propose_children(SIMPLE_SOURCE, "nudge: retune")
    )
    assert all(len(text) < len(SIMPLE_SOURCE) for text in propose_children(SIMPLE_SOURCE, "prune"))
    assert all(len(text) > len(SIMPLE_SOURCE) for text in propose_children(SIMPLE_SOURCE, "grow"))
    assert all(ast.Compare in count_node_types(text) for text in propose_children(SIMPLE_SOURCE, "condition"))
    relative = SIMPLE_SOURCE.replace("c - 0.5", "c - 0.5 + 77.0 * b")
    assert all("77.0" in text for text in propose_children(SIMPLE_SOURCE, "crossover", 10, [relative]))


def test_blend_moves_constants_along_line_to_relative():
    for text in propose_children("v = [1.0, 10.0]\n", "blend", relative_sources=["v = [2.0, 12.0]\n"]):
        first, second = ast.literal_eval(text[4:])
        assert second - 10 == pytest.approx(2 * (first - 1), abs=0.2)


def test_crossover_can_copy_one_statement_from_relative():
    relative = SIMPLE_SOURCE.replace("2.0 + b", "b").replace("c - 0.5", "c * c")
    assert SIMPLE_SOURCE.replace("c - 0.5", "c * c") in propose_children(
        SIMPLE_SOURCE, "crossover", relative_sources=[relative]
    )


def test_nudge_is_bounded_by_step_size():
    assert all(
        abs(float(text[4:]) - 100) < 1 for text in propose_children("x = 100.0\n", "nudge 0.001: gently")
    )


@pytest.mark.parametrize(
    ("strategy", "move", "step"),
    [
        ("Nudge 0.05: x", "nudge", 0.05),
        (" grow, then", "grow", None),
        ("growth", "any", None),
        ("", "any", None),
    ],
)
def test_strategy_prefix_determines_move_and_step(strategy, move, step):
    assert (parse_move(strategy), parse_step_size(strategy)) == (move, step)


def test_propose_changes_only_marked_blocks():
    prefix, suffix = "A = 1.0\n# EVOLVE-BLOCK-START\n", "# EVOLVE-BLOCK-END\nB = 2.0\n"
    assert all(
        text.startswith(prefix) and text.endswith(suffix)
        for text in generate_lineage(prefix + SIMPLE_SOURCE + suffix, 0, 40)
    )


def test_propose_changes_only_python_files_that_are_not_tests():
    files = {
        "a.py": SIMPLE_SOURCE,
        "pkg/b.py": "X = 2.0\n",
        "pkg/test_b.py": SIMPLE_SOURCE,
        "c.c": "x = 1",
        "bad.py": "(1",
    }
    proposals = [propose_mutation("nudge", files, [], Random(random_seed)) for random_seed in range(100)]
    assert {path for proposal in proposals for path in files if proposal[path] != files[path]} == {
        "a.py",
        "pkg/b.py",
    }


def test_propose_returns_input_when_nothing_is_mutable():
    files = {"a.py": "def greet(name: str):\n    return 'hi ' + name\n"}
    assert propose_mutation("grow", files, [], Random(0)) == files


def test_propose_preserves_loop_termination_and_integer_counts():
    text = (
        "def f(x, rows):\n    i = 0\n    while i < 9:\n        x = x * 0.5\n        i += 1\n"
        "    n = 3\n    for _ in range(n * 2):\n        x += rows[i]\n    return x\n"
    )
    for child in generate_lineage(text, 0, 100):
        lines = child.splitlines()
        assert lines[4] == "        i += 1"
        assert all("." not in lines[index] for index in (2, 5, 6))
        assert (
            "." not in lines[1] or "rows[i]" not in child
        )  # `i` is an integer for as long as it is an index


def test_nudge_leaves_axis_arguments_unchanged():
    text = "def f(table):\n    return 0.5 * table.sum(1) + np.std(table, axis=0)\n"
    assert all(".sum(1)" in child and "axis=0" in child for child in propose_children(text, "nudge"))


def test_grow_reads_only_assigned_numeric_variables():
    text = "def f(a, name, rows):\n    b = a * 2.0\n    c = b + len(rows)\n    return c + name.count('x')\n"
    for child in propose_children(text, "grow", 100):
        tokens = [token.string for token in tokenize.generate_tokens(io.StringIO(child).readline)]
        assert not {"b", "c"} & {
            node.id for node in ast.walk(ast.parse(child).body[0].body[0].value) if type(node) is ast.Name
        }
        assert tokens.count("name") == 1 + child.count("name.count")
        assert tokens.count("rows") == 1 + child.count("len(rows)")


def test_growth_moves_keep_program_size_bounded():
    text = generate_lineage("def f(a, b):\n    return a\n", 0, 200, ("grow", "condition", "crossover"))[-1]
    assert len(text) < 600
