"""Coding-agent providers, tested with stub executables and a temporary HOME. No real agent is started."""

import json
import os
import shlex
import shutil
import socket
import sys
import tempfile
import venv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.runner.config.model_config import ModelConfig
from ratchet.runner.llm.providers import bubblewrap, transcripts
from ratchet.runner.llm.providers.agents import AGENTS
from ratchet.runner.llm.providers.base import ModelError, ModelRefusedError, Usage
from ratchet.runner.llm.providers.connect import create_model

BWRAP = shutil.which("bwrap")
needs_bubblewrap = pytest.mark.skipif(not BWRAP, reason="bubblewrap is not installed")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """PATH holds only bubblewrap and the stub executables."""
    (tmp_path / "bin").mkdir()
    if BWRAP:
        (tmp_path / "bin" / "bwrap").symlink_to(BWRAP)
    for variable in [
        name
        for name in os.environ
        if name.startswith(("XDG_", "CODEX_", "HERMES_", "DOCKER_", "CLAUDE", "ANTHROPIC_", "OPENCODE_"))
    ]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def connect_stub_agent(name, script, hidden_paths=(), **settings):
    program = Path.home() / "bin" / AGENTS[name.partition("/")[0]].program
    program.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
    program.chmod(0o755)
    return create_model(ModelConfig(name=name, **settings), 0, hidden_paths)


def build_print_command(*events):
    return "printf '%s\\n' " + " ".join(
        shlex.quote(json.dumps(event, ensure_ascii=False)) for event in events
    )


def test_claude_code_runs_with_tools_and_file_mentions_disabled(home):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 40, "output_tokens": 5}
    result = {"type": "result", "result": "a\u2028b", "usage": usage, "modelUsage": {"claude-x": {}}}
    script = f'printf "[%s]" "$@" "$(cat)" $CLAUDE_CODE_DISABLE_ATTACHMENTS > ~/seen; {build_print_command(result)}'
    reply = connect_stub_agent("claude-code/opus", script).ask("prompt")
    assert (reply.text, reply.version, reply.usage.tokens) == ("a\u2028b", "claude-x", 48)
    expected_suffix = "[--tools][][--strict-mcp-config][--setting-sources][][--model][opus][prompt][1]"
    assert (home / "seen").read_text().endswith(expected_suffix)


RESULT_EVENT = {
    "type": "result",
    "result": "a",
    "total_cost_usd": 0.42,
    "usage": {"input_tokens": 5, "output_tokens": 7},
}


@pytest.mark.parametrize(
    "event", [RESULT_EVENT, [{"type": "system"}, {"type": "assistant", "usage": 1}, RESULT_EVENT]]
)
def test_claude_code_reports_cost_from_object_or_array(event):
    reply = connect_stub_agent("claude-code", build_print_command(event)).ask("p")
    assert (reply.text, reply.usage.tokens, reply.usage.usd) == ("a", 12, 0.42)
    assert transcripts.read_claude_code(json.dumps([RESULT_EVENT], indent=2)).usd == 0.42


@pytest.mark.parametrize(
    "script",
    [build_print_command(RESULT_EVENT | {"is_error": True}), f"{build_print_command(RESULT_EVENT)}; exit 1"],
)
def test_claude_code_reports_cost_when_call_fails(script):
    with pytest.raises(ModelError) as exception_info:
        connect_stub_agent("claude-code", script).ask("p")
    assert exception_info.value.usage == Usage(5, 7, 0.42)


def test_claude_code_reply_is_truncated_with_unknown_stop_reason():
    transcript = json.dumps(RESULT_EVENT | {"stop_reason": "model_context_window_exceeded"})
    assert transcripts.read_claude_code(transcript).finish == "truncated"


@pytest.mark.parametrize(
    ("variables", "settings", "expected_names"),
    [
        ({}, {}, set()),
        ({}, {"api_key_env": "MY_KEY"}, {"MY_KEY", "ANTHROPIC_API_KEY"}),
        ({}, {"api_key_env": "ANTHROPIC_AUTH_TOKEN"}, {"ANTHROPIC_AUTH_TOKEN"}),
        ({"CLAUDE_CODE_USE_BEDROCK": "1"}, {}, {"AWS_SECRET_ACCESS_KEY"}),
    ],
)
def test_agent_receives_key_only_when_configured(home, monkeypatch, variables, settings, expected_names):
    key_names = {
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "MY_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "DATABASE_URL",
    }
    for name, value in (dict.fromkeys([*key_names, "HTTPS_PROXY"], "made-up") | variables).items():
        monkeypatch.setenv(name, value)
    connect_stub_agent("claude-code", f"env > ~/seen; {build_print_command(RESULT_EVENT)}", **settings).ask(
        "p"
    )
    received_names = {line.partition("=")[0] for line in (home / "seen").read_text().splitlines()}
    assert received_names & key_names == expected_names
    assert "HTTPS_PROXY" in received_names


@pytest.mark.parametrize("name", ["claude-code", pytest.param("hermes", marks=needs_bubblewrap)])
def test_agent_reply_is_discarded_when_output_exceeds_limit(name):
    reply = connect_stub_agent(name, "yes").ask("p")
    assert (reply.text, reply.finish) == ("", "truncated")


@needs_bubblewrap
def test_confined_agent_starts_from_npm_layout_in_home(home, monkeypatch):
    prefix = home / "versions/22"
    files = {
        "bin/node": '#!/bin/sh\nexec /bin/sh "$@"',
        "lib/node_modules/agent/bin/cli.js": f"#!/usr/bin/env node\n/bin/cat {prefix}/lib/node_modules/dependency/text",
        "lib/node_modules/dependency/text": "started",
    }
    for name, text in files.items():
        (prefix / name).parent.mkdir(parents=True)
        (prefix / name).write_text(text)
        (prefix / name).chmod(0o755)
    (prefix / "bin/hermes").symlink_to("../lib/node_modules/agent/bin/cli.js")
    (home / "current").symlink_to(prefix)
    monkeypatch.setenv("PATH", f"{home}/bin:{home}/current/bin")
    assert create_model(ModelConfig(name="hermes"), 0).ask("p").text == "started"


@needs_bubblewrap
def test_confined_agent_starts_from_virtual_environment_in_home(home):
    venv.create(home / "tool", symlinks=True)
    (home / "tool/lib/python{}.{}/site-packages/agent.py".format(*sys.version_info)).write_text(
        "print('started')"
    )
    (home / "tool/bin/hermes").write_text(f"#!{home}/tool/bin/python\nimport agent")
    (home / "tool/bin/hermes").chmod(0o755)
    (home / "bin/hermes").symlink_to(home / "tool/bin/hermes")
    assert create_model(ModelConfig(name="hermes"), 0).ask("p").text == "started\n"


@needs_bubblewrap
def test_codex_returns_last_agent_message():
    script = build_print_command(
        {"type": "error", "message": "Reconnecting... 1/5"},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "first"}},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "last"}},
        {"type": "item.completed", "item": {"type": "reasoning", "text": "hm"}},
        {
            "type": "turn.completed",
            "usage": {"input_tokens": 9, "cached_input_tokens": 8, "output_tokens": 2},
        },
    )
    reply = connect_stub_agent("codex", script).ask("p")
    assert (reply.text, reply.usage.tokens) == ("last", 11)


@needs_bubblewrap
@pytest.mark.parametrize("status_with_standalone", [0, 1])
def test_opencode_joins_text_parts_in_both_major_versions(status_with_standalone):
    tokens = {"input": 1, "output": 2, "reasoning": 4, "cache": {"read": 8, "write": 16}}
    script = (
        f'case "$*" in *--standalone) s={status_with_standalone};; *) s={1 - status_with_standalone};; esac\n'
    )
    script += "[ $s = 0 ] || exit 1\n" + build_print_command(
        {"type": "text", "part": {"text": "a"}},
        {"type": "text", "part": {"text": "b"}},
        {"type": "step_finish", "part": {"reason": "length", "tokens": tokens, "cost": 0.25}},
    )
    reply = connect_stub_agent("opencode/provider/model", script).ask("p")
    assert (reply.text, reply.finish, reply.usage.tokens) == ("a\nb", "truncated", 31)
    assert reply.usage.usd == 0.25


@needs_bubblewrap
def test_hermes_accepts_prompt_longer_than_argument_limit():
    prompt = "x" * 200_000
    assert connect_stub_agent("hermes", r"cat; printf '\nsession_id: 1\n'").ask(prompt).text == prompt


@needs_bubblewrap
@pytest.mark.parametrize(
    ("name", "script", "expected_type"),
    [
        (
            "claude-code",
            build_print_command({"is_error": True, "result": "Not logged in"}),
            ModelRefusedError,
        ),
        ("claude-code", build_print_command({"is_error": True, "result": "Prompt is too long"}), ModelError),
        (
            "codex",
            build_print_command({"type": "turn.failed", "error": {"message": "401 Unauthorized"}}),
            ModelRefusedError,
        ),
        (
            "codex",
            build_print_command({"type": "item.completed", "item": {"type": "agent_message"}}),
            ModelError,
        ),
        (
            "opencode",
            build_print_command({"type": "error", "error": {"name": "ProviderModelNotFoundError"}}),
            ModelRefusedError,
        ),
        ("hermes", "echo half a reply; exit 1", ModelError),
    ],
)
def test_agent_raises_model_error_when_call_fails(name, script, expected_type):
    with pytest.raises(ModelError) as exception_info:
        connect_stub_agent(name, script).ask("p")
    assert type(exception_info.value) is expected_type


@needs_bubblewrap
@pytest.mark.parametrize("is_system_path", [False, True])
def test_confined_agent_reads_no_secret_and_writes_only_its_own_state(home, monkeypatch, is_system_path):
    if is_system_path:  # as for an experiment in /usr/src: each secret needs its own covering mount
        monkeypatch.setattr(bubblewrap, "_SYSTEM_PATHS", (*bubblewrap._SYSTEM_PATHS, home))
    monkeypatch.setattr(tempfile, "tempdir", str(home / "temporary"))
    files = [
        "experiment/judge.py",
        "holdout/case",
        "temporary/ratchet-1/case",
        "open/file",
        ".hermes/sessions/earlier",
        ".hermes/config.yaml",
    ]
    for file in files:
        (home / file).parent.mkdir(parents=True, exist_ok=True)
        (home / file).write_text(f"{file}\n")
    (home / "link").symlink_to(home / "holdout")
    monkeypatch.chdir(home)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/engine.sock")
    script = f"""ls -A; cd; cat {" ".join(files)}
test -S engine.sock && echo socket
test -d /proc/{os.getpid()}/task/{os.getpid()} && [ {os.getpid()} -gt 9 ] && echo process
grep CapEff /proc/self/status | grep '[1-9]'
touch experiment/new open/new .hermes/auth.json; rm -f .hermes/config.yaml; exit 0"""
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind("engine.sock")
        reply = connect_stub_agent("hermes", script, [home / "experiment", home / "link"]).ask("p")
    assert reply.text == "open/file\n" * is_system_path + ".hermes/config.yaml\n"
    written_paths = ["experiment/new", "open/new", ".hermes/auth.json", ".hermes/config.yaml"]
    assert [(home / file).exists() for file in written_paths] == [False, False, True, True]


@needs_bubblewrap
def test_agent_is_refused_when_confinement_is_impossible(home, monkeypatch):
    with pytest.raises(ModelRefusedError, match="must not see"):
        connect_stub_agent("codex", "", [home])
    monkeypatch.setenv("DOCKER_HOST", "tcp://docker.invalid:2375")
    with pytest.raises(ModelRefusedError, match="over the network"):
        connect_stub_agent("codex", "")


@pytest.mark.parametrize("name", ["codex", "opencode", "hermes"])
def test_agent_with_tools_is_refused_without_bubblewrap(home, name):
    (home / "bin" / "bwrap").unlink(missing_ok=True)
    with pytest.raises(ModelRefusedError, match="bubblewrap"):
        connect_stub_agent(name, "")


@pytest.mark.parametrize("name", AGENTS)
def test_agent_is_refused_when_not_installed(name):
    with pytest.raises(ModelRefusedError, match="PATH"):
        create_model(ModelConfig(name=name), 0)


values = st.sampled_from(["text", "turn.completed", "step_finish", "error", None, -1, {}, {"text": 1}, []])
events = st.dictionaries(
    st.sampled_from(["type", "part", "item", "usage", "result", "total_cost_usd"]), values
)
events = (events | st.lists(events | values, max_size=3)).map(json.dumps)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(list(AGENTS.values())), st.lists(events | st.text(), max_size=4))
def test_transcript_reader_returns_text_or_raises_model_error_for_any_input(agent, lines):
    try:
        assert isinstance(agent.parse_transcript("\n".join(lines)).text, str)
    except ModelError as error:
        assert str(error)
