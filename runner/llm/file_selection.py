"""Selects the code that a prompt shows: what the public cases execute, and then what the task names."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from random import Random

from ...kernel.file_trees import Files
from ..common.profile import FunctionProfile, Profile
from ..common.source_lines import find_definitions, split_source_lines
from .file_ranking import find_named_offsets, get_module_name, list_named_paths, rank_paths

MAX_FILES_CHARS = 60_000
MAX_DOCSTRING_LINES = 12  # in an excerpt
MAX_HEADER_CHARS = 1_500  # of the imports and constants that precede an excerpt's functions
HOT_FUNCTION_SHARE, HOT_FILE_SHARE = 0.01, 0.1  # of the total time: cumulative time, and self time
OMISSION_MARKER = "[... other lines omitted ...]\n"
_FILE_OVERHEAD = 30  # a file's fences and the blank lines around them
_IMPORT_STATEMENT = re.compile(r"^[ \t]*+(?:from|import) [^\n(]*+(?:\([^)]{0,2000}+)?", re.MULTILINE)
_EVOLVE_BLOCK_START = "EVOLVE-BLOCK-START"


def fits_one_prompt(files: Files, max_chars: int = MAX_FILES_CHARS) -> bool:
    return sum(_get_block_size(path, text) for path, text in files.items()) <= max_chars


def select_prompt_files(
    files: Files,
    task_text: str = "",
    *,
    profile: Profile | None = None,
    priority_paths: Sequence[str] = (),
    rng: Random | None = None,
    max_chars: int = MAX_FILES_CHARS,
) -> dict[str, str]:
    """Return the texts to show, in order. An excerpt has whole lines, so SEARCH/REPLACE edits apply to it.

    `profile` may come from another version of `files`. `priority_paths` count as named by the task. Without
    a profile, other files fill the remaining space: at random with `rng`, otherwise by relevance.
    """
    executed_paths = [path for path in profile.get_file_seconds() if path in files] if profile else []
    if fits_one_prompt(files, max_chars):
        return {path: files[path] for path in [*executed_paths, *files]}
    selection = _Selection(files, max_chars)
    named_paths = [*filter(files.__contains__, priority_paths), *list_named_paths(files, task_text)]
    if profile and executed_paths:
        selection.add_executed_code(profile)
        other_paths = _list_imported_constant_modules(files, executed_paths)
    else:
        other_paths = rng.sample(sorted(files), len(files)) if rng else rank_paths(files, task_text)
    ranked_paths = list(dict.fromkeys([*executed_paths, *named_paths, *other_paths]))
    for path in ranked_paths:
        has_space = selection.remaining_chars >= max_chars // 2
        if not selection.set_text(path, files[path]) and path not in selection.texts and has_space:
            size = selection.remaining_chars - _get_block_size(path, 3 * OMISSION_MARKER)
            selection.set_text(path, _select_line_range(files[path], size, task_text, rng))
    return {path: selection.texts[path] for path in ranked_paths if path in selection.texts}


class _Selection:
    def __init__(self, files: Files, max_chars: int) -> None:
        self._files, self.remaining_chars = files, max_chars
        self.texts: dict[str, str] = {}
        self._excerpts: dict[str, _FunctionExcerpt] = {}

    def set_text(self, path: str, text: str) -> bool:
        """Show `text` for `path` if it fits, and return whether it does."""
        previous_size = _get_block_size(path, self.texts[path]) if path in self.texts else 0
        added_size = _get_block_size(path, text) - previous_size
        if added_size > self.remaining_chars:
            return False
        self.texts[path], self.remaining_chars = text, self.remaining_chars - added_size
        return True

    def add_executed_code(self, profile: Profile) -> None:
        """Add the hot functions, then the rest of the hot files, then the other executed functions."""
        min_seconds = HOT_FUNCTION_SHARE * profile.total_seconds
        self._add_functions(f for f in profile.functions if f.cumulative_seconds >= min_seconds)
        for path, seconds in profile.get_file_seconds().items():
            if path in self._files and seconds >= HOT_FILE_SHARE * profile.total_seconds:
                self.set_text(path, self._files[path])
        self._add_functions(profile.functions)

    def _add_functions(self, functions: Iterable[FunctionProfile]) -> None:
        excerpts = self._excerpts
        for function in functions:
            text = self._files.get(path := function.path)
            if text is None or self.texts.get(path) == text:
                continue
            # Only a marked block may change, and the hot functions may lie outside it.
            if _EVOLVE_BLOCK_START in text or self.remaining_chars < MAX_HEADER_CHARS:
                continue
            excerpt = excerpts.get(path) or excerpts.setdefault(path, _FunctionExcerpt(text))
            indices = excerpt.shown_indices | excerpt.find_line_indices(function.name)
            if indices != excerpt.shown_indices and self.set_text(path, excerpt.format_lines(indices)):
                excerpt.shown_indices = indices


class _FunctionExcerpt:
    def __init__(self, text: str) -> None:
        self._lines = split_source_lines(text)
        self._spans: dict[str, list[range]] = {}  # several definitions may share a name
        for name, span in find_definitions(self._lines):
            self._spans.setdefault(name, []).append(span)
        first_index = min((spans[0].start for spans in self._spans.values()), default=0)
        self._header_size = min(first_index, text.count("\n", 0, MAX_HEADER_CHARS))
        self.shown_indices: set[int] = set()

    def find_line_indices(self, qualified_name: str) -> set[int]:
        """Return the lines of the outermost function, its class statements and the file's header."""
        name = qualified_name.partition(".<locals>")[0]
        spans = self._spans.get(name, ())
        indices = {index for span in spans for index in span}.difference(
            *map(self._find_docstring_middle, spans)
        )
        if not indices:
            return indices
        while name := name.rpartition(".")[0]:
            for span in self._spans[name]:
                body_start = next(
                    i for i in span if self._lines[i].lstrip().startswith(("class", "def", "async"))
                )
                indices.update(range(span.start, body_start + 1))
        return indices.union(range(self._header_size))

    def _find_docstring_middle(self, span: range) -> range:
        """Return the lines of a long docstring between its summary and its closing quotes."""
        for start in span[1:]:
            quote = self._lines[start].lstrip().lstrip("r")[:3]
            if quote in ('"""', "'''") and self._lines[start - 1].rstrip().endswith(":"):
                is_one_line = self._lines[start].count(quote) > 1
                end = next((i for i in range(start + 1, span.stop) if quote in self._lines[i]), start)
                return range(start + MAX_DOCSTRING_LINES, start if is_one_line else end)
        return range(0)

    def format_lines(self, indices: set[int]) -> str:
        parts = []
        for is_shown, group in groupby(range(len(self._lines)), indices.__contains__):
            text = "".join(self._lines[index] for index in group)
            parts.append(text if is_shown or not text.strip() else OMISSION_MARKER)
        return "".join(parts)


def _list_imported_constant_modules(files: Files, executed_paths: Iterable[str]) -> list[str]:
    """Return the modules without functions that executed files import, such as tables of patterns."""
    statements = [
        statement for path in executed_paths for statement in _IMPORT_STATEMENT.findall(files[path])
    ]
    imported_names = set(re.findall(r"\w+", "\n".join(statements)))
    return [
        path
        for path, text in files.items()
        if path.endswith(".py") and get_module_name(path) in imported_names and "def " not in text
    ]


def _select_line_range(text: str, size: int, task_text: str, rng: Random | None) -> str:
    """Return about `size` characters of whole lines, from an EVOLVE-BLOCK or a named definition if any."""
    anchors = [marker.start() for marker in re.finditer(_EVOLVE_BLOCK_START, text)]
    offsets = [max(offset - size // 10, 0) for offset in anchors or find_named_offsets(text, task_text)]
    offsets = offsets or list(range(0, len(text) - size // 2, size // 2))
    start = rng.choice(offsets) if rng else offsets[0]
    excerpt = text[start : start + size]
    if start:
        excerpt = OMISSION_MARKER + excerpt[excerpt.find("\n") + 1 :]
    if start + size < len(text):
        excerpt = (excerpt[: excerpt.rfind("\n") + 1] or f"{excerpt}\n") + OMISSION_MARKER
    return excerpt


def _get_block_size(path: str, text: str) -> int:
    return len(path) + len(text) + _FILE_OVERHEAD
