"""Applies an evolved change to another branch, with git plumbing commands that run no merge driver."""

import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.file_trees import Files, compute_file_changes
from ...kernel.git.repository import Entry, GitError, Repo
from ...kernel.names import BRANCH_PREFIX

REVIEW_PREFIX = "review/"
DEFAULT_BRANCHES = ("main", "master")


class ConflictError(Exception):
    """A merge conflict. The message lists the conflicting paths."""


def find_base_branch(repo: Repo, branch: str, initial_commit: str) -> str | None:
    """Return the branch that `init` started from, or else the one that shares the most history with
    `initial_commit`.
    """
    names = repo.read_git_output("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").splitlines()
    configured_branch = repo.read_git_output(
        "config", "--default", "", "--get", f"branch.{branch}.ratchetSeedBranch"
    )
    if configured_branch in names:
        return configured_branch

    def compute_distance(name: str) -> tuple[int, bool, int]:
        counts = repo.read_git_output(
            "rev-list", "--count", "--left-right", f"{initial_commit}...refs/heads/{name}"
        )
        behind_count, ahead_count = map(int, counts.split())
        return behind_count, name not in DEFAULT_BRANCHES, ahead_count

    others = [name for name in names if not name.startswith((BRANCH_PREFIX, REVIEW_PREFIX))]
    related = [name for name in others if find_merge_base(repo, f"refs/heads/{name}", initial_commit)]
    return min(related, key=compute_distance, default=None)


def find_merge_base(repo: Repo, first_commit: str, second_commit: str) -> str | None:
    with suppress(GitError):
        return repo.read_git_output("merge-base", first_commit, second_commit)
    return None


def read_commit_files(repo: Repo, commit: str, paths: Collection[str]) -> dict[str, str]:
    tree = repo.read_tree(commit)
    present = [path for path in tree if path in paths]
    if irregular_paths := [path for path in present if not tree[path].is_file]:
        raise UsageError(
            f"{irregular_paths[0]} is not a plain file in commit {commit[:8]}, so it cannot be merged."
        )
    try:
        return {path: data.decode() for path, data in repo.read_files(tree, present)}
    except UnicodeDecodeError:
        raise UsageError(f"A file to be merged is not UTF-8 text in commit {commit[:8]}.") from None


def merge_three_way(repo: Repo, ours: Files, base: Files, theirs: Files) -> dict[str, str]:
    """Return `ours` with the change from `base` to `theirs` merged in. Raise `ConflictError` on a conflict."""
    merged, conflicts = dict(ours), []
    for path, new in compute_file_changes(base, theirs).items():
        old, our_version = base.get(path), ours.get(path)
        if our_version in (old, new):
            text = new
        elif (
            old is None
            or our_version is None
            or new is None
            or (text := _merge_texts(repo, our_version, old, new)) is None
        ):
            conflicts.append(path)
            continue
        if text is None:
            merged.pop(path, None)
        else:
            merged[path] = text
    if conflicts:
        raise ConflictError(", ".join(sorted(conflicts)))
    return merged


def merge_commits(
    repo: Repo, ours: str, base: str, theirs: str, excluded_paths: Collection[str]
) -> dict[str, str | Entry | None]:
    """Return the edits that merge the change from `base` to `theirs` into `ours`, for every path that is not
    excluded.
    """
    our_version, old, new = map(repo.read_tree, (ours, base, theirs))
    paths = {
        path
        for path in {*old, *new} - {*excluded_paths}
        if new.get(path) not in (old.get(path), our_version.get(path))
    }
    shared = {path for path in paths if our_version.get(path) != old.get(path)}
    texts = [read_commit_files(repo, commit, shared) for commit in (ours, base, theirs)]
    return {
        **{path: new.get(path) for path in paths - shared},
        **compute_file_changes(texts[0], merge_three_way(repo, *texts)),
    }


def _merge_texts(repo: Repo, *versions: str) -> str | None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = [Path(temporary_directory, name) for name in ("ours", "base", "theirs")]
        for file, text in zip(files, versions, strict=True):
            file.write_bytes(text.encode())
        with suppress(GitError):  # its exit status is the number of conflicts
            return repo.run_git("merge-file", "--stdout", *map(str, files)).decode()
    return None
