"""Detects files that must not be committed or shown to a model: secrets and tool artifacts."""

import posixpath
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatch, translate
from pathlib import Path

MAX_SCANNED_BYTES = 1 << 20
REDACTED = "REMOVED"
TOOL_ARTIFACT_PATTERNS = (
    "__pycache__", "*.py[co]", ".pytest_cache", ".hypothesis", ".mypy_cache", ".ruff_cache", ".coverage", ".tox",
    ".nox", "*.egg-info", ".venv", "node_modules", ".ipynb_checkpoints", ".DS_Store", "Thumbs.db", "*.swp",
)  # fmt: skip
_SECRET_NAMES = (
    ".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".git-credentials", "*.pem", "*.key",
    "*.p12", "*.pfx", "id_rsa", "id_ecdsa", "id_ed25519", "credentials", "credentials.json", "secrets.*",
)  # fmt: skip
_SECRET_NAME_PATTERN = re.compile("|".join(map(translate, _SECRET_NAMES)))
_SECRET_PATTERN = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----"
    r"|\b(?:sk-(?=[\w-]{0,200}[0-9A-Z])[\w-]{20,}|AIza[\w-]{30,}|AKIA[A-Z0-9]{16}\b|xox[abp]-[\w-]{20,}"
    r"|(?:gh[pousr]|gsk|hf)_[A-Za-z0-9]{30,}|github_pat_\w{30,})"
    r"|(?i:api[_-]?key|secret[_-]?key|(?:access|auth)[_-]?token|password)[\"'\]]{0,2}[ \t]*[:=][ \t]*"
    r"([\"'])(?P<literal>(?=[\w+/=.-]{0,200}\d)(?![A-Z0-9_]+\1)[\w+/=.-]{12,200})\1"
)


def is_tool_artifact(path: str) -> bool:
    return any(fnmatch(name, pattern) for name in path.split("/") for pattern in TOOL_ARTIFACT_PATTERNS)


def has_secret_name(path: str) -> bool:
    name = posixpath.basename(path).lower()
    is_exempt = name.endswith((".py", ".example", ".sample", ".md"))
    return not is_exempt and bool(_SECRET_NAME_PATTERN.match(name))


def remove_secret_files(files: Mapping[str, str]) -> dict[str, str]:
    return {path: text for path, text in files.items() if not has_secret_name(path)}


def find_secret_line(file: Path) -> int | None:
    """Return the number of the first line of `file` that appears to contain a secret, or None."""
    if file.is_symlink() or not file.is_file():
        return None
    with file.open("rb") as stream:
        text = stream.read(MAX_SCANNED_BYTES).decode("latin-1")
    return text.count("\n", 0, match.start()) + 1 if (match := _SECRET_PATTERN.search(text)) else None


def redact_secrets(text: str, is_exempt: Callable[[str], bool] = lambda _: False) -> str:
    def redact_match(match: re.Match[str]) -> str:
        secret = match["literal"] or match[0]
        return match[0] if is_exempt(secret) else match[0].replace(secret, REDACTED)

    return _SECRET_PATTERN.sub(redact_match, text)
