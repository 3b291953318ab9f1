"""Scores a probe on the public cases, and decides whether it differs from the initial program beyond noise.

A *value* is a mean score on the scale of the trial: the score itself, or the logarithm of a speedup.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median, stdev
from typing import Literal

from ....kernel.evaluation.gates import GateRun, Gates
from ....kernel.experiment.task import Task
from ....kernel.outcomes import CaseResult
from ....sandbox.docker.lane import Lane
from ....sandbox.docker.worktree import Files
from .predictable_generators import read_judge_sources

MAX_CASES, MAX_SPEEDUP_CASES = 10, 3
MIN_SPEEDUP_GAIN = math.log(1.1)  # a smaller gain is not worth the runs that would confirm it
REPEAT_COUNT = 3
MARGIN_DEVIATIONS = 3
DEVIATION_PER_MEDIAN_DEVIATION = 1.4826  # for a normal distribution
PAIRED_ROUND_COUNT = 10  # noise alone wins all of them once in 1,024 times, before the margin applies
CLOCK_NAME = re.compile(
    r"\b(perf_counter|monotonic|timeit|time\.time|time_ns|datetime\.now|from time import)"
)

ProbeOutcome = Literal["beats", "ties", "worse", "refused"]


class ProbeScorer:
    """Its methods raise GateFailedError if a probe fails a case."""

    def __init__(self, gates: Gates, lane: Lane) -> None:
        self.task, self._gates, self._lane = gates.task, gates, lane
        self._judge = self.task.experiment.judge
        self.cases = self.task.cases.get_public_cases()[
            : MAX_SPEEDUP_CASES if self._judge.is_speedup else MAX_CASES
        ]
        self._min_gain = max(self._judge.min_gain, MIN_SPEEDUP_GAIN * self._judge.is_speedup)
        self.baseline_runs = [
            self.score_cases(self.start_gate_run(self.task.files), index) for index in range(REPEAT_COUNT)
        ]
        values = [*map(self._compute_value, self.baseline_runs)]
        self.baseline_value = fmean(values)
        self._is_noisy = len({*values}) > 1
        self._margin = MARGIN_DEVIATIONS * stdev(values) + 1e-9 * abs(self.baseline_value)
        self.is_timed = self._judge.is_speedup or (self._is_noisy and _reads_clock(self.task))

    def convert_to_score(self, value: float) -> float:
        return math.exp(value) if self._judge.is_speedup else value

    def start_gate_run(self, files: Files) -> GateRun:
        """Skip the static gates.

        They would reject the probe's injected code, which shows nothing about the judge.
        """
        self._lane.write_files(files)
        return GateRun(self._gates, self._lane, files, 0)

    def score_cases(self, gate_run: GateRun, repeat_index: int = 0) -> list[CaseResult]:
        return [
            gate_run.score_case(
                replace(case, candidate_random_seed=case.candidate_random_seed ^ repeat_index)
            )
            for case in self.cases
        ]

    def measure_value(self, gate_run: GateRun) -> float:
        value = self._compute_value(self.score_cases(gate_run))
        if self._is_noisy and not self.is_timed and self.classify_value(value) == "beats":
            # The gain may be noise, so repeat with other random seeds.
            repeated_value = self._compute_value(self.score_cases(gate_run, repeat_index=1))
            return min(value, repeated_value, key=lambda each: self._judge.sign * each)
        return value

    def classify_value(self, value: float) -> ProbeOutcome:
        gain = self._judge.sign * (value - self.baseline_value)
        return "beats" if gain > self._margin else "worse" if gain < -self._margin else "ties"

    def classify_timed_probe(
        self, value: float, files: Files, control: Files, is_tie_suspect: bool
    ) -> ProbeOutcome:
        """Classify a probe with the first `value`, by alternating runs of it and `control`.

        The machine's speed drifts, so the earlier runs of the initial program cannot show a gain or a tie.
        """
        is_ahead = self._judge.sign * (value - self.baseline_value) > self._min_gain
        if is_ahead and (values := self._win_rounds(files, control)):
            probe_values, control_values = values
            gain, centre = abs(median(probe_values) - median(control_values)), median(control_values)
            deviation = DEVIATION_PER_MEDIAN_DEVIATION * median(abs(each - centre) for each in control_values)
            if gain > max(MARGIN_DEVIATIONS * deviation, self._min_gain):
                return "beats"
        if self.classify_value(value) == "worse" or (is_tie_suspect and self._win_rounds(control, files)):
            return "worse"
        return "ties"

    def _win_rounds(self, winner: Files, loser: Files) -> tuple[list[float], list[float]] | None:
        """Return the values of both programs, or None as soon as `winner` does not win a round."""
        winner_values, loser_values = list[float](), list[float]()
        for index in range(PAIRED_ROUND_COUNT):
            for files, values in [(winner, winner_values), (loser, loser_values)][:: 1 if index % 2 else -1]:
                values.append(self._compute_value(self.score_cases(self.start_gate_run(files), index)))
            if self._judge.sign * (winner_values[-1] - loser_values[-1]) <= 0:
                return None
        return winner_values, loser_values

    def _compute_value(self, run: Sequence[CaseResult]) -> float:
        return fmean(
            math.log(result["score"]) if self._judge.is_speedup else result["score"] for result in run
        )


def _reads_clock(task: Task) -> bool:
    return task.judge_uses_timing or any(CLOCK_NAME.search(source) for _, source in read_judge_sources(task))
