"""`show`: the details of one generation or one candidate.

A public view is read from `PublicHistory`, and its type has no holdout fields. A full view adds those fields.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...kernel.errors import UsageError
from ...kernel.ledger.public_history import PublicCall, PublicCandidateRecord
from ...kernel.ledger.trials import TrialResult
from ...kernel.names import SPEC_LAYER
from ..common.diff import format_diff
from ..common.intervals import Estimate
from ..common.speedup import Speedup, estimate_score, estimate_speedup
from ..llm.tools.transcript import TranscriptStep, read_transcript
from ..spec.jobs import read_attempt
from .branch_history import BranchHistory, open_branch_history


@dataclass(frozen=True)
class Evidence:
    """The holdout results of a trial. They are shown only to the user, never to a model."""

    reason: str
    gain: float | None  # with `judge.unit: speedup`, the champion's run time divided by the challenger's
    p: float | None
    challenger: Estimate | None
    champion: Estimate | None
    output: str


@dataclass(frozen=True)
class PublicTrialView:
    verdict: str  # better, not_better or failed


@dataclass(frozen=True)
class Trial(PublicTrialView):
    evidence: Evidence | None


@dataclass(frozen=True)
class Call:
    purpose: str
    state: str
    model: str
    version: str | None
    seconds: float | None
    tokens: int
    usd: float | None
    prompt: str
    reply: str | None
    step: int | None  # its number in a conversation, where `prompt` holds only what that step adds


@dataclass(frozen=True)
class ToolCallView:
    name: str
    arguments: str  # as the model sent them, which is JSON unless the call was malformed
    result: str | None  # None if the call did not run
    is_error: bool


@dataclass(frozen=True)
class StepView:
    """One reply in a conversation with tools."""

    notice: str  # what Ratchet told the model before this reply
    text: str
    tool_calls: list[ToolCallView]


@dataclass(frozen=True)
class FrozenCheck:
    """A frozen check that was run on an attempt. It is shown only to the user, never to a model."""

    name: str
    passed: bool
    commands: list[dict[str, Any]]


@dataclass(frozen=True)
class CandidateLine:
    candidate: int
    parent: int | None
    model: str
    strategy: str
    outcome: str | None  # None until it has been screened
    failed_at: str | None
    reason: str
    public_score: float | None
    speedup: Speedup | None  # on the public cases, with `judge.unit: speedup`


@dataclass(frozen=True)
class PublicCandidateView(CandidateLine):
    branch: str
    generation: int | None
    layer: str
    note: str
    gates: dict[str, str]
    scores: list[float]
    metrics: dict[str, float]
    feedback: str
    diff: str  # against its parent
    calls: list[Call]
    steps: list[StepView]  # empty unless the candidate came from a conversation with tools
    tokens: int
    usd: float | None
    trial: PublicTrialView | None


@dataclass(frozen=True)
class CandidateView(PublicCandidateView):
    trial: Trial | None
    output: str | None  # it may quote the acceptance tests, so it is shown only to the user
    checks: list[FrozenCheck]

    @classmethod
    def from_public(cls, public: PublicCandidateView) -> "CandidateView":
        """Return `public` with every holdout field empty."""
        trial = public.trial and Trial(public.trial.verdict, None)
        overrides: dict[str, Any] = {"trial": trial, "output": None, "checks": []}
        return cls(**vars(public) | overrides)


@dataclass(frozen=True)
class PublicGenerationView:
    branch: str
    generation: int
    layer: str
    outcome: str | None  # None while it is open
    base_commit: str | None
    commit: str | None
    rollback_commit: str | None
    review: str | None
    diff: str | None  # of the promotion
    tokens: int
    usd: float | None
    candidates: list[CandidateLine]
    best: PublicCandidateView | None


@dataclass(frozen=True)
class GenerationView(PublicGenerationView):
    best: CandidateView | None
    reason: str | None
    seconds: float | None

    @classmethod
    def from_public(cls, public: PublicGenerationView) -> "GenerationView":
        """Return `public` with every holdout field empty."""
        best = public.best and CandidateView.from_public(public.best)
        overrides: dict[str, Any] = {"best": best, "reason": None, "seconds": None}
        return cls(**vars(public) | overrides)


def show_generation(
    folder: str | Path, number: int | None = None, *, holdout: bool = True, branch: str | None = None
) -> GenerationView:
    """Return generation `number`, by default the latest finished one."""
    with open_branch_history(folder, branch) as branch_history, branch_history.ledger.transaction("DEFERRED"):
        view = GenerationView.from_public(read_public_generation(branch_history, number))
        return _add_generation_holdout(branch_history, view) if holdout else view


def show_candidate(
    folder: str | Path, number: int, *, holdout: bool = True, branch: str | None = None
) -> CandidateView:
    """Return candidate `number`. Candidate numbers are unique across all branches."""
    with open_branch_history(folder, branch) as branch_history, branch_history.ledger.transaction("DEFERRED"):
        view = CandidateView.from_public(read_public_candidate(branch_history, number))
        return _add_candidate_holdout(branch_history, view) if holdout else view


def read_public_generation(branch_history: BranchHistory, number: int | None) -> PublicGenerationView:
    history = branch_history.history
    if number is None:
        finished = history.list_generations(finished_only=True, limit=1)
        number = finished[0].number if finished else 1
    branch_history.validate_generation_number(number)
    generation, candidates = history.get_generation(number), history.list_candidate_records(number, number)
    candidate_ids, commit = [candidate.id for candidate in candidates], generation.promoted_commit
    cost, best_id = history.get_billed_cost(candidate_ids), generation.candidate
    return PublicGenerationView(
        branch=branch_history.branch,
        generation=number,
        layer=generation.layer,
        outcome=generation.outcome,
        base_commit=generation.base_commit,
        commit=commit,
        rollback_commit=generation.rollback_commit,
        review=generation.review,
        diff=branch_history.read_diffs([commit]).get(commit) if commit else None,
        tokens=cost.tokens,
        usd=cost.usd,
        candidates=[_build_line(branch_history, candidate) for candidate in candidates],
        best=read_public_candidate(branch_history, best_id) if best_id and best_id in candidate_ids else None,
    )


def read_public_candidate(branch_history: BranchHistory, candidate_id: int) -> PublicCandidateView:
    if not (candidate := branch_history.history.find_candidate_record(candidate_id)):
        last_id = branch_history.ledger.summary.find_last_candidate_id()
        raise UsageError(f"There is no candidate {candidate_id}. The latest is {last_id}.")
    branch_history = replace(branch_history, branch=candidate.branch)
    branch = branch_history.repositories
    history, transcript = branch.public_history, read_transcript(branch, candidate_id)
    cost, trials = history.get_billed_cost([candidate_id]), history.list_trials(candidate_id)
    return PublicCandidateView(
        **vars(_build_line(branch_history, candidate)),
        **{name: getattr(candidate, name) for name in ("branch", "generation", "layer", "note", "feedback")},
        **{name: json.loads(getattr(candidate, name)) for name in ("gates", "scores", "metrics")},
        diff=_read_diff(branch_history, candidate),
        calls=[_build_call(call) for call in history.list_calls(candidate_id)],
        steps=[_build_step(step) for step in transcript.steps] if transcript else [],
        tokens=cost.tokens,
        usd=cost.usd,
        trial=PublicTrialView(trials[-1].result) if trials else None,
    )


def build_evidence(verdict: TrialResult, is_speedup: bool) -> Evidence:
    challenger = None if verdict.failed_at else estimate_score(verdict.challenger, is_speedup)
    champion = estimate_score([score for score in verdict.champion if score is not None], is_speedup)
    gain = math.exp(verdict.gain) if is_speedup and verdict.gain is not None else verdict.gain
    return Evidence(verdict.reason, gain, verdict.p, challenger, champion, verdict.output)


def _add_generation_holdout(branch_history: BranchHistory, view: GenerationView) -> GenerationView:
    generation = branch_history.repositories.generations.find_record(view.generation)
    assert generation
    return replace(
        view,
        reason=generation.reason,
        seconds=generation.ended - generation.started if generation.ended else None,
        best=view.best and _add_candidate_holdout(branch_history, view.best),
    )


def _add_candidate_holdout(branch_history: BranchHistory, view: CandidateView) -> CandidateView:
    branch = branch_history.ledger.get_branch(view.branch)
    findings = (
        read_attempt(branch_history.ledger, view.candidate)["findings"] if view.layer == SPEC_LAYER else []
    )
    trials = branch.trials.list_decided(view.candidate)
    return replace(
        view,
        output=branch.candidates.get_output(view.candidate),
        trial=view.trial
        and Trial(view.trial.verdict, build_evidence(trials[-1].verdict, bool(view.speedup))),
        checks=[FrozenCheck(check["name"], passed, check["commands"]) for check, passed in findings],
    )


def _read_diff(branch_history: BranchHistory, candidate: PublicCandidateRecord) -> str:
    if candidate.layer == SPEC_LAYER:
        return str(read_attempt(branch_history.ledger, candidate.id)["diff"])
    if not candidate.tree:
        return ""
    load_files = branch_history.repositories.candidates.load_files
    parent = branch_history.history.find_candidate_record(candidate.parent)
    return format_diff(load_files(parent.tree) if parent and parent.tree else {}, load_files(candidate.tree))


def _build_line(branch_history: BranchHistory, candidate: PublicCandidateRecord) -> CandidateLine:
    names = ("parent", "model", "strategy", "outcome", "failed_at", "reason")
    is_speedup = candidate.score and branch_history.has_speedup_scores(candidate.layer)
    speedup = estimate_speedup(json.loads(candidate.scores)) if is_speedup else None
    return CandidateLine(
        **{name: getattr(candidate, name) for name in names},
        candidate=candidate.id,
        public_score=candidate.score,
        speedup=speedup,
    )


def _build_call(call: PublicCall) -> Call:
    names = ("purpose", "state", "model", "version", "seconds", "usd", "prompt", "reply", "step")
    return Call(
        **{name: getattr(call, name) for name in names}, tokens=call.input_tokens + call.output_tokens
    )


def _build_step(step: TranscriptStep) -> StepView:
    tool_calls = [
        ToolCallView(
            call.name, call.arguments, result.text if result else None, bool(result and result.is_error)
        )
        for call, result in step.calls
    ]
    return StepView(step.notice, step.text, tool_calls)
