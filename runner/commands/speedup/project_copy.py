"""Lists and copies the files of a project. Nothing is written to the project or to its repository."""

import hashlib
import posixpath
import tempfile
from pathlib import Path

from ....kernel.errors import UsageError
from ....kernel.experiment.cases import resolve_config_path
from ....kernel.experiment.project_test_layout import is_under
from ....kernel.git.filters import is_encryption_filter
from ....kernel.git.repository import Repo
from ....kernel.names import CONFIG, STATE
from ....sandbox.docker.worktree import hash_directory
from ...common import sensitive_files
from ...config.settings import load_settings
from ...runtime.layer_staging import get_policy_paths

MAX_FILE_COUNT = 100_000
# Without these, git would filter the copies again, or treat the copy as a part of another repository.
OMITTED_NAMES = (".gitattributes", ".gitmodules", ".lfsconfig")
BUILT_MODULE_SUFFIXES = (".py", ".so")


def list_project_files(root: Path) -> list[str]:
    """Return the files that git tracks or would track, and the ignored ones that a package needs for its import."""
    if not root.is_dir():
        raise UsageError(f"There is no directory {root}.")
    if root in (Path.home().resolve(), root.parent):
        raise UsageError(f"{root} is too large to be one project. Run this in the project's directory.")
    with tempfile.TemporaryDirectory(prefix="ratchet-speedup-") as scratch_directory:
        repo = Repo.find_enclosing(root)
        if not (repo and Repo(root).read_git_records("ls-files")):
            Repo(Path(scratch_directory)).run_git("init")
            repo = Repo(root, Path(scratch_directory, ".git"))
        paths = _list_files(repo if repo.root == root else Repo(root))
    paths = [path for path in paths if not is_under(path, [STATE, *_list_experiment_paths(root)])]
    if len(paths) > MAX_FILE_COUNT:
        raise UsageError(f"{root} has more than {MAX_FILE_COUNT:,} files that git does not ignore.")
    if not any(path.endswith(".py") for path in paths):
        raise UsageError(
            f"{root} has no Python files. Run this in the project's directory, or name it with -C."
        )
    return paths


def hash_project(root: Path, paths: list[str], *details: str) -> str:
    return hashlib.sha256(ascii([hash_directory(root, paths), details]).encode()).hexdigest()[:12]


def _list_files(repo: Repo) -> list[str]:
    excludes = [f"--exclude={pattern}" for pattern in sensitive_files.TOOL_ARTIFACT_PATTERNS]
    tracked = repo.read_git_records("ls-files", "--recurse-submodules")
    untracked = repo.read_git_records("ls-files", "--others", "--exclude-standard", *excludes)
    environments = [posixpath.dirname(path) for path in untracked if path.endswith("/pyvenv.cfg")]
    untracked = [path for path in untracked if not is_under(path, environments)]
    packages = {posixpath.dirname(path) for path in (*tracked, *untracked) if path.endswith("/__init__.py")}
    ignored = repo.read_git_records("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
    is_sdist = "PKG-INFO" in untracked
    untracked += [
        path
        for path in ignored
        if posixpath.dirname(path) in packages and (is_sdist or path.endswith(BUILT_MODULE_SUFFIXES))
    ]
    paths = {*tracked, *(path for path in untracked if not sensitive_files.has_secret_name(path))}
    paths = {path for path in paths if (repo.root / path).is_file() or (repo.root / path).is_symlink()}
    encrypted = {
        path for path, name in repo.filters.get_names(sorted(paths), {}).items() if is_encryption_filter(name)
    }
    return sorted(path for path in paths - encrypted if posixpath.basename(path) not in OMITTED_NAMES)


def _list_experiment_paths(root: Path) -> list[str]:
    """If the project is an experiment itself, return what belongs to that, including its hidden cases."""
    if not (root / CONFIG).is_file():
        return []
    judge = load_settings(root).judge
    directories = (resolve_config_path(root, name) for name in (judge.public_dir, judge.holdout_dir))
    case_paths = [str(path.relative_to(root)) for path in directories if path and path.is_relative_to(root)]
    return [CONFIG, posixpath.dirname(judge.file) or judge.file, *case_paths, *get_policy_paths(root)]
