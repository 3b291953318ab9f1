"""The `harvest` and `replay` commands, which re-run recorded code."""

import sys
from collections import Counter
from itertools import groupby
from pathlib import Path

import click

from .. import api
from ..common.formatting import format_score
from .group import json_option, main
from .inspect_commands import branch_option
from .output import print_json, print_message, print_result


@main.command("harvest")
@click.option(
    "--generation", "generations", type=int, multiple=True, metavar="N", help="Only this change. Repeatable."
)
@click.option("--candidate", type=int, metavar="N", help="This point of the Pareto front, not the champion.")
@click.option("--patch", type=click.Path(path_type=Path), metavar="FILE", help="Write a patch, not a branch.")
@click.option("--onto", metavar="NAME", help="The branch to build on, if not the seed's.")
@branch_option
@json_option
@click.pass_obj
def harvest_branch(
    directory: Path,
    generations: tuple[int, ...],
    candidate: int | None,
    patch: Path | None,
    onto: str | None,
    branch: str | None,
    as_json: bool,
) -> None:
    """Put the evolve branch on a review branch, with its evidence and a final score."""
    from ..commands.front_point import describe_point
    from ..evolution.final_score import format_final_score

    result = api.harvest(
        directory,
        print_message,
        generations=generations,
        patch=patch,
        onto=onto,
        branch=branch,
        candidate=candidate,
    )
    if as_json:
        print_json(result)
    elif result.failure:
        print_result(f"Nothing was written, because with these changes {result.failure}")
    else:
        base = result.onto or "the seed's commit"
        print_result(
            f"Harvested {', '.join(result.files)} into {result.branch or patch}, on top of {base}.\n"
        )
        print_result(
            "\n".join(
                [
                    *([describe_point(result.point)] if result.point else []),
                    *format_final_score(result.final),
                    f"Public score: {format_score(result.public_score, result.speedup is not None)}",
                    *result.warnings,
                ]
            )
        )
        print_result("\nNothing is merged. Once no run is going, merge it and tag it as the next seed:")
        print_result("\n".join(f"  {step}" for step in result.next_steps))
    sys.exit(1 if result.failure else 0)


@main.command("replay")
@click.argument("generation", type=int, required=False)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="How far a score may differ: 0.2 is 20%. By default, a timed judge's scores are not compared.",
)
@branch_option
@json_option
@click.pass_obj
def replay_generations(
    directory: Path, generation: int | None, tolerance: float | None, branch: str | None, as_json: bool
) -> None:
    """Run a generation, or all of them, again with no model, and compare."""
    result = api.replay(directory, generation, print_message, branch=branch, tolerance=tolerance)
    if as_json:
        print_json(result)
        sys.exit(0 if result.reproduced else 1)
    for generation_number, group in groupby(result.checks, lambda check: check.generation):
        checks = list(group)
        total_counts, reproduced_counts = (
            Counter(c.kind for c in checks),
            Counter(c.kind for c in checks if c.reproduced),
        )
        summary = ", ".join(
            f"{kind} {reproduced_counts[kind]}/{count}" for kind, count in total_counts.items()
        )
        verdict = "reproduces" if total_counts == reproduced_counts else "differs"
        print_result(f"generation {generation_number} {verdict}: {summary}")
        for check in checks:
            if not check.reproduced:
                difference_kind = "same verdict, other score" if check.same_verdict else "other verdict"
                candidate_label = f" of candidate {check.candidate}" if check.candidate else ""
                print_result(
                    f"  {check.kind}{candidate_label}, {difference_kind}: {' '.join(check.difference.split())}"
                )
    for note in result.notes:
        print_result(note)
    differing_count = sum(not check.reproduced for check in result.checks)
    total = len(result.checks)
    print_result(
        f"{differing_count} of {total} checks differ."
        if differing_count
        else f"All {total} checks reproduce."
    )
    sys.exit(0 if result.reproduced else 1)
