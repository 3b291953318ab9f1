"""Keeps the project's key files, such as a tracked `.env`, away from a model.

The file tools and commands do not have them. The gates do, because a candidate or its tests may read them, so
their values are redacted from what a model is shown.
"""

import re
from pathlib import Path

from ....kernel.evaluation.lane_pool import LanePool
from ....kernel.experiment.task import CandidateSide
from ....kernel.file_trees import Files
from ....kernel.git.repository import Repo
from ....sandbox.cluster.remote import Cluster
from ...common.sensitive_files import MAX_SCANNED_BYTES, REDACTED, has_secret_name, redact_secrets
from ...config.settings import Settings

MIN_VALUE_CHARACTERS = 6  # a shorter value, such as a port or a flag, occurs in unrelated output
# The group of each pattern is a value that a program may print by itself.
_VALUE_PATTERNS = (
    re.compile(r"[=:](.*)"),  # everything after a name
    re.compile(r"[=:]\s*([^\s\"',]+)"),  # the same, without a comment
    re.compile(r"[=:]\s*\"([^\"]*)\""),
    re.compile(r"[=:]\s*'([^']*)'"),
    re.compile(r"://[^:/@\s]*:([^@\s]+)@"),  # the password of a URL
    re.compile(r"\bpassword\s+(\S+)"),  # as in .netrc
)


def list_readable_paths(side: CandidateSide) -> list[str]:
    """Return the fixed files that a model may read."""
    return [path for path in side.visible if not has_secret_name(path)]


def create_command_lanes(
    side: CandidateSide,
    settings: Settings,
    repo: Repo,
    run_directory: Path,
    lane_count: int,
    cluster: Cluster | None = None,
) -> LanePool:
    """Return lanes for a model's commands, which have no judge's container and no fixed key file."""
    return LanePool(
        side,
        side.create_candidate_lane_spec(),
        repo,
        run_directory,
        count=lane_count,
        fresh=settings.isolation == "fresh",
        cluster=cluster,
        visible=list_readable_paths(side),
    )


class SecretRedactor:
    def __init__(self, side: CandidateSide) -> None:
        paths = filter(has_secret_name, (*side.files, *side.project_test_files))
        values = {value for path in paths for value in _read_values(side.staging_directory / "source" / path)}
        self._values = sorted(values, key=lambda value: (-len(value), value))

    def redact_text(self, text: str, shown_files: Files) -> str:
        """Replace the key files' lines and values, and any text that looks like a key.

        Text that occurs in `shown_files` is kept, since the model has seen it and must match it in an edit.
        """

        def is_shown(value: str) -> bool:
            return any(value in content for content in shown_files.values())

        for value in self._values:
            if value in text and not is_shown(value):
                text = text.replace(value, REDACTED)
        return redact_secrets(text, is_shown)


def _read_values(file: Path) -> set[str]:
    if file.is_symlink():
        return set()
    with file.open("rb") as stream:
        lines = stream.read(MAX_SCANNED_BYTES).decode(errors="replace").replace("\0", "\n").splitlines()
    values = (value for line in lines for pattern in _VALUE_PATTERNS for value in pattern.findall(line))
    stripped_values = (value.strip(" \t\"',") for value in (*lines, *values))
    return {
        value
        for value in stripped_values
        if len(value) >= MIN_VALUE_CHARACTERS and any(map(str.isalnum, value))
    }
