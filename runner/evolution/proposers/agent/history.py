"""The tools that connect one attempt with the others: read_history and write_note."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from .....kernel.ledger.notes import NoteRepository
from .....kernel.ledger.public_history import PublicAttempt, PublicHistory, PublicNote
from .....kernel.outcomes import Outcome
from ....common.diff import format_diff
from ....common.formatting import format_score
from ....llm.prompts import SCORE_DIGITS, wrap_in_fence
from ....llm.tools.toolbox import ToolArguments, ToolResult
from ....runtime.workspace.files import Workspace, WorkspaceError

MAX_NOTE_CHARACTERS = 1000
MAX_NOTES_PER_CANDIDATE = 3
MAX_PROMPT_NOTE_CHARACTERS = 5000
MAX_LISTED_NOTES = 200
LISTED_ATTEMPT_COUNTS = {"best": 10, "latest": 25}
MAX_LINE_CHARACTERS = 300


class ReadHistoryArguments(ToolArguments):
    candidate: int = Field(
        default=0, ge=0, description="The number of the attempt to show, or 0 for the list."
    )
    diff_from: Literal["parent", "workspace"] = Field(
        default="parent",
        description="Whether that attempt's diff starts from its parent, or from your files.",
    )
    page: int = Field(default=1, ge=1, description="The page of a long result.")


class WriteNoteArguments(ToolArguments):
    text: str = Field(
        min_length=1, max_length=MAX_NOTE_CHARACTERS, description="A specific finding, with its numbers."
    )


@dataclass(frozen=True)
class HistoryTools:
    """It reads the ledger only through `PublicHistory`, and only one layer of one branch."""

    history: PublicHistory
    notes: NoteRepository
    workspace: Workspace
    layer: str
    evaluation_fingerprint: str
    candidate_id: int
    page_characters: int

    def read_history(self, arguments: ReadHistoryArguments) -> ToolResult:
        text = self._format_attempt(arguments) if arguments.candidate else self._format_overview()
        page_count = -(-len(text) // self.page_characters)
        if arguments.page > page_count:
            raise WorkspaceError(f"page={arguments.page} is after the last page, {page_count}.")
        start = (arguments.page - 1) * self.page_characters
        footer = f"\n[Page {arguments.page} of {page_count}.]" if page_count > 1 else ""
        return ToolResult(text[start : start + self.page_characters] + footer)

    def write_note(self, arguments: WriteNoteArguments) -> ToolResult:
        own_texts = {
            note.text for note in self.history.list_notes(self.layer, candidate_id=self.candidate_id)
        }
        if len(own_texts - {arguments.text}) >= MAX_NOTES_PER_CANDIDATE:
            raise WorkspaceError(f"One attempt may write at most {MAX_NOTES_PER_CANDIDATE} notes.")
        self.notes.save_note(self.candidate_id, arguments.text)
        return ToolResult("Saved for later attempts.")

    def _format_overview(self) -> str:
        maximizes = self.workspace.side.experiment.judge.direction == "maximize"
        best = self.history.list_best_attempts(
            self.layer, self.evaluation_fingerprint, maximizes, LISTED_ATTEMPT_COUNTS["best"]
        )
        latest = self.history.list_latest_attempts(self.layer, LISTED_ATTEMPT_COUNTS["latest"])
        sections = {
            "Best public scores": map(self._format_attempt_line, best),
            "Latest attempts": map(self._format_attempt_line, latest),
            "Notes, newest first": map(_format_note, self.history.list_notes(self.layer, MAX_LISTED_NOTES)),
        }
        return "\n\n".join(
            "\n".join([f"{title}:", *([*lines] or ["none"])]) for title, lines in sections.items()
        )

    def _format_attempt(self, arguments: ReadHistoryArguments) -> str:
        if not (attempt := self.history.find_attempt(self.layer, arguments.candidate)):
            raise WorkspaceError(
                f"There is no finished attempt {arguments.candidate}. candidate=0 lists them."
            )
        base_files = self.workspace.files
        if arguments.diff_from == "parent":
            base_files = self.history.load_candidate_files(attempt.parent) or {}
        files, trials = self.history.load_candidate_files(attempt.id), self.history.list_trials(attempt.id)
        fields = {
            "Parent": attempt.parent,
            "Summary": attempt.note,
            "Result": self._describe_result(attempt),
            "Trial on hidden cases": trials and trials[-1].result.replace("_", " "),
            "Scores by case": ", ".join(map(self._format_score, attempt.scores)),
            "Metrics": format_metrics(attempt.metrics),
            "Feedback": attempt.feedback,
            "Notes": " ".join(
                note.text for note in self.history.list_notes(self.layer, candidate_id=attempt.id)
            ),
            "Diff": files is not None and f"\n{format_diff(base_files, files) or 'none'}",
        }
        return "\n".join(
            [f"Attempt {attempt.id}", *(f"{name}: {text}" for name, text in fields.items() if text)]
        )

    def _format_attempt_line(self, attempt: PublicAttempt) -> str:
        origin = f"parent {attempt.parent}" if attempt.parent else "no parent"
        result = " ".join(self._describe_result(attempt).split())[:MAX_LINE_CHARACTERS]
        return f"- {attempt.id} ({origin}): {result}. {attempt.note[:MAX_LINE_CHARACTERS]}".rstrip()

    def _describe_result(self, attempt: PublicAttempt) -> str:
        """`rejected` only means that a candidate was not promoted, which its score says better."""
        if attempt.failed_at:
            return f"failed at {attempt.failed_at}: {attempt.reason}"
        if attempt.score is None:
            return attempt.reason or attempt.outcome
        return f"score {self._format_score(attempt.score)}{', promoted' if attempt.outcome is Outcome.DEPLOYED else ''}"

    def _format_score(self, score: float) -> str:
        return format_score(score, self.workspace.side.experiment.judge.is_speedup, SCORE_DIGITS)


def format_notes_section(history: PublicHistory, layer: str) -> str:
    """Return the prompt's section with the newest notes, or "" if there are none."""
    lines, remaining_characters = [], MAX_PROMPT_NOTE_CHARACTERS
    for line in map(_format_note, history.list_notes(layer, MAX_LISTED_NOTES)):
        if (remaining_characters := remaining_characters - len(line)) < 0:
            break
        lines.append(line)
    heading = (
        "# Notes from earlier attempts\n\nNewest first. They are unverified, and may concern other versions."
    )
    return "\n".join([heading, wrap_in_fence("\n".join(lines))]) if lines else ""


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} = {value:.6g}" for name, value in metrics.items())


def _format_note(note: PublicNote) -> str:
    return f"- Attempt {note.candidate}: {' '.join(note.text.split())}"
