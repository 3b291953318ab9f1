"""Reads the spec jobs in a ledger and their outcomes. It has few imports, so that `status` starts quickly."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...kernel.ledger import Ledger
from ...kernel.promotion.lock import find_lock_holder
from .criterion_status import CriterionStatus

BUILD_JOB_KINDS = ("run", "auto", "ralph", "evaluate")  # these hold the lock and use the sandbox
INTERVIEW_JOB_KINDS = ("interview", "pm")
NO_BRANCH = "HEAD"  # the branch of a job that ran on a detached HEAD, or without a repository


@dataclass(frozen=True)
class SpecJob:
    id: int
    kind: str
    branch: str
    goal: str
    model: str | None
    finished: bool
    stop_reason: str | None  # None while it runs


@dataclass(frozen=True)
class Retrospective:
    drift: float | None  # None if no model scored the result
    attempts: int
    retries: int
    promotions: int
    calls: int
    tokens: int
    usd: float | None  # None if a price is unknown
    seconds: float


@dataclass(frozen=True)
class JobSummary:
    """A job as `status` and `report` show it. It contains nothing from a frozen check."""

    id: int
    kind: str
    goal: str
    state: str  # a verdict, or: running, unfinished, finished
    criteria: list[CriterionStatus]
    retrospective: Retrospective


def read_jobs(ledger: Ledger) -> list[SpecJob]:
    """Return all build and interview jobs, oldest first."""
    jobs = ledger.jobs.list_jobs((*BUILD_JOB_KINDS, *INTERVIEW_JOB_KINDS))
    default_reason = None if find_lock_holder(ledger.root) else "killed"
    return [
        SpecJob(
            job.id,
            job.kind,
            job.branch,
            job.goal,
            job.model,
            bool(job.result),
            job.stop_reason or default_reason,
        )
        for job in jobs
    ]


def list_unfinished_jobs(root: Path) -> list[SpecJob]:
    if not (ledger := Ledger.open_existing(root)):
        return []
    with ledger:
        return [job for job in read_jobs(ledger) if not job.finished]


def list_job_summaries(ledger: Ledger, branch: str | None) -> list[JobSummary]:
    """Summarize the jobs of `branch`, and all interviews, which belong to no branch."""
    return [
        _summarize_job(ledger, job)
        for job in read_jobs(ledger)
        if job.kind in INTERVIEW_JOB_KINDS or job.branch == (branch or NO_BRANCH)
    ]


def compute_retrospective(
    ledger: Ledger, job_id: int, drift: float | None = None, unrecorded_seconds: float = 0
) -> Retrospective:
    """`unrecorded_seconds` is the run time of the current session, which the ledger does not have yet."""
    calls = ledger.jobs.list_billed_calls(job_id)
    # The calls of one conversation share their purpose.
    attempts = {call.purpose: call for call in calls if call.outcome and call.state == "answered"}.values()
    prices = [call.usd for call in calls]
    return Retrospective(
        drift=drift,
        attempts=len(attempts),
        retries=sum(not call.purpose.endswith("/1") for call in attempts),
        promotions=sum(call.outcome == "deployed" for call in attempts),
        calls=len(calls),
        tokens=sum(call.tokens for call in calls),
        usd=None if None in prices else sum(filter(None, prices)),
        seconds=round(ledger.jobs.get_job(job_id).seconds + unrecorded_seconds, 2),
    )


def read_attempt(ledger: Ledger, candidate_id: int | None) -> dict[str, Any]:
    """Return the data stored with a candidate's attempt: its job, step, base, diff and findings."""
    step = ledger.jobs.find_first_step(f"candidate/{candidate_id}")
    assert step
    return {"job": step[0], **step[1]}


def _summarize_job(ledger: Ledger, job: SpecJob) -> JobSummary:
    identity = job.id, job.kind, job.goal
    if job.kind in BUILD_JOB_KINDS and (result_json := ledger.jobs.get_job(job.id).result):
        result = json.loads(result_json)
        evaluation = result["evaluation"] or {}
        failed_constraints = [
            item for item in evaluation.get("constraints", []) if item["verdict"] == "failed"
        ]
        criterion_results = [*evaluation.get("criteria", []), *failed_constraints]
        criteria = [
            CriterionStatus(item["number"], item["description"], item["verdict"])
            for item in criterion_results
        ]
        return JobSummary(*identity, result["verdict"], criteria, Retrospective(**result["retrospective"]))
    criteria = []
    if plans := ledger.plans.list_plans(job_id=job.id):
        from .plans import Plan

        criteria = Plan.model_validate_json(plans[-1].plan).list_statuses()
    state = "finished" if job.finished else "unfinished" if job.stop_reason else "running"
    return JobSummary(*identity, state, criteria, compute_retrospective(ledger, job.id))
