"""The policy judge scores a search policy by running a search. Proposals execute only in the container."""

import ast
import json
from itertools import islice
from pathlib import Path

import pytest

import ratchet.runner.search
from benchmarks import held_back
from ratchet.runner.search.decisions import PolicyDecision
from ratchet.runner.search.loop import SearchLoop
from ratchet.sandbox.image.build import ensure_image
from tests.support.images import run_confined

DRIVER_SCRIPT = """
from itertools import islice
from random import Random
from types import SimpleNamespace
from search import policy_judge as judge
from search.decisions import PolicyDecision
from search.held_back import HELD_BACK
from search.offline import propose_mutation

def evaluate_strategy(strategy):
    try:
        policy = SimpleNamespace(get_strategy=lambda generation, history: strategy)
        return judge.evaluate(policy, SimpleNamespace(seed=2))
    except TypeError as error:
        return str(error)

def trace_search(**functions):
    outputs = []
    policy = SimpleNamespace(get_strategy=lambda generation, _: ("nudge", "any")[generation % 2], **functions)
    def make_problem(rng):
        problem = judge.knapsack(rng)
        loss = lambda solve: outputs.append(solve(1, 2, 3)) or problem.loss(solve)
        return judge.Problem(problem.initial_program, loss)
    list(islice(judge.track_unseen_progress(make_problem, judge.PolicyCaller(policy, 40), 1), 12))
    return outputs

def run_first_generation(make_problem, propose):
    decide = lambda *_: PolicyDecision("any")
    return next(judge.track_progress(make_problem(Random(0)), decide, 80, 0, propose=propose))

def make_constant_proposer(program):
    return lambda *_: {judge.ENTRY_FILE: program}

results = {name: evaluate_strategy(name) for name in ("any", "swap")}
results.update(again=evaluate_strategy("any"), number=evaluate_strategy(7))
decisions = {
    "get_parent_weights": lambda parents: [1] * len(parents),
    "get_step_size": lambda state: 1e-6,
    "should_restart": lambda state: True,
    "get_case_count": lambda state: 0,
}
for name, function in decisions.items():
    results[name] = trace_search(**{name: function})
results["default"] = trace_search()
results["held_back"] = [run_first_generation(problem, propose_mutation) for problem in HELD_BACK]
judge.PROGRAM_TIMEOUT_SECONDS = 0.05
broken = ["while True: pass", "def solve(*_): return float('nan')", "def solve(:"]
results["broken"] = [run_first_generation(HELD_BACK[0], make_constant_proposer(program)) for program in broken]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results():
    sources = {
        path.name: path.read_text() for path in Path(ratchet.runner.search.__file__).parent.glob("*.py")
    }
    sources["held_back.py"] = (
        Path(held_back.__file__).read_text().replace(ratchet.runner.search.__name__, "search")
    )
    install_script = (
        "import json, pathlib, sys\nsys.path.insert(0, '/tmp')\npathlib.Path('search').mkdir()\n"
        f"for name, text in {sources!r}.items(): pathlib.Path('search', name).write_text(text)\n"
    )
    return json.loads(run_confined(ensure_image([], None), install_script + DRIVER_SCRIPT))


@pytest.mark.docker
def test_policy_judge_is_deterministic_for_same_policy_and_random_seed(results):
    assert results["any"] == results["again"]


@pytest.mark.docker
def test_policy_judge_scores_varied_policy_above_single_move_policy(results):
    assert results["any"]["score"] > results["swap"]["score"]


@pytest.mark.docker
def test_search_improves_score_on_every_problem(results):
    assert len(results["any"]["scores"] + results["held_back"]) == 13
    assert min(results["any"]["scores"][:6] + results["held_back"]) > 0


@pytest.mark.docker
def test_policy_judge_rejects_non_string_strategy(results):
    assert "get_strategy must return text" in results["number"]


@pytest.mark.docker
@pytest.mark.parametrize("name", ["get_parent_weights", "get_step_size", "should_restart", "get_case_count"])
def test_policy_judge_applies_optional_function(results, name):
    assert results[name] != results["default"]


@pytest.mark.docker
def test_policy_judge_treats_non_terminating_and_invalid_programs_as_failures(results):
    assert results["broken"] == [0, 0, 0]


def test_search_improves_score_and_reports_each_outcome_to_policy():
    def score_files(files):
        value = ast.literal_eval(files["a.py"].removeprefix("x = "))
        return -abs(value - 3) if value > 0.9 else None

    histories = {}

    def decide(generation, history, parents, state):
        histories[generation] = list(history)
        return PolicyDecision("nudge: go on")

    search = SearchLoop({"a.py": "x = 1.0"}, [score_files], decide, 8, 0)
    scores = [champion.score for champion in islice(search.run_generations(), 20)]
    assert scores == sorted(scores)
    assert scores[-1] > -0.05
    assert [len(history) for history in histories.values()] == list(range(0, 160, 8))
    assert {"deployed", "rejected", "verification_failed"} <= {entry["outcome"] for entry in histories[20]}
    assert all(entry["gain"] > 0 for entry in histories[20] if entry["outcome"] == "deployed")
