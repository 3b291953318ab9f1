"""Finds what a user has changed in a directory, a working tree or a commit. It writes to none of them."""

import filecmp
import os
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.experiment.write_boundary import MAX_FILE_BYTES, BoundaryError
from ...kernel.file_trees import Files
from ...kernel.git.repository import Repo
from ...kernel.names import BRANCH_PREFIX, STATE
from ...kernel.promotion.precheck import find_experiment
from .three_way_merge import find_merge_base

GENERATED_DIRECTORIES = ("__pycache__", STATE)


@dataclass(frozen=True)
class Source:
    """Where submitted files are. Exactly one field is set, and each can be written as JSON."""

    directory: str | None = None  # an absolute path
    commit: str | None = None  # a full hash
    files: Files | None = None

    def is_checkout_of(self, repo: Repo) -> bool:
        return self.directory == str(repo.root)


@dataclass(frozen=True)
class SourceChanges:
    base_commit: str  # the commit of the champion's history that the source started from
    paths: Sequence[str]  # every path that may differ from `base_commit`
    read_contents: Callable[[str], bytes | None]  # None for a deleted file; may raise BoundaryError
    is_current: Callable[[str], bool]  # whether the experiment already has this version of a path


def resolve_source(
    directory: str | Path, overlay: str | Path | Files | None, commit: str | None
) -> tuple[Repo, Source]:
    """Return the experiment and the source. With neither `overlay` nor `commit`, that is `directory`'s working tree."""
    if overlay is not None and commit is not None:
        raise UsageError("Give a directory or a commit, not both.")
    repo = find_experiment(directory)
    if isinstance(overlay, str | Path):
        if not Path(overlay).is_dir():
            raise UsageError(
                f"{overlay} is not a directory. Give one that contains the files to apply to the champion."
            )
        return repo, Source(directory=str(Path(overlay).resolve()))
    if overlay is not None:
        return repo, Source(files=dict(overlay))
    if commit is None:
        return _find_evolve_checkout(repo), Source(directory=str(repo.root))
    if not (commit_hash := commit.isprintable() and repo.resolve_commit(commit)):
        raise UsageError(f"{repo.root} has no commit {commit!r}. If it is in a clone, fetch it first.")
    return _find_evolve_checkout(repo), Source(commit=commit_hash)


def list_worktrees(repo: Repo) -> dict[Path, str]:
    """Return the branch of each of the repository's working trees, or "" where HEAD is detached."""
    worktrees: dict[Path, str] = {}
    for record in repo.read_git_output("worktree", "list", "--porcelain", "-z").split("\0\0"):
        fields = dict(line.partition(" ")[::2] for line in record.split("\0"))
        if "worktree" in fields and (Path(fields["worktree"]) / ".git").exists():  # a lane has no `.git`
            worktrees[Path(fields["worktree"])] = fields.get("branch", "").removeprefix("refs/heads/")
    return worktrees


def read_source_changes(repo: Repo, head: str, source: Source) -> SourceChanges:
    if source.commit:
        return _read_commit_changes(repo, head, source.commit)
    if source.directory:
        return _read_directory_changes(repo, head, Path(source.directory), source.is_checkout_of(repo))
    # No path counts as current, because that would confirm a guess at a hidden file's contents.
    files = source.files or {}
    return SourceChanges(
        head, list(files), lambda path: files[path].encode(errors="surrogatepass"), lambda _: False
    )


def _find_evolve_checkout(repo: Repo) -> Repo:
    """In a linked worktree on another branch, the experiment is the only worktree on an evolve/* branch."""
    roots = [root for root, branch in list_worktrees(repo).items() if branch.startswith(BRANCH_PREFIX)]
    return find_experiment(roots[0]) if len(roots) == 1 else repo


def _read_commit_changes(repo: Repo, head: str, commit: str) -> SourceChanges:
    if not (base_commit := find_merge_base(repo, head, commit)):
        raise UsageError(f"Commit {commit[:8]} shares no history with the champion, {head[:8]}.")
    tree, base_tree, champion_tree = map(repo.read_tree, (commit, base_commit, head))

    def read_contents(path: str) -> bytes | None:
        if path in tree and not tree[path].is_file:
            raise _create_special_file_error(path)
        return dict(repo.read_files(tree, [path]))[path] if path in tree else None

    paths = sorted(path for path in {*tree, *base_tree} if tree.get(path) != base_tree.get(path))
    return SourceChanges(
        base_commit, paths, read_contents, lambda path: tree.get(path) == champion_tree.get(path)
    )


def _read_directory_changes(repo: Repo, head: str, directory: Path, is_checkout: bool) -> SourceChanges:
    if base_commit := _find_working_tree_base(repo, head, directory):
        paths = _list_working_tree_changes(repo, directory, base_commit)
    else:
        paths = _list_overlay_paths(repo, head, directory)
    return SourceChanges(
        base_commit or head,
        sorted(path for path in paths if set(path.split("/")).isdisjoint(GENERATED_DIRECTORIES)),
        partial(_read_file, directory),
        lambda path: not is_checkout and _are_identical(directory / path, repo.root / path),
    )


def _find_working_tree_base(repo: Repo, head: str, directory: Path) -> str | None:
    """Return the newest commit that the working tree shares with the champion. A clone may lack `head`."""
    if not ((directory / ".git").exists() and Repo(directory).resolve_commit()):
        return None
    history = set(Repo(directory).read_git_output("rev-list", "HEAD", "--").split())
    champion_history = repo.read_git_output("rev-list", "--topo-order", head, "--").split()
    return next((commit for commit in champion_history if commit in history), None)


def _list_working_tree_changes(repo: Repo, directory: Path, base_commit: str) -> Collection[str]:
    """Committed, uncommitted and untracked changes count. Files that a sparse checkout omits are unchanged."""
    working_tree, base_tree = Repo(directory), repo.read_tree(base_commit)
    paths = {
        *working_tree.read_git_records("diff", "--name-only", "--no-renames", base_commit, "--"),
        *working_tree.read_git_records("ls-files", "--others", "--exclude-standard"),
    }
    # Filters are disabled, so git reports a filtered file as modified whenever its timestamp changes.
    suspects = [path for path in paths & base_tree.keys() if (directory / path).is_file()]
    filtered = list(repo.filters.get_names([path for path in suspects if base_tree[path].is_file], base_tree))
    return paths - {
        path for path, data in repo.read_files(base_tree, filtered) if (directory / path).read_bytes() == data
    }


def _list_overlay_paths(repo: Repo, head: str, directory: Path) -> Collection[str]:
    """Return the files in `directory`, except those that git would ignore. A missing file is unchanged."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = ("ls-files", "-z", "--others", "--exclude-standard")
        output = repo.run_git(*arguments, index=f"{temporary_directory}/index", work_tree=directory)
    tracked = (
        path
        for path, entry in repo.read_tree(head).items()
        if entry.is_file and os.path.lexists(directory / path)
    )
    return {*os.fsdecode(output).split("\0")[:-1], *tracked}


def _read_file(directory: Path, path: str) -> bytes | None:
    file = directory / path
    if not os.path.lexists(file) or (file.is_dir() and not file.is_symlink()):
        return None
    if file.resolve() != file or not file.is_file():
        raise _create_special_file_error(path)
    with file.open("rb") as stream:
        return stream.read(MAX_FILE_BYTES + 1)  # enough for the caller to detect a file past the limit


def _create_special_file_error(path: str) -> BoundaryError:
    return BoundaryError(f"{path} is a link or a special file, and a candidate may hold only plain files")


def _are_identical(file: Path, experiment_file: Path) -> bool:
    if file.is_symlink() or experiment_file.is_symlink():
        return (
            file.is_symlink()
            and experiment_file.is_symlink()
            and file.readlink() == experiment_file.readlink()
        )
    if not file.exists():
        return not experiment_file.exists()
    return file.is_file() and experiment_file.is_file() and filecmp.cmp(file, experiment_file, shallow=False)
