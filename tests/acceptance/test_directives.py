"""Diverse starts and new approaches, in one run that is killed after it has paid for its ideas."""

import itertools
import json
from collections import Counter

import pytest

from tests.support.crash_injection import CrashPoint, make_crashing_command
from tests.support.experiments import Experiment, make_models_config, make_program, make_reply
from tests.support.model_server import ModelServer

pytestmark = pytest.mark.docker

IDEAS = ["Use a table.", "Use a series.", "Use bisection."]
AFTER_IDEAS = CrashPoint(
    "after", "ratchet.runner.evolution.proposers.new_approaches.NewApproaches._request_ideas"
)


@pytest.fixture(scope="module")
def stalled_run(tmp_path_factory):
    directory, factors = tmp_path_factory.mktemp("stalled_run"), itertools.count(-1, -1)

    def answer(prompt):
        return (
            json.dumps({"ideas": IDEAS}) if '{"ideas"' in prompt else make_reply(make_program(next(factors)))
        )

    with ModelServer(answer) as server:
        models = [
            *make_models_config(server, name="openai/cheap", tier="frugal"),
            *make_models_config(server, name="openai/strong", tier="frontier"),
        ]
        experiment = Experiment(directory, models=models, search={"candidates": 10, "model_calls": 1})
        command = make_crashing_command(AFTER_IDEAS, directory / "crashed")
        experiment.run_cli("evolve", "--generations", 3, command=command, expect=None)
        assert (directory / "crashed").exists()
        experiment.run_cli("evolve", "--generations", 3)
    experiment.calls = experiment.execute_sql(
        "SELECT purpose, calls.model, strategy, text AS prompt FROM calls JOIN texts ON hash = prompt "
        "LEFT JOIN candidates ON candidates.id = candidate ORDER BY calls.id"
    )
    return experiment


def test_first_proposals_are_different_assignments_for_strongest_model(stalled_run):
    starts, others = stalled_run.calls[:2], stalled_run.calls[2:10]
    assert len({call["strategy"] for call in starts}) == 2
    assert all(f"# Your assignment\n\n{call['strategy']}" in call["prompt"] for call in starts)
    assert {call["model"] for call in starts} == {"openai/strong"}
    assert {call["model"] for call in others} == {"openai/cheap"}
    assert not any(
        "assignment" in call["prompt"] or "other good programs" in call["prompt"] for call in others
    )


def test_stall_buys_ideas_once_and_each_goes_into_two_proposals_across_kill(stalled_run):
    [ideas_call] = [call for call in stalled_run.calls if call["purpose"].startswith("ideas:")]
    assert (stalled_run.calls.index(ideas_call), ideas_call["model"]) == (10, "openai/strong")
    for part in ("return 0 * x", stalled_run.calls[0]["strategy"], "a new version. Result: public score -"):
        assert part in ideas_call["prompt"]
    used_ideas = Counter(idea for call in stalled_run.calls for idea in IDEAS if idea in call["prompt"])
    assert used_ideas == dict.fromkeys(IDEAS, 2)


@pytest.mark.long
def test_replay_reproduces_generation_with_new_approaches(stalled_run):
    assert stalled_run.run_json("replay", 2)["reproduced"]
