import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from ratchet.runner.config.model_config import ModelConfig
from ratchet.runner.llm.providers.base import ModelError, ModelRefusedError
from ratchet.runner.llm.providers.connect import create_model


def connect_shell_model(script, **options):
    return create_model(ModelConfig(name="command", command=["sh", "-c", script], **options), 0)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def has_exited(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_command_model_passes_large_prompt_and_returns_reply():
    prompt = "é $(date)\n" * 100_000
    reply = connect_shell_model("cat", max_tokens=1_000_000).ask(prompt)
    assert (reply.text, reply.finish, reply.usage.usd) == (prompt, "complete", None)
    assert reply.usage.output_tokens > 0


def test_command_model_runs_in_empty_directory_and_removes_it():
    directory = connect_shell_model("ls -A; pwd; touch litter").ask("").text.strip()
    assert directory.startswith("/") and not Path(directory).exists()


def test_command_model_neither_inherits_nor_leaks_descriptors():
    descriptor_count = psutil.Process().num_fds()
    with open(os.devnull) as open_file:
        os.set_inheritable(open_file.fileno(), True)
        assert (
            connect_shell_model(f"test -e /dev/fd/{open_file.fileno()} || echo closed").ask("").text
            == "closed\n"
        )
    assert psutil.Process().num_fds() <= descriptor_count


def test_command_model_truncates_unbounded_output_at_max_tokens():
    model = connect_shell_model("yes", max_tokens=100)
    reply = model.ask("p")
    assert (reply.finish, len(reply.text)) == ("truncated", 400)
    assert reply.usage.tokens <= model.ceiling("p").tokens


def test_command_output_is_cut_at_reply_limit_with_large_max_tokens():
    reply = connect_shell_model("yes", max_tokens=100_000_000).ask("p")
    assert (reply.finish, len(reply.text)) == ("truncated", 2_000_000)


def test_command_starts_outside_experiment_and_imports_nothing_from_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "json.py").write_text("raise SystemExit('evolved code ran on the host')")
    (tmp_path / "ask.py").write_text("import json, os; print(os.getcwd())")
    config = ModelConfig(name="command", command=[sys.executable, "ask.py"]).resolve_paths(tmp_path)
    assert not Path(create_model(config, 0, [tmp_path]).ask("").text).is_relative_to(tmp_path)


def test_command_model_kills_background_child_without_waiting():
    pid = connect_shell_model("sleep 600 & echo $!").ask("").text
    assert wait_until(lambda: has_exited(pid))


@pytest.mark.parametrize("script", ["sleep 600", "exec >&- 2>&-; sleep 600", "yes >&2"])
def test_command_model_is_killed_at_timeout(script):
    with pytest.raises(ModelError, match="time-out"):
        connect_shell_model(script, timeout=0.1).ask("")


def test_command_model_error_includes_stderr_with_key_redacted(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789")
    with pytest.raises(ModelError, match=r"status 3: y y .* bad \[key\]$") as exception_info:
        connect_shell_model("(yes | head -n 900; echo bad $SOME_API_KEY) >&2; exit 3").ask("")
    assert type(exception_info.value) is ModelError


def test_command_model_is_refused_when_program_is_not_executable(tmp_path):
    program = tmp_path / "model"
    config = ModelConfig(name="command", command=[str(program)])
    with pytest.raises(ModelRefusedError, match="not an executable"):
        create_model(config, 0)
    program.write_text("echo there is no first line that names an interpreter")
    program.chmod(0o755)
    with pytest.raises(ModelRefusedError, match="format"):
        create_model(config, 0).ask("")


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_command_model_terminates_when_caller_is_signaled(tmp_path, signal_number):
    pid_file = tmp_path / "note"
    script = f"sleep 600 & echo $! $PWD > {pid_file}.new; mv {pid_file}.new {pid_file}; wait"
    program = f"""
import signal
from ratchet.runner.llm.providers.connect import ModelConfig, create_model
signal.signal(signal.SIGINT, signal.default_int_handler)
create_model(ModelConfig(name="command", command=["sh", "-c", {script!r}]), 0).ask("")
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as caller:
        has_started = wait_until(pid_file.exists)
        caller.send_signal(signal_number)
    assert has_started
    pid, directory = pid_file.read_text().split()
    assert wait_until(lambda: has_exited(pid) and not Path(directory).exists())
