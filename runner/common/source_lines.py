"""Locates Python definitions by indentation, since only the sandbox may parse a candidate's code."""

import io
import re

_DEFINITION = re.compile(r"\s*+(?:async\s++)?(def|class)\s++(\w++)")
_LEXEME = re.compile(r"\\.|\"\"\"|'''|[\"'#]")


def split_source_lines(text: str) -> list[str]:
    """Split `text` as Python numbers its lines, and keep the line endings."""
    return io.StringIO(text, newline="").readlines()


def find_definitions(lines: list[str]) -> list[tuple[str, range]]:
    """Return each function's and class's dotted name and line indices, decorators included, in file order."""
    definitions: list[tuple[str, range]] = []
    open_definitions: list[tuple[int, int]] = []  # the indentation, and the index in `definitions`
    open_quote, decorator_start, code_end = "", None, 0

    def close_definitions(indentation: int) -> None:
        while open_definitions and open_definitions[-1][0] >= indentation:
            position = open_definitions.pop()[1]
            name, span = definitions[position]
            definitions[position] = name, range(span.start, code_end)

    for index, line in enumerate(lines):
        stripped = line.lstrip()
        if not open_quote and (not stripped or stripped[0] == "#"):
            continue
        if not open_quote and stripped[0] not in ")]}":
            indentation = len(line) - len(stripped)
            close_definitions(indentation)
            if match := _DEFINITION.match(line):
                prefix = f"{definitions[open_definitions[-1][1]][0]}." if open_definitions else ""
                open_definitions.append((indentation, len(definitions)))
                start = index if decorator_start is None else decorator_start
                definitions.append((prefix + match[2], range(start, index + 1)))
                decorator_start = None
            elif stripped[0] == "@" and decorator_start is None:
                decorator_start = index
        open_quote = find_open_quote(line, open_quote)
        code_end = index + 1
    close_definitions(0)
    return definitions


def find_open_quote(line: str, open_quote: str) -> str:
    """Return the triple quote that is open after `line`, given the one that is open before it."""
    for lexeme in _LEXEME.findall(line):
        if open_quote:
            open_quote = "" if lexeme.startswith(open_quote) else open_quote
        elif lexeme == "#":
            break
        elif lexeme[0] != "\\":
            open_quote = lexeme
    return open_quote if len(open_quote) == 3 else ""
