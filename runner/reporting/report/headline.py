"""The figures and the description at the top of a branch's report."""

from collections.abc import Iterator
from datetime import timedelta

from ...common.formatting import format_score, format_spending
from ...common.pluralization import format_count
from ...evolution.comparison import Comparison, ObjectiveComparison
from .branch_report import BranchReport
from .table_rows import find_latest_job


def build_headline_figures(branch_report: BranchReport) -> list[tuple[str, str, str]]:
    """Return the name, value and note of each headline figure."""
    status = branch_report.status
    spent = (
        "Spent",
        format_spending(status.spent_usd, status.upper_bound_usd),
        f"{status.tokens:,} tokens, {timedelta(seconds=round(status.seconds))}",
    )
    if not branch_report.reigns:  # no candidate was scored, so the branch has only spec jobs
        return [
            *_build_verdict_figures(branch_report),
            ("Attempts", f"{status.candidates:,}", f"{status.promotions:,} promoted"),
            spent,
        ]
    initial, champion = branch_report.reigns[0], branch_report.reigns[-1]
    initial_score = initial.public.mean if initial.public else None
    figures = [
        (
            "Public score",
            format_score(status.champion.public_score, branch_report.is_speedup),
            f"initial program {format_score(initial_score, branch_report.is_speedup)}",
        )
    ]
    if (final := status.final) and final.speedup:
        figures.insert(
            0, ("Speedup", str(final.speedup), f"on {format_count(final.cases, 'case')} that no trial used")
        )
    elif final and final.gain:
        comparisons: dict[str, Comparison | ObjectiveComparison] = {
            f"Gain in {name}": comparison for name, comparison in final.objectives.items()
        }
        cases_note = f"on {format_count(final.cases, 'case')} that no trial used"
        figures[:0] = [
            (name, str(each.gain), f"initial program {each.initial}, champion {each.champion}, {cases_note}")
            for name, each in (comparisons or {"Gain": final}).items()
        ]
    if champion.holdout:
        figures.append(
            ("Holdout score", str(champion.holdout), f"initial program {initial.holdout or 'not tried'}")
        )
    holdout_note = (
        "" if status.holdout_looks is None else f"; {status.holdout_looks} looks at the files in all"
    )
    return [
        *map(_move_interval_to_note, figures),
        ("Candidates", f"{status.candidates:,}", f"in {status.generation:,} generations"),
        ("Promotions", f"{status.promotions:,}", f"from {status.trials:,} trials{holdout_note}"),
        spent,
    ]


def describe_run(branch_report: BranchReport) -> str:
    status = branch_report.status
    state = "Still running" if status.running else f"Stopped: {status.stop_reason}"
    direction_note = (
        f"{'Higher' if branch_report.direction == 'maximize' else 'Lower'} is better. "
        if branch_report.reigns
        else ""
    )
    if branch_report.is_speedup:
        direction_note = "Scores are speeds relative to the initial program, and their means are geometric. "
    if status.front:
        direction_note = f"Objectives: {status.front.format_objectives()}. The score is the first. "
    description = f"{direction_note}{state.rstrip('.')}."
    change_note = (
        " The judge, image or cases changed on the way, and scores compare only between such changes."
    )
    return description + (change_note if branch_report.judges > 1 else "")


def _move_interval_to_note(figure: tuple[str, str, str]) -> tuple[str, str, str]:
    """A speedup's interval is too long for a headline."""
    name, text, note = figure
    value, _, interval = text.removesuffix(")").partition(" (")
    return (name, value, f"{interval}; {note}") if interval else figure


def _build_verdict_figures(branch_report: BranchReport) -> Iterator[tuple[str, str, str]]:
    for job in find_latest_job(branch_report):
        verified = sum(criterion.state == "verified" for criterion in job.criteria)
        yield f"Job {job.id}", job.state, f"{verified} of {len(job.criteria)} criteria verified"
