"""Builds a plan: schedules its criteria, selects each attempt's model and role, and records outcomes."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from random import Random

from ...kernel.ledger.candidates import Candidate
from ...kernel.names import SPEC_LAYER
from ...kernel.stop_reasons import BudgetSpentError
from ..common.diff import format_diff
from ..evolution.state_file import write_state
from ..llm.providers.base import ModelError
from ..llm.router import CHARACTERS_PER_TOKEN, Router, compute_complexity
from ..search.stagnation import detect_stagnation, select_lateral_role
from .attempts import EDIT_CONFLICT_REASON, TOO_BIG_REASON, BuildAttempt, screen_attempt
from .check_generation import CheckGenerator
from .commit_attempt import commit_attempt
from .plans import MAX_RETRIES, Check, Node, Plan, save_plan
from .prompts import EDIT_FORMAT, build_prompt, read_task_template
from .proposals import Proposal, read_proposal
from .replanning import replan_node
from .session import start_background_task


class Builder:
    def __init__(self, check_generator: CheckGenerator, plan: Plan, earlier_criteria: Sequence[Node]) -> None:
        self.check_generator, self.plan, self._earlier_criteria = check_generator, plan, earlier_criteria
        self.session, self.check_runner = check_generator.session, check_generator.check_runner
        self.router = Router(**self.session.load_step("router") or {})
        self._pending_attempts: dict[str, Future[BuildAttempt]] = {}  # by node number, oldest first

    def build_plan(self) -> None:
        """Build all open nodes. Replies are applied in request order, so their timing cannot change a run."""
        self._refresh_root_states()
        try:
            while self._start_ready_nodes():
                self._commit_oldest_attempt()
        except (ModelError, BudgetSpentError):
            wait(self._pending_attempts.values())  # so that billed model calls are recorded
            raise
        write_state(self.session.branch_ledger)

    def _start_ready_nodes(self) -> bool:
        """Request an attempt for each ready node. Return whether any request is pending."""
        while nodes := self._select_ready_nodes():
            self._save_and_report_plan()
            for node in nodes:
                if node.failures > MAX_RETRIES:
                    replan_node(self.check_generator, self.plan, node)
                    self._save_and_report_plan()
                else:
                    self._pending_attempts[node.number] = self._request_attempt(node)
        self._save_and_report_plan()
        return bool(self._pending_attempts)

    def _commit_oldest_attempt(self) -> None:
        number = next(iter(self._pending_attempts))
        check_runner, required_checks = (
            self.check_runner,
            self._list_required_checks(self.plan.get_node(number)),
        )
        with check_runner.run_in_background(check_runner.files, required_checks):
            attempt = self._pending_attempts.pop(number).result()
        result = screen_attempt(
            check_runner,
            attempt,
            required_checks,
            "".join(self.check_generator.get_public_sections(self.plan).values()),
        )
        is_met = commit_attempt(
            self.session, check_runner, attempt, result, partial(self._record_outcome, attempt, result.reason)
        )
        node = attempt.node
        self.session.on_message(f"{node.label}, attempt {node.attempts}: {'it ' * is_met}{result.reason}")
        self.session.on_plan_change(self.plan)

    def _refresh_root_states(self) -> None:
        """Rerun the root nodes' checks, since the user may have committed after the plan was saved."""
        for node in self.plan.roots:
            if node.checks and node.state in ("open", "met"):
                node.state = "met" if self.check_runner.passes_all(node.checks) else "open"

    def _select_ready_nodes(self) -> list[Node]:
        """Return the open nodes whose dependencies are met and that share no file.

        A node with a failed or blocked dependency is marked as blocked.
        """
        plan, previous_states = self.plan, None
        pending_nodes = [*map(plan.get_node, self._pending_attempts)]
        while previous_states != (previous_states := [node.state for node in plan.nodes]):
            ready_nodes: list[Node] = []
            for node in plan.nodes:
                dependency_states = {plan.get_node(number).state for number in node.needs}
                child_states = {child.state for child in plan.get_children(node.number)}
                if node.state == "split" and not child_states & {"open", "split"}:
                    node.state, node.failures = "open", MAX_RETRIES  # one attempt to integrate its children
                if node.state != "open" or node.number in self._pending_attempts:
                    continue
                if node.is_constraint and not node.checks:  # only the evaluator can judge it
                    node.state = "met"
                elif dependency_states & {"failed", "blocked"}:
                    node.state = "blocked"
                elif dependency_states <= {"met"} and not any(
                    _may_share_files(node, other) for other in pending_nodes + ready_nodes
                ):
                    if node.checks and self.check_runner.passes_all(node.checks):
                        node.state = "met"
                    else:
                        ready_nodes.append(node)
        return ready_nodes[: self.session.settings.search.max_concurrent_calls - len(pending_nodes)]

    def _list_required_checks(self, node: Node) -> list[Check]:
        """Return the checks that an attempt at `node` must not break.

        A child node's checks apply only to its siblings.
        """
        met_nodes = [n for n in self.plan.nodes if n.state == "met" and n.parent in ("", node.parent)]
        frozen_checks = [check for other in (*self._earlier_criteria, *met_nodes) for check in other.checks]
        return frozen_checks + self.check_runner.get_project_checks(self.check_runner.files)

    def _request_attempt(self, node: Node) -> Future[BuildAttempt]:
        session, role = self.session, self.plan.get_root(node).role
        step_prefix = f"{self.check_generator.step_prefix}build/{node.number}"
        step = f"{step_prefix}/{node.attempts + 1}"
        previous_attempt = self._format_attempt(f"{step_prefix}/{node.attempts}") if node.feedback else None
        agent = self.check_generator.agent
        uses_agent = agent.should_handle_step(step)
        sections = self.check_generator.get_public_sections(self.plan) | {
            "The criteria so far": "\n".join(self.plan.format_lines()),
            "The criterion to meet now": f"{node.number} {node.description}",
            "Counterexamples to it, which correct code passes": "\n".join(
                f"{check.name}: {check.format_commands()}" for check in node.counterexamples
            ),
            "Your last attempt, none of which was kept": previous_attempt or "",
            "Why it was not kept": "" if previous_attempt is None else node.feedback,
        }
        template_values = {
            "files": ", ".join(node.files) or "any",
            "sandbox": self.check_generator.sandbox_description,
            "edits": read_task_template("build_tools") if uses_agent else EDIT_FORMAT,
        }
        prompt_text = build_prompt(
            "build", role, sections, self.check_generator.format_file_listing(node.files), **template_values
        )
        difficulty = compute_complexity(len(prompt_text) // CHARACTERS_PER_TOKEN, len(node.files), node.depth)
        model = self.router.select_model(session.settings.models, difficulty, Random(step))
        if not (session.find_reply(step) or session.find_transcript(step)):
            session.save_step(step, {"base": self.check_runner.head, "model": model.name})
        request = session.load_step(step)
        strategy = f"{node.label[0].lower()}{node.label[1:]}: {node.description}"
        candidate = Candidate(SPEC_LAYER, strategy=strategy, role=role, model=request["model"])
        base_files = self.check_runner.read_files_at(request["base"])

        def request_proposal() -> BuildAttempt:
            if uses_agent:
                proposal = agent.request_change(step, prompt_text, model, base_files)
            else:
                proposal = Proposal(session.get_reply(step, prompt_text, model))
            return BuildAttempt(node, step, candidate, request["base"], proposal)

        return start_background_task(request_proposal)

    def _format_attempt(self, step: str) -> str | None:
        """Return the reply of `step` or the diff that its tools made, or None if this job has no such step."""
        if not (proposal := read_proposal(self.session.branch_ledger, self.session.job_id, step)):
            return None
        if not (changes := proposal.file_changes):
            return proposal.reply.text
        base_files = self.check_runner.read_files_at(self.session.load_step(step)["base"])
        return format_diff(
            {path: base_files[path] for path in changes if path in base_files},
            {path: text for path, text in changes.items() if text is not None},
        )

    def _record_outcome(self, attempt: BuildAttempt, reason: str, is_met: bool) -> None:
        node, root, own_results = attempt.node, self.plan.get_root(attempt.node), attempt.own_check_results
        node.attempts += 1
        self.plan.lateral |= bool(attempt.candidate.role)
        node.feedback = "" if is_met else reason
        node.transcript = "\n".join(
            check_result.transcript for check_result in own_results if not check_result.passed
        )
        if is_met:
            node.state, root.role = "met", ""
        elif reason != EDIT_CONFLICT_REASON:
            node.failures = MAX_RETRIES + 1 if reason == TOO_BIG_REASON else node.failures + 1
            root.results.append(reason)
            root.scores.append(
                sum(check_result.passed for check_result in own_results) / max(len(own_results), 1)
            )
            root.role = select_lateral_role(detect_stagnation(root.results, root.scores), root.role)
        if reason != EDIT_CONFLICT_REASON:
            self.router.record_result(is_met)
            self.session.save_step("router", vars(self.router))
        self._save_plan()

    def _save_plan(self) -> None:
        save_plan(self.session.ledger, self.session.branch_ledger.name, self.session.job_id, self.plan)

    def _save_and_report_plan(self) -> None:
        self._save_plan()
        self.session.on_plan_change(self.plan)


def _may_share_files(node: Node, other: Node) -> bool:
    return not (node.files and other.files) or bool({*node.files} & {*other.files})
