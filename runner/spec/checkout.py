"""The state of the user's checkout, which `evaluate` reads and never modifies."""

import os
from dataclasses import dataclass
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.experiment.write_boundary import MAX_FILES
from ...kernel.file_trees import hash_text
from ...kernel.git import snapshot
from ...kernel.git.repository import Repo
from ...sandbox.docker.worktree import hash_directory
from ..common import sensitive_files
from .project import Project, is_seed_file


@dataclass(frozen=True)
class Checkout:
    root: Path
    commit: str | None  # None without a repository, or before its first commit
    modified_paths: list[str]  # tracked paths that differ from `commit`
    untracked_paths: list[str]  # without secrets, tool caches and spec files
    tracked_digest: str  # of `commit` and the contents of `modified_paths`

    @property
    def is_dirty(self) -> bool:
        return bool(self.modified_paths or self.untracked_paths or not self.commit)

    def copy_files(self, output_directory: Path) -> Path:
        if self.commit:
            return snapshot.copy_checkout(Repo(self.root), output_directory, self.untracked_paths)
        return snapshot.copy_files(self.root, self.untracked_paths, output_directory)


def read_checkout(project: Project) -> Checkout:
    root, repo = project.root, project.repo
    commit = repo.resolve_commit() if repo else None
    if repo and commit:
        modified_paths = sorted(repo.list_dirty_paths(include_untracked=False))
        other_paths = repo.read_git_records("ls-files", "--others", "--exclude-standard")
    else:
        modified_paths, other_paths = [], project.list_paths()
        if len(other_paths) > MAX_FILES:
            raise UsageError(f"{root} has more than {MAX_FILES:,} files. Choose a project with -C DIR.")
    existing_paths = [path for path in modified_paths if (root / path).is_file()]
    digest = hash_text(repr((commit, modified_paths, hash_directory(root, existing_paths))))
    return Checkout(root, commit, modified_paths, _select_source_paths(root, other_paths), digest)


def _select_source_paths(root: Path, paths: list[str]) -> list[str]:
    """Exclude what a first commit would exclude, so that an untracked key never reaches a model."""
    virtual_environments = tuple(p.removesuffix("pyvenv.cfg") for p in paths if p.endswith("/pyvenv.cfg"))
    return [
        path
        for path in paths
        if not (
            path.startswith(virtual_environments)
            or sensitive_files.is_tool_artifact(path)
            or os.path.isdir(root / path)
        )
        if not (sensitive_files.has_secret_name(path) or is_seed_file(root, path))
        if path.endswith(".py") or not sensitive_files.find_secret_line(root / path)
    ]
