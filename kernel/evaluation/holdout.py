"""The only code that mounts the holdout's files or derives cases from its secret.

Its lanes never leave this module, so nothing that screens a candidate or runs a model's tool can be given one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean

from ...sandbox.cluster.remote import Cluster
from ...sandbox.docker.lane import Lane
from ..experiment.cases import HOLDOUT_MOUNT, Case
from ..experiment.secret import load_holdout_secret
from ..file_trees import Files
from ..git.repository import Repo
from ..ledger.trials import TrialResult
from ..outcomes import CaseResult
from .gates import GateFailedError, GateRun, Gates
from .lane_pool import BaseLanePool
from .significance import MIN_PAIRS
from .trial import run_trial
from .trial_plan import TrialPlan
from .trial_rules import TrialRule

CaseGenerator = Callable[[bytes, int], Iterator[Case]]  # takes the secret and a trial's id


def validate_holdout_secret(root: Path) -> None:
    """Create the secret if there is none, and raise UsageError if it is damaged."""
    load_holdout_secret(root)


class Holdout(BaseLanePool):
    """Evaluates programs on one task's secret cases. Containers are discarded after each evaluation."""

    def __init__(
        self, gates: Gates, repo: Repo, run_directory: Path, cluster: Cluster | None, lane_count: int = 1
    ) -> None:
        task, spec = gates.task, gates.task.create_lane_spec()
        assert spec.judge
        mounts = (*spec.judge.mounts, (task.staging_directory / "holdout", HOLDOUT_MOUNT))
        spec = replace(spec, judge=replace(spec.judge, mounts=mounts))
        super().__init__(
            task, spec, repo, run_directory, count=lane_count, sides=2, fresh=True, cluster=cluster
        )
        self._gates = gates

    @property
    def plan(self) -> TrialPlan:
        return TrialPlan(self._gates.task.cases, self._gates.baseline)

    def run_trial(
        self,
        champion: Files,
        challenger: Files,
        trial_id: int,
        build_rule: Callable[[], TrialRule],
        draw_cases: CaseGenerator | None = None,  # replaces the plan's, to replay a trial of ledger format 1
    ) -> TrialResult:
        secret, draw_cases = load_holdout_secret(self._repo.root), draw_cases or self.plan.draw_cases
        return self._run_in_lane(
            lambda lane: run_trial(
                lane, self._gates, champion, challenger, draw_cases(secret, trial_id), build_rule
            )
        )

    def count_items(self, champion: Files) -> None:
        """Measure the items per case on a few holdout files, which may differ from the public ones.

        Scores are discarded.
        """
        cases, baseline = self.plan
        if not (baseline.mean_item_count and 0 < cases.trial_file_count < MIN_PAIRS):
            return
        [results] = self._score_programs(
            [champion], [*islice(cases.draw_holdout(b"", 0), cases.trial_file_count)]
        )
        # A trial reports a failed case.
        baseline.mean_item_count = fmean(
            (len(result["items"]) or 1) if result else baseline.pairs_per_case for result in results
        )

    def has_final_cases(self) -> bool:
        """False if the holdout has too few files to reserve any."""
        return bool(self.plan.draw_final_cases(load_holdout_secret(self._repo.root)))

    def score_final_cases(
        self,
        programs: Sequence[Files],
        label: str = "",
        *,
        include_trial_files: bool = False,
        should_stop: Callable[[int], bool] = lambda _: False,
    ) -> list[list[CaseResult | None]]:
        """Score one or two programs on the cases that no trial uses. None stands for a failed case.

        With `include_trial_files`, the trials' files follow, repeated if there are fewer than MIN_PAIRS.
        `should_stop` is called before each case, with its index.
        """
        plan, secret = self.plan, load_holdout_secret(self._repo.root)
        cases = plan.draw_final_cases(secret, label)
        if include_trial_files:
            cases += islice(plan.draw_cases(secret, trial_id=0), max(plan.cases.trial_file_count, MIN_PAIRS))
        return self._score_programs(programs, cases, should_stop)

    def _score_programs(
        self,
        programs: Sequence[Files],
        cases: Sequence[Case],
        should_stop: Callable[[int], bool] = lambda _: False,
    ) -> list[list[CaseResult | None]]:
        def score_in_lane(lane: Lane) -> list[list[CaseResult | None]]:
            gate_runs = [GateRun(self._gates, lane, files, side) for side, files in enumerate(programs)]
            results: list[list[CaseResult | None]] = [[] for _ in programs]
            for gate_run in gate_runs:
                lane.write_files(gate_run.files, gate_run.side)
            for index, case in enumerate(cases):
                if should_stop(index):
                    break
                for gate_run in gate_runs[:: -1 if index % 2 else 1]:  # the order alternates, as in a trial
                    try:
                        results[gate_run.side].append(gate_run.score_case(case))
                    except GateFailedError:
                        results[gate_run.side].append(None)
            return results

        return self._run_in_lane(score_in_lane)
