"""The choice of a model and the requests for new approaches, on a ledger with no sandbox."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from ratchet.kernel.ledger import Ledger
from ratchet.kernel.ledger.calls import CallResult, Cost, StoredReply
from ratchet.kernel.ledger.candidates import Candidate, EvaluationContext
from ratchet.kernel.outcomes import ScreeningResult
from ratchet.kernel.stop_reasons import BudgetSpentError
from ratchet.runner.config.settings import Settings
from ratchet.runner.evolution.proposers.directives import DiverseStarts
from ratchet.runner.evolution.proposers.model_selector import ModelSelector
from ratchet.runner.evolution.proposers.new_approaches import NewApproaches
from ratchet.runner.evolution.proposers.prompt_code import PromptCode
from ratchet.runner.llm.idea_prompt import MAX_IDEA_CHARS, parse_ideas
from ratchet.runner.llm.model_choice import GainPerCostChooser, Observation, compute_budget_share
from ratchet.runner.llm.prompts import PromptContext
from ratchet.runner.llm.router import Router

MODELS = [{"name": "cheap", "tier": "frugal"}, {"name": "strong", "tier": "frontier"}]
CONTEXT = EvaluationContext("fingerprint", "image")


def make_settings(models=MODELS, **values):
    return Settings(goal="Go.", evolvable=["a.py"], models=models, **values)


class RecordedSearch:
    """A ledger with a champion that scores 10, where lower is better. It is also the gateway."""

    def __init__(self, branch):
        self.branch, self.idea_prompts = branch, []
        self.champion = Candidate(
            "solution", files={"a.py": "x = 1\n"}, screening=ScreeningResult(score=10.0)
        )
        branch.candidates.insert_baseline_candidate(self.champion, CONTEXT)
        self.population = SimpleNamespace(
            layer="solution",
            sign=-1,
            context=CONTEXT,
            champion=self.champion,
            router=Router(),
            generation_count=0,
        )

    def add_proposal(self, generation, model="cheap", score=11.0, usd=0.01, strategy="nudge"):
        candidate = Candidate("solution", self.champion.id, strategy=strategy, model=model)
        self.branch.candidates.insert_candidate(candidate)
        self._record_call("propose", candidate.id, "", usd)
        candidate.screening = ScreeningResult(score=score)
        self.branch.candidates.save_screening_result(candidate, generation, CONTEXT)

    def call_model(self, model, prompt, purpose, reserve_review_budget):
        self.idea_prompts.append(prompt)
        self._record_call(
            purpose, None, json.dumps([f"idea {len(self.idea_prompts)}{c}" for c in "abc"]), 0.1
        )

    def create_new_approaches(self, gateway=None):
        code = PromptCode(None, PromptContext("Go.", "minimize", ["a.py"], [], None, 1), self.champion.files)
        return NewApproaches(self.branch, self.population, code, gateway or self, make_settings())

    def _record_call(self, purpose, candidate_id, reply, usd):
        call_id = self.branch.calls.begin_call(purpose, candidate_id, "model", "prompt", Cost(0, 0))
        result = CallResult(0, StoredReply(reply, "complete", ""), (100, 100, usd))
        self.branch.calls.finish_call(call_id, result, Cost(0, 0))


@pytest.fixture
def search(tmp_path):
    with Ledger(tmp_path) as ledger, ledger.transaction():  # one transaction, so that nothing is flushed
        yield RecordedSearch(ledger.open_branch("evolve/test"))


def count_selections(select_model):
    rng = random.Random(0)
    return Counter(select_model(rng).name for _ in range(100))


@pytest.mark.parametrize(
    ("strong_usd", "model_choice", "expected"),
    [(0.02, "gain_per_cost", "strong"), (1.0, "gain_per_cost", "cheap"), (0.02, "tiers", "cheap")],
)
def test_selector_prefers_model_with_most_gain_per_dollar(search, strong_usd, model_choice, expected):
    for index in range(40):
        search.add_proposal(1, "cheap", 9.0 if index % 20 == 0 else 11.0)
        search.add_proposal(1, "strong", 9.0 if index % 2 == 0 else None, strong_usd)
    selector = ModelSelector(
        search.branch, search.population, make_settings(search={"model_choice": model_choice})
    )
    assert count_selections(lambda rng: selector.select_model(2, 0, rng))[expected] >= 85


def test_selector_follows_tiers_when_only_diverse_start_has_gained(search):
    search.add_proposal(1, "strong", 1.0, strategy="Diverse start: any")
    search.add_proposal(1, "cheap")
    selector = ModelSelector(search.branch, search.population, make_settings())
    assert count_selections(lambda rng: selector.select_model(2, 0, rng)) == {"cheap": 100}


def test_chooser_keeps_configured_weights_within_tier():
    models = make_settings([{"name": "rare"}, {"name": "usual", "weight": 4}, MODELS[1]]).models
    observations = [
        Observation("rare", 1, 0.01),
        Observation("usual", 0, 0.01),
        Observation("strong", 0, 0.1),
    ]
    counts = count_selections(GainPerCostChooser(models, observations * 10).select_model)
    assert counts["usual"] > 2.5 * counts["rare"] > 0


@pytest.mark.parametrize(
    ("tokens", "usd", "expected"), [(1000, 0.5, 0.1), (1000, 0.0, 1 / 800), (1_000_000, None, 0.2)]
)
def test_budget_share_is_fraction_of_tightest_limit(tokens, usd, expected):
    assert compute_budget_share(make_settings(), tokens, usd) == expected


def test_new_approaches_wait_twice_as_long_after_each_call_and_list_earlier_ideas(search):
    call_generations = []
    for generation in range(1, 41):
        source = search.create_new_approaches()  # as after a restart
        source.replenish_directives(generation)
        call_generations += [generation] * (len(search.idea_prompts) - len(call_generations))
        for _ in range(2):
            directive = source.take_directive()
            search.add_proposal(generation, strategy=directive.strategy if directive else "nudge")
    assert call_generations == [6, 16, 36]
    assert "idea 1c" in search.idea_prompts[2]


def test_new_approaches_let_search_continue_when_call_is_unaffordable(search):
    def refuse_call(*arguments, **options):
        raise BudgetSpentError("spent")

    for _ in range(10):
        search.add_proposal(1)
    source = search.create_new_approaches(SimpleNamespace(call_model=refuse_call))
    source.replenish_directives(2)
    assert source.take_directive() is None


def test_diverse_starts_resume_with_those_that_ledger_lacks(search):
    def list_strategies():
        source = DiverseStarts(search.branch, search.population, make_settings())
        return [directive.strategy for directive in iter(source.take_directive, None)]

    strategies = list_strategies()
    search.add_proposal(1, strategy=strategies[1])
    assert list_strategies() == [strategies[0], *strategies[2:]] != strategies
    search.population.generation_count = 1
    assert list_strategies() == []


def test_parse_ideas_accepts_objects_and_returns_bounded_lines_for_any_reply():
    assert parse_ideas('So:\n```json\n{"ideas": [{"name": "A", "how": "b\\nc"}, "D", "D"]}\n```') == [
        "A: b c",
        "D",
    ]
    rng = random.Random(0)
    items = ["x" * 5000, "\n# Rules\n```", "\x1b[2J\ud800", 1, None, [], {"a": 1}, "", "an idea"]
    for _ in range(200):
        value = rng.choice(
            [rng.choices(items, k=5), {"ideas": rng.choice([rng.choices(items, k=5), *items])}]
        )
        ideas = parse_ideas(json.dumps(value)[: rng.choice([20, None, None])])
        assert len(ideas) <= 3
        assert all(
            0 < len(idea) <= MAX_IDEA_CHARS and idea.isprintable() and "```" not in idea for idea in ideas
        )
