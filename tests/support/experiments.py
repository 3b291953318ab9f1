"""Small test experiments, and helpers that run the real `ratchet` command on them."""

import itertools
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import yaml

from ratchet.sandbox import engine
from tests.support.ledger_sql import execute_sql

RATCHET = str(Path(sys.executable).with_name("ratchet"))

SOLUTION = "def guess(x):\n    return 0 * x\n"

# The optimum is 100 * x, so any higher factor up to 100 wins its trial.
JUDGE = """
import random

def evaluate(candidate, case):
    x = random.Random(case.seed).uniform(1, 2)
    return -abs(candidate.guess(x) - 100 * x)
"""


def make_program(factor):
    return f"def guess(x):\n    return {factor} * x\n"


def make_reply(text, path="solution.py"):
    """Return a model reply that replaces the file `path` with `text`."""
    return f"Summary: a new version.\n\n{path}\n```python\n{text}```\n"


def is_review_prompt(prompt):
    return "APPROVED" in prompt


def make_improving_model():
    """Return a model that approves every review, and whose proposals improve monotonically."""
    factors = itertools.count(1)
    return lambda prompt: "APPROVED" if is_review_prompt(prompt) else make_reply(make_program(next(factors)))


def make_models_config(server, **overrides):
    """Return the `models` configuration for a `ModelServer`."""
    price = {"input": 1, "output": 1}
    return [{"name": "openai/test", "api_base": server.openai_url, "price": price, **overrides}]


def write_files(directory, files):
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(textwrap.dedent(text))
    return directory


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "wait_until timed out"
        time.sleep(0.02)
    return value


class Experiment:
    """A committed experiment on evolve/test. Its runs create their temporary directories in `self.temp`."""

    def __init__(self, directory, files=None, **config):
        self.root, self.temp = directory / "experiment", directory / "temp"
        self.temp.mkdir(parents=True)
        self.config = {
            "goal": "Guess.",
            "evolvable": ["solution.py"],
            "judge": {"public_cases": 1, "holdout_cases": 8},
            "search": {"candidates": 1, "generations": 1, "retries": 0, "tune_constants": False},
        }
        write_files(self.root, {"solution.py": SOLUTION, "judge/judge.py": JUDGE, **(files or {})})
        self.run_git("init", "--quiet", "--initial-branch=evolve/test")
        self.update_config(**config)

    def update_config(self, **config):
        """Merge `config` into ratchet.yaml, section by section, and commit."""
        for key, value in config.items():
            self.config[key] = {**self.config.get(key, {}), **value} if isinstance(value, dict) else value
        self.commit_files({"ratchet.yaml": yaml.safe_dump(self.config)})

    def commit_files(self, files):
        write_files(self.root, files)
        self.run_git("add", "--all")
        self.run_git("commit", "--quiet", "--allow-empty", "--message", "By the test")

    def run_git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgSign=false"]
        command = ["git", "-C", self.root, *identity, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def start_cli(self, *arguments, env=None, command=(RATCHET,)):
        """Start `ratchet` in a new process group."""
        return subprocess.Popen(
            [*command, "-C", self.root, *map(str, arguments)],
            env={**os.environ, "TMPDIR": str(self.temp), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run_cli(self, *arguments, expect=0, **options):
        """Run `ratchet` to completion. `expect` is the required exit status, or None to accept any."""
        with self.start_cli(*arguments, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=600)
            finally:
                process.kill()
        assert expect in (None, process.returncode), f"status {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run_json(self, *arguments, **options):
        return json.loads(self.run_cli(*arguments, "--json", **options).stdout)

    def try_files(self, files, **options):
        """Return the JSON output of `ratchet try` for `files`."""
        overlay = self.root.parent / f"overlay-{time.monotonic_ns()}"
        return self.run_json("try", write_files(overlay, files), expect=None, **options)

    def get_outcomes(self):
        return [entry["outcome"] for entry in self.run_json("status")["history"]]

    def execute_sql(self, query, *parameters):
        return execute_sql(self.root, query, *parameters)

    def list_containers(self):
        """Return the IDs of this experiment's containers, running or stopped."""
        return [
            container["Id"]
            for container in engine.get_client().containers(all=True, filters={"label": "ratchet.owner"})
            if any(mount["Source"].startswith(f"{self.temp}/") for mount in container["Mounts"])
        ]

    def assert_no_leaked_resources(self):
        assert self.list_containers() == []
        assert list(self.temp.glob("ratchet-run-*")) == []
        assert len(self.run_git("worktree", "list").splitlines()) == 1
        assert self.run_git("status", "--porcelain") == ""
