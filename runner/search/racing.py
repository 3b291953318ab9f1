"""Races candidates against a leader on fresh public cases, which selected neither of them.

A few fixed public cases reward luck: the leader's score is the highest of many, so a better program may not reach
it, and a worse one may exceed it. A race stops once its result is clear, so close contenders get the most cases.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from .archive import EXPLORATION_ISLAND, MAIN_ISLAND, Archive
from .island import Island, Program

ENTRANT_COUNT = 3  # for each island, in one generation
CHALLENGE_CASE_COUNT = 16
MIN_CASES_WHEN_BEHIND, MIN_CASES_WHEN_AHEAD, MIN_CASES_WHEN_TIED = 2, 4, 6
LOSS_ERRORS, WIN_ERRORS = 0.5, 3.0  # the deficit and the lead that end a race, in standard errors
MAX_CACHED_SCORES = 5000

# Takes a program, the ID of the leader that the cases are drawn for, and a case's index. None is a failure.
FreshCaseScorer = Callable[[Program, int, int], float | None]


@dataclass(frozen=True)
class RaceResult:
    """`gain` is the entrant's mean lead. It is infinite if only one side failed a case."""

    gain: float
    standard_error: float = 0.0


@dataclass
class _CachedScore:
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_known: bool = False
    score: float | None = None


@dataclass
class Racer:
    """Caches scores, so a leader runs each case once. `map_races` may run races concurrently."""

    score_case: FreshCaseScorer
    map_races: Callable[[Callable[[Program], RaceResult], list[Program]], Iterable[RaceResult]] = map
    _cache: dict[tuple[int, int, int], _CachedScore] = field(default_factory=dict)

    def race_generation(self, archive: Archive, children: Sequence[Program]) -> list[Program]:
        """Return `children` with the corrections that their races give, omitting those that cannot be ranked.

        A new leader of the exploration island also competes on the main island. If it wins there too, it is
        returned once for each island.
        """
        if len(self._cache) > MAX_CACHED_SCORES:
            self._cache.clear()
        main_fitness, exploration_fitness = (island.leader.fitness for island in archive.islands)
        explorers = self._race_island(archive, EXPLORATION_ISLAND, children)
        winners = sorted((c for c in explorers if c.fitness > exploration_fitness), key=lambda c: -c.fitness)
        migrants = {child.id: replace(child, island=MAIN_ISLAND) for child in winners[:1]}
        return explorers + [
            child
            for child in self._race_island(archive, MAIN_ISLAND, [*children, *migrants.values()])
            if child.id not in migrants or child.fitness > main_fitness
        ]

    def is_ahead(self, challenger: Program, champion: Program, min_gain: float = 0.0) -> bool:
        """Return whether `challenger` fails on fewer cases, or leads by more than one standard error."""
        result = self.run_race(challenger, champion, CHALLENGE_CASE_COUNT)
        return result.gain > max(result.standard_error, min_gain)

    def run_race(self, entrant: Program, leader: Program, case_count: int) -> RaceResult:
        """Compare the two programs on at most `case_count` cases."""
        gains: list[float] = []
        result = RaceResult(0.0)
        for index in range(case_count):
            score, leader_score = (self.get_score(program, leader, index) for program in (entrant, leader))
            if score is None and leader_score is None:
                continue
            if score is None or leader_score is None:
                return RaceResult(-math.inf if score is None else math.inf)
            gains.append(score - leader_score)
            if _is_decided(result := _summarize_gains(gains), len(gains)):
                break
        return result

    def get_score(self, program: Program, leader: Program, index: int) -> float | None:
        """Return the score of `program` on the case at `index` of those drawn for `leader`."""
        entry = self._cache.setdefault((program.id, leader.id, index), _CachedScore())
        with entry.lock:
            if not entry.is_known:
                entry.score, entry.is_known = self.score_case(program, leader.id, index), True
            return entry.score

    def _race_island(self, archive: Archive, index: int, children: Sequence[Program]) -> list[Program]:
        """Race the best few of the island's children against its leader. The others rank below that leader."""
        island, case_count = archive.islands[index], archive.get_case_count(index)
        children, leader = [child for child in children if child.island == index], island.leader
        if not case_count:
            return [island.rebase_program(child) for child in children]
        entrants = _select_entrants(island, children)
        results = self.map_races(partial(self.run_race, leader=leader, case_count=case_count), entrants)
        gains = {entrant.id: result.gain for entrant, result in zip(entrants, results, strict=True)}
        raced_children = []
        for child in children:
            public_gain = child.score - leader.score
            gain = gains.get(child.id, -abs(public_gain))
            # Coarse scores often tie, so only a race shows that a child can replace the leader.
            if gain > -math.inf and (child.id in gains or public_gain):
                gain = gain if gain < math.inf else abs(public_gain) or 1.0
                raced_children.append(replace(child, correction=leader.correction + (gain - public_gain)))
        return raced_children


def _select_entrants(island: Island, children: Sequence[Program]) -> list[Program]:
    """Return the best children whose deficit on the public cases is within those cases' noise."""
    leader = island.leader
    member_gains = [
        [score - leader_score for score, leader_score in zip(member.scores, leader.scores, strict=False)]
        for member in island.programs[1:]
    ]
    noise = fmean([max(gains) - min(gains) for gains in member_gains] or [0])
    entrants: dict[tuple[float, ...], Program] = {}  # programs with equal scores are often equivalent
    for child in sorted(children, key=lambda child: -child.score):
        if child.score >= leader.score - noise:
            entrants.setdefault(child.scores, child)
    return [*entrants.values()][:ENTRANT_COUNT]


def _summarize_gains(gains: Sequence[float]) -> RaceResult:
    mean = fmean(gains)
    deviation = math.hypot(*(gain - mean for gain in gains))
    return RaceResult(mean, deviation / math.sqrt(max(len(gains) * (len(gains) - 1), 1)))


def _is_decided(result: RaceResult, case_count: int) -> bool:
    if result.gain < -LOSS_ERRORS * result.standard_error:
        return case_count >= MIN_CASES_WHEN_BEHIND
    if result.gain > WIN_ERRORS * result.standard_error:
        return case_count >= MIN_CASES_WHEN_AHEAD
    return not (result.gain or result.standard_error) and case_count >= MIN_CASES_WHEN_TIED
