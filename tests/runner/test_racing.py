"""Races on fresh cases. A program's true score is its ID, and nothing is executed."""

import json
import math
from collections import Counter
from itertools import islice
from random import Random

import pytest

from ratchet.runner.search.archive import EXPLORATION_ISLAND, MAIN_ISLAND, Archive
from ratchet.runner.search.decisions import PolicyDecision
from ratchet.runner.search.island import Program
from ratchet.runner.search.loop import SearchLoop
from ratchet.runner.search.racing import ENTRANT_COUNT, Racer


def make_program(true_score, *public_scores, island=MAIN_ISLAND):
    return Program(true_score, {}, sum(public_scores) / len(public_scores), public_scores, {}, "", island)


def make_racer(case_counts, noise=0.0, failing_ids=()):
    def score_case(program, leader_id, index):
        case_counts[program.id] += 1
        rng = Random(f"{program.id} {leader_id} {index}")
        return None if program.id in failing_ids else program.id + noise * rng.gauss(0, 1)

    return Racer(score_case)


def race_and_add(archive, racer, *children):
    for child in racer.race_generation(archive, children):
        archive.add_program(child)
    return archive.export_state()["islands"]


@pytest.fixture
def archive():
    archive = Archive()
    archive.set_champion(make_program(10, 10, 10))
    archive.add_program(make_program(8, 6, 10))  # it shows that the public cases are noisy
    return archive


def test_race_ranks_unlucky_better_program_above_lucky_worse_one(archive):
    islands = race_and_add(archive, make_racer(Counter()), make_program(9, 15, 15), make_program(11, 9, 9))
    assert islands[MAIN_ISLAND] == [11, 10, 9, 8]


def test_race_ranking_survives_restore(archive):
    race_and_add(archive, make_racer(Counter()), make_program(9, 15, 15), make_program(11, 9, 9))
    state = json.loads(json.dumps(archive.export_state()))
    public_programs = {p.id: make_program(p.id, *p.scores) for p in archive.list_programs()}
    restored = Archive.from_state(state, None, public_programs.get)
    assert [p.fitness for p in restored.islands[MAIN_ISLAND].programs] == [11, 10, 9, 8]


def test_race_spends_most_cases_on_close_contenders():
    case_counts, leader = Counter(), make_program(1000, 0)
    racer = make_racer(case_counts, noise=10)
    for true_score in (0, 2000, *range(1001, 1011)):
        racer.run_race(make_program(true_score, 0), leader, 16)
    assert (case_counts[0], case_counts[2000], case_counts[1000]) == (2, 4, 16)
    assert sum(case_counts[true_score] for true_score in range(1001, 1011)) > 60


def test_race_skips_hopeless_equivalent_and_surplus_children(archive):
    case_counts = Counter()
    children = [
        make_program(1, -50, -50),
        make_program(2, 10, 10),
        *(make_program(n, n, n) for n in range(20, 30)),
    ]
    islands = race_and_add(archive, make_racer(case_counts), *children)
    assert set(case_counts) == {10, *range(30 - ENTRANT_COUNT, 30)}
    assert islands[MAIN_ISLAND][: ENTRANT_COUNT + 1] == [29, 28, 27, 10]


@pytest.mark.parametrize(("true_score", "expected_ids"), [(9, [10, 8]), (11, [11, 10, 8])])
def test_race_decides_between_programs_with_equal_public_scores(archive, true_score, expected_ids):
    assert race_and_add(archive, make_racer(Counter()), make_program(true_score, 10, 10))[0] == expected_ids


def test_race_drops_child_that_fails_fresh_case(archive):
    islands = race_and_add(archive, make_racer(Counter(), failing_ids=[20]), make_program(20, 20, 20))
    assert islands[MAIN_ISLAND] == [10, 8]


def test_race_ranks_child_first_when_only_leader_fails(archive):
    assert race_and_add(archive, make_racer(Counter(), failing_ids=[10]), make_program(9, 9, 9))[0][0] == 9
    assert all(math.isfinite(program.fitness) for program in archive.list_programs())


def test_race_adds_exploration_winner_to_main_island_when_it_wins_there(archive):
    child = make_program(12, 12, 12, island=EXPLORATION_ISLAND)
    assert race_and_add(archive, make_racer(Counter()), child) == [[12, 10, 8], [12, 10]]


def test_race_is_skipped_when_policy_allows_no_cases(archive):
    case_counts, rng = Counter(), Random(0)
    for _ in range(50):
        archive.select_parent(rng, lambda *_: PolicyDecision(case_count=0))
    assert race_and_add(archive, make_racer(case_counts), make_program(9, 15, 15))[MAIN_ISLAND][0] == 9
    assert not case_counts


def test_search_loop_promotes_only_challenger_that_wins_trial():
    def score_files(files):
        return -abs(float(files["a.py"].removeprefix("x = ")) - 3)

    search = SearchLoop(
        {"a.py": "x = 1.0"},
        [score_files] * 2,
        lambda *_: PolicyDecision("nudge"),
        candidate_count=8,
        random_seed=0,
        racer=Racer(lambda program, *_: score_files(program.files)),
        wins_trial=lambda challenger, _: challenger.score > -0.5,
    )
    champions = list(islice(search.run_generations(), 20))
    assert champions[0].id == 0 != champions[-1].id
    assert all(champion.id == 0 or champion.score > -0.5 for champion in champions)
