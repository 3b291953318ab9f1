"""Writes the judge of a speedup experiment, and the settings that depend on its inputs."""

import math
from dataclasses import dataclass, field
from typing import Any

from ....kernel.errors import UsageError
from ....kernel.experiment.python_modules import get_import_name
from ....sandbox.inside.speedup.judge import SpeedupJudge
from ....sandbox.inside.speedup.recorded_calls import encode_calls
from .call_split import CallSplit
from .target import Target
from .workload_runner import Calibration

CASE_SECONDS, MAX_CALLS_PER_CASE, MAX_CASE_BYTES = 0.05, 2000, 48 << 20
SLOW_CALL_SECONDS = 0.25  # a case times one such call, and otherwise at least two
MIN_DISTINCT_FRACTION = 0.5
TIMEOUT_FACTOR, TIMEOUT_MARGIN_SECONDS = 200, 60
COMPILER_MODULES = {"numba", "jax", "torch", "tensorflow", "taichi"}
COMPILER_ALLOWANCES = {"startup_allowance_seconds": 30.0, "memory_allowance_mb": 500.0}
EDITABLE_SETTINGS = (
    "tolerance",
    "variations",
    "compare_arguments",
    "compare_dict_order",
    *COMPILER_ALLOWANCES,
)
JUDGE_TEMPLATE = '''"""Compares a candidate's behaviour and speed with those of the initial program.

The manual's reference page for `speedup` describes these settings. Commit a change before the next run.
"""

{imports}from ratchet_inside.speedup.judge import SpeedupJudge

JUDGE = SpeedupJudge(
{settings})


def evaluate(candidate, case):
    return JUDGE.score_case(candidate, case.reference, case)
'''


@dataclass
class JudgeFiles:
    """Collects the files under `directory`, and the keys of `judge:` in ratchet.yaml."""

    directory: str
    target: Target | None
    requirements: list[str]
    case_seconds: float = 0.0  # the initial program's time for the longest case's timed calls
    config: dict[str, Any] = field(default_factory=dict)
    _settings: dict[str, Any] = field(default_factory=dict)
    _files: dict[str, bytes] = field(default_factory=dict)

    @property
    def timeout_seconds(self) -> int:
        compilation_seconds: float = 3 * self._get_settings()["startup_allowance_seconds"]
        return math.ceil(TIMEOUT_FACTOR * self.case_seconds + compilation_seconds) + TIMEOUT_MARGIN_SECONDS

    def add_recorded_calls(self, split: CallSplit) -> None:
        self._settings["warm_up_file"] = path = f"{self.directory}/warm_up.json"
        self._files[path] = encode_calls(split.warm_up)
        for name, files in (("public", split.public), ("holdout", split.holdout)):
            self.config[f"{name}_dir"] = directory = f"{self.directory}/{name}"
            self._files |= {
                f"{directory}/{index:02}.json": encode_calls(calls) for index, calls in enumerate(files)
            }
        self.case_seconds = max(sum(call.seconds for call in calls) for calls in split.public + split.holdout)

    def add_input_generator(self, source: str, calibration: Calibration) -> None:
        if calibration.distinct_count <= MIN_DISTINCT_FRACTION * calibration.draw_count:
            raise UsageError(
                f"--inputs: {calibration.draw_count} calls of make_arguments gave only {calibration.distinct_count} "
                "distinct results, so a cache would win. Draw the arguments from `rng`, a random.Random."
            )
        call_seconds = max(calibration.call_seconds, 1e-7)
        call_count = min(
            math.ceil(CASE_SECONDS / call_seconds),
            MAX_CALLS_PER_CASE,
            MAX_CASE_BYTES // calibration.input_bytes,
        )
        call_count = 1 if call_seconds > SLOW_CALL_SECONDS else max(call_count + call_count % 2, 2)
        path = f"{self.directory}/inputs.py"
        self._files[path], self.case_seconds = source.encode(), call_count * call_seconds
        self._settings |= {
            "inputs_file": path,
            "calls_per_case": call_count,
            "call_seconds": float(f"{call_seconds:.2g}"),
        }
        self.config |= {"public_cases": 3, "holdout_cases": 20, "max_holdout_cases": 200}

    def build_files(self) -> dict[str, bytes]:
        settings = "".join(f"    {name}={value!r},\n" for name, value in self._get_settings().items())
        imports = "import numpy  # loaded once, and not for each case\n" * self._has_module(
            {"numpy", "pandas", "scipy"}
        )
        source = JUDGE_TEMPLATE.format(imports=imports, settings=settings)
        return {**self._files, f"{self.directory}/judge.py": source.encode()}

    def _get_settings(self) -> dict[str, Any]:
        defaults = {name: getattr(SpeedupJudge, name) for name in EDITABLE_SETTINGS}
        allowances = COMPILER_ALLOWANCES if self._has_module(COMPILER_MODULES) else {}
        return {"target": str(self.target), **self._settings, **defaults, **allowances}

    def _has_module(self, names: set[str]) -> bool:
        return not names.isdisjoint(map(get_import_name, self.requirements))
