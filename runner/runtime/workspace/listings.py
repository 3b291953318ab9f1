"""Formats files and directories for a model, within a limit on characters."""

from collections import Counter
from collections.abc import Sequence

from ...common.pluralization import format_count
from .files import Workspace, WorkspaceError

MAX_LINE_CHARACTERS = 2000
SIZE_CHARACTERS = 16  # a typical length of the size after a path


def format_file_listing(workspace: Workspace, paths: Sequence[str], max_characters: int) -> str:
    """List editable and read-only `paths`. Where they do not fit, deep directories become file counts."""
    editable_paths = [path for path in paths if path in workspace.files]
    fixed_paths = [path for path in paths if path not in workspace.files]
    editable = _format_paths(workspace, editable_paths, max_characters * (3 if fixed_paths else 4) // 4)
    fixed = _format_paths(workspace, fixed_paths, max_characters - len(editable))
    sections = [("Editable", editable), ("Read-only", fixed)]
    return "\n\n".join(f"{heading}:\n{text}" for heading, text in sections if text) or "There are no files."


def format_numbered_lines(text: str, start_line: int, end_line: int | None, max_characters: int) -> str:
    """Return the lines from `start_line` to `end_line` that fit, and say where to continue."""
    if not text:
        return "[The file is empty.]"
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    last_line = min(end_line or len(lines), len(lines))
    if start_line > last_line:
        raise WorkspaceError(
            f"start_line={start_line} is after end_line, or after the file's last line ({len(lines)})."
        )
    rows: list[str] = []
    for number in range(start_line, last_line + 1):
        line = lines[number - 1]
        cut_count = len(line) - MAX_LINE_CHARACTERS
        marker = f" [... {cut_count:,} characters cut]" if cut_count > 0 else ""
        row = f"{number}\t{line[:MAX_LINE_CHARACTERS]}{marker}"
        if (max_characters := max_characters - len(row) - 1) < 0 and rows:
            break
        rows.append(row)
    if (next_line := start_line + len(rows)) <= len(lines):
        rows.append(f"[The file has {len(lines):,} lines. Continue with start_line={next_line}.]")
    return "\n".join(rows)


def _format_paths(workspace: Workspace, paths: Sequence[str], max_characters: int) -> str:
    counts = Counter(_truncate_path(path, 1) for path in paths)
    for depth in range(2, max((path.count("/") for path in paths), default=0) + 2):
        deeper_counts = Counter(_truncate_path(path, depth) for path in paths)
        if len(counts) > 1 and sum(len(name) + SIZE_CHARACTERS for name in deeper_counts) > max_characters:
            break
        counts = deeper_counts
    lines: list[str] = []
    for name, count in counts.items():
        size = format_count(count, "file") if name.endswith("/") else f"{workspace.get_size(name):,} bytes"
        line = f"{name} ({size})"
        if (max_characters := max_characters - len(line) - 1) < 0:
            lines.append(f"[{len(counts) - len(lines):,} more entries. Narrow `path` to list them.]")
            break
        lines.append(line)
    return "\n".join(lines)


def _truncate_path(path: str, depth: int) -> str:
    """Return `path`, or its directory at `depth` with a trailing slash if it lies deeper."""
    names = path.split("/")
    return path if len(names) <= depth else f"{'/'.join(names[:depth])}/"
