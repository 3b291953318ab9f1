"""When the search stalls, one call to the strongest model suggests different algorithms, which become directives.

All state is in the ledger. A call's purpose names the champion that it was made for.
"""

import threading

from ....kernel.ledger import BranchLedger
from ....kernel.ledger.proposals import ProposalResult
from ....kernel.stop_reasons import BudgetSpentError
from ...config.settings import Settings
from ...llm.gateway import ModelGateway
from ...llm.idea_prompt import IDEA_COUNT, build_ideas_prompt, parse_ideas
from ...llm.providers.base import ModelError, ModelRefusedError
from ...llm.router import get_strongest_model
from ..population import ArchivePopulation
from .directives import START_INSTRUCTIONS, START_PREFIX, Directive, DirectiveQueue
from .prompt_code import PromptCode

IDEA_PREFIX = "New approach: "
STALL_LENGTH = 10  # proposals without a promotion; each further call for one champion waits twice as long
PROPOSALS_PER_IDEA = 2
MAX_LISTED_APPROACHES, MAX_LISTED_CHANGES = 24, 20


class NewApproaches(DirectiveQueue):
    def __init__(
        self,
        branch: BranchLedger,
        population: ArchivePopulation,
        code: PromptCode,
        gateway: ModelGateway,
        settings: Settings,
    ) -> None:
        super().__init__(branch, population)
        self._code, self._gateway, self._settings = code, gateway, settings
        self._purpose = f"ideas:{population.champion.id}"
        self._seen_ideas: set[str] = set()
        self._checked_generation = self._failure_count = 0
        self._call_lock = threading.Lock()
        self._load_ideas()

    def replenish_directives(self, generation: int) -> None:
        if not self._call_lock.acquire(blocking=False):
            return
        try:
            if generation > self._checked_generation:
                self._checked_generation = generation
                if self._is_call_due(generation, self._load_ideas()):
                    self._request_ideas()
                    self._load_ideas()
        finally:
            self._call_lock.release()

    def _load_ideas(self) -> int:
        """Enqueue the recorded ideas that are new to this process, and return the number of calls."""
        replies = self._branch.proposals.list_replies(self._purpose)
        ideas = [idea for reply in replies for idea in parse_ideas(reply) if idea not in self._seen_ideas]
        self._seen_ideas.update(ideas)
        self._enqueue_directives([Directive(IDEA_PREFIX + idea) for idea in ideas], PROPOSALS_PER_IDEA)
        return len(replies)

    def _is_call_due(self, generation: int, call_count: int) -> bool:
        population, search = self._population, self._settings.search
        if self._waiting or (search.generations - generation) * search.candidates < IDEA_COUNT:
            return False
        strategies = {IDEA_PREFIX + idea for idea in self._seen_ideas}
        results = self._list_results(PROPOSALS_PER_IDEA * len(strategies), IDEA_PREFIX)
        if strategies - {result.strategy for result in results}:  # the next call needs their outcomes
            return False
        stalled_count = self._branch.proposals.count_results_since(
            population.layer, population.context.fingerprint, population.champion.id
        )
        return stalled_count >= STALL_LENGTH * ((2 << call_count + self._failure_count) - 1)

    def _request_ideas(self) -> None:
        champion, model = self._population.champion, get_strongest_model(self._settings.models)
        assert champion.screening
        approaches = [
            *self._list_results(len(START_INSTRUCTIONS), START_PREFIX),
            *self._list_results(MAX_LISTED_APPROACHES, IDEA_PREFIX),
        ]
        changes = [result for result in self._list_results(MAX_LISTED_CHANGES) if result not in approaches]
        prompt = build_ideas_prompt(
            self._code.context,
            self._code.select_files(champion.files or {}),
            self._code.format_profile(),
            champion.screening,
            [*approaches, *changes],
        )
        try:
            self._gateway.call_model(
                model, prompt, self._purpose, reserve_review_budget=self._settings.review
            )
        except ModelRefusedError:
            raise
        except (BudgetSpentError, ModelError):  # a cheaper model may still be affordable and available
            self._failure_count += 1

    def _list_results(self, limit: int, strategy_prefix: str = "") -> list[ProposalResult]:
        population = self._population
        return self._branch.proposals.list_results(
            population.layer, population.context.fingerprint, limit, strategy_prefix
        )
