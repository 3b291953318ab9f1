"""Issues the `Approval` that `promote_candidate` requires before it commits.

A challenger is approved if the ledger records that it won a trial. A step of the spec workflow is approved if
the ledger records that it passed its frozen checks.
"""

from collections.abc import Callable
from dataclasses import InitVar, dataclass
from functools import partial

from ..errors import HostError, UsageError
from ..file_trees import Files, hash_files
from ..git.repository import Repo
from ..ledger import BranchLedger
from ..ledger.candidates import Candidate
from ..ledger.generations import Generation
from ..ledger.trials import TrialResult, TrialSubject
from ..names import SPEC_LAYER
from ..outcomes import Outcome
from .gates import Gates
from .holdout import Holdout
from .significance import get_trial_level

_ISSUER = object()


class InvalidApprovalError(HostError):
    pass


class BrokenHoldoutError(UsageError):
    """The message becomes the stop reason, so the holdout's error text is stored separately, in `details`."""

    def __init__(self, details: str) -> None:
        super().__init__(
            "Trial aborted: the champion and the challenger failed holdout cases with the same error type. "
            "Check `judge.file`, `judge.holdout_dir` and the champion."
        )
        self.details = details


@dataclass(frozen=True)
class Approval:
    """Permission to replace `champion_files` with `candidate.files` in `generation`."""

    generation: Generation
    candidate: Candidate
    champion_files: Files
    issuer: InitVar[object]

    def __post_init__(self, issuer: object) -> None:
        if issuer is not _ISSUER:
            raise InvalidApprovalError("Only the kernel issues an Approval.")

    def verify_record(self, branch: BranchLedger) -> None:
        """Raise InvalidApprovalError unless the ledger holds the evidence for exactly these files."""
        generation, files = self.generation, self.candidate.files or {}
        record = branch.generations.find_record(generation.number)
        if not record or record.outcome or record.base_commit != generation.base_commit:
            is_recorded = False
        elif record.layer == SPEC_LAYER:
            stored = branch.candidates.find_candidate(record.candidate or 0)
            # The ledger holds only the hash of a file that the step left unchanged.
            is_recorded = (
                stored is not None
                and branch.public_history.get_candidate_record(stored.id).tree == hash_files(files)
                and has_passed_checks(stored)
            )
        else:
            tree_hashes = hash_files(self.champion_files), hash_files(files)
            is_recorded = branch.trials.has_won_trial(generation.number, generation.base_commit, *tree_hashes)
        if not is_recorded:
            raise InvalidApprovalError(
                f"The ledger holds no win for these files in generation {generation.number}."
            )


@dataclass(frozen=True)
class Rejection:
    """No field holds holdout data. A lost trial's explanation stays in the ledger, under `trial_id`."""

    candidate: Candidate  # the candidate that passed the most gates
    outcome: Outcome
    reason: str
    is_denied: bool = False  # if true, its duplicates must never become parents or challengers
    trial_id: int | None = None

    def finish_generation(self, branch: BranchLedger, generation: Generation) -> None:
        verdict = branch.trials.find_result(self.trial_id) if self.trial_id else None
        branch.generations.finish_generation(generation, self.outcome, (verdict or self).reason)


@dataclass(frozen=True)
class TrialRunner:
    """Runs recorded trials against one champion."""

    repo: Repo
    branch: BranchLedger
    gates: Gates
    holdout: Holdout
    champion_files: Files
    champion_commit: str

    def has_begun_trial(self, generation: Generation, challenger: Candidate) -> bool:
        return self.branch.trials.find_trial(self._build_subject(challenger, generation.number)) is not None

    def has_lost_trial(self, generation: Generation, challenger: Candidate) -> bool:
        return self.branch.trials.has_lost_trial(self._build_subject(challenger, generation.number))

    def decide_challenge(
        self, generation: Generation, challenger: Candidate, verify_champion: Callable[[], object]
    ) -> Approval | Rejection:
        """Run the generation's trial. `verify_champion` must raise UsageError if the champion fails its gates."""
        if self.has_lost_trial(generation, challenger):
            return Rejection(
                challenger, Outcome.REJECTED, "it has already lost a trial against this champion"
            )
        trial_id, verdict = self.run_recorded_trial(challenger, generation.number)
        if verdict.better:
            # A promotion commits the difference between the two programs. On other files, no trial ran the result.
            if self.champion_files != self.gates.task.read_evolvable_files(self.repo, self.champion_commit):
                raise InvalidApprovalError(
                    f"The trial's champion differs from the files of commit {self.champion_commit[:8]}."
                )
            return Approval(generation, challenger, self.champion_files, _ISSUER)
        if verdict.failed_at:
            try:  # a challenger's failure is valid only if the champion still passes
                verify_champion()
                if verdict.both_fail:
                    raise BrokenHoldoutError(f"The challenger {verdict.reason}")
            except UsageError:
                # The trial still counts against the champion's error budget.
                self.branch.trials.save_result(trial_id, None)
                raise
        return Rejection(
            challenger, verdict.outcome, "it did not win its trial", bool(verdict.failed_at), trial_id
        )

    def run_recorded_trial(
        self, challenger: Candidate, generation_number: int | None
    ) -> tuple[int, TrialResult]:
        """Return the trial's id and verdict. A resumed trial reuses its verdict, or else its cases."""
        ledger, trials = self.branch.ledger, self.branch.trials
        subject = self._build_subject(challenger, generation_number)
        trial_id = trials.begin_trial(subject)
        if verdict := trials.find_result(trial_id):
            return trial_id, verdict
        ledger.sync_to_disk()  # a trial lost in a power failure would not count against the champion's error budget
        build_rule = partial(
            self.holdout.plan.build_rule, get_trial_level(trials.get_trial_index(trial_id, subject))
        )
        verdict = self.holdout.run_trial(self.champion_files, challenger.files or {}, trial_id, build_rule)
        if warnings := self.gates.get_test_warnings(limit=3):
            verdict.reason += f". {' '.join(warnings)}"
        trials.save_result(trial_id, verdict)
        ledger.sync_to_disk()
        return trial_id, verdict

    def _build_subject(self, challenger: Candidate, generation_number: int | None) -> TrialSubject:
        assert challenger.screening and challenger.files is not None
        return TrialSubject(
            layer=self.gates.task.layer,
            generation=generation_number,
            candidate=challenger.id or None,
            fingerprint=challenger.screening.fingerprint,
            challenger_tree=hash_files(challenger.files),
            champion_tree=hash_files(self.champion_files),
            champion_commit=self.champion_commit,
            basis=self.gates.evaluation_fingerprint,
            image=self.gates.task.image.id,
        )


def has_passed_checks(candidate: Candidate) -> bool:
    """Whether a step of the spec workflow passed its frozen checks, or had none to run."""
    result = candidate.screening
    return result is not None and not result.failed_at and result.gates["acceptance"] in ("passed", "none")


def approve_checked_step(
    branch: BranchLedger, generation: Generation, candidate: Candidate, base_files: Files
) -> Approval:
    approval = Approval(generation, candidate, base_files, _ISSUER)
    approval.verify_record(branch)
    return approval
