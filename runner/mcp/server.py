"""The MCP tools. A client's model reads their docstrings and annotations."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import anyio
from anyio.to_thread import run_sync
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations
from pydantic import AfterValidator, Field

from ...kernel.errors import UsageError
from ...kernel.ledger import has_ledger
from ...kernel.promotion.lock import find_lock_holder
from .. import api, exit_statuses
from ..commands.agent_setup.known_agents import CALL_TIMEOUT_SECONDS
from . import argument_validation, jobs, views

INSTRUCTIONS = (
    "Ratchet evolves code against a fixed judge, and builds code from a seed (a specification), in a sandbox. "
    "A tool that uses a model or the sandbox starts a job. While a job's state is `running`, call `status` with "
    "that job; it goes on if you disconnect. Of the holdout you get only verdicts. Do not read the judge, the "
    "holdout or .ratchet/ by other means, and do not edit the checkout while a job is building or evolving."
)
WAIT_SECONDS = 20  # well within the time that clients allow a call
MAX_WAIT_SECONDS = (
    CALL_TIMEOUT_SECONDS - 60
)  # leaves time to start a job within the timeout that `setup` writes
PROGRESS_INTERVAL_SECONDS = 2
MAX_INT32 = 2**31 - 1  # a model's API may reject a request whose tool schemas have larger bounds
RECENT_ITEM_COUNT = 20
PROJECT_READING_TOOLS = ("interview", "run", "evaluate", "ralph")  # these show the project's files to a model


def _validate_random_seed(random_seed: int) -> int:
    if random_seed >= 2**63:
        raise ValueError("seed must be less than 2**63")
    return random_seed


JsonObject = dict[str, Any]
PositiveInt32 = Annotated[int, Field(ge=1, le=MAX_INT32)]
RandomSeed = Annotated[int, Field(ge=0), AfterValidator(_validate_random_seed)]
WaitSeconds = Annotated[
    float,
    Field(
        ge=0, description=f"Seconds to wait for the job to end. More than {MAX_WAIT_SECONDS} counts as that."
    ),
    AfterValidator(lambda seconds: min(seconds, MAX_WAIT_SECONDS)),
]
ExperimentPath = Annotated[
    str | None, Field(description="An experiment's directory below the project; by default the project.")
]
ModelName = Annotated[
    str | None, Field(description="One of the models in ratchet.yaml; by default all of them.")
]
SubmittedFiles = Annotated[
    dict[str, str] | None, Field(min_length=1, description="Whole new texts, by relative path.")
]
WorktreePath = Annotated[
    str | None,
    Field(description="One of the experiment's git worktrees: absolute, or relative to the experiment."),
]
CommitName = Annotated[str | None, Field(description="A commit or branch of the experiment's repository.")]
SeedName = Annotated[str, Field(description="A name that the `seed` tool has returned.")]


class Tools:
    def __init__(self, server_root: Path) -> None:
        self._server_root = server_root

    async def interview(
        self,
        goal: str | None = None,
        context: str = "",
        interview: PositiveInt32 | None = None,
        answer: str | None = None,
        model: ModelName = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Clarify a goal, a question at a time. Start with `goal` and any `context` text. Put each `question` to
        the user, and send the `answer` with the result's `id` as `interview`. Once it is `ready`, call `seed`."""
        if (goal is None and context) or (goal is not None and (interview or answer is not None)):
            raise ToolError("Give either a goal, with any context, or an interview and its answer.")
        arguments = {"goal": goal, "context": context, "number": interview, "answer": answer}
        return await self._run_job("interview", experiment, wait, **arguments, model=model)

    async def seed(
        self,
        interview: PositiveInt32 | None = None,
        text: str | None = None,
        model: ModelName = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Write the seed of a ready interview (by default the latest), or store a seed given as YAML `text`.
        Gives its grade, and the name that `run`, `evaluate` and `ralph` take."""
        if interview and text is not None:
            raise ToolError("Give an interview or a text, not both.")
        return await self._run_job("seed", experiment, wait, interview=interview, text=text, model=model)

    async def run(
        self,
        seed: SeedName,
        consensus: bool = False,
        model: ModelName = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Freeze checks for a seed, build it criterion by criterion on an evolve/* branch, and evaluate it.
        `consensus` always holds the vote of three. Only the verdict `verified` is a success."""
        return await self._run_job("run", experiment, wait, seed=seed, consensus=consensus, model=model)

    async def evaluate(
        self,
        seed: SeedName | None = None,
        consensus: bool = False,
        model: ModelName = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Judge the working tree against a seed, by default the branch's latest: checks, scores and a vote."""
        return await self._run_job("evaluate", experiment, wait, seed=seed, consensus=consensus, model=model)

    async def ralph(
        self,
        seed: SeedName | None = None,
        generations: Annotated[int, Field(ge=1, le=30)] = 30,
        model: ModelName = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Build, evaluate and revise a seed, by default the branch's latest, until it is stable and met."""
        return await self._run_job("ralph", experiment, wait, seed=seed, generations=generations, model=model)

    async def evolve(
        self,
        generations: Annotated[int, Field(ge=0, le=MAX_INT32)] | None = None,
        candidates: PositiveInt32 | None = None,
        seed: RandomSeed | None = None,
        model: ModelName = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Run or resume the evolution until `generations` in all, with `candidates` in each. It commits what wins
        on the holdout. The model `offline` is free, and repeats for the same random `seed`."""
        arguments = {"generations": generations, "candidates": candidates, "seed": seed}
        return await self._run_job("evolve", experiment, wait, **arguments, model=model)

    async def verify(self, experiment: ExperimentPath = None, wait: WaitSeconds = WAIT_SECONDS) -> JsonObject:
        """Run the gates and the public cases on the experiment's checkout. It uses no holdout, and changes nothing."""
        return await self._run_job("verify", experiment, wait)

    async def attempt(
        self,
        files: SubmittedFiles = None,
        directory: WorktreePath = None,
        commit: CommitName = None,
        trial: bool = True,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Apply `files`, a `directory` or a `commit` (by default the checkout's edits) to the champion. Gives the
        public score, metrics and feedback, and the holdout trial's verdict: better, not_better or failed. It never
        promotes. Each trial makes later ones stricter, so pass `trial: false` while you iterate."""
        arguments = {"files": files, "directory": directory, "commit": commit}
        return await self._run_job("try", experiment, wait, **arguments, trial=trial)

    async def submit(
        self,
        files: SubmittedFiles = None,
        directory: WorktreePath = None,
        commit: CommitName = None,
        message: str = "",
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """As `try`, but a change that passes the review and wins its trial is committed as the new champion, with
        `message`. Only `promoted: true` is a gain. Do not resubmit a losing change to win by chance."""
        arguments = {"files": files, "directory": directory, "commit": commit}
        return await self._run_job("submit", experiment, wait, **arguments, message=message)

    async def harvest(
        self,
        generations: list[PositiveInt32] | None = None,
        candidate: PositiveInt32 | None = None,
        onto: str | None = None,
        branch: str | None = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Put the promotions, only those of `generations`, or a `candidate` of the Pareto front on a new review
        branch for the user to merge. Each call uses the cases of the final score, so call it once, at the end."""
        arguments = {"generations": generations or [], "candidate": candidate, "onto": onto, "branch": branch}
        return await self._run_job("harvest", experiment, wait, **arguments)

    async def unstuck(
        self,
        problem: str,
        tried: str = "",
        roles: list[str] | None = None,
        model: ModelName = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Analyze a problem through `roles`: by default contrarian, hacker, simplifier, researcher and architect."""
        arguments = {"problem": problem, "tried": tried, "roles": roles or []}
        return await self._run_job("unstuck", experiment, wait, **arguments, model=model)

    async def qa(
        self,
        text: str,
        bar: str | None = None,
        model: ModelName = None,
        experiment: ExperimentPath = None,
        wait: WaitSeconds = WAIT_SECONDS,
    ) -> JsonObject:
        """Have a model judge a text against a `bar` that it must meet: pass, revise or fail."""
        return await self._run_job("qa", experiment, wait, text=text, bar=bar, model=model)

    async def status(
        self, job: str | None = None, experiment: ExperimentPath = None, wait: WaitSeconds = WAIT_SECONDS
    ) -> JsonObject:
        """With `job`, that job's state, progress and result. Without, the experiment's status and the latest jobs."""
        with self._open_project(experiment) as root:
            if job is not None:
                return await _wait_for_job(jobs.find_job(root, job), wait)
            return await run_sync(_get_overview, root)

    def show(
        self,
        generation: PositiveInt32 | None = None,
        candidate: PositiveInt32 | None = None,
        branch: str | None = None,
        experiment: ExperimentPath = None,
    ) -> JsonObject:
        """A generation (by default the latest) or a candidate: diff, gates, public scores, prompts and replies."""
        if generation and candidate:
            raise ToolError("Give a generation or a candidate, not both.")
        with self._open_project(experiment) as root:
            if candidate:
                return _to_json_object(views.get_candidate(root, candidate, branch))
            return _to_json_object(views.get_generation(root, generation, branch))

    def report(self, branches: list[str] | None = None, experiment: ExperimentPath = None) -> JsonObject:
        """A report in Markdown on the evolution, or on several branches side by side. It writes no file."""
        with self._open_project(experiment) as root:
            return _to_json_object(views.get_report(root, branches or []))

    def cancel(self, job: str | None = None, experiment: ExperimentPath = None) -> JsonObject:
        """Stop one job, or else every job and any run that a shell started. Returns once they have cleaned up."""
        with self._open_project(experiment) as root:
            selected_jobs = jobs.list_jobs(root) if job is None else [jobs.find_job(root, job)]
            stopped_names = [mcp_job.name for mcp_job in selected_jobs if mcp_job.cancel()]
            stopped_other_run = job is None and find_lock_holder(root) and api.cancel(root).cancelled
            return {"cancelled": bool(stopped_names or stopped_other_run), "jobs": stopped_names}

    async def _run_job(self, tool: str, experiment: str | None, wait: float, **arguments: Any) -> JsonObject:
        with self._open_project(experiment) as root:
            return await _wait_for_job(await run_sync(_validate_and_start_job, root, tool, arguments), wait)

    @contextmanager
    def _open_project(self, experiment: str | None) -> Iterator[Path]:
        """Yield the project root.

        Expected errors become ToolError, since the SDK hides the message of any other exception.
        """
        try:
            yield argument_validation.resolve_project(self._server_root, experiment)
        except exit_statuses.EXPECTED_ERRORS as error:
            raise ToolError(exit_statuses.describe_error(error)[1]) from None


def _validate_and_start_job(root: Path, tool: str, arguments: JsonObject) -> jobs.McpJob:
    argument_validation.require_listed_model(root, arguments.get("model"))
    if sum(arguments.get(name) is not None for name in ("files", "directory", "commit")) > 1:
        raise UsageError("Give only one of files, directory and commit.")
    if arguments.get("directory") is not None:
        arguments["directory"] = argument_validation.resolve_worktree(root, arguments["directory"])
    if tool in PROJECT_READING_TOOLS:
        argument_validation.require_no_experiment_inside(root)
        if "seed" in arguments:
            arguments["seed"] = argument_validation.resolve_seed_path(root, arguments["seed"])
    return jobs.start_job(root, tool, arguments)


async def _wait_for_job(job: jobs.McpJob, wait: float) -> JsonObject:
    deadline = time.monotonic() + wait
    while job.is_running() and time.monotonic() < deadline:
        await anyio.sleep(0.05)
    view = job.get_client_view()
    if view["state"] == "failed":
        raise UsageError(f"The job {job.name} failed. {view['error']}")
    return view


def _get_overview(root: Path) -> JsonObject:
    has_history = argument_validation.is_experiment(root) or has_ledger(root)
    experiment_status = views.get_status(root, RECENT_ITEM_COUNT) if has_history else None
    states = {job.name: job.get_outcome()["state"] for job in jobs.list_jobs(root)}
    recent_names = [*states][-RECENT_ITEM_COUNT:]
    listed_states = {
        name: state for name, state in states.items() if name in recent_names or state == "running"
    }
    return _to_json_object({"experiment": experiment_status, "jobs": listed_states})


def _to_json_object(value: Any) -> JsonObject:
    return dict(json.loads(jobs.to_json(value)))


class _ProgressReportingServer(MCPServer):
    """Sends progress notifications during every tool call, so that a client can reset its timeout."""

    async def call_tool(
        self, name: str, arguments: JsonObject, context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        if context is None:
            return await super().call_tool(name, arguments)
        reporter = asyncio.create_task(_report_elapsed_time(context))
        try:
            return await super().call_tool(name, arguments, context)
        finally:
            reporter.cancel()


async def _report_elapsed_time(context: Context[Any, Any]) -> None:
    start_time = time.monotonic()
    while True:
        await anyio.sleep(PROGRESS_INTERVAL_SECONDS)
        elapsed_seconds = time.monotonic() - start_time
        await context.report_progress(elapsed_seconds, message=f"Running for {elapsed_seconds:.0f} s.")


def create_server(server_root: Path) -> MCPServer:
    mcp_server = _ProgressReportingServer(
        "ratchet", instructions=INSTRUCTIONS, version=version("ratchet-evolve"), log_level="WARNING"
    )
    tools = Tools(server_root)
    for name in ("interview", "seed", "run", "evaluate", "ralph", "evolve", "unstuck", "qa", "cancel"):
        mcp_server.add_tool(getattr(tools, name))
    mcp_server.add_tool(tools.attempt, "try")
    for tool in (tools.submit, tools.verify, tools.harvest):
        mcp_server.add_tool(tool)
    for name in ("status", "show", "report"):
        mcp_server.add_tool(getattr(tools, name), annotations=ToolAnnotations(read_only_hint=True))
    return mcp_server
