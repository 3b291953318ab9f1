"""The session of one spec job, through which it makes all model calls.

Each step of a job has a name. A step's reply or computed value is looked up in the ledger before any work is
done, so a job resumes by running again from the start, and no call is billed twice.
"""

import json
import math
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from ...kernel.errors import UsageError
from ...kernel.git.repository import Repo
from ...kernel.ledger import BranchLedger, Ledger
from ...kernel.names import SPEC_LAYER, create_state_directory
from ...kernel.promotion import precheck, promote
from ...kernel.promotion.lock import RunLock, find_lock_holder
from ...kernel.stop_reasons import INTERRUPTED, BudgetSpentError, Stop, StopReason, TimeLimitError
from ..config.model_config import ModelConfig
from ..llm import prompts
from ..llm.gateway import ModelGateway, restore_reply
from ..llm.providers.base import ModelError, Reply
from ..llm.replies import EditError, read_json
from ..llm.router import get_strongest_model
from ..llm.tools.arguments import describe_validation_error
from ..llm.tools.conversation import ConversationLimits, ConversationRequest, run_conversation
from ..llm.tools.toolbox import Toolbox
from ..llm.tools.transcript import Transcript, read_transcript
from .jobs import BUILD_JOB_KINDS, read_jobs
from .plans import Plan
from .project import Project, open_project

RATING_TEMPERATURE = 0.1

Schema = TypeVar("Schema", bound=BaseModel)
Value = TypeVar("Value")
Item = TypeVar("Item")
UnitInterval = Annotated[float, Field(ge=0, le=1, strict=True)]


def _do_nothing(_: object) -> None:
    """The default for an optional callback."""


@dataclass(frozen=True)
class Caller:
    """The options that every spec command takes in addition to its own arguments."""

    model: str | None = None  # overrides the models in ratchet.yaml
    say: Callable[[str], None] = _do_nothing
    watch: Callable[[Plan], None] = _do_nothing  # called whenever the plan changes


class Session:
    def __init__(self, project: Project, branch_ledger: BranchLedger, job_id: int, caller: Caller) -> None:
        self.project, self.settings, self.job_id = project, project.settings, job_id
        self.branch_ledger, self.ledger, self.on_message, self.on_plan_change = (
            branch_ledger,
            branch_ledger.ledger,
            caller.say,
            caller.watch,
        )
        self.arguments: dict[str, Any] = json.loads(self.ledger.jobs.get_job(job_id).arguments)
        self.hidden_paths = [project.root, *project.judge_paths]
        self.gateway = ModelGateway(
            branch_ledger, self.settings.budget, self.settings.search.retries, self.hidden_paths
        )
        self.start_time = time.monotonic()
        self.stop_reason: str | None = None
        self.stop_kind = StopReason.FAILED
        self._deadline = (
            self.start_time
            + 60 * (self.settings.budget.minutes or math.inf)
            - branch_ledger.state.get_state().seconds
        )

    def get_reply(
        self, step: str, prompt: str, model: ModelConfig | None = None, temperature: float | None = None
    ) -> Reply:
        """Return the reply that the ledger has for `step`, or else call a model."""
        if recorded := self.find_reply(step):
            return recorded
        self._raise_if_time_is_up()
        model = model or get_strongest_model(self.settings.models)
        return self.gateway.call_model(
            model, f"Step: {step}\n\n{prompt}", f"{self.job_id}:{step}", temperature=temperature
        )

    def run_conversation(
        self, step: str, prompt: str, toolbox: Toolbox, model: ModelConfig | None = None
    ) -> None:
        """Run the conversation of `step` to its end, from where the ledger has it."""
        limits = self.settings.search.agent
        request = ConversationRequest(
            model or get_strongest_model(self.settings.models),
            f"Step: {step}\n\n{prompt}",
            f"{self.job_id}:{step}",
            limits=ConversationLimits(limits.max_steps, limits.max_output_characters),
        )
        run_conversation(self.gateway, request, toolbox, self._raise_if_time_is_up)

    def find_reply(self, step: str) -> Reply | None:
        return find_recorded_reply(self.branch_ledger, self.job_id, step)

    def find_transcript(self, step: str) -> Transcript | None:
        return find_recorded_transcript(self.branch_ledger, self.job_id, step)

    def _raise_if_time_is_up(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeLimitError

    def request_json(
        self,
        step: str,
        prompt: str,
        schema: type[Schema],
        *,
        model: ModelConfig | None = None,
        temperature: float | None = None,
        validator: Callable[[Schema], str | None] = _do_nothing,
        get_first_reply: Callable[[str, str], Reply] | None = None,
    ) -> Schema:
        """Parse the reply for `step` as JSON of `schema`.

        An invalid reply gets one repair request. A second invalid reply raises ModelError.
        `get_first_reply(step, prompt)` replaces the first request.
        """
        # A resumed job skips the recorded replies that were invalid.
        first_index = self.load_step(f"{step}/spoiled") or 0
        current_prompt = prompt
        for attempt_index in (first_index, first_index + 1):
            if get_first_reply and not attempt_index:
                reply = get_first_reply(step, prompt)
            else:
                attempt_step = f"{step}/again{attempt_index}" if attempt_index else step
                reply = self.get_reply(attempt_step, current_prompt, model, temperature)
            try:
                value = schema.model_validate(read_json(reply.text))
                problem = validator(value) if reply.finish == "complete" else f"the reply was {reply.finish}"
                if not problem:
                    return value
            except EditError as error:
                problem = str(error)
            except ValidationError as error:
                problem = describe_validation_error(error)
            current_prompt = prompts.build_repair_prompt(prompt, reply.text, problem)
        self.save_step(f"{step}/spoiled", first_index + 2)
        raise ModelError(f"The model's answer at the step {step} was unusable twice: {problem}")

    def load_step(self, step: str) -> Any:
        return self.ledger.jobs.load_step(self.job_id, step)

    def save_step(self, step: str, value: Any) -> None:
        self.ledger.jobs.save_step(self.job_id, step, value)

    def load_or_compute_step(self, step: str, function: Callable[[], Any]) -> Any:
        """Return the stored value of `step`.

        On the first call, compute it with `function` and store it as JSON.
        """
        if self.load_step(step) is None:
            self.save_step(step, function())
        return self.load_step(step)

    def finish_job(self, result: Any, reason: str) -> None:
        self.stop_reason = reason
        self.ledger.jobs.finish_job(self.job_id, json.dumps(asdict(result), default=str), reason)

    def map_concurrently(self, function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
        """Apply `function` to `items` concurrently.

        All calls finish before an error is raised, so that pending model calls are recorded.
        """
        semaphore = threading.Semaphore(self.settings.search.max_concurrent_calls)

        def call_with_limit(item: Item) -> Value:
            with semaphore:
                return function(item)

        futures = [start_background_task(partial(call_with_limit, item)) for item in items]
        for future in futures:
            future.exception()
        return [future.result() for future in futures]


def start_background_task(function: Callable[[], Value]) -> Future[Value]:
    """Run `function` in a daemon thread.

    An executor's thread would block an interrupted process from exiting until the model replied.
    """
    future: Future[Value] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 - re-raised by future.result()
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def find_recorded_reply(branch_ledger: BranchLedger, job_id: int, step: str) -> Reply | None:
    return restore_reply(branch_ledger.calls.find_reply(purpose=f"{job_id}:{step}"))


def find_recorded_transcript(branch_ledger: BranchLedger, job_id: int, step: str) -> Transcript | None:
    return read_transcript(branch_ledger, None, f"{job_id}:{step}")


@contextmanager
def open_session(
    directory: Path,
    caller: Caller,
    kind: str,
    goal: str,
    arguments: dict[str, Any],
    job_id: int | None = None,
    *,
    needs_model: bool = True,
) -> Iterator[Session]:
    """Open a new job, or resume `job_id`. The stop reason is recorded in the ledger on every exit path."""
    project = open_project(directory, caller.model, needs_model=needs_model)
    create_state_directory(project.root)
    with ExitStack() as stack:
        holds_lock, is_read_only = kind in BUILD_JOB_KINDS, kind == "evaluate"
        if holds_lock:
            stack.callback(RunLock(project.root).release)
        if holds_lock and not is_read_only:
            project.prepare_repository(Path(arguments["path"]) if "path" in arguments else None)
        ledger = stack.enter_context(Ledger(project.root))
        branch_ledger = ledger.open_branch(project.checked_out_branch if is_read_only else project.branch)
        if holds_lock and (repo := project.repo):
            _recover_interrupted_run(repo, branch_ledger)
            if not is_read_only:
                head = precheck.require_clean(repo)
                branch_ledger.state.set_champion_commit(head)
        if holds_lock or not find_lock_holder(project.root):
            branch_ledger.calls.mark_calls_lost()
        job_id = job_id or ledger.jobs.create_job(branch_ledger.name, kind, goal, arguments)
        # Store the resolved command, since the job may be resumed from another working directory.
        command = next((config.command for config in project.settings.models), None)
        model_name = (
            f"command:{shlex.join(command)}" if command and caller.model != "command" else caller.model
        )
        ledger.jobs.mark_running(job_id, caller.model and model_name)
        job_session = Session(project, branch_ledger, job_id, caller)
        if holds_lock:  # for `replay`
            settings_values = project.settings.model_dump(mode="json", exclude_unset=True, exclude={"models"})
            job_session.save_step("settings", settings_values)
        try:
            for config in project.settings.models:
                job_session.gateway.get_model(config)
            yield job_session
        except BudgetSpentError as budget_error:
            job_session.stop_reason, job_session.stop_kind = str(budget_error), budget_error.stop.reason
            raise UsageError(f"Stopped: {budget_error}. Raise it under `budget:` in ratchet.yaml.") from None
        except BaseException as error:
            stop = (
                INTERRUPTED if isinstance(error, KeyboardInterrupt) else Stop(StopReason.FAILED, str(error))
            )
            job_session.stop_reason, job_session.stop_kind = stop.message, stop.reason
            raise
        finally:
            seconds, reason = time.monotonic() - job_session.start_time, job_session.stop_reason
            ledger.jobs.mark_stopped(job_id, reason, seconds)
            if holds_lock:
                branch_ledger.state.add_run_time(seconds)
                branch_ledger.state.set_stop(Stop(job_session.stop_kind, reason) if reason else None)


def _recover_interrupted_run(repo: Repo, branch_ledger: BranchLedger) -> None:
    """Complete the promotion and close the jobs that a killed lock holder left open."""
    promote.recover_promotion(repo, branch_ledger)
    if (
        open_generation := branch_ledger.generations.find_open_generation()
    ) and open_generation.promoted_commit:
        if open_generation.layer != SPEC_LAYER:
            raise UsageError(
                "An evolution was interrupted during a promotion. Let `ratchet evolve` finish that first."
            )
        promote.record_deployment(branch_ledger, open_generation)
    for job in read_jobs(branch_ledger.ledger):
        if job.kind in BUILD_JOB_KINDS and not job.stop_reason:
            branch_ledger.ledger.jobs.mark_stopped(job.id, "killed", elapsed_seconds=0)
    branch_ledger.state.set_stop(None)
