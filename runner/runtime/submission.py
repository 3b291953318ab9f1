"""Turns a user's changes into a candidate for the current champion. `try` and `submit` share it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile

from ...kernel.errors import UsageError
from ...kernel.experiment.cases import resolve_config_path
from ...kernel.experiment.write_boundary import MAX_FILE_BYTES, MAX_TOTAL_BYTES, BoundaryError
from ...kernel.file_trees import Files, compute_file_changes
from ...kernel.names import POLICIES
from ...kernel.outcomes import Outcome, ScreeningResult, create_gate_statuses
from ...kernel.promotion.promote import USER_COMMIT_OPTIONS
from .experiment_runtime import ExperimentRuntime
from .layer_staging import PROMPTS_FILE
from .submission_source import Source, SourceChanges, read_source_changes
from .task_evaluator import TaskEvaluator
from .three_way_merge import ConflictError, merge_three_way

MAX_PROMOTION_BASES = 20


@dataclass
class SubmittedProgram:
    evaluator: TaskEvaluator  # of the evolution layer that the changes belong to
    files: Files | None = None  # None if `failure` is set
    failure: ScreeningResult | None = None  # a violation of the write boundary
    left_out: list[str] = field(
        default_factory=list
    )  # changed paths that are neither evolvable nor protected
    merged: list[str] = field(default_factory=list)  # paths that got changes of a newer champion


def build_submitted_program(runtime: ExperimentRuntime, head: str, source: Source) -> SubmittedProgram:
    """Raise UsageError if the changes conflict with a manual commit that the source lacks."""
    changes, program = read_source_changes(runtime.repo, head, source), SubmittedProgram(runtime.primary)
    if source.is_checkout_of(runtime.repo):
        changes = _omit_untracked_cases(runtime, head, changes)
    try:
        evolvable_paths = _select_evolvable_paths(runtime, changes, program.left_out)
        base_files = {
            **runtime.read_policy_files(changes.base_commit),
            **runtime.primary.read_files(changes.base_commit),
        }
        texts = _read_texts(changes, evolvable_paths)
        edits = {path: text for path, text in texts.items() if text != base_files.get(path)}
        evaluator = program.evaluator = _select_evaluator(runtime, list(edits))
    except BoundaryError as error:
        gates = create_gate_statuses(runtime.primary.gates.project_suite is not None)
        gates["write"] = "failed"
        program.failure = ScreeningResult(Outcome.VALIDATION_FAILED, str(error), "write", gates)
        return program
    edited_files = evaluator.read_files(changes.base_commit) | edits
    submitted_files = {path: text for path, text in edited_files.items() if text is not None}
    program.files = _merge_with_champion(evaluator, submitted_files, changes.base_commit, head)
    program.merged = sorted(compute_file_changes(submitted_files, program.files))
    return program


def _omit_untracked_cases(runtime: ExperimentRuntime, head: str, changes: SourceChanges) -> SourceChanges:
    """Case and data directories are read from the checkout and need no commit, so their files are no change."""
    root, settings, tree = runtime.repo.root, runtime.settings, runtime.repo.read_tree(head)
    names = [settings.judge.public_dir, settings.judge.holdout_dir, *(data.path for data in settings.data)]
    directories = {resolve_config_path(root, name) for name in names}
    paths = [path for path in changes.paths if path in tree or directories.isdisjoint((root / path).parents)]
    return replace(changes, paths=paths)


def _select_evolvable_paths(
    runtime: ExperimentRuntime, changes: SourceChanges, left_out: list[str]
) -> list[str]:
    """Append the ordinary paths to `left_out`. Raise BoundaryError for a change to any other fixed path."""
    root, settings, boundary = runtime.repo.root, runtime.settings, runtime.primary.task.boundary
    holdout_directory = resolve_config_path(root, settings.judge.holdout_dir)
    evolvable_paths, forbidden_paths = list[str](), list[str]()
    for path in changes.paths:
        if boundary.allows_path(path) or (
            runtime.owns_policy and runtime.policy.task.boundary.allows_path(path)
        ):
            evolvable_paths.append(path)
        elif not changes.is_current(path):
            (left_out if boundary.is_ordinary_path(path) else forbidden_paths).append(path)
    for path in forbidden_paths[:1]:
        if holdout_directory and (root / path).is_relative_to(holdout_directory):
            raise BoundaryError(
                "judge.holdout_dir is protected, and no candidate may change it"
            )  # names no case
        boundary.require_allowed_path(path)
    return evolvable_paths


def _read_texts(changes: SourceChanges, paths: list[str]) -> dict[str, str | None]:
    texts: dict[str, str | None] = {}
    total_bytes = 0
    for path in paths:
        contents = changes.read_contents(path)
        total_bytes += len(contents or b"")
        if len(contents or b"") > MAX_FILE_BYTES or total_bytes > MAX_TOTAL_BYTES:
            raise BoundaryError(
                f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MB for a file, "
                f"or of {MAX_TOTAL_BYTES >> 20} MB for all files"
            )
        try:
            texts[path] = None if contents is None else contents.decode()
        except UnicodeDecodeError:
            raise BoundaryError(f"{path} is not UTF-8 text") from None
    return texts


def _select_evaluator(runtime: ExperimentRuntime, edited_paths: list[str]) -> TaskEvaluator:
    policy_paths = [path for path in edited_paths if runtime.owns_policy and path.startswith(f"{POLICIES}/")]
    if not policy_paths:
        return runtime.primary
    if policy_paths != edited_paths:
        raise BoundaryError("a candidate may change the policy or the solution, but never both")
    if not all(map(runtime.policy.is_path_evaluated, policy_paths)):
        raise BoundaryError(f"{PROMPTS_FILE} is measured only by paid calls, which only `evolve` makes")
    return runtime.policy


def _merge_with_champion(evaluator: TaskEvaluator, files: Files, base_commit: str, head: str) -> Files:
    """Add to `files` what the champion has gained since they were copied from it.

    A promotion is a new commit, so git's merge base stays behind for an author who keeps editing a promoted
    change. Each promotion that directly follows `base_commit` is therefore a possible base too, and the most
    similar base that merges is used. A manual commit is never a base, so a merge cannot undo one.
    """
    if base_commit == head:
        return files
    repo, champion = evaluator.repo, evaluator.read_files(head)
    commit_range = f"{base_commit}..{head}"
    manual_commits = repo.read_git_output(
        "rev-list", *USER_COMMIT_OPTIONS, commit_range, "--", *champion
    ).split()
    later_commits = repo.read_git_output(
        "rev-list", "--first-parent", "--reverse", commit_range, "--"
    ).split()
    promotions = list(takewhile(lambda commit: commit not in manual_commits, later_commits))
    bases = [
        evaluator.read_files(commit) for commit in (*promotions[::-1][:MAX_PROMOTION_BASES], base_commit)
    ]
    *closer_bases, last_base = sorted(bases, key=lambda base: _count_differing_lines(base, files))
    for base in closer_bases:
        with suppress(ConflictError):
            return merge_three_way(repo, champion, base, files)
    try:
        return merge_three_way(repo, champion, last_base, files)
    except ConflictError as conflict:
        raise UsageError(
            f"The changes are based on {base_commit[:8]}, and conflict with later commits in {conflict}. "
            f"Nothing was evaluated. Merge the champion into them first: git merge {head[:12]}"
        ) from None


def _count_differing_lines(first: Files, second: Files) -> int:
    line_count = 0
    for path in compute_file_changes(first, second):
        counts = Counter(first.get(path, "").splitlines())
        counts.subtract(second.get(path, "").splitlines())
        line_count += sum(map(abs, counts.values()))
    return line_count
