"""Reads what a model proposed at one step of a spec job, from a single reply or from a conversation."""

from collections.abc import Mapping
from typing import NamedTuple

from ...kernel.ledger import BranchLedger
from ..llm.providers.base import Finish, Reply, Usage
from ..llm.tools.transcript import Transcript
from ..runtime.workspace.files import read_file_changes
from .session import find_recorded_reply, find_recorded_transcript


class Proposal(NamedTuple):
    reply: Reply  # of a conversation: the submitted summary, or else its last reply
    # What a conversation's tools changed; None for a deleted file. If this is None, any edits are in `reply`.
    file_changes: Mapping[str, str | None] | None = None


def read_proposal(branch_ledger: BranchLedger, job_id: int, step: str) -> Proposal | None:
    """Return None if `step` has no recorded reply. A conversation must have ended."""
    if reply := find_recorded_reply(branch_ledger, job_id, step):
        return Proposal(reply)
    transcript = find_recorded_transcript(branch_ledger, job_id, step)
    return convert_transcript(transcript) if transcript else None


def convert_transcript(transcript: Transcript) -> Proposal:
    """Edits count however the conversation ended. Without any, reaching a limit counts as a truncated reply."""
    file_changes: dict[str, str | None] = {}
    for step in transcript.steps:
        for result in step.results:
            file_changes |= read_file_changes(result.state_change)
    last_step = transcript.steps[-1]
    summary = next((result.text for result in last_step.results if result.is_final), None)
    if file_changes or summary:
        text = summary or (last_step.text if last_step.is_usable else "")
        return Proposal(Reply(text, "complete", "", Usage()), file_changes)
    finish: Finish = (
        "truncated" if last_step.calls else "incomplete" if last_step.format_error else last_step.finish
    )
    return Proposal(Reply(last_step.text, finish, "", Usage()))
