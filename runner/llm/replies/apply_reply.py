"""Applies a reply's edits atomically, and preserves each file's line endings."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

from ....kernel.experiment.write_boundary import Files
from .edit_parser import MAX_BLOCKS, read_edits
from .edits import DeleteEdit, Edit, ReplaceEdit, WriteEdit, join_lines
from .elisions import reject_elisions, reject_placeholders
from .errors import EditError
from .text_matching import apply_replacement

# Each edit searches all of its possible target files. This limits the characters read for one reply.
MAX_SEARCHED_CHARS = 64_000_000

_BOM = "\ufeff"


def apply_reply(reply: str, files: Files) -> dict[str, str]:
    """Return all of `files` with the edits of `reply` applied.

    Raises EditError, with a message for the model, if an edit is invalid or ambiguous.
    """
    edits = list(dict.fromkeys(read_edits(reply, _NormalizedFiles(files))))
    if not edits:
        raise EditError(
            "The reply holds no edit. Send SEARCH/REPLACE blocks, or a complete file in a code fence, "
            "with the file's path alone on the line above."
        )
    if len(edits) > MAX_BLOCKS:
        raise EditError(f"The reply has more than {MAX_BLOCKS} edits. Send a smaller change.")
    return apply_edits(edits, files)


def apply_edits(edits: Sequence[Edit], files: Files) -> dict[str, str]:
    """Return all of `files` with `edits` applied, or raise EditError."""
    old_files = _NormalizedFiles(files)
    changed_files = _apply_replacements([edit for edit in edits if isinstance(edit, ReplaceEdit)], old_files)
    for edit in edits:
        if isinstance(edit, WriteEdit):
            reject_placeholders(edit.text, old_files.get(edit.path, ""))
            if changed_files.setdefault(edit.path, edit.text).strip() != edit.text.strip():
                raise EditError(
                    f"The reply gives different new versions of {edit.path}. Send only the final one."
                )
    for path, text in changed_files.items():
        reject_elisions(text, old_files.get(path, ""))
    new_files = {
        **files,
        **{path: _restore_line_endings(files.get(path, ""), text) for path, text in changed_files.items()},
    }
    for edit in edits:
        if isinstance(edit, DeleteEdit):
            if edit.path in changed_files:
                raise EditError(f"The reply both changes and deletes {edit.path}. Do only one.")
            if new_files.pop(edit.path, None) is None:
                raise _build_unknown_path_error(edit.path, files)
    return new_files


class _NormalizedFiles(Mapping[str, str]):
    """A lazy view of the files without a BOM and with an LF after every line."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._normalized_texts: dict[str, str] = {}

    def __getitem__(self, path: str) -> str:
        if path not in self._normalized_texts:
            text = self._files[path].removeprefix(_BOM).replace("\r\n", "\n")
            self._normalized_texts[path] = text if text.endswith("\n") or not text else f"{text}\n"
        return self._normalized_texts[path]

    def __contains__(self, path: object) -> bool:
        return path in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _apply_replacements(edits: list[ReplaceEdit], old_files: Files) -> dict[str, str]:
    """Apply `edits` in order, and return the new text of each changed file."""
    changed_files: dict[str, str] = {}
    line_offsets: Counter[str | None] = Counter()
    searched_chars = 0
    for edit in edits:
        paths = [edit.path] if edit.path else list(old_files)
        texts = {path: changed_files.get(path, old_files.get(path, "")) for path in paths}
        searched_chars += sum(map(len, texts.values()))
        if searched_chars > MAX_SEARCHED_CHARS:
            raise EditError(
                "The reply has too many edits for files of this size. Send fewer, and name their files."
            )
        if not any(map(str.strip, edit.search)):
            path, text = _apply_insertion(texts, edit, line_offsets[edit.path])
        elif edit.path and edit.path not in old_files and edit.path not in changed_files:
            raise _build_unknown_path_error(edit.path, old_files)
        else:
            path, text = apply_replacement(texts, edit, line_offsets[edit.path])
        reject_placeholders(join_lines(edit.replace), texts[path])
        changed_files[path] = text
        line_offsets[edit.path] += len(edit.replace) - len(edit.search)
    return changed_files


def _apply_insertion(texts: dict[str, str], edit: ReplaceEdit, line_offset: int) -> tuple[str, str]:
    """Apply an edit with empty search lines: fill a new or empty file, or insert at a diff's line number."""
    if len(texts) == 1:
        [(path, text)] = texts.items()
        if not text.strip():
            return path, join_lines(edit.replace)
        lines = text.split("\n")
        if edit.line is not None and not edit.search and 0 <= (index := edit.line + line_offset) < len(lines):
            return path, "\n".join((*lines[:index], *edit.replace, *lines[index:]))
    raise EditError(
        "An edit has no lines to find, which only works for a new file whose path is given. To add code to "
        "a file that exists, put a neighbouring line in SEARCH and repeat it in REPLACE."
    )


def _build_unknown_path_error(path: str, files: Files) -> EditError:
    known_paths = ", ".join(list(files)[:20])
    return EditError(f"{path[:240]!r} is not one of the files that you may change. Those are: {known_paths}")


def _restore_line_endings(old: str, text: str) -> str:
    """Convert the LF `text` to the BOM, line endings and final newline convention of `old`."""
    text = text.removeprefix(_BOM)
    crlf_count = old.count("\r\n")
    if crlf_count and crlf_count == old.count("\n"):
        text = text.replace("\n", "\r\n")
    elif crlf_count:
        text = _restore_mixed_endings(
            old.removeprefix(_BOM), text, "\r\n" if 2 * crlf_count > old.count("\n") else "\n"
        )
    if old.removeprefix(_BOM) and not old.endswith("\n"):
        text = text[:-2] if crlf_count and text.endswith("\r\n") else text.removesuffix("\n")
    return _BOM + text if old.startswith(_BOM) else text


def _restore_mixed_endings(old: str, text: str, default_ending: str) -> str:
    """Restore the line ending of each line that is in `old`. New lines get `default_ending`."""
    *terminated_lines, last_line = old.split("\n")
    old_lines = [
        (line.removesuffix("\r"), "\r\n" if line.endswith("\r") else "\n") for line in terminated_lines
    ]
    old_lines += [(last_line, default_ending)] if last_line else []
    lines, tail = text.split("\n")[:-1], []
    while lines and old_lines and lines[-1] == old_lines[-1][0]:
        tail.append(lines.pop() + old_lines.pop()[1])
    endings: defaultdict[str, deque[str]] = defaultdict(deque)
    for line, ending in old_lines:
        endings[line].append(ending)
    return "".join(
        [line + (endings[line].popleft() if endings[line] else default_ending) for line in lines] + tail[::-1]
    )
