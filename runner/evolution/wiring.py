"""Assembles the generation loop, with its layers: the solution, the search policy and the prompts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

from ...kernel.ledger import BranchLedger
from ..llm.gateway import ModelGateway
from ..llm.router import get_strongest_model
from ..runtime.experiment_runtime import ExperimentRuntime
from ..runtime.layer_staging import POLICY_LAYER, PROMPTS_LAYER, SOLUTION_LAYER
from ..runtime.policy_client import PolicyClient
from ..runtime.task_evaluator import TaskEvaluator
from .constant_tuner import OFFLINE_DELAY, SAMPLE_COUNT
from .evaluator import SandboxEvaluator
from .event_sinks import EventBroadcaster, TrialContainerPrestarter
from .layer_providers import (
    ConditionalLayerProvider,
    ExhaustedLayerProvider,
    PaidLayerProvider,
)
from .loop import GenerationLoop
from .pareto_search import ParetoEvaluator, ParetoPopulation
from .population import ArchivePopulation
from .promoter import Promoter
from .prompt_evaluation import CachedPromptResponder, PromptLayerGateway
from .proposers.agent.author import AgentAuthor, should_use_agent
from .proposers.agent.tool_lanes import ToolLanes
from .proposers.directives import DirectiveSource, DiverseStarts
from .proposers.model import ProposalRequester
from .proposers.model_selector import ModelSelector
from .proposers.new_approaches import NewApproaches
from .proposers.offline import OfflineProposer
from .proposers.planner import ProposalPlanner, build_prompt_context
from .proposers.prompt_code import PromptCode
from .proposers.queue import ProposalQueue
from .proposers.sequential import SequentialProposer
from .proposers.single_reply import SingleReplyAuthor
from .proposers.submission import PendingSubmission, SubmissionProposer
from .proposers.tuning import TuningProposer
from .protocols import EventSink, Layer, Proposer, Reviewer
from .recorder import GenerationRecorder
from .review import ModelReviewer, ReviewerChain, UnmeasuredChangeReviewer
from .scheduler import LayerProvider, Scheduler, SelfImprovementBudget
from .screener import Screener
from .stop_condition import StopCondition

MAX_PROMPT_CANDIDATES = 2  # in one generation


@dataclass
class LoopBuilder:
    runtime: ExperimentRuntime
    branch: BranchLedger
    run_id: int
    random_seed: int
    deadline: float  # by time.monotonic
    observer: EventSink
    hand_over: Callable[[int], None]
    submission: PendingSubmission | None = None  # if set, it replaces every other source of candidates

    def __post_init__(self) -> None:
        self._settings = settings = self.runtime.settings
        self._self_improvement_budget = SelfImprovementBudget(
            self.branch, settings.search.generations, POLICY_LAYER
        )
        self._events = EventBroadcaster([self.observer])
        self._tool_lanes = ToolLanes(self.runtime.primary.lanes)
        self._gateway = ModelGateway(
            self.branch, settings.budget, settings.search.retries, self.runtime.hidden_paths
        )

    def build_loop(self) -> GenerationLoop:
        runtime, branch, search, events = self.runtime, self.branch, self._settings.search, self._events
        policy_files = runtime.policy_client.files  # which the launcher or the handshake has just validated
        scheduler = Scheduler(
            branch,
            self._create_providers(),
            lambda layer: runtime.policy_client.set_policy(policy_files, layer.population.history),
        )
        allow_edits = bool(self.submission and self.submission.is_checkout)
        stop_condition = StopCondition(
            runtime.repo, branch, search, self.deadline, not self._settings.models, allow_edits
        )
        events.sinks.extend(
            [stop_condition, TrialContainerPrestarter(runtime.primary.holdout, search.generations)]
        )

        def pause_and_hand_over(generation: int) -> None:
            for layer in scheduler.built_layers:
                layer.proposer.pause_requests()
            with self._tool_lanes.pause_calls():
                self.hand_over(generation)
                self._tool_lanes.close()

        return GenerationLoop(
            stop_condition,
            scheduler,
            GenerationRecorder(branch, self.run_id),
            Screener(branch, runtime.primary.lanes.lane_count, events),
            Promoter(runtime.repo, branch, pause_and_hand_over, events, allow_edits),
            events,
        )

    def _create_providers(self) -> list[LayerProvider]:
        if submission := self.submission:
            build_layer = partial(self._build_submission_layer, submission)
            return [LayerProvider(submission.program.evaluator.task.layer, build_layer)]
        return [*self._create_prompt_providers(), *self._create_policy_providers(), self._primary_provider]

    @cached_property
    def _primary_provider(self) -> LayerProvider:
        """The solution, or the search policy where nothing else is evolvable."""
        task_evaluator = self.runtime.primary
        build_layer = (
            self._build_queued_layer
            if self._settings.models
            else partial(self._build_offline_layer, task_evaluator)
        )
        if any(map(task_evaluator.is_path_evaluated, task_evaluator.task.files)):
            return LayerProvider(task_evaluator.task.layer, build_layer)
        message = "only the prompts are evolvable, and that takes a model and a budget"
        return ExhaustedLayerProvider(task_evaluator.task.layer, build_layer, message)

    def _create_policy_providers(self) -> list[LayerProvider]:
        """Beside a solution, the search policy evolves without a model, and so for free."""
        if self.runtime.primary is self.runtime.policy or not self.runtime.owns_policy:
            return []
        build_layer = partial(self._build_offline_layer, self.runtime.policy)
        return [ConditionalLayerProvider(POLICY_LAYER, build_layer, self._may_self_improve, self._events)]

    def _create_prompt_providers(self) -> list[LayerProvider]:
        """The prompts take turns with the search policy, for as long as their budget lasts."""
        if not ((task_evaluator := self.runtime.prompts) and self._settings.models):
            return []
        gateway = PromptLayerGateway(self.branch, self.runtime, self.deadline, PROMPTS_LAYER)
        task_evaluator.gates.respond_to_judge = CachedPromptResponder(
            self.branch, gateway.request_measurement, self._settings.search.max_concurrent_calls
        )
        candidate_count = min(self._settings.search.candidates, MAX_PROMPT_CANDIDATES)
        is_only_layer = isinstance(self._primary_provider, ExhaustedLayerProvider)

        def begin_turn() -> bool:
            if not is_only_layer:
                if not (
                    self._may_self_improve(backs_off=False)
                    and self.branch.generations.find_last_layer(SOLUTION_LAYER) == POLICY_LAYER
                ):
                    return False
                proposer = self._primary_provider.get_layer().proposer
                proposer.drain_requests()  # so that its reservations do not count against the prompts
                proposer.raise_if_stopped(has_candidates=True)
            return True

        build_layer = partial(self._build_sequential_layer, task_evaluator, gateway, candidate_count)
        require_budget = partial(gateway.require_generation_budget, candidate_count)
        return [
            PaidLayerProvider(
                PROMPTS_LAYER, build_layer, begin_turn, self._events, require_budget, is_only_layer
            )
        ]

    @property
    def _tunes_constants(self) -> bool:
        """A speedup must keep its results, which other constants would change."""
        return self._settings.search.tune_constants and not self._settings.judge.is_speedup

    def _may_self_improve(self, backs_off: bool = True) -> bool:
        settings = self._settings
        return self.runtime.primary is self.runtime.policy or (
            settings.self_improve and self._self_improvement_budget.has_time(backs_off)
        )

    def _build_offline_layer(self, task_evaluator: TaskEvaluator) -> Layer:
        population, candidate_count = (
            self._restore_population(task_evaluator),
            self._settings.search.candidates,
        )
        if self._tunes_constants and candidate_count >= 2 * SAMPLE_COUNT:
            population.enable_tuning(OFFLINE_DELAY)
        proposer = OfflineProposer(
            self.branch, population, self.runtime.policy_client, self.random_seed, candidate_count
        )
        return self._assemble_layer(task_evaluator, population, proposer, [])

    def _build_queued_layer(self) -> Layer:
        task_evaluator, population = self.runtime.primary, self._restore_population(self.runtime.primary)
        requester = self._create_requester(task_evaluator, population, self._gateway)
        requester.planner.directive_sources = self._create_directive_sources(
            population, requester.planner.code
        )
        requester.agent = AgentAuthor(
            task_evaluator, self._tool_lanes, self.branch, self._gateway, self._settings, self.deadline
        )
        if should_use_agent(self._settings, population.champion.files or {}):
            requester.author = requester.agent
        queue = ProposalQueue(
            self.branch, requester, self._settings.search, self.random_seed, self.deadline, self._events
        )
        reviewers = self._create_model_reviewers(
            task_evaluator, population, self._gateway, queue.acquire_call_slot
        )
        if self._tunes_constants:
            population.enable_tuning(delay=0)
        proposer = TuningProposer(self.branch, population, queue)
        return self._assemble_layer(task_evaluator, population, proposer, reviewers)

    def _build_sequential_layer(
        self, task_evaluator: TaskEvaluator, gateway: ModelGateway, candidate_count: int
    ) -> Layer:
        population = self._restore_population(task_evaluator)
        requester = self._create_requester(task_evaluator, population, gateway)
        author = SingleReplyAuthor(task_evaluator, self.branch, gateway, self._settings.review)
        proposer = SequentialProposer(self.branch, requester, author, self.random_seed, candidate_count)
        reviewers = self._create_model_reviewers(task_evaluator, population, gateway, nullcontext)
        return self._assemble_layer(task_evaluator, population, proposer, reviewers)

    def _create_requester(
        self, task_evaluator: TaskEvaluator, population: ArchivePopulation, gateway: ModelGateway
    ) -> ProposalRequester:
        code = PromptCode(
            task_evaluator, build_prompt_context(task_evaluator), population.champion.files or {}
        )
        model_selector = ModelSelector(self.branch, population, self._settings)
        planner = ProposalPlanner(population, self.runtime.policy_client, code, model_selector)
        author = SingleReplyAuthor(task_evaluator, self.branch, gateway, self._settings.review)
        return ProposalRequester(self.branch, planner, author, gateway)

    def _create_directive_sources(
        self, population: ArchivePopulation, code: PromptCode
    ) -> list[DirectiveSource]:
        settings, sources = self._settings, list[DirectiveSource]()
        if settings.search.diverse_starts:
            sources.append(DiverseStarts(self.branch, population, settings))
        if settings.search.new_approaches:
            sources.append(NewApproaches(self.branch, population, code, self._gateway, settings))
        return sources

    def _build_submission_layer(self, submission: PendingSubmission) -> Layer:
        task_evaluator = submission.program.evaluator
        population = self._restore_population(task_evaluator)
        proposer = SubmissionProposer(self.branch, population, submission)
        reviewers = self._create_model_reviewers(task_evaluator, population, self._gateway, nullcontext)
        return self._assemble_layer(task_evaluator, population, proposer, reviewers)

    def _restore_population(self, task_evaluator: TaskEvaluator) -> ArchivePopulation:
        niche = self._settings.search.niche if task_evaluator is self.runtime.primary else None
        population_type = (
            ParetoPopulation if task_evaluator.task.experiment.judge.objectives else ArchivePopulation
        )
        return population_type(
            task_evaluator, self.branch, niche, str(self.branch.state.get_state().champion_commit)
        )

    def _create_model_reviewers(
        self,
        task_evaluator: TaskEvaluator,
        population: ArchivePopulation,
        gateway: ModelGateway,
        acquire_call_slot: Callable[[], AbstractContextManager[None]],
    ) -> list[Reviewer]:
        if not (self._settings.review and self._settings.models):
            return []
        context, model, policy = (
            build_prompt_context(task_evaluator),
            get_strongest_model(self._settings.models),
            self.runtime.policy_client,
        )
        return [ModelReviewer(self.branch, population, context, model, gateway, policy, acquire_call_slot)]

    def _assemble_layer(
        self,
        task_evaluator: TaskEvaluator,
        population: ArchivePopulation,
        proposer: Proposer,
        reviewers: list[Reviewer],
    ) -> Layer:
        if functions := task_evaluator.layer.unmeasured_functions:
            reviewers = [
                UnmeasuredChangeReviewer(population, PolicyClient(task_evaluator.lanes), functions),
                *reviewers,
            ]
        evaluator_type = ParetoEvaluator if isinstance(population, ParetoPopulation) else SandboxEvaluator
        evaluator = evaluator_type(task_evaluator, self.branch, population, self._tool_lanes.pause_calls)
        task, reviewer = task_evaluator.task, ReviewerChain(reviewers)
        return Layer(task.layer, proposer, population, evaluator, reviewer, task.experiment.judge.is_speedup)
