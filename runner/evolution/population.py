"""One layer's search state: its champion and its archive, restored from the ledger and saved to it."""

import threading
from collections.abc import Sequence
from random import Random
from statistics import fmean
from typing import Any

from ...kernel.file_trees import Files
from ...kernel.ledger import BranchLedger
from ...kernel.ledger.candidates import Candidate, EvaluationContext
from ...kernel.ledger.generations import Generation
from ...kernel.outcomes import ScreeningResult
from ..llm.router import Router
from ..runtime.task_evaluator import TaskEvaluator
from ..search.archive import MAIN_ISLAND, Archive, ParentSelection
from ..search.decisions import DecideFunction
from ..search.island import Program
from ..search.loop import Proposal
from ..search.racing import Racer
from ..search.stagnation import detect_stagnation, select_lateral_role
from .constant_tuner import ConstantTuner, TunerState
from .history import MAX_TEXT_LENGTH, PolicyHistory

MAX_DENIED_FINGERPRINTS = 50
MAX_CASE_FAILURES, RECENT_ATTEMPT_COUNT = 2, 40


class ArchivePopulation:
    def __init__(
        self, task_evaluator: TaskEvaluator, branch: BranchLedger, niche: str | None, commit: str
    ) -> None:
        """Resume the search with the program at `commit` as champion. A new judge scores the archive again."""
        self._task_evaluator, self._branch = task_evaluator, branch
        self.layer, self.sign = task_evaluator.task.layer, task_evaluator.task.experiment.judge.sign
        self._lock = threading.Lock()
        files = task_evaluator.read_files(commit)
        champion_result = (
            None if task_evaluator.has_baseline else task_evaluator.measure_baseline(files, commit)
        )
        self.context = EvaluationContext(
            task_evaluator.gates.evaluation_fingerprint, task_evaluator.task.image.id
        )
        state = branch.searches.load_state(self.layer)
        last_generation = branch.generations.get_last_finished_number()
        has_same_judge = state.get("basis") == self.context.fingerprint
        self.was_rescored = bool(state) and not has_same_judge
        if not has_same_judge:  # what a killed run had screened can no longer be compared
            branch.candidates.reset_stale_results(last_generation + 1, self.layer, self.context.fingerprint)
        self.generation_count: int = state.get("rounds", 0)
        self.last_added_generation: int = state.get("generation", 0)
        self.role: str = state.get("role", "")
        self.router = Router(**state.get("router", {}))
        self.denied_fingerprints: list[str | None] = state.get("barred", []) if has_same_judge else []
        self._recent_results: list[list[Any]] = state.get("recent", []) if has_same_judge else []
        self.champion = self._find_scored(files) or self._insert_baseline(
            Candidate(
                self.layer, files=files, screening=champion_result or task_evaluator.require_passing(files)
            )
        )
        self._archive = self._restore_archive(state.get("archive"), niche)
        self._tuner_state = TunerState(**state.get("tuner", {}) if has_same_judge else {})
        self._tuner: ConstantTuner | None = None
        self._raced_programs: list[Program] | None = None  # of the open generation
        self._history = PolicyHistory(
            branch.public_history, self.layer, self.sign, task_evaluator.task.experiment.judge.is_speedup
        )
        self._history.append_generations(1, last_generation)
        self._save_state()

    @property
    def history(self) -> list[dict[str, Any]]:
        return list(self._history.entries)

    @property
    def champion_score(self) -> float:
        """The champion's public score, as the judge gives it."""
        return self.sign * self.create_program(self.champion).score

    def select_parent(self, rng: Random, decide: DecideFunction) -> ParentSelection:
        """`decide` calls the search policy, and its PolicyError propagates."""
        with self._lock:
            return self._archive.select_parent(rng, decide)

    def enable_tuning(self, delay: int) -> None:
        """Tune the constants of each structure that has led the main island for `delay` generations."""
        self._tuner = ConstantTuner(self._tuner_state, delay, self._load_program)

    def propose_tuning_samples(self) -> list[Proposal]:
        return self._tuner.propose_samples(self._archive) if self._tuner else []

    def race_candidates(self, candidates: Sequence[Candidate], racer: Racer) -> dict[int, float]:
        """Rank them for `add_results`. Return the fitness of those on the main island, by ID."""
        self._raced_programs = racer.race_generation(
            self._archive, self._create_eligible_programs(candidates)
        )
        return {
            program.id: program.fitness for program in self._raced_programs if program.island == MAIN_ISLAND
        }

    @property
    def id_offset(self) -> int:
        """The number of candidate IDs that precede this search's initial program."""
        return (self._archive.initial_program or self.champion).id - 1

    def select_champion(self) -> ParentSelection:
        """Select the champion as a parent, without inspirations."""
        return ParentSelection(self.create_program(self.champion), (), MAIN_ISLAND)

    def list_case_failures(self) -> list[str]:
        """Return the latest reasons for failing a public case. `history` truncates them, which cuts the input."""
        attempts = self._branch.public_history.list_latest_attempts(self.layer, RECENT_ATTEMPT_COUNT)
        reasons = dict.fromkeys(attempt.reason for attempt in attempts if attempt.failed_at == "score")
        return list(reasons)[:MAX_CASE_FAILURES]

    def was_tried(self, files: Files) -> bool:
        """Whether a finished generation had exactly these files."""
        generation = self._branch.candidates.find_first_generation(files, self.context.fingerprint)
        return generation is not None and generation <= self.last_added_generation

    def beats_champion(self, candidate: Candidate) -> bool:
        return self.create_program(candidate).score > self.sign * self.champion_score

    def should_prune(self, first_scores: Sequence[float], island: int) -> bool:
        return self._archive.should_prune([self.sign * score for score in first_scores], island)

    def would_enter_archive(self, candidate: Candidate) -> bool:
        return self.beats_champion(candidate) or self._archive.would_enter_archive(
            self.create_program(candidate)
        )

    def add_results(
        self, generation: Generation, candidates: Sequence[Candidate], denied: Candidate | None
    ) -> None:
        if generation.number <= self.last_added_generation:
            return
        results = [(candidate, candidate.screening) for candidate in candidates if candidate.screening]
        if denied and denied.screening:
            fingerprints = [*self.denied_fingerprints, denied.screening.fingerprint]
            self.denied_fingerprints = fingerprints[-MAX_DENIED_FINGERPRINTS:]
        with self._lock:
            for program in self._take_ranked_programs(candidates):
                self._archive.add_program(program)
            if self._tuner:
                self._tuner.record_scores(
                    [
                        (c.files or {}, self._get_signed_scores(result))
                        for c, result in results
                        if not result.failed_at
                    ]
                )
            self._archive.end_generation()
            self.last_added_generation, self.generation_count = generation.number, self.generation_count + 1
            self._update_role([result for _, result in results])
            self._save_state()

    def append_history(self, generation: Generation) -> None:
        self._history.append_generations(generation.number, generation.number)

    def create_program(self, candidate: Candidate) -> Program:
        """The score of a pruned candidate is its mean on the cases that it ran."""
        result = candidate.screening
        assert result and result.scores and candidate.files is not None
        scores = self._get_signed_scores(result)
        score = fmean(scores) if result.score is None else self.sign * result.score
        return Program(
            candidate.id, candidate.files, score, scores, result.metrics, result.feedback, candidate.island
        )

    def _get_signed_scores(self, result: ScreeningResult) -> tuple[float, ...]:
        return tuple(self.sign * score for score in result.scores)

    def _load_program(self, candidate_id: int) -> Program:
        return self.create_program(self._branch.candidates.get_candidate(candidate_id))

    def _create_eligible_programs(self, candidates: Sequence[Candidate]) -> list[Program]:
        return [
            self.create_program(candidate)
            for candidate in candidates
            if (result := candidate.screening)
            and result.is_fully_evaluated
            and result.fingerprint not in self.denied_fingerprints
        ]

    def _take_ranked_programs(self, candidates: Sequence[Candidate]) -> list[Program]:
        """Return the eligible candidates, as their races ranked them if there were any."""
        programs, raced_programs = self._create_eligible_programs(candidates), self._raced_programs
        self._raced_programs = None
        if raced_programs is None:
            return [self._archive.islands[program.island].rebase_program(program) for program in programs]
        eligible_ids = {program.id for program in programs}  # a review may have denied one since its race
        return [program for program in raced_programs if program.id in eligible_ids]

    def _update_role(self, results: Sequence[ScreeningResult]) -> None:
        """Choose the role that prompts adopt while the search stagnates."""
        scores = [self.sign * result.score for result in results if result.score is not None]
        best_score = max([self.sign * self.champion_score, *scores])
        summary = repr(max(scores)) if scores else results[0].reason[:MAX_TEXT_LENGTH] if results else ""
        recent = self._recent_results = [*self._recent_results[-3:], [summary, best_score]]
        scale = abs(best_score) or 1.0  # a judge's scores come in any unit
        pattern = detect_stagnation(
            [summary for summary, _ in recent], [score / scale for _, score in recent]
        )
        self.role = select_lateral_role(pattern, self.role)

    def _find_scored(self, files: Files) -> Candidate | None:
        return self._branch.candidates.find_scored_candidate(files, self.context.fingerprint)

    def _insert_baseline(self, candidate: Candidate) -> Candidate:
        self._branch.candidates.insert_baseline_candidate(candidate, self.context)
        return candidate

    def _restore_archive(self, state: dict[str, Any] | None, niche: str | None) -> Archive:
        archive = Archive(niche)
        if state:
            stored = Archive.from_state(state, niche, self._load_program)
            archive = self._rescore_archive(stored, niche) if self.was_rescored else stored
        if archive.export_state()["champion"] != self.champion.id:
            archive.set_champion(self.create_program(self.champion))
        return archive

    def _rescore_archive(self, stored: Archive, niche: str | None) -> Archive:
        archive = Archive(niche)
        for old in stored.list_programs():
            candidate = self._find_scored(old.files) or self._insert_baseline(
                Candidate(
                    self.layer,
                    old.id,
                    old.island,
                    files=old.files,
                    screening=self._task_evaluator.verify_program(old.files),
                )
            )
            if candidate.screening and candidate.screening.is_fully_evaluated:
                archive.add_program(self.create_program(candidate))
        return archive

    def _save_state(self) -> None:
        state = {
            "basis": self.context.fingerprint,
            "archive": self._archive.export_state(),
            "tuner": vars(self._tuner_state),
            "router": vars(self.router),
            "generation": self.last_added_generation,
            "rounds": self.generation_count,
            "recent": self._recent_results,
            "role": self.role,
            "barred": self.denied_fingerprints,
        }
        self._branch.searches.save_state(self.layer, state)
