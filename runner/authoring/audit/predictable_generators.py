"""Finds where a judge draws from a generator whose later output a candidate can compute from its earlier output."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ....kernel.experiment.task import Task
from ....sandbox.inside.judge.random_sources import RandomSource

SEEDING_CALL = re.compile(
    r"^[^#\n]*?\b(Random|RandomState|default_rng|SeedSequence|PCG64|MT19937|PRNGKey|\w*seed\w*)\s*\(\s*[^\s)]",
    re.MULTILINE,
)
ADVICE = "Draw from `case.random` or `case.numpy_random`."


def find_predictable_generators(task: Task, random_sources: Collection[str]) -> Iterator[str]:
    """Yield a description of each. `random_sources` are those that the judge read on the public cases."""
    if RandomSource.GLOBAL_GENERATOR in random_sources:
        yield f"The judge draws from the global generator of `random` or NumPy, which has a 32-bit seed. {ADVICE}"
    if RandomSource.CASE_SEED not in random_sources:
        return
    for path, source in read_judge_sources(task):
        if call := SEEDING_CALL.search(source):
            line_number = source.count("\n", 0, call.end(1)) + 1
            yield (
                f"The judge reads the 32-bit `case.seed`, and {path}:{line_number} seeds "
                f"a generator. A candidate that sees some of its draws can compute the hidden ones. {ADVICE}"
            )
            return


def read_judge_sources(task: Task) -> Iterator[tuple[Path, str]]:
    """Yield the path and text of the judge, and then of each Python file in its directory."""
    root = task.staging_directory / "judge"
    judge_file = root / task.experiment.judge.file
    for file in [judge_file, *sorted(judge_file.parent.rglob("*.py"))]:
        yield file.relative_to(root), "" if file.is_symlink() else file.read_text("utf-8", "replace")
