"""`setup`, `uninstall` and `update`, in a temporary HOME with stub executables for the coding agents."""

import io
import json
import os
import re
import shlex
import shutil
import sys
import tarfile
import tomllib
import uuid
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import ratchet
from ratchet.runner.cli import main
from ratchet.runner.commands.agent_setup import images, json_settings, registration
from ratchet.runner.commands.agent_setup.installation import build_upgrade_instructions
from ratchet.sandbox.engine import get_client
from ratchet.sandbox.package_data import IMAGES
from tests.support.experiments import write_files

ROOT = Path(__file__).parents[2]
PROGRAM = str(Path(sys.executable).with_name("ratchet"))
DIRECTORY_VARIABLES = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME", "HERMES_HOME", "XDG_STATE_HOME")
SKILLS = ["ratchet-evolve", "ratchet-review", "ratchet-spec"]
SETTINGS = {
    ".claude.json": '{\n  "numStartups": 3,\n  "mcpServers": {}\n}',
    ".codex/config.toml": '# Mine.\nmodel = "m"\n\n[mcp_servers.docs]\ncommand = "docs"\n',
    ".config/opencode/opencode.jsonc": '{\n  // Mine.\n  "theme": "dark",\n}\n',
    ".hermes/config.yaml": "# Mine.\nmodel: m\n",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    for variable in DIRECTORY_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    bin_directory = write_files(
        tmp_path / "bin", dict.fromkeys(("claude", "codex", "opencode", "hermes"), "#!/bin/false")
    )
    for program in bin_directory.iterdir():
        program.chmod(0o755)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(bin_directory))
    monkeypatch.setattr(images, "LABEL", f"ratchet-test={uuid.uuid4().hex}")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def run_ratchet(*arguments, expect=0):
    result = CliRunner().invoke(main, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return json.loads(result.stdout)


def run_uninstall(*arguments, **options):
    return run_ratchet("uninstall", "--keep-images", *arguments, **options)


def get_actions(result):
    return {change["action"] for change in result["changes"]}


def snapshot_directory(directory):
    return {
        path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in directory.rglob("*")
    }


def test_setup_registers_server_and_skills_for_each_agent(home):
    write_files(home, SETTINGS)
    run_ratchet("setup")
    claude, codex, opencode, hermes = [(home / name).read_text() for name in SETTINGS]
    launch_settings = {"command": PROGRAM, "args": ["mcp"]}
    assert json.loads(claude)["mcpServers"] == {"ratchet": {"type": "stdio", **launch_settings}}
    assert tomllib.loads(codex)["mcp_servers"]["ratchet"] == {"tool_timeout_sec": 300, **launch_settings}
    opencode_entry = {"type": "local", "command": [PROGRAM, "mcp"], "timeout": 300_000}
    assert json_settings.parse_settings(opencode)["mcp"] == {"ratchet": opencode_entry}
    assert yaml.safe_load(hermes)["mcp_servers"] == {"ratchet": {"timeout": 300, **launch_settings}}
    for directory in (".claude", ".agents", ".config/opencode", ".hermes"):
        assert sorted(path.parent.name for path in (home / directory).glob("skills/*/SKILL.md")) == SKILLS


@pytest.mark.parametrize(
    "files", [{}, SETTINGS | {"work/ratchet.yaml": "", ".claude/skills/mine/SKILL.md": ""}]
)
def test_setup_and_uninstall_are_idempotent_reversible_and_match_dry_run(home, files):
    before = snapshot_directory(write_files(home, files))
    planned_changes = run_ratchet("setup", "--dry-run")["changes"]
    assert snapshot_directory(home) == before
    assert run_ratchet("setup")["changes"] == planned_changes
    after_setup = snapshot_directory(home)
    assert get_actions(run_ratchet("setup")) == {"unchanged"}
    planned_changes = run_uninstall("--dry-run")["changes"]
    assert (snapshot_directory(home), len(planned_changes)) == (after_setup, 16)
    assert run_uninstall()["changes"] == planned_changes
    assert run_uninstall()["changes"] == []
    assert snapshot_directory(home) == before


def test_setup_configures_only_detected_or_named_agents(home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    assert "No coding agent was found" in run_ratchet("setup", expect=2)["error"]
    assert "claude-code" in run_ratchet("setup", "claude", expect=2)["error"]
    write_files(home, {".codex/config.toml": ""})
    assert {change["agent"] for change in run_ratchet("setup")["changes"]} == {"codex"}
    assert {change["agent"] for change in run_ratchet("setup", "hermes")["changes"]} == {"hermes"}
    assert {change["agent"] for change in run_uninstall()["changes"]} == {"codex", "hermes"}


def test_setup_follows_agent_variables_and_uninstall_works_without_them(home, monkeypatch):
    with monkeypatch.context() as patch:
        for variable in DIRECTORY_VARIABLES[:4]:
            patch.setenv(variable, str(home / variable))
        run_ratchet("setup")
    for name in (
        "CLAUDE_CONFIG_DIR/.claude.json",
        "CLAUDE_CONFIG_DIR/skills",
        "CODEX_HOME/config.toml",
        "XDG_CONFIG_HOME/opencode/opencode.json",
        "HERMES_HOME/config.yaml",
    ):
        assert (home / name).exists()
    run_uninstall()
    assert os.listdir(home) == []


def test_setup_preserves_symlinks_and_file_modes(home):
    target_path = write_files(home, {"dotfiles/claude.json": "{}\n"}) / "dotfiles/claude.json"
    target_path.chmod(0o640)
    (home / ".claude.json").symlink_to("dotfiles/claude.json")
    for directory in (".claude", ".agents"):
        (home / directory).symlink_to("dotfiles")
    before = snapshot_directory(home)
    run_ratchet("setup")
    assert "ratchet" in target_path.read_text()
    assert (target_path.stat().st_mode & 0o777, (home / ".claude.json").is_symlink()) == (0o640, True)
    run_uninstall()
    assert snapshot_directory(home) == before


@pytest.mark.parametrize("command", [["setup"], ["uninstall", "--keep-images"]])
def test_setup_and_uninstall_change_nothing_when_one_file_is_invalid(home, command):
    if command != ["setup"]:
        run_ratchet("setup")
    before = snapshot_directory(write_files(home, {".hermes/config.yaml": "a: [\n"}))
    assert "config.yaml" in run_ratchet(*command, expect=2)["error"]
    assert snapshot_directory(home) == before


def test_setup_changes_nothing_when_one_file_is_read_only(home):
    (write_files(home, SETTINGS) / ".hermes/config.yaml").chmod(0o444)
    before = snapshot_directory(home)
    assert "read-only" in run_ratchet("setup", expect=2)["error"]
    assert snapshot_directory(home) == before


@pytest.mark.parametrize(
    ("agent", "files"),
    [
        ("codex", {".codex/config.toml": '[mcp_servers.ratchet]\ncommand = "ratchet"\nargs = ["mcp"]\n'}),
        ("opencode", {".config/opencode/opencode.jsonc": '{"mcp": {"servers": {"ratchet": {}}}}'}),
        ("hermes", {".hermes/config.yaml": "mcp_servers:\n  ratchet:\n"}),
    ],
)
def test_setup_and_uninstall_skip_entry_that_ratchet_did_not_write(home, agent, files):
    before = snapshot_directory(write_files(home, files))
    assert (
        get_actions(run_ratchet("setup", agent, expect=1)) == get_actions(run_uninstall(expect=1)) == {"skip"}
    )
    assert snapshot_directory(home) == before


def test_setup_and_uninstall_keep_skill_that_user_edited_or_symlinked(home):
    skills = home / ".claude/skills"
    run_ratchet("setup", "claude-code")
    write_files(skills, {"ratchet-spec/SKILL.md": "Mine now."})
    (skills / "ratchet-review").rename(home / "kept")
    (skills / "ratchet-review").symlink_to(home / "kept")
    run_ratchet("setup", "claude-code", expect=1)
    run_uninstall(expect=1)
    assert sorted(os.listdir(skills)) == SKILLS[1:]
    assert (skills / "ratchet-spec/SKILL.md").read_text() == "Mine now."
    assert (home / "kept/SKILL.md").exists()


def test_setup_updates_own_entries_and_keeps_user_additions_after_upgrade(home, tmp_path, monkeypatch):
    run_ratchet("setup", "codex")
    settings = home / ".codex/config.toml"
    settings.write_text(settings.read_text() + 'env_vars = ["KEY"]\n\n# Mine.\n[other]\n')
    monkeypatch.setattr(registration, "find_executable", lambda: "/new/ratchet")
    monkeypatch.setattr(
        registration, "SKILLS", write_files(tmp_path / "new", {"ratchet-spec/SKILL.md": "Newer."})
    )
    assert get_actions(run_ratchet("setup", "codex")) == {"update"}
    entry = tomllib.loads(settings.read_text())["mcp_servers"]["ratchet"]
    assert (entry["command"], entry["env_vars"]) == ("/new/ratchet", ["KEY"])
    assert (home / ".agents/skills/ratchet-spec/SKILL.md").read_text() == "Newer."
    run_uninstall()
    assert (os.listdir(home), settings.read_text().strip()) == ([".codex"], "# Mine.\n[other]")


def test_uninstall_recognizes_own_entries_without_receipt(home):
    run_ratchet("setup")
    write_files(home, {".local/state/ratchet/setup.json": "{"})
    assert "damaged" in run_uninstall(expect=2)["error"]
    shutil.rmtree(home / ".local")
    assert len(run_uninstall()["changes"]) == 16
    assert not any("ratchet" in path.read_text() for path in home.rglob("*") if path.is_file())


@pytest.mark.docker
def test_uninstall_removes_only_unused_labelled_ratchet_images(home):
    def create_minimal_image(repository, label):
        tar, tag = io.BytesIO(), uuid.uuid4().hex[:24]
        with tarfile.open(fileobj=tar, mode="w") as archive:
            archive.addfile(tarfile.TarInfo(tag))
        get_client().import_image_from_data(tar.getvalue(), repository, tag, changes=[f"LABEL {label}"])
        return f"{repository}:{tag}"

    def list_image_tags():
        image_lists = [get_client().images(filters={"label": label}) for label in (images.LABEL, other_label)]
        return {tag for image in image_lists[0] + image_lists[1] for tag in image["RepoTags"]}

    other_label = f"{images.LABEL}-other"
    unused_tag, used_tag, derived_tag = (
        create_minimal_image(name, images.LABEL) for name in ("ratchet-test", "ratchet-test", "users-own")
    )
    unlabelled_tag = create_minimal_image("ratchet-test", other_label)
    container = get_client().create_container(used_tag, ["none"])
    try:
        planned_changes = run_ratchet("uninstall", "--dry-run", expect=1)["changes"]
        assert {change["target"]: change["action"] for change in planned_changes} == {
            unused_tag: "remove",
            used_tag: "skip",
        }
        run_uninstall()
        assert unused_tag in list_image_tags()
        run_ratchet("uninstall", expect=1)
        assert list_image_tags() == {used_tag, derived_tag, unlabelled_tag}
    finally:
        get_client().remove_container(container)
        for tag in list_image_tags():
            get_client().remove_image(tag)


def test_image_label_matches_base_dockerfile():
    assert f"LABEL {images.LABEL}\n" in (IMAGES / "base.Dockerfile").read_text()


def test_plugin_declares_same_server_and_skills_as_setup():
    [plugin_entry] = json.loads((ROOT / ".claude-plugin/marketplace.json").read_text())["plugins"]
    plugin = ROOT / plugin_entry["source"]
    manifest = json.loads((plugin / ".claude-plugin/plugin.json").read_text())
    assert (manifest["name"], plugin / "skills") == (plugin_entry["name"], registration.SKILLS)
    assert manifest["mcpServers"] == {"ratchet": {"command": "ratchet", "args": ["mcp"]}}
    for name in SKILLS:
        front_matter = yaml.safe_load((plugin / "skills" / name / "SKILL.md").read_text().split("---")[1])
        assert front_matter["name"] == name
        assert 0 < len(front_matter["description"]) <= 1024


def test_skills_mention_every_server_tool_and_no_unknown_name(tmp_path):
    import anyio

    from ratchet.runner.mcp.server import create_server

    mentioned_names = re.findall(
        r"`(\w+)`", "".join(path.read_text() for path in registration.SKILLS.glob("*/SKILL.md"))
    )
    tools = anyio.run(create_server(tmp_path).list_tools)
    tool_names = {tool.name for tool in tools}
    parameter_names = {name for tool in tools for name in tool.input_schema["properties"]}
    result_keys = {*ratchet.Submission.__dataclass_fields__, *ratchet.Harvest.__dataclass_fields__}
    assert tool_names <= set(mentioned_names) <= {"ratchet", *tool_names, *parameter_names, *result_keys}


GIT_ORIGIN = {"url": "https://example.org/r.git", "vcs_info": {"vcs": "git", "requested_revision": "main"}}
GIT_REQUIREMENT = "'ratchet-evolve[mcp] @ git+https://example.org/r.git@main'"
WHEEL_ORIGIN = {"url": "file:///old.whl", "archive_info": {}}
PYTHON = shlex.quote(sys.executable)


@pytest.mark.parametrize(
    ("origin", "files", "expected_command"),
    [
        (GIT_ORIGIN, {}, f"{PYTHON} -m pip install --force-reinstall {GIT_REQUIREMENT}"),
        (GIT_ORIGIN, {"pipx_metadata.json": ""}, f"pipx install --force {GIT_REQUIREMENT}"),
        (WHEEL_ORIGIN, {"uv-receipt.toml": ""}, "uv tool install --reinstall '/path/to/NEW.whl[mcp]'"),
        (
            {"url": "file:///r", "vcs_info": {"vcs": "git"}},
            {"pipx_metadata.json": ""},
            "pipx install --force 'ratchet-evolve[mcp] @ git+file://localhost/r'",
        ),
        (None, {}, f"{PYTHON} -m pip install --force-reinstall '/path/to/NEW.whl[mcp]'"),
        (
            {"url": "file:///my%20code", "dir_info": {"editable": True}},
            {"INSTALLER": "uv\n"},
            f"uv pip install --python {PYTHON} --reinstall-package ratchet-evolve --editable '/my code[mcp]'",
        ),
    ],
)
def test_upgrade_command_uses_installation_source_instead_of_package_name(
    tmp_path, origin, files, expected_command
):
    write_files(tmp_path, {"METADATA": "Version: 1", "direct_url.json": json.dumps(origin)} | files)
    assert build_upgrade_instructions(PathDistribution(tmp_path), tmp_path, ["mcp"]).commands == [
        expected_command
    ]


def test_update_detects_editable_checkout():
    upgrade = run_ratchet("update")
    assert (upgrade["kind"], upgrade["source"]) == ("editable", str(ROOT))
    assert f"{ROOT}[mcp" in upgrade["commands"][-1]
