"""Screens one proposal for one criterion. The proposal must meet it and cause no regression."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...kernel.file_trees import Files, compute_file_changes
from ...kernel.ledger.candidates import Candidate
from ...kernel.outcomes import Outcome, ScreeningResult
from ..common.pluralization import format_count
from ..common.sensitive_files import remove_secret_files
from ..llm.replies import EditError, apply_reply, extract_summary
from ..runtime.workspace.secret_files import SecretRedactor
from .check_runner import CheckResult, CheckRunner
from .plans import Check, Node
from .proposals import Proposal

TOO_BIG_REASON = "the criterion was too big for one reply"
EDIT_CONFLICT_REASON = "another step changed the same file first, so the change must be made again"


class NoEditsError(EditError):
    """The reply contains no edits to apply, or was truncated."""


@dataclass
class BuildAttempt:
    node: Node
    step: str
    candidate: Candidate
    base_commit: str  # the commit that the proposer was shown
    proposal: Proposal
    check_results: list[CheckResult] = field(default_factory=list)

    @property
    def own_check_results(self) -> list[CheckResult]:
        return [check_result for check_result in self.check_results if check_result.check in self.node.checks]


def apply_proposal_to_head(proposal: Proposal, base_files: Files, head_files: Files) -> dict[str, str]:
    """Return `head_files` plus the changes that `proposal` makes to `base_files`, which the proposer saw."""
    reply, changes = proposal
    if reply.finish == "truncated" or re.fullmatch(r"\W*TOO BIG\W*", reply.text):
        raise NoEditsError(TOO_BIG_REASON)
    if reply.finish != "complete":
        raise NoEditsError(f"the reply was {reply.finish}")
    if changes is None:
        changes = compute_file_changes(base_files, apply_reply(reply.text, base_files))
    changes = {path: text for path, text in changes.items() if text != base_files.get(path)}
    if any(head_files.get(path) not in (base_files.get(path), text) for path, text in changes.items()):
        raise EditError(EDIT_CONFLICT_REASON)
    return {path: text for path, text in {**head_files, **changes}.items() if text is not None}


def screen_attempt(
    check_runner: CheckRunner, attempt: BuildAttempt, required_checks: Sequence[Check], public_text: str
) -> ScreeningResult:
    """Screen `attempt`.

    Each of `required_checks` that passes on the head must still pass. `public_text` is the text that the
    proposer has seen.
    """
    node, candidate = attempt.node, attempt.candidate
    try:
        files = candidate.files = apply_proposal_to_head(
            attempt.proposal, check_runner.read_files_at(attempt.base_commit), check_runner.files
        )
    except NoEditsError as error:
        return ScreeningResult(Outcome.GENERATION_FAILED, str(error))
    except EditError as error:
        return ScreeningResult(Outcome.VALIDATION_FAILED, str(error), "write")
    candidate.note = extract_summary(attempt.proposal.reply.text)
    if files == check_runner.files and node.checks and not check_runner.passes_all(node.checks):
        return ScreeningResult(Outcome.NO_CHANGES, "the reply changed nothing, and the criterion is not met")
    result = check_runner.run_static_gates(files)
    if result.failed_at:
        return result
    regression_checks = _select_regression_checks(check_runner, required_checks, files)
    with check_runner.run_in_background(files, node.checks, follow_up_checks=regression_checks):
        pass
    attempt.check_results = own_results = check_runner.run_checks(files, node.checks)
    if all(check_result.passed for check_result in own_results):
        attempt.check_results = own_results + check_runner.run_checks(files, regression_checks)
    failed_results = [check_result for check_result in attempt.check_results if not check_result.passed]
    result.gates["acceptance"] = "failed" if failed_results else "passed" if own_results else "none"
    if failed_results:
        result.outcome, result.failed_at = Outcome.VERIFICATION_FAILED, "acceptance"
        reason = "\n".join(
            _describe_failure(node, check_result, public_text) for check_result in failed_results
        )
        result.reason = SecretRedactor(check_runner.project).redact_text(reason, remove_secret_files(files))
        result.output = "\n".join(check_result.transcript for check_result in failed_results)[-16_000:]
    else:
        unverified_reason = node.get_unverified_reason(
            {*check_runner.proposer_paths, *compute_file_changes(check_runner.files, files)}
        )
        result.reason = (
            f"is unverified: {unverified_reason}"
            if unverified_reason
            else f"passed {format_count(len(attempt.check_results), 'check')}"
        )
        result.reason += "".join(
            f"; {note}" for note in _describe_omitted_checks(check_runner, files, regression_checks)
        )
        result.outcome = Outcome.NO_CHANGES if files == check_runner.files else result.outcome
    return result


def _select_regression_checks(
    check_runner: CheckRunner, required_checks: Sequence[Check], files: Files
) -> list[Check]:
    """Return the `required_checks` that pass on the head, and the pytest check if `files` adds it."""
    passing_checks = [
        check_result.check
        for check_result in check_runner.run_checks(check_runner.files, required_checks)
        if check_result.passed
    ]
    new_checks = [check for check in check_runner.get_project_checks(files) if check not in required_checks]
    return passing_checks + [check for check in new_checks if "pytest" in check.commands[0].run]


def _describe_omitted_checks(
    check_runner: CheckRunner, files: Files, regression_checks: Sequence[Check]
) -> Iterator[str]:
    """Name the project's checks that this step did not run, each with the cause."""
    for check_result in check_runner.run_checks(
        check_runner.files, check_runner.get_project_checks(check_runner.files)
    ):
        if check_result.check not in regression_checks:
            cause = (
                check_result.failure_reason
                if check_result.timed_out
                else check_result.invalid_reason or "it failed"
            )
            yield f"the project's {check_result.check.name} did not run (before this step, {cause})"
    for check in check_runner.get_project_checks(files):
        if check not in (*regression_checks, *check_runner.get_project_checks(check_runner.files)):
            yield f"the project's {check.name} did not run (this step adds the command)"


def _describe_failure(node: Node, check_result: CheckResult, public_text: str) -> str:
    """Describe a failed check without revealing its commands or expected output."""
    check = check_result.check
    if check.origin == "project" and check_result.timed_out:
        return f"The project's own {check.name} gave no result: {check_result.failure_reason}."
    if check.origin == "project":
        return f"The project's own {check.name} failed:\n{check_result.transcript[-3000:]}"
    name = check.name
    for command in check.commands:
        for secret in (command.run, *command.expected_texts):
            name = (
                name if secret in public_text else re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", name)
            )
    status_text = "failed" if check in node.checks else "passed before, and now fails"
    status_text = "gave no result" if check_result.timed_out else status_text
    return f'The check "{name}" {status_text}: {check_result.failure_reason}.'
