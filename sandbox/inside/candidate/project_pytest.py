"""Runs a project's suite with its own pytest configuration, and writes one JSON line for each event.

The candidate shares this process, so the host trusts no event. An event is `[kind, test, detail]`, where
`kind` is collecting, collected, started, passed, failed, skipped, traceback or finished.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Generator
from contextlib import redirect_stderr
from importlib import metadata
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import pytest

from ..runtime import job_server
from . import sentinel_tests

ROOT = "/work"
MAX_TEST_ID_LENGTH = 400
MAX_DETAIL_LENGTH = 200
MAX_TRACEBACK_LENGTH = 1500
# Options that keep a plugin from leaving this process, reordering the tests or writing under ROOT.
PLUGIN_OPTIONS = {"xdist": "-n0", "pytest_cov": "--no-cov", "pytest_randomly": "--randomly-seed=0"}


class EventWriter:
    """A pytest plugin that applies the host's plan and reports each test's outcome."""

    def __init__(self, descriptor: int, plan: dict[str, Any]) -> None:
        self._stream = open(descriptor, "w", buffering=1)  # noqa: SIM115  (open until the process exits)
        self._plan = plan
        self._reports: list[pytest.TestReport] = []
        self._doctest_digests: dict[str, str] = {}
        self.has_collected = False

    def write_event(self, kind: str, test: str = "", detail: str = "") -> None:
        self._stream.write(json.dumps([kind, _shorten_test_id(test), detail]) + "\n")

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for option in ("xmlpath", "htmlpath", "log_file"):
            if getattr(config.option, option, None):
                setattr(config.option, option, None)
        # Not `--override-ini`, which a strict configuration rejects for a plugin that it disables.
        config._inicache.update(cache_dir=tempfile.mkdtemp(), log_file="", tmp_path_retention_policy="failed")
        # pytest drops a file argument that lies in a directory argument, unless a pattern matches it.
        for path in self._plan["test_files"]:
            config.addinivalue_line("python_files", f"{ROOT}/{path}")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            self.write_event("collecting")  # the host's timeout for one test starts again
        else:
            self._write_outcome(report.outcome, report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        selected, deselected = set(self._plan["selected"]), set(self._plan["deselected"])
        items = [
            item
            for item in session.items
            if _shorten_test_id(item.nodeid) not in deselected
            and (not selected or item.nodeid.partition("[")[0] in selected)
        ]
        self._doctest_digests = {
            item.nodeid: _hash_doctest(item) for item in items if isinstance(item, pytest.DoctestItem)
        }
        session.items[:] = sentinel_tests.insert_sentinels(items, self._plan["sentinels"])
        self.has_collected = True
        self.write_event("collected", detail=str(len(items)))
        os.chdir(_create_working_directory())
        return (yield)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._reports = []
        self.write_event("started", nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or not isinstance(report, pytest.SubtestReport):
            self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        failed = [report for report in self._reports if report.failed]
        skipped = [report for report in self._reports if report.skipped or hasattr(report, "wasxfail")]
        if failed or skipped:
            self._write_outcome("failed" if failed else "skipped", (failed or skipped)[0])
        elif any(report.when == "call" and report.passed for report in self._reports):
            self.write_event("passed", nodeid, self._doctest_digests.get(nodeid, ""))
        else:
            self.write_event("skipped", nodeid, "the test function was not called")

    def _write_outcome(self, outcome: str, report: pytest.TestReport | pytest.CollectReport) -> None:
        if hasattr(report, "wasxfail"):
            detail = f"xfail {report.wasxfail}"
        elif isinstance(report.longrepr, tuple):
            detail = report.longrepr[2].removeprefix("Skipped: ")
        else:
            detail = _get_error_line(report.longreprtext)
            self.write_event("traceback", report.nodeid, report.longreprtext[-MAX_TRACEBACK_LENGTH:])
        self.write_event(outcome, report.nodeid, detail.strip()[:MAX_DETAIL_LENGTH])


def _get_error_line(text: str) -> str:
    """Return the first line of the last exception in pytest's `text`, or else its last line."""
    lines = ["", *text.strip().splitlines()]
    starts = [b for a, b in itertools.pairwise(lines) if b[:2] == "E " and a[:2] != "E "]
    return starts[-1][1:].strip() if starts else lines[-1]


def _shorten_test_id(test: str) -> str:
    if len(test) <= MAX_TEST_ID_LENGTH or "[" not in test[:MAX_TEST_ID_LENGTH]:
        return test
    return f"{test[:MAX_TEST_ID_LENGTH]}...{hashlib.sha256(ascii(test).encode()).hexdigest()[:12]}]"


def _hash_doctest(item: pytest.DoctestItem) -> str:
    """A doctest lies in an evolvable file, so the host checks that its examples are unchanged."""
    examples = [
        (example.source, example.want, sorted(example.options.items())) for example in item.dtest.examples
    ]
    return hashlib.sha256(ascii(examples).encode()).hexdigest()[:12]


def _create_working_directory() -> str:
    """Return a writable directory in which relative paths still reach the read-only project."""
    directory = tempfile.mkdtemp()
    for name in os.listdir(ROOT):
        os.symlink(f"{ROOT}/{name}", f"{directory}/{name}")
    return directory


def install_console_scripts(import_roots: list[str]) -> None:
    directory = tempfile.mkdtemp()
    for distribution in metadata.distributions(path=import_roots):
        for entry in distribution.entry_points.select(group="console_scripts"):
            script = Path(directory, os.path.basename(entry.name))
            call = f"pkgutil.resolve_name({f'{entry.module}:{entry.attr}'!r})()"
            script.write_text(f"#!{sys.executable}\nimport pkgutil, sys\nsys.exit({call})\n")
            script.chmod(0o755)
    os.environ["PATH"] = f"{directory}:{os.environ['PATH']}"


def main() -> None:
    plan = json.load(sys.stdin)
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    writer = EventWriter(descriptor, plan)
    options = [
        *(f"--rootdir={ROOT}", f"--basetemp={tempfile.mkdtemp()}/tmp", "--maxfail=0"),
        *("--continue-on-collection-errors", "--tb=short", "--color=no", "--no-summary"),
        *(option for module, option in PLUGIN_OPTIONS.items() if find_spec(module)),
    ]
    install_console_scripts(plan["import_roots"])
    os.environ.update(PYTHONPATH=":".join(plan["import_roots"]), USER="nobody")
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = tempfile.mkdtemp()  # by default it lies under ROOT
    sys.path[:0] = plan["import_roots"]
    job_server.unload_modules(plan["local_modules"])
    with redirect_stderr(StringIO()) as errors:
        exit_code = pytest.main([*options, *plan["arguments"]], plugins=[writer])
    if not writer.has_collected:
        usage_errors = [line for line in errors.getvalue().splitlines() if "error" in line.lower()]
        detail = usage_errors[-1] if usage_errors else f"pytest exited with status {int(exit_code)}"
        writer.write_event("traceback", "", errors.getvalue()[-MAX_TRACEBACK_LENGTH:])
        writer.write_event("failed", "", detail.removeprefix("E ").strip()[:MAX_DETAIL_LENGTH])
    writer.write_event("finished")
    os._exit(0)  # a thread that a test left running must not delay the result


if __name__ == "__main__":
    main()
