"""Formats text and numbers for people. Whatever a model or a candidate wrote stays text."""

import re

# Control characters but tab and newline, the marks that reorder text, and what cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def format_number(value: float | None, digits: int = 6) -> str:
    return "none" if value is None else f"{value + 0.0:.{digits}g}"


def format_ratio(ratio: float) -> str:
    """Format the initial program's run time divided by another's."""
    return f"{1 / ratio:.2f}x slower" if ratio < 0.995 else f"{ratio:.2f}x faster"


def format_score(score: float | None, is_speedup: bool, digits: int = 6) -> str:
    return format_ratio(score) if score and is_speedup else format_number(score, digits)


def format_spending(usd: float | None, upper_bound_usd: float | None) -> str:
    """Format the confirmed cost, and its upper bound if calls in flight or unconfirmed calls raise it."""
    confirmed, upper_bound = format_dollars(usd), format_dollars(upper_bound_usd)
    return confirmed if confirmed == upper_bound else f"{confirmed} (at most {upper_bound})"


def format_dollars(usd: float | None) -> str:
    return "unknown" if usd is None else f"${usd:.2f}" if usd >= 0.1 or not usd else f"${usd:.4f}"
