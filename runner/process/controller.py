"""The body of a controller process: it takes over, runs the generation loop, and reports how that ended."""

import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...kernel.evaluation.approval import BrokenHoldoutError
from ...kernel.ledger import BranchLedger, Ledger
from ...kernel.stop_reasons import Stop, StopReason
from .. import exit_statuses
from ..evolution.events import CandidateScreened, Event, GenerationEnded, Notice
from ..evolution.final_score import record_final_comparison
from ..evolution.loop import GenerationLoop
from ..evolution.spending import read_spending
from ..evolution.wiring import LoopBuilder
from ..llm.providers.base import ModelError
from . import handover
from .handover import RunContext
from .supervisor import RunResult, SupervisorClient

PROGRESS_INTERVAL_SECONDS = 0.1


def run_controller(run: RunContext, supervisor: SupervisorClient, predecessor: socket.socket | None) -> None:
    sys.setswitchinterval(0.001)
    if predecessor and not handover.take_over(run, predecessor):
        return None
    supervisor.report_active()
    try:
        branch = Ledger(run.runtime.repo.root).open_branch(run.branch)
        reporter, hand_over = (
            ProgressReporter(supervisor, branch),
            partial(handover.hand_over, run, supervisor),
        )
        loop = LoopBuilder(
            run.runtime, branch, run.id, run.random_seed, run.deadline, reporter, hand_over, run.submission
        ).build_loop()
        if (stop := _run_loop(loop)).reason is not StopReason.HANDED_OVER:
            _drain_pending_requests(loop)
            is_complete = stop.reason is StopReason.LAST_GENERATION and not run.submission
            if is_complete and run.runtime.primary.holdout.is_prestarted:
                # Otherwise the launcher does this, and must start containers of its own.
                record_final_comparison(run.runtime.primary, branch, run.id, run.deadline)
            return supervisor.report_finished(RunResult(exit_statuses.DONE, stop))
    except exit_statuses.EXPECTED_ERRORS as error:
        if isinstance(error, BrokenHoldoutError):
            supervisor.send_notice(error.details)
        return supervisor.report_finished(RunResult.from_error(error))
    try:
        with suppress(ModelError):  # the successor meets a provider's failure by itself
            _drain_pending_requests(loop)
    except exit_statuses.EXPECTED_ERRORS as error:
        return supervisor.report_handover(RunResult.from_error(error))
    return supervisor.report_handover(None)


def _run_loop(loop: GenerationLoop) -> Stop:
    try:
        return loop.run_generations()
    except BaseException as error:
        for layer in loop.scheduler.built_layers:
            layer.proposer.abort_requests(error)
            layer.proposer.drain_requests()
        raise


def _drain_pending_requests(loop: GenerationLoop) -> None:
    """Record the replies that are still in flight, then raise any failure among them."""
    for layer in loop.scheduler.built_layers:
        layer.proposer.drain_requests()
        layer.proposer.raise_if_stopped(has_candidates=True)


@dataclass
class ProgressReporter:
    """Forwards the loop's events to the launcher, with the branch's totals."""

    supervisor: SupervisorClient
    branch: BranchLedger
    _next_progress_time: float = 0.0

    def emit_event(self, event: Event) -> None:
        match event:
            case Notice(text):
                self.supervisor.send_notice(text)
            case CandidateScreened(generation) if time.monotonic() >= self._next_progress_time:
                self._next_progress_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
                self.supervisor.send_event("progress", generation=generation, **self._read_totals())
            case GenerationEnded(generation) if record := self.branch.generations.find_record(generation):
                result = {
                    "outcome": record.outcome,
                    "reason": record.reason,
                    "commit": record.promoted_commit,
                }
                self.supervisor.send_event(
                    "generation",
                    generation=generation,
                    layer=record.layer,
                    pid=record.pid,
                    **result,
                    **self._read_totals(),
                )

    def _read_totals(self) -> dict[str, Any]:
        state = self.branch.state.get_state()
        spending = read_spending(state)
        return {
            "candidates": state.candidates,
            "score": state.public_score,
            "usd": spending.usd,
            "upper_bound_usd": spending.upper_bound_usd,
            "tokens": state.tokens,
        }
