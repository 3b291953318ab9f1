"""The exit statuses, and the mapping from exceptions to them."""

import sqlite3

from ..kernel.errors import HoldoutDirectoryError, HostError, HostIOError, UsageError
from ..sandbox.errors import ImageError, SandboxError
from .llm.providers.errors import ModelError

DONE, CHECK_FAILED, USAGE, FAULT, INTERRUPTED = 0, 1, 2, 3, 130
EXPECTED_ERRORS = (UsageError, ImageError, SandboxError, ModelError, HostError, OSError, sqlite3.Error)


def describe_error(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the message for an expected error."""
    if isinstance(error, UsageError | ImageError):
        return USAGE, str(error)
    if isinstance(error, sqlite3.Error):
        return FAULT, f"The ledger failed: {error}."
    if isinstance(error, OSError):
        return FAULT, f"The host failed: {error}."
    return FAULT, str(error)


def may_name_holdout_file(error: BaseException) -> bool:
    return isinstance(error, OSError | HostIOError | HoldoutDirectoryError)
