"""The constant tuner. Programs are parsed as literals and never executed."""

import ast
import json
import math

import pytest

from ratchet.runner.evolution.constant_tuner import MAX_ROUNDS, SAMPLE_COUNT, ConstantTuner, TunerState
from ratchet.runner.search.archive import Archive
from ratchet.runner.search.island import Program
from ratchet.runner.search.tunable_constants import MAX_CONSTANTS, TunableConstants


def score_valley(files):
    x, y = ast.literal_eval(files["a.py"].removeprefix("point = "))
    return -math.hypot(20 * (x - y), x + y - 6)


def make_program(program_id, text, score_files=score_valley):
    score = score_files({"a.py": text})
    return Program(program_id, {"a.py": text}, score, (score,), {}, "", 0)


LEADER = make_program(1, "point = [1.0, 1.0]")


@pytest.fixture
def archive():
    archive = Archive()
    archive.set_champion(make_program(0, "point = [0, 0]"))
    archive.add_program(LEADER)
    return archive


def run_generations(tuner, archive, generation_count, score_files=lambda files: [score_valley(files)]):
    rounds = []
    for _ in range(generation_count):
        rounds.append([files for _, files in tuner.propose_samples(archive)])
        tuner.record_scores([(files, score_files(files)) for files in rounds[-1]])
    return rounds


def test_tuner_converges_in_narrow_valley_and_then_stops(archive):
    rounds = run_generations(ConstantTuner(TunerState(), 0, None), archive, MAX_ROUNDS + 2)
    assert max(score_valley(files) for samples in rounds for files in samples) > LEADER.score / 10
    assert rounds[-1] == []


def test_tuner_continues_identically_from_stored_state(archive):
    tuner = ConstantTuner(TunerState(), 0, None)
    run_generations(tuner, archive, 3)
    restored = ConstantTuner(TunerState(**json.loads(json.dumps(vars(tuner.state)))), 0, {1: LEADER}.get)
    expected_rounds = run_generations(tuner, archive, 3)
    assert run_generations(restored, archive, 3) == expected_rounds
    assert len(expected_rounds[0]) == SAMPLE_COUNT


@pytest.mark.parametrize("scores", [[], [1.0]], ids=["failures", "equal scores"])
def test_tuner_stops_after_one_round_when_constants_have_no_usable_effect(archive, scores):
    rounds = run_generations(ConstantTuner(TunerState(), 0, None), archive, 3, lambda _: scores)
    assert [*map(len, rounds)] == [SAMPLE_COUNT, 0, 0]


def test_tuner_starts_after_delay_and_again_for_new_structure(archive):
    tuner = ConstantTuner(TunerState(), 2, None)
    assert [*map(len, run_generations(tuner, archive, 4, lambda _: []))] == [0, 0, SAMPLE_COUNT, 0]
    archive.add_program(make_program(2, "point = [2.0, 2.0]"))
    assert not any(run_generations(tuner, archive, 4))
    archive.add_program(make_program(3, "point = (2.5, 2.5)"))
    assert [*map(len, run_generations(tuner, archive, 3))] == [0, 0, SAMPLE_COUNT]


def test_tunable_constants_exclude_counts_small_integers_and_unchanged_files():
    source = "def f(x, n):\n    for i in range(10):\n        x = x * 0.5 + (n - 1) * 20 + 0.0\n    return x\n"
    constants = TunableConstants.find({"a.py": source, "b.py": "y = 1.5\n"}, {"b.py": "y = 1.5\n"})
    expected_source = source.replace("0.5", "1.0").replace("20", "40.0").replace("+ 0.0", "+ 1.0")
    assert constants.apply_changes([1.0] * 3) == {"a.py": expected_source, "b.py": "y = 1.5\n"}


def test_tunable_constants_are_capped():
    assert len(TunableConstants.find({"a.py": f"x = {[1.5] * 500}"}, {}).sites) == MAX_CONSTANTS
