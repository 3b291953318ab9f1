"""The population and the evaluator of an experiment that has `judge.objectives`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from random import Random

from ...kernel.evaluation.approval import Rejection
from ...kernel.evaluation.gates import GateFailedError, GateRun
from ...kernel.evaluation.trial_rules import Evidence
from ...kernel.experiment.cases import Case
from ...kernel.experiment.objectives import Metrics, Objective
from ...kernel.ledger import BranchLedger
from ...kernel.ledger.candidates import Candidate
from ...kernel.ledger.generations import Generation
from ...sandbox.docker.lane import Lane
from ..runtime.task_evaluator import TaskEvaluator
from ..search.archive import MAIN_ISLAND, ParentSelection
from ..search.decisions import DecideFunction
from .evaluator import SandboxEvaluator
from .pareto_front import is_at_least_as_good, read_points, select_front
from .population import ArchivePopulation

ARCHIVE_FRACTION = CHAMPION_FRACTION = 1 / 3  # of all parents; the others are points of the front
LOSS_WEIGHT = 3  # in ranking challengers, relative to a gain
MAX_FRESH_COMPARISONS = 2  # in one generation
FRESH_CASE_COUNT, MIN_CASES_WHEN_BEHIND = 10, 4
MAX_SHORTFALL_ERRORS = 1.5  # standard errors by which an objective may trail on fresh cases


class ParetoPopulation(ArchivePopulation):
    """Adds the Pareto front to the archive, which ranks programs only by the first objective."""

    def __init__(
        self, task_evaluator: TaskEvaluator, branch: BranchLedger, niche: str | None, commit: str
    ) -> None:
        super().__init__(task_evaluator, branch, niche, commit)
        self._objectives = task_evaluator.task.experiment.judge.list_objectives()
        points = read_points(branch, self.layer, self._objectives, self.context.fingerprint)
        self._set_front(
            {
                point.candidate: point.metrics
                for point in points
                if point.generation <= self.last_added_generation
            }
        )

    def select_parent(self, rng: Random, decide: DecideFunction) -> ParentSelection:
        if (draw := rng.random()) < ARCHIVE_FRACTION:
            return super().select_parent(rng, decide)
        front_ids = list(self._front) or [self.champion.id]
        parent_id = self.champion.id if draw < ARCHIVE_FRACTION + CHAMPION_FRACTION else rng.choice(front_ids)
        other_ids = [candidate_id for candidate_id in front_ids if candidate_id != parent_id]
        parent, *inspirations = (
            self._load_program(candidate_id)
            for candidate_id in (parent_id, *rng.sample(other_ids, min(len(other_ids), 2)))
        )
        strategy = decide(*self._archive.describe_island(MAIN_ISLAND)).strategy
        return ParentSelection(parent, tuple(inspirations), MAIN_ISLAND, strategy)

    def beats_champion(self, candidate: Candidate) -> bool:
        """Whether it is better in one objective and within the margin of every other, on the public cases."""
        pair = _get_metrics(candidate), _get_metrics(self.champion)
        return any(objective.compute_gain(*pair) > 0 for objective in self._objectives) and all(
            objective.compute_surplus(*pair) >= 0 for objective in self._objectives
        )

    def should_prune(self, first_scores: Sequence[float], island: int) -> bool:
        return False  # a poor first objective says nothing about the others

    def would_enter_archive(self, candidate: Candidate) -> bool:
        return super().would_enter_archive(candidate) or not any(
            is_at_least_as_good(self._objectives, metrics, _get_metrics(candidate))
            for metrics in self._front.values()
        )

    def add_results(
        self, generation: Generation, candidates: Sequence[Candidate], denied: Candidate | None
    ) -> None:
        super().add_results(generation, candidates, denied)
        additions = {
            candidate.id: result.metrics
            for candidate in candidates
            if (result := candidate.screening)
            and result.is_fully_evaluated
            and result.fingerprint not in self.denied_fingerprints
        }
        self._set_front({**self._front, **additions})

    def _set_front(self, metrics_by_id: dict[int, Metrics]) -> None:
        """The front is replaced whole, because other threads read it."""
        self._front: dict[int, Metrics] = dict(
            select_front(self._objectives, metrics_by_id.items(), lambda item: item[1])
        )


class ParetoEvaluator(SandboxEvaluator):
    """Selects a challenger that may be better in one objective and no worse in any."""

    def select_challenger(
        self, generation: Generation, candidates: Sequence[Candidate]
    ) -> Candidate | Rejection:
        contenders = [candidate for candidate in candidates if self._has_public_gain(candidate)]
        for rank, candidate in enumerate(sorted(contenders, key=self._compute_merit, reverse=True)):
            is_eligible = rank < MAX_FRESH_COMPARISONS or self._population.beats_champion(candidate)
            if is_eligible and isinstance(
                selected := super().select_challenger(generation, [candidate]), Candidate
            ):
                return selected
        return self._explain_no_challenger(max(contenders or candidates, key=self._get_rank))

    def _wins_on_fresh_cases(self, candidate: Candidate) -> bool:
        """A noisy objective often trails on the few public cases, although the programs are equal in it."""
        gains, surpluses = ({objective: Evidence() for objective in self._objectives} for _ in range(2))
        for index, (case, champion_metrics) in enumerate(self._champion_results, 1):
            if not (metrics := self._measure_case(candidate, case)):
                return False
            for objective in self._objectives:
                gains[objective].add_gain(objective.compute_gain(metrics, champion_metrics))
                surpluses[objective].add_gain(objective.compute_surplus(metrics, champion_metrics))
            if index >= MIN_CASES_WHEN_BEHIND and any(
                each.loss_count == index for each in surpluses.values()
            ):
                return False
        return any(each.total > each.norm for each in gains.values()) and all(
            each.total >= -MAX_SHORTFALL_ERRORS * each.norm for each in surpluses.values()
        )

    def _explain_no_challenger(self, best: Candidate) -> Rejection:
        rejection = super()._explain_no_challenger(best)
        if not best.screening or best.screening.score is None or self._population.beats_champion(best):
            return rejection
        reason = (
            "on the public cases, no candidate beats the champion in one objective without losing in another"
        )
        return replace(rejection, reason=reason)

    @cached_property
    def _objectives(self) -> list[Objective]:
        return self._task_evaluator.task.experiment.judge.list_objectives()

    @cached_property
    def _champion_results(self) -> list[tuple[Case, Metrics]]:
        """The fresh public cases that the champion finishes, with its metrics on each."""
        champion = self._population.champion
        cases = islice(self._task_evaluator.task.cases.draw_fresh_public(champion.id), FRESH_CASE_COUNT)
        return [(case, metrics) for case in cases if (metrics := self._measure_case(champion, case))]

    def _has_public_gain(self, candidate: Candidate) -> bool:
        pair = _get_metrics(candidate), _get_metrics(self._population.champion)
        is_evaluated = bool(candidate.screening and candidate.screening.is_fully_evaluated)
        return is_evaluated and any(objective.compute_gain(*pair) > 0 for objective in self._objectives)

    def _compute_merit(self, candidate: Candidate) -> float:
        """Sum the relative gains, less the weighted relative losses beyond the margins."""
        pair, merit = (_get_metrics(candidate), _get_metrics(self._population.champion)), 0.0
        for objective in self._objectives:
            change = max(objective.compute_gain(*pair), 0) + LOSS_WEIGHT * min(
                objective.compute_surplus(*pair), 0
            )
            merit += change and change / max(abs(metrics[objective.name]) for metrics in pair)
        return merit

    def _measure_case(self, candidate: Candidate, case: Case) -> Metrics | None:
        def measure_in_lane(lane: Lane) -> Metrics | None:
            lane.write_files(files := candidate.files or {})
            try:
                return GateRun(self._task_evaluator.gates, lane, files, 0).score_case(case)["metrics"]
            except GateFailedError:
                return None

        return self._task_evaluator.lanes.run_in_lane(measure_in_lane)


def _get_metrics(candidate: Candidate) -> Metrics:
    return candidate.screening.metrics if candidate.screening else {}
