"""Advances the branch, such that a crash between any two steps is recoverable.

A commit and its ledger row are flushed to disk first. Then the ref is updated by one compare-and-swap, and then the
checkout. `recover_promotion` determines the last completed step from the ledger and the ref.
"""

import time
from pathlib import Path

from ..evaluation.approval import Approval
from ..file_trees import compute_file_changes
from ..git.checkout import check_out
from ..git.repository import GitError, Repo
from ..ledger import BranchLedger
from ..ledger.generations import Generation
from ..names import SPEC_LAYER
from ..outcomes import Outcome
from .precheck import CheckoutChangedError, require_unchanged

TRAILER = "Ratchet-Generation"
USER_COMMIT_OPTIONS = ("--first-parent", "--invert-grep", f"--grep=^{TRAILER}: ")  # options of `git rev-list`
STALE_LOCK_SECONDS = 2.0


def promote_candidate(
    repo: Repo, branch: BranchLedger, approval: Approval, message: str, allow_edits: bool = False
) -> list[str]:
    """Commit the approved files and move the branch to them. Call it outside a ledger transaction.

    Return a note for each untracked file that had to be renamed. If the checkout has changed or git fails before
    the ref moves, finish the generation as `commit_failed` and raise.
    """
    approval.verify_record(branch)
    with repo.cache_configuration():
        commit = _advance_branch(repo, branch, approval, message, allow_edits)
        return check_out(repo, branch.name, approval.generation.base_commit, commit)


def _advance_branch(
    repo: Repo, branch: BranchLedger, approval: Approval, message: str, allow_edits: bool
) -> str:
    generation, base_commit = approval.generation, approval.generation.base_commit
    changes = compute_file_changes(approval.champion_files, approval.candidate.files or {})
    try:
        require_unchanged(repo, branch.name, base_commit, allow_edits)
        commit = repo.create_commit(base_commit, changes, f"{message}\n\n{TRAILER}: {generation.number}\n")
        repo.sync_objects(commit, base_commit)
        generation.promoted_commit = commit
        branch.generations.save_generation(generation)
        branch.ledger.sync_to_disk()
        swap_ref(repo, branch.name, base_commit, commit)
    except (CheckoutChangedError, GitError) as error:
        if (
            not generation.promoted_commit
            or repo.resolve_commit(f"refs/heads/{branch.name}") != generation.promoted_commit
        ):
            generation.promoted_commit = None
            branch.generations.finish_generation(generation, Outcome.COMMIT_FAILED, str(error))
        raise
    return commit


def record_deployment(branch: BranchLedger, generation: Generation) -> None:
    """Record that a process is running on the promoted commit, which finishes the generation."""
    with branch.ledger.transaction():
        result = branch.candidates.get_candidate(generation.candidate or 0).screening
        verdict = branch.trials.find_generation_result(generation.number)
        evidence = result if generation.layer == SPEC_LAYER else verdict
        assert result and evidence and generation.promoted_commit
        branch.generations.finish_generation(generation, Outcome.DEPLOYED, evidence.reason)
        branch.state.set_champion_commit(generation.promoted_commit)
        if generation.layer in (SPEC_LAYER, branch.searches.get_primary_layer()):
            branch.state.set_champion_scores(result.score, verdict.challenger_score if verdict else None)


def revert_promotion(repo: Repo, branch: BranchLedger, generation: Generation, reason: str) -> str:
    """Undo a promotion with a new commit, and return that commit."""
    promoted = str(generation.promoted_commit)
    message = f"Revert generation {generation.number}\n\nThis reverts commit {promoted}: {reason}"
    tree = f"{generation.base_commit}^{{tree}}"
    commit = repo.commit_tree(tree, promoted, f"{message}\n\n{TRAILER}: {generation.number}\n")
    repo.sync_objects(commit, promoted)
    generation.rollback_commit = commit
    branch.generations.save_generation(generation, reason)
    branch.ledger.sync_to_disk()
    swap_ref(repo, branch.name, promoted, commit)
    check_out(repo, branch.name, promoted, commit)
    _record_revert(branch, generation, reason)
    return commit


def recover_promotion(repo: Repo, branch: BranchLedger) -> None:
    """Complete an interrupted promotion or revert. The caller must hold the run lock."""
    with repo.acquire_write_lock():
        if (generation := branch.generations.find_open_generation()) and generation.promoted_commit:
            _clear_stale_locks(repo, branch.name)
            _reconcile_with_ref(repo, branch, generation)


def swap_ref(repo: Repo, branch_name: str, old_commit: str, new_commit: str) -> None:
    repo.update_ref(f"refs/heads/{branch_name}", new_commit, old_commit, "ratchet")


def _reconcile_with_ref(repo: Repo, branch: BranchLedger, generation: Generation) -> None:
    head, promoted = repo.resolve_commit(f"refs/heads/{branch.name}"), str(generation.promoted_commit)
    record = branch.generations.find_record(generation.number)
    revert_reason = record.reason if record else ""
    if head == generation.base_commit:
        generation.promoted_commit = None
        branch.generations.save_generation(generation)
    elif head == promoted:
        check_out(repo, branch.name, generation.base_commit, promoted)
        if generation.rollback_commit:
            revert_promotion(repo, branch, generation, revert_reason)
    elif head and head == generation.rollback_commit:
        check_out(repo, branch.name, promoted, head)
        _record_revert(branch, generation, revert_reason)
    elif (
        head
        and repo.resolve_commit(promoted)
        and not repo.read_git_output("rev-list", "-1", promoted, f"^{head}")
    ):
        record_deployment(branch, generation)  # the promoted commit is an ancestor of a later commit
    else:
        generation.promoted_commit = None
        reason = "the branch was moved during the promotion"
        branch.generations.finish_generation(generation, Outcome.COMMIT_FAILED, reason)


def _record_revert(branch: BranchLedger, generation: Generation, reason: str) -> None:
    with branch.ledger.transaction():
        branch.generations.finish_generation(generation, Outcome.DEPLOY_FAILED, reason)
        branch.state.set_champion_commit(str(generation.rollback_commit))


def _clear_stale_locks(repo: Repo, branch: str) -> None:
    """Delete the lock files of a killed git.

    A running git is assumed to release its locks within `STALE_LOCK_SECONDS`.
    """
    locks = [
        repo.git_dir / "index.lock",
        repo.git_dir / "HEAD.lock",
        repo.common_dir / f"refs/heads/{branch}.lock",
        repo.git_dir / "reftable/tables.list.lock",
        repo.common_dir / "reftable/tables.list.lock",
    ]
    deadline = time.monotonic() + STALE_LOCK_SECONDS
    while any(lock.exists() for lock in locks) and time.monotonic() < deadline:
        time.sleep(0.02)
    for lock in filter(Path.exists, locks):  # with reftable, refs/heads is a file
        lock.unlink(missing_ok=True)
