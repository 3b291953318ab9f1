"""Proposes candidates without a model. It makes one generation at a time, so that a random seed repeats a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from ....kernel.file_trees import Files, build_file_manifest
from ....kernel.ledger import BranchLedger
from ....kernel.ledger.candidates import Candidate, Stage
from ....kernel.outcomes import Outcome, ScreeningResult
from ...config.settings import OFFLINE
from ...runtime.layer_staging import PROMPTS_FILE
from ...runtime.policy_client import PolicyClient, PolicyError
from ...search import offline
from ...search.archive import ParentSelection
from ...search.loop import MAX_PROPOSAL_ATTEMPTS
from ..population import ArchivePopulation
from ..protocols import Proposer


@dataclass
class OfflineProposer(Proposer):
    branch: BranchLedger
    population: ArchivePopulation
    policy: PolicyClient
    random_seed: int
    candidate_count: int

    def propose_candidates(self, generation: int, screened: Sequence[Candidate]) -> Iterator[Candidate]:
        population, candidates = self.population, self.branch.candidates
        stages = candidates.list_unscreened(population.layer)
        waiting_ids = [candidate_id for candidate_id, stage in stages.items() if stage is Stage.PROPOSED]
        waiting_ids = waiting_ids[: max(self.candidate_count - len(screened), 0)]
        yield from map(candidates.get_candidate, waiting_ids)
        if generation <= population.last_added_generation:  # the archive has counted this generation's draws
            return
        samples, manifests = population.propose_tuning_samples(), set[str]()
        for index in range(self.candidate_count):
            if index < len(samples):
                selection, files = samples[index]
                candidate = create_offline_candidate(population.layer, selection, files)
            else:
                rng = Random(f"{self.random_seed} {population.layer} {population.generation_count} {index}")
                selection, candidate = self._create_mutant(generation, rng, manifests)
            if index >= len(screened) + len(
                waiting_ids
            ):  # the others are made again only to repeat the draws
                candidates.save_proposal(candidate, selection.parent.files)
                yield candidate

    def _create_mutant(
        self, generation: int, rng: Random, manifests: set[str]
    ) -> tuple[ParentSelection, Candidate]:
        population = self.population
        try:
            selection = population.select_parent(
                rng, partial(self.policy.get_decision, generation, rng.getrandbits(32))
            )
        except PolicyError as error:
            result = ScreeningResult(Outcome.GENERATION_FAILED, str(error))
            failed = Candidate(population.layer, population.champion.id, model=OFFLINE, screening=result)
            return population.select_champion(), failed
        files = parent_files = selection.parent.files
        # No search without a model could tell whether a change to the prompts helps.
        mutable_files = {path: text for path, text in parent_files.items() if path != PROMPTS_FILE}
        inspirations = [program.files for program in selection.inspirations]
        for _ in range(MAX_PROPOSAL_ATTEMPTS):
            files = {
                **parent_files,
                **offline.propose_mutation(selection.strategy, mutable_files, inspirations, rng),
            }
            if build_file_manifest(files) not in manifests and not population.was_tried(files):
                break
        manifests.add(build_file_manifest(files))
        return selection, create_offline_candidate(population.layer, selection, files)


def create_offline_candidate(layer: str, selection: ParentSelection, files: Files) -> Candidate:
    parent = selection.parent
    candidate = Candidate(layer, parent.id, selection.island, selection.strategy, model=OFFLINE, files=files)
    if files == parent.files:
        candidate.screening = ScreeningResult(Outcome.NO_CHANGES, "offline found nothing that it can change")
    return candidate
