"""Runs one of an agent's commands as a child of a job in the candidate's container.

The command has the job's user and can forge any reply, so the host validates each one and keeps the timeout.
"""

from __future__ import annotations

import base64
import contextlib
import os
import select
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

SCRATCH_DIRECTORY = "/tmp"
MAX_SCRATCH_FILES = 50
MAX_SCRATCH_BYTES = 1 << 20
POLL_SECONDS = 0.002
READ_BYTES = 1 << 20  # at least the capacity of a pipe
_SHELL_OPERATOR_CHARACTERS = frozenset("|&;<>")
_NO_SHELL_ADVICE = (
    "This container has no shell or shell tools. Run one program: for a script, use the command "
    "`python -` and pass the source as stdin."
)


class CommandProcess:
    def start_command(
        self,
        command: str | list[str],
        stdin: str,
        import_roots: list[str],
        scratch_files: dict[str, str],
        max_output_bytes: int,
    ) -> None:
        """Start a command line or an argument list. `scratch_files` maps file names to base64 contents."""
        import subprocess  # imported lazily: a job that screens a candidate needs neither module
        import tempfile

        for name, content in scratch_files.items():
            Path(SCRATCH_DIRECTORY, name).write_bytes(base64.b64decode(content))
            Path(SCRATCH_DIRECTORY, name).chmod(0o755)
        os.environ.update(
            PATH=f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}",
            PYTHONPATH=":".join(import_roots),
            PYTHONUNBUFFERED="1",  # a command that times out would otherwise lose its output
            PYTEST_ADDOPTS=f"--tb=short -o cache_dir={SCRATCH_DIRECTORY}/pytest-cache",
        )
        self._head, self._tail, self._output_size, self._half_size = b"", b"", 0, max_output_bytes // 2
        self._output_descriptor, output_writer = os.pipe()
        with tempfile.TemporaryFile() as stdin_file:
            stdin_file.write(stdin.encode(errors="replace"))
            stdin_file.seek(0)
            self._process = subprocess.Popen(
                _split_command(command) if isinstance(command, str) else command,
                stdin=stdin_file,
                stdout=output_writer,
                stderr=output_writer,
                start_new_session=True,
            )

    def wait_for_command(self, seconds: float) -> int | None:
        """Collect output for up to `seconds`. Return the exit code, or None if the command still runs."""
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            self._read_output(POLL_SECONDS)
        return self._process.returncode

    def finish_command(self) -> dict[str, Any]:
        """Kill the command's process group, and return its output and the scratch files."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._read_output(0)
        cut_size = self._output_size - len(self._head) - len(self._tail)
        marker = f"\n[... {cut_size:,} bytes cut ...]\n".encode() if cut_size else b""
        return {"output": (self._head + marker + self._tail).decode(errors="replace"), **_collect_scratch()}

    def _read_output(self, timeout: float) -> None:
        """Keep the start and the end of the output."""
        if select.select([self._output_descriptor], [], [], timeout)[0]:
            chunk = os.read(self._output_descriptor, READ_BYTES)
            self._output_size += len(chunk)
            head_size = self._half_size - len(self._head)
            self._head += chunk[:head_size]
            self._tail = (self._tail + chunk[head_size:])[-self._half_size :]


def _split_command(command: str) -> list[str]:
    if shell := shutil.which("bash") or shutil.which("sh"):
        return [shell, "-c", command]
    arguments = shlex.split(command)
    if not arguments or not shutil.which(arguments[0]):
        raise FileNotFoundError(f"there is no program {''.join(arguments[:1])!r}. {_NO_SHELL_ADVICE}")
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    for token in lexer:
        if token and _SHELL_OPERATOR_CHARACTERS.issuperset(token):
            raise ValueError(f"{token} is a shell operator. {_NO_SHELL_ADVICE}")
    return arguments


def _collect_scratch() -> dict[str, Any]:
    """Return the regular files in `SCRATCH_DIRECTORY` that fit the limits, smallest first."""
    entries = [entry for entry in os.scandir(SCRATCH_DIRECTORY) if entry.is_file(follow_symlinks=False)]
    kept_files: dict[str, str] = {}
    dropped_names, remaining_bytes = [], MAX_SCRATCH_BYTES
    for entry in sorted(entries, key=lambda entry: (entry.stat().st_size, entry.name)):
        remaining_bytes -= entry.stat().st_size
        if remaining_bytes < 0 or len(kept_files) == MAX_SCRATCH_FILES or not os.access(entry, os.R_OK):
            dropped_names.append(entry.name)
        else:
            kept_files[entry.name] = base64.b64encode(Path(entry).read_bytes()).decode()
    return {"scratch_files": kept_files, "dropped_names": dropped_names[:MAX_SCRATCH_FILES]}
