"""Only code that reports to the user may use a part of the kernel that returns holdout data."""

import ast
from pathlib import Path

RUNNER = Path(__file__).parents[2] / "runner"
HOLDOUT_ATTRIBUTES = {
    "trials",  # BranchLedger
    "find_record",  # GenerationRepository
    "list_finished",
    "get_full_state",  # BranchRepository
    "run_recorded_trial",  # TrialRunner
    "run_trial",  # Holdout
    "score_final_cases",
}
ALLOWED_PATHS = (
    "authoring/attempt.py",
    "cli",
    "commands",
    "evolution/final_score.py",
    "evolution/state_file.py",
    "process",
    "reporting",
)


def test_only_reporting_code_uses_attributes_that_return_holdout_data():
    uses = {
        (path.relative_to(RUNNER), node.attr)
        for path in RUNNER.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in HOLDOUT_ATTRIBUTES
    }
    assert {attribute for _, attribute in uses} == HOLDOUT_ATTRIBUTES
    assert [use for use in uses if not any(map(use[0].is_relative_to, ALLOWED_PATHS))] == []
