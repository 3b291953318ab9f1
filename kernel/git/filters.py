"""Converts between a file's contents and its blob, for paths that have a git filter or an encoding.

Git runs a filter in the checkout, where the filter could import evolved code. Here it runs in a temporary
work tree that holds nothing but `.gitattributes` files.
"""

import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal, Protocol

from ...sandbox.docker.worktree import write_file
from ..errors import HostError, UsageError
from .entry import Entry

LFS = "lfs"
# Read objects only from the local store: a download would run ssh, a credential helper or a transfer agent.
LFS_SETTINGS = {
    "filter.lfs.process": "git-lfs filter-process",
    "lfs.url": "file:///dev/null",
    "lfs.standalonetransferagent": "",
    "lfs.skipdownloaderrors": "true",
    "lfs.fetchinclude": "",
    "lfs.fetchexclude": "",
}
LFS_POINTER = re.compile(rb"version \S+\n(?:ext-.*\n)*oid sha256:[0-9a-f]{64}\nsize \d+\n")
GIT_CRYPT_HEADER = b"\0GITCRYPT\0"
HEADER_BYTES = 1024  # the maximum size of an LFS pointer
_NO_VALUE = ("unspecified", "unset", "set")

Tree = Mapping[str, Entry]


class FilterRepo(Protocol):
    """The subset of a repository's interface that `Filters` uses."""

    root: Path

    def run_git(self, *arguments: str, index: str | None = None, work_tree: Path | None = None) -> bytes: ...

    def read_blobs(self, blobs: Iterable[str]) -> list[bytes]: ...

    def hash_files(self, paths: Sequence[str]) -> list[str]: ...

    def read_index(self) -> dict[str, Entry]: ...

    def read_driver_config(self) -> dict[str, str]: ...

    def get_cached(self, key: Hashable, compute: Callable[[], bytes]) -> bytes: ...


class FilterError(UsageError):
    pass


def is_encryption_filter(name: str) -> bool:
    """Whether `name` is like those of git-crypt (`git-crypt`, `git-crypt-KEY`) and transcrypt (`crypt`)."""
    return "crypt" in name


def require_real_contents(path: str, filter_name: str, header: bytes) -> None:
    """Raise FilterError if `header`, the start of the file, is an LFS pointer or git-crypt's ciphertext."""
    if filter_name == LFS and LFS_POINTER.fullmatch(header):
        raise FilterError(f"{path} is a Git LFS pointer without its contents. Run: git lfs pull")
    if is_encryption_filter(filter_name) and header.startswith(GIT_CRYPT_HEADER):
        raise FilterError(f"{path} is encrypted, and the repository is locked. Run: git-crypt unlock")


class Filters:
    """Each method reads `.gitattributes` files from `tree`, and from the checkout if `tree` lacks them."""

    def __init__(self, repo: FilterRepo) -> None:
        self._repo = repo
        self._is_pass_through: dict[str, bool] = {}

    def get_names(self, paths: Collection[str], tree: Tree) -> dict[str, str]:
        """Return the filter name of each path that has one. A path with only `working-tree-encoding` maps to ""."""
        if not paths:
            return {}

        def check_attributes() -> bytes:
            with self._open_work_tree(paths, tree) as (run_git, _):
                stdin = os.fsencode("\0".join(paths))
                return run_git("check-attr", "-z", "--stdin", "working-tree-encoding", "filter", stdin=stdin)

        attribute_files = frozenset(item for item in tree.items() if item[0].endswith(".gitattributes"))
        output = self._repo.get_cached((frozenset(paths), attribute_files), check_attributes)
        fields = os.fsdecode(output).split("\0")[:-1]
        records = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
        return {
            path: value if key == "filter" else "" for path, key, value in records if value not in _NO_VALUE
        }

    def select_converted(self, paths: Collection[str], tree: Tree) -> dict[str, str]:
        """Like `get_names`, without the filters that store every tracked file unchanged."""
        names = self.get_names(paths, tree)
        for name in {*names.values()} - {*self._is_pass_through}:
            self._is_pass_through[name] = self._detect_pass_through(name)
        return {path: name for path, name in names.items() if not self._is_pass_through[name]}

    def clean_contents(self, path: str, name: str, contents: bytes, tree: Tree, *, write: bool = True) -> str:
        """Pass `contents` through the filter `name`, and return the blob's id. `write` stores the blob."""
        settings = self._build_settings(path, name, "clean")
        arguments = ["hash-object", *(["-w"] if write else []), f"--path={path}", "--stdin"]
        with self._open_work_tree([path], tree) as (run_git, _):
            try:
                return run_git(*arguments, stdin=contents, settings=settings).decode().strip()
            except HostError as error:
                raise _build_error(path, name, str(error)) from None

    def smudge_files(self, names: Mapping[str, str], tree: Tree) -> Iterator[tuple[str, bytes]]:
        """Yield the contents of each file of `tree` in `names`, which maps paths to their filters."""
        for name in sorted({*names.values()}):
            paths = [path for path in names if names[path] == name]
            settings = self._build_settings(paths[0], name, "smudge")
            records = "".join(f"{tree[path].mode} {tree[path].blob}\t{path}\0" for path in paths)
            with self._open_work_tree(paths, tree) as (run_git, directory):
                run_git("update-index", "-z", "--index-info", stdin=os.fsencode(records))
                try:
                    # With --temp the files get random names, so the filter cannot import one of them.
                    output = run_git("checkout-index", "-z", "--temp", "--all", settings=settings)
                except HostError as error:
                    raise _build_error(paths[0], name, str(error)) from None
                for record in os.fsdecode(output).split("\0")[:-1]:
                    temporary_name, path = record.split("\t", 1)
                    contents = (directory / temporary_name).read_bytes()
                    (directory / temporary_name).unlink()
                    require_real_contents(path, name, contents[:HEADER_BYTES])
                    yield path, contents

    def _detect_pass_through(self, name: str) -> bool:
        if name in ("", LFS) or is_encryption_filter(name):
            return False
        repo, index = self._repo, self._repo.read_index()
        names = self.get_names([path for path, entry in index.items() if entry.is_file], {})
        paths = [path for path in names if names[path] == name and (repo.root / path).is_file()]
        return bool(paths) and repo.hash_files(paths) == [index[path].blob for path in paths]

    def _build_settings(self, path: str, name: str, direction: Literal["clean", "smudge"]) -> dict[str, str]:
        """Return the settings that enable the filter. Without `required`, git would skip a filter that fails."""
        config = self._repo.read_driver_config()
        keys = (f"filter.{name}.{direction}", f"filter.{name}.process")
        commands = [config[key] for key in keys if config.get(key)]
        if any(f"{self._repo.root}/" in command for command in commands):
            raise _build_error(path, name, "its command names a file in the checkout")
        if commands:
            return {f"filter.{name}.required": "true"} | (LFS_SETTINGS if name == LFS else {})
        if direction == "clean" and is_encryption_filter(name):
            raise _build_error(path, name, f"filter.{name}.clean is not configured")
        return {}

    @contextmanager
    def _open_work_tree(
        self, paths: Collection[str], tree: Tree
    ) -> Iterator[tuple[Callable[..., bytes], Path]]:
        """Yield a function that runs git in a temporary work tree, and that work tree's directory."""
        repo = self._repo
        attribute_paths = {
            str(ancestor / ".gitattributes")
            for directory in set(map(posixpath.dirname, paths))
            for ancestor in (PurePosixPath(directory), *PurePosixPath(directory).parents)
        }
        committed = [path for path in attribute_paths if path in tree and tree[path].is_file]
        with tempfile.TemporaryDirectory(prefix="ratchet-filter-") as temporary_directory:
            directory = Path(temporary_directory, "tree")
            directory.mkdir()
            for path, data in zip(
                committed, repo.read_blobs(tree[path].blob for path in committed), strict=True
            ):
                write_file(f"{directory}/{path}", data)
            for path in attribute_paths - tree.keys():
                if (file := repo.root / path).is_file() and not file.is_symlink():
                    write_file(f"{directory}/{path}", file.read_bytes())
            yield partial(repo.run_git, work_tree=directory, index=f"{temporary_directory}/index"), directory


def _build_error(path: str, name: str, cause: str) -> FilterError:
    conversion = f"the git filter `{name}`" if name else "the attribute working-tree-encoding"
    return FilterError(
        f"{path} has {conversion}, which Ratchet cannot apply: {cause}\n"
        "Ratchet runs filters outside the checkout. Configure one that works there, or remove the attribute."
    )
