"""`audit`: tests the judge with degenerate candidates, and measures its noise. It uses only public cases."""

from dataclasses import dataclass, field
from pathlib import Path

from ....kernel.errors import UsageError
from ....kernel.evaluation.trial_plan import TrialPlan
from ....kernel.promotion.precheck import find_experiment
from ....sandbox.docker.lane import Lane
from ...common.message_callback import MessageCallback, ignore_message
from ...config.settings import load_settings
from ...runtime.experiment_runtime import open_runtime
from ...runtime.task_evaluator import TaskEvaluator
from .noise import NoiseEstimate, estimate_noise
from .predictable_generators import find_predictable_generators
from .probes import AuditFinding, ProbeRunner
from .scoring import ProbeScorer

__all__ = ["Audit", "AuditFinding", "NoiseEstimate", "audit"]


@dataclass(frozen=True)
class Audit:
    passed: bool
    seed_score: float
    cases: int
    noise: NoiseEstimate
    findings: list[AuditFinding]
    notes: list[str] = field(default_factory=list)
    predictable_generators: list[str] = field(default_factory=list)  # each one fails the audit
    unit: str = "score"  # `judge.unit`


def audit(folder: str | Path, say: MessageCallback = ignore_message) -> Audit:
    repo = find_experiment(folder)
    with open_runtime(repo, load_settings(repo.root), None, say) as runtime:
        evaluator = runtime.primary
        if reason := evaluator.verify_program(evaluator.task.files).reason:
            raise UsageError(
                f"The initial program itself fails: {reason}\n`ratchet verify` shows the details."
            )
        evaluator.holdout.count_items(evaluator.task.files)
        TrialPlan(evaluator.task.cases, evaluator.gates.baseline).validate_holdout()
        say("Measuring the noise, then sending degenerate candidates.")
        return evaluator.lanes.run_in_lane(lambda lane: _run_audit(evaluator, lane))


def _run_audit(evaluator: TaskEvaluator, lane: Lane) -> Audit:
    task, layer, baseline = evaluator.task, evaluator.layer, evaluator.gates.baseline
    scorer = ProbeScorer(evaluator.gates, lane)
    probes = ProbeRunner(scorer, list(baseline.signatures or ()))
    notes, findings = (
        ([layer.audit_skip_note], []) if layer.audit_skip_note else (probes.notes, probes.run_probes())
    )
    generators = list(
        find_predictable_generators(task, baseline.random_sources if layer.judge_exposes_random_draws else ())
    )
    is_used = bool(findings or layer.audit_skip_note)
    return Audit(
        is_used and not generators and not any(finding.hole for finding in findings),
        scorer.convert_to_score(scorer.baseline_value),
        len(scorer.cases),
        estimate_noise(TrialPlan(task.cases, baseline), scorer.baseline_runs),
        findings,
        notes,
        generators,
        task.experiment.judge.unit,
    )
