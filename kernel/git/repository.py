"""Runs git without the host's keys, and with every program that its configuration names disabled.

Only `ratchet.kernel.git.filters` enables one again: a filter, outside the checkout.

Commands go through GitPython, in `ratchet.kernel.git.process`. The exception is `Repo._query_git`.
"""

import errno
import fcntl
import os
import subprocess
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import HostError, UsageError
from .entry import EXECUTABLE as EXECUTABLE
from .entry import FILE as FILE
from .entry import SUBMODULE as SUBMODULE
from .entry import Entry as Entry

if TYPE_CHECKING:
    from .filters import Filters

INHERITED_VARIABLES = (
    "PATH", "HOME", "XDG_CONFIG_HOME", "SUDO_UID", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM",
)  # fmt: skip
ENVIRONMENT = {
    "LC_ALL": "C",
    "GIT_ALLOW_PROTOCOL": "",  # a partial clone's lazy fetch would run ssh, upload-pack or a credential helper
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    **{f"GIT_{role}_NAME": "Ratchet" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "ratchet@localhost" for role in ("AUTHOR", "COMMITTER")},
}
NO_EXECUTION_SETTINGS = {
    "core.hooksPath": "/dev/null",
    "core.fsmonitor": "false",
    "commit.gpgSign": "false",
    "tag.gpgSign": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "log.showSignature": "false",
    # A git that is started in a submodule would run the filters and hooks of that submodule's configuration.
    "submodule.recurse": "false",
    "status.submoduleSummary": "false",
    "diff.submodule": "short",
    "diff.ignoreSubmodules": "dirty",
}
FSYNC_SETTINGS = {"core.fsync": "objects,reference,index", "core.fsyncMethod": "fsync"}
# No setting disables all filters or all configured hooks, so each is overridden by name.
DRIVER_OVERRIDES = {
    "filter": {"clean": "", "smudge": "", "process": "", "required": "false"},
    "hook": {"enabled": "false"},
}
# These run neither a filter nor a hook with the options that Ratchet passes, and need no overrides.
READ_ONLY_COMMANDS = frozenset(
    {"cat-file", "check-attr", "config", "for-each-ref", "ls-tree", "merge-base", "rev-list", "rev-parse"}
)
BATCH_SIZE = 500  # files per git command, which bounds memory and the length of a command line
WORKTREE_PREFIX = "ratchet-"

Value = TypeVar("Value")


class GitError(HostError):
    pass


class Repo:
    def __init__(self, root: Path, git_directory: Path | None = None) -> None:
        """`git_directory` replaces the one that git would discover from `root`."""
        self.root = root
        self._location = {"GIT_DIR": str(git_directory), "GIT_WORK_TREE": str(root)} if git_directory else {}
        self._thread_state = threading.local()
        self._cleaned_blobs: dict[tuple[str, int, int], str] = {}

    @cached_property
    def filters(self) -> "Filters":
        from .filters import Filters  # `ratchet status` does not need its imports

        return Filters(self)

    @classmethod
    def find_enclosing(cls, directory: Path) -> "Repo | None":
        try:
            return cls(Path(cls(directory)._query_git("rev-parse", "--show-toplevel")))
        except GitError as error:
            if "not a git repository" in str(error):
                return None
            raise UsageError(str(error)) from None

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Hold the exclusive, reentrant write lock.

        Git subprocesses inherit it, because they can outlive a killed parent.
        """
        if getattr(self._thread_state, "held", ()):
            yield
            return
        descriptor = os.open(self.git_dir, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._thread_state.held = (descriptor,)
            yield
        finally:
            self._thread_state.held = ()
            os.close(descriptor)

    @contextmanager
    def cache_configuration(self) -> Iterator[None]:
        """Look up git's drivers and attributes only once in this block, which must not change them or switch branch."""
        outer_cache = getattr(self._thread_state, "cache", None)
        self._thread_state.cache = {} if outer_cache is None else outer_cache
        try:
            yield
        finally:
            self._thread_state.cache = outer_cache

    def get_cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()`. Inside `cache_configuration`, it is called only once for each `key`."""
        cache: dict[Hashable, Value] | None = getattr(self._thread_state, "cache", None)
        if cache is None:
            return compute()
        if key not in cache:
            cache[key] = compute()
        return cache[key]

    def run_git(
        self,
        *arguments: str,
        stdin: bytes = b"",
        index: str | None = None,
        work_tree: Path | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> bytes:
        """Run git and return its stdout.

        `index` and `work_tree` override the repository's own for this command, and a filter that `settings` names
        stays enabled.
        """
        overrides = {} if arguments[0] in READ_ONLY_COMMANDS else self._build_driver_overrides(settings or {})
        temporary = {"core.fsync": "objects,reference", "core.splitIndex": "false"} if index else {}
        environment = _encode_settings(
            {**NO_EXECUTION_SETTINGS, **FSYNC_SETTINGS, **temporary, **overrides, **(settings or {})}
        )
        if index:
            environment["GIT_INDEX_FILE"] = index
        if work_tree:
            environment |= {"GIT_DIR": str(self.git_dir), "GIT_WORK_TREE": str(work_tree)}
        return _get_stdout(arguments[0], self._execute_git(arguments, stdin, environment, work_tree))

    def read_git_output(self, *arguments: str, stdin: bytes = b"", index: str | None = None) -> str:
        return os.fsdecode(self.run_git(*arguments, stdin=stdin, index=index)).removesuffix("\n")

    def read_git_records(self, *arguments: str) -> list[str]:
        """Run git with -z, and return the NUL-terminated records of its output."""
        return os.fsdecode(self.run_git(arguments[0], "-z", *arguments[1:])).split("\0")[:-1]

    def get_current_branch(self) -> str | None:
        return self._query_git("branch", "--show-current") or None

    def resolve_commit(self, name: str = "HEAD") -> str | None:
        try:
            return self._query_git(
                "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"
            )
        except GitError:
            return None

    def list_dirty_paths(self, *, include_untracked: bool = True) -> list[str]:
        """Return every path that differs from HEAD, including those in submodules."""
        untracked = f"--untracked-files={'normal' if include_untracked else 'no'}"
        with self.cache_configuration():
            records = self.read_git_records(
                "status", "--porcelain", untracked, "--no-renames", "--ignore-submodules=dirty"
            )
            index = self.read_index()
        # Filters are disabled, so git reports a filtered file as modified whenever its timestamp changes.
        modified = [record[3:] for record in records if record.startswith(" M")]
        names = self.filters.get_names([path for path in modified if index[path].is_file], {})
        unchanged = {path for path, name in names.items() if self._matches_entry(path, name, index[path])}
        paths = [record[3:] for record in records if record[3:] not in unchanged]
        for path, entry in index.items():
            if entry.mode == SUBMODULE and (self.root / path / ".git").exists():
                changed = Repo(self.root / path).list_dirty_paths(include_untracked=False)
                paths += [f"{path}/{inner_path}" for inner_path in changed]
        return paths

    def list_untracked(self) -> list[str]:
        """Return the untracked paths that git does not ignore. A wholly untracked directory is one path."""
        return self.read_git_records(
            "ls-files", "--others", "--exclude-standard", "--directory", "--no-empty-directory"
        )

    def read_index(self) -> dict[str, Entry]:
        records = (record.split("\t", 1) for record in self.read_git_records("ls-files", "--stage"))
        return {path: Entry(*metadata.split()[:2]) for metadata, path in records}

    def open_submodule(self, path: str, commit: str | None = None) -> "Repo":
        """Raise UsageError unless the submodule at `path` is checked out and has `commit`."""
        submodule = Repo(self.root / path)
        if not (submodule.root / ".git").exists() or (commit and not submodule.resolve_commit(commit)):
            problem = f"lacks commit {commit}" if (submodule.root / ".git").exists() else "is not checked out"
            raise UsageError(
                f"The submodule {submodule.root} {problem}. Run: git submodule update --init --recursive"
            )
        return submodule

    def hash_files(self, paths: Sequence[str]) -> list[str]:
        """Return the blob id of each file in the checkout, with no conversion."""
        batches = (paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE))
        outputs = (self.read_git_output("hash-object", "--no-filters", "--", *batch) for batch in batches)
        return [blob for output in outputs for blob in output.split()]

    def read_tree(self, commit: str) -> dict[str, Entry]:
        records = (record.split("\t", 1) for record in self.read_git_records("ls-tree", "-r", commit))
        return {path: Entry(*metadata.split()[::2]) for metadata, path in records}

    def read_files(self, tree: Mapping[str, Entry], paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Yield the contents of `paths` in `tree`, after their filters. Filtered files come last."""
        names = self.filters.select_converted([path for path in paths if tree[path].is_file], tree)
        unfiltered = [path for path in paths if path not in names]
        for start in range(0, len(unfiltered), BATCH_SIZE):
            batch = unfiltered[start : start + BATCH_SIZE]
            yield from zip(batch, self.read_blobs(tree[path].blob for path in batch), strict=True)
        yield from self.filters.smudge_files(names, tree)

    def read_blobs(self, blobs: Iterable[str]) -> list[bytes]:
        """Return the blobs as stored, without filters. Use `read_files` for the contents of files."""
        # GitPython's `get_object_data` needs git 2.42 for `cat-file -Z`, and Ratchet supports 2.36.
        request = "".join(f"{blob}\n" for blob in blobs).encode()
        output = self.run_git("cat-file", "--batch", stdin=request) if request else b""
        contents, offset = [], 0
        while offset < len(output):
            start = output.index(b"\n", offset) + 1
            blob, *metadata = output[offset:start].decode().split()
            if metadata == ["missing"]:
                raise GitError(f"The repository lacks the object {blob}, and Ratchet fetches nothing.")
            end = start + int(metadata[1])
            contents.append(output[start:end])
            offset = end + 1
        return contents

    def create_commit(self, parent: str | None, edits: Mapping[str, str | Entry | None], message: str) -> str:
        """Create a commit without updating a ref, and return its id.

        In `edits`, None deletes a file, and a string keeps the file's mode or creates a non-executable file.
        """
        tree = self.read_tree(parent) if parent else {}
        texts = [path for path, text in edits.items() if isinstance(text, str)]
        new_entries = {path: entry for path, entry in edits.items() if isinstance(entry, Entry)}
        names = self.filters.select_converted(texts, tree | new_entries)
        records = []
        for path, text in sorted(edits.items(), key=lambda edit: edit[1] is not None):
            if text is None:
                records.append(f"0 {tree[path].blob}\t{path}\0")
            elif isinstance(text, Entry):
                records.append(f"{text.mode} {text.blob}\t{path}\0")
            else:
                if path in names:
                    blob = self.filters.clean_contents(path, names[path], text.encode(), tree | new_entries)
                else:
                    blob = self.read_git_output(
                        "hash-object", "-w", "--no-filters", "--stdin", stdin=text.encode()
                    )
                records.append(f"{tree[path].mode if path in tree else FILE} {blob}\t{path}\0")
        index = f"{self.git_dir}/ratchet-index"
        with self.acquire_write_lock():
            for stale_path in (index, f"{index}.lock"):
                Path(stale_path).unlink(missing_ok=True)
            self.run_git("read-tree", parent or "--empty", index=index)
            self.run_git(
                "update-index", "-z", "--index-info", stdin=os.fsencode("".join(records)), index=index
            )
            tree_id = self.read_git_output("write-tree", index=index)
            os.unlink(index)
        return self.commit_tree(tree_id, parent, message)

    def commit_tree(self, tree: str, parent: str | None, message: str) -> str:
        parents = ["-p", parent] if parent else []
        return self.read_git_output("commit-tree", *parents, tree, stdin=message.encode(errors="replace"))

    def sync_objects(self, commit: str, base: str | None) -> None:
        """Flush the loose objects that `commit` adds to `base`. Git does not flush directory entries."""
        excluded = [f"^{base}"] if base else []
        object_ids = self.read_git_output(
            "rev-list", "--objects", "--no-object-names", commit, *excluded
        ).split()
        sync_paths(self.common_dir, [f"objects/{object_id[:2]}/{object_id[2:]}" for object_id in object_ids])

    def update_ref(self, ref: str, commit: str, expected: str | None, message: str) -> None:
        """Move `ref` from `expected` (None: it must not exist) to `commit`, and flush it to disk."""
        with self.acquire_write_lock():
            self.run_git("update-ref", "-m", message, ref, commit, expected or "")
            sync_paths(self.common_dir, [ref, "reftable/tables.list"])

    def add_worktree(self, directory: Path) -> None:
        """Register an empty worktree, and delete its `.git` link, because a container will mount the directory."""
        with self.acquire_write_lock():
            self.run_git("worktree", "add", "--detach", "--no-checkout", "--lock", str(directory), "HEAD")
        (directory / ".git").unlink()
        directory.chmod(0o755)

    def prune_worktrees(self) -> None:
        """Unregister Ratchet's deleted worktrees. `git worktree prune` would also unregister the user's."""
        import shutil

        for record in self.common_dir.glob(f"worktrees/{WORKTREE_PREFIX}*/gitdir"):
            try:
                link = Path(os.fsdecode(record.read_bytes().strip()))
            except FileNotFoundError:
                continue
            if link.parent.parent.name.startswith(WORKTREE_PREFIX + "run-") and not link.parent.exists():
                shutil.rmtree(record.parent, ignore_errors=True)

    @cached_property
    def git_dir(self) -> Path:
        return Path(self.read_git_output("rev-parse", "--absolute-git-dir"))

    @cached_property
    def common_dir(self) -> Path:
        return self.root / self.read_git_output("rev-parse", "--git-common-dir")

    def read_driver_config(self) -> dict[str, str]:
        """Return the `filter.NAME.*` and `hook.NAME.*` settings.

        Outside `cache_configuration` they are not cached, because `includeIf` can depend on the branch.
        """
        pattern = rf"^({'|'.join(DRIVER_OVERRIDES)})\..*\."
        output = self.get_cached(
            "drivers", lambda: self._execute_git(("config", "-z", "--get-regexp", pattern), b"", {}).stdout
        )
        return dict(record.partition("\n")[::2] for record in os.fsdecode(output).split("\0")[:-1])

    def _build_driver_overrides(self, enabled_keys: Iterable[str]) -> dict[str, str]:
        drivers = {key.rpartition(".")[0] for key in self.read_driver_config()}
        drivers -= {key.rpartition(".")[0] for key in enabled_keys}
        return {
            f"{driver}.{key}": value
            for driver in drivers
            for key, value in DRIVER_OVERRIDES[driver.partition(".")[0]].items()
        }

    def _matches_entry(self, path: str, filter_name: str, entry: Entry) -> bool:
        """Whether the file at `path`, after its clean filter, is the index's `entry`."""
        from .filters import FilterError

        status = (self.root / path).stat()
        key = (path, status.st_size, status.st_ctime_ns)
        if key not in self._cleaned_blobs:
            with suppress(FilterError):
                contents = (self.root / path).read_bytes()
                self._cleaned_blobs[key] = self.filters.clean_contents(
                    path, filter_name, contents, {}, write=False
                )
        return self._cleaned_blobs.get(key) == entry.blob

    def _execute_git(
        self,
        arguments: Iterable[str],
        stdin: bytes,
        extra_environment: Mapping[str, str],
        work_tree: Path | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        from .process import execute_git

        command = ["git", "-C", str(work_tree or self.root), *arguments]
        with _report_missing_git():
            return execute_git(
                command,
                self._build_environment(extra_environment),
                stdin,
                getattr(self._thread_state, "held", ()),
            )

    def _query_git(self, *arguments: str) -> str:
        """Look up the root or a ref without importing GitPython, which would double the time of `ratchet status`."""
        command = ["git", "-C", str(self.root), *arguments]
        environment = self._build_environment(_encode_settings(NO_EXECUTION_SETTINGS))
        with _report_missing_git():
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=environment,
                start_new_session=True,
            )
        return os.fsdecode(_get_stdout(arguments[0], result)).removesuffix("\n")

    def _build_environment(self, extra_environment: Mapping[str, str]) -> dict[str, str]:
        inherited = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        return inherited | ENVIRONMENT | self._location | dict(extra_environment)


def _encode_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that override git's configuration with `settings`."""
    environment = {"GIT_CONFIG_COUNT": str(len(settings))}
    for index, (key, value) in enumerate(settings.items()):
        environment |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return environment


def _get_stdout(subcommand: str, result: subprocess.CompletedProcess[bytes]) -> bytes:
    if result.returncode:
        raise GitError(f"git {subcommand} failed: {os.fsdecode(result.stderr).strip()}")
    return result.stdout


@contextmanager
def _report_missing_git() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise HostError("Ratchet needs git, and found none on the PATH.") from None


def sync_paths(root: Path, paths: Iterable[str]) -> None:
    """Flush each of `paths` that exists under `root`, and the directories from `root` down to it."""
    for path in {ancestor for leaf in map(Path, paths) for ancestor in (leaf, *leaf.parents)}:
        with suppress(FileNotFoundError, NotADirectoryError):
            descriptor = os.open(root / path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:  # some network file systems cannot flush a directory
                    raise
            finally:
                os.close(descriptor)
