"""Hashes and compares programs, represented as mappings from paths to texts."""

import json
from collections.abc import Mapping
from functools import lru_cache

Files = Mapping[str, str]


@lru_cache(maxsize=512)
def hash_text(text: str) -> str:
    import hashlib  # it loads OpenSSL, which `ratchet status` does not need

    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def compute_file_changes(before: Files, after: Files) -> dict[str, str | None]:
    """Return the new text of each path that differs, with None for a deleted one."""
    return {path: after.get(path) for path in {**before, **after} if before.get(path) != after.get(path)}


def build_file_manifest(files: Files) -> str:
    return json.dumps({path: hash_text(text) for path, text in sorted(files.items())})


def hash_files(files: Files) -> str:
    return hash_text(build_file_manifest(files))
