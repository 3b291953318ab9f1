"""The process that `ratchet evolve` is: it prepares a run, and stays in the foreground until the run is over."""

import gc
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from ...kernel.errors import UsageError
from ...kernel.evaluation.holdout import validate_holdout_secret
from ...kernel.evaluation.lane_pool import LanePool
from ...kernel.evaluation.trial_plan import TrialPlan
from ...kernel.git.repository import Repo
from ...kernel.ledger import BranchLedger, Ledger
from ...kernel.ledger.calls import CallState
from ...kernel.names import create_state_directory
from ...kernel.promotion import precheck, promote
from ...kernel.promotion.lock import RunLock
from ...kernel.stop_reasons import INTERRUPTED, TIME_LIMIT, Stop, StopReason
from .. import exit_statuses
from ..config.settings import UNPRICED_TOKEN_BUDGET, load_settings
from ..evolution.final_score import record_final_comparison
from ..evolution.population import ArchivePopulation
from ..evolution.proposers.model import recover_proposals
from ..evolution.proposers.single_reply import SingleReplyAuthor
from ..evolution.state_file import write_state
from ..llm.gateway import ModelGateway
from ..llm.providers.base import PROVIDER_FAILED
from ..llm.providers.connect import preload_provider
from ..runtime.experiment_runtime import ExperimentRuntime, open_runtime
from ..runtime.policy_client import PolicyError
from . import interrupts
from .controller import run_controller
from .handover import RunContext
from .supervisor import ControllerSupervisor, Event, RunResult

RUN_TIME_UPDATE_SECONDS = 2.0  # between updates of the run time in the ledger
GRACE_SECONDS = 5.0  # past budget.minutes, for the work in progress


@dataclass(frozen=True)
class RunOptions:
    generations: int | None = None
    candidates: int | None = None
    model: str | None = None
    seed: int | None = None
    proposer: str | None = None


def launch_run(
    experiment_directory: Path, options: RunOptions, on_event: Callable[[Event], None]
) -> tuple[int, str]:
    """Run or resume, and return the exit status and the stop message. This installs signal handlers."""
    with lock_experiment(experiment_directory) as (repo, branch, lock):
        head = precheck.require_clean(repo)
        if note := precheck.describe_untracked(repo):
            emit_note(on_event, note)
        settings = load_settings(
            repo.root,
            model=options.model,
            generations=options.generations,
            candidates=options.candidates,
            proposer=options.proposer,
        )
        os.chdir("/")
        with open_runtime(repo, settings, head, partial(emit_note, on_event)) as runtime:
            with Ledger(repo.root) as ledger:
                run = prepare_run(runtime, ledger.open_branch(branch), lock, head, options.seed, on_event)
            run_result = supervise_run(run, on_event)
            return run_result.exit_status, run_result.stop.message


@contextmanager
def lock_experiment(experiment_directory: Path) -> Iterator[tuple[Repo, str, RunLock]]:
    """Install the signal handlers, take the run lock and recover from a crash. The string is the branch."""
    interrupts.install_handlers()
    repo = precheck.find_experiment(experiment_directory)
    branch = precheck.require_evolve_branch(repo)
    create_state_directory(repo.root)
    lock = RunLock(repo.root)
    try:
        with Ledger(repo.root) as ledger:
            promote.recover_promotion(repo, ledger.open_branch(branch))
        validate_holdout_secret(repo.root)  # before anything is spent
        yield repo, branch, lock
    finally:
        lock.release()


def prepare_run(
    runtime: ExperimentRuntime,
    branch: BranchLedger,
    lock: RunLock,
    head: str,
    random_seed: int | None,
    on_event: Callable[[Event], None],
) -> RunContext:
    """Check that the champion, its judge and the search policy work before anything is spent."""
    settings, task_evaluator = runtime.settings, runtime.primary
    gateway = ModelGateway(branch, settings.budget, settings.search.retries, runtime.hidden_paths)
    with ThreadPoolExecutor() as pool:
        starting = pool.map(LanePool.prestart_containers, (task_evaluator.lanes, runtime.policy_client.lanes))
        for config in settings.models:
            preload_provider(config)
            gateway.get_model(config)
        list(starting)
    runtime.policy_client.set_policy(runtime.read_policy_files(head), [])
    try:
        runtime.policy_client.validate_policy()
    except PolicyError as error:
        raise UsageError(f"Fix policies/ first: {error}") from None
    population = ArchivePopulation(task_evaluator, branch, settings.search.niche, head)
    TrialPlan(task_evaluator.task.cases, task_evaluator.gates.baseline).validate_holdout()
    if population.was_rescored:
        emit_note(on_event, "The judge, image or cases have changed, so the archive was scored again.")
    unpriced = [
        config.name for config in settings.models if gateway.get_model(config).ceiling("").usd is None
    ]
    if unpriced and not settings.budget.tokens:
        emit_note(
            on_event,
            f"The price of the model `{unpriced[0]}` is unknown, so budget.tokens is {UNPRICED_TOKEN_BUDGET:,}.",
        )
    branch.calls.mark_calls_lost()
    recover_proposals(
        branch, population.layer, SingleReplyAuthor(task_evaluator, branch, gateway, settings.review)
    )

    random_seed = branch.runs.get_last_random_seed() if random_seed is None else random_seed
    random_seed = secrets.randbits(32) if random_seed is None else random_seed
    state, score = branch.state.get_full_state(), population.champion_score
    with branch.ledger.transaction():
        is_unchanged = not population.was_rescored and state.public_score == score
        branch.state.set_champion_commit(head)
        branch.state.set_champion_scores(score, state.holdout_score if is_unchanged else None)
        branch.state.set_stop(None)
        stored_settings = settings.model_dump(mode="json", exclude_unset=True)
        run_id = branch.runs.create_run(head, random_seed, stored_settings, version("ratchet-evolve"))
    on_event(
        {
            "event": "start",
            "branch": branch.name,
            "seed": random_seed,
            "candidates": state.candidates,
            "generation": branch.generations.get_last_finished_number(),
            "generations": settings.search.generations,
            "score": score,
            "unit": task_evaluator.task.experiment.judge.unit,
        }
    )
    remaining_seconds = 60 * (settings.budget.minutes or math.inf) - state.seconds
    return RunContext(runtime, branch.name, lock, run_id, random_seed, time.monotonic() + remaining_seconds)


def supervise_run(run: RunContext, on_event: Callable[[Event], None]) -> RunResult:
    root = run.runtime.repo.root
    supervisor = ControllerSupervisor(partial(run_controller, run), on_event)
    last_recorded_time = time.monotonic()
    kill_time = max(run.deadline, last_recorded_time) + GRACE_SECONDS
    gc.freeze()  # a collection in a controller would copy every page that it shares with the launcher
    try:
        supervisor.start_controller()
        run.runtime.discard_lanes()
        while supervisor and time.monotonic() < kill_time:
            supervisor.poll_controllers(0.25)
            if (now := time.monotonic()) > last_recorded_time + RUN_TIME_UPDATE_SECONDS:
                with Ledger(root) as ledger:
                    ledger.open_branch(run.branch).state.add_run_time(now - last_recorded_time)
                last_recorded_time = now
        run_result = supervisor.run_result or RunResult(exit_statuses.DONE, TIME_LIMIT)
        # An agent submits many times, and a final comparison after each would use up the reserved cases.
        if run_result.exit_status == exit_statuses.DONE and not run.submission:
            supervisor.kill_controllers()
            with Ledger(root) as ledger:
                record_final_comparison(
                    run.runtime.primary, ledger.open_branch(run.branch), run.id, kill_time
                )
    except KeyboardInterrupt:
        run_result = RunResult(exit_statuses.INTERRUPTED, INTERRUPTED)
    except exit_statuses.EXPECTED_ERRORS as error:
        run_result = RunResult.from_error(error)
    finally:
        interrupts.ignore_signals()
        supervisor.kill_controllers()
    # A run that failed on a full disk cannot record its result either, so report the first error.
    with suppress(*(exit_statuses.EXPECTED_ERRORS if run_result.exit_status else ())):
        run_result = _record_run_result(run, run_result, time.monotonic() - last_recorded_time)
    return run_result


def _record_run_result(run: RunContext, run_result: RunResult, seconds: float) -> RunResult:
    with Ledger(run.runtime.repo.root) as ledger:
        branch = ledger.open_branch(run.branch)
        branch.calls.mark_calls_lost()
        if run_result.exit_status == exit_statuses.DONE:
            run_result = _check_calls_were_answered(branch, run, run_result)
        with ledger.transaction():
            branch.state.add_run_time(seconds)
            branch.state.set_stop(run_result.stop)
            branch.runs.finish_run(run.id, run_result.stop)
        promote.recover_promotion(run.runtime.repo, branch)
        write_state(branch)
        ledger.sync_to_disk()
    return run_result


def _check_calls_were_answered(branch: BranchLedger, run: RunContext, run_result: RunResult) -> RunResult:
    """A run in which no call was answered must not look like a success."""
    states = branch.calls.list_run_states(run.id)
    if not states or CallState.ANSWERED in states:
        return run_result
    if CallState.FAILED not in states:
        message = f"{run_result.stop.message}, and no model call was answered in that time"
        return replace(run_result, stop=replace(run_result.stop, message=message))
    cause = (branch.candidates.find_last_provider_error() or "").removeprefix(PROVIDER_FAILED)
    return RunResult(
        exit_statuses.FAULT, Stop(StopReason.FAILED, f"Every model call failed. {cause}".strip())
    )


def emit_note(on_event: Callable[[Event], None], text: str) -> None:
    on_event({"event": "note", "text": text})
