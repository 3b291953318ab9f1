"""Detects elisions: lines that a model writes in place of code that it means to keep."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from .errors import EditError

MAX_PLACEHOLDER_CHARS = 300

_COMMENT = r"(?:#|//|/\*|<!--|--|;|%)"
_CODE = r"(?:code|file|function|method|class|classe|import|implementation|line|logic|body|helper|test)s?"
_SAME = r"(?:unchanged|omitted|the same|as before|as is|as above)"
_DOTS = r"(?:\.\.\.|\u2026)"
_OMISSION = rf"(?:rest|existing|remaining|previous|other|original|same|{_SAME})\b"
_PLACEHOLDER_COMMENTS = (
    rf"[(\[]?{_DOTS}(?:\W*+$|.*(?:\b{_OMISSION}|{_DOTS}))",
    rf"\W*+(?:(?:keep|the|all) )*+(?:rest|remainder) of (?:\w++ ){{0,2}}{_CODE}(?:\W*+$|.*(?:{_SAME}|here))",
    rf"\W*+(?:\w++ ){{0,3}}(?:{_CODE}|rest|else|\w++\(\)) \(?(?:(?:is|are|remains?|stays?|kept) )?{_SAME}"
    r"(?:\W*+$| for brevity| below| above)",
    rf"\W*+(?:unchanged|same as before|same as above|(?:keep )?(?:existing|unchanged) {_CODE})\W*+$",
    rf"\W*+(?:(?:your|the|existing|original) )*+{_CODE} (?:goes )?here\W*+$",
)
_PLACEHOLDER = re.compile(
    rf"\s*+(?:(?:pass|\.\.\.)\s*+)?{_COMMENT}\s*+(?:{'|'.join(_PLACEHOLDER_COMMENTS)})"
    rf"|\s*+[(\[<]?{_DOTS} ?\(?(?:the )?{_OMISSION}"
)
_PLACEHOLDER_KEYWORDS = (
    "...", "\u2026", "unchanged", "omitted", "same", "as before", "as is", "as above", "rest of", "here",
    "existing", "remainder",
)  # fmt: skip

_ELLIPSIS = r"(?:\.{3,}+|[\u2026\u22ef]++|[\u3002\u00b7\u30fb]{3,}+|\. \. \.)"
_COMMENT_LINE = re.compile(
    r"(?:(?:pass|\.\.\.)\s*+)?"
    r"(?:#(?![\[!]|(?:include|define|undef|if|ifn?def|else|elif|endif|pragma)\b)#*+|//++|\{?/\*++|\(\*|<!--"
    r"|(?:--|;++|%++|!)(?=[\s.\u2026]))"
    r"\s*+(.*?)(?:\*/\}?|\*\)|-->)?"
)
_LEADING_ELLIPSIS = re.compile(rf"[(\[<\uff08\u3010]?{_ELLIPSIS}")
_TRAILING_ELLIPSIS = re.compile(rf"{_ELLIPSIS}[)\]>\uff09\u3011]?$")
_BRACKETED = re.compile(r"[(\[<\uff08\u3010][^()\[\]]+[)\]>\uff09\u3011]")
_ELLIPSIS_LINE = re.compile(rf"{_LEADING_ELLIPSIS.pattern}(?:[^\w,]*+$|[ (\uff08]|[^\x00-\x7f])")
_ELIDED_BODY = re.compile(rf"(?::\s*+{_ELLIPSIS}(?:\s*+#.*)?|\{{\s*+(?:/\*[^*]*+\*/|{_ELLIPSIS})\s*+\}};?)$")
_FUNCTION_HEADER = re.compile(r"(?:\w++ )*?(?:def|fn|func|function) .*[:{]")
_BOUND_NAME = re.compile(r"\b(?:def|class|fn|func|function) (\w++)|^(?:(?:let|mut|const|var) )*+(\w++) :?= ")
# Evidence for a comment without an ellipsis: "unchanged" or "omitted", and "code", in common languages.
_UNCHANGED_WORD = re.compile(
    r"不[变變]|省略|同上|原[样樣]|変更なし|そのまま|同じ|생략|동일|그대로|без изменени|без змін|не меня"
    r"|sin cambios|sem altera|inalterad|(?:permanece|sigue|queda) igual|inchang|unverändert|wie zuvor|invariat"
    r"|ongewijzigd|bez zmian|değişmedi|aynı kal|không đổi|giữ nguyên|tidak berubah|تغيير|अपरिवर्तित"  # noqa: RUF001
    r"|unchanged|omitted"
)
_CODE_WORD = re.compile(
    r"代[码碼]|其[余餘]|コード|残り|코드|나머지|код|остальн|\b(?:c[oó]d(?:e|igo|ice)|kod)"
)


class _Hunk(NamedTuple):
    """The new lines between two lines that occur once in both versions of a file."""

    indices: range
    removed_count: int  # lines of code that were here and are nowhere in the new version
    added_count: int  # lines of code that are new


def reject_placeholders(text: str, old: str) -> None:
    """Raise EditError if a line of `text` that `old` lacks has the wording of an English placeholder."""
    lowered = text.lower()
    if not (keywords := [keyword for keyword in _PLACEHOLDER_KEYWORDS if keyword in lowered]):
        return
    old_lines = {line.strip() for line in old.split("\n")}
    for previous, line in pairwise(["", *map(str.strip, text.split("\n"))]):
        if line in old_lines or not any(keyword in line.lower() for keyword in keywords):
            continue
        is_new_stub = previous not in old_lines and previous.endswith((":", '"""'))
        is_bare_ellipsis = bool(old) and line in ("...", "\u2026") and not is_new_stub
        if is_bare_ellipsis or _PLACEHOLDER.match(line[:MAX_PLACEHOLDER_CHARS].lower()):
            raise _build_error(line)


def reject_elisions(text: str, old: str) -> None:
    """Raise EditError if a new line of the whole file `text` replaces code of `old` and has an elision's shape."""
    old_lines, lines = _split_lines(old), _split_lines(text)
    old_counts, counts = Counter(old_lines), Counter(lines)
    added, removed = counts - old_counts, old_counts - counts
    removed_headers = {
        line for line, following in pairwise(old_lines) if line in removed and _is_code(following)
    }
    suspects = {line for line in added if _is_suspect(line, removed_headers)}
    if not suspects:
        return
    has_undefined_name = _has_undefined_name(removed, lines)
    empty_body_indices = _find_empty_bodies(text, set(old_lines))
    for hunk in _find_hunks(old_lines, lines, removed, added):
        if not hunk.removed_count:
            continue
        continues_comment = False
        for index in hunk.indices:
            if (line := lines[index]) not in suspects:
                continue
            breaks_program = has_undefined_name or index in empty_body_indices
            if _is_elision(line, hunk, breaks_program=breaks_program, continues_comment=continues_comment):
                raise _build_error(line)
            continues_comment = bool(_TRAILING_ELLIPSIS.search(line))


def _is_elision(line: str, hunk: _Hunk, *, breaks_program: bool, continues_comment: bool) -> bool:
    is_shorter = hunk.removed_count > hunk.added_count
    comment = _parse_comment(line)
    if comment is None:
        return hunk.removed_count > 1 if _ELIDED_BODY.search(line) else is_shorter
    if line.startswith("...") or (_LEADING_ELLIPSIS.match(comment) and not continues_comment):
        return is_shorter or hunk.removed_count > 1
    says_unchanged = bool(_UNCHANGED_WORD.search(comment.lower()))
    if hunk.added_count:  # The comment may describe the new code.
        return is_shorter and says_unchanged and bool(_CODE_WORD.search(comment.lower()))
    has_elision_shape = _TRAILING_ELLIPSIS.search(comment) or _BRACKETED.fullmatch(comment)
    return bool(has_elision_shape) or says_unchanged or breaks_program


def _split_lines(text: str) -> list[str]:
    return [*filter(None, map(str.strip, text.split("\n")))]


def _parse_comment(line: str) -> str | None:
    """Return the comment's text, or None if `line` has code other than `pass` or `...`."""
    match = _COMMENT_LINE.fullmatch(line)
    return match[1].strip() if match else None


def _is_code(line: str) -> bool:
    return line != "pass" and not _ELLIPSIS_LINE.match(line) and _parse_comment(line) is None


def _is_suspect(line: str, removed_headers: set[str]) -> bool:
    if len(line) > MAX_PLACEHOLDER_CHARS or line == "pass":
        return False
    body = _ELIDED_BODY.search(line)
    return not _is_code(line) or bool(body and line[: body.start() + 1] in removed_headers)


def _find_hunks(
    old_lines: list[str], lines: list[str], removed: Counter[str], added: Counter[str]
) -> Iterator[_Hunk]:
    """Align the versions on their unique lines, in linear time."""
    old_counts, counts = Counter(old_lines), Counter(lines)
    old_indices = {
        line: index for index, line in enumerate(old_lines) if old_counts[line] == 1 == counts[line]
    }
    anchors = [(index, old_indices[line]) for index, line in enumerate(lines) if line in old_indices]
    removed_before = [0, *accumulate(line in removed and _is_code(line) for line in old_lines)]
    for (start, old_start), (end, old_end) in pairwise([(-1, -1), *anchors, (len(lines), len(old_lines))]):
        indices = range(start + 1, end)
        added_count = sum(lines[index] in added and _is_code(lines[index]) for index in indices)
        yield _Hunk(indices, max(removed_before[old_end] - removed_before[old_start + 1], 0), added_count)


def _has_undefined_name(removed: Counter[str], lines: list[str]) -> bool:
    """Return whether `lines` use a name that only the `removed` lines defined."""
    code_lines = [line for line in lines if _is_code(line)]
    removed_names, kept_names = (
        {"".join(groups) for line in version for groups in _BOUND_NAME.findall(line)}
        for version in (filter(_is_code, removed), code_lines)
    )
    code = re.sub(r"\"[^\"\n]*+\"|'[^'\n]*+'|#.*", "", "\n".join(code_lines))
    declarations = " ".join(re.findall(r"\b(?:def|fn|func|function|for|import|lambda|as) .*", code))
    used_names = set(re.findall(r"(?<![\w.])\w++(?!=)", code)) - set(re.findall(r"\w+", declarations))
    return not used_names.isdisjoint(removed_names - kept_names)


def _find_empty_bodies(text: str, old_lines: set[str]) -> set[int]:
    """Return the indices, among non-blank lines, of the comments in existing functions that have no code left."""
    indices: set[int] = set()
    header_indent, body = None, list[int]()
    for index, line in enumerate([*(line for line in text.split("\n") if line.strip()), "end"]):
        indent, content = len(line) - len(line.lstrip()), line.strip()
        if not _is_code(content):
            body.append(index)
            continue
        if header_indent is not None and indent <= header_indent:
            indices.update(body)
        is_header = content in old_lines and _FUNCTION_HEADER.fullmatch(content[:MAX_PLACEHOLDER_CHARS])
        header_indent, body = indent if is_header else None, []
    return indices


def _build_error(line: str) -> EditError:
    return EditError(
        f"The line {line[:100]!r} stands for code that was left out. Write all the code out, or change only "
        "some lines with a SEARCH/REPLACE block. To delete code, leave no comment in its position."
    )
