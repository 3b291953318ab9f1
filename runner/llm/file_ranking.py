"""Ranks files by their relevance to the text of a task."""

import math
import posixpath
import re
from collections import Counter
from functools import lru_cache

from ...kernel.file_trees import Files

PATH_WEIGHT, MODULE_WEIGHT = 10, 2  # relative to a mention of one definition
MIN_NAME_LENGTH = 3
_DEFINITION = re.compile(r"\b(?:def|class|fn|func|function|struct|enum|trait|interface) ++(\w++)")
_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])")
_SECONDARY_PATH = re.compile(
    r"(?:^|/)(?:tests?|docs?|examples?|benchmarks?)/|(?:^|/)test_|_test\.|\.(?:md|rst|txt)$"
)
_GENERATED_PATH = re.compile(r"\.(?:egg|dist)-info/|(?:\.lock|-lock\.json|\.min\.js)$")


def list_named_paths(files: Files, task_text: str) -> list[str]:
    """Return the files whose path, module name or definitions `task_text` mentions, the most specific first."""
    words = {word for word in re.findall(r"\w+", task_text) if len(word) >= MIN_NAME_LENGTH}
    mentioned_paths = {token.rstrip(".").removeprefix("./") for token in re.findall(r"[\w./-]+", task_text)}
    matches = {path: _find_defined_names(text) & words for path, text in files.items()}
    definition_counts = Counter(name for names in matches.values() for name in names)
    scores = {}
    for path, names in matches.items():
        scores[path] = PATH_WEIGHT * float(bool({path, posixpath.basename(path)} & mentioned_paths))
        if _is_primary_source(path, files[path]):
            scores[path] += MODULE_WEIGHT * (get_module_name(path) in words)
            scores[path] += sum(1 / definition_counts[name] for name in sorted(names))
    return sorted(filter(scores.__getitem__, files), key=lambda path: (-scores[path], path))


def rank_paths(files: Files, task_text: str) -> list[str]:
    """Order source files before other files, and each group by the words that it shares with `task_text`."""
    task_words = _split_words(task_text)
    matches = {
        path: _split_words(" ".join([path, *_find_defined_names(text)])) & task_words
        for path, text in files.items()
    }
    file_counts = Counter(word for words in matches.values() for word in words)

    def get_sort_key(path: str) -> tuple[bool, bool, float, int]:
        relevance = sum(math.log(len(files) / file_counts[word]) for word in sorted(matches[path]))
        is_generated = bool(_GENERATED_PATH.search(path))
        return is_generated, not _is_primary_source(path, files[path]), -relevance, len(files[path])

    return sorted(files, key=get_sort_key)


def find_named_offsets(text: str, task_text: str) -> list[int]:
    """Return the offset of each definition in `text` that `task_text` mentions."""
    words = set(re.findall(r"\w+", task_text))
    return [m.start() for m in _DEFINITION.finditer(text) if len(m[1]) >= MIN_NAME_LENGTH and m[1] in words]


def get_module_name(path: str) -> str:
    return posixpath.basename(path.removesuffix("/__init__.py")).partition(".")[0]


def _is_primary_source(path: str, text: str) -> bool:
    is_code = path.endswith((".py", ".c", ".h", ".cc", ".cpp", ".java")) or bool(_find_defined_names(text))
    return is_code and not (_SECONDARY_PATH.search(path) or _GENERATED_PATH.search(path))


@lru_cache(maxsize=4096)
def _find_defined_names(text: str) -> frozenset[str]:
    return frozenset(_DEFINITION.findall(text))


def _split_words(text: str) -> set[str]:
    """Split identifiers at underscores and case changes, and drop a plural ending."""
    return {word.lower().removesuffix("s") for word in _WORD.findall(text)}
