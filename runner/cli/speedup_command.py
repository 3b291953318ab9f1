"""The `speedup` command."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .. import api
from ..common.pluralization import format_count
from ..process import interrupts
from .evolve_commands import proposer_option
from .group import json_option, main
from .output import print_json, print_result

if TYPE_CHECKING:
    from ..api import SpeedupResult


@main.command("speedup")
@click.argument("target", metavar="[MODULE:FUNCTION]", required=False)
@click.option(
    "--inputs",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A file that defines make_arguments(rng).",
)
@click.option("--record", metavar="COMMAND", help="Take the calls from this command, not from the tests.")
@click.option("--output", type=click.Path(path_type=Path), metavar="DIR", help="Make the experiment in DIR.")
@click.option(
    "--requirement", "requirements", multiple=True, metavar="PACKAGE", help="Also install this. Repeatable."
)
@click.option("--model", metavar="M", help="A model such as gemini/gemini-3-flash-preview.")
@click.option(
    "--generations", type=click.IntRange(0), metavar="N", help="Stop after generation N. 0 only sets up."
)
@click.option("--candidates", type=click.IntRange(1), metavar="N", help="Candidates in each generation.")
@proposer_option
@json_option
@click.pass_obj
def speed_up_function(directory: Path, /, target: str | None, as_json: bool, **options: Any) -> None:
    """Make a function of a Python project faster, and write the patch.

    With no function named, profile the tests or the command, and list the functions worth trying. The project is
    never modified.
    """
    from .progress import ProgressPrinter

    interrupts.install_handlers()
    if options["inputs"] and not options["inputs"].exists():  # it may be relative to -C, like git's paths
        options["inputs"] = directory / options["inputs"]
    with ProgressPrinter(as_json) as progress:
        result = api.speedup(directory, target, on_event=lambda event: progress(dict(event)), **options)
    if as_json:
        print_json(result)
    else:
        print_result(_format_result(result) if target else _format_functions(result))
    sys.exit(1 if result.status and not result.patch else 0)


def _format_functions(result: "SpeedupResult") -> str:
    rows = [
        f"{one.share:6.0%} {one.own_share:5.0%} {one.calls or '?':>9}  {one.target}"
        for one in result.functions
    ]
    advice = (
        "`total` is a function's share of the time in the project's code, and `own` leaves out the project's other "
        "functions.\nA candidate may change any code that its target runs, so prefer one with a high total and many "
        "calls:\n  ratchet speedup MODULE:FUNCTION --model MODEL"
    )
    return "\n".join([f"{'total':>6} {'own':>5} {'calls':>9}  function", *rows, "", advice])


def _format_result(result: "SpeedupResult") -> str:
    prefix = f"ratchet -C {shlex.quote(str(result.directory))}"
    if not result.status:
        return f"The experiment is in {result.directory}\nNext: {prefix} evolve --model MODEL"
    if not result.patch:
        cause = (
            f"the champion gave no patch, because {result.failure}"
            if result.failure
            else "no candidate was proved faster."
        )
        advice = (
            "Raise --generations to continue"
            if result.status.tokens
            else "Without --model, only small mechanical edits are tried"
        )
        return f"Stopped: {result.status.stop_reason}, and {cause}\n{advice}. To see the attempts: {prefix} report"
    calls = format_count(result.checked_calls, "unseen call")
    if result.nondeterministic_calls:
        calls += (
            f", except in the parts of {result.nondeterministic_calls} where the original is nondeterministic"
        )
    tests = (
        f"; {format_count(result.tests_passed, 'test')} {'passes' if result.tests_passed == 1 else 'pass'}"
    )
    summary = (
        f"{result.speedup}. Same results on {calls}{tests * bool(result.tests_passed)}. Patch: {result.patch}"
    )
    return "\n".join([*result.warnings, summary])
