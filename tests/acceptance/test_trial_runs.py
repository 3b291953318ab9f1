"""The trial and the final comparison, through the real command."""

import json

import pytest

from tests.support.experiments import (
    Experiment,
    is_review_prompt,
    make_improving_model,
    make_models_config,
    make_program,
    make_reply,
)
from tests.support.model_server import ModelServer

VALUE_JUDGE = "def evaluate(candidate, case):\n    return candidate.guess(case.random.random())\n"


def test_trial_level_falls_with_each_trial_against_one_program_across_commits(tmp_path):
    experiment = Experiment(tmp_path)
    experiment.try_files({"solution.py": make_program(-1)})
    experiment.commit_files({"NOTES.md": "A commit that leaves the champion as it is.\n"})
    assert experiment.try_files({"solution.py": make_program(1)})["verdict"] == "better"
    levels = [
        json.loads(row["verdict"])["level"] for row in experiment.execute_sql("SELECT verdict FROM trials")
    ]
    assert levels == [0.01 / 2, 0.01 / 6]


def test_trial_rejects_worse_program_when_declared_exact_judge_varies(tmp_path):
    experiment = Experiment(tmp_path, {"judge/judge.py": VALUE_JUDGE}, judge={"holdout_cases": 1})
    result = experiment.try_files({"solution.py": "def guess(x):\n    return 1 if x < 0.9 else -50\n"})
    assert result["verdict"] == "not_better"
    assert "holdout pairs" in result["reason"] and "strict gain" not in result["reason"]


@pytest.mark.long
def test_evolve_promotes_better_program_when_champion_overfits_public_case(tmp_path):
    judge = "def evaluate(candidate, case):\n    return candidate.guess(case.seed)\n"
    experiment = Experiment(
        tmp_path, {"judge/judge.py": judge, "solution.py": "def guess(x):\n    return x\n"}
    )
    public_seed = int(experiment.run_json("verify")["public_score"])
    experiment.commit_files({"solution.py": f"def guess(x):\n    return 1000 if x == {public_seed} else 1\n"})
    better = make_reply("def guess(x):\n    return 2\n")
    with ModelServer(lambda prompt: "APPROVED" if is_review_prompt(prompt) else better) as server:
        experiment.update_config(models=make_models_config(server))
        status = experiment.run_json("evolve")
    assert [entry["outcome"] for entry in status["history"]] == ["deployed"]
    assert status["final"]["gain"] == {"mean": 1, "margin": 0, "count": 20}
    assert experiment.run_json("replay")["reproduced"]


@pytest.mark.long
def test_run_ends_with_comparison_on_unused_cases_with_and_without_promotion(tmp_path):
    with ModelServer(make_improving_model()) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        before = experiment.run_json("evolve", "--generations", 0)["final"]
        assert before["initial"] == before["champion"] and before["initial"]["margin"] > 0
        assert "the champion scored the same on each case" in experiment.run_cli("status").stdout
        assert "On 20 cases that no trial used: initial program -1" in experiment.run_cli("evolve").stdout
    after = experiment.run_json("status")["final"]
    assert 1 < after["gain"]["mean"] < 2
    assert after["initial"] != before["initial"]


def test_audit_flags_judge_that_seeds_predictable_generator(tmp_path):
    judge = VALUE_JUDGE.replace("case.random", "random.Random(case.seed)")
    experiment = Experiment(tmp_path, {"judge/judge.py": f"import random\n{judge}"})
    report = experiment.run_json("audit", expect=1)
    assert "judge/judge.py:3 seeds a generator" in report["predictable_generators"][0]
