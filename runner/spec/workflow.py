"""`run`, `evaluate`, `ralph`, `auto` and `resume`: the jobs that use the sandbox."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ...kernel.errors import UsageError
from ...kernel.git.repository import Repo
from ...kernel.ledger import Ledger
from ...kernel.promotion.lock import find_lock_holder
from ...kernel.stop_reasons import BudgetSpentError, StopReason
from . import formulas
from .agent import SpecAgent
from .builder import Builder
from .check_generation import CheckGenerator
from .check_runner import CheckRunner
from .check_staging import open_check_runner
from .checkout import read_checkout
from .evaluation import evaluate_plan
from .evaluation_results import Evaluation
from .experiment_draft import draft_seed
from .interview import assume_answers, require_text
from .jobs import BUILD_JOB_KINDS, Retrospective, SpecJob, compute_retrospective, list_unfinished_jobs
from .mechanical_stage import verify_experiment
from .plans import Node, Plan, Verdict, list_branch_plans, load_plan, save_plan
from .project import Project, find_root, read_settings
from .reflection import generate_next_seed
from .seed_registry import find_pinned_seed, locate_seed, pin_seed, require_unedited, write_seed
from .seeds import Seed, grade_seed, read_seed
from .session import Caller, Session, open_session

MAX_REPAIR_ROUNDS = 3  # how often one seed returns to the builder with counterexamples


@dataclass
class Result:
    job: int
    branch: str
    verdict: Verdict = "unverified"
    reason: str = ""
    resumable: bool = False
    seed: str | None = None
    seed_path: str | None = None
    commit: str | None = None
    generations: int = 0  # of the seed, under `ralph`
    assumptions: list[str] = field(default_factory=list)  # the answers that `auto` assumed
    evaluation: Evaluation | None = None
    retrospective: Retrospective | None = None
    uncommitted_changes: bool = False  # `evaluate` judged a working tree that differs from `commit`


class Workflow:
    def __init__(self, session: Session, stack: ExitStack, kind: str) -> None:
        self.session, self.ledger, self.branch = session, session.ledger, session.branch_ledger.name
        self.result = Result(session.job_id, self.branch)
        repo = Repo(session.project.root)
        self.checkout = checkout = read_checkout(session.project) if kind == "evaluate" else None
        self.result.commit = checkout.commit if checkout else repo.resolve_commit()
        working_tree = checkout if checkout and checkout.is_dirty else None
        self.result.uncommitted_changes = bool(working_tree)
        # Opened before any model call, so that a missing Docker engine costs nothing.
        self.check_runner: CheckRunner = stack.enter_context(
            open_check_runner(repo, session.settings, self.result.commit, session.on_message, working_tree)
        )
        self.agent = SpecAgent(session, self.check_runner)

    def run(self) -> None:
        self._set_verdict(self._run_iteration(self._get_input_seed(), "", build=True))

    def evaluate(self) -> None:
        evaluation = self._run_iteration(self._get_input_seed(), "", build=False)
        if (
            self.checkout
            and self.checkout.tracked_digest != read_checkout(self.session.project).tracked_digest
        ):
            evaluation.limit_to_unverified("the checkout changed during the evaluation, so evaluate it again")
        self._set_verdict(evaluation)

    def auto(self) -> None:
        self.result.assumptions = assume_answers(self.session, self.check_runner.requirements)
        seed = draft_seed(self.session)
        seed_file = write_seed(self.ledger.root, seed)
        self.result.seed, self.result.seed_path = seed.id, str(seed_file.path)
        self.session.on_message(f"The seed is grade {seed_file.grade.grade}: {seed_file.path}")
        if seed_file.grade.grade != "A":
            self.result.reason = f"the seed did not reach grade A: {' '.join(seed_file.grade.findings)}"
            return
        pin_seed(self.ledger, seed, seed_file.path)
        self._set_verdict(self._run_iteration(seed, "", build=True))

    def ralph(self) -> None:
        session, seed = self.session, self._get_input_seed()
        iterations, evaluations, questions = list[formulas.SpecIteration](), list[Evaluation](), list[str]()
        while True:
            step_prefix = f"g{len(iterations) + 1}/"
            session.on_message(f"Generation {len(iterations) + 1} of the seed: {seed.id}")
            evaluations.append(self._run_iteration(seed, step_prefix, build=True))
            passed = evaluations[-1].verdict == "verified"
            iterations.append(
                formulas.SpecIteration(seed.ontology_schema.get_fields_by_name(), passed, questions)
            )
            self.result.generations = len(iterations)
            if reason := formulas.find_stop_reason(iterations, session.arguments["generations"]):
                break
            child_seed, questions = generate_next_seed(
                session, step_prefix, seed, evaluations, self.check_runner.files
            )
            is_unchanged = (child_seed.criteria, child_seed.ontology_schema) == (
                seed.criteria,
                seed.ontology_schema,
            )
            if is_unchanged and passed:  # the next generation would be identical
                reason = formulas.CONVERGED
                break
            seed = child_seed
            pin_seed(self.ledger, seed, write_seed(self.ledger.root, seed).path)
        self._set_verdict(evaluations[-1])
        self.result.reason = f"{reason}; {self.result.reason}"
        if reason != formulas.CONVERGED and passed:
            self.result.verdict = "unverified"

    def _get_input_seed(self) -> Seed:
        return Seed.model_validate(self.session.arguments["seed"])

    def _run_iteration(self, seed: Seed, step_prefix: str, *, build: bool) -> Evaluation:
        """Freeze the seed's checks if necessary, build it if `build` is set, and evaluate it."""
        session, evaluation_adapter = self.session, TypeAdapter(Evaluation)
        self.result.seed = seed.id
        stored_seed = self.ledger.seeds.find_seed(seed.id)
        self.result.seed_path = stored_seed.path if stored_seed else None
        if session.load_step(f"{step_prefix}seed"):  # a completed generation whose child seed is stored
            return evaluation_adapter.validate_python(session.load_step(f"{step_prefix}evaluation"))
        other_plans = [
            plan for _, plan in list_branch_plans(self.ledger, self.branch) if plan.seed != seed.id
        ]
        parent_seed = find_pinned_seed(self.ledger, seed.metadata.parent_seed_id)
        check_generator = CheckGenerator(
            session, self.check_runner, self.agent, seed, step_prefix, other_plans
        )
        owner_job_id, plan = load_plan(self.ledger, self.branch, seed.id)
        if plan:  # a plan stored by an earlier version has no constraints
            check_generator.freeze_checks(plan, check_generator.add_constraints(plan), "checks")
        plan = plan or check_generator.create_plan(parent_seed)
        if not plan.base_commit:
            plan.base_commit = self._find_first_base_commit(owner_job_id) or (
                self.check_runner.head if build else None
            )
        if build and owner_job_id != session.job_id:
            plan.reset_attempts()
        job_id = session.job_id if build else owner_job_id or session.job_id

        def save_current_plan() -> None:
            if session.settings.models:  # a plan made without a model lacks the checks that a build needs
                save_plan(self.ledger, self.branch, job_id, plan)

        save_current_plan()
        plan.lateral |= bool(seed.metadata.lateral_role)
        earlier_criteria = _list_earlier_criteria([*other_plans, plan])
        ontology_changed = bool(
            parent_seed
            and parent_seed.ontology_schema.get_fields_by_name() != seed.ontology_schema.get_fields_by_name()
        )
        consensus_requested, is_last_seed = (
            session.arguments["consensus"],
            "generations" not in session.arguments,
        )
        for round_index in range(MAX_REPAIR_ROUNDS + 1):
            if round_index:
                session.on_message(
                    "The evaluator's counterexample reproduces. It is frozen, and goes to the builder."
                )
            if build:
                Builder(check_generator, plan, earlier_criteria).build_plan()
            evaluation = evaluate_plan(
                check_generator,
                plan,
                earlier_criteria,
                consensus=consensus_requested,
                ontology_changed=ontology_changed,
                is_last_seed=is_last_seed,
            )
            for node in plan.roots:
                node.state = (
                    "met" if node.checks and self.check_runner.passes_all(node.checks) else node.state
                )
            save_current_plan()
            if not (build and evaluation.has_new_counterexample):
                break
        verify_experiment(session, evaluation)
        session.save_step(f"{step_prefix}evaluation", evaluation_adapter.dump_python(evaluation))
        self.result.evaluation = evaluation
        return evaluation

    def _find_first_base_commit(self, job_id: int | None) -> str | None:
        """Return the commit that `job_id` started to build on, for a stored plan without `base_commit`."""
        step = self.ledger.jobs.find_first_step("candidate/*", job_id) if job_id else None
        return step[1].get("base") if step else None

    def _set_verdict(self, evaluation: Evaluation) -> None:
        result = self.result
        result.evaluation, result.verdict, result.reason = evaluation, evaluation.verdict, evaluation.reason


def run(folder: Path, seed: str | Path, caller: Caller, *, consensus: bool = False) -> Result:
    """Build what `seed` specifies, and evaluate the result."""
    return _start_job(folder, caller, "run", locate_seed(folder, seed), {"consensus": consensus})


def evaluate(folder: Path, seed: str | Path | None, caller: Caller, *, consensus: bool = False) -> Result:
    """Evaluate the working tree against `seed`, or the latest seed if it is None. No file is changed."""
    return _start_job(
        folder, caller, "evaluate", seed and locate_seed(folder, seed), {"consensus": consensus}
    )


def ralph(
    folder: Path, seed: str | Path | None, caller: Caller, *, generations: int = formulas.MAX_GENERATIONS
) -> Result:
    """Build, evaluate and revise `seed` until it is stable and verified, or a stop condition is met."""
    arguments = {"consensus": False, "generations": generations}
    return _start_job(folder, caller, "ralph", seed and locate_seed(folder, seed), arguments)


def auto(folder: Path, goal: str, caller: Caller, *, context: str = "", consensus: bool = False) -> Result:
    """Run an interview about `goal` with assumed answers, write a grade A seed, and build it."""
    arguments = {"goal": require_text(goal, "goal"), "context": context, "consensus": consensus}
    with open_session(
        folder, caller, "auto", goal, arguments, _find_resumable_job(folder, caller, "auto", arguments)
    ) as job_session:
        return _run_job(job_session, "auto")


def resume(folder: Path, number: int, caller: Caller) -> Result:
    """Continue the unfinished job `number` with its original model, unless `caller.model` is set."""
    job = find_job(folder, number)
    if job.kind not in BUILD_JOB_KINDS:
        raise UsageError(
            f"Job {number} is an interview. Continue it with: ratchet {job.kind} --resume {number}"
        )
    caller = Caller(caller.model or job.model, caller.say, caller.watch)
    with Ledger(find_root(folder)) as ledger:
        arguments = json.loads(ledger.jobs.get_job(number).arguments)
    needs_model = _needs_model(job.kind, arguments)
    with open_session(folder, caller, job.kind, job.goal, {}, number, needs_model=needs_model) as job_session:
        if job_session.branch_ledger.name != job.branch:
            raise UsageError(f"Job {number} belongs to the branch {job.branch}. Switch to it first.")
        return _run_job(job_session, job.kind)


def find_job(directory: Path, job_id: int) -> SpecJob:
    for job in list_unfinished_jobs(find_root(directory)):
        if job.id == job_id:
            return job
    raise UsageError(f"There is no unfinished job {job_id}. `ratchet resume` lists them.")


def _start_job(
    directory: Path, caller: Caller, kind: str, path: Path | str | None, arguments: dict[str, Any]
) -> Result:
    seed, path = (read_seed(Path(path)), path) if path else _find_latest_seed(find_root(directory), kind)
    seed_grade = grade_seed(seed)
    if seed_grade.grade == "C":
        raise UsageError(f"{path} is grade C, and cannot be built. {seed_grade.findings[0]}")
    if ledger := Ledger.open_existing(find_root(directory)):
        with ledger:
            require_unedited(ledger, seed, Path(path))
    arguments = {"seed": seed.to_dict(), "path": str(path), **arguments}
    job_id, needs_model = (
        _find_resumable_job(directory, caller, kind, arguments),
        _needs_model(kind, arguments),
    )
    with open_session(
        directory, caller, kind, seed.goal, arguments, job_id, needs_model=needs_model
    ) as job_session:
        pin_seed(job_session.ledger, seed, Path(path))
        return _run_job(job_session, kind)


def _needs_model(kind: str, arguments: dict[str, Any]) -> bool:
    if kind != "evaluate" or arguments["consensus"]:
        return True
    return not all(criterion.verify_command for criterion in Seed.model_validate(arguments["seed"]).criteria)


def _get_checked_out_branch(root: Path) -> str:
    return Project(root, read_settings(root)).checked_out_branch


def _find_resumable_job(directory: Path, caller: Caller, kind: str, arguments: dict[str, Any]) -> int | None:
    """Return the id of the unfinished job with the same `kind`, `arguments` and branch, or None.

    Repeating a command resumes that job.
    """
    root = find_root(directory)
    if not (ledger := Ledger.open_existing(root)):
        return None
    with ledger:
        jobs = ledger.jobs.list_jobs([kind])
    command = _get_checked_out_branch(root), json.dumps(arguments)
    job = max(
        (job.id for job in jobs if not job.result and (job.branch, job.arguments) == command), default=None
    )
    if job and not find_lock_holder(root):
        caller.say(f"Continuing job {job}, which did not finish.")
    return job


def _find_latest_seed(root: Path, kind: str) -> tuple[Seed, str]:
    """The latest seed of the checked-out branch. `evaluate` falls back to that of any branch."""
    if ledger := Ledger.open_existing(root):
        with ledger:
            plans = ledger.plans.list_plans(branch=_get_checked_out_branch(root))
            if not plans and kind == "evaluate":
                plans = ledger.plans.list_plans()
            if plans and (stored_seed := ledger.seeds.find_seed(plans[-1].seed)):
                return Seed.model_validate_json(stored_seed.body), stored_seed.path
    raise UsageError("No seed has been run on this branch, so name one.")


def _run_job(session: Session, kind: str) -> Result:
    with ExitStack() as stack:
        workflow = Workflow(session, stack, kind)
        result = workflow.result
        try:
            getattr(workflow, kind)()
        except BudgetSpentError as budget_error:
            result.verdict, result.reason, result.resumable = "unverified", str(budget_error), True
        result.commit = result.commit and workflow.check_runner.head
    semantic = result.evaluation.semantic if result.evaluation else None
    drift, seconds = semantic.drift if semantic else None, time.monotonic() - session.start_time
    result.retrospective = compute_retrospective(session.ledger, session.job_id, drift, seconds)
    session.stop_reason, session.stop_kind = f"{result.verdict}: {result.reason}", StopReason(result.verdict)
    if not result.resumable:
        session.finish_job(result, session.stop_reason)
    return result


def _list_earlier_criteria(plans: list[Plan]) -> list[Node]:
    """Return the criteria that `plans[:-1]` met and that no later plan has retired."""
    return [
        node
        for index, plan in enumerate(plans[:-1])
        for node in plan.criteria
        if node.state == "met" and node.checks
        if not any(node.description in later_plan.retires for later_plan in plans[index + 1 :])
    ]
