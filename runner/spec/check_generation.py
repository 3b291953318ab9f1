"""Generates a plan before any code is proposed: the interface, the build order and validated checks."""

import re
import shlex
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from pydantic import BaseModel, Field

from ..common.pluralization import format_count
from .agent import SpecAgent
from .check_runner import TESTS_RAN_PATTERN, CheckRunner
from .plans import Check, Command, Node, Plan
from .prompts import build_prompt, format_file_listing
from .seeds import Criterion, Seed
from .session import Session

CRITERIA_PER_CALL = 8


class CriterionOutline(BaseModel):
    number: int
    needs: list[int] = []
    files: list[str] = Field(default=[], max_length=50)


class PlanOutline(BaseModel):
    interface: str
    criteria: list[CriterionOutline]


class GeneratedCheck(BaseModel):
    name: str
    commands: list[Command] = Field(min_length=1, max_length=30)


class GeneratedChecks(BaseModel):
    checks: dict[str, list[GeneratedCheck]]


class CheckGenerator:
    def __init__(
        self,
        session: Session,
        check_runner: CheckRunner,
        agent: SpecAgent,
        seed: Seed,
        step_prefix: str,
        earlier_plans: Sequence[Plan],
    ) -> None:
        self.session, self.check_runner, self.seed, self.step_prefix = (
            session,
            check_runner,
            seed,
            step_prefix,
        )
        self.agent, self.earlier_plans = agent, earlier_plans
        self.sandbox_description = describe_sandbox(session, check_runner.requirements)

    def get_public_sections(self, plan: Plan) -> dict[str, str]:
        """Return the sections that any build prompt may contain."""
        earlier_interfaces = "\n\n".join(
            dict.fromkeys(other.interface for other in self.earlier_plans if other.interface)
        )
        return {
            "The seed": self.seed.to_public_yaml(),
            "Earlier interfaces": earlier_interfaces,
            "The interface": plan.interface,
        }

    def format_file_listing(self, priority_paths: Sequence[str] = ()) -> str:
        references = [reference.path for reference in self.seed.brownfield_context.context_references]
        task_text = "\n".join([self.seed.goal, *(criterion.description for criterion in self.seed.criteria)])
        return format_file_listing(self.check_runner.files, [*priority_paths, *references], task_text)

    def create_plan(self, parent_seed: Seed | None) -> Plan:
        """Create the seed's plan. A criterion that is identical in `parent_seed` keeps its frozen checks."""
        criteria, plan = self.seed.criteria, Plan(seed=self.seed.id, retires=self.seed.retires)
        parent_plan = next(
            (other for other in self.earlier_plans if parent_seed and other.seed == parent_seed.id), None
        )
        new_nodes = []
        for number, criterion in enumerate(criteria, 1):
            node = Node(number=str(number), description=criterion.description)
            if parent_seed and parent_plan and criterion in parent_seed.criteria:
                parent_node = parent_plan.roots[parent_seed.criteria.index(criterion)]
                node.checks, node.first, node.flaw, node.files = (
                    parent_node.checks,
                    parent_node.first,
                    parent_node.flaw,
                    parent_node.files,
                )
            if not node.checks:
                node.checks, node.flaw = _create_seed_checks(criterion), ""
                new_nodes.append(node)
            plan.nodes.append(node)
        if new_nodes and self.session.settings.models:
            self._generate_outline(plan)
        self.freeze_checks(plan, [*new_nodes, *self.add_constraints(plan, parent_plan)], "checks")
        return plan

    def add_constraints(self, plan: Plan, parent_plan: Plan | None = None) -> list[Node]:
        """Add a node for each constraint that `plan` lacks. Return those that inherit no checks from the parent."""
        parent_nodes = {node.description: node for node in (parent_plan.constraints if parent_plan else ())}
        existing_numbers, new_nodes = {node.number for node in plan.constraints}, []
        for number, text in self.seed.numbered_constraints.items():
            if number in existing_numbers:
                continue
            node = Node(
                number=number,
                description=text,
                needs=[criterion_node.number for criterion_node in plan.criteria],
            )
            if parent_node := parent_nodes.get(text):
                node.checks, node.first, node.flaw = parent_node.checks, parent_node.first, parent_node.flaw
            else:
                new_nodes.append(node)
            plan.nodes.append(node)
        return new_nodes

    def freeze_checks(self, plan: Plan, nodes: Sequence[Node], step: str) -> None:
        """Generate and freeze checks for `nodes`. Without a model, they get only the seed's own commands."""
        if nodes and self.session.settings.models:
            constraint_count = sum(node.is_constraint for node in nodes)
            count_text = format_count(len(nodes) - constraint_count, "criterion", "criteria")
            count_text += f" and {format_count(constraint_count, 'constraint')}" if constraint_count else ""
            self.session.on_message(
                f"Writing checks for {count_text}, and trying them on the code as it stands."
            )
        batches = [
            nodes[start : start + CRITERIA_PER_CALL] for start in range(0, len(nodes), CRITERIA_PER_CALL)
        ]
        self.session.map_concurrently(
            lambda batch: self._freeze_batch(plan, batch, f"{step}/{batch[0].number}"), batches
        )

    def _generate_outline(self, plan: Plan) -> None:
        def find_problem(outline: PlanOutline) -> str | None:
            dependencies_by_number = {
                criterion_outline.number: criterion_outline.needs for criterion_outline in outline.criteria
            }
            numbers = {*range(1, len(plan.nodes) + 1)}
            if dependencies_by_number.keys() != numbers or any(
                {*dependencies} - numbers for dependencies in dependencies_by_number.values()
            ):
                return f"List every criterion from 1 to {len(numbers)}, and no other."
            try:
                TopologicalSorter(dependencies_by_number).prepare()
            except CycleError:
                return "The criteria need each other in a circle."
            return None

        self.session.on_message("Planning the interface and the order of work.")
        commands = [
            f"{number}: {criterion.verify_command}"
            for number, criterion in enumerate(self.seed.criteria, 1)
            if criterion.verify_command
        ]
        sections = self.get_public_sections(plan) | {"The seed's own commands": "\n".join(commands)}
        text = build_prompt(
            "plan", "seed-architect", sections, self.format_file_listing(), sandbox=self.sandbox_description
        )
        step = f"{self.step_prefix}plan"
        outline = self.session.request_json(
            step,
            text,
            PlanOutline,
            validator=find_problem,
            get_first_reply=self.agent.request_plan if self.agent.should_handle_step(step) else None,
        )
        plan.interface = outline.interface
        for criterion_outline in outline.criteria:
            node, artifacts = (
                plan.get_node(str(criterion_outline.number)),
                self.seed.criteria[criterion_outline.number - 1].expected_artifacts,
            )
            node.needs, node.files = (
                [*map(str, criterion_outline.needs)],
                [*dict.fromkeys([*artifacts, *criterion_outline.files])],
            )

    def _freeze_batch(self, plan: Plan, nodes: Sequence[Node], step: str) -> None:
        """An invalid check gets one repair attempt. If it stays invalid, its criterion cannot be verified."""
        errors = self._validate_checks(plan, nodes, self._request_checks(plan, nodes, step, ""))
        if nodes_to_repair := [node for node in nodes if node.number in errors]:
            report = "\n".join(f"{node.label}: {errors[node.number]}" for node in nodes_to_repair)
            errors = self._validate_checks(
                plan, nodes_to_repair, self._request_checks(plan, nodes_to_repair, f"{step}/repair", report)
            )
        self.check_runner.run_checks(
            self.check_runner.files, [check for node in nodes for check in node.checks]
        )
        for node in nodes:
            if node.number in errors:
                node.flaw = "a check was still broken after its repair"
            if node.checks:
                node.first = "already met" if self.check_runner.passes_all(node.checks) else "failed"

    def _request_checks(
        self, plan: Plan, nodes: Sequence[Node], step: str, errors: str
    ) -> dict[str, list[GeneratedCheck]]:
        def find_problem(reply: GeneratedChecks) -> str | None:
            is_incomplete = any(node.number not in reply.checks for node in nodes if not node.is_constraint)
            if is_incomplete or any(len(checks) > 10 for checks in reply.checks.values()):
                return "Give each criterion and constraint to check a list of at most 10 checks."
            return None

        if not self.session.settings.models:
            return {node.number: [] for node in nodes}
        node_lines = [
            f"{node.number} (needs: {', '.join(node.needs) or 'nothing'}): {node.description}"
            for node in nodes
        ]
        sections = self.get_public_sections(plan) | {
            "The criteria and constraints to check": "\n".join(node_lines)
        }
        sections["Your earlier checks were broken; write all of their checks again"] = errors
        template_values = {"sandbox": self.sandbox_description, "number": nodes[0].number}
        file_listing = self.format_file_listing([path for node in nodes for path in node.files])
        text = build_prompt("checks", "", sections, file_listing, **template_values)
        return self.session.request_json(
            self.step_prefix + step, text, GeneratedChecks, validator=find_problem
        ).checks

    def _validate_checks(
        self, plan: Plan, nodes: Sequence[Node], generated_checks: dict[str, list[GeneratedCheck]]
    ) -> dict[str, str]:
        """Assign each node its valid checks.

        Return the errors of invalid generated checks, by node number.
        """
        for node in nodes:
            node.checks = [check for check in node.checks if check.origin == "seed"]
            node.checks += [
                Check(name=generated.name, commands=generated.commands)
                for generated in generated_checks.get(node.number, [])
            ]
        checks = [check for node in nodes for check in node.checks]
        empty_files = self.check_runner.create_empty_files(
            [path for node in (*plan.nodes, *nodes) for path in node.files]
        )
        control_results = {
            check_result.check.hash: check_result
            for check_result in self.check_runner.run_checks(empty_files, checks, validate=True)
        }
        errors = {
            node.number: "the reply has no list for it"
            for node in nodes
            if node.number not in generated_checks
        }
        for node in nodes:
            for check in list(node.checks):
                control_result = control_results[check.hash]
                check.hollow, error = control_result.passed, control_result.invalid_reason
                is_vacuous = check.hollow or not any(command.expected_texts for command in check.commands)
                # Empty files satisfy a prohibition. Its check can fail a constraint, but not verify it.
                if check.origin == "written" and is_vacuous and not (error or node.is_constraint):
                    error = "it tests nothing: a program that does nothing would pass it"
                if error:
                    node.checks.remove(check)
                    if check.origin == "seed":
                        node.flaw = f"its verify_command cannot run: {error}"
                    else:
                        check_json = check.model_dump_json(exclude_defaults=True)
                        errors[node.number] = (
                            f"{errors.get(node.number, '')}\n  {check_json}\n  is broken: {error}"
                        )
        return errors


def describe_sandbox(session: Session, requirements: Sequence[str]) -> str:
    base_image, packages = session.settings.image.base, ", ".join(["pytest", *requirements])
    tools = (
        f"what the Docker image {base_image} holds"
        if base_image
        else "bash and the usual small tools, but no compiler"
    )
    return (
        f"The code runs in a sandbox with no network. It has Python 3 as `python`, with the standard library and "
        f"{packages}, and {tools}. Nothing is installed from the project, and new files are not executable, so "
        "programs are started from the project's folder through an interpreter."
    )


def _create_seed_checks(criterion: Criterion) -> list[Check]:
    """Return the check that `criterion` specifies.

    Its command runs first, since it may create the artifacts.
    """
    commands = []
    if command_line := criterion.verify_command:
        counts_tests = re.search(r"\b(pytest|unittest)\b", command_line) and not re.search(
            r"-qq|[>|]", command_line
        )
        contains = [criterion.output_assertion] if criterion.output_assertion else []
        commands.append(
            Command(
                run=command_line,
                stream="both",
                contains=contains,
                matches=TESTS_RAN_PATTERN if counts_tests else None,
            )
        )
    if criterion.expected_artifacts:
        commands.append(
            Command(run=" && ".join(f"test -e {shlex.quote(path)}" for path in criterion.expected_artifacts))
        )
    return (
        [Check(name="the seed's own command and artifacts", commands=commands, origin="seed")]
        if commands
        else []
    )
