"""`submit`, and the sources that it shares with `try`, through the real command and sandbox."""

from random import Random

import pytest

import ratchet
from ratchet.kernel.experiment.cases import Cases
from ratchet.kernel.experiment.config import Judge
from ratchet.kernel.ledger import Ledger
from ratchet.kernel.names import create_state_directory
from ratchet.kernel.promotion.lock import RunLock
from ratchet.sandbox import package_data
from tests.support.experiments import JUDGE, Experiment, make_models_config, make_program, write_files
from tests.support.mcp_client import connect_mcp_client
from tests.support.model_server import ModelServer

FEEDBACK_JUDGE = JUDGE.replace(
    "return -abs(candidate.guess(x) - 100 * x)",
    'guess = candidate.guess(x)\n    return {"score": -abs(guess - 100 * x), "factor": guess / x, "feedback": "low"}',
)
HOLDOUT_MARKER = "told by a holdout case"
LEAKING_PROGRAM = """
def guess(x):
    if x != {public_input!r}:
        raise ValueError({marker!r}[::-1])
    return 99 * x
"""


def create_experiment(directory, **config):
    return Experiment(directory, {"judge/judge.py": FEEDBACK_JUDGE, "README.md": "Old.\n"}, **config)


def add_worktree(experiment):
    experiment.run_git("worktree", "add", "--quiet", "-b", "agent", "../agent")
    return experiment.root.parent / "agent"


def create_leaking_program():

    public_input = Random(Cases(Judge(public_cases=1), (), ()).get_public_cases()[0].seed).uniform(1, 2)
    return LEAKING_PROGRAM.format(public_input=public_input, marker=HOLDOUT_MARKER[::-1])


def test_submit_promotes_checkout_edits_and_keeps_ordinary_files_uncommitted(tmp_path):
    experiment = create_experiment(tmp_path)
    write_files(
        experiment.root, {"solution.py": make_program(50), "README.md": "New.\n", "notes.txt": "Idea.\n"}
    )
    result = experiment.run_json("submit", "-m", "Guess higher")
    assert (result["verdict"], result["outcome"], result["promoted"]) == ("better", "deployed", True)
    assert (result["feedback"], result["metrics"]["factor"]) == ("low", pytest.approx(50))
    assert (result["left_out"], result["champion_metrics"]) == (["README.md", "notes.txt"], {"factor": 0})
    assert result["reason"] == "it won its holdout trial"
    assert result["commit"] == experiment.run_git("rev-parse", "HEAD")
    assert experiment.run_git("show", "--format=", "--name-only") == "solution.py"
    assert "by submit: Guess higher" in experiment.run_git("log", "-1")
    assert experiment.run_git("status", "--porcelain").split() == ["M", "README.md", "??", "notes.txt"]
    status = ratchet.status(experiment.root)
    assert (status.promotions, status.trials, status.final, status.final_uses) == (1, 1, None, 0)


def test_submit_changes_nothing_when_another_run_holds_the_lock(tmp_path):
    experiment = create_experiment(tmp_path)
    write_files(experiment.root, {"solution.py": make_program(50)})
    create_state_directory(experiment.root)
    lock = RunLock(experiment.root)
    try:
        with pytest.raises(ratchet.UsageError, match="already running"):
            ratchet.submit(experiment.root)
    finally:
        lock.release()
    assert (experiment.root / "solution.py").read_text() == make_program(50)


@pytest.mark.long
def test_submit_keeps_only_gains_when_an_agent_loops_in_a_worktree(tmp_path):
    experiment = create_experiment(tmp_path)
    worktree, outcomes = add_worktree(experiment), []
    for files in (
        {"solution.py": make_program(10)},
        {"solution.py": make_program(5)},
        {"solution.py": make_program(20)},
        {},
        {"solution.py": make_program(30), "judge/judge.py": "def evaluate(candidate, case): return 1\n"},
    ):
        outcomes.append(ratchet.submit(write_files(worktree, files)).outcome)
    assert outcomes == ["deployed", "rejected", "deployed", "no_changes", "validation_failed"]
    assert experiment.get_outcomes() == outcomes
    assert (experiment.root / "solution.py").read_text() == make_program(20)
    assert (worktree / "solution.py").read_text() == make_program(30)
    assert ratchet.replay(experiment.root).reproduced
    assert "is protected" in experiment.run_cli("show", 5).stdout
    experiment.run_cli("evolve", "--generations", 6)


@pytest.mark.long
def test_submit_hides_holdout_errors_and_shares_significance_level_with_try(tmp_path):
    experiment = create_experiment(tmp_path)
    leaking = write_files(tmp_path / "leaking", {"solution.py": create_leaking_program()})
    for arguments in (("submit", leaking), ("try", leaking, "--verdict-only")):
        completed = experiment.run_cli(*arguments, expect=1)
        assert "Failed: it failed in its holdout trial" in completed.stdout
        assert HOLDOUT_MARKER not in completed.stdout + completed.stderr
    assert HOLDOUT_MARKER in experiment.run_cli("show", 1).stdout
    assert not experiment.run_json("submit", leaking, expect=1)["trial"]
    better = {"solution.py": make_program(50)}
    assert ratchet.attempt(experiment.root, better, trial=False).verdict == "untried"
    assert (
        "a level of 0.00083" in ratchet.submit(experiment.root, better, evidence=True).reason
    )  # 1% / (3 * 4)


@pytest.mark.long
def test_submit_holds_no_trial_when_review_vetoes(tmp_path):
    with ModelServer(lambda prompt: "REJECTED: it hard-codes the answer") as server:
        experiment = create_experiment(tmp_path, models=make_models_config(server))
        result = ratchet.submit(experiment.root, {"solution.py": make_program(100)})
    assert (result.verdict, result.trial, result.promoted) == ("not_better", False, False)
    assert "hard-codes" in result.reason


@pytest.mark.long
def test_submit_finishes_interrupted_generation_first(tmp_path):
    experiment = create_experiment(tmp_path)
    experiment.run_cli("evolve", "--generations", 0)
    with Ledger(experiment.root) as ledger:
        head = experiment.run_git("rev-parse", "HEAD")
        ledger.open_branch("evolve/test").generations.begin_generation("solution", head, 1, 1)
    assert ratchet.submit(experiment.root, {"solution.py": make_program(50)}).generation == 2
    assert experiment.get_outcomes() == ["generation_failed", "deployed"]


@pytest.mark.long
def test_submit_records_no_run_when_checkout_has_edited_configuration(tmp_path):
    experiment = create_experiment(tmp_path)
    configuration = (
        (experiment.root / "ratchet.yaml").read_text().replace("holdout_cases: 8", "holdout_cases: 9")
    )
    write_files(experiment.root, {"solution.py": make_program(50), "ratchet.yaml": configuration})
    result = ratchet.submit(experiment.root)
    assert (result.failed_at, result.generation, result.promoted) == ("write", None, False)
    assert "ratchet.yaml" in result.reason
    assert not experiment.execute_sql("SELECT * FROM runs")


@pytest.mark.long
def test_submit_names_commit_that_holds_checkout_edit_when_handshake_fails(tmp_path):
    experiment = create_experiment(tmp_path, search={"handshake_seconds": 0.0001})
    write_files(experiment.root, {"solution.py": make_program(50)})
    result = experiment.run_json("submit", expect=1)
    assert (result["outcome"], result["promoted"]) == ("deploy_failed", False)
    assert experiment.run_git("show", f"{result['commit']}:solution.py") == make_program(50).strip()


@pytest.mark.long
def test_submit_uses_policy_layer_when_strategy_changes(tmp_path):
    policies = {f"policies/{file.name}": file.read_text() for file in package_data.POLICIES.glob("*.py")}
    experiment = Experiment(tmp_path, policies)
    strategy = policies["policies/strategy.py"] + "\nimport os\n"
    assert ratchet.submit(experiment.root, {"policies/strategy.py": strategy}).failed_at == "policy"
    assert ratchet.status(experiment.root).history[0]["layer"] == "policy"


@pytest.mark.long
def test_mcp_submits_worktree_and_harvests_without_holdout_data(tmp_path):
    experiment = create_experiment(tmp_path)
    experiment.run_git("branch", "main")
    write_files(add_worktree(experiment), {"solution.py": make_program(50)})
    with connect_mcp_client(experiment) as client:
        assert "nothing to harvest" in client.get_error_message("harvest", wait=300)
        assert "not a git worktree" in client.get_error_message("submit", directory=str(tmp_path))
        assert "only one of" in client.get_error_message("try", directory="../agent", commit="agent")
        assert client.get_job_result("verify")["feedback"] == "low"
        assert (
            client.get_job_result("submit", files={"solution.py": create_leaking_program()})["verdict"]
            == "failed"
        )
        assert client.get_job_result("submit", directory="../agent")["promoted"]
        harvest = client.get_job_result("harvest", onto="main")
    assert experiment.run_git("show", f"{harvest['branch']}:solution.py") == make_program(50).strip()
    assert not any(text in client.transcript for text in (HOLDOUT_MARKER, "mean gain", '"final"'))
