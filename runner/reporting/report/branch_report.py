"""The report data of one branch, read from the ledger in one pass and downsampled for long runs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ....kernel.evaluation.project_tests.baseline import BaselineStore, SuiteSummary
from ....kernel.ledger.public_history import PublicGeneration
from ....kernel.ledger.reports import BaselineRecord, CandidateSummary
from ....kernel.outcomes import PROJECT_TESTS
from ...common.intervals import Estimate
from ...common.speedup import estimate_score
from ..branch_history import BranchHistory
from ..front import read_scored_points
from ..show import Trial
from ..status import Status
from .candidate_counts import CandidateCounts, count_candidates
from .holdout import HoldoutData

MAX_CHART_POINTS = 2500
MAX_DIFF_LENGTH = 50_000

Item = TypeVar("Item")


@dataclass(frozen=True)
class Cost:
    """The cumulative resource usage at one point in a run."""

    candidates: int = 0
    usd: float = 0.0
    tokens: int = 0
    minutes: float = 0.0


@dataclass
class ChampionRecord:
    """A champion: the initial program, a promotion, or the previous one rescored after a manual commit or
    judge change.
    """

    candidate: int
    generation: int | None  # None if it was not promoted
    cost: Cost
    public: Estimate | None
    holdout: Estimate | None = None  # from the trial that it won, or else its first trial as champion


@dataclass(frozen=True)
class LostTrial:
    generation: int
    cost: Cost
    trial: Trial


@dataclass(frozen=True)
class Promotion:
    generation: int
    layer: str
    commit: str
    reverted: bool
    model: str
    change: str
    public_score: float | None  # None for a step that met a criterion
    is_speedup: bool
    evidence: str | None
    diff: str


@dataclass(frozen=True)
class Ancestor:
    candidate: int
    parent: int | None  # the nearest ancestor in the sample
    generation: int
    score: float
    strategy: str
    promoted: bool


@dataclass(frozen=True)
class BranchReport:
    name: str
    goal: str
    direction: str
    status: Status
    cost: Cost
    judges: int  # the number of judge versions; scores are comparable only within one
    reigns: list[ChampionRecord]
    lost: list[LostTrial]
    dots: list[tuple[int, float]]  # a sample of (screened candidate count, score) pairs
    lineage: list[Ancestor]
    promotions: list[Promotion]
    tallies: CandidateCounts
    versions: dict[str, list[str]]
    project_tests: SuiteSummary
    has_test_gate: bool
    objective_dots: list[dict[str, float]]  # a sample of the candidates' objectives, if the judge has any

    @property
    def is_speedup(self) -> bool:
        return self.status.speedup is not None


def read_branch_report(
    branch_history: BranchHistory, name: str, status: Status, holdout: HoldoutData
) -> BranchReport:
    queries = branch_history.repositories.reports
    rows, baselines = queries.list_candidate_summaries(), queries.list_baselines(branch_history.layer)
    screened = [row for row in rows if row.stage == "screened"]
    generations = branch_history.history.list_generations(finished_only=False)
    spending = queries.get_candidate_costs()
    costs = _compute_cumulative_costs(generations, screened, spending, holdout)
    trials = {
        trial.generation: (
            trial.layer,
            Trial(trial.result, holdout.evidence_by_generation.get(trial.generation)),
        )
        for trial in branch_history.history.list_trials()
        if trial.generation is not None
    }
    primary_trials = {
        number: trial for number, (layer, trial) in trials.items() if layer == branch_history.layer
    }
    score_points = [
        (count, row.score)
        for count, row in enumerate(screened, 1)
        if row.score is not None and row.layer == branch_history.layer
    ]
    champion_records = _build_champion_records(branch_history, generations, baselines, costs, primary_trials)
    lost_trials = [
        LostTrial(n, costs[n], trial) for n, trial in primary_trials.items() if trial.verdict != "better"
    ]
    versions = _read_versions(branch_history, baselines)
    direction = branch_history.settings.get("judge", {}).get("direction", "maximize")
    project_tests, has_test_gate = _read_test_gates(branch_history)
    return BranchReport(
        name=name,
        goal=branch_history.settings.get("goal") or next((job.goal for job in status.jobs), ""),
        direction=direction,
        status=status,
        cost=costs[max(costs)],
        judges=len(versions["Judge, cases and contract"]),
        reigns=champion_records,
        lost=sample_evenly(lost_trials, MAX_CHART_POINTS // 10),
        dots=sample_evenly(score_points, MAX_CHART_POINTS),
        lineage=_build_lineage(rows, champion_records),
        promotions=_build_promotions(branch_history, generations, holdout),
        tallies=count_candidates(
            rows, generations, spending, trials, branch_history.layer, 1 if direction == "maximize" else -1
        ),
        versions=versions,
        project_tests=project_tests,
        has_test_gate=has_test_gate,
        objective_dots=sample_evenly(
            [point.metrics for point in read_scored_points(branch_history)], MAX_CHART_POINTS
        ),
    )


def _read_test_gates(branch_history: BranchHistory) -> tuple[SuiteSummary, bool]:
    """Return the project tests under the latest judge, and whether any test gated the champion."""
    for row in reversed(branch_history.repositories.reports.list_baselines("solution")):
        if not row.basis:
            continue
        summary = BaselineStore(branch_history.repo.root, row.basis).load_summary() or SuiteSummary()
        gates = json.loads(row.gates)
        return summary, any(gates.get(step, "none") != "none" for step in ("acceptance", PROJECT_TESTS))
    return SuiteSummary(), True


def sample_evenly(items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items, including the first and the last."""
    if len(items) <= max_count:
        return list(items)
    return [items[step * (len(items) - 1) // (max_count - 1)] for step in range(max_count)]


def _compute_cumulative_costs(
    generations: Sequence[PublicGeneration],
    screened: Sequence[CandidateSummary],
    spending: Mapping[int, tuple[int, float | None]],
    holdout: HoldoutData,
) -> dict[int, Cost]:
    """Return the cumulative cost at the end of each generation."""
    costs, count, tokens, usd, seconds = {0: Cost()}, 0, 0, 0.0, 0.0
    for generation in generations:
        while count < len(screened) and screened[count].generation <= generation.number:
            call_tokens, call_usd = spending.get(screened[count].id, (0, 0))
            count, tokens, usd = count + 1, tokens + call_tokens, usd + (call_usd or 0)
        seconds += holdout.seconds_by_generation.get(generation.number, 0)
        costs[generation.number] = Cost(count, usd, tokens, seconds / 60)
    return costs


def _build_champion_records(
    branch_history: BranchHistory,
    generations: Sequence[PublicGeneration],
    baselines: Sequence[BaselineRecord],
    costs: Mapping[int, Cost],
    trials: Mapping[int, Trial],
) -> list[ChampionRecord]:
    def estimate_public_score(candidate: int) -> Estimate | None:
        scores = json.loads(branch_history.history.get_candidate_record(candidate).scores)
        return estimate_score(scores, branch_history.has_speedup_scores())

    baseline_ids = {row.finished_generation_count: row.id for row in baselines if row.parent is None}
    promoted = {
        row.number: row.candidate
        for row in generations
        if row.outcome == "deployed" and row.layer == branch_history.layer
    }
    champion_records: list[ChampionRecord] = []
    for number, cost in costs.items():
        evidence = trials[number].evidence if number in trials else None
        if evidence and champion_records and not champion_records[-1].holdout:
            champion_records[-1].holdout = evidence.champion
        if candidate := promoted.get(number):
            champion_records.append(
                ChampionRecord(
                    candidate,
                    number,
                    cost,
                    estimate_public_score(candidate),
                    evidence.challenger if evidence else None,
                )
            )
        if candidate := baseline_ids.get(number):
            champion_records.append(ChampionRecord(candidate, None, cost, estimate_public_score(candidate)))
    return champion_records


def _build_lineage(
    rows: Sequence[CandidateSummary], champion_records: Sequence[ChampionRecord]
) -> list[Ancestor]:
    """Return every champion and its ancestors. A long ancestry is downsampled."""
    by_id = {row.id: row for row in rows}
    champions, ancestor_ids = {champion_record.candidate for champion_record in champion_records}, set[int]()
    for number in champions:
        while number in by_id and number not in ancestor_ids:
            ancestor_ids.add(number)
            number = by_id[number].parent or 0
    kept = champions | {*sample_evenly(sorted(ancestor_ids), MAX_CHART_POINTS // 5)}
    nearest: dict[int, int | None] = {}
    ancestors = []
    for number in sorted(ancestor_ids):  # a parent has a lower ID than its child
        row = by_id[number]
        nearest[number] = parent = nearest.get(row.parent or 0)
        if number in kept and row.score is not None:
            nearest[number], promoted = number, row.outcome == "deployed"
            ancestors.append(
                Ancestor(number, parent, row.generation, row.score, row.strategy[:120], promoted)
            )
    return ancestors


def _build_promotions(
    branch_history: BranchHistory, generations: Sequence[PublicGeneration], holdout: HoldoutData
) -> list[Promotion]:
    rows = [(row, row.promoted_commit) for row in generations if row.promoted_commit and row.outcome]
    diffs = branch_history.read_diffs(commit for _, commit in rows)
    promotions = []
    for row, commit in rows:
        winner = branch_history.history.get_candidate_record(row.candidate)
        diff = diffs.get(commit, "(git no longer has this commit)")
        truncation_note = (
            f"\n(truncated: `ratchet show {row.number}` has the full diff)"
            if len(diff) > MAX_DIFF_LENGTH
            else ""
        )
        promotions.append(
            Promotion(
                generation=row.number,
                layer=row.layer,
                commit=commit,
                reverted=bool(row.rollback_commit),
                model=winner.model,
                change=winner.note or winner.strategy,
                public_score=winner.score,
                is_speedup=branch_history.has_speedup_scores(row.layer),
                evidence=holdout.reason_by_generation.get(row.number),
                diff=diff[:MAX_DIFF_LENGTH] + truncation_note,
            )
        )
    return promotions


def _read_versions(
    branch_history: BranchHistory, baselines: Sequence[BaselineRecord]
) -> dict[str, list[str]]:
    distinct = branch_history.repositories.reports.list_distinct_values
    return {
        "Branch": [branch_history.branch],
        "Initial commit": [branch_history.seed_commit],
        "Champion commit": [branch_history.champion_commit],
        "Ratchet": distinct("runs", "version"),
        "Random seed": distinct("runs", "seed"),
        "Models, as they answered": distinct("calls", "version"),
        "Image": list(dict.fromkeys(row.image for row in baselines if row.image)),
        "Judge, cases and contract": list(dict.fromkeys(row.basis for row in baselines if row.basis)),
    }
