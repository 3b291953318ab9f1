"""Classifies the delimiters that chat templates put around reasoning and answers.

A delimiter is a short name between brackets of any style. A slash, a trailing bar or the word "end" makes it
a closing one. Its name, without those, pairs it with its opening one and determines its role.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

# Arrows, mathematical and geometric symbols, CJK brackets and guillemets. Quotation marks are excluded.
_SYMBOL = r"[\u00ab\u00bb\u2039\u203a\u2190-\u2bff\u3008-\u300b\u3010\u3011\u3014-\u301b\uff1c\uff1e]"
_BAR = r"[|\uff5c]"
_DELIMITER = re.compile(
    rf"(?=[<\[{_SYMBOL[1:]})(?:"  # tests the first character once, which makes a search several times faster
    r"(?:<\|start\|>assistant)?<\|channel\|>(?P<channel>\w{1,20}+)(?:[^\n]{0,60}?<\|message\|>)?"
    rf"|(?P<left><{{1,3}}+/?{_BAR}?|\[{{1,2}}+|{_SYMBOL})(?P<slash>/?)"
    r"(?P<name>[^\W\d][\w:\u2581-]{0,40}+(?: [^\W\d]{1,12}+(?![=\w])){0,3}+)(?P<attributes> \w++=[^<>\n]{0,200}+)?"
    rf"(?P<right>{_BAR}?>{{1,3}}+|\]{{1,2}}+(?!\()|{_SYMBOL}))"
)
_REASONING_NAME = re.compile(
    r"think|thought|reasoning|reflection|scratch|analysis|monologue|deliberat|^cot$|^channel$|思考|思维|推理"
)
_ANSWER_NAME = re.compile(r"(?:final ?)?(?:answer|response|solution|output|content|text)|final")
_CONTAINER_NAME = re.compile(r"(?:code|edit|file|patch|diff|change|summary|explanation|example|usage)s?")
_POSITION_WORDS = frozenset(("begin", "start", "end", "of"))

# Templates and command-line clients whose delimiters have no brackets: gpt-oss without its special tokens,
# Granite, and `ollama run`. Each entry is the reply's prefix and the text that ends the reasoning.
UNBRACKETED_DELIMITERS = (
    (re.compile(r"analysis(?=[A-Z])|analysis(?=(?s:.*)assistantfinal)"), "assistantfinal"),
    (re.compile(r"Here is my thought process:"), "Here is my response:"),
    (re.compile(r"Thinking\.\.\.\n(?=(?s:.*)done thinking\.)"), "...done thinking."),
)


class Role(Enum):
    REASONING = auto()
    ANSWER = auto()
    CONTAINER = auto()  # markup around one part of an answer
    UNKNOWN = auto()


class Delimiter(NamedTuple):
    start: int
    end: int
    name: str
    role: Role
    is_closing: bool
    is_special_token: bool  # its brackets do not occur in prose, markup or code


def find_delimiters(text: str) -> Iterator[Delimiter]:
    """Yield the delimiters in `text`, in order."""
    for match in _DELIMITER.finditer(text):
        if channel := match["channel"]:  # gpt-oss names the channel after the token, and never closes it.
            role = Role.ANSWER if channel == "final" else Role.REASONING
            yield Delimiter(*match.span(), "channel", role, False, True)
            continue
        left, right = match["left"], match["right"]
        words = re.split(r"[ _:\u2581-]+", match["name"].lower())
        has_bar = bool(re.search(_BAR, left))
        is_closing = "/" in left + match["slash"] or "end" in words or (right[0] == "|" and not has_bar)
        name = " ".join(word for word in words if word not in _POSITION_WORDS)
        is_special_token = has_bar or right[0] not in ">]"
        if left[0] == "[":
            if not (is_closing or match["name"].isupper() or words[0] in _POSITION_WORDS or name == "think"):
                continue  # an index or a link label
            is_special_token = name == "think" or (len(words) > 1 and words[0] in _POSITION_WORDS)
        role = Role.CONTAINER if name == "channel" and not is_special_token else classify_name(name)
        yield Delimiter(*match.span(), name, role, is_closing, is_special_token)


def starts_with_delimiter(text: str) -> bool:
    """Return whether an opening delimiter is the first thing in `text`."""
    first = next(find_delimiters(text.lstrip()), None)
    return first is not None and first.start == 0 and not first.is_closing


def classify_name(name: str) -> Role:
    """Return the role that a delimiter's lower-case `name` indicates."""
    if _REASONING_NAME.search(name):
        return Role.REASONING
    if _ANSWER_NAME.fullmatch(name):
        return Role.ANSWER
    return Role.CONTAINER if _CONTAINER_NAME.fullmatch(name) else Role.UNKNOWN
