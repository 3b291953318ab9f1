"""Plans one proposal without calling a model: its parent, its strategy, its model and its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from ....kernel.file_trees import Files
from ....kernel.ledger.candidates import Candidate
from ....kernel.outcomes import Outcome, ScreeningResult
from ...config.model_config import ModelConfig
from ...llm import prompts
from ...llm.roles import load_role
from ...llm.router import CHARACTERS_PER_TOKEN, compute_complexity
from ...runtime.policy_client import PolicyClient, PolicyError
from ...runtime.task_evaluator import TaskEvaluator
from ...search.archive import ParentSelection
from ...search.decisions import IslandState, ParentSummaries, PolicyDecision
from ...search.moves import parse_move
from ..pareto_front import describe_objectives
from ..population import ArchivePopulation
from .directives import Directive, DirectiveSource
from .model_selector import ModelSelector
from .prompt_code import PromptCode

# While the initial program is alone, there is nothing to combine it with, and it rarely needs only new constants.
MOVES_NEEDING_ARCHIVE = ("blend", "crossover", "nudge")
MOVES_CHANGING_RESULTS = ("nudge", "blend", "grow")  # a speedup must keep every result
MAX_STRATEGY_DRAWS = 8
DIRECTED_STRATEGY = "rewrite: Carry out the assignment below."  # what the search policy gets with a directive


@dataclass
class ProposalRequest:
    candidate: Candidate
    parent_files: Files
    prompt: str = ""
    model: ModelConfig | None = None  # None where the search policy failed, so there is nothing to send
    generation: int = 0  # the one that was open when it was planned


@dataclass
class ProposalPlanner:
    population: ArchivePopulation
    policy: PolicyClient
    code: PromptCode
    model_selector: ModelSelector
    directive_sources: Sequence[DirectiveSource] = ()

    @property
    def layer(self) -> str:
        return self.population.layer

    def plan_proposal(self, generation: int, rng: Random, style: prompts.PromptStyle) -> ProposalRequest:
        directive = next(filter(None, (source.take_directive() for source in self.directive_sources)), None)
        selection = self.population.select_champion()
        request = ProposalRequest(
            Candidate(self.layer, selection.parent.id), selection.parent.files, generation=generation
        )
        candidate = request.candidate
        try:
            if directive:
                candidate.strategy = directive.strategy
            else:
                selection = self.population.select_parent(rng, partial(self._get_decision, generation, rng))
                candidate.parent, candidate.island = selection.parent.id, selection.island
                candidate.strategy, candidate.role = selection.strategy, self.population.role
                request.parent_files = selection.parent.files
            shown_files = self.code.select_files(selection.parent.files, rng, style.max_files_chars)
            request.prompt = self._build_prompt(candidate, selection, shown_files, directive, rng, style)
        except PolicyError as error:
            candidate.screening = ScreeningResult(Outcome.GENERATION_FAILED, str(error))
            return request
        complexity = compute_complexity(
            len(request.prompt) // CHARACTERS_PER_TOKEN, len(shown_files), depth=0
        )
        request.model = (directive and directive.model) or self.model_selector.select_model(
            generation, complexity, rng
        )
        candidate.model = request.model.name
        return request

    def replenish_directives(self, generation: int) -> None:
        """This may call a model, and does not use the search policy."""
        for source in self.directive_sources:
            source.replenish_directives(generation)

    def _build_prompt(
        self,
        candidate: Candidate,
        selection: ParentSelection,
        shown_files: Files,
        directive: Directive | None,
        rng: Random,
        style: prompts.PromptStyle,
    ) -> str:
        parent, sign = selection.parent, self.population.sign
        strategy = DIRECTED_STRATEGY if directive else candidate.strategy
        return prompts.frame_improvement_prompt(
            self.code.context,
            self.policy.build_improvement_prompt(shown_files, strategy, rng.getrandbits(32)),
            score=sign * parent.score,
            feedback=parent.feedback,
            metrics=parent.metrics,
            inspirations=[(sign * other.score, other.files) for other in selection.inspirations],
            parent=parent.files,
            shown_files=shown_files,
            profile_text=self.code.format_profile(),
            case_failures=self.population.list_case_failures() if self.code.context.is_speedup else (),
            advice=load_role(candidate.role) if candidate.role else "",
            assignment=directive.strategy if directive else "",
            style=style,
        )

    def _get_decision(
        self, generation: int, rng: Random, parents: ParentSummaries, state: IslandState
    ) -> PolicyDecision:
        """Draw again if the strategy refers to programs that the prompt will not show, or cannot be a speedup."""
        excluded_moves = (
            *(() if len(parents) > 1 else MOVES_NEEDING_ARCHIVE),
            *(MOVES_CHANGING_RESULTS if self.code.context.is_speedup else ()),
        )
        for _ in range(MAX_STRATEGY_DRAWS):
            decision = self.policy.get_decision(generation, rng.getrandbits(32), parents, state)
            if parse_move(decision.strategy) not in excluded_moves:
                break
        return decision


def build_prompt_context(task_evaluator: TaskEvaluator) -> prompts.PromptContext:
    task, experiment = task_evaluator.task, task_evaluator.task.experiment
    return prompts.PromptContext(
        experiment.goal + describe_objectives(experiment.judge.list_objectives()),
        experiment.judge.direction,
        task_evaluator.layer.editable_paths,
        list(task_evaluator.gates.baseline.signatures or ()),
        task.imports,
        experiment.limits.seconds,
        experiment.judge.is_speedup or task.judge_uses_timing,
        experiment.judge.is_speedup,
        experiment.requirements,
    )
