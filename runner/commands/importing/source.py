"""Reads another tool's directory: its files, with API keys redacted, and its settings, tracking which are
used.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ....kernel.errors import UsageError
from ....kernel.experiment.config_schema import read_yaml, validate_config
from ...authoring.init.initial_commit import format_truncated_list
from ...common import sensitive_files
from ...config.model_config import ModelConfig
from ...llm.providers.addresses import is_loopback_model, resolve_billing_name
from ...llm.providers.catalog import get_model_card

MAX_BYTES = 256 << 20
MAX_FILES = 20_000
OUTPUT_DIRECTORY_PATTERN = re.compile(r"openevolve_output.*|results?(_.*)?|checkpoints|logs|backups|wandb")
# Matches a setting such as `api_key: VALUE` in YAML, JSON, TOML or shell syntax, even in a comment.
_SETTING = re.compile(
    r"(?i)(?:api[_-]?key|_key|token|secret|password)[\"']?[ \t]*[:=][ \t]*"
    r"[\"']?([\w+/=.~@!%-]{8,})[\"']?[ \t,}]*(?:#|\r?$)",
    re.MULTILINE,
)


@dataclass
class ImportPlan:
    """The contents of an experiment, before it is written."""

    config: dict[str, Any]
    files: dict[str, bytes]
    # The arguments of the judge's adapter in sandbox/inside/imported.py.
    judge_arguments: dict[str, Any] = field(default_factory=dict)

    history: list[dict[str, Any]] = field(default_factory=list)


class SourceDirectory:
    def __init__(self, root: Path) -> None:
        self.root, self.notes = root, list[str]()
        all_paths = list(self._walk_files())
        self._api_keys = sorted(
            {key for path in all_paths for key in self._find_api_keys(path)}, key=len, reverse=True
        )
        self.paths = [
            path for path in all_paths if not sensitive_files.has_secret_name(path) and "/." not in f"/{path}"
        ]
        if secret_paths := [path for path in all_paths if sensitive_files.has_secret_name(path)]:
            self.notes.append(f"Not copied, as they may hold keys: {format_truncated_list(secret_paths)}.")

    def read_text(self, path: str) -> str:
        return (self.root / path).read_text("utf-8-sig", "replace")

    def read_redacted(self, path: str) -> bytes:
        original = (self.root / path).read_bytes()
        data = self.redact_keys(original.decode("latin-1")).encode("latin-1")
        if data != original and (note := f"A key in {path} was replaced by REMOVED.") not in self.notes:
            self.notes.append(note)
        return data

    def redact_keys(self, text: str) -> str:
        for key in self._api_keys:
            text = text.replace(key, "REMOVED")
        return sensitive_files.redact_secrets(text)

    def _find_api_keys(self, path: str) -> list[str]:
        if not (
            sensitive_files.has_secret_name(path) or path.endswith((".yaml", ".yml", ".toml", ".sh", ".ini"))
        ):
            return []
        values = _SETTING.findall(self.read_text(path)[: sensitive_files.MAX_SCANNED_BYTES].replace("\0", ""))
        return [value for value in values if not re.fullmatch(r"[a-z_]{1,15}|[A-Z_]+|[\d.]+", value)]

    def _walk_files(self) -> Iterator[str]:
        total_bytes = file_count = 0
        for directory, subdirectories, names in os.walk(self.root):
            subdirectories[:] = sorted(
                name for name in subdirectories if self._should_descend(Path(directory, name))
            )
            for file in (
                Path(directory, name) for name in sorted(names) if not sensitive_files.is_tool_artifact(name)
            ):
                path = str(file.relative_to(self.root))
                if not file.is_file() or (
                    file.is_symlink() and not self._is_allowed_link_target(file.resolve())
                ):
                    self.notes.append(f"Not copied, as it is not a regular file in this directory: {path}.")
                    continue
                total_bytes, file_count = total_bytes + file.stat().st_size, file_count + 1
                if total_bytes > MAX_BYTES or file_count > MAX_FILES:
                    raise UsageError(
                        f"{self.root} holds more than {MAX_BYTES >> 20} MB or {MAX_FILES:,} files. "
                        "Move its data out, import it, and name that data under `data` in ratchet.yaml."
                    )
                yield path

    def _is_allowed_link_target(self, target: Path) -> bool:
        return target.is_relative_to(self.root) and not sensitive_files.has_secret_name(target.name)

    def _should_descend(self, directory: Path) -> bool:
        is_output = directory.parent == self.root and OUTPUT_DIRECTORY_PATTERN.fullmatch(directory.name)
        if directory.is_symlink() or is_output:
            self.notes.append(f"Not copied: {directory.relative_to(self.root)}/.")
            return False
        return not (
            directory.name[0] == "."
            or sensitive_files.is_tool_artifact(directory.name)
            or (directory / "pyvenv.cfg").exists()
        )


class SourceSettings:
    """Another tool's configuration, which records the keys that have been consumed."""

    def __init__(self, name: str, data: Any) -> None:
        if data is not None and not isinstance(data, dict):
            raise UsageError(f"{name} must hold `key: value` lines.")
        self.name, self._data, self._taken = name, data or {}, set[str]()

    @classmethod
    def from_file(cls, source: SourceDirectory, path: str | None) -> "SourceSettings":
        return cls(path or "", read_yaml(source.root / path) if path else None)

    def get_value(self, key: str) -> Any:
        value: Any = self._data
        for depth, name in enumerate(names := key.split(".")):
            if isinstance(value, list) and name.isdigit():
                value = value[int(name)]
            elif value is not None and not isinstance(value, dict):
                raise UsageError(f"{self.name}: {'.'.join(names[:depth])} must hold `key: value` lines.")
            else:
                value = (value or {}).get(name)
        return value

    def consume_value(self, key: str, kind: Any, default: Any = None) -> Any:
        """Validate the value of `key` as `kind`, and mark it as used.

        For a bare `list`, each item is marked separately.
        """
        value = self.get_value(key)
        if kind is not list:
            self._taken.add(key)
        try:
            if isinstance(value, bool) and kind in (int, float):
                raise UsageError(f"{self.name}: {key} takes a number, not true or false.")
            return default if value is None else TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise UsageError(f"{self.name}: {key}: {error.errors()[0]['msg']}.") from None

    def list_unused_keys(self) -> list[str]:
        """Return the unused keys, without their values, which might be secrets."""
        return list(self._find_unused_keys(self._data, ""))

    def _find_unused_keys(self, value: Any, key: str) -> Iterator[str]:
        if key in self._taken:
            return
        has_used_items = isinstance(value, list) and any(taken.startswith(f"{key}.") for taken in self._taken)
        if isinstance(value, dict) or has_used_items:
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._find_unused_keys(item, f"{key}.{name}" if key else str(name))
        else:
            yield key


def filter_usable_models(entries: list[dict[str, Any]], notes: list[str]) -> list[dict[str, Any]] | None:
    """Return the valid model entries, or None if there are none. Problems are appended to `notes`."""
    usable = []
    for entry in entries:
        fields = {key: value for key, value in entry.items() if value is not None}
        try:
            config = validate_config(ModelConfig, fields, f"The model {entry['name']} was left out")
        except UsageError as error:
            notes.append(f"{error}.")
            continue
        usable.append(fields)
        if (
            not is_loopback_model(config)
            and get_model_card(resolve_billing_name(config)).compute_cost(1, 1) is None
        ):
            notes.append(f"The price of {config.name} is unknown: give it a `price`, or set budget.tokens.")
    if usable:
        notes.append("Models take their keys from the environment. `evolve --model offline` needs none.")
    return usable or None
