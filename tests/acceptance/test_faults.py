import contextlib
import errno
import resource
import select
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
from docker.errors import NotFound

from ratchet.kernel.promotion.lock import find_lock_holder
from ratchet.sandbox import engine
from ratchet.sandbox.docker import run_directory
from ratchet.sandbox.image import build
from tests.support import crash_injection
from tests.support.experiments import (
    JUDGE,
    Experiment,
    is_review_prompt,
    make_improving_model,
    make_models_config,
    make_program,
    make_reply,
    wait_until,
)
from tests.support.model_server import ModelServer

# Tests block or break this judge at run time by creating flag files in a mounted directory.
FLAG_CONTROLLED_JUDGE = (
    JUDGE.replace("evaluate", "score")
    + """
import os, time

def evaluate(candidate, case):
    side = "holdout" if os.path.isdir("/cases/holdout") else "public"
    while os.path.exists(f"/data/flags/wait-{side}"):
        time.sleep(0.01)
    if os.path.exists(f"/data/flags/break-{side}"):
        raise RuntimeError(f"the {side} database is down")
    return score(candidate, case)
"""
)
FAILED_CANDIDATES_QUERY = "SELECT id FROM candidates WHERE outcome = 'verification_failed'"


def create_flag_controlled_experiment(tmp_path, server, **config):
    flags = tmp_path / "flags"
    flags.mkdir()
    flags.chmod(0o755)
    data = [{"path": str(flags), "side": "judge"}]
    files = {"judge/judge.py": FLAG_CONTROLLED_JUDGE}
    limits = {"seconds": 300}
    return Experiment(
        tmp_path, files, models=make_models_config(server), data=data, limits=limits, **config
    ), flags


def list_running_containers(experiment, program_name):
    container_ids = experiment.list_containers()
    return [
        c
        for c in engine.get_client().containers()
        if c["Id"] in container_ids and program_name in c["Command"]
    ]


def kill_containers(containers):
    assert containers
    for container in containers:
        with contextlib.suppress(OSError):  # the run removed it when the lane's other container exited
            engine.get_client().kill(container["Id"])


def mounts_holdout(container):
    return any(mount["Destination"] == "/cases/holdout" for mount in container["Mounts"])


class DockerProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy to the Docker engine. Setting `disconnected` drops its connections."""

    daemon_threads = True

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as daemon, contextlib.suppress(OSError):
                daemon.connect(engine._get_connection_settings()["base_url"].partition("://")[2])
                peers = {self.request: daemon, daemon: self.request}
                while True:
                    source = select.select(list(peers), [], [])[0][0]
                    if not (data := source.recv(1 << 16)) or self.server.disconnected:
                        return
                    peers[source].sendall(data)

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Relay)
        self.disconnected = False
        self.env = {"DOCKER_HOST": f"tcp://127.0.0.1:{self.server_address[1]}"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.mark.long
def test_evolve_records_no_candidate_failure_when_containers_are_killed_externally(tmp_path):
    improving_model = make_improving_model()

    def respond(prompt):
        if is_review_prompt(prompt):
            (flags / "wait-holdout").touch()
            kill_containers(
                list_running_containers(experiment, "candidate_job")
            )  # includes the policy container, idle until the handshake
        else:
            (flags / "wait-public").touch()
        return improving_model(prompt)

    with ModelServer(respond) as server:
        experiment, flags = create_flag_controlled_experiment(tmp_path, server)
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        with experiment.start_cli("evolve") as run:
            wait_until(
                lambda: server.prompts and experiment.execute_sql("SELECT 1 FROM calls WHERE reply NOT NULL")
            )
            for name in ("judge_job", "candidate_job"):
                time.sleep(0.5)
                kill_containers(wait_until(lambda name=name: list_running_containers(experiment, name)))
            (flags / "wait-public").unlink()
            judges = wait_until(
                lambda: list(filter(mounts_holdout, list_running_containers(experiment, "judge_job")))
            )
            time.sleep(0.5)
            kill_containers(judges)
            (flags / "wait-holdout").unlink()
            _, output = run.communicate(timeout=300)
    assert (run.returncode, experiment.get_outcomes()) == (0, ["deployed"]), output
    crash_injection.assert_run_is_consistent(experiment, initial_commit, 1)


@pytest.mark.long
@pytest.mark.parametrize("phase", ["screening", "trial", "handshake"])
def test_evolve_stops_without_candidate_failure_when_docker_disconnects(tmp_path, phase):
    improving_model = make_improving_model()

    def respond(prompt):
        if not disconnected and phase != "handshake" and is_review_prompt(prompt) == (phase == "trial"):
            disconnect_docker("candidate_job")
        elif not disconnected and is_review_prompt(prompt):
            (flags / "wait-holdout").touch()
            threading.Thread(target=disconnect_lane_during_trial).start()
        time.sleep(0.3)
        return improving_model(prompt)

    def disconnect_docker(name):
        disconnected.append(True)
        proxy.disconnected = True
        kill_containers(
            [
                container
                for container in list_running_containers(experiment, name)
                if not mounts_holdout(container)
            ]
        )

    def disconnect_lane_during_trial():
        lane = list_running_containers(experiment, "candidate_job")
        wait_until(lambda: len(list_running_containers(experiment, "_job")) == len(lane) + 4)
        time.sleep(2)
        disconnected.append(True)
        proxy.disconnected = True
        # The policy container keeps running, so the successor is the first to get a Docker error.
        kill_containers(
            [
                c
                for c in lane
                if any(mount["Destination"] == "/work" and is_lane_mount(mount) for mount in c["Mounts"])
            ]
        )
        (flags / "wait-holdout").unlink()

    def is_lane_mount(mount):
        return (Path(mount["Source"]) / "solution.py").exists()

    disconnected, count = [], 40 if phase == "screening" else 1
    with ModelServer(respond) as server, DockerProxy() as proxy:
        experiment, flags = create_flag_controlled_experiment(
            tmp_path, server, search={"candidates": count, "model_calls": 1, "lanes": 1}
        )
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        assert "Docker" in experiment.run_cli("evolve", env=proxy.env, expect=3).stderr
        assert len(server.prompts) <= 10
        assert experiment.execute_sql("SELECT id FROM calls WHERE state != 'answered'") == []
        assert (experiment.execute_sql(FAILED_CANDIDATES_QUERY), experiment.get_outcomes()) == ([], [])
        crash_injection.wait_for_shutdown(experiment)
        experiment.run_cli("evolve")
    assert experiment.get_outcomes() == ["deployed"]
    crash_injection.assert_run_is_consistent(experiment, initial_commit, 1)


@pytest.mark.long
def test_evolve_stops_when_ledger_reaches_file_size_limit(tmp_path):
    def respond(prompt):
        if len(server.prompts) == 3:
            for pid in find_lock_holder(experiment.root):
                psutil.Process(pid).rlimit(resource.RLIMIT_FSIZE, (0, 0))
        return improving_model(prompt)

    improving_model = make_improving_model()
    with ModelServer(respond) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server), search={"generations": 3})
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        output = experiment.run_cli("evolve", expect=3).stderr
        assert "disk" in output
        assert "Traceback" not in output
        assert len(server.prompts) == 3
        experiment.run_cli("evolve")
    assert experiment.get_outcomes() == ["deployed"] * 3
    crash_injection.assert_run_is_consistent(experiment, initial_commit, 3)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("only root can mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.long
@pytest.mark.parametrize("call_number", [3, 4])
def test_evolve_stops_without_candidate_failure_when_disk_is_full(small_disk, call_number):
    def respond(prompt):
        if len(server.prompts) == call_number:
            with pytest.raises(OSError, match=str(errno.ENOSPC)):
                (small_disk / "ballast").write_bytes(bytes(8 << 20))
        return improving_model(prompt)

    improving_model = make_improving_model()
    with ModelServer(respond) as server:
        experiment = Experiment(small_disk, models=make_models_config(server), search={"generations": 3})
        initial_commit = experiment.run_git("rev-parse", "HEAD")
        output = experiment.run_cli("evolve", "--json", expect=3).stderr
        assert "disk is full" in output or "No space left" in output
        assert "Traceback" not in output
        assert len(server.prompts) == call_number
        (small_disk / "ballast").unlink()
        experiment.run_cli("evolve")
    assert experiment.get_outcomes() == ["deployed"] * 3
    crash_injection.assert_run_is_consistent(experiment, initial_commit, 3)


@pytest.mark.long
def test_evolve_makes_no_model_call_when_judge_fails_on_initial_program(tmp_path):
    with ModelServer(make_improving_model()) as server:
        experiment, flags = create_flag_controlled_experiment(tmp_path, server)
        (flags / "break-public").touch()
        assert "database is down" in experiment.run_cli("evolve", expect=2).stderr
    assert server.prompts == []
    experiment.assert_no_leaked_resources()


def test_evolve_stops_within_generation_when_judge_starts_failing(tmp_path):
    def respond(prompt):
        if len(server.prompts) == 3:
            (flags / "break-public").touch()
        time.sleep(0.1)
        return make_reply(make_program(-len(server.prompts)))

    with ModelServer(respond) as server:
        experiment, flags = create_flag_controlled_experiment(
            tmp_path, server, search={"candidates": 500, "model_calls": 1}
        )
        assert "database is down" in experiment.run_cli("evolve", expect=2).stderr
        request_count = len(server.prompts)
        assert request_count < 100
        assert experiment.execute_sql(FAILED_CANDIDATES_QUERY) == []
        (flags / "break-public").unlink()
        status = experiment.run_json("evolve", "--candidates", request_count)
    assert (status["candidates"], len(server.prompts), experiment.execute_sql(FAILED_CANDIDATES_QUERY)) == (
        request_count,
        request_count,
        [],
    )


@pytest.mark.long
def test_evolve_stops_and_omits_error_from_stop_reason_when_holdout_always_fails(tmp_path):
    def respond(prompt):
        (flags / "break-holdout").touch()
        return make_improving_model()(prompt)

    with ModelServer(respond) as server:
        experiment, flags = create_flag_controlled_experiment(tmp_path, server)
        assert "holdout database is down" in experiment.run_cli("evolve", "--generations", 9, expect=2).stdout
        assert "database" not in experiment.run_json("status")["stop_reason"]
        (flags / "break-holdout").unlink()
        status = experiment.run_json("evolve")
    assert ([entry["outcome"] for entry in status["history"]], len(server.prompts)) == (["deployed"], 2)


@pytest.mark.long
@pytest.mark.parametrize("good_generations", [0, 2])
def test_evolve_stops_with_policy_error_when_search_policy_raises(tmp_path, good_generations):
    policy = {
        "policies/strategy.py": f"""
            def get_strategy(generation, history):
                return "nudge" if generation <= {good_generations} else 1 / 0
        """,
        "policies/prompts.py": """
            def build_improvement_prompt(files, strategy, history):
                return strategy
            def build_review_prompt(original, modified, strategy):
                return strategy
        """,
    }
    with ModelServer(lambda _: make_reply(make_program(-1))) as server:
        experiment = Experiment(tmp_path, policy, models=make_models_config(server))
        assert "ZeroDivisionError" in experiment.run_cli("evolve", "--generations", 50, expect=2).stderr
    assert len(server.prompts) == good_generations
    experiment.assert_no_leaked_resources()


@pytest.mark.long
def test_experiments_stay_isolated_when_run_on_one_host(tmp_path):
    released, improving_model = threading.Event(), make_improving_model()
    with (
        ModelServer(lambda p: released.wait(300) and improving_model(p)) as slow_server,
        ModelServer(make_improving_model()) as fast_server,
    ):
        first = Experiment(tmp_path / "first", models=make_models_config(slow_server))
        second = Experiment(tmp_path / "second", models=make_models_config(fast_server))
        second.temp = first.temp
        with first.start_cli("evolve") as run:
            wait_until(lambda: slow_server.prompts)
            containers = set(first.list_containers())
            command = crash_injection.make_crashing_command(
                crash_injection.CrashPoint("after", "ratchet.kernel.git.repository.Repo.create_commit"),
                tmp_path / "x",
                "launcher",
            )
            second.run_cli("evolve", command=command, expect=-9)
            second.run_cli("evolve")
            assert set(first.list_containers()) == containers
            released.set()
            run.communicate(timeout=300)
    assert first.get_outcomes() == second.get_outcomes() == ["deployed"]
    first.assert_no_leaked_resources()
    second.assert_no_leaked_resources()


def test_run_directory_removes_orphaned_container_when_its_run_has_exited(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    client, removed_directory = engine.get_client(), tmp_path / f"{run_directory.DIRECTORY_PREFIX}gone"
    removed_directory.mkdir()
    orphan = client.create_container(
        build.ensure_image([], None, progress=print).id,
        ["true"],
        host_config=client.create_host_config(binds=[f"{removed_directory}:/work:ro"], network_mode="none"),
        labels={run_directory.OWNER_LABEL: removed_directory.name},
    )
    removed_directory.rmdir()
    with run_directory.create_run_directory():
        assert client.containers(all=True, filters={"id": orphan["Id"]}) == []


def test_run_directory_retries_container_removal_when_docker_reports_not_found(monkeypatch):
    client, python = engine.get_client(), build.ensure_image([], None, progress=print).id

    def raise_not_found_once(*_, **__):
        monkeypatch.undo()
        raise NotFound("No such container")

    with run_directory.create_run_directory() as owner:
        created = client.create_container(python, ["true"], labels={run_directory.OWNER_LABEL: owner.name})
        monkeypatch.setattr(client, "remove_container", raise_not_found_once)
    assert client.containers(all=True, filters={"id": created["Id"]}) == []
