"""The files of a workspace. Edits stay in memory, so no path that a model chose is ever opened on the host."""

import base64
import json
import os
import posixpath
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from ....kernel.experiment.task import CandidateSide
from ....kernel.experiment.write_boundary import MAX_PATH_BYTES, BoundaryError
from ....kernel.file_trees import Files, compute_file_changes
from ....sandbox.inside.candidate.command_job import MAX_SCRATCH_BYTES, MAX_SCRATCH_FILES, SCRATCH_DIRECTORY
from ....sandbox.inside.candidate.search_files import MAX_FILE_BYTES
from .secret_files import list_readable_paths

PROJECT_DIRECTORY = "/work"
MAX_SUGGESTED_PATHS = 5


class WorkspaceError(Exception):
    """A tool call cannot be carried out. The message is for the model."""


class Workspace:
    """The editable files, the fixed files that a model may read, and the agent's scratch files.

    `check_edit(before, after)` raises BoundaryError for a forbidden change.
    """

    def __init__(self, side: CandidateSide, files: Files, check_edit: Callable[[Files, Files], None]) -> None:
        self.side, self.initial_files, self.files = side, files, files
        self.scratch_files: Mapping[str, str] = {}  # base64 contents, by name in `SCRATCH_DIRECTORY`
        self._check_edit, self._fixed_paths = check_edit, dict.fromkeys(list_readable_paths(side))
        self._recorded_state = self._get_state()

    @property
    def is_changed(self) -> bool:
        return self.files != self.initial_files

    def select_paths(self, pattern: str) -> list[str]:
        """Return the paths that `pattern` names as a file, a directory or a glob. Editable ones come first."""
        pattern = normalize_path(pattern)
        globs = ("*",) if pattern == "." else (pattern, f"{pattern}/*", pattern.replace("**/", ""))
        paths = [
            path
            for path in (*sorted(self.files), *self._fixed_paths)
            if path == pattern or any(fnmatchcase(path, glob) for glob in globs)
        ]
        if not paths and pattern != ".":
            raise self._build_unknown_path_error(pattern)
        return paths

    def get_size(self, path: str) -> int:
        """Return the size in bytes of a path that `select_paths` returned."""
        if path in self.files:
            return len(self.files[path].encode())
        return (self.side.staging_directory / "source" / path).lstat().st_size

    def read_text(self, path: str) -> str:
        path = normalize_path(path)
        if path in self.files:
            return self.files[path]
        if (name := get_scratch_name(path)) in self.scratch_files:
            return _decode_text(path, base64.b64decode(self.scratch_files[name]))
        if path not in self._fixed_paths:
            raise self._build_unknown_path_error(path)
        file = self.side.staging_directory / "source" / path
        if file.is_symlink():
            raise WorkspaceError(f"{path} is a symbolic link to {os.readlink(file)!r}, and is not followed.")
        if self.get_size(path) > MAX_FILE_BYTES:
            raise WorkspaceError(f"{path} has over {MAX_FILE_BYTES:,} bytes. Read it with run_command.")
        return _decode_text(path, file.read_bytes())

    def write_text(self, path: str, text: str | None) -> None:
        """Create or replace a file, or delete it if `text` is None."""
        path = normalize_path(path)
        if name := get_scratch_name(path):
            content = None if text is None else base64.b64encode(text.encode(errors="replace")).decode()
            self.set_scratch_files(apply_changes(self.scratch_files, {name: content}))
        elif text is None and path in self._fixed_paths:
            raise WorkspaceError(f"{path} is read-only.")
        else:
            self.set_files(apply_changes(self.files, {path: text}))

    def set_files(self, files: Files) -> None:
        try:
            self._check_edit(self.initial_files, files)
        except BoundaryError as error:
            raise WorkspaceError(f"{error}. Nothing was changed.") from None
        self.files = files

    def set_scratch_files(self, scratch_files: Mapping[str, str]) -> None:
        # Base64 has four characters for three bytes, and pads each file to a multiple of three bytes.
        size = sum(len(content) // 4 * 3 - 2 for content in scratch_files.values())
        if len(scratch_files) > MAX_SCRATCH_FILES or size > MAX_SCRATCH_BYTES:
            raise WorkspaceError(
                f"{SCRATCH_DIRECTORY} keeps at most {MAX_SCRATCH_FILES} files and {MAX_SCRATCH_BYTES:,} bytes."
            )
        self.scratch_files = scratch_files

    def take_state_change(self) -> str:
        """Return the changes since the last call as JSON, or "" if there are none."""
        previous_state, self._recorded_state = self._recorded_state, self._get_state()
        changes = {
            key: compute_file_changes(previous_state[key], files)
            for key, files in self._recorded_state.items()
            if files != previous_state[key]
        }
        return json.dumps(changes) if changes else ""

    def restore_state(self, state_change: str) -> None:
        """Apply a value of `take_state_change`."""
        changes = json.loads(state_change)
        self.files = apply_changes(self.files, changes.get("files", {}))
        self.scratch_files = apply_changes(self.scratch_files, changes.get("scratch_files", {}))
        self._recorded_state = self._get_state()

    def _get_state(self) -> dict[str, Files]:
        return {"files": self.files, "scratch_files": self.scratch_files}

    def _build_unknown_path_error(self, path: str) -> WorkspaceError:
        """The message is the same for a hidden file and for one that does not exist."""
        paths = [*self.files, *self._fixed_paths]
        if any(other.startswith(f"{path}/") for other in paths):
            return WorkspaceError(f"{path} is a directory. list_files shows what it holds.")
        similar = [other for other in paths if posixpath.basename(other) == posixpath.basename(path)]
        advice = (
            f"Similar paths: {', '.join(similar[:MAX_SUGGESTED_PATHS])}" if similar else "See list_files."
        )
        return WorkspaceError(f"The workspace has no {path!r}. {advice}")


def read_file_changes(state_change: str) -> dict[str, str | None]:
    """Return the changes to the project's files in a value of `Workspace.take_state_change`."""
    return dict(json.loads(state_change or "{}").get("files", {}))


def normalize_path(path: str) -> str:
    """Return `path` relative to the project, if it lies in it."""
    if len(path) > 4 * MAX_PATH_BYTES:
        raise WorkspaceError(f"`path` has more than {4 * MAX_PATH_BYTES} characters.")
    path = posixpath.normpath(path)
    return "." if path == PROJECT_DIRECTORY else path.removeprefix(f"{PROJECT_DIRECTORY}/")


def get_scratch_name(path: str) -> str:
    """Return the file name if the normalized `path` is a valid one directly in `SCRATCH_DIRECTORY`, or ""."""
    directory, name = posixpath.split(path)
    is_valid = name not in (".", "..") and name.isprintable() and len(name.encode()) <= MAX_PATH_BYTES
    return name if directory == SCRATCH_DIRECTORY and is_valid else ""


def apply_changes(files: Files, changes: Mapping[str, str | None]) -> Files:
    return {path: text for path, text in {**files, **changes}.items() if text is not None}


def _decode_text(path: str, data: bytes) -> str:
    if b"\0" in data:
        raise WorkspaceError(f"{path} is a binary file of {len(data):,} bytes.")
    return data.decode(errors="replace")
