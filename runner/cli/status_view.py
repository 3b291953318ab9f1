"""Output of `status` and `status --watch`."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta

from ..common.formatting import (
    escape_control_characters,
    format_dollars,
    format_number,
    format_score,
    format_spending,
)
from ..common.pluralization import format_count
from ..reporting.front import Front
from ..reporting.layer_suffix import format_layer_suffix
from ..reporting.status import Status
from ..spec.jobs import BUILD_JOB_KINDS, JobSummary, Retrospective
from .output import print_message, print_result

HISTORY_LIMIT = 10
FRONT_LIMIT = 20
POLL_INTERVAL_SECONDS = 0.5


def print_status(status: Status) -> None:
    print_result("\n".join(_format_status_lines(status)))


def format_run_summary(status: Status, stop_reason: str) -> str:
    """Format the final lines of `evolve`.

    The scores that selected the champion are biased upwards, so they are omitted.
    """
    totals = {"candidate": status.candidates, "trial": status.trials, "promotion": status.promotions}
    counts = ", ".join(format_count(count, noun) for noun, count in totals.items())
    lines = [
        f"Stopped: {stop_reason}. {counts}; spent {format_spending(status.spent_usd, status.upper_bound_usd)}.",
        f"The champion is {str(status.champion.commit)[:8]}.",
    ]
    if status.final:
        lines.append(status.final.format_summary())
    elif status.holdout_looks is not None and not status.final_uses:
        lines.append("There is no final comparison yet. It needs a holdout with files to spare: at least 8.")
    return "\n".join(lines)


def watch_status(read_status: Callable[[], Status], as_json: bool) -> None:
    """Poll the status until the run ends. If the output is not a terminal, print one line per generation."""
    if as_json or not sys.stdout.isatty():
        last_generation = None
        while (status := read_status()).running:
            if last_generation != (last_generation := status.generation):
                (print_message if as_json else print_result)(_format_summary_line(status))
            time.sleep(POLL_INTERVAL_SECONDS)
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(), auto_refresh=False, transient=True) as live:
        while (status := read_status()).running:
            text = Text(escape_control_characters("\n".join(_format_status_lines(status))))
            text.highlight_regex(r"(?m)^[A-Z]\w+", "bold")
            text.highlight_regex(r"\bdeployed\b", "green")
            live.update(text, refresh=True)
            time.sleep(POLL_INTERVAL_SECONDS)


def format_retrospective(retrospective: Retrospective) -> str:
    work = f"{format_count(retrospective.promotions, 'promotion')} in {format_count(retrospective.attempts, 'attempt')}"
    calls = format_count(retrospective.calls, "model call")
    cost = f"{calls}, {retrospective.tokens:,} tokens, cost {format_dollars(retrospective.usd)}"
    retries = format_count(retrospective.retries, "retry", "retries")
    return (
        f"Retrospective: drift {format_number(retrospective.drift)}; {work}, {retries}; {cost}; "
        f"{retrospective.seconds:.0f} s."
    )


def _format_job_lines(jobs: list[JobSummary]) -> list[str]:
    """List the latest jobs, with the criteria and retrospective of the last job that used the sandbox."""
    lines = ["", "Jobs"] if jobs else []
    lines += [
        f"{job.id:>10}  {job.kind:<11}{job.state:<12}{_truncate_line(job.goal)}"
        for job in jobs[-HISTORY_LIMIT:]
    ]
    if any(job.state == "unfinished" for job in jobs):
        lines.append(f"{'':12}`ratchet resume` says how to continue.")
    for job in [job for job in jobs if job.kind in BUILD_JOB_KINDS][-1:]:
        lines += ["", f"Criteria of job {job.id}"] if job.criteria else [""]
        lines += [
            f"{criterion.number:>10}  {criterion.state:<12}{_truncate_line(criterion.description)}"
            for criterion in job.criteria
        ]
        lines.append(format_retrospective(job.retrospective))
    return lines


def _format_front_lines(front: Front) -> list[str]:
    lines = ["", "Pareto front on the public cases, by candidate"]
    lines += [
        f"{point.candidate:>10}  {point.format_metrics()} ({front.describe_point(point)})"
        for point in front.points[:FRONT_LIMIT]
    ]
    if len(front.points) > FRONT_LIMIT:
        lines.append(f"{'':12}and {len(front.points) - FRONT_LIMIT} more, which `ratchet report` lists")
    return lines


def _truncate_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 75 else f"{line[:72]}..."


def _format_summary_line(status: Status) -> str:
    outcome = f" {status.history[-1]['outcome']}" if status.history else ""
    return (
        f"generation {status.generation}{outcome} | {status.candidates} candidates | "
        f"champion {format_score(status.champion.public_score, bool(status.speedup))} | "
        f"spent {format_spending(status.spent_usd, status.upper_bound_usd)}"
    )


def _format_status_lines(status: Status) -> list[str]:
    champion = status.champion
    if status.jobs and not champion.commit:
        return _format_job_lines(status.jobs)[1:]
    stopped = (
        f"stopped: {status.stop_reason}" if status.stop_reason else "no run yet; `ratchet evolve` starts one"
    )
    generation_limit = f" of {status.last_generation}" if status.last_generation else ""
    scores = {"public": champion.public_score, "holdout": champion.holdout_score}
    score_text = "".join(
        f", {name} {format_score(score, bool(status.speedup))}"
        for name, score in scores.items()
        if score is not None
    )
    level_note = (
        "those against one champion share a 1% chance of a false promotion"
        if status.holdout_looks is None
        else "each verdict states its significance level"
    )
    fields = {
        "Branch": status.branch or "none (HEAD is detached)",
        "State": f"running (PID {status.pid})" if status.running else stopped,
        "Generation": f"{status.generation}{generation_limit}; candidates: {status.candidates:,}, "
        f"promotions: {status.promotions}",
        "Champion": (champion.commit or "none")[:8] + score_text,
        "Spent": f"{format_spending(status.spent_usd, status.upper_bound_usd)}, "
        f"{status.tokens:,} tokens, {timedelta(seconds=round(status.seconds))}",
        "Trials": f"{status.trials}" + (f"; {level_note}" if status.trials else ""),
    }
    if status.front:
        fields["Objectives"] = status.front.format_objectives() + (
            f"; the champion has {status.front.champion.format_metrics()}" if status.front.champion else ""
        )
    if status.final:
        fields["Result"] = status.final.format_summary()
    if status.jobs and not status.trials:
        del fields["Trials"]
    if status.holdout_looks is not None:
        fields["Looks"] = f"{status.holdout_looks} at the same holdout files, over all branches"
    if status.final_uses:
        fields["Final uses"] = f"{status.final_uses} harvests or runs used the final cases"
    if other_branches := [name for name in status.branches if name != status.branch]:
        fields["Others"] = f"{', '.join(other_branches)} (see --branch)"
    lines = [f"{name:<12}{text}" for name, text in fields.items()]
    lines += _format_front_lines(status.front) if status.front else []
    if status.history:
        lines += ["", "Latest generations"]
    for entry in status.history:
        layer = format_layer_suffix(entry["layer"])
        lines.append(
            f"{entry['generation']:>10}  {entry['outcome']}{layer} {(entry['commit'] or '')[:8]}".rstrip()
        )
    return lines + _format_job_lines(status.jobs)
