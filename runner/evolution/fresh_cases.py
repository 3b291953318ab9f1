"""Scores programs in the sandbox on fresh public cases, for their races. It uses no holdout case."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from ...kernel.evaluation.gates import GateFailedError, GateRun
from ...sandbox.docker.lane import Lane
from ..runtime.task_evaluator import TaskEvaluator
from ..search.island import Program
from ..search.racing import Racer, RaceResult


def create_racer(task_evaluator: TaskEvaluator, champion: Program, id_offset: int) -> Racer | None:
    """Return None if fresh cases would repeat the public scores, or would cost model calls.

    A leader's cases follow from its ID less `id_offset`, so that the ledger's other branches do not change them.
    """
    if task_evaluator.gates.respond_to_judge:
        return None
    racer = Racer(partial(_score_case, task_evaluator, id_offset), _map_concurrently)
    is_random = bool(task_evaluator.gates.baseline.random_sources)
    return racer if is_random or racer.get_score(champion, champion, 0) != champion.scores[0] else None


def _score_case(
    task_evaluator: TaskEvaluator, id_offset: int, program: Program, leader_id: int, index: int
) -> float | None:
    task = task_evaluator.task
    case = next(islice(task.cases.draw_fresh_public(leader_id - id_offset), index, None))

    def score_in_lane(lane: Lane) -> float | None:
        lane.write_files(program.files)
        try:
            result = GateRun(task_evaluator.gates, lane, program.files, 0).score_case(case)
        except GateFailedError:
            return None
        return task.experiment.judge.sign * result["score"]

    return task_evaluator.lanes.run_in_lane(score_in_lane)


def _map_concurrently(run_race: Callable[[Program], RaceResult], entrants: list[Program]) -> list[RaceResult]:
    with ThreadPoolExecutor() as executor:
        return list(executor.map(run_race, entrants))
