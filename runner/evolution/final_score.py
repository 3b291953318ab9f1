"""The final score: the initial program and an evolved one, in fresh containers, on cases that no trial is given."""

import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ...kernel.file_trees import Files, hash_files
from ...kernel.ledger import BranchLedger
from ...kernel.names import STATE
from ...kernel.outcomes import CaseResult
from ..common.intervals import Estimate, estimate_mean
from ..common.pluralization import format_count
from ..common.speedup import Speedup, estimate_speedup
from ..runtime.task_evaluator import TaskEvaluator
from .comparison import FINAL_USES_FILE, Comparison, ObjectiveComparison, count_final_uses

TIME_LIMIT_SECONDS = 15.0  # of the comparison that ends a run, once it has MIN_CASES cases
MIN_CASES = 10
MIN_CASES_AT_DEADLINE = 2  # the fewest that give an interval


@dataclass(frozen=True)
class FinalScore:
    """Scores are over the cases that both programs finished."""

    cases: int
    seed: Estimate | None
    harvested: Estimate | None
    gain: Estimate | None  # paired; above zero is better, whichever way the judge counts
    seed_failures: int
    harvested_failures: int
    earlier_uses: int
    objectives: dict[str, ObjectiveComparison] = field(
        default_factory=dict
    )  # `champion` is the harvested program
    speedup: Speedup | None = None
    metric_totals: dict[str, float] = field(default_factory=dict)  # of the harvested program


def compute_final_score(
    task_evaluator: TaskEvaluator, seed: Files, harvested: Files, branch: str
) -> FinalScore | None:
    """Return None where the holdout has too few files to reserve any. Each use is counted before it is made."""
    if not task_evaluator.holdout.has_final_cases():
        return None
    earlier_uses = _count_earlier_uses(task_evaluator.repo.root, harvested)
    _record_final_use(task_evaluator, branch)
    result = _compare_programs(task_evaluator, seed, harvested)
    return FinalScore(
        result.cases,
        result.initial,
        result.champion,
        result.gain,
        result.initial_failures,
        result.champion_failures,
        earlier_uses,
        result.objectives,
        result.speedup,
        result.metric_totals,
    )


def compare_on_all_holdout_files(task_evaluator: TaskEvaluator, initial: Files, evolved: Files) -> Comparison:
    """Compare on the reserved files and the trials' files, which repeat if there are fewer than MIN_PAIRS.

    The trials' files selected `evolved`, so the result can show a regression, but it is no final score.
    """
    return _compare_programs(task_evaluator, initial, evolved, include_trial_files=True)


def record_final_comparison(
    task_evaluator: TaskEvaluator, branch: BranchLedger, run_id: int, deadline: float
) -> None:
    """Compare the branch's initial program and its champion, unless that is done or there are no cases for it.

    `deadline` is the end of `budget.minutes`, by time.monotonic.
    """
    totals = branch.state.get_full_state()
    assert totals.seed_commit and totals.champion_commit
    subject = {
        "champion_commit": totals.champion_commit,
        "basis": task_evaluator.gates.evaluation_fingerprint,
    }
    if (totals.final_comparison or {}).get("subject") == subject:
        return
    branch.state.set_final_comparison(None)
    if not (
        task_evaluator.holdout.has_final_cases() and task_evaluator.repo.resolve_commit(totals.seed_commit)
    ):
        return
    initial, champion = (
        task_evaluator.read_files(totals.seed_commit),
        task_evaluator.read_files(totals.champion_commit),
    )
    # Generated cases are new for each run, but reserved files are not.
    if task_evaluator.task.cases.holdout_files:
        _record_final_use(task_evaluator, branch.name, hash_files(champion))
    end_time = time.monotonic() + TIME_LIMIT_SECONDS

    def should_stop(case_index: int) -> bool:
        now = time.monotonic()
        return (case_index >= MIN_CASES and now > end_time) or (
            case_index >= MIN_CASES_AT_DEADLINE and now > deadline
        )

    comparison = _compare_programs(
        task_evaluator, initial, champion, f"run {run_id} ", should_stop=should_stop
    )
    branch.state.set_final_comparison({"subject": subject, "comparison": asdict(comparison)})


def format_final_score(final: FinalScore | None) -> list[str]:
    if not final:
        return ["There is no final score: the holdout has too few files to spare any from the trials."]
    lines = [f"Final score on cases that no trial used ({final.cases}), with 95% intervals:"]
    rows = {"initial": final.seed, "harvested": final.harvested, "gain": final.gain}
    lines += [
        f"  {name}: initial {each.initial}, harvested {each.champion}, gain {each.gain}"
        for name, each in final.objectives.items()
    ] or [f"  {name:<11}{value or 'none'}" for name, value in rows.items()]
    if final.speedup:
        lines = [f"On {format_count(final.cases, 'case')} that no trial used, it is {final.speedup}."]
    failures = {"initial program": final.seed_failures, "harvested program": final.harvested_failures}
    lines += [
        f"The {name} failed {count} of them, which are left out." for name, count in failures.items() if count
    ]
    gains = [each.gain for each in final.objectives.values()] or [*filter(None, [final.gain])]
    has_no_clear_gain = gains and all(gain.mean <= (gain.margin or 0) for gain in gains)
    if (final.speedup.low or 0) <= 1 if final.speedup else has_no_clear_gain:
        lines.append("These cases do not show that it is better than the initial program.")
    if final.earlier_uses:
        times = "once" if final.earlier_uses == 1 else f"{final.earlier_uses} times"
        lines.append(f"These cases have been used {times} before. Choosing by them flatters the score.")
    return lines


def _record_final_use(task_evaluator: TaskEvaluator, branch: str, champion_hash: str | None = None) -> None:
    """`champion_hash` is given for the comparison that ends a run."""
    basis = task_evaluator.gates.evaluation_fingerprint
    record = {"time": time.time(), "branch": branch, "basis": basis, "champion": champion_hash}
    with (task_evaluator.repo.root / STATE / FINAL_USES_FILE).open("a") as file:
        file.write(json.dumps(record) + "\n")


def _count_earlier_uses(root: Path, harvested: Files) -> int:
    """The comparison that ended the run of `harvested` offered no other program to choose, so it is not counted."""
    if not (use_count := count_final_uses(root)):
        return 0
    return use_count - (hash_files(harvested).encode() in (root / STATE / FINAL_USES_FILE).read_bytes())


def _compare_programs(
    task_evaluator: TaskEvaluator,
    initial: Files,
    champion: Files,
    label: str = "",
    *,
    include_trial_files: bool = False,
    should_stop: Callable[[int], bool] = lambda _: False,
) -> Comparison:
    programs = [initial] if initial == champion else [initial, champion]
    results = task_evaluator.holdout.score_final_cases(
        programs, label, include_trial_files=include_trial_files, should_stop=should_stop
    )
    initial_results, champion_results = results[0], results[-1]
    finished_pairs = [
        (old, new) for old, new in zip(initial_results, champion_results, strict=True) if old and new
    ]
    pairs = [(old["score"], new["score"]) for old, new in finished_pairs]
    if (
        len(finished_pairs) == 1
        and len(finished_pairs[0][0]["items"]) == len(finished_pairs[0][1]["items"]) > 1
    ):
        pairs = list(
            zip(finished_pairs[0][0]["items"], finished_pairs[0][1]["items"], strict=True)
        )  # one case has no interval
    judge, metric_totals = task_evaluator.task.experiment.judge, Counter[str]()
    for _, new in finished_pairs:
        metric_totals.update(new["metrics"])
    return Comparison(
        cases=len(initial_results),
        initial=estimate_mean([old for old, _ in pairs]),
        champion=estimate_mean([new for _, new in pairs]),
        gain=estimate_mean([judge.sign * (new - old) for old, new in pairs]),
        initial_failures=initial_results.count(None),
        champion_failures=champion_results.count(None),
        objectives=_compare_objectives(task_evaluator, finished_pairs),
        speedup=estimate_speedup(new for _, new in pairs) if judge.is_speedup else None,
        metric_totals=dict(metric_totals),
    )


def _compare_objectives(
    task_evaluator: TaskEvaluator, result_pairs: list[tuple[CaseResult, CaseResult]]
) -> dict[str, ObjectiveComparison]:
    comparisons = {}
    for objective in task_evaluator.task.experiment.judge.list_objectives():
        pairs = [
            (old["metrics"][objective.name], new["metrics"][objective.name]) for old, new in result_pairs
        ]
        initial, champion = estimate_mean([old for old, _ in pairs]), estimate_mean([new for _, new in pairs])
        if (
            initial
            and champion
            and (gain := estimate_mean([objective.sign * (new - old) for old, new in pairs]))
        ):
            comparisons[objective.name] = ObjectiveComparison(initial, champion, gain)
    return comparisons
