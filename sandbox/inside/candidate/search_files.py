"""The program behind `search_code`. It runs in a container, because a regular expression may never finish.

It reads its parameters as JSON from standard input.
"""

from __future__ import annotations

import json
import os
import re
import sys

MAX_LINE_CHARACTERS = 240
MAX_FILE_BYTES = 8 << 20
MAX_COUNTED_FILES = 20


def print_matches(pattern: str, paths: list[str], context_lines: int, max_characters: int) -> None:
    """Print matches as grep does, up to `max_characters`, and then count the rest."""
    expression, omitted_counts, has_match = re.compile(pattern), dict[str, int](), False
    for path in paths:
        lines, printed_end = _read_lines(path), 0
        matches = {index: match for index, line in enumerate(lines) if (match := expression.search(line))}
        for index in matches:
            has_match = True
            start, end = max(index - context_lines, printed_end), min(index + context_lines + 1, len(lines))
            block = "--\n" if context_lines and (start > printed_end or not printed_end) else ""
            block += "".join(_format_line(path, i, lines[i], matches.get(i)) for i in range(start, end))
            if (max_characters := max_characters - len(block)) < 0:
                omitted_counts[path] = omitted_counts.get(path, 0) + 1
            else:
                print(block, end="")
                printed_end = end
    if omitted_counts:
        counts = [f"{path} ({count})" for path, count in omitted_counts.items()][:MAX_COUNTED_FILES]
        print(f"[{sum(omitted_counts.values()):,} more matches are not shown, in: {', '.join(counts)}]")
    if not has_match:
        print(f"No line matches, in {len(paths):,} files.")


def _read_lines(path: str) -> list[str]:
    """Return no lines for a link, a binary file or one over `MAX_FILE_BYTES`."""
    if os.path.islink(path) or os.path.getsize(path) > MAX_FILE_BYTES:
        return []
    with open(path, encoding="utf-8", errors="replace", newline="") as stream:
        text = stream.read().replace("\r\n", "\n")
    return [] if "\0" in text else text.removesuffix("\n").split("\n")


def _format_line(path: str, index: int, line: str, match: re.Match[str] | None) -> str:
    offset = max(match.start() - 40, 0) if match and len(line) > MAX_LINE_CHARACTERS else 0
    separator = ":" if match else "-"
    return f"{path}{separator}{index + 1}{separator}{line[offset : offset + MAX_LINE_CHARACTERS]}\n"


if __name__ == "__main__":
    try:
        print_matches(**json.load(sys.stdin))
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"`pattern` is not a valid Python regular expression: {error}")
