"""Validates a client's arguments, so that none can name an arbitrary host file or a program."""

from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.names import CONFIG, STATE
from ...kernel.promotion.precheck import find_experiment
from ..config.settings import OFFLINE
from ..runtime.submission_source import list_worktrees
from ..spec.project import Project, find_nested_experiments, read_settings
from ..spec.seed_registry import locate_seed


def is_experiment(directory: Path) -> bool:
    return (directory / CONFIG).is_file() and (directory / ".git").exists()


def resolve_project(server_root: Path, experiment: str | None) -> Path:
    """Return `server_root`, or the experiment below it. Any other directory might contain a holdout."""
    if not experiment:
        return server_root
    directory = (server_root / experiment).resolve() if experiment.isprintable() else Path("/")
    if directory != server_root and not (directory.is_relative_to(server_root) and is_experiment(directory)):
        raise UsageError(
            f"{experiment!r} is not an experiment in {server_root}, and this server reaches no other."
        )
    return directory


def resolve_worktree(root: Path, directory: str) -> str:
    """Return one of the repository's working trees. A client may name no other directory of the host."""
    path = (root / directory).resolve() if directory.isprintable() else None
    if path not in list_worktrees(find_experiment(root)):
        raise UsageError(
            f"{directory!r} is not a git worktree of {root}, and this server reads no other directory. "
            "Give `files` or `commit` instead."
        )
    return str(path)


def require_listed_model(root: Path, model: str | None) -> None:
    """Require `model` to be listed in ratchet.yaml.

    A model name can contain a command or a URL, and its calls cost the user money.
    """
    if model is not None:
        listed_names = [*dict.fromkeys(config.name for config in read_settings(root).models), OFFLINE]
        if model not in listed_names:
            raise UsageError(
                f"The model must be listed under `models:` in {CONFIG}. There are: {', '.join(listed_names)}."
            )


def require_no_experiment_inside(root: Path) -> None:
    """A nested experiment's directory is hidden from models, but its holdout may be elsewhere in `root`."""
    if nested_experiments := find_nested_experiments(Project(root, read_settings(root)).list_paths()):
        raise UsageError(
            f"{root} holds the experiment {nested_experiments[0]}, whose holdout a model might be shown. "
            "Name it as `experiment`, or start the server in a project of its own."
        )


def resolve_seed_path(root: Path, name: str | None) -> str | None:
    if name is None:
        return None
    path = locate_seed(root, name) if name.isprintable() and len(name) <= 200 else root
    if path.parent != (root / STATE / "seeds").resolve():
        raise UsageError(f"There is no seed {name!r}. Give a name that the `seed` tool has returned.")
    return str(path)
