"""What every view shows for `judge.unit: speedup`. The judge computes its ratios, so no test depends on a clock."""

import json

import pytest

import ratchet
from tests.support.experiments import (
    Experiment,
    is_review_prompt,
    make_models_config,
    make_program,
    make_reply,
)
from tests.support.model_server import ModelServer

pytestmark = pytest.mark.docker

FAILING_INPUT = "x" * 400 + " end of the input"
# The public ratios are 1 and 4 times the program's factor, and the hidden ones are 3 times it.
JUDGE = f"""
def evaluate(candidate, case):
    if (factor := candidate.guess(1)) < 0:
        raise ValueError("wrong for {FAILING_INPUT}")
    return factor * float(case.path.read_text())
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three generations: a wrong candidate, a promotion, and a slower candidate."""
    factors, prompts = iter([-1, 2, 0.25]), []

    def reply(prompt):
        prompts.append(prompt)
        return "APPROVED" if is_review_prompt(prompt) else make_reply(make_program(next(factors, 0.25)))

    files = {
        "solution.py": make_program(1),
        "judge/judge.py": JUDGE,
        "judge/public/a": "1",
        "judge/public/b": "4",
    }
    files |= {f"judge/holdout/{index}": str(3 + index / 1e6) for index in range(15)}
    with ModelServer(reply) as server:
        experiment = Experiment(tmp_path_factory.mktemp("views"), files, models=make_models_config(server))
        experiment.config["judge"] = {
            "unit": "speedup",
            "public_dir": "judge/public",
            "holdout_dir": "judge/holdout",
        }
        experiment.update_config(search={"generations": 3, "proposer": "single"})
        return experiment, experiment.run_cli("evolve").stdout, prompts


def test_evolve_prints_ratios_in_progress_rejection_and_commit(run):
    experiment, output, _ = run
    assert "The champion is 2.00x faster." in output
    assert "2.00x faster than the champion" in output
    assert "the best public score, 2.00x slower," in output or "dropped after" in output
    assert "solution is 4.00x faster, from 2.00x faster" in experiment.run_git("log", "--format=%s")


def test_status_speedup_comes_from_holdout_only_in_full_view(run):
    root = run[0].root
    assert ratchet.status(root).speedup.ratio == pytest.approx(6, rel=1e-4)
    assert ratchet.status(root, holdout=False).speedup.ratio == pytest.approx(4)


def test_show_and_report_give_geometric_means_and_no_logarithm(run):
    experiment = run[0]
    assert ratchet.show_generation(experiment.root, 2).best.trial.evidence.gain == pytest.approx(2)
    text = ratchet.markdown(ratchet.report(experiment.root).stories)
    assert "Speedup: 6.00x faster" in text
    assert "| 4.00x faster (95%:" in text
    assert "Gain" not in text
    ratchet.report(experiment.root, table := experiment.temp / "rows.jsonl")
    assert [
        gain for line in table.read_text().splitlines() if (gain := json.loads(line)["holdout_gain"])
    ] == [pytest.approx(2)]


def test_prompt_quotes_whole_failing_input_and_ratio(run):
    assert FAILING_INPUT in run[2][-1]
    assert "x faster than the initial program" in run[2][-1]


@pytest.mark.long
def test_try_speedup_comes_from_trial_only_with_evidence(run):
    result = ratchet.attempt(run[0].root, {"solution.py": make_program(5)})
    assert result.speedup.ratio == pytest.approx(15, rel=1e-4)
    assert result.remove_evidence().speedup.ratio == pytest.approx(10)


@pytest.mark.long
def test_replay_compares_speedups_only_with_tolerance(run):
    for tolerance, expected in ((None, {None}), (0.1, {None, True})):
        result = ratchet.replay(run[0].root, 2, tolerance=tolerance)
        assert result.reproduced
        assert {check.same_score for check in result.checks} == expected
