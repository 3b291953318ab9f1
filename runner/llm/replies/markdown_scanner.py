"""Splits a reply into prose, fenced code and SEARCH/REPLACE blocks, and removes its reasoning.

This is a single pass, because each construct can quote the others: a fence inside a SEARCH block, a reasoning
tag inside a fence and a fence inside reasoning are literal text. An unclosed construct is an error.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ...common.source_lines import find_open_quote
from .delimiters import Role, classify_name, find_delimiters
from .errors import EditError
from .reasoning import ReasoningFilter, has_reasoning_delimiter, remove_unbracketed_reasoning

MAX_REPLY_CHARS = 2_000_000

_FENCE = re.compile(r"([ \t]*+(?:(?:[-*]|\d++\.) )?)(`{3,}+|~{3,}+)([^`]*+)$")
_TRAILING_FENCE = re.compile(r"(?<=[:.] )```[\w+]*+$")
_SEARCH = re.compile(r"([ \t]*+)(?:<{4,9}|-{7}) ?(?:SEARCH|ORIGINAL)\b>?(.*)", re.IGNORECASE)
_DIVIDER = re.compile(r"[ \t]*+={4,9}\s*+$")
_REPLACE = re.compile(r"[ \t]*+(?:>{4,9}|\+{7}) ?(?:REPLACE|UPDATED)\b", re.IGNORECASE)
_FORMAT_HINT = (
    "Each edit needs the lines <<<<<<< SEARCH, ======= and >>>>>>> REPLACE, once each and in that order."
)


@dataclass(frozen=True, slots=True)
class CodeBlock:
    """A fenced block."""

    fence: str
    info: str
    lines: list[str]


@dataclass(frozen=True, slots=True)
class SearchReplaceBlock:
    """A SEARCH/REPLACE block. `info` is the text after its opening fence or its SEARCH marker."""

    info: str
    search: list[str]
    replace: list[str]


ReplyPart = str | CodeBlock | SearchReplaceBlock


@lru_cache(maxsize=4)  # a reply is read for its summary, and again for its edits
def scan_reply(reply: str) -> Sequence[ReplyPart]:
    """Return the parts of `reply` in order, with one part for each line of prose."""
    if len(reply) > MAX_REPLY_CHARS:
        raise EditError(f"The reply is longer than {MAX_REPLY_CHARS:,} characters. Send a smaller one.")
    return _Scanner(
        remove_unbracketed_reasoning(reply.removeprefix("\ufeff").replace("\r\n", "\n"))
    ).scan_parts()


class _Scanner:
    def __init__(self, reply: str) -> None:
        self._pending_lines = deque(reply.split("\n"))
        self._lines = self._consume_lines()
        self._parts: list[ReplyPart] = []
        self._reasoning = ReasoningFilter(reply)
        self._unknown_section_end: tuple[int, str] | None = None  # the part index and the closing tag
        self._is_in_hunk = False  # of a diff without a fence
        self._checked_part_count = 0

    def scan_parts(self) -> list[ReplyPart]:
        for raw_line in self._lines:
            if self._is_in_hunk and raw_line.startswith(("+", "-", " ")):
                _reject_reasoning_delimiters([raw_line])
                line = raw_line
            else:
                line = self._filter_line(raw_line)
                self._is_in_hunk = line.startswith("@@") or (self._is_in_hunk and not raw_line)
            if self._reasoning.is_inside_reasoning and not line:
                continue
            if fence := _FENCE.match(line):
                part_count = len(self._parts)
                self._read_fenced_block(len(fence[1]), fence[2], info := fence[3].strip())
                if info.isalpha() and classify_name(info.lower()) is Role.REASONING:
                    del self._parts[part_count:]
            elif search := _SEARCH.match(line):
                self._parts.append(self._read_search_replace(search, ""))
            elif trailing_fence := _TRAILING_FENCE.search(line):
                self._parts.append(line[: trailing_fence.start()])
                self._read_fenced_block(0, "```", trailing_fence[0][3:])
            elif _REPLACE.match(line):
                raise EditError(f"A REPLACE marker has no SEARCH before it. {_FORMAT_HINT}")
            else:
                self._parts.append(line)
        self._reasoning.check_closed()
        if self._unknown_section_end:
            index, tag = self._unknown_section_end
            if any(map(_is_payload, self._parts[index:])):
                raise EditError(
                    f"The reply has code before and after {tag}, so the first part may be a draft. "
                    "Send only the final answer, without tags."
                )
        return self._parts

    def _consume_lines(self) -> Iterator[str]:
        while self._pending_lines:
            yield self._pending_lines.popleft()

    def _filter_line(self, line: str) -> str:
        filtered = self._reasoning.filter_line(line)
        if filtered.discards_previous:
            self._parts.clear()
            self._unknown_section_end, self._checked_part_count = None, 0
        if filtered.closing_tag and not self._unknown_section_end:
            if any(map(_is_payload, self._parts[self._checked_part_count :])):
                self._unknown_section_end = len(self._parts), filtered.closing_tag
            self._checked_part_count = len(self._parts)
        return filtered.text

    def _requeue_delimiter(self, suffix: str) -> bool:
        """If the `suffix` of a block's last line starts with a delimiter, scan it as the next line."""
        first = next(find_delimiters(suffix), None)
        if first is None or first.start or not (first.is_closing or first.is_special_token):
            return False
        self._pending_lines.appendleft(suffix)
        return True

    def _read_fenced_block(self, indent: int, fence: str, info: str) -> None:
        """Read up to the closing fence, skipping the fences of nested blocks."""
        body: list[str] = []
        nesting_depth, quote, has_edits = 0, "", False
        is_python = info.lower().startswith("py") or not info
        for line in self._lines:
            if not quote and (search := _SEARCH.match(line)):
                _reject_reasoning_delimiters(body)
                self._parts.extend((*body, self._read_search_replace(search, info)))
                body, has_edits = [], True
                continue
            is_diff = info in ("diff", "patch") or (
                bool(body) and body[0].startswith(("--- ", "diff ", "@@"))
            )
            if fence in line and (is_diff or not quote) and (inner_fence := _FENCE.match(line)):
                max_extra_indent = 0 if is_diff else 3  # In a diff, a space before a fence makes it context.
                if not inner_fence[1].strip() and len(inner_fence[1]) <= indent + max_extra_indent:
                    if not nesting_depth and self._requeue_delimiter(line[inner_fence.end(2) :].strip()):
                        break
                    if inner_fence[3].strip():
                        nesting_depth += 1
                    elif nesting_depth:
                        nesting_depth -= 1
                    else:
                        break
            elif is_python and not is_diff and ('"""' in line or "'''" in line):
                quote = find_open_quote(line, quote)
            body.append(line)
        else:
            raise EditError(
                "A code fence, or a triple-quoted string inside it, is never closed, so the reply may be cut "
                "off. Send a smaller edit, and use four backticks around text that holds three."
            )
        if any(_REPLACE.match(line) for line in body if "<<<<" in line or ">>>>" in line) and (
            has_edits or not any(map(_SEARCH.match, body))
        ):
            raise EditError(f"A REPLACE marker has no SEARCH before it. {_FORMAT_HINT}")
        if has_edits:
            _reject_reasoning_delimiters(body)
        self._parts.extend(body if has_edits else [CodeBlock(fence, info, _dedent_lines(body, indent))])

    def _read_search_replace(self, opening: re.Match[str], info: str) -> SearchReplaceBlock:
        body: list[str] = []
        for line in self._lines:
            if marker := _REPLACE.match(line):
                suffix = line[marker.end() :].strip()
                if not self._requeue_delimiter(suffix):
                    _reject_reasoning_delimiters([suffix])
                break
            if _SEARCH.match(line):
                raise EditError(f"A SEARCH block starts before the last one has ended. {_FORMAT_HINT}")
            body.append(line)
        else:
            raise EditError(f"A SEARCH block is never closed, so the reply may be cut off. {_FORMAT_HINT}")
        dividers = [index for index, line in enumerate(body) if _DIVIDER.match(line)]
        if len(dividers) > 1:  # The others may underline headings.
            dividers = [index for index in dividers if body[index].rstrip() == opening[1] + "======="]
        if len(dividers) != 1:
            raise EditError(f"A SEARCH block has no single ======= line. {_FORMAT_HINT}")
        body = _dedent_lines(body, len(opening[1]))
        return SearchReplaceBlock(
            f"{info} {opening[2]}".strip(), body[: dividers[0]], body[dividers[0] + 1 :]
        )


def _is_payload(part: ReplyPart) -> bool:
    """Return whether `part` could be read as an edit or as a JSON object."""
    return not isinstance(part, str) or part.startswith(("@@", "DELETE ")) or '{"' in part or part == "{"


def _reject_reasoning_delimiters(lines: list[str]) -> None:
    if any(map(has_reasoning_delimiter, lines)):
        raise EditError(
            "A reasoning delimiter is inside an edit, so the edit may be a draft. Send only the final edits, "
            "each in its own closed code fence."
        )


def _dedent_lines(lines: list[str], indent: int) -> list[str]:
    """Remove the indentation of an enclosing list item, if all of `lines` have it."""
    if indent and not any(line[:indent].strip() for line in lines):
        return [line[indent:] for line in lines]
    return lines
