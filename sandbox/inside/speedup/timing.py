"""Turns the measured turns of one case into the two programs' net times."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from .batches import BatchResult

# A net time below either of these is within the noise of the transport, so it counts as that much.
MIN_TRANSPORT_FRACTION, MIN_TURN_SECONDS = 0.08, 40e-6


class BatchTimes(NamedTuple):
    """Seconds for one batch. Only the reference's own process is trusted to say how it spent its turn."""

    reference_turn: float
    candidate_turn: float
    reference_call: float = 0.0  # the part of the reference's turn inside the target
    excess_transport: float = (
        0.0  # what the reference spent on a snapshot that is larger than the candidate's
    )
    # Where the reference changes its arguments, they are results, and a candidate could change them lazily.
    reference_arguments_turn: float = 0.0
    candidate_arguments_turn: float = 0.0
    # A candidate could start its work as soon as it has the inputs.
    reference_delivery_turn: float = 0.0
    candidate_delivery_turn: float = 0.0

    @classmethod
    def from_results(
        cls, reference: BatchResult, candidate: BatchResult, are_arguments_results: bool
    ) -> BatchTimes:
        size_ratio = min(len(candidate.outcomes) / len(reference.outcomes), 1)
        return cls(
            reference.call_usage.charged_seconds,
            candidate.call_usage.charged_seconds,
            reference.call_seconds,
            reference.snapshot_seconds * (1 - size_ratio),
            *(
                result.arguments_usage.charged_seconds * are_arguments_results
                for result in (reference, candidate)
            ),
            *(result.delivery_usage.charged_seconds for result in (reference, candidate)),
        )


@dataclass
class Timing:
    """Each round repeats the same batches in new processes. Noise only adds time, so each minimum counts."""

    rounds: list[list[BatchTimes]] = field(default_factory=list)
    excess_transport_seconds: float = 0.0  # for valid results that are cheaper to send than the reference's

    @property
    def totals(self) -> BatchTimes:
        minimums = [map(min, zip(*repeats, strict=True)) for repeats in zip(*self.rounds, strict=True)]
        return BatchTimes(*map(math.fsum, zip(*minimums, strict=True)))

    @property
    def transport_seconds(self) -> float:
        """The cost of returning the results."""
        totals = self.totals
        excess_seconds = totals.excess_transport + self.excess_transport_seconds
        return max(totals.reference_turn - totals.reference_call - excess_seconds, 0)

    @property
    def reference_seconds(self) -> float:
        return max(self.totals.reference_call, self._min_seconds)

    @property
    def candidate_seconds(self) -> float:
        totals = self.totals
        deferred_seconds = max(totals.candidate_arguments_turn - totals.reference_arguments_turn, 0)
        # A faster delivery is credited only as far as that cancels the noise of a turn.
        early_seconds = max(
            totals.candidate_delivery_turn - totals.reference_delivery_turn, -self._noise_seconds
        )
        call_seconds = max(totals.candidate_turn - self.transport_seconds, self._min_seconds)
        return max(early_seconds + call_seconds + deferred_seconds, self._min_seconds)

    @property
    def _min_seconds(self) -> float:
        return max(MIN_TRANSPORT_FRACTION * self.transport_seconds, self._noise_seconds)

    @property
    def _noise_seconds(self) -> float:
        return MIN_TURN_SECONDS * (sum(batch.reference_call > 0 for batch in self.rounds[0]) or 1)
