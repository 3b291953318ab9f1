"""Writes the start and the result of each generation to the ledger."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ...kernel.evaluation.approval import Rejection
from ...kernel.file_trees import compute_file_changes
from ...kernel.ledger import BranchLedger
from ...kernel.ledger.candidates import Candidate
from ...kernel.ledger.generations import Generation
from ...kernel.outcomes import Outcome
from .protocols import Decision, Layer


@dataclass(frozen=True)
class GenerationRecorder:
    branch: BranchLedger
    run_id: int

    def begin_generation(self, layer_name: str) -> Generation:
        """A generation that a killed run left open is resumed, in its own layer."""
        base_commit = str(self.branch.state.get_state().champion_commit)
        return self.branch.generations.begin_generation(layer_name, base_commit, self.run_id, os.getpid())

    def record_decision(
        self, layer: Layer, generation: Generation, candidates: Sequence[Candidate], decision: Decision
    ) -> None:
        """A rejection finishes the generation. An approved one stays open until it is deployed."""
        best, champion_files = decision.candidate, layer.population.champion.files or {}
        generation.candidate, generation.strategy = best.id, best.strategy
        generation.changed_files = (
            sorted(compute_file_changes(champion_files, best.files)) if best.files else []
        )
        rejection = decision if isinstance(decision, Rejection) else None
        with self.branch.ledger.transaction():
            layer.population.add_results(
                generation, candidates, best if rejection and rejection.is_denied else None
            )
            if rejection:
                rejection.finish_generation(self.branch, generation)

    def record_failure(self, layer: Layer | None, generation: Generation, reason: str) -> None:
        """Finish a generation that reached no decision. Its screened candidates are kept."""
        generation.review = None  # no trial followed it
        with self.branch.ledger.transaction():
            if layer:
                layer.population.add_results(
                    generation, self.branch.candidates.list_generation(generation.number), None
                )
            self.branch.generations.finish_generation(generation, Outcome.GENERATION_FAILED, reason)
