"""`harvest`: writes evolved code and its evidence to a new branch or a patch, for the user to merge."""

import itertools
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.evaluation.project_tests.baseline import SuiteSummary
from ...kernel.experiment.cases import resolve_config_path
from ...kernel.file_trees import Files, compute_file_changes
from ...kernel.git.repository import Entry, GitError, Repo
from ...kernel.ledger.generations import GenerationRecord
from ...kernel.names import BRANCH_PREFIX
from ...kernel.outcomes import Outcome
from ...kernel.promotion.promote import TRAILER as GENERATION_TRAILER
from ...kernel.promotion.promote import USER_COMMIT_OPTIONS
from ..common.formatting import format_ratio, format_score
from ..common.message_callback import MessageCallback, ignore_message
from ..common.output_paths import prepare_output_path
from ..common.speedup import Speedup
from ..config.settings import Settings
from ..evolution.comparison import Comparison
from ..evolution.final_score import (
    FinalScore,
    compare_on_all_holdout_files,
    compute_final_score,
    format_final_score,
)
from ..evolution.pareto_front import FrontPoint
from ..reporting.branch_history import BranchHistory, open_branch_history
from ..runtime.experiment_runtime import open_runtime
from ..runtime.task_evaluator import TaskEvaluator
from ..runtime.three_way_merge import (
    REVIEW_PREFIX,
    ConflictError,
    find_base_branch,
    find_merge_base,
    merge_commits,
    merge_three_way,
    read_commit_files,
)
from .front_point import create_point_commit, describe_point, find_front_point
from .recorded_runtime import load_committed_settings

CHAMPION_TRAILER = "Ratchet-Champion"
PLAIN_PATCH_OPTIONS = ("--no-signature", "--no-cover-letter", "--no-attach", "--no-textconv", "--no-ext-diff")

Edits = Mapping[str, str | Entry | None]


@dataclass
class Harvest:
    generations: list[int]
    onto: str | None  # None if no branch contains the initial commit, which is then the base
    files: list[str]
    # Why the program fails or is worse than the initial one; if set, nothing was written.
    failure: str | None = None
    branch: str | None = None
    patch: Path | None = None
    commit: str | None = None
    public_score: float | None = None
    final: FinalScore | None = None
    warnings: list[str] = field(default_factory=list)  # excluded tests, or the absence of a test gate
    next_steps: list[str] = field(default_factory=list)
    point: FrontPoint | None = None  # set if a point of the Pareto front was harvested
    project_tests: SuiteSummary = field(default_factory=SuiteSummary)
    speedup: Speedup | None = None  # on the final cases, with `judge.unit: speedup`


def harvest(
    folder: str | Path,
    say: MessageCallback = ignore_message,
    *,
    generations: Sequence[int] = (),
    patch: str | Path | None = None,
    onto: str | None = None,
    branch: str | None = None,
    candidate: int | None = None,
) -> Harvest:
    """Harvest the whole branch, only the changes of `generations`, or `candidate` of the Pareto front.

    Existing refs and files are not modified.
    """
    if candidate is not None and generations:
        raise UsageError("Give generations or a candidate, not both.")
    patch = None if patch is None else Path(patch)
    with open_branch_history(folder, branch) as branch_history:
        repo = branch_history.repo
        with branch_history.ledger.transaction("DEFERRED"):
            initial_commit, tip = branch_history.seed_commit, _resolve_tip(branch_history)
            point = None if candidate is None else find_front_point(branch_history, candidate)
            promotions = [] if point else _select_promotions(branch_history, generations)
            if not branch_history.repositories.runs.find_run():
                raise UsageError(
                    f"{branch_history.branch} was built from seeds, and has no judge to score it. Merge it with git."
                )
        if not (repo.resolve_commit(initial_commit) and tip):
            raise UsageError(f"git no longer has the commits of {branch_history.branch}.")
        promotions = promotions if generations else _select_reachable(repo, promotions, tip)
        onto = onto or find_base_branch(repo, branch_history.branch, initial_commit)
        if not (parent := repo.resolve_commit(f"refs/heads/{onto}") if onto else initial_commit):
            raise UsageError(f"There is no branch {onto}.")
        if patch and (note := prepare_output_path(patch, replace_tracked=False)):
            say(note)
        if uncommitted := repo.list_dirty_paths(include_untracked=False):
            say(f"Only commits are harvested, so the uncommitted change to {uncommitted[0]} is left out.")
        source = create_point_commit(branch_history, point, tip) if point else tip
        changes = _merge_branch(
            branch_history, parent, source, promotions if generations else None, onto, say
        )
        # Score the result of the merge: its program, judge and settings.
        merged = repo.create_commit(parent, changes, "Not yet scored")
        settings = load_committed_settings(repo, merged)
        _require_same_cases(repo, settings, merged)
        with open_runtime(repo, settings, merged, say) as runtime:
            evaluator, promoted_paths = runtime.primary, _list_promoted_paths(branch_history)
            evolved = {
                path: change
                for path, change in changes.items()
                if path in promoted_paths or evaluator.task.boundary.allows_path(path)
            } or changes
            result = Harvest([row.number for row in promotions], onto, sorted(evolved), point=point)
            say("Running the gates and the final cases.")
            _score_program(result, evaluator, branch_history, tip, merged)
            if result.failure:
                return result
            trailers = [
                f"Seed: {initial_commit}",
                f"Image: {evaluator.task.image.id}",
                f"Basis: {evaluator.gates.evaluation_fingerprint}",
            ]
        trailers += [] if generations or point else [f"{CHAMPION_TRAILER}: {tip}"]
        task_changes = {path: change for path, change in changes.items() if path not in evolved}
        start = (
            repo.create_commit(parent, task_changes, f"Bring the task from {branch_history.branch}")
            if task_changes
            else parent
        )
        message = _build_commit_message(branch_history, result, promotions, trailers)
        result.commit = repo.commit_tree(f"{merged}^{{tree}}", start, message)
        _write_branch_or_patch(branch_history, result, parent, result.commit, patch)
        return result


def _resolve_tip(branch_history: BranchHistory) -> str | None:
    """Return the branch tip, excluding a promotion that may still be reverted, or the champion if the branch
    is deleted.
    """
    tip = branch_history.repo.resolve_commit(f"refs/heads/{branch_history.branch}")
    pending = branch_history.repositories.generations.find_open_generation()
    if tip and pending and pending.promoted_commit == tip:
        return pending.base_commit
    return tip or branch_history.repo.resolve_commit(branch_history.champion_commit)


def _select_reachable(repo: Repo, promotions: list[GenerationRecord], tip: str) -> list[GenerationRecord]:
    """Omit promotions that a reset removed. Trailers survive a rebase; if a squash left none, keep all."""
    numbers = set(
        repo.read_git_output("log", f"--format=%(trailers:key={GENERATION_TRAILER},valueonly)", tip).split()
    )
    return [row for row in promotions if str(row.number) in numbers] or promotions


def _list_promoted_paths(branch_history: BranchHistory) -> set[str]:
    finished = branch_history.repositories.generations.list_finished()
    return {path for row in finished if row.outcome is Outcome.DEPLOYED for path in row.changed_files}


def _merge_branch(
    branch_history: BranchHistory,
    parent: str,
    tip: str,
    promotions: Sequence[GenerationRecord] | None,
    onto: str | None,
    on_message: MessageCallback,
) -> Edits:
    """Return the edits that merge `tip` into `parent`, with every promotion or only with `promotions`."""
    repo, base = branch_history.repo, _find_last_merged_commit(branch_history, parent, tip)
    paths = _list_promoted_paths(branch_history) if promotions else set()
    try:
        changes = merge_commits(repo, parent, base, tip, excluded_paths=paths)
    except ConflictError as conflict:
        raise UsageError(_format_conflict_error(repo, conflict, onto, base)) from None
    if promotions:
        before = read_commit_files(repo, parent, paths)
        changes |= compute_file_changes(
            before, _apply_generations(repo, before, base, tip, promotions, paths, onto, on_message)
        )
    if not changes:
        raise UsageError(
            f"There is nothing to harvest: {onto or 'the initial commit'} already has these changes."
        )
    return changes


def _require_same_cases(repo: Repo, settings: Settings, merged: str) -> None:
    """Case and data directories are read from the checkout, which must therefore have those of `merged`."""
    names = [settings.judge.public_dir, settings.judge.holdout_dir, *(data.path for data in settings.data)]
    directories = [directory for name in names if (directory := resolve_config_path(repo.root, name))]
    tree, index = repo.read_tree(merged), repo.read_index()
    differing = [path for path in sorted({*tree, *index}) if tree.get(path) != index.get(path)]
    for path in (*differing, *repo.list_dirty_paths(include_untracked=False)):
        if any((repo.root / path).is_relative_to(directory) for directory in directories):
            raise UsageError(
                f"{path} differs between the checkout and the harvest, and cases and data are read from the "
                "checkout. Commit it, or merge the original branch into the evolve branch, and harvest there."
            )


def _score_program(
    result: Harvest, evaluator: TaskEvaluator, branch_history: BranchHistory, tip: str, merged: str
) -> None:
    """Set `result.public_score`, `result.final` and `result.failure` for the program of commit `merged`."""
    program = evaluator.read_files(merged)
    with suppress(UsageError):  # the tip may fail the merged judge; only the merged program must pass it
        evaluator.measure_baseline(evaluator.read_files(tip), tip)
    screening = evaluator.verify_program(program)
    result.warnings, result.project_tests = (
        evaluator.gates.get_test_warnings(),
        evaluator.gates.get_suite_summary(),
    )
    if screening.failed_at:
        result.failure = f"it fails at {screening.failed_at}: {screening.reason}"
        return
    result.public_score = screening.score
    initial = evaluator.read_files(branch_history.seed_commit)
    final = result.final = compute_final_score(evaluator, initial, program, branch_history.branch)
    result.speedup = final.speedup if final else None
    has_interval = final and final.gain and final.gain.margin is not None
    if evaluator.task.cases.holdout_files and not has_interval:
        comparison = compare_on_all_holdout_files(evaluator, initial, program)
        result.failure = _describe_regression(comparison, "holdout cases")
    elif final:
        comparison = Comparison(
            final.cases,
            final.seed,
            final.harvested,
            final.gain,
            final.seed_failures,
            final.harvested_failures,
            final.objectives,
        )
        result.failure = _describe_regression(comparison, "final cases")


def _describe_regression(comparison: Comparison, case_label: str) -> str | None:
    failure_count, gain = comparison.champion_failures, comparison.gain
    if failure_count > comparison.initial_failures or failure_count == comparison.cases:
        return (
            f"it fails {failure_count} of the {comparison.cases} {case_label}, "
            f"and the initial program fails {comparison.initial_failures}."
        )
    if gains := [each.gain for each in comparison.objectives.values()]:  # a trade-off is no regression
        is_better_in_any = any(each.mean > (each.margin or 0) for each in gains)
        gain = None if is_better_in_any else min(gains, key=lambda each: each.mean + (each.margin or 0))
    if gain and gain.mean + (gain.margin or 0) < 0:
        return f"it is worse than the initial program on the {case_label}: the gain is {gain}."
    return None


def _select_promotions(branch_history: BranchHistory, numbers: Sequence[int]) -> list[GenerationRecord]:
    for number in sorted(numbers):
        branch_history.validate_generation_number(number)
    finished = branch_history.repositories.generations.list_finished()
    deployed = [row for row in finished if row.outcome is Outcome.DEPLOYED]
    if not deployed:
        raise UsageError(f"There is nothing to harvest: {branch_history.branch} has had no promotion.")
    if unpromoted := {*numbers} - {row.number for row in deployed}:
        latest = ", ".join(str(row.number) for row in deployed[-20:])
        raise UsageError(f"Generation {min(unpromoted)} promoted nothing. These did: {latest}.")
    return [row for row in deployed if not numbers or row.number in numbers]


def _apply_generations(
    repo: Repo,
    files: Files,
    base: str,
    tip: str,
    promotions: Sequence[GenerationRecord],
    paths: Collection[str],
    onto: str | None,
    on_message: MessageCallback,
) -> Files:
    """Apply `promotions` to `files`, in order with the manual commits from `base` to `tip`."""

    def merge_change(old: str, new: str) -> Files:
        return merge_three_way(
            repo, files, read_commit_files(repo, old, paths), read_commit_files(repo, new, paths)
        )

    def apply_manual_commits(start: str, end: str) -> None:
        nonlocal files
        for commit in repo.read_git_output(
            "rev-list", "--reverse", *USER_COMMIT_OPTIONS, f"{start}..{end}"
        ).split():
            try:
                files = merge_change(f"{commit}^", commit)
            except ConflictError as conflict:  # it depends on another generation, or was already harvested
                on_message(
                    f"Commit {commit[:8]} conflicts with these generations in {conflict}, and is left out."
                )

    for row in promotions:
        assert row.base_commit and row.promoted_commit
        apply_manual_commits(base, row.base_commit)
        base = row.promoted_commit
        try:
            files = merge_change(row.base_commit, base)
        except ConflictError as conflict:
            raise UsageError(
                f"Generation {row.number} conflicts with {onto or 'the initial commit'} in {conflict}. Nothing was "
                "written. Add the earlier generations that it builds on, or harvest the champion."
            ) from None
    apply_manual_commits(base, tip)
    return files


def _find_last_merged_commit(branch_history: BranchHistory, parent: str, tip: str) -> str:
    """Return the latest commit of the evolve branch whose changes `parent` contains."""
    repo = branch_history.repo
    base: str = find_merge_base(repo, parent, tip) or branch_history.seed_commit
    # A merged harvest shares no commit with the champion, but its trailer names the last harvested commit.
    merged = repo.read_git_output(
        "log", f"--format=%(trailers:key={CHAMPION_TRAILER},valueonly)", f"{base}..{parent}"
    ).split()
    newer_commits = set(repo.read_git_output("rev-list", f"{base}..{tip}").split())
    return next((commit for commit in merged if commit in newer_commits), base)


def _format_conflict_error(repo: Repo, conflict: ConflictError, onto: str | None, base: str) -> str:
    git = f"git -C {shlex.quote(str(repo.root))}"
    return (
        f"The champion conflicts with what has changed on {onto} in {conflict}. Nothing was written.\n"
        f"Harvest onto a branch from before that change, and resolve the conflict when you merge:\n"
        f"  {git} branch before {base[:12]}\n  ratchet harvest --onto before"
    )


def _build_commit_message(
    branch_history: BranchHistory,
    result: Harvest,
    promotions: Sequence[GenerationRecord],
    trailers: Sequence[str],
) -> str:
    trials = branch_history.ledger.summary.count_trials(branch=branch_history.branch)
    numbers = result.generations
    subject = f"generation {numbers[0]}" if len(numbers) == 1 else f"{len(numbers)} promotions"
    subject = f"candidate {result.point.candidate}" if result.point else subject
    lines = [f"Harvest {subject} from {branch_history.branch}", ""]
    lines += [_sanitize_line(describe_point(result.point), None), ""] if result.point else []
    lines += format_final_score(result.final)
    is_speedup = result.speedup is not None
    if result.speedup and result.final:
        call_count = round(result.final.metric_totals.get("checked_calls", 0))
        lines[0] = f"Make {_get_subject_name(branch_history)} {format_ratio(result.speedup.ratio)}"
        lines += [f"It behaves like the original on the {call_count:,} calls of those cases."] * bool(
            call_count
        )
    lines += [f"Project tests passed: {result.project_tests.enforced}."] * bool(result.project_tests.enforced)
    lines += [
        f"Public score: {format_score(result.public_score, is_speedup)}",
        *(_sanitize_line(text, None) for text in result.warnings),
        "",
    ]
    lines.append(f"Trials on the branch: {trials}.")
    level_note = (
        "The holdout is files, so each trial's verdict states its own significance level."
        if branch_history.has_holdout_files
        else "All trials against one champion together promote an equal challenger with a chance of at most 1%."
    )
    lines += [level_note] if promotions else []
    for row in promotions:
        winner = branch_history.history.get_candidate_record(row.candidate)
        description = f"{row.layer} by {winner.model}, public score {format_score(winner.score, is_speedup)}"
        lines += [
            "",
            f"Generation {row.number} ({(row.promoted_commit or '')[:8]}): {_sanitize_line(description)}",
        ]
        lines += [f"  Change: {_sanitize_line(winner.note or winner.strategy)}"]
        lines += [f"  Trial: {_sanitize_line(row.reason)}"]
    return "\n".join([*lines, "", *trailers, ""])


def _get_subject_name(branch_history: BranchHistory) -> str:
    """Return the first name that the goal quotes in backticks."""
    match = re.search(r"`([\w.:]{1,80})`", branch_history.settings.get("goal", ""))
    return match[1] if match else "the program"


def _sanitize_line(text: str, max_length: int | None = 200) -> str:
    """Collapse `text` to one printable line.

    A separate line could be parsed as a trailer or the start of a patch.
    """
    return "".join(filter(str.isprintable, " ".join(text.split())))[:max_length]


def _write_branch_or_patch(
    branch_history: BranchHistory, result: Harvest, parent: str, commit: str, patch: Path | None
) -> None:
    repo = branch_history.repo
    suffix = f"c{result.point.candidate}" if result.point else f"g{result.generations[-1]}"
    name = f"{branch_history.branch.removeprefix(BRANCH_PREFIX)}-{suffix}"
    initial_commit = branch_history.seed_commit[:12]
    switch = (
        f"git switch {shlex.quote(result.onto)}" if result.onto else f"git switch -c main {initial_commit}"
    )
    if patch:
        prefixes = ("--src-prefix=a/", "--dst-prefix=b/")
        patch.write_bytes(
            repo.run_git("format-patch", "--stdout", *PLAIN_PATCH_OPTIONS, *prefixes, f"{parent}..{commit}")
        )
        result.patch = patch.absolute()
        steps = [switch, f"git am --keep-cr {shlex.quote(str(result.patch))}"]
    else:
        result.branch = _create_review_branch(repo, name, parent, commit)
        steps = [f"git show {shlex.quote(result.branch)}", switch, f"git merge {shlex.quote(result.branch)}"]
    result.next_steps = [*steps, f"git tag {shlex.quote(f'seed-{name}')}"]


def _create_review_branch(repo: Repo, name: str, parent: str, commit: str) -> str:
    # git cannot have both a branch `review` and branches under it.
    stem = f"review-{name}" if repo.resolve_commit("refs/heads/review") else REVIEW_PREFIX + name
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    unused_name = next(name for name in names if not repo.resolve_commit(f"refs/heads/{name}"))
    try:
        repo.sync_objects(commit, parent)
        repo.update_ref(f"refs/heads/{unused_name}", commit, None, "ratchet harvest")
    except GitError as error:
        raise GitError(
            f"{error}\nThe harvest is commit {commit}; `git branch NAME {commit}` keeps it."
        ) from None
    return unused_name
