"""The status of an experiment, read from the ledger. The module has few imports, so that it starts quickly."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from ...kernel.ledger import Ledger
from ...kernel.ledger.public_history import PublicGeneration
from ...kernel.outcomes import Outcome
from ...kernel.promotion.lock import find_lock_holder
from ..common.speedup import Speedup, estimate_speedup
from ..evolution.comparison import Comparison, count_final_uses
from ..evolution.spending import read_spending
from ..spec.jobs import BUILD_JOB_KINDS, JobSummary, list_job_summaries
from .branch_history import BranchHistory, find_project, has_only_interviews, open_branch_history
from .front import Front, read_front


class HistoryEntry(TypedDict):
    generation: int
    outcome: str
    commit: str | None
    pid: int | None
    layer: str
    rollback_commit: str | None


@dataclass
class PublicChampion:
    commit: str | None
    public_score: float | None = None


@dataclass
class Champion(PublicChampion):
    holdout_score: float | None = None


@dataclass
class PublicStatus:
    """The part of a status that holds no holdout data."""

    branch: str | None
    champion: PublicChampion
    running: bool = False
    pid: int | None = None  # of the active controller
    generation: int = 0
    last_generation: int | None = None  # the generation limit of the latest run
    candidates: int = 0
    promotions: int = 0
    spent_usd: float | None = 0.0  # None if a price is unknown
    tokens: int = 0
    # These include the maximum usage of calls in flight, and of attempts that may have been billed.
    upper_bound_usd: float | None = 0.0
    upper_bound_tokens: int = 0
    seconds: float = 0.0
    trials: int = 0
    holdout_looks: int | None = None  # across all branches; None if every trial draws new random seeds
    final_uses: int = 0
    stop_reason: str | None = None
    history: list[HistoryEntry] = field(default_factory=list)
    branches: list[str] = field(default_factory=list)  # every evolved branch
    jobs: list[JobSummary] = field(default_factory=list)  # spec jobs
    front: Front | None = None  # only with `judge.objectives`
    # The champion's, with `judge.unit: speedup`. Here it is from the public cases. In a full status it is from the
    # final comparison, or else from the trial that the champion won.
    speedup: Speedup | None = None


@dataclass
class Status(PublicStatus):
    champion: Champion
    final: Comparison | None = None  # compares the initial program with this champion, after a run ends

    @classmethod
    def from_public(cls, public: PublicStatus) -> "Status":
        """Return `public` with every holdout field set to None."""
        overrides: dict[str, Any] = {"champion": Champion(**vars(public.champion))}
        return cls(**vars(public) | overrides)


def status(
    folder: str | Path, *, holdout: bool = True, branch: str | None = None, latest: int | None = None
) -> Status:
    """Return the status.

    `latest` limits the history length. If `holdout` is False, trials show only verdicts.
    """
    if not holdout:
        return Status.from_public(get_public_status(folder, branch, latest))
    result = _read_project_status(
        folder, branch, lambda branch_history: read_full_status(branch_history, latest)
    )
    return result if isinstance(result, Status) else Status.from_public(result)


def get_public_status(directory: str | Path, branch: str | None, latest: int | None) -> PublicStatus:
    return _read_project_status(
        directory, branch, lambda branch_history: read_public_status(branch_history, latest)
    )


def _read_project_status(
    directory: str | Path, branch: str | None, read_branch_status: Callable[[BranchHistory], PublicStatus]
) -> PublicStatus:
    """Apply `read_branch_status` to `branch`, or to the checked-out branch if the ledger has it."""
    if branch:
        with open_branch_history(directory, branch) as branch_history:
            return read_branch_status(branch_history)
    directory = Path(directory)
    if has_only_interviews(directory):
        with Ledger(directory) as interview_ledger:
            return PublicStatus(None, PublicChampion(None), jobs=list_job_summaries(interview_ledger, None))
    repo = find_project(directory)
    branch, other_branches, jobs = repo.get_current_branch(), [], []
    if ledger := Ledger.open_existing(repo.root):
        with ledger:
            if branch and branch in ledger.summary.list_branches(evolved_only=False):
                return read_branch_status(BranchHistory(repo, ledger, branch))
            other_branches, jobs = (
                ledger.summary.list_branches(evolved_only=True),
                list_job_summaries(ledger, branch),
            )
    running = find_lock_holder(repo.root)
    pid = running.active_pid if running else None
    return PublicStatus(
        branch, PublicChampion(repo.resolve_commit()), bool(running), pid, branches=other_branches, jobs=jobs
    )


def read_full_status(branch_history: BranchHistory, latest: int | None) -> Status:
    with branch_history.ledger.transaction("DEFERRED"):
        result = Status.from_public(read_public_status(branch_history, latest))
        state = branch_history.repositories.state.get_full_state()
        result.champion.holdout_score, result.final = (
            state.holdout_score,
            branch_history.get_final_comparison(),
        )
        if result.speedup:
            if state.holdout_score and (trial_speedup := _read_trial_speedup(branch_history)):
                result.speedup, result.champion.holdout_score = trial_speedup, trial_speedup.ratio
            result.speedup = (result.final and result.final.speedup) or result.speedup
    if state.stop and not result.running:
        result.stop_reason = state.stop.message
    return result


def read_public_status(branch_history: BranchHistory, latest: int | None) -> PublicStatus:
    repo, ledger = branch_history.repo, branch_history.ledger
    running = find_lock_holder(repo.root)
    if running and repo.get_current_branch() != branch_history.branch:
        running = None
    with ledger.transaction("DEFERRED"):
        totals, history = branch_history.totals, _read_history_entries(branch_history, latest)
        jobs = list_job_summaries(ledger, branch_history.branch)
        was_killed = not running and (
            branch_history.settings or any(job.kind in BUILD_JOB_KINDS for job in jobs)
        )
        reason = "killed" if was_killed else None
        if totals.stop and not running:
            reason = totals.stop.message
        spending = read_spending(totals)
        return PublicStatus(
            branch=branch_history.branch,
            champion=PublicChampion(totals.champion_commit or repo.resolve_commit(), totals.public_score),
            running=bool(running),
            pid=running.active_pid if running else None,
            generation=history[-1]["generation"] if history else 0,
            last_generation=branch_history.settings.get("search", {}).get("generations"),
            candidates=totals.candidates,
            promotions=branch_history.repositories.reports.count_promotions(),
            spent_usd=spending.usd,
            tokens=spending.tokens,
            upper_bound_usd=spending.upper_bound_usd,
            upper_bound_tokens=spending.upper_bound_tokens,
            seconds=totals.seconds,
            trials=ledger.summary.count_trials(branch=branch_history.branch),
            holdout_looks=ledger.summary.count_trials(layer=branch_history.layer)
            if branch_history.has_holdout_files
            else None,
            final_uses=count_final_uses(repo.root),
            stop_reason=reason,
            history=history,
            branches=ledger.summary.list_branches(evolved_only=True),
            jobs=jobs,
            front=read_front(branch_history),
            speedup=_read_public_speedup(branch_history),
        )


def _read_public_speedup(branch_history: BranchHistory) -> Speedup | None:
    """The champion is the latest promotion, unless a run has scored it again, as a baseline."""
    if not (branch_history.has_speedup_scores() and (score := branch_history.totals.public_score)):
        return None
    promotion = _find_latest_promotion(branch_history)
    baselines = branch_history.repositories.reports.list_baselines(branch_history.layer)
    for candidate_id in (promotion and promotion.candidate, *(row.id for row in reversed(baselines))):
        record = branch_history.history.find_candidate_record(candidate_id)
        if record and record.score == score:
            return estimate_speedup(json.loads(record.scores))
    return Speedup(score)


def _read_trial_speedup(branch_history: BranchHistory) -> Speedup | None:
    promotion = _find_latest_promotion(branch_history)
    verdict = (
        branch_history.repositories.trials.find_generation_result(promotion.number) if promotion else None
    )
    return estimate_speedup(verdict.challenger) if verdict else None


def _find_latest_promotion(branch_history: BranchHistory) -> PublicGeneration | None:
    generations = reversed(branch_history.history.list_generations(finished_only=True))
    return next(
        (row for row in generations if row.outcome == Outcome.DEPLOYED and row.layer == branch_history.layer),
        None,
    )


def _read_history_entries(branch_history: BranchHistory, latest: int | None) -> list[HistoryEntry]:
    return [
        HistoryEntry(
            generation=generation.number,
            outcome=str(generation.outcome),
            commit=generation.promoted_commit,
            pid=generation.pid,
            layer=generation.layer,
            rollback_commit=generation.rollback_commit,
        )
        for generation in branch_history.history.list_generations(finished_only=True, limit=latest)
    ]
