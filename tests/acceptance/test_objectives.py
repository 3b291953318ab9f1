"""A run with `judge.objectives`, from the prompts to the harvest of a point that was never promoted."""

import pytest

import ratchet
from tests.support.experiments import Experiment, is_review_prompt, make_models_config, make_reply
from tests.support.model_server import ModelServer

JUDGE = """
def evaluate(candidate, case):
    accuracy, cost = candidate.guess(case.random.random())
    return {"accuracy": accuracy, "cost": cost}
"""
OBJECTIVES = {"accuracy": "maximize", "cost": "minimize"}


def make_solution(accuracy, cost):
    return f"def guess(x):\n    return {accuracy}, {cost}\n"


def create_experiment(directory, **config):
    files = {"judge/judge.py": JUDGE, "solution.py": make_solution(5, 10)}
    return Experiment(directory, files, judge={"objectives": OBJECTIVES}, **config)


def test_evolve_promotes_dominating_candidate_and_keeps_trade_off_for_harvest(tmp_path):
    replies = iter(make_reply(make_solution(*values)) for values in [(1, 2), (5, 8), (4, 9)])
    prompts = []

    def respond(prompt):
        prompts.append(prompt)
        return "APPROVED" if is_review_prompt(prompt) else next(replies)

    with ModelServer(respond) as server:
        search = {"candidates": 3, "model_calls": 1}
        experiment = create_experiment(tmp_path, models=make_models_config(server), search=search)
        experiment.run_git("branch", "main")
        output = experiment.run_cli("evolve").stdout
    assert "better in cost, and no worse in any objective" in output
    assert "cost from 10 ± 0 to 8 ± 0, gain 2 ± 0" in output
    assert all("maximize accuracy; minimize cost" in prompt for prompt in prompts)
    champion, trade_off = (front := ratchet.status(experiment.root).front).points
    assert (champion, champion.metrics, champion.trial) == (
        front.champion,
        {"accuracy": 5, "cost": 8},
        "better",
    )
    assert (trade_off.metrics, trade_off.trial) == ({"accuracy": 1, "cost": 2}, None)
    report = ratchet.markdown(ratchet.report(experiment.root).stories)
    assert "| accuracy 1, cost 2 | had no trial |" in report
    assert "- Gain in cost: 2 ± 0" in report
    with pytest.raises(ratchet.UsageError, match="not on the Pareto front"):
        ratchet.harvest(experiment.root, candidate=1)
    harvest = ratchet.harvest(experiment.root, candidate=trade_off.candidate)
    assert experiment.run_git("show", f"{harvest.branch}:solution.py") == make_solution(1, 2).strip()
    assert "It had no trial." in experiment.run_git("log", "-1", harvest.branch)
    assert harvest.final.objectives["accuracy"].gain.mean == -4


@pytest.mark.long
def test_submit_holds_trial_when_objective_trails_only_on_public_case(tmp_path):
    experiment = create_experiment(tmp_path)
    outcomes = []
    # The public case's input is fixed, so the second cost is higher there, and equal on every other case.
    public_input = ratchet.attempt(
        experiment.root, {"solution.py": make_solution("x", 10)}, trial=False
    ).public_score
    for solution in (make_solution(9, 11), make_solution(6, f"11 if x == {public_input!r} else 10")):
        result = ratchet.submit(experiment.root, {"solution.py": solution})
        outcomes.append((result.outcome, result.trial, result.objectives))
    assert outcomes == [("rejected", False, OBJECTIVES), ("deployed", True, OBJECTIVES)]
    assert ratchet.replay(experiment.root).reproduced


@pytest.mark.long
def test_try_fails_candidate_when_objective_is_not_finite(tmp_path):
    result = ratchet.attempt(
        create_experiment(tmp_path).root, {"solution.py": make_solution(9, "float('nan')")}
    )
    assert (result.failed_at, "the objective cost must be a finite number" in result.reason) == (
        "score",
        True,
    )
