"""The secret from which all holdout cases are derived."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from ..errors import UsageError
from ..git.repository import sync_paths
from ..names import STATE, create_state_directory

SECRET_SIZE = 64  # hexadecimal digits


def load_holdout_secret(root: Path) -> bytes:
    """Return the secret, creating it on first use. Raise UsageError if it is too short to be unguessable."""
    path = root / STATE / "secret"
    if not path.exists():
        create_state_directory(root)
        _create_secret(path)
    secret = path.read_bytes()
    if len(secret.strip(b"\0 \t\r\n")) < SECRET_SIZE:
        raise UsageError(
            f"The holdout secret {path} is empty or shorter than {SECRET_SIZE} characters, so a candidate could "
            "guess the holdout. Restore it from a backup, or delete it to get a new one; recorded trials "
            "cannot be replayed with a new one."
        )
    return secret


def _create_secret(path: Path) -> None:
    """Flush the secret, then hard-link it to `path`, so that creation is atomic under concurrency and power failure."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix="secret.") as temporary_file:
        temporary_file.write(secrets.token_hex(SECRET_SIZE // 2))
        temporary_file.flush()
        os.fsync(temporary_file)
        with suppress(FileExistsError):
            path.hardlink_to(temporary_file.name)
    sync_paths(path.parent.parent, [path.parent.name])
