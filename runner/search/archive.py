"""The archive of programs, and parent selection.

There are two islands. The main island holds the champion and refines it. The exploration island restarts from
the initial program whenever it stagnates, and its best program then migrates to the main island. The longer
the champion is unchanged, the more parents are selected from the exploration island, since the main island
may be at a local optimum.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from random import Random
from typing import Any, Self

from .decisions import DecideFunction, IslandState, ParentSummaries, PolicyDecision
from .island import Island, Program, compute_leads

MAIN_ISLAND, EXPLORATION_ISLAND = 0, 1


@dataclass(frozen=True)
class ParentSelection:
    """The parent, inspirations and strategy of one candidate, and the island that it will be added to."""

    parent: Program
    inspirations: tuple[Program, ...]
    island: int
    strategy: str = ""


@dataclass
class _Counts:
    """Selection counters and pending decisions. The field names are keys of the stored archive state."""

    draws: int = 0
    since_crowning: int = 0
    since_outpost_gained: int = 0  # selections from the exploration island since its last improvement
    since_main_gained: int = 0
    since_restart: int = 0  # selections from the exploration island
    is_restart_due: bool = False
    case_counts: list[int | None] = field(default_factory=lambda: [None, None])  # the policy's, by island


class Archive:
    """The constants from RANK_DECAY on apply only where the search policy makes no decision."""

    MAX_EXPLORATION_FRACTION = 0.6
    EXPLORATION_RAMP = 100  # selections without a new champion, at which half of that fraction is reached
    MIGRANT_COUNT = 1
    RANK_DECAY = 0.25  # a program's weight relative to the next better one
    LEAD_WEIGHT = 0.3  # added to the weight of a program that is the best on every public case
    SELECTION_HALF_LIFE = 64.0  # the selection count that halves a program's weight
    EXPLORATION_STAGNATION_LIMIT = 64  # selections without a new leader
    FRESH_CASE_COUNTS = (16, 4)  # the maximum in one race, by island

    def __init__(self, niche: str | None = None) -> None:
        # The exploration island restarts too often to use a program that is worse than the initial one.
        self.islands = (Island(niche, keeps_regressions=True), Island(niche, keeps_regressions=False))
        self.initial_program: Program | None = None
        self._champion: Program | None = None
        self._selection_counts: dict[int, int] = {}
        self._counts = _Counts()

    def set_champion(self, program: Program) -> None:
        """Add the new champion, which is never evicted while it is the champion.

        The first champion is the initial program.
        """
        main_island = self.islands[MAIN_ISLAND]
        is_first = self.initial_program is None
        self._set_protected_programs(self.initial_program or program, program)
        main_island.insert_program(
            main_island.find_program(program.id) or main_island.rebase_program(program)
        )
        if is_first or program.island == EXPLORATION_ISLAND:  # its lineage continues on the main island
            self._restart_exploration()
        self._counts.since_crowning = 0

    def add_program(self, program: Program) -> None:
        """Add `program` to its island, if it qualifies."""
        island, counts = self.islands[program.island], self._counts
        if all(program.fitness > other.fitness for other in island.programs):
            if program.island == EXPLORATION_ISLAND:
                counts.since_outpost_gained, counts.is_restart_due = 0, False
            else:
                counts.since_main_gained = 0
        island.insert_program(program)

    def end_generation(self) -> None:
        """If a restart is due, migrate the exploration island's best programs and restart it."""
        if self._counts.is_restart_due:
            self._restart_exploration()
        self._selection_counts = {
            p.id: self._selection_counts[p.id] for p in self.list_programs() if p.id in self._selection_counts
        }

    def select_parent(self, rng: Random, decide: DecideFunction | None = None) -> ParentSelection:
        """Select an island, and then a parent on it. `decide` calls the search policy."""
        if self._champion is None:
            raise ValueError("set a champion before selecting a parent from the archive")
        index = self._select_island(rng)
        programs, (parents, state) = self.islands[index].programs, self.describe_island(index)
        decision = decide(parents, state) if decide else PolicyDecision()
        self._counts.case_counts[index] = decision.case_count
        if index == EXPLORATION_ISLAND:
            is_stagnant = state["stalled"] >= self.EXPLORATION_STAGNATION_LIMIT
            self._counts.is_restart_due = (
                is_stagnant if decision.should_restart is None else decision.should_restart
            )
        weights = decision.parent_weights or [
            (self.RANK_DECAY ** summary["rank"] + self.LEAD_WEIGHT * summary["lead"])
            / (1 + summary["children"] / self.SELECTION_HALF_LIFE)
            for summary in parents
        ]
        parent = rng.choices(programs, weights)[0] if any(weights) else programs[0]
        self._selection_counts[parent.id] = self._selection_counts.get(parent.id, 0) + 1
        others = [program for program in programs if program.id != parent.id]
        # One inspiration is from the top three, and the other is from the whole island.
        inspirations = [
            others.pop(rng.randrange(min(len(others), rank_limit)))
            for rank_limit in (3, Island.SIZE)
            if others
        ]
        return ParentSelection(parent, tuple(inspirations), index, decision.strategy)

    def describe_island(self, index: int) -> tuple[ParentSummaries, IslandState]:
        """Return the `parents` and `state` arguments of the search policy's optional functions."""
        programs, counts, is_exploring = (
            self.islands[index].programs,
            self._counts,
            index == EXPLORATION_ISLAND,
        )
        parents = [
            {"rank": rank, "lead": lead, "children": self._selection_counts.get(program.id, 0)}
            for rank, (program, lead) in enumerate(zip(programs, compute_leads(programs), strict=True))
        ]
        return parents, {
            "is_exploring": is_exploring,
            "candidates": counts.since_restart if is_exploring else counts.draws,
            "stalled": counts.since_outpost_gained if is_exploring else counts.since_main_gained,
        }

    def get_case_count(self, index: int) -> int:
        """Return the maximum number of fresh cases in a race on the island at `index`."""
        case_count = self._counts.case_counts[index]
        return self.FRESH_CASE_COUNTS[index] if case_count is None else case_count

    def would_enter_archive(self, program: Program) -> bool:
        """Return whether its island would keep `program` for its public scores."""
        island = self.islands[program.island]
        programs = island.preview_insertion(island.rebase_program(program))
        return any(member.id == program.id for member in programs)

    def should_prune(self, first_scores: Sequence[float], island: int) -> bool:
        """Return whether a candidate with `first_scores` can neither beat the champion nor be a good parent."""
        champion, case_count, partial_sum = self._champion, len(first_scores), sum(first_scores)
        if champion is None or not 0 < case_count < len(champion.scores):
            return False
        known_scores = [p.scores for p in self.list_programs() if len(p.scores) == len(champion.scores)]
        if len({sum(scores) for scores in known_scores}) < 2:  # the score variance is still unknown
            return False
        # Bound each remaining case by the best score on any case plus the range of the champion's scores.
        max_case_score = max(map(max, known_scores)) + max(champion.scores) - min(champion.scores)
        if partial_sum + max_case_score * (len(champion.scores) - case_count) >= sum(champion.scores):
            return False
        best_programs = self.islands[island].programs[:3]
        return all(partial_sum < sum(program.scores[:case_count]) for program in best_programs)

    def list_programs(self) -> list[Program]:
        """Return the distinct programs of both islands, by descending public score."""
        unique = {program.id: program for island in self.islands for program in island.programs}
        return sorted(unique.values(), key=lambda program: -program.score)

    def export_state(self) -> dict[str, Any]:
        """Return the IDs and counters that `from_state` needs, as JSON data."""
        return {
            "islands": [[program.id for program in island.programs] for island in self.islands],
            "corrections": [[program.correction for program in island.programs] for island in self.islands],
            "seed": self.initial_program and self.initial_program.id,
            "champion": self._champion and self._champion.id,
            "tries": [list(pair) for pair in sorted(self._selection_counts.items())],
            "counts": asdict(self._counts),
        }

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], niche: str | None, load_program: Callable[[int], Program]
    ) -> Self:
        """Rebuild an archive from its `export_state()`."""
        archive = cls(niche)
        corrections = state.get("corrections") or [[0.0] * len(ids) for ids in state["islands"]]
        for island, ids, values in zip(archive.islands, state["islands"], corrections, strict=True):
            island.programs = [
                replace(load_program(program_id), correction=correction)
                for program_id, correction in zip(ids, values, strict=True)
            ]
        if state["champion"] is not None:
            archive._set_protected_programs(load_program(state["seed"]), load_program(state["champion"]))
        archive._selection_counts = dict(state["tries"])
        archive._counts = _Counts(**state["counts"])
        return archive

    def _set_protected_programs(self, initial_program: Program, champion: Program) -> None:
        self.initial_program, self._champion = initial_program, champion
        for island in self.islands:
            island.initial_id, island.champion_id = initial_program.id, champion.id

    def _select_island(self, rng: Random) -> int:
        counts = self._counts
        counts.draws += 1
        counts.since_crowning += 1
        stagnation = counts.since_crowning / min(counts.draws, counts.since_crowning + self.EXPLORATION_RAMP)
        if rng.random() >= self.MAX_EXPLORATION_FRACTION * stagnation:
            counts.since_main_gained += 1
            return MAIN_ISLAND
        counts.since_outpost_gained += 1
        counts.since_restart += 1
        return EXPLORATION_ISLAND

    def _restart_exploration(self) -> None:
        main_island, exploration_island = self.islands
        for migrant in map(main_island.rebase_program, exploration_island.programs[: self.MIGRANT_COUNT]):
            # A leader that won its rank in races is not displaced by a public score.
            displaces_leader = migrant.correction and migrant.fitness > main_island.leader.fitness
            if not (displaces_leader or main_island.find_program(migrant.id)):
                main_island.insert_program(migrant)
        if self.initial_program:
            exploration_island.programs = [self.initial_program]
            self._selection_counts.pop(self.initial_program.id, None)
        self._counts.since_outpost_gained = self._counts.since_restart = 0
        self._counts.is_restart_due = False
