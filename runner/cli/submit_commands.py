"""The `try` and `submit` commands, which judge changes that were written outside Ratchet."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from .. import api
from ..common.formatting import format_score
from .evolve_commands import print_gates, print_test_summary, verbose_option
from .group import json_option, main
from .output import print_json, print_message, print_result

MAX_LISTED_PATHS = 10

overlay_argument = click.argument("overlay", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
commit_option = click.option("--commit", metavar="REV", help="Take the changes from a commit, not from DIR.")


def create_evidence_option(default: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--evidence/--verdict-only",
        default=default,
        help="Whether to show the trial's scores and errors, and the sandbox's output. "
        f"The default is {'--evidence' if default else '--verdict-only'}.",
    )


@main.command("try")
@overlay_argument
@commit_option
@click.option("--no-trial", is_flag=True, help="Stop after the gates and the public cases.")
@create_evidence_option(default=True)
@verbose_option
@json_option
@click.pass_obj
def try_changes(
    directory: Path,
    overlay: Path | None,
    commit: str | None,
    no_trial: bool,
    evidence: bool,
    verbose: bool,
    as_json: bool,
) -> None:
    """Run the gates and the trial on your changes. Never promotes.

    DIR is a git working tree, or holds files at the paths that they have in the experiment. The default is the
    current working tree.
    """
    result = api.attempt(
        directory, overlay, print_message, commit=commit, trial=not no_trial, evidence=evidence
    )
    _print_attempt(result, verbose, as_json)
    sys.exit(0 if result.verdict in ("better", "untried") else 1)


@main.command("submit")
@overlay_argument
@commit_option
@click.option("-m", "--message", default="", metavar="TEXT", help="Describes the change in its commit.")
@create_evidence_option(default=False)
@json_option
@click.pass_obj
def submit_changes(
    directory: Path, overlay: Path | None, commit: str | None, message: str, evidence: bool, as_json: bool
) -> None:
    """Promote your changes if they pass the gates and the review, and win their trial.

    DIR is as for `try`. The exit status is 0 only after a promotion.
    """
    result = api.submit(directory, overlay, print_message, commit=commit, message=message, evidence=evidence)
    _print_attempt(result, False, as_json)
    if result.commit and not as_json:
        print_result(
            f"Promoted as {result.commit[:8]}, in generation {result.generation}."
            if result.promoted
            else f"The deployment failed, so {result.commit[:8]}, which holds your change, was reverted. "
            f"`ratchet show {result.generation}` says why."
        )
    sys.exit(0 if result.promoted else 1)


def _print_attempt(result: "api.Attempt", verbose: bool, as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    if result.output and (verbose or result.failed_at):
        print_message(result.output)
    print_gates(result.gates)
    if result.public_score is not None:
        scores = result.public_score, result.champion_public_score
        print_result(_format_comparison("Public score", *scores, is_speedup=bool(result.speedup)))
    for name, value in result.metrics.items():
        label = f"{name}, to {result.objectives[name]}" if name in result.objectives else name
        print_result(_format_comparison(f"  {label}", value, result.champion_metrics.get(name)))
    if result.feedback:
        print_result("\n  ".join(["Feedback:", *result.feedback.splitlines()]))
    print_test_summary(result.project_tests.enforced, result.warnings)
    _print_paths("Left out, as not evolvable", result.left_out)
    _print_paths("Merged with the champion's newer version", result.merged)
    if result.speedup and not result.failed_at:
        print_result(f"Against the initial program: {result.speedup}")
    verdict = f"failed at {result.failed_at}" if result.failed_at else result.verdict.replace("_", " ")
    print_result(f"{verdict.capitalize()}: {result.reason}")


def _format_comparison(
    label: str, value: float, champion_value: float | None, is_speedup: bool = False
) -> str:
    return (
        f"{label}: {format_score(value, is_speedup)} (champion: {format_score(champion_value, is_speedup)})"
    )


def _print_paths(label: str, paths: Sequence[str]) -> None:
    if paths:
        remainder = f" and {len(paths) - MAX_LISTED_PATHS} more" if len(paths) > MAX_LISTED_PATHS else ""
        print_result(f"{label}: {', '.join(paths[:MAX_LISTED_PATHS])}{remainder}")
