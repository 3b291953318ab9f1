"""Makes a commit of one point of the Pareto front, so that `harvest` can merge it as it would a champion."""

from ...kernel.errors import UsageError
from ..evolution.pareto_front import FrontPoint
from ..reporting.branch_history import BranchHistory
from ..reporting.front import read_front


def find_front_point(branch_history: BranchHistory, candidate_id: int) -> FrontPoint:
    if not (front := read_front(branch_history)):
        raise UsageError(f"{branch_history.branch} has no Pareto front, because judge.objectives is not set.")
    for point in filter(None, (*front.points, front.champion)):
        if point.candidate == candidate_id:
            return point
    candidate_ids = ", ".join(str(point.candidate) for point in front.points[:20])
    raise UsageError(f"Candidate {candidate_id} is not on the Pareto front. These are: {candidate_ids}.")


def create_point_commit(branch_history: BranchHistory, point: FrontPoint, tip: str) -> str:
    """Return a commit that promoting the candidate in its generation would have made. No ref is updated."""
    repo, branch, layer = branch_history.repo, branch_history.repositories, branch_history.layer
    generation = branch.generations.find_record(point.generation)
    base_commit = (generation and generation.base_commit) or tip
    if not repo.resolve_commit(base_commit):
        raise UsageError(f"git no longer has {base_commit}, the champion of generation {point.generation}.")
    # Each evolvable path of a champion was in an initial program, or was added by a promotion.
    evolvable_paths = {
        path
        for row in branch.reports.list_baselines(layer)
        if row.parent is None
        for path in branch.candidates.get_candidate(row.id).files or {}
    }
    evolvable_paths |= {
        path
        for row in branch.generations.list_finished()
        if row.promoted_commit and row.layer == layer
        for path in row.changed_files
    }
    deletions = dict.fromkeys(evolvable_paths & repo.read_tree(base_commit).keys())
    files = branch.candidates.get_candidate(point.candidate).files or {}
    return repo.create_commit(base_commit, {**deletions, **files}, f"Candidate {point.candidate}")


def describe_point(point: FrontPoint) -> str:
    caveat = (
        ""
        if point.trial == "better"
        else " Only its final score shows how it compares with the initial program."
    )
    return (
        f"Candidate {point.candidate} is a point of the Pareto front on the public cases "
        f"({point.format_metrics()}). It {point.describe_trial()}.{caveat}"
    )
