"""Scores a candidate by how much faster than the reference it is, and fails it if it behaves differently.

docs/explanation/speedup.md describes the method.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ..judge.candidate_proxy import Candidate
from ..judge.judge_case import Case
from ..judge.programs import Program, get_program
from ..judge.rpc_client import ConnectionBroken
from .batches import BatchResult, RemoteRunner, split_batches
from .oracle import ComparisonRules, DifferingBatch, Oracle, list_differences
from .timing import BatchTimes, Timing
from .workload import Workload, plan_generated_workload, plan_recorded_workload

JUDGE_DIRECTORY = Path("/work")
# A virtual machine can stall for 0.1 s, so a case is repeated unless its rounds have already taken this long.
ROUND_BUDGET_SECONDS = (0.6, 0.15)  # after the first round, and after the second
MAX_PLANNING_ATTEMPTS = 3
MAX_REGRESSION_FACTOR = 2  # of the reference's start-up time and peak memory, before the allowance
SAMPLE_INPUT_COUNT, SAMPLE_INPUT_LENGTH = 3, 200


class RegressionError(Exception):
    pass


class NondeterminismError(Exception):
    pass


@dataclass(frozen=True)
class SpeedupJudge:
    """docs/reference/speedup.md describes the settings. Paths are relative to the experiment."""

    target: str
    inputs_file: str | None = None
    calls_per_case: int = 1
    call_seconds: float = 1.0
    warm_up_file: str = ""
    tolerance: float = 1e-9
    variations: bool = True
    compare_arguments: bool = True
    compare_dict_order: bool = True
    startup_allowance_seconds: float = 1.0
    memory_allowance_mb: float = 100.0

    def score_case(self, candidate: Candidate, reference: Candidate, case: Case) -> dict[str, Any]:
        return _CaseRun(self, get_program(candidate), get_program(reference), case).score_case()


class _CaseRun:
    def __init__(self, settings: SpeedupJudge, candidate: Program, reference: Program, case: Case) -> None:
        self._settings, self._candidate, self._reference, self._case = settings, candidate, reference, case
        self._name, self._rng = settings.target.partition(":")[2], case.random
        self._timing, self._differing_batches = Timing(), dict[tuple[int, bytes], DifferingBatch]()
        self._random_seed = self._rng.getrandbits(31)
        self._rules = ComparisonRules(
            settings.tolerance, settings.compare_arguments, settings.compare_dict_order
        )
        self._metrics: dict[str, float] = {}

    def score_case(self) -> dict[str, Any]:
        self._candidate.pause_process()
        workload, feedback = self._plan_workload()
        self._reference.stop_process()
        self._reference.start_process()
        elapsed_seconds = self._run_round(workload)
        for budget_seconds in ROUND_BUDGET_SECONDS:
            if elapsed_seconds < budget_seconds:
                self._reference.start_process()
                self._candidate.start_process()
                elapsed_seconds += self._run_round(workload)
        timed_count = len(workload.timed_inputs)
        compared_inputs = {*workload.checked_inputs, *workload.timed_inputs}
        unstable_inputs = self._verify_differing_batches(timed_count)
        self._require_no_regression()
        timing = self._timing
        return {
            "score": timing.reference_seconds / timing.candidate_seconds,
            "milliseconds_per_call": 1000 * timing.candidate_seconds / timed_count,
            "reference_milliseconds_per_call": 1000 * timing.reference_seconds / timed_count,
            "transport_milliseconds_per_call": 1000
            * (timing.transport_seconds + timing.totals.reference_delivery_turn)
            / timed_count,
            **self._metrics,
            "checked_calls": len(compared_inputs),
            "nondeterministic_calls": len(unstable_inputs & compared_inputs),
            "feedback": feedback,
        }

    def _create_planner(self) -> Any:
        inputs_file = self._settings.inputs_file
        source = (JUDGE_DIRECTORY / inputs_file).read_text("utf-8-sig") if inputs_file else ""
        module = self._reference.connection.import_module(f"{__package__}.input_planner")
        return module.InputPlanner(self._settings.target, source)

    def _plan_workload(self, attempt: int = 1) -> tuple[Workload, str]:
        """Return the inputs, and a sample of them. If a variation crashes the reference, others are drawn."""
        settings, planner = self._settings, self._create_planner()
        vary = settings.variations and attempt < MAX_PLANNING_ATTEMPTS and not planner.has_checker()
        try:
            if self._case.path:
                warm_up_path = JUDGE_DIRECTORY / settings.warm_up_file
                workload = plan_recorded_workload(planner, self._rng, self._case.path, warm_up_path, vary)
            else:
                workload = plan_generated_workload(
                    planner, self._rng, settings.calls_per_case, settings.call_seconds, vary
                )
        except ConnectionBroken:
            if not vary:
                raise
            self._reference.stop_process()
            self._reference.start_process()
            return self._plan_workload(attempt + 1)
        samples = [
            planner.format_input(one, SAMPLE_INPUT_LENGTH)
            for one in workload.timed_inputs[:SAMPLE_INPUT_COUNT]
        ]
        return workload, "\n".join(f"Timed input: {self._name}({sample})" for sample in samples)

    def _run_round(self, workload: Workload) -> float:
        """Time both programs, stop their processes, and return about how long that took."""
        runners = [
            RemoteRunner(program, self._settings.target) for program in (self._reference, self._candidate)
        ]
        batch_indices, times = count(), []
        for inputs in split_batches(workload.warm_up_inputs, 1):
            for runner, result in zip(
                runners, self._run_batch(runners, inputs, next(batch_indices)), strict=True
            ):
                runner.startup_usage += result.delivery_usage + result.call_usage + result.arguments_usage
        for runner in runners:
            runner.startup_usage += runner.measure_idle_usage()
        for inputs in split_batches(workload.timed_inputs, workload.batch_count):
            reference, candidate = self._run_batch(
                runners, inputs, next(batch_indices), workload.primer_inputs
            )
            original_arguments = self._reference.run_turn(runners[0].snapshot_inputs)[0]
            times.append(
                BatchTimes.from_results(reference, candidate, reference.arguments != original_arguments)
            )
        times.append(BatchTimes(*(runner.measure_idle_usage().cpu_time for runner in runners)))
        # These resemble the timed inputs, so they come last, where no cache can profit from them.
        for inputs in split_batches([] if self._timing.rounds else workload.checked_inputs, 1):
            self._run_batch(runners, inputs, next(batch_indices))
        self._timing.rounds.append(times)
        for prefix, runner in zip(("reference_", ""), runners, strict=True):
            # The start-up time includes any stall of the host, so the fastest round counts.
            for name, value, combine in (
                (f"{prefix}startup_seconds", runner.startup_usage.charged_seconds, min),
                (f"{prefix}peak_memory_mb", runner.program.stop_process() / 2**20, max),
            ):
                self._metrics[name] = combine(value, self._metrics.get(name, value))
        return sum(batch.reference_call for batch in times) + runners[1].startup_usage.cpu_time

    def _run_batch(
        self,
        runners: list[RemoteRunner],
        inputs: list[bytes],
        index: int,
        primer_inputs: list[bytes] | None = None,
    ) -> list[BatchResult]:
        """Return the reference's result and the candidate's. The order alternates, and is the same in every round."""
        random_seed = self._random_seed + index
        is_timed = primer_inputs is not None
        step = 1 if random_seed % 2 else -1
        reference, candidate = [
            runner.run_batch(inputs, random_seed, primer_inputs) for runner in runners[::step]
        ][::step]
        if next(list_differences(reference, candidate, self._rules), None):
            batch = DifferingBatch(
                inputs, random_seed, reference, candidate, is_timed, bool(self._timing.rounds)
            )
            digest = hashlib.sha256(candidate.outcomes + candidate.arguments).digest()
            self._differing_batches.setdefault((index, digest), batch)
        return [reference, candidate]

    def _verify_differing_batches(self, timed_count: int) -> set[bytes]:
        """Raise WrongResultError, or return the inputs on which the reference is nondeterministic."""
        if not self._differing_batches:
            return set()
        self._reference.start_process()
        runner = RemoteRunner(self._reference, self._settings.target)
        oracle = Oracle(self._name, runner, self._create_planner(), self._rules)
        for batch in self._differing_batches.values():
            oracle.verify_batch(batch)
        if oracle.unchecked_call_count > timed_count / 2:
            raise NondeterminismError(
                f"the original {self._name} returns a different result each time for the same arguments and random "
                "seed, so there is nothing to compare a candidate with. Give an --inputs file that also defines "
                "check_result(arguments, result)"
            )
        self._timing.excess_transport_seconds += oracle.excess_transport_seconds
        return oracle.unstable_inputs

    def _require_no_regression(self) -> None:
        for metric, description, unit, setting in (
            ("startup_seconds", "import and warm-up take", "s", "startup_allowance_seconds"),
            ("peak_memory_mb", "peak memory is", "MB", "memory_allowance_mb"),
        ):
            value, reference_value = self._metrics[metric], self._metrics[f"reference_{metric}"]
            limit = MAX_REGRESSION_FACTOR * reference_value + getattr(self._settings, setting)
            if value > limit:
                raise RegressionError(
                    f"{description} {value:.3g} {unit}, against the original's {reference_value:.3g} {unit}. "
                    f"The limit is {limit:.3g} {unit} ({setting})"
                )
