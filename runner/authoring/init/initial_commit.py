"""The git operations of `init`: the initial commit, its tag and its branch."""

import os
import re
import stat
import tempfile
from collections.abc import Callable, Collection, Iterator
from itertools import count
from pathlib import Path

from ....kernel.errors import UsageError
from ....kernel.git import snapshot
from ....kernel.git.checkout import add_excludes, build_exclude_pattern, check_out
from ....kernel.git.filters import FilterError
from ....kernel.git.repository import EXECUTABLE, FILE, SUBMODULE, Entry, GitError, Repo
from ....kernel.names import BRANCH_PREFIX, CONFIG, POLICIES
from ...common import sensitive_files

SEED_BRANCH_CONFIG_KEY = "ratchetSeedBranch"
IN_PROGRESS_MARKERS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")


class RepositoryInitializer:
    """Initializes an experiment's repository. The constructor only validates, and changes nothing."""

    def __init__(self, root: Path, notes: list[str]) -> None:
        self.root, self.notes, self.repo = root, notes, Repo(root)
        self._enclosing_repo = Repo.find_enclosing(root)
        self._is_repository = bool(self._enclosing_repo and self._enclosing_repo.root == root)
        self.head = self.repo.resolve_commit() if self._is_repository else None
        if self._is_repository and any((self.repo.git_dir / name).exists() for name in IN_PROGRESS_MARKERS):
            raise UsageError(f"{root} is in the middle of a merge or a rebase. Finish or abort that first.")
        if self._is_repository:
            snapshot.list_repositories(self.repo)
            _require_working_filters(self.repo)
        else:
            with tempfile.TemporaryDirectory(prefix="ratchet-init-") as scratch_directory:
                Repo(Path(scratch_directory)).run_git("init")
                _require_working_filters(Repo(root, Path(scratch_directory, ".git")))

    def prepare_repository(self) -> None:
        """Create the repository if there is none, and exclude tool artifacts and secrets from it."""
        ignored_paths = []
        if not self._is_repository:
            if self._enclosing_repo:
                list_ignored_arguments = (
                    "ls-files",
                    "--others",
                    "--ignored",
                    "--exclude-standard",
                    "--directory",
                )
                is_ignored = self._git_succeeds("check-ignore", "--quiet", ".")
                ignored_paths = (
                    []
                    if is_ignored
                    else [
                        path for path in self.repo.read_git_records(*list_ignored_arguments) if path != "./"
                    ]
                )
                self.notes.append(
                    f"It is a repository of its own, inside that of {self._enclosing_repo.root}."
                )
            self.repo.run_git("init", "--initial-branch=main")
        add_excludes(
            self.repo, [*sensitive_files.TOOL_ARTIFACT_PATTERNS, *map(build_exclude_pattern, ignored_paths)]
        )
        untracked_paths = self.repo.read_git_records("ls-files", "--others", "--exclude-standard")
        environments = [
            path.removesuffix("pyvenv.cfg") for path in untracked_paths if path.endswith("/pyvenv.cfg")
        ]
        nested_repositories = [path for path in untracked_paths if path.endswith("/") and not self.head]
        add_excludes(self.repo, map(build_exclude_pattern, [*environments, *nested_repositories]))
        secret_paths = [
            path
            for path in self.repo.read_git_records("ls-files", "--others", "--exclude-standard")
            if sensitive_files.has_secret_name(path)
            or (
                not self.head
                and path != CONFIG
                and not path.endswith(".py")
                and sensitive_files.find_secret_line(self.root / path)
            )
        ]
        add_excludes(self.repo, map(build_exclude_pattern, secret_paths))
        if secret_paths:
            self.notes.append(
                f"Kept out of git by .git/info/exclude, as they may hold keys: {format_truncated_list(secret_paths)}."
            )

    def list_project_files(self) -> list[str]:
        """Return the committed paths, or if none is a Python file, all paths that git would track."""
        paths = list(self.repo.read_tree("HEAD")) if self.head else []
        if not any(path.endswith(".py") for path in paths):
            paths = self.repo.read_git_records("ls-files", "--cached", "--others", "--exclude-standard")
        return sorted(path for path in set(paths) if (self.root / path).is_file())

    def is_tagged(self) -> bool:
        return bool(self.repo.read_git_output("tag", "--merged", "HEAD", "--list", "seed", "seed-*"))

    def is_seeded(self) -> bool:
        branch = self.repo.get_current_branch() or ""
        return branch.startswith(BRANCH_PREFIX) and bool(self.head) and CONFIG in self.repo.read_tree("HEAD")

    def resume_evolve_branch(self) -> bool:
        """Switch to the evolve branch that was created from this branch and commit. Return whether it did."""
        start_branch = self.repo.get_current_branch()
        if not self.head or self.repo.list_dirty_paths():
            return False
        options = ("--format=%(refname:lstrip=2)", "--sort=-committerdate", f"--contains={self.head}")
        for branch in self.repo.read_git_output(
            "for-each-ref", *options, f"refs/heads/{BRANCH_PREFIX}"
        ).splitlines():
            if self._git_succeeds(
                "config",
                "--fixed-value",
                "--get",
                f"branch.{branch}.{SEED_BRANCH_CONFIG_KEY}",
                start_branch or "",
            ):
                return self._switch_branch(branch, self.head)
        return False

    def commit_files(
        self, written_paths: Collection[str], should_commit: Callable[[str, bool], bool]
    ) -> None:
        """Commit `written_paths`, and each uncommitted path for which `should_commit(path, is_new)` is true."""
        tracked = self.repo.read_tree("HEAD") if self.head else {}
        index = self.repo.read_index()
        submodule_prefixes = tuple(f"{path}/" for path, entry in index.items() if entry.mode == SUBMODULE)
        untracked_paths = self.repo.read_git_records("ls-files", "--others", "--exclude-standard")
        user_paths = [
            path
            for path in (*self.repo.list_dirty_paths(include_untracked=False), *untracked_paths)
            if not path.startswith(submodule_prefixes)
            if os.path.lexists(self.root / path)
            and not path.endswith("/")
            and not sensitive_files.has_secret_name(path)
            if not self.head or should_commit(path, path not in tracked)
        ]
        for path in user_paths:
            if line := sensitive_files.find_secret_line(self.root / path):
                raise UsageError(
                    f"{path}:{line} holds what looks like a key, so nothing was committed. "
                    "Take it out, or commit that file yourself, and run this again."
                )
        directories = tuple(path for path in written_paths if path.endswith("/"))
        paths = {
            *written_paths,
            *user_paths,
            *(path for path in untracked_paths if path.startswith(directories)),
        } - {*directories}
        # Filters run first, so that one that fails leaves the branch and the index unchanged.
        blobs = _clean_files(self.repo, paths, write=True)
        if self.head:  # an existing project's branch is not moved
            self._create_evolve_branch()
        if paths:
            self.commit_paths(sorted(paths), blobs)

    def commit_paths(self, paths: list[str], filtered_blobs: dict[str, str]) -> None:
        """Stage and commit `paths` alone. `git add` would store the files in `filtered_blobs` unfiltered."""
        repo = self.repo
        unfiltered = os.fsencode("".join(f"{path}\0" for path in paths if path not in filtered_blobs))
        options = ("-z", "--add", "--remove", "--replace", "--stdin")
        repo.run_git("update-index", *options, stdin=unfiltered, settings={"core.safecrlf": "false"})
        records = []
        for path, blob in filtered_blobs.items():
            mode = EXECUTABLE if (self.root / path).stat().st_mode & stat.S_IXUSR else FILE
            records.append(f"{mode} {blob}\t{path}\0")
        repo.run_git("update-index", "-z", "--index-info", stdin=os.fsencode("".join(records)))
        parent, index = repo.resolve_commit(), repo.read_index()
        tracked = repo.read_tree(parent) if parent else {}
        entries: dict[str, Entry | None] = {
            path: index.get(path) for path in paths if path in index or path in tracked
        }
        commit = repo.create_commit(parent, entries, "Seed the experiment\n")
        repo.sync_objects(commit, parent)
        repo.update_ref(
            f"refs/heads/{repo.get_current_branch()}", commit, parent, "commit: Seed the experiment"
        )

    def _switch_branch(self, branch: str, head: str) -> bool:
        """Switch from the commit `head` to `branch`, unless another worktree has it or a file conflicts.

        `git switch` would write filtered files unfiltered.
        """
        repo, ref = self.repo, f"refs/heads/{branch}"
        tree, head_tree = repo.read_tree(ref), repo.read_tree(head)
        if repo.read_git_output("for-each-ref", "--format=%(worktreepath)", ref) or any(
            os.path.lexists(self.root / path) for path in tree.keys() - head_tree.keys()
        ):
            return False
        changed = [path for path, entry in tree.items() if entry.is_file and entry != head_tree.get(path)]
        for _ in repo.read_files(tree, changed):  # a filter that fails must do so before HEAD moves
            pass
        repo.run_git(
            "symbolic-ref",
            "-m",
            f"checkout: moving from {repo.get_current_branch()} to {branch}",
            "HEAD",
            ref,
        )
        self.notes += check_out(repo, branch, head, ref)
        return True

    def create_branch_and_tag(self) -> None:
        self._create_evolve_branch()
        self._create_seed_tag()

    def _create_evolve_branch(self) -> None:
        start_branch = self.repo.get_current_branch()
        if start_branch and start_branch.startswith(BRANCH_PREFIX):
            return
        existing_names = self._list_ref_names("refs/heads")
        if BRANCH_PREFIX.rstrip("/") in existing_names:
            raise UsageError(
                f"Git cannot have {BRANCH_PREFIX}* branches beside the branch `evolve`. "
                "Rename it with `git branch -m evolve NAME`, and run this again."
            )
        name = re.sub(r"[^\w-]+", "-", self.root.name).strip("-")[:60] or "run"
        branch = _find_unused_name(BRANCH_PREFIX + name, existing_names)
        self.repo.run_git("switch", "--create", branch)
        if start_branch:
            self.repo.run_git("config", f"branch.{branch}.{SEED_BRANCH_CONFIG_KEY}", start_branch)

    def _create_seed_tag(self) -> None:
        if not self.repo.read_git_output("tag", "--points-at", "HEAD", "--list", "seed", "seed-*"):
            tag = _find_unused_name(
                "seed", self._list_ref_names("refs/tags") | self._list_ref_names("refs/heads")
            )
            self.repo.run_git("update-ref", f"refs/tags/{tag}", "HEAD")
            if tag != "seed":
                self.notes.append(f"The name `seed` was taken, so this seed's tag is {tag}.")

    def _list_ref_names(self, prefix: str) -> set[str]:
        return set(
            self.repo.read_git_output("for-each-ref", "--format=%(refname:lstrip=2)", prefix).splitlines()
        )

    def _git_succeeds(self, *arguments: str) -> bool:
        try:
            self.repo.run_git("--no-literal-pathspecs", *arguments)
        except GitError:
            return False
        return True


def format_truncated_list(names: Collection[str], max_count: int = 6) -> str:
    text = ", ".join(list(names)[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count} more"


def _clean_files(repo: Repo, paths: Collection[str], *, write: bool) -> dict[str, str]:
    """The blob of each file in `paths` that has a filter."""
    files = [path for path in paths if (repo.root / path).is_file() and not (repo.root / path).is_symlink()]
    return {
        path: repo.filters.clean_contents(path, name, (repo.root / path).read_bytes(), {}, write=write)
        for path, name in repo.filters.get_names(files, {}).items()
    }


def _require_working_filters(repo: Repo) -> None:
    """Raise FilterError if an uncommitted file, or one that `init` generates, has a filter that fails."""
    exclude_options = [f"--exclude={pattern}" for pattern in sensitive_files.TOOL_ARTIFACT_PATTERNS]
    untracked_paths = repo.read_git_records("ls-files", "--others", "--exclude-standard", *exclude_options)
    generated = [path for path in (CONFIG, f"{POLICIES}/strategy.py") if not (repo.root / path).exists()]
    try:
        _clean_files(repo, [*untracked_paths, *repo.list_dirty_paths(include_untracked=False)], write=False)
        for path, name in repo.filters.get_names(generated, {}).items():
            repo.filters.clean_contents(path, name, b"\n", {}, write=False)
    except FilterError as error:
        raise FilterError(f"{error}\nNothing was written.") from None


def _find_unused_name(name: str, existing_names: Collection[str]) -> str:
    names: Iterator[str] = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(
        new_name
        for new_name in names
        if not any(f"{existing_name}/".startswith(f"{new_name}/") for existing_name in existing_names)
    )
