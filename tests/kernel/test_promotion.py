import os
import shutil
import signal
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ratchet.kernel.evaluation.approval import (
    Approval,
    InvalidApprovalError,
    Rejection,
    TrialRunner,
    approve_checked_step,
)
from ratchet.kernel.evaluation.trial_plan import TrialPlan
from ratchet.kernel.git.repository import GitError, Repo
from ratchet.kernel.ledger import Ledger
from ratchet.kernel.ledger.candidates import Candidate
from ratchet.kernel.ledger.trials import TrialResult
from ratchet.kernel.outcomes import Outcome, ScreeningResult
from ratchet.kernel.promotion import promote as promotion
from ratchet.kernel.promotion.precheck import CheckoutChangedError
from tests.support.experiments import Experiment, wait_until, write_files
from tests.support.git_tools import requires_git

BRANCH = "evolve/test"
BEFORE = {"solution.py": "old = 1\n", "gone/file.py": "gone = 1\n"}
AFTER = {"solution.py": "new = 2\n", "added/file.py": "added = 2\n"}


class CrashError(Exception):
    pass


class CrashingRepo(Repo):
    """Raises CrashError instead of running git command number `crash_at`, counted from 1."""

    def __init__(self, root, crash_at):
        super().__init__(root)
        self.commands_until_crash = crash_at

    def run_git(self, *arguments, **options):
        self.commands_until_crash -= 1
        if self.commands_until_crash == 0:
            raise CrashError
        return super().run_git(*arguments, **options)


def approve_files(branch_ledger, generation, verdict, committed_files=BEFORE):
    """Record `verdict` for a trial of AFTER against BEFORE, and return the kernel's decision on it."""
    candidate = Candidate("solution", files=AFTER, screening=ScreeningResult(score=1, fingerprint="after"))
    branch_ledger.candidates.save_proposal(candidate, BEFORE)
    generation.candidate = candidate.id
    task = SimpleNamespace(
        layer="solution",
        image=SimpleNamespace(id="image"),
        read_evolvable_files=lambda repo, commit: committed_files,
    )
    gates = SimpleNamespace(task=task, evaluation_fingerprint="basis", get_test_warnings=lambda limit: [])
    holdout = SimpleNamespace(plan=TrialPlan(None, None), run_trial=lambda *_: verdict)
    trials = TrialRunner(None, branch_ledger, gates, holdout, BEFORE, generation.base_commit)
    return trials.decide_challenge(generation, candidate, verify_champion=lambda: None)


def create_scenario(directory):
    experiment = Experiment(directory, BEFORE)
    branch_ledger, initial_commit = (
        Ledger(experiment.root).open_branch(BRANCH),
        experiment.run_git("rev-parse", "HEAD"),
    )
    generation = branch_ledger.generations.begin_generation("solution", initial_commit, 1, 1)
    approval = approve_files(branch_ledger, generation, TrialResult(better=True, reason="won"))

    def promote(repo=None):
        return promotion.promote_candidate(repo or Repo(experiment.root), branch_ledger, approval, "Better")

    def recover_generation():
        promotion.recover_promotion(Repo(experiment.root), branch_ledger)
        return next(iter(experiment.execute_sql("SELECT * FROM generations")), None)

    return SimpleNamespace(**locals(), run_git=experiment.run_git, root=experiment.root)


@pytest.fixture
def scenario(tmp_path):
    return create_scenario(tmp_path)


def assert_checkout_is(scenario, expected_files):
    assert {
        path: (scenario.root / path).read_text() for path in BEFORE | AFTER if (scenario.root / path).exists()
    } == expected_files
    assert scenario.run_git("status", "--porcelain") == ""


def test_promote_and_revert_each_create_one_commit(scenario):
    scenario.promote()
    assert_checkout_is(scenario, AFTER)
    assert not (scenario.root / "gone").exists()
    promotion.revert_promotion(
        Repo(scenario.root), scenario.branch_ledger, scenario.generation, "no successor"
    )
    assert_checkout_is(scenario, BEFORE)
    assert scenario.run_git("rev-parse", "HEAD~2") == scenario.initial_commit
    assert (
        scenario.recover_generation()["outcome"],
        scenario.branch_ledger.generations.find_open_generation(),
    ) == ("deploy_failed", None)


def test_approval_is_issued_only_by_kernel_after_a_win(scenario):
    with pytest.raises(InvalidApprovalError, match="Only the kernel"):
        Approval(scenario.generation, scenario.approval.candidate, BEFORE, object())
    assert isinstance(
        approve_files(scenario.branch_ledger, replace(scenario.generation, number=2), TrialResult()),
        Rejection,
    )
    scenario.branch_ledger.trials.save_result(1, None)
    with pytest.raises(InvalidApprovalError):
        approve_checked_step(scenario.branch_ledger, scenario.generation, scenario.approval.candidate, BEFORE)


def test_rejection_omits_trial_explanation_and_records_it_in_the_generation(tmp_path):
    branch_ledger = Ledger(tmp_path).open_branch(BRANCH)
    generation = branch_ledger.generations.begin_generation("solution", "base", 1, 1)
    verdict = TrialResult(False, Outcome.VERIFICATION_FAILED, "score", "secret input", "secret output")
    rejection = approve_files(branch_ledger, generation, verdict)
    assert "secret" not in repr(rejection)
    rejection.finish_generation(branch_ledger, generation)
    record = branch_ledger.generations.find_record(1)
    assert (record.outcome, record.reason) == (Outcome.VERIFICATION_FAILED, "secret input")


def test_approval_is_refused_when_champion_differs_from_base_commit(scenario):
    committed_files = {**BEFORE, "added.py": ""}
    with pytest.raises(InvalidApprovalError, match="differs from the files of commit"):
        approve_files(scenario.branch_ledger, scenario.generation, TrialResult(better=True), committed_files)


def test_finish_generation_flushes_after_outermost_transaction_commits(scenario, monkeypatch):
    outcomes_at_flush = []

    def record_flush(_):
        with Ledger(scenario.root) as other_connection:
            outcomes_at_flush.append(other_connection.get_branch(BRANCH).generations.find_record(1).outcome)

    monkeypatch.setattr(os, "fdatasync", record_flush)
    with scenario.branch_ledger.ledger.transaction():
        scenario.branch_ledger.generations.finish_generation(scenario.generation, Outcome.REJECTED, "lost")
    with scenario.branch_ledger.ledger.transaction():
        scenario.branch_ledger.state.set_stop(None)
    assert outcomes_at_flush == [Outcome.REJECTED]


@pytest.mark.parametrize("change", ["files", "verdict"])
def test_promote_refuses_approval_that_ledger_does_not_support(scenario, change):
    if change == "files":
        scenario.approval.candidate.files = {**AFTER, "solution.py": "untried = 3\n"}
    else:
        scenario.branch_ledger.trials.save_result(1, TrialResult(better=False))
    with pytest.raises(InvalidApprovalError, match="no win"):
        scenario.promote()
    assert scenario.run_git("rev-parse", "HEAD") == scenario.initial_commit


@pytest.mark.long
def test_recover_promotion_restores_consistency_after_crash_at_any_git_command(tmp_path):
    for crash_at in range(1, 200):
        scenario = create_scenario(tmp_path / str(crash_at))
        repo = CrashingRepo(scenario.root, crash_at)
        try:
            scenario.promote(repo)
            promotion.revert_promotion(repo, scenario.branch_ledger, scenario.generation, "no successor")
            break
        except CrashError:
            row = scenario.recover_generation()
        assert scenario.run_git("rev-parse", "HEAD") == (
            row["rollback_commit"] or row["promoted_commit"] or scenario.initial_commit
        )
        assert (row["outcome"], row["reason"]) == (
            ("deploy_failed", "no successor") if row["rollback_commit"] else (None, "")
        )
        assert_checkout_is(scenario, AFTER if row["promoted_commit"] and not row["outcome"] else BEFORE)
    assert 20 < crash_at < 199


@pytest.mark.parametrize("partial_text", ["", "new ="])
def test_recover_promotion_repairs_partial_file_and_stale_lock(scenario, partial_text, monkeypatch):
    monkeypatch.setattr(promotion, "STALE_LOCK_SECONDS", 0.05)
    scenario.promote()
    write_files(scenario.root, {"solution.py": partial_text, ".git/index.lock": ""})
    scenario.recover_generation()
    assert_checkout_is(scenario, AFTER)


def test_recover_promotion_keeps_edit_made_after_crash(scenario):
    scenario.promote()
    write_files(scenario.root, {"solution.py": "mine = 3\n"})
    scenario.recover_generation()
    assert (scenario.root / "solution.py").read_text() == "mine = 3\n"


def test_recover_promotion_waits_for_orphaned_git_process(scenario, tmp_path, monkeypatch):
    start_marker, resume_marker = tmp_path / "started", tmp_path / "go"
    pause = f'touch "{start_marker}"; until [ -e "{resume_marker}" ]; do sleep 0.02; done'
    script = f'#!/bin/sh\nif [ "$3" = update-ref ]; then {pause}; fi\nexec "{shutil.which("git")}" "$@"\n'
    (write_files(tmp_path / "bin", {"git": script}) / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    if not (controller_pid := os.fork()):
        try:
            branch_ledger = Ledger(scenario.root).open_branch(BRANCH)
            promotion.promote_candidate(Repo(scenario.root), branch_ledger, scenario.approval, "Better")
        finally:
            os._exit(0)
    wait_until(start_marker.exists)
    os.kill(controller_pid, signal.SIGKILL)
    os.waitpid(controller_pid, 0)
    threading.Timer(0.3, resume_marker.touch).start()
    assert scenario.recover_generation()["promoted_commit"] == scenario.run_git("rev-parse", "HEAD")
    assert_checkout_is(scenario, AFTER)


def test_recover_promotion_records_deployment_when_user_committed_on_top(scenario):
    scenario.promote()
    scenario.experiment.commit_files({"notes.txt": "mine"})
    assert scenario.recover_generation()["outcome"] == "deployed"


def test_recover_promotion_leaves_branch_unchanged_when_user_moved_it(scenario):
    scenario.promote()
    scenario.run_git("commit", "--amend", "--message", "Mine")
    user_commit = scenario.run_git("rev-parse", "HEAD")
    assert (scenario.recover_generation()["outcome"], scenario.run_git("rev-parse", "HEAD")) == (
        "commit_failed",
        user_commit,
    )


def test_swap_ref_fails_when_branch_is_not_at_expected_commit(scenario):
    scenario.experiment.commit_files({"notes.txt": "mine"})
    with pytest.raises(GitError):
        promotion.swap_ref(Repo(scenario.root), BRANCH, scenario.initial_commit, scenario.initial_commit)
    with pytest.raises(CheckoutChangedError):
        scenario.promote()


@pytest.mark.parametrize("path", ["added/file.py", "added", "added/file.py/notes.txt"])
@pytest.mark.parametrize("is_ignored", [False, True])
def test_promote_renames_untracked_file_when_commit_needs_its_path(scenario, path, is_ignored):
    write_files(
        scenario.root, {".git/info/exclude": "/added\n" * is_ignored, path: "mine", "notes.txt": "notes"}
    )
    [note] = scenario.promote()
    backup = "added.untracked" if path == "added" else path.replace("file.py", "file.py.untracked")
    assert ".untracked" in note
    assert [(scenario.root / name).read_text() for name in (backup, "notes.txt")] == ["mine", "notes"]
    assert (scenario.root / "added/file.py").read_text() == AFTER["added/file.py"]
    expected = {"?? notes.txt"} | (set() if is_ignored else {f"?? {backup}"})
    assert set(scenario.run_git("status", "--porcelain", "--untracked-files=all").splitlines()) == expected


def test_promote_flushes_objects_and_ledger_before_ref_moves(scenario, monkeypatch):
    flushed_at = {}  # path: the branch's commit when it was first flushed

    def record_flush(file):
        path = os.readlink(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}")
        flushed_at.setdefault(os.path.relpath(path, scenario.root), scenario.run_git("rev-parse", "HEAD"))

    monkeypatch.setattr(os, "fsync", record_flush)
    monkeypatch.setattr(os, "fdatasync", record_flush)
    scenario.promote()
    head = scenario.run_git("rev-parse", "HEAD")
    object_ids = scenario.run_git(
        "rev-list", "--objects", "--no-object-names", head, f"^{scenario.initial_commit}"
    ).split()
    objects = [f".git/objects/{name}" for oid in object_ids for name in (oid[:2], f"{oid[:2]}/{oid[2:]}")]
    assert {flushed_at[path] for path in (*objects, ".ratchet/ledger.sqlite3-wal")} == {
        scenario.initial_commit
    }
    ref_paths = [f".git/refs/heads/{BRANCH}", ".git/refs/heads/evolve"]
    assert {flushed_at[path] for path in (*ref_paths, ".git/index", *AFTER)} == {head}


@requires_git(2, 45)
def test_recover_promotion_completes_in_reftable_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
    monkeypatch.setattr(promotion, "STALE_LOCK_SECONDS", 0.05)
    scenario = create_scenario(tmp_path)
    scenario.promote()
    write_files(scenario.root, {"solution.py": "", ".git/reftable/tables.list.lock": ""})
    scenario.recover_generation()
    assert_checkout_is(scenario, AFTER)
    promotion.revert_promotion(
        Repo(scenario.root), scenario.branch_ledger, scenario.generation, "no successor"
    )
    assert_checkout_is(scenario, BEFORE)
