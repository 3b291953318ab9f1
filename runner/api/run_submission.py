"""`submit` for the command line and for other programs. Like `evolve`, it runs the launcher in a child process."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...kernel.file_trees import Files
from .. import exit_statuses
from ..common.message_callback import MessageCallback, ignore_message
from ..reporting.submission import Submission, read_submission
from ..runtime.submission_source import Source, resolve_source
from .run_evolution import run_launcher_process, serve_launcher

CHILD_PROGRAM = "from ratchet.runner.api.run_submission import run_child_process; run_child_process()"
MAX_NOTE_LENGTH = 500


def submit(
    folder: str | Path,
    overlay: str | Path | Files | None = None,
    say: MessageCallback = ignore_message,
    *,
    commit: str | None = None,
    message: str = "",
    evidence: bool = False,
) -> Submission:
    """Evaluate changes as `attempt` does, and promote them if they pass the review and win their trial.

    `message` describes them in the promotion's commit. With `evidence=True` the result describes the trial.
    """
    repo, source = resolve_source(folder, overlay, commit)
    if source.commit and not message:
        message = repo.read_git_output("log", "-1", "--format=%s", source.commit, "--")
    details: dict[str, Any] = {}
    withheld_notes: list[str] = []

    def handle_event(event: dict[str, Any]) -> None:
        if event["event"] == "submission":
            details.update(event)
        elif event["event"] == "note":
            # Once the generation has begun, the note that explains an error may quote the holdout.
            (withheld_notes.append if "generation" in details and not evidence else say)(event["text"])

    options = {"source": asdict(source), "note": " ".join(message.split())[:MAX_NOTE_LENGTH]}
    exit_status, stop_message = run_launcher_process(CHILD_PROGRAM, repo.root, options, handle_event)
    if exit_status == exit_statuses.INTERRUPTED:
        raise KeyboardInterrupt  # by `ratchet cancel`
    for note in withheld_notes:
        say(note)
    result = read_submission(repo.root, details, stop_message)
    return result if evidence else result.remove_evidence()


def run_child_process() -> None:
    from ..process.submission_launcher import launch_submission

    def launch(directory: Path, options: dict[str, Any], on_event: Callable[[Any], None]) -> tuple[int, str]:
        return launch_submission(directory, Source(**options["source"]), options["note"], on_event)

    serve_launcher(launch)
