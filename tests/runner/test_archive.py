"""The archive's retention rules, size bounds and deterministic parent selection."""

import json
from collections import Counter
from random import Random

import pytest

from ratchet.runner.search.archive import EXPLORATION_ISLAND, MAIN_ISLAND, Archive
from ratchet.runner.search.decisions import PolicyDecision
from ratchet.runner.search.island import Island, Program


def make_program(program_id, score, *, scores=None, size=10, island=0, **metrics):
    return Program(program_id, {"a.py": "x" * size}, score, scores or (score,), metrics, "", island)


def make_archive(champion, *others, niche=None):
    archive = Archive(niche)
    archive.set_champion(champion)
    for other in others:
        archive.add_program(other)
    return archive


def get_program_ids(archive):
    return [member.id for member in archive.list_programs()]


def simulate_generations(archive, rng, generation_count, programs_by_id, scale=lambda score: score):
    """Run generations of random children, and return every parent selection."""
    selections = []
    for _ in range(generation_count):
        batch = [archive.select_parent(rng) for _ in range(16)]
        for selection in batch:
            child = make_program(
                len(programs_by_id), scale(rng.random()), size=rng.randrange(100), island=selection.island
            )
            programs_by_id[child.id] = child
            archive.add_program(child)
        archive.end_generation()
        selections += [
            (selection.parent.id, [other.id for other in selection.inspirations], selection.island)
            for selection in batch
        ]
    return selections


def test_archive_stays_bounded_and_retains_champion():
    programs_by_id = {0: make_program(0, -1.0)}
    archive = make_archive(programs_by_id[0])
    simulate_generations(archive, Random(0), 100, programs_by_id)
    assert len(archive.list_programs()) <= 2 * Island.SIZE
    assert len(json.dumps(archive.export_state())) < 1000
    assert 0 in get_program_ids(archive)
    assert archive.list_programs()[0].score == max(entry.score for entry in programs_by_id.values())


def test_archive_behaves_identically_after_restore():
    programs_by_id = {0: make_program(0, 0.5)}
    archive = make_archive(programs_by_id[0])
    simulate_generations(archive, Random(0), 7, programs_by_id)
    restored = Archive.from_state(
        json.loads(json.dumps(archive.export_state())), None, programs_by_id.__getitem__
    )
    assert simulate_generations(restored, Random(1), 9, dict(programs_by_id)) == simulate_generations(
        archive, Random(1), 9, dict(programs_by_id)
    )


def test_parent_selection_is_invariant_to_score_scale_and_sign():
    def simulate_selections(scale):
        initial_program = make_program(0, scale(0.5))
        return simulate_generations(make_archive(initial_program), Random(0), 10, {0: initial_program}, scale)

    assert simulate_selections(lambda score: score) == simulate_selections(lambda score: 1e6 * score - 1e9)


def test_parent_selection_prefers_better_program_until_often_selected():
    archive, rng = make_archive(make_program(0, 1.0), make_program(1, 2.0)), Random(0)
    programs_by_id = {member.id: member for member in archive.list_programs()}

    def get_most_selected_parent(selection_counts):
        state = {**archive.export_state(), "tries": selection_counts}
        selections = [
            Archive.from_state(state, None, programs_by_id.get).select_parent(rng) for _ in range(300)
        ]
        return Counter(
            selection.parent.id for selection in selections if selection.island == MAIN_ISLAND
        ).most_common(1)[0][0]

    assert get_most_selected_parent([]) == 1
    assert get_most_selected_parent([[1, 10_000]]) == 0


def test_exploration_island_is_selected_more_when_champion_stagnates():
    def count_exploration_selections(is_improving):
        archive, rng, count = make_archive(make_program(0, 0.0)), Random(0), 0
        for generation in range(1, 30):
            count += sum(archive.select_parent(rng).island == EXPLORATION_ISLAND for _ in range(16))
            if is_improving:
                archive.set_champion(make_program(generation, float(generation)))
            archive.end_generation()
        return count

    assert (
        count_exploration_selections(is_improving=False)
        > 4 * count_exploration_selections(is_improving=True)
        > 0
    )


def test_archive_retains_best_of_niche_despite_better_programs_elsewhere():
    same_niche_programs = [make_program(number, float(number), memory=1e-6) for number in range(2, 60)]
    archive = make_archive(
        make_program(0, 99.0, memory=1e-6),
        make_program(1, 1.0, memory=5e-6),
        *same_niche_programs,
        niche="memory",
    )
    assert 1 in get_program_ids(archive)
    assert 2 not in get_program_ids(archive)


def test_exploration_island_migrates_best_and_resets_to_initial_program():
    archive, rng = (
        make_archive(make_program(0, 0.0), make_program(1, 5.0, island=EXPLORATION_ISLAND)),
        Random(0),
    )
    assert archive.export_state()["islands"] == [[0], [1, 0]]
    for _ in range(200):
        archive.select_parent(rng)
    archive.end_generation()
    assert archive.export_state()["islands"] == [[1, 0], [0]]


def test_exploration_island_persists_while_improving():
    archive, rng = make_archive(make_program(0, 0.0)), Random(0)
    for number in range(1, 20):
        for _ in range(32):
            archive.select_parent(rng)
        archive.add_program(make_program(number, float(number), island=EXPLORATION_ISLAND))
        archive.end_generation()
    assert archive.export_state()["islands"][MAIN_ISLAND] == [0]


def test_archive_retains_initial_program_despite_shorter_equal_program():
    archive = make_archive(make_program(0, 0.0))
    archive.set_champion(make_program(1, 1.0))
    archive.add_program(make_program(2, 0.0, size=1))
    assert get_program_ids(archive) == [1, 0, 2]


def test_archive_retains_shorter_program_when_scores_are_equal():
    equal_programs = [
        make_program(1, 1.0, size=20),
        make_program(2, 1.0, size=5),
        make_program(3, 1.0, size=30),
    ]
    assert get_program_ids(make_archive(make_program(0, 2.0), *equal_programs)) == [0, 2]


def test_set_champion_does_not_duplicate_existing_member():
    archive = make_archive(make_program(0, 0.0), make_program(1, 1.0))
    archive.set_champion(make_program(1, 1.0))
    assert archive.export_state()["islands"][0] == [1, 0]


def test_archive_admission_prediction_matches_add():
    archive, rng, admitted_count = make_archive(make_program(0, 0.5)), Random(0), 0
    assert not archive.would_enter_archive(make_program(1, float("nan")))
    for number in range(1, 400):
        new_program = make_program(
            number, round(rng.random(), 2), island=number % 2, size=rng.randrange(1, 40)
        )
        is_admission_predicted = archive.would_enter_archive(new_program)
        archive.add_program(new_program)
        assert is_admission_predicted == (new_program in archive.list_programs())
        admitted_count += is_admission_predicted
    assert 24 < admitted_count < 150


def test_cascade_prunes_poor_partial_score_but_not_close_one():
    members = [
        make_program(n, -1.5 - n / 10, scores=(-1.5 - n / 10, -1.3 - n / 10, -1.7 - n / 10)) for n in range(8)
    ]
    archive = make_archive(*members)
    assert archive.should_prune([-4.0], MAIN_ISLAND)
    assert not archive.should_prune([-1.9], MAIN_ISLAND)
    assert not archive.should_prune([], MAIN_ISLAND)
    assert not make_archive(members[0]).should_prune([-4.0], MAIN_ISLAND)


def test_cascade_uses_lower_threshold_on_exploration_island():
    archive = make_archive(make_program(0, -4.0, scores=(-4.0,) * 3))
    for number in (1, 2, 3):
        archive.set_champion(make_program(number, -1.0 / number, scores=(-1.0 / number,) * 3))
    assert archive.should_prune([-3.0], MAIN_ISLAND)
    assert not archive.should_prune([-3.0], EXPLORATION_ISLAND)


def test_cascade_keeps_candidate_when_remaining_cases_can_compensate():
    case_scores = [(1, 1, 0, 0), (1, 0, 0, 0), (1, 0, 1, 0), (1, 0, 0, 1), (0, 1, 0, 0)]
    archive = make_archive(
        *(make_program(n, sum(entry) / 4, scores=entry) for n, entry in enumerate(case_scores))
    )
    assert not archive.should_prune([0], MAIN_ISLAND)
    assert not archive.should_prune([0, 0], MAIN_ISLAND)


def test_archive_retains_and_selects_program_that_leads_one_case():
    generalists = [make_program(n, 5 + n / 100, scores=(5 + n / 100,) * 2) for n in range(30)]
    specialist = make_program(99, 3.0, scores=(-4.0, 10.0))
    archive, rng = make_archive(*generalists[:15], specialist, *generalists[15:]), Random(0)
    assert get_program_ids(archive)[-1] == 99
    assert sum(archive.select_parent(rng).parent.id == 99 for _ in range(600)) >= 3


@pytest.mark.parametrize(("weights", "expected_id"), [([0, 0, 1], 0), ([0, 0, 0], 2)])
def test_parent_selection_follows_policy_weights_or_else_selects_leader(weights, expected_id):
    archive, rng = make_archive(*(make_program(n, float(n)) for n in range(3))), Random(0)
    selections = [
        archive.select_parent(rng, lambda parents, _: PolicyDecision("grow", weights[-len(parents) :]))
        for _ in range(40)
    ]
    assert {(s.parent.id, s.strategy) for s in selections if s.island == MAIN_ISLAND} == {
        (expected_id, "grow")
    }


@pytest.mark.parametrize(
    ("should_restart", "draw_count", "expected_ids"), [(True, 5, [0]), (False, 200, [1, 0])]
)
def test_exploration_island_restarts_only_when_policy_decides(should_restart, draw_count, expected_ids):
    archive = make_archive(make_program(0, 0.0), make_program(1, 5.0, island=EXPLORATION_ISLAND))
    rng = Random(0)
    for _ in range(draw_count):
        archive.select_parent(rng, lambda *_: PolicyDecision(should_restart=should_restart))
    archive.end_generation()
    assert archive.export_state()["islands"][EXPLORATION_ISLAND] == expected_ids


def test_archive_restores_state_without_corrections_and_newer_counters():
    programs_by_id = {n: make_program(n, float(n)) for n in range(2)}
    counts = {"draws": 9, "since_crowning": 4, "since_outpost_gained": 1}
    state = {"islands": [[1, 0], [0]], "seed": 0, "champion": 1, "tries": [[1, 3]], "counts": counts}
    archive = Archive.from_state(state, None, programs_by_id.get)
    assert [program.fitness for program in archive.islands[MAIN_ISLAND].programs] == [1.0, 0.0]


def test_parent_selection_raises_when_archive_is_empty():
    with pytest.raises(ValueError, match="set a champion"):
        Archive(None).select_parent(Random(0))
