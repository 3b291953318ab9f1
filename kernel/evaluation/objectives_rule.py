"""The trial rule for `judge.objectives`: better in one objective, and no worse in any. See docs/explanation/trial.md.

With m objectives, every test is held at the trial's level divided by m. For the m tests of a gain that is
Bonferroni's correction. A winner must pass all tests of non-inferiority, so these need no correction, and the
division pays for the two ways to pass one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ..experiment.objectives import Metrics, Objective
from .trial_rules import Evidence, TrialDecision, TrialRule

# The fraction of untied cases that a worse challenger loses. No test could tell 1/2 from equality.
WORSE_LOSS_RATE, WORSE_LOSS_RATE_WITH_MARGIN = 2 / 3, 1 / 2
ALTERNATIVE_RATE_FACTORS = (0.75, 0.5, 0.25, 0.05)  # the loss rates tested against, relative to that fraction
FUTILITY_LOG_LIKELIHOOD_RATIO = -4.0


@dataclass
class NonInferiorityTest:
    """An anytime-valid sign test. Its null hypothesis is a loss rate of at least `worse_rate` among untied cases."""

    worse_rate: float
    level: float
    surpluses: Evidence = field(default_factory=Evidence)  # each gain plus the margin

    @property
    def is_passed(self) -> bool:
        surpluses = self.surpluses
        if not surpluses.loss_count:  # a deterministic objective may tie on every case
            return True
        # Each likelihood ratio is a supermartingale under the null hypothesis, so Ville's inequality bounds their mean.
        likelihood_ratio = fmean(math.exp(min(value, 700)) for value in self._compute_log_ratios())
        # Signs cannot show a few large losses, so the mean may be at most one standard error below zero.
        return likelihood_ratio * self.level >= 1 and surpluses.total >= -surpluses.norm

    @property
    def is_futile(self) -> bool:
        return max(self._compute_log_ratios()) < FUTILITY_LOG_LIKELIHOOD_RATIO

    def _compute_log_ratios(self) -> list[float]:
        return [
            self.surpluses.loss_count * math.log(factor)
            + self.surpluses.win_count * math.log((1 - factor * self.worse_rate) / (1 - self.worse_rate))
            for factor in ALTERNATIVE_RATE_FACTORS
        ]


class ObjectivesRule:
    """Combines an ordinary rule and a `NonInferiorityTest` for each objective."""

    def __init__(self, level: float, gain_rules: Mapping[Objective, TrialRule], max_case_count: int) -> None:
        """Each of `gain_rules` has the level `level / len(gain_rules)`."""
        self.level, self.evidence = level, Evidence()
        self.min_case_count = min(rule.min_case_count for rule in gain_rules.values())
        self._gain_rules, self._max_case_count = gain_rules, max_case_count
        self._decisions: dict[Objective, TrialDecision] = {}
        self._loss_tests = {
            objective: NonInferiorityTest(
                WORSE_LOSS_RATE_WITH_MARGIN if objective.margin else WORSE_LOSS_RATE, rule.level
            )
            for objective, rule in gain_rules.items()
        }

    def add_gains(self, gains: Sequence[float]) -> None:
        """Record the gain of the score, which is only reported."""
        self.evidence.add_gain(fmean(gains))

    def add_metrics(self, challenger: Metrics, champion: Metrics) -> None:
        for objective, rule in self._gain_rules.items():
            rule.add_gains([objective.compute_gain(challenger, champion)])
            self._loss_tests[objective].surpluses.add_gain(objective.compute_surplus(challenger, champion))

    def decide_trial(self) -> TrialDecision | None:
        self._update_decisions()
        winners = [objective for objective, decision in self._decisions.items() if decision.is_better]
        unproven = [objective for objective, test in self._loss_tests.items() if not test.is_passed]
        if winners and not unproven:
            summary = f"better in {winners[0].name}, and no worse in any objective"
            return self._decisions[winners[0]]._replace(explanation=self._explain_decision(summary))
        if worse := [objective for objective in unproven if self._loss_tests[objective].is_futile]:
            summary = f"worse in {worse[0].name}"
        elif not winners and len(self._decisions) == len(self._gain_rules):
            summary = "not shown to be better in any objective"
        elif winners and self.evidence.case_count >= self._max_case_count:
            summary = f"not shown to be no worse in {unproven[0].name} (see judge.margins)"
        else:
            return None
        return TrialDecision(False, self._explain_decision(summary))

    def _update_decisions(self) -> None:
        """A rule's first decision stands, although the trial may draw more cases for the other objectives."""
        for objective, rule in self._gain_rules.items():
            rule.evidence.case_count = self.evidence.case_count
            rule.evidence.champion_failure_count = self.evidence.champion_failure_count
            rule.evidence.shared_failure_count = self.evidence.shared_failure_count
            if objective not in self._decisions and (decision := rule.decide_trial()):
                self._decisions[objective] = decision
            self.min_case_count = min(self.min_case_count, rule.min_case_count)

    def _explain_decision(self, summary: str) -> str:
        parts = [f"{summary}, over {len(self.evidence.gains)} holdout pairs"]
        for objective, rule in self._gain_rules.items():
            margin = f" by more than {objective.margin}" if objective.margin else ""
            decision = self._decisions.get(objective)
            parts.append(
                f"{objective.name}: mean gain {rule.evidence.mean_gain or 0:.4g}, "
                f"lost {self._loss_tests[objective].surpluses.loss_count} pairs{margin}"
                + (f", {decision.explanation}" if decision and decision.p_value is not None else "")
            )
        return "; ".join(parts)
