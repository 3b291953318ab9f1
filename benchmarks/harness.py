"""The task, the model server and the configurations of Ratchet and OpenEvolve that the speed benchmarks share."""

import asyncio
import json
import os
import random
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.experiments import Experiment

OPENEVOLVE_VERSION = "0.4.1"
OPENEVOLVE_ENVIRONMENT = Path(__file__).resolve().parents[1] / ".venv" / f"openevolve-{OPENEVOLVE_VERSION}"
JUDGE = "def evaluate(candidate, case):\n    return candidate.value()\n"
ACCEPTANCE_TEST = (
    "import solution\n\n\ndef test_steps_add_up():\n    assert solution.step_1([1, 2, 3], 0) > 0\n"
)
OPENEVOLVE_EVALUATOR = """\
import importlib.util


def evaluate(program_path):
    spec = importlib.util.spec_from_file_location("program", program_path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return {"combined_score": module.value()}
"""
STEP_TEMPLATE = '''

def step_{n}(values, floor):
    """Weighs the values above a floor."""
    total = 0.0
    for index, item in enumerate(values):
        if item > floor:
            total += item * {n} / (index + 1)
    return total
'''


def make_program(score: float) -> str:
    """Return an 85-line program whose `value()` returns `score`."""
    steps = "".join(STEP_TEMPLATE.format(n=n) for n in range(1, 10))
    return f'"""A program to evolve."""\n\ndef value():\n    return {score!r}\n{steps}'


@dataclass
class RandomProgramServer:
    """An OpenAI-compatible server that replies with a new program, whose score is uniform between 0 and 1."""

    median_latency: float = 0.0
    random_seed: int = 0
    path: str = "solution.py"
    call_intervals: list[tuple[float, float]] = field(default_factory=list)  # start and end times
    proposal_times: list[float] = field(default_factory=list)  # excludes reviews

    def __enter__(self) -> "RandomProgramServer":
        self._score_rng, self._latency_rng = random.Random(self.random_seed), random.Random(-self.random_seed)
        self._runner = asyncio.Runner()
        self._loop = self._runner.get_loop()
        listener = self._loop.run_until_complete(asyncio.start_server(self._serve_connection, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._runner.close()

    def get_proposal_rate(self, first_index: int, last_index: int) -> float:
        """Return the proposals per second between two proposals."""
        return (last_index - first_index) / (
            self.proposal_times[last_index] - self.proposal_times[first_index]
        )

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                headers = (await reader.readuntil(b"\r\n\r\n")).lower()
                request = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
                start_time = time.monotonic()
                if b"APPROVED" in request:
                    text = "APPROVED"
                else:
                    self.proposal_times.append(start_time)
                    program = make_program(self._score_rng.random())
                    text = f"Summary: a new value.\n\n{self.path}\n```python\n{program}```\n"
                if self.median_latency:
                    await asyncio.sleep(self.median_latency * self._latency_rng.lognormvariate(0, 0.5))
                choice = {
                    "index": 0,
                    "finish_reason": "stop",
                    "message": {"role": "assistant", "content": text},
                }
                usage = {"prompt_tokens": 1000, "completion_tokens": 500, "total_tokens": 1500}
                body = json.dumps({"id": "1", "model": "bench", "choices": [choice], "usage": usage}).encode()
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
                    % (len(body), body)
                )
                self.call_intervals.append((start_time, time.monotonic()))
        except (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            writer.close()


def create_experiment(
    directory: Path,
    server: RandomProgramServer,
    candidate_count: int,
    *,
    initial_score=0.0,
    has_tests=True,
    files=None,
    **config,
) -> Experiment:
    """Use Ratchet's defaults, except for one public case, 20-case trials, no tuning and a free model."""
    files = {"solution.py": make_program(initial_score), "judge/judge.py": JUDGE, **(files or {})}
    files |= {"tests/acceptance/test_steps.py": ACCEPTANCE_TEST} if has_tests else {}
    model = {"name": "openai/bench", "api_base": server.url, "price": {"input": 0, "output": 0}}
    search = {
        "candidates": 16,
        "generations": -(-candidate_count // 16),
        "retries": 2,
        **config.pop("search", {}),
    }
    return Experiment(directory, files, judge={"holdout_cases": 20}, models=[model], search=search, **config)


def ensure_openevolve() -> str:
    """Return the path of `openevolve-run`, after installing it in a separate virtual environment if necessary."""
    command = OPENEVOLVE_ENVIRONMENT / "bin" / "openevolve-run"
    if not command.exists():
        subprocess.run([sys.executable, "-m", "venv", OPENEVOLVE_ENVIRONMENT], check=True)
        pip = OPENEVOLVE_ENVIRONMENT / "bin" / "pip"
        subprocess.run([pip, "install", "--quiet", f"openevolve=={OPENEVOLVE_VERSION}"], check=True)
    return str(command)


def run_openevolve(
    directory: Path,
    server: RandomProgramServer,
    candidate_count: int,
    worker_count: int,
    initial_score: float = 0.0,
) -> None:
    config = {
        "diff_based_evolution": False,
        "log_level": "WARNING",
        "llm": {"api_base": server.url, "api_key": "none", "models": [{"name": "bench"}]},
        "evaluator": {"parallel_evaluations": worker_count, "cascade_evaluation": False},
    }
    directory.mkdir(parents=True)
    files = {
        "program.py": make_program(initial_score),
        "evaluator.py": OPENEVOLVE_EVALUATOR,
        "config.yaml": json.dumps(config),
    }
    for name, text in files.items():
        (directory / name).write_text(text)
    command = [ensure_openevolve(), "program.py", "evaluator.py", "-c", "config.yaml"]
    command += ["-i", str(candidate_count)]
    subprocess.run(command, cwd=directory, env={"PATH": os.defpath}, check=True, capture_output=True)
