"""`try`: the gates and the trial for a user's changes, with no model and no change to the repository."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from ...kernel.errors import UsageError
from ...kernel.evaluation.approval import TrialRunner
from ...kernel.evaluation.project_tests.baseline import SuiteSummary
from ...kernel.evaluation.trial_plan import TrialPlan
from ...kernel.file_trees import Files
from ...kernel.ledger import Ledger
from ...kernel.ledger.candidates import Candidate
from ...kernel.ledger.trials import TrialResult
from ...kernel.outcomes import GateStatus, ScreeningResult
from ..common.message_callback import MessageCallback, ignore_message
from ..common.speedup import Speedup, estimate_speedup
from ..config.settings import load_settings
from ..runtime.experiment_runtime import open_runtime
from ..runtime.submission import build_submitted_program
from ..runtime.submission_source import resolve_source
from ..runtime.task_evaluator import TaskEvaluator

Verdict = Literal["better", "not_better", "failed", "untried"]
TRIAL_SUMMARIES: dict[Verdict, str] = {
    "better": "it won its holdout trial",
    "not_better": "it did not win its holdout trial",
    "failed": "it failed in its holdout trial",
}
PUBLIC = {
    "is_public": True
}  # the metadata of a field that neither the holdout nor a hidden file can influence


@dataclass(frozen=True)
class Attempt:
    verdict: Verdict
    failed_at: str | None
    reason: str
    public_score: float | None = field(default=None, metadata=PUBLIC)
    champion_public_score: float | None = field(default=None, metadata=PUBLIC)
    # Whether the holdout was used. If so, `failed_at`, `reason` and `output` describe the trial.
    trial: bool = field(default=False, metadata=PUBLIC)
    gates: dict[str, GateStatus] = field(default_factory=dict, metadata=PUBLIC)
    output: str = ""
    project_tests: SuiteSummary = field(default_factory=SuiteSummary, metadata=PUBLIC)
    warnings: list[str] = field(default_factory=list, metadata=PUBLIC)
    feedback: str = field(default="", metadata=PUBLIC)
    scores: list[float] = field(default_factory=list, metadata=PUBLIC)  # one for each public case
    metrics: dict[str, float] = field(default_factory=dict, metadata=PUBLIC)
    champion_metrics: dict[str, float] = field(default_factory=dict, metadata=PUBLIC)
    objectives: dict[str, str] = field(default_factory=dict, metadata=PUBLIC)  # directions, by metric
    left_out: list[str] = field(default_factory=list, metadata=PUBLIC)  # changed, but not evolvable
    merged: list[str] = field(default_factory=list, metadata=PUBLIC)  # these got a newer champion's changes
    # With `judge.unit: speedup`, relative to the initial program: from a finished trial, or else the public cases.
    speedup: Speedup | None = None

    def remove_evidence(self) -> Self:
        """Return a copy with the public results, and only the verdict of a trial.

        `output` is removed even without a trial, because it may quote the judge and the acceptance tests.
        """
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.metadata == PUBLIC}
        values["speedup"] = self.speedup and estimate_speedup(self.scores)
        if self.trial:
            return type(self)(self.verdict, None, TRIAL_SUMMARIES[self.verdict], **values)
        return type(self)(self.verdict, self.failed_at, self.reason, **values)


def build_attempt_fields(
    result: ScreeningResult,
    champion_result: ScreeningResult | None,
    trial: TrialResult | None,
    is_speedup: bool = False,
) -> dict[str, Any]:
    """Return the fields of an `Attempt` that come from the public results and the trial, if there was one."""
    last_result = trial or result
    scores = trial.challenger if trial and not trial.failed_at else result.scores
    return {
        "verdict": "failed"
        if last_result.failed_at
        else "better"
        if trial and trial.better
        else "not_better",
        "failed_at": last_result.failed_at,
        "reason": last_result.reason,
        "output": last_result.output,
        "trial": trial is not None,
        "public_score": result.score,
        "speedup": estimate_speedup(scores) if is_speedup and result.score else None,
        "gates": result.gates,
        "feedback": result.feedback,
        "scores": result.scores,
        "metrics": result.metrics,
        "champion_public_score": champion_result.score if champion_result else None,
        "champion_metrics": champion_result.metrics if champion_result else {},
    }


def attempt(
    folder: str | Path,
    overlay: str | Path | Files | None = None,
    say: MessageCallback = ignore_message,
    *,
    commit: str | None = None,
    trial: bool = True,
    evidence: bool = True,
) -> Attempt:
    """Apply changes to HEAD and evaluate the result.

    They come from `overlay` (a directory, or texts by path), from `commit`, or else from `folder`'s working tree.
    With `trial=False` the holdout is not used. With `evidence=False` the result has only its verdict.
    """
    repo, source = resolve_source(folder, overlay, commit)
    if not (head := repo.resolve_commit()):
        raise UsageError(
            "There is no champion, because nothing is committed. `ratchet init .` commits the initial program."
        )
    # The judge is read from the checkout, unless the checkout's edits are what is being judged.
    with open_runtime(
        repo, load_settings(repo.root), head if source.is_checkout_of(repo) else None, say
    ) as runtime:
        program = build_submitted_program(runtime, head, source)
        if program.failure:
            values = build_attempt_fields(program.failure, None, None)
        else:
            values = _evaluate_challenger(program.evaluator, head, program.files or {}, trial)
            gates = program.evaluator.gates
            values |= {"project_tests": gates.get_suite_summary(), "warnings": gates.get_test_warnings()}
    values["objectives"] = program.evaluator.task.experiment.judge.objectives
    result = Attempt(**values, left_out=program.left_out, merged=program.merged)
    return result if evidence else result.remove_evidence()


def _evaluate_challenger(
    evaluator: TaskEvaluator, head: str, files: Files, should_run_trial: bool
) -> dict[str, Any]:
    repo, champion = evaluator.repo, evaluator.read_files(head)
    champion_result = evaluator.measure_baseline(champion, head)
    TrialPlan(evaluator.task.cases, evaluator.gates.baseline).validate_holdout()
    result = evaluator.verify_program(files)
    is_speedup = evaluator.task.experiment.judge.is_speedup
    values = build_attempt_fields(result, champion_result, None, is_speedup)
    if result.failed_at:
        return values
    if result.fingerprint == champion_result.fingerprint:  # it could win only through noise
        return values | {"reason": "it is the same program as the champion"}
    if not should_run_trial:
        return values | {"verdict": "untried", "reason": "it passed every gate, and had no trial"}
    with Ledger(repo.root) as ledger:
        branch = ledger.open_branch(repo.get_current_branch() or "HEAD")
        trials = TrialRunner(repo, branch, evaluator.gates, evaluator.holdout, champion, head)
        _, trial = trials.run_recorded_trial(
            Candidate(evaluator.task.layer, files=files, screening=result), None
        )
    return build_attempt_fields(result, champion_result, trial, is_speedup)
