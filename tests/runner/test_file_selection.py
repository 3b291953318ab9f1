import ast
import inspect
import random
import re

import pytest

from ratchet.runner.common.profile import FunctionProfile, Profile
from ratchet.runner.common.source_lines import find_definitions, split_source_lines
from ratchet.runner.llm.file_selection import (
    MAX_FILES_CHARS,
    OMISSION_MARKER,
    fits_one_prompt,
    select_prompt_files,
)
from ratchet.runner.llm.replies import EditError, apply_reply
from ratchet.runner.spec.prompts import format_file_listing


def make_module(prefix, function_count):
    """Return a module of about 1,000 characters for each function."""
    functions = (f"def {prefix}_{index}():\n    return '{'x' * 970}'\n" for index in range(function_count))
    return "import math\n\n\n" + "\n\n".join(functions)


def make_profile(*functions):
    """Return a profile of the (path, name) pairs `functions`, which are given hottest first."""
    return Profile(
        tuple(
            FunctionProfile(path, name, 1, 1, 0.5**rank, 0.5**rank)
            for rank, (path, name) in enumerate(functions)
        )
    )


def test_selection_orders_executed_files_first_when_all_fit():
    files = {"a.py": "", "b.py": "", "c.py": ""}
    selected_files = select_prompt_files(files, profile=make_profile(("c.py", "f"), ("b.py", "f")))
    assert list(selected_files) == ["c.py", "b.py", "a.py"]


def test_selection_shows_executed_then_named_then_imported_constants_for_any_random_seed():
    files = {
        f"{name}.py": make_module(name, 12) for name in ("php", "warm", "named", "hot", "unused", "other")
    }
    files["hot.py"] += "from . import patterns, php\n"
    files |= {"patterns.py": "PATTERNS = []\n", "colors.py": "COLORS = []\n"}
    profile = make_profile(("hot.py", "hot_3"), ("warm.py", "warm_1"), ("deleted.py", "f"))
    for random_seed in range(3):
        selected_files = select_prompt_files(
            files, "Fix named_2.", profile=profile, rng=random.Random(random_seed)
        )
        assert list(selected_files.items()) == [
            (path, files[path]) for path in ("hot.py", "warm.py", "named.py", "patterns.py")
        ]


def test_selection_shows_hot_functions_that_edits_apply_to_when_file_is_too_large():
    method = "    @cache\n    def scan(\n        self,\n    ):\n        return lambda: 1 + 1\n"
    lexer_class = f"\n\nclass Lexer:\n    def reset(self):\n        pass\n\n{method}"
    files = {"big.py": make_module("big", 100) + lexer_class, "next.py": make_module("next", 59)}
    profile = make_profile(
        ("big.py", "Lexer.scan.<locals>.<lambda>"), ("big.py", "big_70"), ("next.py", "next_58")
    )
    selected_files = select_prompt_files(files, profile=profile)
    excerpt = selected_files["big.py"]
    assert excerpt.startswith("import math\n")
    assert excerpt.endswith(f"class Lexer:\n{OMISSION_MARKER}{method}")
    assert re.findall(r"def (\w+)", excerpt) == ["big_70", "scan"]
    assert "def next_58" in selected_files["next.py"]
    edit = f"big.py\n```\n<<<<<<< SEARCH\n{method}=======\n{method.replace('1 + 1', '2')}>>>>>>> REPLACE\n```"
    assert apply_reply(edit, files)["big.py"] == files["big.py"].replace("1 + 1", "2")
    with pytest.raises(EditError, match="left out"):
        apply_reply(f"big.py\n```\n{excerpt}```", files)


def test_selection_covers_every_file_across_random_seeds_without_profile():
    files = {f"{index}.py": "x" * 25_000 for index in range(6)}
    selections = [select_prompt_files(files, rng=random.Random(random_seed)) for random_seed in range(30)]
    assert {len(selection) for selection in selections} == {2}
    assert {path: text for selection in selections for path, text in selection.items()} == files


@pytest.mark.parametrize("anchor", ["# EVOLVE-BLOCK-START\n", "def parse_header(): pass\n"])
def test_selection_excerpts_around_block_or_named_definition_when_file_is_too_large(anchor):
    lines = [f"x{index} = 0\n" for index in range(30_000)]
    files = {"a.py": "".join([*lines[:20_000], anchor, *lines[20_000:]])}
    excerpt = select_prompt_files(files, "Improve parse_header.", rng=random.Random(0))["a.py"]
    assert anchor in excerpt
    assert len(excerpt) <= MAX_FILES_CHARS


def test_selection_stays_within_limit_and_shows_only_source_lines_for_random_projects():
    rng = random.Random(0)
    pieces = [
        "def f(x):\n",
        "class C:\n",
        "    def g():\n",
        "@d\n",
        "'''\n",
        ")\n",
        "\n",
        "  x = 1\r\n",
        "\f\n",
    ]
    for _ in range(100):
        files = {f"{i}.py": "".join(rng.choices(pieces, k=rng.randrange(900))) for i in range(4)}
        functions = [(rng.choice([*files]), rng.choice(["f", "C.g", "f.<locals>.g", "C"])) for _ in range(4)]
        profile = make_profile(*functions[: rng.randrange(5)])
        selected_files = select_prompt_files(files, profile=profile, rng=rng, max_chars=4000)
        assert selected_files and fits_one_prompt(selected_files, 4000)
        for path, text in selected_files.items():
            assert all(part in files[path] for part in text.split(OMISSION_MARKER))


@pytest.mark.parametrize("module", [inspect, random, ast])
def test_find_definitions_agrees_with_parser_on_standard_library(module):
    source = inspect.getsource(module)
    expected_spans = {
        range(min(part.lineno for part in [node, *node.decorator_list]) - 1, node.end_lineno)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    }
    assert {span for _, span in find_definitions(split_source_lines(source))} == expected_spans


def test_spec_listing_prefers_relevant_module_to_small_metadata_files():
    files = {f"pkg.egg-info/{index}.txt": "x" * 3000 for index in range(20)} | {"tox.ini": "x" * 3000}
    files |= {f"pkg/{name}.py": make_module(name, 29) for name in ("lexer", "printer", "tokens")}
    files["pkg/filters.py"] = make_module("other", 29) + "class StripCommentsFilter:\n    pass\n"
    listing = format_file_listing(files, [], "Keep hints when comments are stripped.")
    shown_paths = re.findall(r"(?m)^(\S+)\n```$", listing.replace("```\n\n", ""))
    assert shown_paths[0] == "pkg/filters.py"
    assert not any("egg-info" in path or path == "tox.ini" for path in shown_paths)


def test_selection_shortens_long_docstring_so_that_other_hot_functions_fit():
    documented = (
        'def render():\n    """Render a table.\n' + "    An example.\n" * 1800 + '    """\n    return 1\n'
    )
    files = {"big.py": make_module("helper", 80) + "\n\n" + documented}
    profile = make_profile(("big.py", "render"), *(("big.py", f"helper_{index}") for index in range(5)))
    excerpt = select_prompt_files(files, profile=profile, max_chars=30_000)["big.py"]
    assert "def helper_4" in excerpt and "Render a table." in excerpt
    assert excerpt.endswith(f'{OMISSION_MARKER}    """\n    return 1\n')
