"""A minimal search loop: the production archive, races and proposer, on a problem that is scored in-process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random
from statistics import fmean
from typing import Any, Protocol

from . import offline
from .archive import MAIN_ISLAND, Archive, ParentSelection
from .decisions import IslandState, ParentSummaries, PolicyDecision
from .island import Files, Program
from .moves import parse_move
from .racing import Racer

MAX_PROPOSAL_ATTEMPTS = 4

History = list[dict[str, Any]]
PolicyFunction = Callable[[int, History, ParentSummaries, IslandState], PolicyDecision]
ProposeFunction = Callable[[str, Files, Sequence[Files], Random], Files]
ScoreFunction = Callable[[Files], float | None]  # the score on one case, or None if the program fails
Proposal = tuple[ParentSelection, Files]


class Tuner(Protocol):
    """An optimiser of constants. The implementation needs NumPy, and so is outside this package."""

    def propose_samples(self, archive: Archive) -> list[Proposal]: ...

    def record_scores(self, results: Sequence[tuple[Files, Sequence[float]]]) -> None: ...


@dataclass
class SearchLoop:
    initial_files: Files
    case_scorers: Sequence[ScoreFunction]  # one for each public case
    decide: PolicyFunction
    candidate_count: int  # in one generation
    random_seed: int
    archive: Archive = field(default_factory=Archive)
    propose: ProposeFunction = offline.propose_mutation
    racer: Racer | None = None
    tuner: Tuner | None = None
    wins_trial: Callable[[Program, Program], bool] = lambda _challenger, _champion: True

    def run_generations(self) -> Iterator[Program]:
        """Yield the champion after each generation, indefinitely."""
        archive, seen_keys = self.archive, {_make_key(self.initial_files)}
        initial_scores = self._score_candidate(self.initial_files, MAIN_ISLAND)
        champion = Program(0, self.initial_files, fmean(initial_scores), initial_scores, {}, "", MAIN_ISLAND)
        history: History = []  # a program's ID is its index here, plus 1
        archive.set_champion(champion)
        for generation in count(1):
            proposals = self.tuner.propose_samples(archive) if self.tuner else []
            for index in range(len(proposals), self.candidate_count):
                # One RNG per candidate, so that two policies get the same random numbers wherever they agree.
                rng = Random(f"{self.random_seed} {generation} {index}")
                selection = archive.select_parent(rng, partial(self.decide, generation, history))
                proposals.append((selection, self._propose_unseen(selection, rng, seen_keys)))
            results = [(files, self._score_candidate(files, each.island)) for each, files in proposals]
            children = {}
            for (selection, _), (files, scores) in zip(proposals, results, strict=True):
                history.append(_build_history_entry(generation, selection, scores))
                if len(scores) == len(initial_scores):
                    history[-1]["score"] = mean = fmean(scores)
                    children[len(history)] = Program(
                        len(history), files, mean, scores, {}, "", selection.island
                    )
            if self.tuner:
                self.tuner.record_scores(results)
            if (best := self._add_children(children, champion)) and self._beats_champion(best, champion):
                champion, history[best.id - 1]["outcome"] = best, "deployed"
                archive.set_champion(champion)
            archive.end_generation()
            yield champion

    def _propose_unseen(self, selection: ParentSelection, rng: Random, seen_keys: set[object]) -> Files:
        inspirations = [program.files for program in selection.inspirations]
        for _ in range(MAX_PROPOSAL_ATTEMPTS):
            files = self.propose(selection.strategy, selection.parent.files, inspirations, rng)
            if _make_key(files) not in seen_keys:
                break
        seen_keys.add(_make_key(files))
        return files

    def _score_candidate(self, files: Files, island: int) -> tuple[float, ...]:
        """Return one score for each evaluated case, or an empty tuple if the program fails."""
        scores: list[float] = []
        for score_case in self.case_scorers:
            if self.archive.should_prune(scores, island):
                break
            if (score := score_case(files)) is None:
                return ()
            scores.append(score)
        return tuple(scores)

    def _add_children(self, children: dict[int, Program], champion: Program) -> Program | None:
        """Add `children` to the archive, and return the best."""
        ranked = contenders = [*children.values()]
        if self.racer:
            # As in a real run, where only these have run the tests.
            eligible = [c for c in ranked if c.score > champion.score or self.archive.would_enter_archive(c)]
            ranked = self.racer.race_generation(self.archive, eligible)
            contenders = [child for child in ranked if child.island == MAIN_ISLAND] or contenders
        for child in ranked:
            self.archive.add_program(child)
        return children[max(contenders, key=lambda child: child.fitness).id] if contenders else None

    def _beats_champion(self, best: Program, champion: Program) -> bool:
        is_ahead = self.racer.is_ahead(best, champion) if self.racer else best.score > champion.score
        return is_ahead and self.wins_trial(best, champion)


def compute_gain(scores: Sequence[float], parent: Program) -> float | None:
    """Return the mean lead over `parent` on the cases that `scores` covers, or None if it covers none."""
    return fmean(scores) - fmean(parent.scores[: len(scores)]) if scores else None


def _make_key(files: Files) -> object:
    return tuple(sorted(files.items()))


def _build_history_entry(
    generation: int, selection: ParentSelection, scores: Sequence[float]
) -> dict[str, Any]:
    return {
        "generation": generation,
        "strategy": selection.strategy,
        "move": parse_move(selection.strategy),
        "outcome": "rejected" if scores else "verification_failed",
        "gain": compute_gain(scores, selection.parent),
        "score": None,
    }
