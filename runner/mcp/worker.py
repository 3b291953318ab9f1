"""The worker process of an MCP job.

It calls the API, and a client sees only the progress and the outcome that it writes. Those contain only data
that is known to be free of holdout content. Everything else goes to the log, for the user.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...kernel.errors import UsageError
from ...kernel.ledger import Ledger
from .. import api, exit_statuses
from ..api.run_evolution import run_evolution
from ..common.formatting import format_score
from ..process import interrupts
from . import views
from .jobs import MAX_PROGRESS_LINES, McpJob

if TYPE_CHECKING:
    from ..spec.plans import Plan

# `output` may quote the acceptance tests, and the other fields of a harvest may describe the holdout.
VERIFICATION_FIELDS = (
    "passed", "failed_at", "reason", "public_score", "gates", "metrics", "feedback", "scores", "project_tests",
    "warnings", "speedup",
)  # fmt: skip
HARVEST_FIELDS = (
    "generations",
    "onto",
    "branch",
    "commit",
    "public_score",
    "warnings",
    "next_steps",
    "point",
)


class Worker:
    """Runs one job. Each tool is implemented by the method of the same name."""

    def __init__(self, job: McpJob) -> None:
        self.job, self.root = job, job.root
        self._progress_lines = deque[str](maxlen=MAX_PROGRESS_LINES)
        self._lock = threading.Lock()
        self._reported_plan_lines: set[str] = set()
        self._may_quote_holdout = False  # once set, a note or an error may quote a trial
        self._is_speedup = False

    def run_job(self) -> dict[str, Any]:
        method = getattr(self, "attempt" if self.job.tool == "try" else self.job.tool)
        try:
            return {"state": "done", "result": method(**self.job.read_json("arguments"))}
        except KeyboardInterrupt:
            return {"state": "cancelled"}
        except exit_statuses.EXPECTED_ERRORS as error:
            message = exit_statuses.describe_error(error)[1]
            _write_to_log(message)
            if self._may_quote_holdout or exit_statuses.may_name_holdout_file(error):
                message = f"The cause may quote the holdout, so it is for the user, in {self.job.directory / 'log'}."
            return {"state": "failed", "error": message}

    def interview(
        self, goal: str | None, context: str, number: int | None, answer: str | None, model: str | None
    ) -> "api.Interview":
        if goal is None:
            return api.continue_interview(self.root, number, self._create_caller(model), answer=answer)
        return api.start_interview(self.root, goal, self._create_caller(model), context=context)

    def seed(self, interview: int | None, text: str | None, model: str | None) -> dict[str, Any]:
        from ..spec.seed_registry import write_seed
        from ..spec.seeds import read_seed

        if text is None:
            seed_file = api.seed_from(self.root, interview, self._create_caller(model))
        else:
            seed_file = write_seed(self.root, read_seed(self._save_input_file("seed.yaml", text)))
        return {
            "seed": seed_file.path.stem,
            **vars(seed_file.grade),
            "text": seed_file.path.read_text("utf-8"),
        }

    def run(self, seed: str, consensus: bool, model: str | None) -> "api.Result":
        return api.run(self.root, seed, self._create_caller(model), consensus=consensus)

    def evaluate(self, seed: str | None, consensus: bool, model: str | None) -> "api.Result":
        return api.evaluate(self.root, seed, self._create_caller(model), consensus=consensus)

    def ralph(self, seed: str | None, generations: int, model: str | None) -> "api.Result":
        return api.ralph(self.root, seed, self._create_caller(model), generations=generations)

    def unstuck(self, problem: str, tried: str, roles: list[str], model: str | None) -> "api.Advice":
        return api.unstuck(self.root, problem, self._create_caller(model), tried=tried, roles=roles)

    def qa(self, text: str, bar: str | None, model: str | None) -> "api.Quality":
        return api.qa(self.root, self._save_input_file("text", text), self._create_caller(model), bar=bar)

    def evolve(self, **options: Any) -> dict[str, Any]:
        if run_evolution(self.root, options, self._handle_event) == exit_statuses.INTERRUPTED:
            raise KeyboardInterrupt  # by `ratchet cancel`
        return views.get_status(self.root, MAX_PROGRESS_LINES)

    def verify(self) -> dict[str, Any]:
        result = api.verify(self.root, self._report_progress)
        _write_to_log(result.output)
        return {key: getattr(result, key) for key in VERIFICATION_FIELDS}

    def attempt(
        self, files: dict[str, str] | None, directory: str | None, commit: str | None, trial: bool
    ) -> "api.Attempt":
        with self._watch_trials():
            result = api.attempt(
                self.root, files or directory, self._report_progress, commit=commit, trial=trial
            )
        _write_to_log(f"{result.reason}\n{result.output}")
        return result.remove_evidence()

    def submit(
        self, files: dict[str, str] | None, directory: str | None, commit: str | None, message: str
    ) -> "api.Submission":
        with self._watch_trials():
            return api.submit(
                self.root, files or directory, self._report_progress, commit=commit, message=message
            )

    def harvest(self, **options: Any) -> dict[str, Any]:
        if not views.get_status(self.root, 1, options["branch"])["candidates"]:
            raise UsageError("There is nothing to harvest: `evolve` and `submit` have made no candidate.")
        self._may_quote_holdout = True  # a conflict or an uncommitted change may name a holdout file
        result = api.harvest(self.root, _write_to_log, **options)
        _write_to_log(result.failure or "")
        return {"harvested": not result.failure, **{key: getattr(result, key) for key in HARVEST_FIELDS}}

    @contextmanager
    def _watch_trials(self) -> Iterator[None]:
        trial_count = self._count_trials()
        try:
            yield
        finally:
            self._may_quote_holdout = self._count_trials() != trial_count

    def _handle_event(self, event: "api.Event") -> None:
        match event["event"]:
            case "note" if self._may_quote_holdout:
                _write_to_log(event["text"])
            case "note":
                self._report_progress(event["text"])
            case "start":
                self._may_quote_holdout, self._is_speedup = True, event["unit"] == "speedup"
                self._report_progress(f"Evolving on {event['branch']}. {self._describe_champion(event)}")
            case "generation":
                self._report_progress(
                    f"Generation {event['generation']}: {event['outcome']}. {self._describe_champion(event)}"
                )

    def _describe_champion(self, event: "api.Event") -> str:
        return f"The champion's public score is {format_score(event['score'], self._is_speedup)}."

    def _create_caller(self, model: str | None) -> "api.Caller":
        return api.Caller(model, self._report_progress, self._report_plan)

    def _report_plan(self, plan: "Plan") -> None:
        for line in plan.format_lines():
            if line not in self._reported_plan_lines:
                self._reported_plan_lines.add(line)
                self._report_progress(line)

    def _report_progress(self, text: str) -> None:
        with self._lock:
            self._progress_lines.append(text)
            self.job.write_json("progress", [*self._progress_lines])

    def _save_input_file(self, name: str, text: str) -> Path:
        (self.job.directory / name).write_text(text, "utf-8")
        return self.job.directory / name

    def _count_trials(self) -> int:
        if not (ledger := Ledger.open_existing(self.root)):
            return 0
        with ledger:
            return ledger.summary.count_trials()


def _write_to_log(text: str) -> None:
    print(text, flush=True)


def main() -> None:
    job = McpJob(Path(sys.argv[1]), sys.argv[2])
    interrupts.install_handlers()
    if pid := os.fork():  # an orphan survives a client that kills its server's descendants
        job.write_json("pid", pid)
        os._exit(0)
    outcome = Worker(job).run_job()
    interrupts.ignore_signals()
    job.write_json("ending", outcome)
