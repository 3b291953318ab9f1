"""`init`: turns a directory into an experiment, and never overwrites or deletes its files."""

import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from ....kernel.errors import UsageError
from ....kernel.experiment.write_boundary import WriteBoundary
from ....kernel.git.snapshot import list_submodule_files
from ....kernel.names import CONFIG, POLICIES, STATE, create_state_directory
from ....sandbox import package_data
from ....sandbox.docker.worktree import list_files
from ...common import sensitive_files
from ...config.settings import load_settings
from ...runtime.layer_staging import has_policies
from .first_test_run import measure_project_tests
from .initial_commit import RepositoryInitializer, format_truncated_list
from .project_adoption import create_no_source_error, find_ignored_package_data, generate_experiment_files

STARTER_EXAMPLE = "starter"
BOILERPLATE_PREFIXES = (".", "README", "LICENSE", "LICENCE")  # files of an otherwise empty repository


@dataclass(frozen=True)
class Started:
    root: Path
    branch: str
    commit: str
    written: list[str]
    notes: list[str]


def init(
    folder: str | Path, example: str | None = None, say: Callable[[str], None] = lambda _: None
) -> Started:
    """Create an experiment from `example`, or else from the contents of `folder`. It is idempotent."""
    example_files = _read_example(example) if example is not None else {}
    root, notes = create_root_directory(Path(folder)), list[str]()
    initializer = RepositoryInitializer(root, notes)
    written_paths: list[str] = []
    if not example_files and initializer.head and not initializer.is_seeded():
        initializer.resume_evolve_branch()
    if not example_files and all(
        name.startswith(BOILERPLATE_PREFIXES) or sensitive_files.is_tool_artifact(name)
        for name in os.listdir(root)
    ):
        example_files = _read_example(STARTER_EXAMPLE)
    if example_files and _has_content(root, CONFIG, example_files[CONFIG]):
        example_files = {
            path: data for path, data in example_files.items() if not os.path.lexists(root / path)
        }
    written_paths += write_new_files(root, example_files)
    if os.path.lexists(root / CONFIG):
        load_settings(root)
    is_adopted = not (root / CONFIG).exists()
    if is_adopted and not next(root.rglob("*.py"), None):
        raise create_no_source_error(root)
    initializer.prepare_repository()
    project_paths = initializer.list_project_files() if is_adopted else None
    if project_paths is not None:
        written_paths += write_new_files(
            root,
            {
                path: text.encode()
                for path, text in generate_experiment_files(
                    root, project_paths, notes, list_submodule_files(initializer.repo)
                ).items()
            },
        )
        if package_data := find_ignored_package_data(initializer.repo, project_paths):
            notes.append(
                f"Committed although ignored, as the distribution ships them: {format_truncated_list(package_data)}."
            )
            written_paths += package_data
    written_paths += add_policies(root, notes)
    is_seeded = initializer.is_seeded()
    initializer.commit_files(
        written_paths, (lambda *_: False) if is_seeded else _create_path_filter(root, project_paths)
    )
    if not (is_seeded and initializer.is_tagged()):
        initializer.create_branch_and_tag()
    create_state_directory(root)
    if is_adopted:
        notes += measure_project_tests(root, say)
    if uncommitted_paths := initializer.repo.list_dirty_paths():
        notes.append(
            f"Left uncommitted: {format_truncated_list(uncommitted_paths)}. `evolve` needs these committed or stashed."
        )
    return Started(
        root,
        initializer.repo.get_current_branch() or "",
        initializer.repo.resolve_commit() or "",
        written_paths,
        notes,
    )


def list_examples() -> list[str]:
    return sorted(config.parent.name for config in package_data.EXAMPLES.glob(f"*/{CONFIG}"))


def create_root_directory(directory: Path) -> Path:
    root = directory.resolve()
    if root in (Path.home().resolve(), root.parent):
        raise UsageError(f"{root} is too large to become an experiment. Give a directory inside it.")
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{directory} cannot be created as a directory: {error.strerror}.") from None
    if not os.access(root, os.W_OK | os.R_OK):
        raise UsageError(f"{directory} is not writable.")
    return root


def write_new_files(root: Path, files: Mapping[str, bytes]) -> list[str]:
    """Write all `files`, or none if any path conflicts with an existing file."""
    for path, data in files.items():
        parent_paths = [root / parent for parent in Path(path).parents]
        is_blocked = any(
            os.path.lexists(parent_path) and (parent_path.is_symlink() or not parent_path.is_dir())
            for parent_path in parent_paths
        )
        if is_blocked or (os.path.lexists(root / path) and not _has_content(root, path, data)):
            raise UsageError(
                f"{root / path} conflicts with an existing file, and Ratchet overwrites nothing. "
                "Give a new directory."
            )
    for path, data in files.items():
        if not (root / path).exists():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(data)
    return list(files)


def read_directory_files(directory: Path) -> dict[str, bytes]:
    paths = [
        path
        for path in list_files(directory)
        if not sensitive_files.is_tool_artifact(path) and not path.startswith(STATE)
    ]
    return {path: (directory / path).read_bytes() for path in paths}


def _has_content(root: Path, path: str, data: bytes) -> bool:
    return (root / path).is_file() and (root / path).read_bytes().splitlines() == data.splitlines()


def _read_example(name: str) -> dict[str, bytes]:
    if name not in list_examples():
        closest_name = get_close_matches(name.lower(), list_examples(), 1, 0)[0]
        raise UsageError(
            f"There is no example {name}; did you mean {closest_name}? There are: {', '.join(list_examples())}."
        )
    files = read_directory_files(package_data.EXAMPLES / name)
    overrides_policies = any(path.startswith(f"{POLICIES}/") for path in files)
    return _read_shipped_policies() | files if overrides_policies else files


def _read_shipped_policies() -> dict[str, bytes]:
    return {f"{POLICIES}/{path}": data for path, data in read_directory_files(package_data.POLICIES).items()}


def add_policies(root: Path, notes: list[str]) -> list[str]:
    if not os.path.lexists(root / POLICIES):
        return write_new_files(root, _read_shipped_policies())
    if not has_policies(root):
        notes.append(
            f"{POLICIES} is the project's own, so the shipped search policy serves and does not evolve."
        )
    return []


def _create_path_filter(root: Path, project_paths: Collection[str] | None) -> Callable[[str, bool], bool]:
    """Return a predicate that separates the experiment's files from the user's other work.

    Edits to tracked source files count as the user's work.
    """
    settings = load_settings(root)
    judge, evolvable = settings.judge, WriteBoundary(settings.evolvable, (), ())
    judge_paths = [CONFIG, posixpath.dirname(judge.file) or judge.file, judge.public_dir, judge.holdout_dir]
    new_only_paths = [*settings.acceptance, settings.entry, POLICIES if has_policies(root) else None]

    def is_experiment_path(path: str, is_new: bool) -> bool:
        is_new = is_new and (project_paths is None or path in project_paths)
        prefixes = [
            posixpath.normpath(name) for name in [*judge_paths, *(new_only_paths if is_new else ())] if name
        ]
        return any(f"{path}/".startswith(f"{name}/") for name in prefixes) or (
            is_new and evolvable.allows_path(path)
        )

    return is_experiment_path
