"""The `audit` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .. import api
from ..common.formatting import format_score
from ..common.pluralization import format_count
from .group import json_option, main
from .output import print_json, print_message, print_result

if TYPE_CHECKING:
    from ..authoring.audit import Audit, NoiseEstimate


@main.command("audit")
@json_option
@click.pass_obj
def audit_judge(directory: Path, as_json: bool) -> None:
    """Send degenerate candidates to the judge, and measure its noise."""
    result = api.audit(directory, print_message)
    (print_json if as_json else print_audit)(result)
    sys.exit(0 if result.passed else 1)


def print_audit(result: "Audit") -> None:
    findings, is_speedup = result.findings, result.unit == "speedup"
    counts = {
        outcome: sum(f.result == outcome for f in findings)
        for outcome in ("refused", "worse", "ties", "beats")
    }
    print_result(
        f"The initial program {'measures' if is_speedup else 'scores'} {format_score(result.seed_score, is_speedup)} "
        f"on {format_count(result.cases, 'public case')}."
    )
    if findings:
        print_result(
            "Degenerate candidates: {refused} refused, {worse} worse, {ties} tie, {beats} better.".format(
                **counts
            )
        )
    for finding in sorted(findings, key=lambda finding: (not finding.hole, finding.result)):
        if finding.result in ("beats", "ties"):
            mark = "HOLE" if finding.hole else ""
            score = format_score(finding.score, is_speedup)
            print_result(f"  {mark:<6}{finding.result:<7}{score:<{12 + 2 * is_speedup}} {finding.candidate}")
    for description in result.predictable_generators:
        print_result(f"  HOLE  predictable generator: {description}")
    for line in [*result.notes, *_format_noise(result.noise, is_speedup)]:
        print_result(line)
    print_result(
        "The audit found no hole."
        if result.passed
        else "The audit failed: the judge must check each answer, compute the score, and keep hidden data secret."
    )


def _format_noise(noise: "NoiseEstimate", is_speedup: bool) -> list[str]:
    deviation_format, gain_format = (".1%", ".1%") if is_speedup else (".3g", ".2g")
    between_cases = (
        "" if noise.between_cases is None else f", {noise.between_cases:{deviation_format}} between cases"
    )
    gain = f"a gain of about {noise.steady_gain:{gain_format}}" if noise.steady_gain else "any gain"
    trial = f"With one exact problem, the trial detects {gain}."
    if noise.pairs > 1:
        trial = f"With up to {noise.pairs} pairs, the trial detects {gain} that holds on every case"
        trial += (
            f", and about {noise.uneven_gain:{gain_format}} where it varies by case."
            if noise.uneven_gain
            else "."
        )
    return [
        f"Noise (standard deviation): {noise.between_repeats:{deviation_format}} between repeats{between_cases}.",
        trial,
    ]
