"""`speedup`: makes the experiment, evolves it, and writes the champion's patch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...kernel.experiment.config_schema import validate_config
from .. import exit_statuses
from ..commands.harvest import harvest
from ..commands.speedup.experiment_setup import SpeedupSetup
from ..commands.speedup.hot_functions import HotFunction
from ..common.speedup import Speedup
from ..config.model_config import ModelConfig
from ..reporting.status import Status, status
from .run_evolution import Event, run_evolution

PATCH_FILE = "speedup.patch"


@dataclass
class SpeedupResult:
    target: str | None = None
    directory: Path | None = None  # the experiment
    status: Status | None = None  # None unless it was evolved
    patch: Path | None = None
    speedup: Speedup | None = None  # of the patch, on the final cases
    checked_calls: int = 0  # in the final cases, which no model and no trial has seen
    nondeterministic_calls: int = 0  # those of them that could be compared only in part
    tests_passed: int = 0
    failure: str | None = None  # why a promoted program gave no patch
    warnings: list[str] = field(default_factory=list)
    functions: list[HotFunction] = field(default_factory=list)  # only if no target was given


def speedup(
    folder: str | Path,
    target: str | None = None,
    *,
    inputs: str | Path | None = None,
    record: str | None = None,
    output: str | Path | None = None,
    requirements: Sequence[str] = (),
    model: str | None = None,
    generations: int | None = None,
    candidates: int | None = None,
    proposer: str | None = None,
    on_event: Callable[[Event], object] = lambda _: None,
) -> SpeedupResult:
    """Speed up `target`, which is MODULE:FUNCTION, of the Python project in `folder`. The project is not modified.

    With no `target`, list the functions that take the most time. `generations=0` only makes the experiment.
    """

    def emit_note(text: str) -> None:
        on_event({"event": "note", "text": text})

    if model:
        validate_config(ModelConfig, {"name": model}, "--model")
    inputs_file = Path(inputs) if inputs else None
    setup = SpeedupSetup(Path(folder).resolve(), target, inputs_file, record, requirements, emit_note)
    if not target:
        return SpeedupResult(functions=setup.list_functions())
    directory = setup.prepare_experiment(Path(output) if output else None)
    result = SpeedupResult(str(setup.target), directory)
    if generations == 0:
        return result
    options = {"generations": generations, "candidates": candidates, "model": model, "proposer": proposer}
    if run_evolution(directory, options, on_event) == exit_statuses.INTERRUPTED:
        raise KeyboardInterrupt
    result.status = status(directory)
    if result.status.promotions:
        _write_patch(result, directory, emit_note)
    return result


def _write_patch(result: SpeedupResult, directory: Path, on_message: Callable[[str], None]) -> None:
    harvested = harvest(directory, on_message, patch=directory / PATCH_FILE)
    result.patch, result.speedup, result.failure = harvested.patch, harvested.speedup, harvested.failure
    result.tests_passed, result.warnings = harvested.project_tests.enforced, harvested.warnings
    totals = harvested.final.metric_totals if harvested.final else {}
    result.checked_calls = round(totals.get("checked_calls", 0))
    result.nondeterministic_calls = round(totals.get("nondeterministic_calls", 0))
