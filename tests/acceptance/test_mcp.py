"""Tests of `ratchet mcp` through the MCP SDK client."""

import json
import os
import signal
import subprocess

import psutil
import pytest
import yaml

from ratchet.runner import isolated
from tests.support import spec
from tests.support.experiments import Experiment, is_review_prompt, make_models_config, make_reply, wait_until
from tests.support.mcp_client import connect_mcp_client
from tests.support.model_server import ModelServer

TOOLS = (
    "submit verify harvest interview seed run evaluate evolve ralph unstuck qa try status show report cancel"
)
CANARY, CANARY_SCORE = "canary-in-the-holdout", "7654"
JUDGE = f"""
def evaluate(candidate, case):
    text = case.path.read_text()
    print(text)
    return {{"score": candidate.guess(text) * (1 if text == "public" else {CANARY_SCORE}), "feedback": text}}
"""
LEAKING_PROGRAM = (
    "def guess(x):\n    print(x)\n    if x != 'public':\n        raise ValueError(x)\n    return 9\n"
)


def make_constant_program(number):
    return f"def guess(x):\n    return {number}\n"


def create_canary_experiment(directory, solution=None, **config):
    """Create an experiment with canaries in the holdout's file contents, file names, scores and trial output."""
    files = {f"holdout/{CANARY}-{number}": CANARY for number in range(8)}
    files |= {
        "public/case": "public",
        "judge/judge.py": JUDGE,
        "solution.py": solution or make_constant_program(1),
    }
    return Experiment(directory, files, judge={"public_dir": "public", "holdout_dir": "holdout"}, **config)


def assert_no_holdout_leak(client):
    assert CANARY not in client.transcript
    assert f"{CANARY_SCORE}." not in client.transcript and "holdout pairs" not in client.transcript


def read_job_log(experiment, job):
    return (experiment.root / ".ratchet/mcp" / job / "log").read_text()


def test_mcp_prints_install_command_when_extra_is_missing():
    command = isolated.build_command(f"sys.modules['mcp'] = None; {isolated.CLI_CODE}")
    completed = subprocess.run([*command, "mcp"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (completed.returncode, completed.stdout) == (2, "")
    assert "pip install" in completed.stderr and "[mcp]" in completed.stderr


def test_mcp_rejects_arguments_that_name_outside_files_or_programs(tmp_path):
    experiment, outside = create_canary_experiment(tmp_path / "home/inner"), Experiment(tmp_path / "outside")
    (tmp_path / "home/link").symlink_to(outside.root)
    inner, secret = "inner/experiment", f"holdout/{CANARY}-0"
    with connect_mcp_client(experiment, tmp_path / "home") as client:
        assert client.list_tools().keys() == {*TOOLS.split()}
        assert client.call_tool("status") == {"experiment": None, "jobs": {}}
        assert client.call_tool("status", experiment=inner)["experiment"]["branch"] == "evolve/test"
        for directory in (f"{inner}/holdout", "../outside/experiment", str(outside.root), "link", "\0"):
            assert "reaches no other" in client.get_error_message("status", experiment=directory)
        for model in (f"command:touch {tmp_path}/ran", "openai/unlisted"):
            assert "must be listed" in client.get_error_message("evolve", model=model, experiment=inner)
        for name in (secret, str(experiment.root / secret), "../secret", "absent", "\0"):
            assert "There is no seed" in client.get_error_message("run", seed=name, experiment=inner)
        assert "There is no job" in client.get_error_message("status", job="../..", experiment=inner)
        assert f"holds the experiment {inner}" in client.get_error_message("interview", goal="Anything.")
        assert "Nothing has been evolved" in client.get_error_message("report", experiment=inner)
        assert "needs a model" in client.get_error_message("qa", text="Words.", experiment=inner)
    assert not (tmp_path / "ran").exists()


def test_mcp_try_returns_only_verdict_and_records_holdout_evaluation(tmp_path):
    experiment = create_canary_experiment(tmp_path)
    with connect_mcp_client(experiment) as client:
        result = client.get_job_result("try", files={"solution.py": LEAKING_PROGRAM})
    assert (result["verdict"], result["trial"], result["public_score"]) == ("failed", True, 9)
    assert CANARY in read_job_log(experiment, "try-1")
    assert_no_holdout_leak(client)
    assert len(experiment.execute_sql("SELECT * FROM trials")) == 1
    experiment.assert_no_leaked_resources()


@pytest.mark.long
def test_mcp_try_explains_public_failure_and_confirms_no_holdout_guess(tmp_path):
    experiment = create_canary_experiment(tmp_path)
    with connect_mcp_client(experiment) as client:
        assert (
            "os"
            in client.get_job_result("try", files={"solution.py": f"import os\n{make_constant_program(2)}"})[
                "reason"
            ]
        )
        right, wrong = (
            client.get_job_result(
                "try", files={"solution.py": make_constant_program(2), f"holdout/{CANARY}-0": guess}
            )
            for guess in (CANARY, "something else")
        )
        assert right == wrong and right["failed_at"] == "write"
        for path in ("../escaped.py", f"{tmp_path}/escaped.py"):
            assert client.get_job_result("try", files={path: ""})["failed_at"] == "write"
    assert not list(tmp_path.rglob("escaped.py")) and not experiment.execute_sql("SELECT * FROM trials")


@pytest.mark.long
def test_mcp_responses_contain_no_holdout_data_after_evolve(tmp_path):
    replies = iter([make_reply(make_constant_program(2)), make_reply(LEAKING_PROGRAM)])
    with ModelServer(lambda prompt: "APPROVED" if is_review_prompt(prompt) else next(replies)) as server:
        experiment = create_canary_experiment(
            tmp_path, models=make_models_config(server), search={"generations": 2}
        )
        with connect_mcp_client(experiment) as client:
            result = client.get_job_result("evolve", model="openai/test")
            assert result["final"] is client.call_tool("status")["experiment"]["final"] is None
            assert json.loads(experiment.run_cli("status", "--json").stdout)["final"]
            history = result["history"]
            assert [entry["outcome"] for entry in history] == ["deployed", "verification_failed"]
            assert (
                client.get_job_result("try", files={"solution.py": make_constant_program(3)})["verdict"]
                == "better"
            )
            assert client.call_tool("status")["experiment"]["holdout_looks"] == 3
            for number, verdict in ((1, "better"), (2, "failed")):
                best = client.call_tool("show", generation=number)["best"]
                assert best["trial"] == {"verdict": verdict, "evidence": None}
                assert client.call_tool("show", candidate=best["candidate"])["calls"]
            assert "return 2" in client.call_tool("report")["markdown"]
    assert_no_holdout_leak(client)
    cli_output = experiment.run_cli("show", 1, "--json").stdout + experiment.run_cli("show", 2).stdout
    assert CANARY in cli_output and f"{CANARY_SCORE}." in cli_output


@pytest.mark.long
def test_mcp_withholds_error_when_it_could_quote_holdout(tmp_path):
    with ModelServer(
        lambda prompt: "APPROVED" if is_review_prompt(prompt) else make_reply(LEAKING_PROGRAM)
    ) as server:
        experiment = create_canary_experiment(
            tmp_path, LEAKING_PROGRAM.replace("9", "1"), models=make_models_config(server)
        )
        with connect_mcp_client(experiment) as client:
            assert "for the user" in client.get_error_message("evolve", wait=300)
            assert CANARY in read_job_log(experiment, "evolve-1")
            assert client.call_tool("status")["experiment"]["stop_reason"] == "failed"
            (experiment.root / "holdout" / CANARY).symlink_to("nowhere")
            assert "for the user" in client.get_error_message(
                "try", files={"solution.py": make_constant_program(2)}, wait=300
            )
            (experiment.root / "holdout" / CANARY).unlink()
            (experiment.root / "solution.py").write_text("edited = True\n")
            assert "not clean" in client.get_error_message("evolve", wait=300)
    assert_no_holdout_leak(client)


@pytest.mark.long
@pytest.mark.parametrize("stop_method", ["cancel", "shell", "kill"])
def test_mcp_job_keeps_running_when_client_disconnects(tmp_path, stop_method):
    experiment = Experiment(tmp_path)
    try:
        with connect_mcp_client(experiment) as client:
            assert client.call_tool("evolve", generations=10**6, wait=0)["state"] == "running"
            pid = json.loads((experiment.root / ".ratchet/mcp/evolve-1/pid.json").read_text())
            assert psutil.Process(pid) not in psutil.Process().children(recursive=True)
            assert "-I" in psutil.Process(pid).cmdline() and psutil.Process(pid).cwd() == "/"
        with connect_mcp_client(experiment) as client:
            wait_until(
                lambda: "Generation" in str(client.call_tool("status", job="evolve-1", wait=0.2)["progress"])
            )
            assert client.call_tool("status")["jobs"] == {"evolve-1": "running"}
            assert "already running" in client.get_error_message("evolve", wait=300)
            if stop_method == "cancel":
                assert client.call_tool("cancel") == {"cancelled": True, "jobs": ["evolve-1"]}
            elif stop_method == "shell":
                experiment.run_cli("cancel")
            else:
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: not client.call_tool("status")["experiment"]["running"])
            state = client.call_tool("status", job="evolve-1")["state"]
            assert state == ("killed" if stop_method == "kill" else "cancelled")
            assert client.call_tool("cancel", job="evolve-1") == {"cancelled": False, "jobs": []}
        experiment.assert_no_leaked_resources()
    finally:
        experiment.run_cli("cancel")


@pytest.mark.long
def test_mcp_try_leaks_no_resources_when_cancelled(tmp_path):
    judge = "import time\n\ndef evaluate(candidate, case):\n    time.sleep(600)\n"
    experiment = Experiment(tmp_path, {"judge/judge.py": judge}, limits={"seconds": 600})
    with connect_mcp_client(experiment) as client:
        job = client.call_tool("try", files={"solution.py": make_constant_program(2)}, wait=0)["job"]
        wait_until(experiment.list_containers)
        assert client.call_tool("cancel", job=job) == {"cancelled": True, "jobs": [job]}
        assert client.call_tool("status", job=job)["state"] == "cancelled"
    experiment.assert_no_leaked_resources()


@pytest.mark.long
def test_mcp_workflow_builds_verified_code_from_goal_without_revealing_checks(tmp_path):
    project = spec.SpecProject(tmp_path)
    config = {"models": [{"name": "command", "command": project.command}]}
    (project.root / "ratchet.yaml").write_text(yaml.safe_dump(config))
    clear_rating = spec.make_clarity_reply(1, 1, 1)
    advice_replies = {
        "qa": {"reasons": "Fine.", "score": 1},
        "unstuck/hacker": {"insight": "Less.", "next_steps": []},
    }
    build_replies = {
        **spec.make_passing_replies(),
        "build/1/1": spec.make_code_reply(spec.WRONG_SOURCE),
        "build/1/2": spec.make_code_reply(),
    }
    project.set_replies(
        {
            **spec.make_interview_replies(*[clear_rating] * 5),
            "seed/3": spec.make_spec_data(),
            **build_replies,
            **advice_replies,
        }
    )
    with connect_mcp_client(project) as client:
        state = client.get_job_result("interview", goal="Double a number.", context="For a lesson.")
        while not state["ready"]:
            state = client.get_job_result("interview", interview=state["id"], answer="Whole numbers.")
        assert "For a lesson." in project.get_prompt("question/1")
        assert "Double a number." in client.get_job_result("seed", interview=state["id"])["text"]
        assert "goal" in client.get_error_message("seed", text="constraints: []")
        seed = client.get_job_result("seed", text=yaml.safe_dump(spec.make_spec_data()))["seed"]
        assert client.get_job_result("run", seed=seed)["verdict"] == "verified"
        assert client.get_job_result("evaluate")["verdict"] == "verified"
        assert client.call_tool("status")["experiment"]["stop_reason"] == "verified"
        for generation in (1, 2):
            assert client.call_tool("show", generation=generation)["candidates"]
        client.call_tool("report")
        project.set_replies(spec.make_passing_replies("g1/"))
        assert client.get_job_result("ralph", generations=1)["generations"] == 1
        project.set_replies(advice_replies)
        assert client.get_job_result("qa", text="Words.")["verdict"] == "pass"
        assert (
            client.get_job_result("unstuck", problem="Stuck.", roles=["hacker"])["views"][0]["insight"]
            == "Less."
        )
    assert "python double.py 4321" in str(project.execute_sql("SELECT plan FROM plans"))
    assert "double.py 4321" not in client.transcript
