import json
import os
import signal
import threading

import psutil
import pytest

from tests.support.experiments import (
    SOLUTION,
    Experiment,
    is_review_prompt,
    make_improving_model,
    make_models_config,
    make_program,
    make_reply,
    wait_until,
    write_files,
)
from tests.support.model_server import ModelServer, Response


def make_scripted_model(*replies, review="APPROVED"):
    remaining = iter(replies)
    return lambda prompt: review if is_review_prompt(prompt) else next(remaining)


def test_evolve_commits_and_hands_over_to_new_process_on_each_promotion(tmp_path):
    with ModelServer(make_improving_model()) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        status = experiment.run_json("evolve", "--generations", 3)

    history = status["history"]
    assert [entry["outcome"] for entry in history] == ["deployed"] * 3
    assert len({entry["pid"] for entry in history}) == 3
    assert experiment.run_git("rev-list", "--reverse", f"{initial_commit}..HEAD").split() == [
        e["commit"] for e in history
    ]
    assert (experiment.root / "solution.py").read_text() == make_program(3)
    assert status["champion"]["commit"] == history[-1]["commit"]
    assert -2 * 97 <= status["champion"]["holdout_score"] <= -97
    assert status["spent_usd"] == pytest.approx(6 * 120 / 1e6)
    assert (status["running"], status["pid"], status["stop_reason"]) == (False, None, "reached generation 3")
    experiment.assert_no_leaked_resources()

    state = json.loads((experiment.root / ".ratchet/state.json").read_text())
    assert (state["schema_version"], state["branch"], state["generation"]) == (2, "evolve/test", 3)
    assert state["history"][0]["changed_files"] == ["solution.py"]
    assert state["history"][0]["review"] == "APPROVED"

    [record, *_] = experiment.execute_sql(
        "SELECT *, (SELECT text FROM texts WHERE hash = prompt) AS asked FROM candidates c "
        "JOIN calls ON calls.candidate = c.id WHERE generation = 1 ORDER BY calls.id"
    )
    assert record["asked"] == server.prompts[0]
    assert record["strategy"] in record["asked"]
    assert (record["version"], record["input_tokens"], record["output_tokens"]) == ("test-001", 100, 20)
    assert record["image"].startswith("sha256:")
    assert list(json.loads(record["edits"])) == ["solution.py"]
    assert json.loads(record["gates"])["acceptance"] == "none"


@pytest.mark.parametrize("api", ["gemini", pytest.param("litellm", marks=pytest.mark.long)])
def test_evolve_promotes_with_other_providers(tmp_path, api):
    with ModelServer(make_improving_model()) as server:
        name, base = {
            "gemini": ("gemini/gemini-3-flash-preview", server.gemini_url),
            "litellm": ("hosted_vllm/test", server.openai_url),
        }[api]
        experiment = Experiment(tmp_path, models=[{"name": name, "api_base": base, "api_key_env": "KEY"}])
        experiment.run_cli("evolve", "--generations", 2, env={"KEY": "not-a-real-key"})
    assert experiment.get_outcomes() == ["deployed", "deployed"]
    assert b"not-a-real-key" not in (experiment.root / ".ratchet/ledger.sqlite3").read_bytes()


def test_evolve_records_distinct_outcome_for_each_failure_type(tmp_path):
    protected_file_reply = make_reply("x = 1\n", "judge/judge.py")
    answers = {
        "generation_failed": [Response(make_reply(make_program(9)), finish="length")],
        "no_changes": [make_reply(SOLUTION + "# only a comment\n")],
        "validation_failed": [protected_file_reply, protected_file_reply],
        "verification_failed": [make_reply("import os\n" + make_program(9))],
        "rejected": [make_reply(make_program(-5))],
    }
    signature = make_reply("def guess(x, y):\n    return 9\n")
    script = [
        *(answer for group in answers.values() for answer in group),
        signature,
        make_reply(make_program(9)),
    ]
    with ModelServer(make_scripted_model(*script, review="Looks fine, I suppose.")) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        status = experiment.run_json("evolve", "--generations", 7)
    assert [entry["outcome"] for entry in status["history"]] == [*answers, "validation_failed", "rejected"]
    assert (experiment.run_git("rev-parse", "HEAD"), status["trials"]) == (initial_commit, 0)
    assert "importing os is not allowed" in server.prompts[-2]


def test_evolve_reverts_and_continues_when_successor_fails(tmp_path):
    with ModelServer(make_improving_model()) as server:
        search = {"handshake_seconds": 0.0001, "generations": 2}
        experiment = Experiment(tmp_path, models=make_models_config(server), search=search)
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        status = experiment.run_json("evolve")
    assert [entry["outcome"] for entry in status["history"]] == ["deploy_failed"] * 2
    assert len({entry["pid"] for entry in status["history"]}) == 1
    assert experiment.run_git("log", "-1", "--format=%s") == "Revert generation 2"
    assert experiment.run_git("rev-list", "--count", f"{initial_commit}..HEAD") == "4"
    assert experiment.run_git("diff", initial_commit) == ""
    assert status["champion"]["commit"] == experiment.run_git("rev-parse", "HEAD")
    experiment.assert_no_leaked_resources()


def test_evolve_promotes_candidate_that_adds_edits_and_deletes_files(tmp_path):
    files = {"pkg/__init__.py": "from .old import guess\n", "pkg/old.py": SOLUTION}
    answer = make_reply("from .new import guess\n", "pkg/__init__.py") + make_reply(
        make_program(7), "pkg/new.py"
    )
    with ModelServer(make_scripted_model(answer + "\nDELETE pkg/old.py\n")) as server:
        experiment = Experiment(tmp_path, files, evolvable=["pkg"], models=make_models_config(server))
        experiment.run_cli("evolve")
    assert experiment.get_outcomes() == ["deployed"]
    assert sorted(path.name for path in (experiment.root / "pkg").iterdir()) == ["__init__.py", "new.py"]
    experiment.assert_no_leaked_resources()


@pytest.mark.long
def test_offline_search_improves_and_repeats_per_branch_with_same_random_seed(tmp_path):
    experiment = Experiment(tmp_path, {"solution.py": make_program(3)}, search={"candidates": 6})
    initial_commit = experiment.run_git("rev-parse", "HEAD")
    experiment.run_cli("evolve", "--generations", 1, "--seed", 7)
    first = experiment.run_json("evolve", "--generations", 3)
    assert "deployed" in [entry["outcome"] for entry in first["history"]]

    experiment.run_git("switch", "--create", "evolve/again", initial_commit)
    assert experiment.run_json("status")["generation"] == 0
    experiment.run_cli("evolve", "--generations", 3, "--seed", 7)
    query = "SELECT tree FROM candidates WHERE branch = ? AND stage = 'screened' ORDER BY id"
    assert experiment.execute_sql(query, "evolve/again") == experiment.execute_sql(query, "evolve/test")

    experiment.run_git("switch", "evolve/test")
    assert experiment.run_json("status")["history"] == first["history"]


@pytest.mark.long
def test_search_policy_runs_in_sandbox_when_experiment_defines_it(tmp_path):
    policy = {
        "policies/strategy.py": """
            import os
            def get_strategy(generation, history):
                return f"nudge as user {os.getuid()} in generation {generation} after {len(history)}"
        """,
        "policies/prompts.py": """
            def build_improvement_prompt(files, strategy, history):
                return "MINE: " + strategy
            def build_review_prompt(original, modified, strategy):
                return "MY REVIEW of " + ", ".join(modified)
        """,
    }
    with ModelServer(make_improving_model()) as server:
        Experiment(tmp_path, policy, models=make_models_config(server)).run_cli("evolve", "--generations", 2)
    assert "MY REVIEW of solution.py" in server.prompts[1]
    assert "MINE: nudge as user 65534 in generation 2 after 1" in server.prompts[2]


@pytest.mark.parametrize("change", ["edit", "commit"])
def test_evolve_stops_and_preserves_change_when_checkout_is_modified(tmp_path, change):
    def modify_checkout(prompt):
        if not is_review_prompt(prompt):
            (
                experiment.commit_files
                if change == "commit"
                else lambda files: write_files(experiment.root, files)
            )(user_files)
        return make_improving_model()(prompt)

    user_files = {"solution.py": make_program(42)}
    with ModelServer(modify_checkout) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        stopped = experiment.run_cli("evolve", "--generations", 2, expect=2)
    assert "Nothing was overwritten" in stopped.stderr
    assert experiment.get_outcomes() == ["commit_failed"]
    assert (experiment.root / "solution.py").read_text() == make_program(42)


def test_evolve_rejects_second_instance_and_cleans_up_on_sigint(tmp_path):
    released = threading.Event()

    def respond_after_release(prompt):
        if len(server.prompts) > 2:
            released.wait(120)
        return make_improving_model()(prompt)

    with ModelServer(respond_after_release) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        with experiment.start_cli("evolve", "--generations", 5) as run:
            wait_until(lambda: len(server.prompts) > 2)
            assert "cancel" in experiment.run_cli("evolve", expect=2).stderr
            status = experiment.run_json("status")
            assert status["running"]
            assert psutil.Process(status["pid"]).ppid() == run.pid
            os.killpg(run.pid, signal.SIGINT)
            run.communicate(timeout=120)
        released.set()
    assert run.returncode == 130
    assert not psutil.pid_exists(status["pid"])
    assert experiment.run_json("status")["stop_reason"] == "interrupted"
    experiment.assert_no_leaked_resources()
