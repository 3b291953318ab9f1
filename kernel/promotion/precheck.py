"""The preconditions of a run on the repository, and the invariants that are checked during it."""

import shlex
from pathlib import Path

from ..errors import UsageError
from ..git.repository import Repo
from ..names import BRANCH_PREFIX, CONFIG


class CheckoutChangedError(UsageError):
    pass


def find_experiment(directory: str | Path) -> Repo:
    """Return the repository of the experiment that contains the directory, or raise UsageError."""
    directory = Path(directory)
    if not directory.is_dir():
        raise UsageError(
            f"There is no directory {directory}. Make an experiment with: {_format_init_command(directory)}"
        )
    repo = Repo.find_enclosing(directory)
    if (
        not repo
        or not (repo.root / CONFIG).is_file()
        or ((directory / CONFIG).is_file() and repo.root != directory.resolve())
    ):
        raise UsageError(
            f"{directory} is not an experiment, which is a git repository with {CONFIG} at its top. "
            f"Make it one with: {_format_init_command(directory)}"
        )
    return repo


def require_evolve_branch(repo: Repo) -> str:
    branch = repo.get_current_branch()
    if branch and branch.startswith(BRANCH_PREFIX):
        return branch
    existing_branch = repo.read_git_output(
        "for-each-ref", "--format=%(refname:short)", "--count=1", f"refs/heads/{BRANCH_PREFIX}"
    )
    switch_command = (
        f"switch {shlex.quote(existing_branch)}" if existing_branch else f"switch -c {BRANCH_PREFIX}run"
    )
    head_description = f"This is the branch {branch}" if branch else "HEAD is detached"
    raise UsageError(
        f"{head_description}, and Ratchet commits only to an {BRANCH_PREFIX}* branch. "
        f"Run: {_format_git_command(repo)} {switch_command}"
    )


def require_clean(repo: Repo) -> str:
    """Return the commit that is checked out. Untracked files are allowed, except the configuration."""
    git_command = _format_git_command(repo)
    if changed := repo.list_dirty_paths(include_untracked=False):
        raise UsageError(
            f"The working tree is not clean: {_format_paths(changed)}.\n"
            f"Commit the changes:  {git_command} commit -a -m 'Update the experiment'\n"
            f"or set them aside:   {git_command} stash"
        )
    if repo.read_git_records("ls-files", "--others", "--exclude-standard", "--", CONFIG):
        raise UsageError(
            f"The working tree is not clean: {CONFIG} is untracked.\n"
            f"Commit it:  {git_command} add {CONFIG} && {git_command} commit -m 'Add {CONFIG}'"
        )
    if not (head := repo.resolve_commit()):
        raise UsageError(f"The repository has no commit. Run: {_format_init_command(repo.root)}")
    return head


def describe_untracked(repo: Repo) -> str | None:
    """Return a message that names the untracked files, which `verify` includes and a run does not."""
    paths = repo.list_untracked()
    return (
        f"The run uses only committed files. These are untracked: {_format_paths(paths)}." if paths else None
    )


def require_unchanged(repo: Repo, branch: str, commit: str, allow_edits: bool = False) -> None:
    """`allow_edits` is for a candidate that was read from the checkout. `check_out` keeps edited files."""
    if repo.read_git_output("rev-parse", "HEAD", "--symbolic-full-name", "HEAD").split() != [
        commit,
        f"refs/heads/{branch}",
    ]:
        raise CheckoutChangedError("HEAD moved during the run, so Ratchet stopped. Nothing was overwritten.")
    if not allow_edits and (changed := repo.list_dirty_paths(include_untracked=False)):
        raise CheckoutChangedError(
            f"The checkout changed during the run ({_format_paths(changed)}), so Ratchet stopped. "
            f"Nothing was overwritten."
        )


def _format_git_command(repo: Repo) -> str:
    return f"git -C {shlex.quote(str(repo.root))}"


def _format_init_command(directory: Path) -> str:
    return f"ratchet init {shlex.quote(str(directory))}"


def _format_paths(paths: list[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5} more" if len(paths) > 5 else "")
