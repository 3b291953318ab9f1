"""The `evolve` and `verify` commands."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from .. import api
from ..common.formatting import format_number
from .group import json_option, main
from .output import print_json, print_message, print_result

proposer_option = click.option(
    "--proposer",
    type=click.Choice(["auto", "single", "agent"]),
    help="Whether a model writes a candidate in a single reply, or as an agent with tools.",
)
verbose_option = click.option("--verbose", is_flag=True, help="Show the sandbox's output on success too.")


@main.command("evolve")
@click.option("--generations", type=click.IntRange(0), metavar="N", help="Stop after generation N in all.")
@click.option("--candidates", type=click.IntRange(1), metavar="N", help="Candidates in each generation.")
@click.option("--model", metavar="M", help="offline, or a model such as gemini/gemini-3-flash-preview.")
@proposer_option
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="S", help="Makes an offline run repeat.")
@json_option
@click.pass_obj
def run_evolution(
    directory: Path,
    generations: int | None,
    candidates: int | None,
    model: str | None,
    proposer: str | None,
    seed: int | None,
    as_json: bool,
) -> None:
    """Run or resume the evolution."""
    from .. import exit_statuses
    from ..process.launcher import RunOptions, launch_run
    from .progress import ProgressPrinter
    from .status_view import format_run_summary

    directory = directory.absolute()
    with ProgressPrinter(as_json) as progress:  # unlike `api.evolve`, this needs no separate launcher process
        exit_status, reason = launch_run(
            directory, RunOptions(generations, candidates, model, seed, proposer), progress
        )
    run_status = api.status(directory)
    if as_json:
        print_json(run_status)
    if exit_status not in (exit_statuses.DONE, exit_statuses.INTERRUPTED):
        print_message(f"Error: {reason}")
    else:
        (print_message if as_json else print_result)(format_run_summary(run_status, reason))
    sys.exit(exit_status)


@main.command("verify")
@verbose_option
@json_option
@click.pass_obj
def verify_checkout(directory: Path, verbose: bool, as_json: bool) -> None:
    """Run the gates and the public cases on the checkout, and change nothing."""
    result = api.verify(directory, print_message)
    if result.output and (verbose or not result.passed):
        print_message(result.output)
    if as_json:
        print_json(result)
    else:
        print_gates(result.gates)
        print_result(
            f"Public score: {result.speedup or format_number(result.public_score)}"
            if result.passed
            else f"Failed at {result.failed_at}: {result.reason}"
        )
        for name, value in result.metrics.items():
            print_result(f"  {name}: {format_number(value)}")
        if result.skipped:
            print_result(
                "\n  ".join(
                    ["The initial program skips these tests, so a candidate may too:", *result.skipped]
                )
            )
        print_test_summary(result.project_tests.enforced, result.warnings)
    sys.exit(0 if result.passed else 1)


def print_gates(gates: Mapping[str, str]) -> None:
    for name, status in gates.items():
        print_result(f"{name:<{max(map(len, gates)) + 1}}{status}")


def print_test_summary(enforced_count: int, warnings: Sequence[str]) -> None:
    if enforced_count:
        print_result(f"Project tests enforced: {enforced_count}")
    for warning in warnings:
        print_result(warning)
