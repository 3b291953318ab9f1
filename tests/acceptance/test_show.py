import json

import pytest

from ratchet.kernel.errors import UsageError
from ratchet.runner.mcp import views as mcp_views
from ratchet.runner.mcp.jobs import to_json
from ratchet.runner.reporting.show import show_candidate, show_generation
from ratchet.runner.reporting.status import status
from tests.support.finished_run import HOLDOUT_MARKER, finished_experiment_fixture  # noqa: F401


def test_show_prints_diff_trial_and_cost_of_latest_generation_by_default(finished_experiment):
    view = finished_experiment.run_json("show")
    assert (view["generation"], view["outcome"], view["review"]) == (9, "deployed", "APPROVED")
    assert "-FIRST = 10\n+FIRST = 20\n" in view["diff"]
    assert (view["tokens"], view["usd"]) == (240, pytest.approx(240e-6))
    [trial] = finished_experiment.execute_sql("SELECT verdict FROM trials WHERE generation = 9")
    case_count = len(json.loads(trial["verdict"])["challenger"])
    assert view["best"]["trial"]["evidence"]["challenger"]["count"] == case_count
    assert "+FIRST = 20" in finished_experiment.run_cli("show", 9).stdout


def test_show_prints_prompt_reply_and_gates_as_plain_text_for_candidate(finished_experiment):
    number = show_generation(finished_experiment.root, 4).best.candidate
    text = finished_experiment.run_cli("show", "--candidate", number).stdout
    assert "Prompt (propose, test-001)" in text
    assert "Reply (review" in text
    assert "policy passed" in text
    assert "\\x1b[31m" in text
    assert "\x1b" not in text


def test_show_labels_initial_program_instead_of_printing_its_stored_outcome(finished_experiment):
    heading = finished_experiment.run_cli("show", "--candidate", 1).stdout.splitlines()[0]
    assert heading == "Candidate 1: the initial program of a run"


def test_show_returns_only_trial_verdict_when_holdout_is_false(finished_experiment):
    assert HOLDOUT_MARKER in repr(show_generation(finished_experiment.root, 7))
    views = [show_generation(finished_experiment.root, number, holdout=False) for number in range(1, 10)]
    views += [show_candidate(finished_experiment.root, number, holdout=False) for number in range(1, 11)]
    assert HOLDOUT_MARKER not in repr(views)
    assert "mean gain" not in repr(views)
    assert vars(views[6].best.trial) == {"verdict": "failed", "evidence": None}


@pytest.mark.parametrize("number", [0, 99, 10**30])
def test_show_reports_valid_range_when_number_does_not_exist(finished_experiment, number):
    with pytest.raises(UsageError, match="generations are 1 to 9"):
        show_generation(finished_experiment.root, number)
    with pytest.raises(UsageError, match="The latest is 10"):
        show_candidate(finished_experiment.root, number)


def test_mcp_views_equal_the_api_views_when_holdout_is_false(finished_experiment):
    root = finished_experiment.root
    pairs = [(mcp_views.get_status(root, 5), status(root, holdout=False, latest=5))]
    for number in range(1, 10):
        pairs.append(
            (mcp_views.get_generation(root, number, None), show_generation(root, number, holdout=False))
        )
        pairs.append(
            (mcp_views.get_candidate(root, number, None), show_candidate(root, number, holdout=False))
        )
    for actual, expected in pairs:
        assert json.loads(to_json(actual)) == json.loads(to_json(expected))
