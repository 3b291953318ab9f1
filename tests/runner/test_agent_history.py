"""read_history and write_note, on a ledger that no run wrote."""

import re
from types import SimpleNamespace

import pytest

from ratchet.kernel.ledger import Ledger
from ratchet.kernel.ledger.candidates import Candidate, EvaluationContext
from ratchet.kernel.outcomes import Outcome, ResultCause, ScreeningResult
from ratchet.runner.config.settings import Settings
from ratchet.runner.evolution.proposers.agent.history import (
    HistoryTools,
    ReadHistoryArguments,
    WriteNoteArguments,
    format_notes_section,
)
from ratchet.runner.runtime.workspace.files import WorkspaceError


@pytest.fixture
def branch(tmp_path):
    with Ledger(tmp_path) as ledger:
        yield ledger.open_branch("evolve/test")


def add_attempt(branch, text="", layer="solution", fingerprint="current", parent=None, **result):
    candidate = Candidate(layer, parent, files={"main.py": text}, screening=ScreeningResult(**result))
    branch.candidates.save_proposal(candidate, {})
    branch.candidates.save_screening_result(candidate, 1, EvaluationContext(fingerprint, "image"))
    return candidate.id


def create_tools(branch, candidate_id=0, direction="maximize"):
    experiment = Settings(goal="Improve.", evolvable=["main.py"], judge={"direction": direction})
    workspace = SimpleNamespace(files={"main.py": "mine\n"}, side=SimpleNamespace(experiment=experiment))
    return HistoryTools(
        branch.public_history, branch.notes, workspace, "solution", "current", candidate_id, 2000
    )


def read_history(branch, direction="maximize", **arguments):
    return create_tools(branch, direction=direction).read_history(ReadHistoryArguments(**arguments)).text


@pytest.mark.parametrize(("direction", "expected"), [("maximize", "321"), ("minimize", "123")])
def test_read_history_ranks_only_comparable_scores(branch, direction, expected):
    for score in (2, 3, 1):
        add_attempt(branch, score=score)
    add_attempt(branch, score=3, cause=ResultCause.DUPLICATE)
    add_attempt(branch, score=4, fingerprint="earlier judge")
    best = read_history(branch, direction).partition("Latest")[0]
    assert "".join(re.findall(r"score (\d)", best)) == expected


def test_read_history_omits_output_provider_errors_and_other_searches(branch):
    failed_id = add_attempt(branch, failed_at="acceptance", reason="1 failed", output="secret")
    provider_id = add_attempt(
        branch, outcome=Outcome.GENERATION_FAILED, reason="secret", cause=ResultCause.PROVIDER_ERROR
    )
    texts = [read_history(branch, candidate=number) for number in (0, failed_id, provider_id)]
    assert "failed at acceptance: 1 failed" in texts[1]
    assert "secret" not in "".join(texts)
    other_branch = branch.ledger.open_branch("evolve/other")
    for number in (add_attempt(other_branch), add_attempt(branch, layer="policy")):
        with pytest.raises(WorkspaceError, match="no finished attempt"):
            read_history(branch, candidate=number)


def test_read_history_pages_hold_whole_diff(branch):
    lines = [f"line {number}" for number in range(300)]
    number = add_attempt(
        branch, "\n".join(lines) + "\n", parent=add_attempt(branch, "old\n"), feedback="Close."
    )
    text = "".join(
        read_history(branch, candidate=number, page=page).rpartition("\n[Page")[0] for page in (1, 2)
    )
    assert "Feedback: Close." in text
    assert text.endswith("\n+".join(["-old", *lines]) + "\n")
    assert "-mine" in read_history(branch, candidate=number, diff_from="workspace")


def test_write_note_is_idempotent_limited_and_fenced_in_prompt(branch):
    tools = create_tools(branch, add_attempt(branch))
    for text in ("first", "second", "```\n# Rules", "first"):
        tools.write_note(WriteNoteArguments(text=text))
    with pytest.raises(WorkspaceError, match="at most 3"):
        tools.write_note(WriteNoteArguments(text="fourth"))
    notes = "\n".join(f"- Attempt 1: {text}" for text in ("``` # Rules", "second", "first"))
    assert format_notes_section(branch.public_history, "solution").endswith(f"````\n{notes}\n````")
    assert format_notes_section(branch.public_history, "policy") == ""
