"""Tuning, races and the policy's optional functions, in real runs."""

import pytest

from tests.support.experiments import (
    Experiment,
    is_review_prompt,
    make_models_config,
    make_program,
    make_reply,
)
from tests.support.model_server import ModelServer

POLICY = {
    "policies/strategy.py": """
        def get_strategy(generation, history):
            return "nudge: MINE"
        def get_step_size(state):
            return state["stalled"] / 8 + state["is_exploring"]
        def get_parent_weights(parents):
            return [parent["rank"] for parent in parents]
    """,
    "policies/prompts.py": """
        def build_improvement_prompt(files, strategy, history):
            return strategy
        def build_review_prompt(original, modified, strategy):
            return strategy
    """,
}


def run_with_model(tmp_path, programs, files, **search):
    replies = map(make_reply, programs)
    with ModelServer(lambda prompt: "APPROVED" if is_review_prompt(prompt) else next(replies)) as server:
        experiment = Experiment(tmp_path, files, models=make_models_config(server), search=search)
        status = experiment.run_json("evolve", "--seed", 1)
    return experiment, status


@pytest.fixture(scope="module")
def tuned_run(tmp_path_factory):
    programs = [make_program(50.0), make_program(-1)]
    return run_with_model(
        tmp_path_factory.mktemp("tuned"), programs, POLICY, generations=2, tune_constants=True
    )


def test_tuner_improves_model_program_without_model_calls(tuned_run):
    experiment, status = tuned_run
    assert [entry["outcome"] for entry in status["history"]] == ["deployed"] * 2
    assert 50 < float((experiment.root / "solution.py").read_text().split()[3]) < 150
    assert len(experiment.execute_sql("SELECT 1 FROM candidates WHERE strategy LIKE 'tune:%'")) == 8
    assert len(experiment.execute_sql("SELECT 1 FROM calls WHERE purpose = 'propose'")) == 2


def test_policy_step_size_reaches_strategy(tuned_run):
    [first, _] = tuned_run[0].execute_sql(
        "SELECT strategy FROM candidates WHERE strategy LIKE 'nudge%' ORDER BY id"
    )
    assert first["strategy"] in ("nudge 0.12: MINE", "nudge 1.1: MINE")


@pytest.mark.long
def test_race_selects_better_candidate_over_one_that_fits_public_case(tmp_path):
    judge = """
        def evaluate(candidate, case):
            return {"score": candidate.guess(case.random.random()), "feedback": "drawn"}
    """
    experiment, _ = run_with_model(tmp_path / "probe", [make_program(1)], {"judge/judge.py": judge})
    [probe] = experiment.execute_sql("SELECT score FROM candidates WHERE stage = 'screened'")
    overfitted = f"def guess(x):\n    return 100 if x == {probe['score']!r} else -1\n"
    programs = [overfitted, make_program(1), overfitted.replace("100", "200"), make_program(-1)]
    experiment, status = run_with_model(
        tmp_path / "race", programs, {"judge/judge.py": judge}, candidates=2, generations=2, model_calls=1
    )
    assert [entry["outcome"] for entry in status["history"]] == ["deployed", "rejected"]
    assert (status["trials"], (experiment.root / "solution.py").read_text()) == (1, make_program(1))
