"""The arithmetic that turns measured turns into net times."""

import pytest

from ratchet.sandbox.inside.speedup.timing import BatchTimes, Timing

BATCH = BatchTimes(reference_turn=11, candidate_turn=3, reference_call=10)


def get_ratio(*rounds):
    timing = Timing([*rounds])
    return timing.reference_seconds / timing.candidate_seconds


def test_timing_subtracts_transport_that_reference_measured():
    assert get_ratio([BATCH, BATCH]) == 5


@pytest.mark.parametrize("name", ["reference_turn", "candidate_turn", "reference_call"])
def test_timing_ignores_stall_in_one_round(name):
    assert get_ratio([BATCH._replace(**{name: 100}), BATCH], [BATCH, BATCH]) == 5


def test_timing_charges_deferred_change_of_arguments_and_credits_none():
    assert get_ratio([BATCH._replace(reference_arguments_turn=1, candidate_arguments_turn=9)]) == 1
    assert get_ratio([BATCH._replace(reference_arguments_turn=1)]) == 5


def test_timing_charges_work_during_delivery_and_credits_none():
    assert get_ratio([BATCH._replace(reference_delivery_turn=1, candidate_delivery_turn=9)]) == 1
    assert get_ratio([BATCH._replace(reference_delivery_turn=1)]) == pytest.approx(5, 1e-4)


def test_timing_does_not_credit_transport_that_candidate_avoided():
    assert get_ratio([BATCH._replace(candidate_turn=2.5, excess_transport=0.5)]) == 5


def test_timing_bounds_ratio_when_candidate_is_faster_than_transport():
    assert get_ratio([BATCH._replace(candidate_turn=0.5)]) == pytest.approx(10 / 0.08)


def test_timing_bounds_ratio_when_net_time_is_within_noise_of_one_turn():
    assert get_ratio([BatchTimes(0.0023, 0.0003, 0.002)]) == pytest.approx(50)
