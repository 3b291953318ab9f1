"""The launcher of `ratchet submit`: a run of one generation, whose only candidate is the user's."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from ...kernel.ledger import Ledger
from ...kernel.promotion import precheck
from .. import exit_statuses
from ..config.settings import load_settings
from ..evolution.proposers.submission import PendingSubmission
from ..runtime.experiment_runtime import open_runtime
from ..runtime.submission import build_submitted_program
from ..runtime.submission_source import Source
from .launcher import emit_note, lock_experiment, prepare_run, supervise_run
from .supervisor import Event


def launch_submission(
    experiment_directory: Path, source: Source, note: str, on_event: Callable[[Event], None]
) -> tuple[int, str]:
    """Return the exit status and the stop message. Events named `submission` carry the fields of the result."""
    with lock_experiment(experiment_directory) as (repo, branch_name, lock):
        is_checkout = source.is_checkout_of(repo)
        head = (is_checkout and repo.resolve_commit()) or precheck.require_clean(repo)
        with Ledger(repo.root) as ledger:
            generations = ledger.open_branch(branch_name).generations
            # The loop first finishes a generation that an interrupted run left open.
            number = generations.get_last_finished_number() + (2 if generations.find_open_generation() else 1)
        settings = load_settings(repo.root, generations=number, candidates=1)
        os.chdir("/")
        with open_runtime(repo, settings, head, partial(emit_note, on_event)) as runtime:
            program = build_submitted_program(runtime, head, source)
            objectives = program.evaluator.task.experiment.judge.objectives
            on_event(
                {
                    "event": "submission",
                    "left_out": program.left_out,
                    "merged": program.merged,
                    "objectives": objectives,
                }
            )
            if is_checkout and program.failure:
                # No run may be recorded, since its settings and cases are read from the edited checkout.
                on_event({"event": "submission", "failure": asdict(program.failure)})
                return exit_statuses.DONE, program.failure.reason
            with Ledger(repo.root) as ledger:
                run = prepare_run(runtime, ledger.open_branch(branch_name), lock, head, None, on_event)
            gates = program.evaluator.gates
            tests = {
                "project_tests": asdict(gates.get_suite_summary()),
                "warnings": gates.get_test_warnings(),
            }
            on_event({"event": "submission", "branch": branch_name, "generation": number, **tests})
            submission = PendingSubmission(program, number, note, is_checkout)
            run_result = supervise_run(replace(run, submission=submission), on_event)
            return run_result.exit_status, run_result.stop.message
