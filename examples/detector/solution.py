"""A rule for access logs. The seed counts suspicious characters, and weighs them all alike."""

from urllib.parse import unquote_plus


def is_malicious(line: str) -> bool:
    """Whether this request is an attack."""
    target = line.split()[2]
    text = unquote_plus(target)
    escapes = target.count("%")
    quotes = text.count("'")
    dots = text.count("..")
    slashes = text.count("/")
    angles = text.count("<") + text.count(">")
    brackets = text.count("(")
    separators = text.count(";") + text.count("|")
    dashes = text.count("--")
    markup = 1.0 * quotes + 1.0 * angles + 1.0 * brackets + 1.0 * dashes
    paths = 1.0 * dots + 1.0 * slashes + 1.0 * separators
    return markup + paths + 1.0 * escapes > 8.0
