"""Stages a project's files, image and lanes for a `CheckRunner`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.evaluation.lane_pool import LanePool
from ...kernel.experiment.task import CandidateSide, stage_candidate_side
from ...kernel.experiment.write_boundary import MAX_FILES
from ...kernel.git import snapshot
from ...kernel.git.repository import Repo
from ...kernel.promotion.promote import TRAILER
from ...sandbox.docker.lane import LaneSpec
from ...sandbox.docker.run_directory import create_run_directory
from ...sandbox.docker.worktree import list_files, write_file
from ...sandbox.image import build
from ..authoring.init.source_analysis import read_declared_requirements
from ..common.message_callback import MessageCallback
from ..config.settings import Settings
from ..runtime.layer_staging import get_policy_paths
from .check_runner import CheckRunner
from .checkout import Checkout
from .project import find_nested_experiments, is_seed_file
from .session import start_background_task


@contextmanager
def open_check_runner(
    repo: Repo,
    settings: Settings,
    commit: str | None,
    on_message: MessageCallback,
    working_tree: Checkout | None = None,
) -> Iterator[CheckRunner]:
    """Stage `working_tree` if it is given, and otherwise `commit`. Staged files are removed on exit."""
    root, is_committed = repo.root, bool(commit)
    try:
        with create_run_directory() as run_directory:
            if not commit:  # lanes are git worktrees, so they need a repository with a commit
                repo = _create_empty_repository(run_directory / "repository")
                commit = str(repo.resolve_commit())
            repo.prune_worktrees()
            source_directory = run_directory / "main" / "source"
            if working_tree:
                working_tree.copy_files(source_directory)
            else:
                snapshot.export_commit(repo, commit, source_directory)
            withheld_paths = _remove_withheld_files(source_directory)
            requirements = settings.requirements or _read_user_requirements(
                repo, commit, run_directory / "declared", working_tree
            )
            built_image = build.ensure_image(
                requirements, settings.image.base, shell=True, progress=on_message
            )
            project = _stage_project(settings, built_image, root, run_directory / "main")
            is_fresh = settings.isolation == "fresh"
            lane_pool = LanePool(
                project,
                _create_lane_spec(project),
                repo,
                run_directory,
                count=settings.lane_count,
                fresh=is_fresh,
            )
            pool_startup = start_background_task(
                lane_pool.prestart_containers
            )  # a startup failure is reported by the first check
            try:
                yield CheckRunner(
                    project,
                    lane_pool,
                    repo,
                    run_directory,
                    commit,
                    withheld_paths,
                    requirements,
                    working_tree,
                )
            finally:
                pool_startup.exception()
    finally:
        if is_committed:
            repo.prune_worktrees()


def _create_empty_repository(directory: Path) -> Repo:
    directory.mkdir()
    repo = Repo(directory)
    repo.run_git("init", "--initial-branch=main")
    repo.run_git("commit", "--allow-empty", "--message", "Empty base commit")
    return repo


def _stage_project(
    settings: Settings, built_image: build.Image, root: Path, directory: Path
) -> CandidateSide:
    """Hide the same paths as an experiment does. The project's tests run as a check, not as a gate."""
    experiment = settings.model_copy(update={"entry": None})
    excluded_paths = get_policy_paths(directory / "source")
    project = stage_candidate_side(experiment, built_image, root, directory, excluded_paths=excluded_paths)
    if len(project.files) > MAX_FILES:
        raise UsageError(
            f"The project has over {MAX_FILES:,} text files. Narrow `evolvable:` in ratchet.yaml."
        )
    return project


def _create_lane_spec(project: CandidateSide) -> LaneSpec:
    """The project's code only runs in subprocesses, so the fork servers preload none of its imports."""
    preload = ("subprocess",)
    check_container = project.create_container_spec("judge.check_job", preload)
    return replace(project.create_candidate_lane_spec(preload), judge=check_container)


def _remove_withheld_files(source_directory: Path) -> list[str]:
    """Delete seeds and nested experiments, which may contain expected output. Return the deleted paths."""
    paths = list_files(source_directory)
    inner_directories = tuple(find_nested_experiments(paths))
    withheld_paths = [
        path for path in paths if path.startswith(inner_directories) or is_seed_file(source_directory, path)
    ]
    for path in withheld_paths:
        (source_directory / path).unlink()
    return withheld_paths


def _read_user_requirements(
    repo: Repo, commit: str, scratch_directory: Path, working_tree: Checkout | None
) -> list[str]:
    """Return the requirements as the user last wrote them.

    The judge shares the image, so a proposer must not control its packages.
    """
    tree = repo.read_tree(commit)
    edited_paths = [*working_tree.modified_paths, *working_tree.untracked_paths] if working_tree else []
    for path in ("pyproject.toml", "requirements.txt"):
        if working_tree and path in edited_paths:
            snapshot.copy_files(working_tree.root, [path], scratch_directory)
        elif path in tree:
            last_user_commit = repo.read_git_output(
                "rev-list", "-1", "--invert-grep", f"--grep=^{TRAILER}: ", commit, "--", path
            )
            if last_user_commit and (entry := repo.read_tree(last_user_commit).get(path)):
                write_file(f"{scratch_directory}/{path}", repo.read_blobs([entry.blob])[0])
    uses_ruff = "ruff.toml" in (*tree, *edited_paths) or (
        (scratch_directory / "pyproject.toml").exists()
        and b"[tool.ruff" in (scratch_directory / "pyproject.toml").read_bytes()
    )
    return [*read_declared_requirements(scratch_directory)[0], *(["ruff"] if uses_ruff else [])]
