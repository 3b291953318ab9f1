"""Checks that what the Markdown files link to or quote exists."""

import ast
import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2].resolve()
SOURCE_DIRECTORIES = ("kernel", "runner", "sandbox")
PARSER = MarkdownIt().enable("table")


def list_markdown_files():
    paths = {path.resolve() for path in [*ROOT.glob("*.md"), *ROOT.glob("[!.]*/**/*.md")]}
    return sorted(path for path in paths if not path.is_relative_to(ROOT / "experiments"))


def list_link_targets(path):
    return [
        child.attrs.get("href", child.attrs.get("src"))
        for token in PARSER.parse(path.read_text())
        for child in token.children or ()
        if child.type in ("link_open", "image")
    ]


@cache
def list_anchors(path):
    """Return the anchors that GitHub generates for the headings in `path`."""
    tokens = PARSER.parse(path.read_text())
    titles = [
        "".join(child.content for child in tokens[index + 1].children)
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    ]
    slug_counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {
        f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)
    }


def is_broken_link(source_path, target):
    url = urlsplit(target)
    if url.scheme:
        return False
    target_path = source_path.parent / unquote(url.path) if url.path else source_path
    if not target_path.exists():
        return True
    return bool(url.fragment) and unquote(url.fragment) not in list_anchors(target_path.resolve())


def list_string_literals(path):
    """Return the string literals in `path`, without its docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    ]


def test_markdown_relative_links_resolve():
    links = [(path, target) for path in list_markdown_files() for target in list_link_targets(path)]
    assert links
    assert [
        f"{path.relative_to(ROOT)}: {target}" for path, target in links if is_broken_link(path, target)
    ] == []


def test_index_links_to_every_page():
    directory = ROOT / "docs"
    linked_paths = {directory / target for target in list_link_targets(directory / "index.md")}
    assert set(directory.rglob("*.md")) - linked_paths == {directory / "index.md"}


def test_troubleshooting_messages_occur_in_source():
    page = (ROOT / "docs/how-to/troubleshooting.md").read_text()
    tables = re.findall(r"^\| Message \|.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    fragments = re.findall(r"^\| `([^`]+)`", "".join(tables), re.MULTILINE)
    source_paths = [path for name in SOURCE_DIRECTORIES for path in (ROOT / name).rglob("*.py")]
    literals = "\n".join(literal for path in source_paths for literal in list_string_literals(path))
    assert fragments
    assert [fragment for fragment in fragments if fragment not in literals] == []
