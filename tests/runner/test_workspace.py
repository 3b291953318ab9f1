"""The workspace tools that need no container."""

import random

import pytest

from ratchet.kernel.experiment.task import stage_candidate_side
from ratchet.runner.config.agent_settings import AgentSettings
from ratchet.runner.config.settings import Settings
from ratchet.runner.runtime.workspace.commands import CommandRequest, run_command
from ratchet.runner.runtime.workspace.files import Workspace, WorkspaceError
from ratchet.runner.runtime.workspace.secret_files import SecretRedactor
from ratchet.runner.runtime.workspace.toolbox import WorkspaceToolbox
from ratchet.sandbox.docker.lane import JobResponse
from ratchet.sandbox.image.build import Image
from ratchet.sandbox.inside.candidate.search_files import print_matches
from tests.support.experiments import write_files
from tests.support.tool_calls import call_tool

MAIN = "def first():\n    return 1\n\n\ndef second():\n    return 1\n"
FILES = {
    "src/main.py": MAIN,
    "src/long.py": "".join(f"value_{number} = {number}\n" for number in range(1, 501)),
    "src/marked.py": "fixed = 1\n# EVOLVE-BLOCK-START\nfree = 1\n# EVOLVE-BLOCK-END\n",
    "README.md": "Read me.\n",
    "logo.png": "\0PNG",
    "config/.env": '# ==========\nDEBUG=1\nexport TOKEN="first secret"\n'
    "URL=db://user:second-secret@host # main\nMODE=second\n",
    "config/service.json": '{"api_key": "0123456789abcdef"}\n',
    "config/secrets.json": '{"user": "admin", "signing_key": "third-secret"}\n',
    "judge/judge.py": "answer = 42\n",
    **{f"data/part_{part}/file_{index}.txt": "" for part in range(3) for index in range(60)},
}


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    directory = tmp_path_factory.mktemp("staging")
    source = write_files(directory / "source", FILES)
    (source / "src/windows.py").write_bytes(b"a = 1\r\nb = 2\r\n")
    settings = Settings(goal="Improve.", evolvable=["src/"])
    return stage_candidate_side(settings, Image("image", "python"), source, directory)


def create_toolbox(side):
    workspace = Workspace(side, side.files, side.boundary.validate_changes)
    return WorkspaceToolbox(workspace, None, AgentSettings(max_output_characters=2000))


@pytest.fixture
def toolbox(side):
    return create_toolbox(side)


def test_list_files_shows_directories_as_counts_when_paths_do_not_fit(toolbox):
    editable, fixed = call_tool(toolbox, "list_files").text.split("Read-only:")
    assert f"src/main.py ({len(MAIN)} bytes)" in editable
    assert "data/part_2/ (60 files)" in fixed
    assert "judge" not in editable + fixed
    assert call_tool(toolbox, "list_files", path="/work/data/part_0").text.endswith("to list them.]")
    assert call_tool(toolbox, "list_files", path="**/*.md").text == "Read-only:\nREADME.md (9 bytes)"


def test_file_tools_hide_key_files_and_redact_keys_in_other_files(toolbox):
    assert ".env" not in call_tool(toolbox, "list_files", path="config").text
    assert call_tool(toolbox, "read_file", path="config/.env").is_error
    assert call_tool(toolbox, "edit_file", path="/tmp/copy", new_text_file="config/.env").is_error
    assert call_tool(toolbox, "read_file", path="config/service.json").text == '1\t{"api_key": "REMOVED"}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'TOKEN': 'first secret'}", "{'TOKEN': 'REMOVED'}"),
        ("login failed for second-secret", "login failed for REMOVED"),
        ("cannot reach db://user:second-secret@host", "cannot reach REMOVED"),
        ("KeyError: signing_key third-secret", "KeyError: signing_key REMOVED"),
        ("=========== 1 passed ===========", "=========== 1 passed ==========="),
        ("def second(): return 1", "def second(): return 1"),  # an editable file has `second`
    ],
)
def test_redactor_replaces_values_of_key_files_unless_already_shown(side, text, expected):
    assert SecretRedactor(side).redact_text(text, side.files) == expected


def test_read_file_pages_cover_every_line_once(toolbox):
    rows, start_line = [], 1
    while start_line <= 500:
        text = call_tool(toolbox, "read_file", path="src/long.py", start_line=start_line).text
        assert len(text) <= 2000
        rows += [row for row in text.split("\n") if not row.startswith("[")]
        start_line = len(rows) + 1
        assert start_line > 500 or text.endswith(f"start_line={start_line}.]")
    assert rows == [f"{number}\tvalue_{number} = {number}" for number in range(1, 501)]


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("read_file", {"path": "main.py"}, "Similar paths: src/main.py"),
        ("read_file", {"path": "src"}, "is a directory"),
        ("read_file", {"path": "logo.png"}, "binary file"),
        ("read_file", {"path": "src/main.py", "start_line": 7}, "last line (6)"),
        ("read_file", {"path": "a" * 5000}, "`path` has more than"),
        ("edit_file", {"path": "src/main.py", "old_text": "return 1", "new_text": "x"}, "more than once"),
        ("edit_file", {"path": "src/main.py", "old_text": "def third():", "new_text": "x"}, "nearest real"),
        ("edit_file", {"path": "src/main.py", "old_text": "\n", "new_text": "x"}, "only whitespace"),
        ("edit_file", {"path": "src/main.py"}, "Give new_text"),
        ("edit_file", {"path": "src/main.py", "old_text": "first", "action": "delete"}, "takes only `path`"),
        ("edit_file", {"path": "src/marked.py", "old_text": "fixed = 1", "new_text": ""}, "EVOLVE-BLOCK"),
        ("edit_file", {"path": "README.md", "old_text": "Read", "new_text": "x"}, "only these are: src"),
        ("edit_file", {"path": "README.md", "action": "delete"}, "read-only"),
        ("edit_file", {"path": "/tmp/large", "new_text": "x" * 1_100_000}, "keeps at most"),
    ],
)
def test_tool_explains_error_and_changes_nothing(toolbox, tool, arguments, expected):
    result = call_tool(toolbox, tool, **arguments)
    assert (result.is_error, result.state_change, toolbox.workspace.is_changed) == (True, "", False)
    assert expected in result.text


def test_edit_file_keeps_line_endings_and_shows_diff(toolbox):
    result = call_tool(toolbox, "edit_file", path="src/windows.py", old_text="b = 2", new_text="b = 3\nc = 4")
    assert toolbox.workspace.files["src/windows.py"] == "a = 1\r\nb = 3\r\nc = 4\r\n"
    assert "+c = 4" in result.text


def test_edit_file_copies_scratch_file_and_reverts_each_kind_of_edit(toolbox):
    call_tool(toolbox, "edit_file", path="/tmp/table", new_text="free = [1, 2]")
    call_tool(toolbox, "edit_file", path="src/marked.py", old_text="free = 1", new_text_file="/tmp/table")
    call_tool(toolbox, "edit_file", path="src/copy.py", new_text_file="src/main.py")
    call_tool(toolbox, "edit_file", path="src/main.py", action="delete")
    files = toolbox.workspace.files
    assert "START\nfree = [1, 2]\n#" in files["src/marked.py"]
    assert (files["src/copy.py"], files.get("src/main.py")) == (MAIN, None)
    for path in ("src/marked.py", "src/copy.py", "src/main.py"):
        assert not call_tool(toolbox, "edit_file", path=path, action="revert").is_error
    assert not toolbox.workspace.is_changed


def test_restore_state_rebuilds_workspace_after_random_edits(side):
    rng, toolbox, restored = random.Random(0), create_toolbox(side), create_toolbox(side)
    names = ["src", "main.py", "new.py", "..", ".", "", "tmp", "work", "judge", "\ud800", "README.md"]
    for index in range(1500):
        path = "/" * rng.randrange(2) + "/".join(rng.choices(names, k=rng.randint(1, 3)))
        arguments = rng.choice(
            [{"action": "delete"}, {"new_text": f"x = {index}"}, {"old_text": "x", "new_text": "y"}]
        )
        if state_change := call_tool(toolbox, "edit_file", path=path, **arguments).state_change:
            restored.restore_state(state_change)
    workspace = toolbox.workspace
    assert workspace.is_changed and workspace.scratch_files
    assert (restored.workspace.files, restored.workspace.scratch_files) == (
        workspace.files,
        workspace.scratch_files,
    )
    assert all(map(side.boundary.allows_path, workspace.files))
    assert {*workspace.scratch_files} <= {*names} - {"", ".", ".."}


def test_search_merges_context_and_counts_omitted_matches(side, monkeypatch, capsys):
    monkeypatch.chdir(side.staging_directory / "source")
    print_matches("value_[12] |PNG|value_49", ["logo.png", "src/long.py"], 1, 90)
    assert capsys.readouterr().out.splitlines() == [
        "--",
        "src/long.py:1:value_1 = 1",
        "src/long.py:2:value_2 = 2",
        "src/long.py-3-value_3 = 3",
        "[11 more matches are not shown, in: src/long.py (11)]",
    ]


class ForgingLane:
    def __init__(self, reply):
        self.reply = reply

    def write_files(self, files):
        pass

    def stop_jobs(self):
        pass

    def send_candidate_request(self, request):
        return JobResponse(self.reply if request["op"] == "finish_command" else 0)


def run_forged_command(scratch_files):
    lane = ForgingLane({"output": "", "scratch_files": scratch_files, "dropped_names": []})
    return run_command(lane, {}, CommandRequest("python", "", 1, 100, [], {}), 1)


def test_run_command_drops_scratch_file_with_forged_name():
    names = ["kept", "../work/main.py", "a/b", "/etc/passwd", "..", "", "a\0", "x" * 300]
    assert run_forged_command(dict.fromkeys(names, "eA==")).scratch_files == {"kept": "eA=="}


@pytest.mark.parametrize("scratch_files", [None, {"name": 1}, {"name": "é"}, {"name": "e"}])
def test_run_command_rejects_malformed_reply(scratch_files):
    with pytest.raises(WorkspaceError, match="interfered"):
        run_forged_command(scratch_files)
