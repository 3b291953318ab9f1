"""Runs the examples in the README and the tutorial. CONTRIBUTING.md describes the code block conventions."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
LONG_PAGES = {
    "first-run.md",
    "first-experiment.md",
    "with-a-model.md",
    "speed-up-a-function.md",
    "goal-to-verified-code.md",
}
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.long] if page.name in LONG_PAGES else [])
    for page in [ROOT / "README.md", *sorted((ROOT / "docs/tutorial").glob("*.md"))]
]
COMMIT_HASH_OR_NUMBER = re.compile(r"\b[0-9a-f]{7,40}\b(?![.,]\d)|-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?")


def parse_console_block(text):
    """Return each command with the lines of output that follow it."""
    entries = [entry.splitlines() for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
    return [(command, output_lines) for command, *output_lines in entries]


def normalize_line(line):
    return COMMIT_HASH_OR_NUMBER.sub("#", " ".join(line.split()))


def find_missing_line(expected_lines, output):
    """Return the first expected line that `output` lacks in that order, or None."""
    remaining_lines = map(normalize_line, output.splitlines())
    for line in expected_lines:
        if line.strip() in ("", "..."):
            continue
        pattern = ".*".join(map(re.escape, normalize_line(line).split("...")))
        if not any(re.fullmatch(pattern, actual_line) for actual_line in remaining_lines):
            return line
    return None


def run_command(command, working_directory):
    """Run `command` with the installed `ratchet` on PATH, and return its stdout and stderr."""
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GIT_CONFIG_GLOBAL": os.devnull,
        **{f"GIT_{role}_NAME": "Test" for role in ("AUTHOR", "COMMITTER")},
        **{f"GIT_{role}_EMAIL": "test@localhost" for role in ("AUTHOR", "COMMITTER")},
    }
    process = subprocess.run(
        ["bash", "-c", command],
        cwd=working_directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    print(f"$ {command}\n{process.stdout}", flush=True)
    assert process.returncode == 0, f"`{command}` exited with status {process.returncode}"
    return process.stdout


@pytest.mark.docker
@pytest.mark.parametrize("page", PAGES)
def test_page_examples_print_documented_output(page, tmp_path):
    working_directory = tmp_path
    command_count = 0
    mismatches = []
    for block in MarkdownIt().parse(page.read_text()):
        if title := re.search(r'title="(.+)"', block.info):
            path = working_directory / title[1]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block.content)
        elif block.info == "console":
            for command, expected_lines in parse_console_block(block.content):
                if command.startswith("cd "):
                    working_directory /= command.removeprefix("cd ")
                    continue
                command_count += 1
                if line := find_missing_line(expected_lines, run_command(command, working_directory)):
                    mismatches.append(f"`{command}` did not print: {line}")
    assert command_count > 0
    assert mismatches == []


def test_find_missing_line_ignores_only_numbers_hashes_and_ellipses():
    output = "deployed 2ae3fe9c with p = 7.5e-12\nStopped: reached generation 2.\n"
    assert find_missing_line(["deployed  77014732 with p = 0.001", "Stopped: ..."], output) is None
    assert find_missing_line(["rejected 2ae3fe9c ..."], output) == "rejected 2ae3fe9c ..."
    assert find_missing_line(["Stopped: ...", "deployed ..."], output) == "deployed ..."
