import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

from ratchet.kernel.ledger import Ledger
from tests.support import crash_injection
from tests.support.crash_injection import CrashPoint, make_crashing_command
from tests.support.experiments import (
    RATCHET,
    Experiment,
    is_review_prompt,
    make_improving_model,
    make_models_config,
    make_program,
    make_reply,
    wait_until,
)
from tests.support.model_server import ModelServer

SEND, GIT = "ratchet.sandbox.inside.runtime.frames.send_message", "ratchet.kernel.git.repository.Repo.run_git"
SWAP = "ratchet.kernel.promotion.promote.swap_ref"
STEPS = {
    "reply received": CrashPoint("after", "ratchet.runner.llm.gateway.ModelGateway.call_model", "'propose'"),
    "mid-screening": CrashPoint(
        "before", "ratchet.kernel.ledger.candidates.CandidateRepository.save_screening_result"
    ),
    "review received": CrashPoint("after", "ratchet.runner.llm.gateway.ModelGateway.call_model", "'review'"),
    "mid-trial": CrashPoint("after", "ratchet.kernel.evaluation.trial.Trial._score_pair", nth=3),
    "verdict recorded": CrashPoint(
        "before", "ratchet.runner.evolution.population.ArchivePopulation.add_results"
    ),
    "commit half made": CrashPoint("after", GIT, "'update-index'"),
    "commit made": CrashPoint("after", "ratchet.kernel.git.repository.Repo.create_commit"),
    "ledger written": CrashPoint("before", SWAP),
    "ref moved": CrashPoint("after", SWAP),
    "checkout half done": CrashPoint("before", GIT, "'checkout-index'"),
    "successor started": CrashPoint(
        "after", "ratchet.runner.process.supervisor.SupervisorClient.start_successor"
    ),
    "acknowledge sent": CrashPoint("after", SEND, "'acknowledge'"),
    "active sent": CrashPoint("after", SEND, "'step': 'active'"),
    "revert's commit made": CrashPoint(
        "after", "ratchet.kernel.git.repository.Repo.commit_tree", "Revert", successor_fails=True
    ),
    "revert's ledger written": CrashPoint("before", SWAP, nth=2, successor_fails=True),
    "revert's ref moved": CrashPoint("after", SWAP, nth=2, successor_fails=True),
    "revert's checkout half done": CrashPoint("before", GIT, "'checkout-index'", 2, successor_fails=True),
    "revert's checkout done": CrashPoint(
        "before", "ratchet.kernel.promotion.promote._record_revert", successor_fails=True
    ),
}
SUCCESSOR_STEPS = {
    "lanes received": CrashPoint(
        "after", "ratchet.runner.runtime.experiment_runtime.ExperimentRuntime.receive_lanes"
    ),
    "ready unsent": CrashPoint("before", SEND, "'ready'"),
    "ready sent": CrashPoint("after", SEND, "'ready'"),
    "lock taken": CrashPoint("before", SEND, "'step': 'active'"),
}
KILLED = -signal.SIGKILL


def count_finished_generations(experiment):
    return len(experiment.execute_sql("SELECT 1 FROM generations WHERE outcome NOT NULL"))


def run_until_crash(experiment, step, target, generations):
    marker = experiment.root.parent / f"crashed-{time.monotonic_ns()}"
    run = experiment.run_cli(
        "evolve",
        "--generations",
        generations,
        command=make_crashing_command(step, marker, target),
        expect=None,
    )
    assert marker.exists(), f"{step} was never reached\n{run.stdout}\n{run.stderr}"
    assert "Traceback" not in run.stderr
    return run


def test_evolve_loses_no_records_after_consecutive_crashes(tmp_path):
    crashes = [
        ("reply received", "self"),
        ("review received", "self"),
        ("ledger written", "self"),
        ("checkout half done", "launcher"),
    ]
    with ModelServer(make_improving_model()) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        for name, target in crashes:
            run = run_until_crash(experiment, STEPS[name], target, 1)
            assert run.returncode == (3 if target == "self" else KILLED)
        crash_injection.wait_for_shutdown(experiment)
        status = experiment.run_json("evolve")
    assert [entry["outcome"] for entry in status["history"]] == ["deployed"]
    assert (len(server.prompts), status["trials"]) == (2, 1)
    assert (experiment.root / "solution.py").read_text() == make_program(1)
    crash_injection.assert_run_is_consistent(experiment, initial_commit, 1)


@pytest.mark.long
@pytest.mark.parametrize("target", ["self", "launcher"])
def test_evolve_resumes_after_crash_at_every_named_step(tmp_path, target):
    """Each run resumes from the previous crash and continues to the next crash step."""
    with ModelServer(make_improving_model()) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        initial_commit, final_records = experiment.run_git("rev-parse", "HEAD"), set()
        for name, step in (STEPS | SUCCESSOR_STEPS).items():
            run = run_until_crash(experiment, step, target, count_finished_generations(experiment) + 2)
            assert run.returncode == (KILLED if target == "launcher" else 3 if name in STEPS else 0), name
            crash_injection.wait_for_shutdown(experiment)
            crash_injection.assert_branch_is_verified(experiment, initial_commit)
            if target == "self":
                experiment.assert_no_leaked_resources()
            assert final_records <= (final_records := crash_injection.get_final_records(experiment)), name
        generations = count_finished_generations(experiment) + 1
        status = experiment.run_json("evolve", "--generations", generations)
    # A revert that the ledger did not record leaves the promotion, which the resumed run validates again.
    reverts = sum(step.successor_fails for step in STEPS.values()) - 1
    reverts += len(SUCCESSOR_STEPS) if target == "self" else 0
    outcomes = Counter(entry["outcome"] for entry in status["history"])
    assert outcomes == {"deploy_failed": reverts, "deployed": generations - reverts}
    assert len(server.prompts) == 2 * generations
    assert final_records <= crash_injection.get_final_records(experiment)
    crash_injection.assert_run_is_consistent(experiment, initial_commit, generations)


@pytest.mark.long
def test_handover_transfers_pending_calls_within_concurrency_limit(tmp_path):
    lock, in_flight, in_flight_counts, improving_model = threading.Lock(), set(), [], make_improving_model()

    def respond(prompt):
        with lock:
            in_flight.add(threading.get_ident())
            in_flight_counts.append(len(in_flight))
            number, text = len(in_flight_counts), improving_model(prompt)
        if number == 1:
            wait_until(lambda: len(in_flight_counts) > 1)
        if number == 2:  # sent by the first controller, answered after the handover
            wait_until(lambda: count_finished_generations(experiment))
            text = make_reply(make_program(100))
        time.sleep(0.05)
        with lock:
            in_flight.remove(threading.get_ident())
        return text

    with ModelServer(respond) as server:
        search = {"model_calls": 2, "generations": 6}
        experiment = Experiment(tmp_path, models=make_models_config(server), search=search)
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        experiment.run_cli("evolve")
    assert max(in_flight_counts) == 2
    assert (experiment.root / "solution.py").read_text() == make_program(100)
    assert sum(not is_review_prompt(prompt) for prompt in server.prompts) == 6
    crash_injection.assert_run_is_consistent(experiment, initial_commit, 6)


@pytest.mark.parametrize("target", ["launcher", pytest.param("controller", marks=pytest.mark.long)])
def test_evolve_stops_as_interrupted_on_sigterm(tmp_path, target):
    released = threading.Event()
    with ModelServer(lambda _: released.wait(120) and "") as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        with experiment.start_cli("evolve") as run:
            wait_until(lambda: server.prompts)
            os.kill(run.pid if target == "launcher" else experiment.run_json("status")["pid"], signal.SIGTERM)
            run.communicate(timeout=120)
        released.set()
    assert run.returncode == 130
    assert experiment.execute_sql("SELECT stop_reason FROM branches") == [{"stop_reason": "interrupted"}]
    assert experiment.execute_sql("SELECT state FROM calls") == [{"state": "lost"}]
    assert crash_injection.list_processes(experiment) == []
    experiment.assert_no_leaked_resources()


@pytest.mark.long
def test_evolve_ignores_sighup_under_nohup(tmp_path):
    def send_sighup(prompt):
        os.killpg(run.pid, signal.SIGHUP)
        return make_improving_model()(prompt)

    with ModelServer(send_sighup) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server))
        with experiment.start_cli("evolve", command=("nohup", RATCHET)) as run:
            run.communicate(timeout=300)
    assert (run.returncode, experiment.get_outcomes()) == (0, ["deployed"])


@pytest.mark.long
def test_offline_search_produces_same_candidates_when_killed_and_resumed(tmp_path):
    search = {"candidates": 6, "generations": 5}
    experiment = Experiment(tmp_path, {"solution.py": make_program(3)}, search=search)
    initial_commit = experiment.run_git("rev-parse", "HEAD")
    experiment.run_cli("evolve", "--seed", 7)
    assert "deployed" in experiment.get_outcomes()

    experiment.run_git("switch", "--create", "evolve/killed", initial_commit)
    experiment.run_cli("evolve", "--seed", 7, "--generations", 0)
    steps = [
        CrashPoint("after", "ratchet.kernel.ledger.candidates.CandidateRepository.save_proposal", nth=3),
        CrashPoint(
            "after", "ratchet.kernel.ledger.candidates.CandidateRepository.save_screening_result", nth=4
        ),
        *(STEPS[name] for name in ("mid-trial", "commit made", "ref moved")),
        CrashPoint(
            "before", "ratchet.kernel.ledger.candidates.CandidateRepository.save_screening_result", nth=5
        ),
    ]
    for step in steps:
        run_until_crash(experiment, step, "launcher", 5)
    experiment.run_cli("evolve", "--seed", 7)

    query = (
        "SELECT generation, tree, score FROM candidates WHERE branch = ? AND stage = 'screened' ORDER BY id"
    )
    assert experiment.execute_sql(query, "evolve/killed") == experiment.execute_sql(query, "evolve/test")
    query = "SELECT json_extract(state, '$.archive.counts') AS draws FROM searches"
    uninterrupted, killed = experiment.execute_sql(query)
    assert uninterrupted == killed


@pytest.mark.long
def test_evolve_resumes_when_options_and_champion_change(tmp_path):
    with ModelServer(make_improving_model()) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server), search={"candidates": 4})
        run_until_crash(
            experiment,
            CrashPoint(
                "before", "ratchet.kernel.ledger.candidates.CandidateRepository.save_screening_result", nth=3
            ),
            "self",
            3,
        )
        answered_calls = experiment.execute_sql("SELECT candidate FROM calls WHERE state = 'answered'")
        request_count = len(server.prompts)
        experiment.commit_files({"solution.py": make_program(50)})
        manual_commit = experiment.run_git("rev-parse", "HEAD")
        experiment.run_cli("evolve", "--model", "offline", "--candidates", 1, "--generations", 1)
        assert experiment.get_outcomes() == ["rejected"]
        status = experiment.run_json("evolve", "--model", "offline", "--candidates", 20, "--generations", 2)
        assert len(server.prompts) == request_count
        assert experiment.run_json("evolve", "--generations", 1)["history"] == status["history"]
        assert experiment.run_json("evolve", "--generations", 3)["generation"] == 3
    screened = experiment.execute_sql("SELECT id AS candidate FROM candidates WHERE stage = 'screened'")
    assert all(row in screened for row in answered_calls)
    assert experiment.run_git("rev-list", manual_commit, "^HEAD") == ""
    experiment.assert_no_leaked_resources()


@pytest.mark.long
def test_evolve_resumes_unfinished_policy_generation_without_policy_files(tmp_path):
    experiment = Experiment(tmp_path)
    experiment.run_cli("evolve")
    with Ledger(experiment.root) as ledger:
        ledger.open_branch("evolve/test").generations.begin_generation(
            "policy", experiment.run_git("rev-parse", "HEAD"), run_id=1, pid=0
        )
    assert experiment.run_json("evolve", "--generations", 3)["generation"] == 3
    assert experiment.get_outcomes()[1] == "generation_failed"


def test_controller_exits_without_traceback_when_launcher_has_exited():
    orphan_script = "import socket, ratchet.runner.process.supervisor as s; "
    orphan_script += "s.SupervisorClient(socket.socketpair()[0]).report_active()"
    completed = subprocess.run([sys.executable, "-c", orphan_script], capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (1, "")
