"""One island of the archive: a bounded, ranked list of programs, and the rules that decide which it keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

Files = Mapping[str, str]


@dataclass(frozen=True)
class Program:
    """A scored candidate. Higher is better, in `score` and in each public case's `scores`."""

    id: int
    files: Files
    score: float
    scores: tuple[float, ...]
    metrics: Mapping[str, float]
    feedback: str
    island: int
    correction: float = 0.0  # what races on fresh cases add to `score`

    @property
    def fitness(self) -> float:
        """The value that ranks this program. It is comparable only within one island."""
        return self.score + self.correction


@dataclass
class Island:
    niche: str | None
    keeps_regressions: bool  # whether free space may hold a program that is worse than every member
    programs: list[Program] = field(default_factory=list)  # sorted by descending fitness
    initial_id: int | None = None
    champion_id: int | None = None

    SIZE = 12
    NICHE_COUNT = 4
    KEEPS_CASE_LEADERS = True

    @property
    def leader(self) -> Program:
        return self.programs[0]

    def find_program(self, program_id: int) -> Program | None:
        return next((program for program in self.programs if program.id == program_id), None)

    def rebase_program(self, program: Program) -> Program:
        """Return `program` with the leader's correction, so that their public scores compare them."""
        return replace(program, correction=self.leader.correction) if self.programs else program

    def insert_program(self, program: Program) -> None:
        self.programs = self.preview_insertion(program)

    def preview_insertion(self, program: Program) -> list[Program]:
        """Return `programs` as it would be after inserting `program`, without modifying it."""
        is_champion = program.id == self.champion_id
        equivalents = [other for other in self.programs if self._are_equivalent(other, program)]
        # Of two programs with equal public scores, the one that races ranked higher is kept. Otherwise it is the
        # newer unless that is longer, which allows neutral drift.
        is_surpassed = any(_get_merit(equivalent) > _get_merit(program) for equivalent in equivalents)
        if not is_champion and (is_surpassed or not self._accepts_program(program)):
            return self.programs
        # The initial program is kept, since shorter equivalents tend to lack structure that its author
        # intended to be extended.
        removed_ids = {other.id for other in equivalents} - {self.champion_id, self.initial_id} | {program.id}
        programs = [program, *(other for other in self.programs if other.id not in removed_ids)]
        programs.sort(key=lambda member: (-member.fitness, member.id != self.initial_id))
        if len(programs) > self.SIZE:
            del programs[self._find_eviction_index(programs)]
        return programs

    def _accepts_program(self, program: Program) -> bool:
        if not (self.programs and math.isfinite(program.score)):
            return math.isfinite(program.score)
        return program.fitness >= self.programs[-1].fitness or (
            self.keeps_regressions
            and (
                len(self.programs) < self.SIZE
                or self._compute_protected_leads([*self.programs, program])[-1] > 0
            )
        )

    def _are_equivalent(self, program: Program, other: Program) -> bool:
        same_niche = self.niche is None or self._get_niche_value(program) == self._get_niche_value(other)
        return program.score == other.score and program.scores == other.scores and same_niche

    def _get_niche_value(self, program: Program) -> float:
        value = _get_code_size(program) if self.niche is None else program.metrics.get(self.niche, 0.0)
        return value if math.isfinite(value) else 0.0

    def _compute_protected_leads(self, programs: Sequence[Program]) -> list[float]:
        return compute_leads(programs) if self.KEEPS_CASE_LEADERS else [0.0] * len(programs)

    def _find_eviction_index(self, programs: list[Program]) -> int:
        """Return the rank of the worst program among those that lead the fewest cases.

        The champion and the best of each niche are exempt.
        """
        niche_values = [self._get_niche_value(program) for program in programs]
        low, span = min(niche_values), max(niche_values) - min(niche_values)
        # Niches partition the island's current range of values, so a metric may have any scale.
        fractions = [(value - low) / span if 0 < span < math.inf else 0 for value in niche_values]
        niches = [min(int(fraction * self.NICHE_COUNT), self.NICHE_COUNT - 1) for fraction in fractions]
        leads = self._compute_protected_leads(programs)
        return max(
            (-leads[rank], rank)
            for rank, program in enumerate(programs)
            if niches[rank] in niches[:rank] and program.id != self.champion_id
        )[1]


def compute_leads(programs: Sequence[Program]) -> list[float]:
    """Return the fraction of the public cases on which each program is the best. The first of equals leads."""
    leads = [0.0] * len(programs)
    for case_scores in zip(*(program.scores for program in programs), strict=False):
        leads[case_scores.index(max(case_scores))] += 1 / len(programs[0].scores)
    return leads


def _get_merit(program: Program) -> tuple[float, int]:
    return program.fitness, -_get_code_size(program)


def _get_code_size(program: Program) -> int:
    return sum(map(len, program.files.values()))
