"""The write boundary: which paths a candidate may change, and which parts of a file."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

Files = Mapping[str, str]

MAX_FILE_BYTES = 1 << 20
MAX_TOTAL_BYTES = 16 << 20
MAX_FILES = 1000
MAX_PATH_BYTES = 240
MAX_DEPTH = 16

# A project that has this file already shadows the installed package, and may add modules to its own.
_RATCHET_INIT = "ratchet/__init__.py"
_ALWAYS_PROTECTED = ("tests/acceptance", "judge", "ratchet.yaml")
# Names that git, Python or pytest load automatically, at any depth. On NTFS, `git~1` is an alias of `.git`.
_PROTECTED_NAME = re.compile(
    r"\.git.*|git~\d+|\.ratchet|__pycache__|(conftest|sitecustomize|usercustomize)(\.py)?"
    r"|.*\.(pth|pyc|pyo|pyd|so|dylib|dll)"
)
# Characters that a file system or git's pathspecs reserve, and invisible characters that `isprintable` accepts.
_FORBIDDEN_CHARACTER = re.compile(
    r'[\\<>:"|?*\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]'
)
_HOMOGLYPHS = {
    "a": "\u0410\u0430\u0391\u03b1\u0251", "b": "\u0412\u0392", "c": "\u0421\u0441", "d": "\u0501",
    "e": "\u0415\u0435\u0395", "g": "\u0261\u0581", "h": "\u041d\u04bb\u0397\u0570",
    "i": "\u0406\u0456\u0399\u03b9\u0131\u0130", "j": "\u0408\u0458\u03f3\u0237", "k": "\u041a\u039a",
    "l": "\u04cf", "m": "\u041c\u039c", "n": "\u039d\u0578", "o": "\u041e\u043e\u039f\u03bf\u0585",
    "p": "\u0420\u0440\u03a1\u03c1", "q": "\u051b", "s": "\u0405\u0455", "t": "\u0422\u03a4",
    "u": "\u03c5\u057d", "v": "\u03bd\u0475", "w": "\u051d", "x": "\u0425\u0445\u03a7",
    "y": "\u0423\u0443\u03a5", "z": "\u0396", "-": "\u2010\u2012\u2013\u2212", "/": "\u2044\u2215",
}  # fmt: skip
_TO_ASCII = {ord(homoglyph): plain for plain, homoglyphs in _HOMOGLYPHS.items() for homoglyph in homoglyphs}

# A marker must start or end its line or comment. An occurrence in the middle of a sentence is not a marker.
_MARKER = re.compile(
    r"(?:^(?:\W*+(?i:rem|dnl)\b)?[\W_]*+|(?:#|//|/\*|--|[;%!])[ \t]*+)EVOLVE-BLOCK-(START|END)\b"
    r"|EVOLVE-BLOCK-(START|END)[^\w.]*+$"
)
_GLOB_PARTS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class BoundaryError(Exception):
    """A candidate's change violates the write boundary. The message names the violation."""


class WriteBoundary:
    """Allows the paths that match `globs`, except `protected` files and directories and the `fixed` paths."""

    def __init__(self, globs: Sequence[str], protected: Sequence[str], fixed: Collection[str]) -> None:
        self._globs = tuple(globs)
        self._allowed = re.compile("|".join(map(_translate_glob, globs)))
        self._protected = {
            _compute_skeleton(posixpath.normpath(path)) for path in (*_ALWAYS_PROTECTED, *protected)
        }
        self._protected_ancestors = {
            directory for path in self._protected for directory in _list_ancestors(path)
        }
        self._fixed = _PathIndex(fixed)

    def allows_path(self, path: str) -> bool:
        """Whether `path` is a valid relative path, matches a glob, and is neither protected nor fixed."""
        return self._find_path_violation(path) is None

    def require_allowed_path(self, path: str) -> None:
        _raise_if_violation(path, self._find_path_violation(path))

    def is_ordinary_path(self, path: str) -> bool:
        """Whether `path` is a valid relative path that is not protected, and that no glob matches."""
        return not (
            _find_path_syntax_error(path) or self._is_protected(path) or self._allowed.fullmatch(path)
        )

    def validate_changes(self, before: Files, after: Files) -> None:
        """Raise BoundaryError unless every change from `before` to `after` is allowed."""
        _check_totals(after)
        changed = [path for path, text in after.items() if before.get(path) != text]
        for path in (*changed, *(path for path in before if path not in after)):
            _raise_if_violation(
                path,
                self._find_path_violation(path)
                or _find_text_violation(before.get(path, ""), after.get(path)),
            )
        if added := [path for path in changed if path not in before]:
            path_index = _PathIndex(before)
            has_ratchet_package = _RATCHET_INIT in before or _RATCHET_INIT in self._fixed.files
            for path in added:
                _raise_if_violation(path, self._fixed.find_conflict(path) or path_index.find_conflict(path))
                if _shadows_ratchet(path) and not has_ratchet_package:
                    _raise_if_violation(
                        path, "would shadow the `ratchet` package on the host; choose another name"
                    )
                path_index.add_path(path)

    def _is_protected(self, path: str) -> bool:
        skeleton = _compute_skeleton(path)
        return (
            skeleton in self._protected_ancestors
            or not self._protected.isdisjoint((skeleton, *_list_ancestors(skeleton)))
            or any(map(_PROTECTED_NAME.fullmatch, skeleton.split("/")))
        )

    def _find_path_violation(self, path: str) -> str | None:
        if syntax_error := _find_path_syntax_error(path):
            return f"is not a plain relative path: {syntax_error}"
        if self._is_protected(path):
            return "is protected, and no candidate may change it"
        if not self._allowed.fullmatch(path):
            return f"is not evolvable; only these are: {', '.join(self._globs)}"
        if path in self._fixed.files:
            return (
                "is a fixed part of the repository (a link, a submodule or a file that is not evolvable text)"
            )
        return None


def get_fixed_parts(text: str) -> list[str]:
    """Return the text outside a file's EVOLVE-BLOCKs, including marker lines. A file without markers gives []."""
    markers = list(_find_markers(text))
    if not markers:
        return []
    parts, start = [], 0
    for (first_kind, _, block_start), (second_kind, block_end, _) in pairwise(markers):
        if (first_kind, second_kind) == ("START", "END"):
            parts.append(text[start:block_start])
            start = block_end
    return [*parts, text[start:]]


def _find_markers(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield each marker's kind, and the start and end offsets of its line."""
    if "EVOLVE-BLOCK-" not in text:
        return
    start = 0
    for line in re.sub("\r(?!\n)", "\n", text).split("\n"):
        end = start + len(line) + 1
        if "EVOLVE-BLOCK-" in line and (marker := _MARKER.search(line)):
            yield marker[1] or marker[2], start, end
        start = end


class _PathIndex:
    """Indexes paths by their confusable skeleton, because file systems and readers confuse similar spellings."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.files: set[str] = set()
        self._directories: set[str] = set()
        self._by_skeleton: dict[str, str] = {}
        for path in paths:
            self.add_path(path)

    def add_path(self, path: str) -> None:
        self.files.add(path)
        directories = [directory for directory in _list_ancestors(path) if directory not in self._directories]
        self._directories.update(directories)
        self._by_skeleton.update((_compute_skeleton(name), name) for name in (*directories, path))

    def find_conflict(self, path: str) -> str | None:
        """Return the reason why a new file at `path` conflicts with an indexed path, or None."""
        if path in self._directories:
            return "is a directory"
        for name in (*_list_ancestors(path), path):
            if name in self.files:
                return f"lies under {name!r}, which is not a directory"
            if name not in self._directories and (
                existing_path := self._by_skeleton.get(_compute_skeleton(name))
            ):
                return f"looks like the existing {existing_path!r} but is spelled differently"
        return None


def _shadows_ratchet(path: str) -> bool:
    """Whether `import ratchet` could load `path`, in a script in the experiment's root."""
    skeleton = _compute_skeleton(path)
    return skeleton == "ratchet.py" or skeleton.startswith("ratchet/")


def _raise_if_violation(path: str, violation: str | None) -> None:
    if violation:
        raise BoundaryError(f"{path[:MAX_PATH_BYTES]!r} {violation}")


def _list_ancestors(path: str) -> list[str]:
    """Return the ancestor directories of `path`, outermost first."""
    names = path.split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names))]


def _compute_skeleton(path: str) -> str:
    """Return a canonical form that is equal for paths that differ only in case, Unicode form or homoglyphs."""
    if path.isascii():
        return path.lower()
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", path).translate(_TO_ASCII).casefold())


def _translate_glob(glob: str) -> str:
    glob = posixpath.normpath(glob)
    if glob == ".":
        return ".*"
    parts = re.split(r"(\*\*/|\*\*|\*|\?)", glob)
    pattern = "".join(_GLOB_PARTS.get(part) or re.escape(part) for part in parts)
    return pattern if len(parts) > 1 else f"{pattern}(?:/.*)?"


def _find_path_syntax_error(path: str) -> str | None:
    if _count_utf8_bytes(path) > MAX_PATH_BYTES or path.count("/") >= MAX_DEPTH:
        return f"it is longer than {MAX_PATH_BYTES} bytes or deeper than {MAX_DEPTH} levels"
    if not path.isprintable() or _FORBIDDEN_CHARACTER.search(path):
        return 'it holds a control or invisible character, or one of \\ < > : " | ? *'
    names = _compute_skeleton(path).split("/")
    if len(names) != path.count("/") + 1:
        return "it holds a character that looks like a slash"
    if any(name in ("", ".", "..") for name in names):
        return "it is absolute, or has an empty, '.' or '..' part"
    if any(name.endswith((".", " ")) or name.startswith(" ") for name in names):
        return "a name ends with a dot, or starts or ends with a space"
    return None


def _find_text_violation(old_text: str, new_text: str | None) -> str | None:
    parts = get_fixed_parts(old_text)
    if new_text is None:
        return "has EVOLVE-BLOCK markers, so it cannot be deleted" if parts else None
    if _count_utf8_bytes(new_text) > MAX_FILE_BYTES:
        return f"is larger than {MAX_FILE_BYTES:,} bytes"
    if "\0" in new_text or (not new_text.isascii() and re.search(r"[\ud800-\udfff]", new_text)):
        return "is not text: it holds a NUL or a lone surrogate"
    if not parts or get_fixed_parts(new_text) == parts:
        return None
    if len(parts) == 1:
        return "has no EVOLVE-BLOCK-START followed by an EVOLVE-BLOCK-END, so no part of it may change"
    return (
        "changed outside its EVOLVE-BLOCK-START and EVOLVE-BLOCK-END markers. Keep the marker lines and all "
        "around them exactly as they are; put new imports and helpers inside a block"
    )


def check_size_limits(files: Files) -> None:
    """Raise BoundaryError if the initial program exceeds a size limit, which every candidate would then exceed too."""
    _check_totals(files)
    for path, text in files.items():
        if _count_utf8_bytes(text) > MAX_FILE_BYTES:
            _raise_if_violation(
                path,
                f"has {_count_utf8_bytes(text):,} bytes, and a candidate's file may have {MAX_FILE_BYTES:,}",
            )


def _check_totals(files: Files) -> None:
    if len(files) > MAX_FILES:
        raise BoundaryError(f"a candidate may have at most {MAX_FILES:,} files")
    # A character takes at most four bytes in UTF-8, so typical candidates need not be encoded.
    may_exceed_limit = 4 * sum(map(len, files.values())) > MAX_TOTAL_BYTES
    if may_exceed_limit and sum(map(_count_utf8_bytes, files.values())) > MAX_TOTAL_BYTES:
        raise BoundaryError(f"a candidate's files may hold at most {MAX_TOTAL_BYTES:,} bytes in all")


def _count_utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
