"""The rows of the report's tables, as formatted cells."""

from collections.abc import Iterator, Sequence

from ...common.formatting import format_dollars, format_number, format_score
from ...common.intervals import Estimate
from ...spec.jobs import BUILD_JOB_KINDS, JobSummary
from .branch_report import BranchReport, ChampionRecord
from .candidate_counts import BlockedCandidate, ProposalStatistics

MAX_ANCESTORS = 25
STATISTICS_HEADER = ["Candidates", "Ran", "Beat parent", "Promoted", "Tokens", "Cost"]
JOBS_HEADER = [
    "Job",
    "Command",
    "Goal",
    "State",
    "Drift",
    "Attempts",
    "Retries",
    "Calls",
    "Tokens",
    "Cost",
    "Seconds",
]

Cells = list[str]


def estimate_holdout_gap(branch_report: BranchReport, champion_record: ChampionRecord) -> Estimate | None:
    """Return how far the public score is ahead of the holdout score.

    The public cases are fixed, so the margin is that of the holdout score. A gap between ratios is in percent.
    """
    if not (champion_record.public and champion_record.holdout):
        return None
    difference = champion_record.public.mean - champion_record.holdout.mean
    if branch_report.is_speedup:
        holdout, scale = champion_record.holdout, 100 / champion_record.holdout.mean
        return Estimate(scale * difference, holdout.margin and scale * holdout.margin, holdout.count)
    return Estimate(
        difference if branch_report.direction == "maximize" else -difference,
        champion_record.holdout.margin,
        champion_record.holdout.count,
    )


def format_champion_label(champion_record: ChampionRecord) -> str:
    if champion_record.generation:
        return f"generation {champion_record.generation}"
    return "scored again" if champion_record.cost.candidates else "initial program"


def find_latest_job(branch_report: BranchReport) -> list[JobSummary]:
    return [job for job in branch_report.status.jobs if job.kind in BUILD_JOB_KINDS][-1:]


def build_exclusion_rows(branch_report: BranchReport) -> Iterator[Cells]:
    return ([exclusion.test, exclusion.reason] for exclusion in branch_report.project_tests.excluded)


def build_front_rows(branch_report: BranchReport) -> Iterator[Cells]:
    if front := branch_report.status.front:
        for point in front.points:
            yield [
                str(point.candidate),
                str(point.generation),
                point.format_metrics(),
                front.describe_point(point),
            ]


def build_job_rows(branch_report: BranchReport) -> Iterator[Cells]:
    for job in branch_report.status.jobs:
        retrospective = job.retrospective
        counts = (
            f"{count:,}"
            for count in (
                retrospective.attempts,
                retrospective.retries,
                retrospective.calls,
                retrospective.tokens,
            )
        )
        cost = format_dollars(retrospective.usd), f"{retrospective.seconds:.0f}"
        yield [
            str(job.id),
            job.kind,
            job.goal[:200],
            job.state,
            format_number(retrospective.drift),
            *counts,
            *cost,
        ]


def build_criterion_rows(branch_report: BranchReport) -> Iterator[Cells]:
    return (
        [criterion.number, criterion.state, criterion.description]
        for job in find_latest_job(branch_report)
        for criterion in job.criteria
    )


def build_champion_rows(branch_report: BranchReport) -> Iterator[Cells]:
    for champion_record in branch_report.reigns:
        usd = format_dollars(None if branch_report.status.spent_usd is None else champion_record.cost.usd)
        gap = estimate_holdout_gap(branch_report, champion_record)
        scores = (
            champion_record.public,
            champion_record.holdout,
            gap and f"{gap}{'%' * branch_report.is_speedup}",
        )
        yield [
            format_champion_label(champion_record),
            f"{champion_record.cost.candidates:,}",
            usd,
            *(str(score or "") for score in scores),
        ]


def build_ancestor_rows(branch_report: BranchReport) -> Iterator[Cells]:
    """Yield the most recent ancestors of the current champion."""
    by_id = {ancestor.candidate: ancestor for ancestor in branch_report.lineage}
    current = by_id.get(branch_report.reigns[-1].candidate) if branch_report.reigns else None
    for _ in range(MAX_ANCESTORS):
        if current:
            yield [
                str(current.candidate),
                str(current.parent or ""),
                str(current.generation),
                format_score(current.score, branch_report.is_speedup),
                current.strategy,
            ]
            current = by_id.get(current.parent or 0)


def build_failure_rows(findings: Sequence[BlockedCandidate]) -> Iterator[Cells]:
    return (
        [finding.what, f"{finding.count:,}", f"candidate {finding.example}", finding.reason]
        for finding in findings
    )


def build_statistics_rows(totals: dict[str, ProposalStatistics]) -> Iterator[Cells]:
    for name, statistics in totals.items():
        percentages = (
            f"{count / statistics.candidates:.1%}" for count in (statistics.passed, statistics.improved)
        )
        yield [
            name,
            f"{statistics.candidates:,}",
            *percentages,
            f"{statistics.promoted:,}",
            f"{statistics.tokens:,}",
            format_dollars(statistics.usd),
        ]
