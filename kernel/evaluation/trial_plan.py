"""Chooses the rule and the cases of a trial from the judge's settings and the size of the holdout."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import UsageError
from ..experiment.cases import Case, Cases
from .gates import Baseline
from .objectives_rule import ObjectivesRule
from .significance import ALPHA, MIN_PAIRS
from .trial_rules import ExactProblemRule, FixedSampleRule, SequentialRule, TrialRule

DEFAULT_WINNER_CASES = 300  # these miss a failure rate of 1 in 50 with probability 0.2%
DEFAULT_MAX_CASES = 500
MAX_FIXED_SAMPLE_CASES = 50
FINAL_REPETITIONS = 3  # of an exact problem, in the final comparison


class TrialPlan(NamedTuple):
    cases: Cases
    baseline: Baseline

    @property
    def is_single_problem(self) -> bool:
        """Whether `holdout_cases: 1` is set, and the judge generates the same problem for every case."""
        do_cases_vary = bool(self.baseline.random_sources) or len(self.cases.holdout_files) > 1
        return self.cases.judge.holdout_cases == 1 and not do_cases_vary

    @property
    def is_exact(self) -> bool:
        """Whether the holdout is declared exact and has too few pairs for a paired test, so trials repeat it."""
        pair_count = self.max_case_count * self.baseline.pairs_per_case
        return self.cases.judge.holdout_cases == 1 and pair_count < MIN_PAIRS

    @property
    def max_case_count(self) -> int:
        judge = self.cases.judge
        if self.is_single_problem:
            return 1
        if self._uses_every_file:
            return self.cases.trial_file_count
        limit = judge.max_holdout_cases or max(DEFAULT_MAX_CASES, 4 * judge.holdout_cases)
        return min(limit, self.cases.trial_file_count) if self.cases.holdout_files else limit

    @property
    def _uses_every_file(self) -> bool:
        has_case_count = self.cases.judge.model_fields_set & {"holdout_cases", "max_holdout_cases"}
        return bool(self.cases.holdout_files) and not has_case_count

    @property
    def _max_level(self) -> float:
        return ALPHA / (len(self.cases.judge.objectives) or 1)

    def validate_holdout(self) -> None:
        """Raise UsageError if no trial could promote a challenger."""
        judge = self.cases.judge
        if self.cases.public_files and not self.cases.holdout_files:
            raise UsageError("The public cases are files, so the holdout must be too: set judge.holdout_dir.")
        if judge.max_holdout_cases and judge.max_holdout_cases < judge.holdout_cases:
            raise UsageError(
                f"judge.max_holdout_cases ({judge.max_holdout_cases}) is less than judge.holdout_cases "
                f"({judge.holdout_cases}), which is the least that a winner must run."
            )
        pair_count = self.max_case_count * self.baseline.pairs_per_case
        min_pair_count = math.ceil(-math.log2(self._max_level))
        if pair_count < min_pair_count and not self.is_exact:
            raise UsageError(
                f"The holdout is too small ever to promote: it gives {pair_count} paired scores, and the trial "
                f"needs {min_pair_count}. Raise judge.max_holdout_cases or add files to judge.holdout_dir, "
                "or set `holdout_cases: 1` if this is one exact problem."
            )

    def build_rule(self, level: float = ALPHA, min_case_count: int | None = None) -> TrialRule:
        """Pass `min_case_count` to repeat a recorded trial, whose minimum may have depended on the clock."""
        judge = self.cases.judge
        if not (objectives := judge.list_objectives()):
            return self._build_gain_rule(level, judge.min_gain, min_case_count)
        gain_rules = {  # `min_gain` is in the unit of the score, which is the first objective
            objective: self._build_gain_rule(
                level / len(objectives), 0 if index else judge.min_gain, min_case_count
            )
            for index, objective in enumerate(objectives)
        }
        # The repetitions of a single problem are independent measurements of its noise.
        max_count = (
            (judge.max_holdout_cases or DEFAULT_MAX_CASES) if self.is_single_problem else self.max_case_count
        )
        return ObjectivesRule(level, gain_rules, max_count)

    def _build_gain_rule(self, level: float, min_gain: float, min_case_count: int | None) -> TrialRule:
        judge, max_count = self.cases.judge, self.max_case_count
        if self.is_exact:
            return ExactProblemRule(level, min_gain)
        if self._uses_every_file or max_count <= max(MAX_FIXED_SAMPLE_CASES, judge.holdout_cases):
            return FixedSampleRule(level, min_gain, max_count, self.baseline.pairs_per_case, self._max_level)
        # `holdout_cases: 1` declares an exact problem. If the cases vary nevertheless, the default applies.
        is_set = "holdout_cases" in judge.model_fields_set and judge.holdout_cases > 1
        configured_count = min(judge.holdout_cases if is_set else DEFAULT_WINNER_CASES, max_count)
        return SequentialRule(
            level,
            min_gain,
            min_case_count or configured_count,
            max_count,
            planned_case_count=judge.holdout_cases,
            is_time_limited=not (is_set or min_case_count),
        )

    def draw_cases(self, secret: bytes, trial_id: int) -> Iterator[Case]:
        if self.is_exact and self.is_single_problem:
            return self.cases.draw_repetitions(secret, trial_id)
        return self.cases.draw_holdout(secret, trial_id)

    def draw_final_cases(self, secret: bytes, label: str = "") -> list[Case]:
        cases = self.cases.draw_final(secret, label)
        return cases[: FINAL_REPETITIONS if self.is_exact else 1] if self.is_single_problem else cases
