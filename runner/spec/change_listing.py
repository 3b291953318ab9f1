"""The code that the evaluator reads: the diff, every changed file in full, and other files that fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...kernel.git.filters import is_encryption_filter
from ...kernel.git.repository import SUBMODULE
from ..common.diff import format_diff
from ..common.sensitive_files import has_secret_name, redact_secrets
from ..llm.prompts import wrap_in_fence
from .check_runner import CheckRunner
from .project import is_seed
from .prompts import format_file_listing

MAX_CHANGE_CHARACTERS = 300_000
DEFAULT_BRANCHES = ("refs/remotes/origin/HEAD", "refs/heads/main", "refs/heads/master")


@dataclass(frozen=True)
class ChangeListing:
    text: str
    omitted_paths: list[str]  # changed text files beyond MAX_CHANGE_CHARACTERS


def find_base_commit(check_runner: CheckRunner) -> str:
    """For code that Ratchet did not build: the fork point from the default branch, or else the latest change."""
    repo, head = check_runner.repo, check_runner.head
    if default_commit := next(filter(None, map(repo.resolve_commit, DEFAULT_BRANCHES)), None):
        branch_commits = repo.read_git_output(
            "rev-list", "--first-parent", head, f"^{default_commit}"
        ).split()
        if branch_commits and (fork_point := repo.resolve_commit(f"{branch_commits[-1]}^")):
            return fork_point
    return head if check_runner.working_tree else repo.resolve_commit(f"{head}^") or head


def list_changes(check_runner: CheckRunner, base_commit: str, relevant_paths: Sequence[str]) -> ChangeListing:
    """Unchanged files follow the changes, `relevant_paths` first."""
    repo, base_tree = check_runner.repo, check_runner.repo.read_tree(base_commit)
    changed_paths = {
        *repo.read_git_records(
            "diff-tree", "-r", "--name-only", "--no-renames", base_commit, check_runner.head
        )
    }
    if check_runner.working_tree:
        changed_paths |= {
            *check_runner.working_tree.modified_paths,
            *check_runner.working_tree.untracked_paths,
        }
    paths = sorted(path for path in changed_paths if check_runner.is_visible(path))
    old_paths = [path for path in paths if path in base_tree and base_tree[path].mode != SUBMODULE]
    filter_names = repo.filters.get_names(old_paths, base_tree)
    # A file that was encrypted in `base_commit` may have been deleted or cleaned since.
    old_paths = [path for path in old_paths if not is_encryption_filter(filter_names.get(path, ""))]
    old_contents = dict(repo.read_files(base_tree, old_paths))
    for path, content in old_contents.items():
        if is_seed(path, content.decode(errors="replace")):  # a deleted seed still contains expected output
            paths.remove(path)
    sections = {
        path: _format_change(path, old_contents.get(path), check_runner.read_file(path)) for path in paths
    }
    remaining_characters, omitted_paths = MAX_CHANGE_CHARACTERS, []
    for path in sorted(paths, key=lambda path: len(sections[path])):
        remaining_characters -= len(sections[path])
        if remaining_characters < 0:
            sections[path] = f"{path} changed, and is too large to show."
            omitted_paths.append(path)
    parts = [f"# The changes since commit {base_commit[:8]}", *sections.values()] if sections else []
    unchanged_files = {path: text for path, text in check_runner.files.items() if path not in sections}
    if unchanged_files or not parts:
        parts.append(format_file_listing(unchanged_files, [*relevant_paths]))
    return ChangeListing(redact_secrets("\n\n".join(parts)), omitted_paths)


def _format_change(path: str, old_content: bytes | None, new_content: bytes | None) -> str:
    if has_secret_name(path) or b"\0" in (old_content or b"") + (new_content or b""):
        return f"{path} changed, and is not shown because it is binary or may hold secrets."
    old_file, new_file = (
        {} if content is None else {path: content.decode(errors="replace")}
        for content in (old_content, new_content)
    )
    parts = [f"The diff of {path}\n{wrap_in_fence(format_diff(old_file, new_file))}"] if old_file else []
    if new_file:
        parts.append(f"{path} ({'after the change' if old_file else 'new'})\n{wrap_in_fence(new_file[path])}")
    return "\n\n".join(parts)
