"""Replays the attempts of spec jobs without a model: applies each reply, and re-runs its recorded checks."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

from ...kernel.errors import UsageError
from ...kernel.experiment.config_schema import validate_config
from ...kernel.file_trees import build_file_manifest, hash_text
from ...kernel.ledger.public_history import PublicGeneration
from ..common.message_callback import MessageCallback
from ..config.settings import Settings
from ..llm.replies import EditError
from ..reporting.branch_history import BranchHistory
from ..spec.attempts import apply_proposal_to_head
from ..spec.check_runner import CheckRunner
from ..spec.check_staging import open_check_runner
from ..spec.jobs import read_attempt
from ..spec.plans import Check
from ..spec.proposals import read_proposal

Comparison = tuple[Literal["reply", "gates"], str]  # the kind of check, and the difference or ""


def replay_attempts(
    branch_history: BranchHistory, generations: Sequence[PublicGeneration], on_message: MessageCallback
) -> Iterator[tuple[PublicGeneration, Comparison]]:
    ledger, repo = branch_history.ledger, branch_history.repo
    for job, group in groupby(generations, lambda row: read_attempt(ledger, row.candidate)["job"]):
        rows = list(group)
        base_commits = [str(row.base_commit) for row in rows]
        if missing_commits := [commit for commit in base_commits if not repo.resolve_commit(commit)]:
            raise UsageError(f"git no longer has {missing_commits[0]}, a commit that job {job} built on.")
        stored_settings = ledger.jobs.load_step(job, "settings")
        on_message(f"Replaying {len(rows)} attempts of job {job}.")
        with open_check_runner(
            repo,
            validate_config(Settings, stored_settings, "the recorded settings"),
            base_commits[0],
            on_message,
        ) as runner:
            for row, commit in zip(rows, base_commits, strict=True):
                runner.advance_head(commit, runner.read_files_at(commit))
                yield from (
                    (row, comparison)
                    for comparison in _compare_attempt(branch_history, runner, row.candidate)
                )


def _compare_attempt(
    branch_history: BranchHistory, runner: CheckRunner, candidate_id: int | None
) -> Iterator[Comparison]:
    attempt = read_attempt(branch_history.ledger, candidate_id)
    recorded_candidate = branch_history.history.get_candidate_record(candidate_id)
    proposal = read_proposal(branch_history.repositories, attempt["job"], attempt["step"])
    try:
        files = (
            apply_proposal_to_head(proposal, runner.read_files_at(attempt["base"]), runner.files)
            if proposal
            else None
        )
    except EditError:
        files = None
    tree = None if files is None else hash_text(build_file_manifest(files))
    yield "reply", "" if tree == recorded_candidate.tree else "the reply now gives other files"
    if files is None or tree != recorded_candidate.tree:
        return
    expected_gate, actual_gate = (
        "no gate" if gate in (None, "acceptance") else gate
        for gate in (recorded_candidate.failed_at, runner.run_static_gates(files).failed_at)
    )
    if expected_gate != actual_gate:
        yield "gates", f"it failed at {expected_gate}, and now at {actual_gate}"
        return
    findings = runner.run_checks(files, [Check.model_validate(check) for check, _ in attempt["findings"]])
    changed = [
        f'"{finding.check.name}" {"passed, and now fails" if passed else "failed, and now passes"}'
        for finding, (_, passed) in zip(findings, attempt["findings"], strict=True)
        if finding.passed != passed
    ]
    yield "gates", "; ".join(changed)
