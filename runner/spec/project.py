"""The workflow's project directory: empty, an existing project, or an experiment."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.experiment.cases import resolve_config_path
from ...kernel.experiment.config_schema import read_yaml, validate_config
from ...kernel.experiment.write_boundary import MAX_FILE_BYTES, MAX_FILES
from ...kernel.git.repository import Repo
from ...kernel.names import BRANCH_PREFIX, CONFIG
from ...kernel.promotion import precheck
from ..authoring.init import create_root_directory
from ..authoring.init.initial_commit import RepositoryInitializer
from ..common import sensitive_files
from ..config.model_config import ModelConfig
from ..config.settings import OFFLINE, Settings
from .jobs import NO_BRANCH

# fmt: off
MANIFESTS = (
    "pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "package.json", "Cargo.toml", "go.mod",
    "pom.xml", "build.gradle", "build.gradle.kts", "Gemfile", "composer.json", "mix.exs", "Package.swift",
    "CMakeLists.txt", "Makefile", "pubspec.yaml", "*.csproj", "*.sln",
)
# fmt: on
NO_MODEL_MESSAGE = (
    "This command needs a model. Add --model NAME, such as --model gemini/gemini-3-flash-preview, "
    f"or list one under `models:` in {CONFIG}."
)


@dataclass(frozen=True)
class Project:
    root: Path
    settings: Settings

    @property
    def repo(self) -> Repo | None:
        return Repo(self.root) if (self.root / ".git").exists() else None

    @property
    def branch(self) -> str:
        """The evolve/* branch that is checked out, or the one that a run would create."""
        current_branch = (self.repo.get_current_branch() if self.repo else None) or ""
        default_branch = BRANCH_PREFIX + (re.sub(r"[^\w-]+", "-", self.root.name).strip("-")[:60] or "run")
        return current_branch if current_branch.startswith(BRANCH_PREFIX) else default_branch

    @property
    def is_experiment(self) -> bool:
        return bool(self.repo) and all(
            (self.root / path).is_file() for path in (CONFIG, self.settings.judge.file)
        )

    @property
    def checked_out_branch(self) -> str:
        """The name under which `evaluate` records its job."""
        return (self.repo and self.repo.get_current_branch()) or NO_BRANCH

    @property
    def judge_paths(self) -> list[Path]:
        """The paths that an experiment hides from every model, and the directories of nested experiments."""
        settings, judge = self.settings, self.settings.judge
        names = ["judge", os.path.dirname(judge.file) or judge.file, "tests/acceptance", *settings.acceptance]
        names += [data.path for data in settings.data if data.side == "judge"]
        names += find_nested_experiments(self.list_paths())
        return [
            path
            for name in (*names, judge.holdout_dir, judge.public_dir)
            if (path := resolve_config_path(self.root, name))
        ]

    def list_paths(self) -> list[str]:
        """Return the project's file paths.

        Without a repository, the walk stops once it exceeds `MAX_FILES`.
        """
        if self.repo:
            return sorted(
                set(self.repo.read_git_records("ls-files", "--cached", "--others", "--exclude-standard"))
            )
        paths: list[str] = []
        for directory, subdirectories, names in os.walk(self.root):
            subdirectories[:] = [
                name
                for name in subdirectories
                if not (name[0] == "." or sensitive_files.is_tool_artifact(name))
            ]
            paths += [os.path.relpath(f"{directory}/{name}", self.root) for name in names]
            if len(paths) > MAX_FILES:
                break
        return sorted(paths)

    def prepare_repository(self, seed_path: Path | None) -> Repo:
        """Create or open the repository, and switch to an evolve/* branch.

        An untracked `seed_path` is excluded from git, so that the checkout stays clean.
        """
        if not self.repo and len(self.list_paths()) > MAX_FILES:
            raise UsageError(f"{self.root} has too many files to become a project. Choose one with -C DIR.")
        initializer = RepositoryInitializer(create_root_directory(self.root), [])
        initializer.prepare_repository()
        repo = initializer.repo
        name = (
            str(seed_path.relative_to(self.root)) if seed_path and seed_path.is_relative_to(self.root) else ""
        )
        if name and repo.read_git_records("ls-files", "--others", "--exclude-standard", "--", name):
            with (repo.common_dir / "info" / "exclude").open("ab") as stream:
                stream.write(os.fsencode("\n/" + re.sub(r"[^\w/.-]", r"\\\g<0>", name) + "\n"))
        if not initializer.head:
            if not initializer.list_project_files():
                repo.run_git("commit", "--allow-empty", "--message", "Start the project")
            initializer.commit_files([], lambda *_: True)
        if repo.get_current_branch() != self.branch:
            head = precheck.require_clean(repo)
            if repo.resolve_commit(f"refs/heads/{self.branch}") in (None, head):
                repo.run_git("switch", "--force-create", self.branch)
        precheck.require_evolve_branch(repo)
        return repo


def find_root(directory: Path) -> Path:
    """Return the project root.

    If the enclosing repository tracks nothing in `directory`, it is a separate project.
    """
    directory = directory.resolve()
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is not a directory.")
    repo = Repo.find_enclosing(directory) if directory.exists() else None
    return repo.root if repo and Repo(directory).read_git_records("ls-files") else directory


def open_project(directory: Path, model: str | None, *, needs_model: bool = True) -> Project:
    """Open the project at `directory`. ratchet.yaml is optional, as are its `goal` and `evolvable`."""
    root = find_root(directory)
    settings = read_settings(root)
    models = [config.resolve_paths(root) for config in settings.models if model in (None, config.name)]
    if model and not models and model != OFFLINE:
        models = [validate_config(ModelConfig, {"name": model}, "--model").resolve_paths(Path.cwd())]
    if needs_model and not models:
        raise UsageError(NO_MODEL_MESSAGE)
    root.mkdir(parents=True, exist_ok=True)
    return Project(root, settings.model_copy(update={"models": models}))


def read_settings(root: Path) -> Settings:
    values = (read_yaml(root / CONFIG) if (root / CONFIG).exists() else None) or {}
    defaults = {"goal": "Meet the seed's criteria.", "evolvable": ["**"]}
    return validate_config(Settings, defaults | values if isinstance(values, dict) else values, CONFIG)


def find_nested_experiments(paths: Iterable[str]) -> list[str]:
    return [path.removesuffix(CONFIG) for path in paths if path.endswith(f"/{CONFIG}")]


def is_seed_file(root: Path, path: str) -> bool:
    file = root / path
    is_small = file.is_file() and not file.is_symlink() and file.stat().st_size <= MAX_FILE_BYTES
    return is_small and is_seed(path, file.read_text("utf-8-sig", "replace"))


def is_seed(path: str, text: str) -> bool:
    """Detect a seed file.

    A seed may contain expected output, so it is hidden from proposers and their code.
    """
    if path.lower().endswith((".yaml", ".yml", ".json")):
        return "ontology_schema" in text.replace("\0", "")  # in UTF-16 too
    return not path.endswith(".py") and bool(
        re.search(r'^ontology_schema *:|"ontology_schema" *:', text, re.M)
    )
