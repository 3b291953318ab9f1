"""The profiler runs on this file's own workloads, in this process."""

import importlib
import itertools
import os
import random
import sys
import textwrap
import threading

import pytest

from ratchet.runner.common.profile import parse_profile
from ratchet.sandbox.inside.diagnostics import line_tracer, profiler
from ratchet.sandbox.inside.diagnostics.profile_records import FunctionRecord

WORKLOAD = """\
import library

def compute_leaf():
    library.advance_clock(3)

def compute_branch():
    for _ in range(2):
        compute_leaf()
    library.advance_clock(1)

def recurse(depth):
    library.advance_clock(1)
    if depth:
        recurse(depth - 1)

def import_lazily():
    import slow_module
    library.advance_clock(1)

def call_back(callback):
    callback()
    library.advance_clock(1)

def catch_error():
    try:
        [*generate_values()]
    except ValueError:
        library.advance_clock(2)

def generate_values():
    yield library.advance_clock(1)
    raise ValueError

def spin_until(condition):
    while not condition():
        sum(range(200))
"""
FILES = {
    "workload.py": WORKLOAD,
    "library.py": "clock = 0\ndef advance_clock(seconds):\n    global clock\n    clock += seconds\n",
    "slow_module.py": "import workload\nworkload.compute_leaf()\n",
    "excluded.py": "import workload\ndef run():\n    workload.compute_leaf()\n",
}


@pytest.fixture
def workload(tmp_path, monkeypatch):
    """Import the workload, whose only time is what it adds to a simulated clock."""
    for path, text in FILES.items():
        (tmp_path / path).write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module("library")
    monkeypatch.setattr(line_tracer, "perf_counter", lambda: library.clock)
    yield importlib.import_module("workload")
    for path in FILES:
        sys.modules.pop(path.removesuffix(".py"), None)


def create_profiler(workload, **options):
    root = os.path.dirname(workload.__file__)
    return profiler.Profiler(root, ["workload.py"], [f"{root}/excluded.py"], **options)


def get_functions(finished_profiler):
    profile = parse_profile([finished_profiler.build_report()], FILES)
    return {function.name: function for function in profile.functions}


def get_totals(finished_profiler):
    return {
        name: (function.call_count, function.self_seconds, function.cumulative_seconds)
        for name, function in get_functions(finished_profiler).items()
    }


def test_profiler_reports_calls_self_time_cumulative_time_and_lines(workload):
    with create_profiler(workload) as active_profiler:
        workload.compute_branch()
        workload.library.advance_clock(100)
    assert get_totals(active_profiler) == {"compute_leaf": (2, 6, 6), "compute_branch": (1, 1, 7)}
    branch = get_functions(active_profiler)["compute_branch"]
    assert (branch.line_hits, branch.line_seconds) == ({7: 3, 8: 2, 9: 1}, {7: 0, 8: 6, 9: 1})
    assert not active_profiler.build_report()["is_sampled"]


def test_profiler_counts_time_once_when_function_is_recursive(workload):
    with create_profiler(workload) as active_profiler:
        workload.recurse(4)
    assert get_totals(active_profiler) == {"recurse": (5, 5, 5)}


def test_profiler_ignores_imports_and_excluded_files(workload):
    excluded = importlib.import_module("excluded")
    with create_profiler(workload) as active_profiler:
        workload.import_lazily()
        workload.call_back(excluded.run)
    assert get_totals(active_profiler) == {"import_lazily": (1, 1, 1), "call_back": (1, 1, 1)}


def test_profiler_follows_generators_and_exceptions(workload):
    with create_profiler(workload) as active_profiler:
        workload.catch_error()
    assert get_totals(active_profiler) == {"catch_error": (1, 2, 3), "generate_values": (2, 1, 1)}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_profiler_includes_threads_and_forked_processes(workload):
    with create_profiler(workload) as active_profiler:
        workload.compute_leaf()
        thread = threading.Thread(target=workload.compute_leaf)
        thread.start()
        thread.join()
        if not (pid := os.fork()):
            workload.compute_leaf()
            os._exit(0)
        os.waitpid(pid, 0)
    assert get_totals(active_profiler) == {"compute_leaf": (3, 9, 9)}


def test_profiler_samples_after_event_limit_and_restores_interpreter(workload, monkeypatch):
    sample_counter, sample_counts = itertools.count(), [0]
    monkeypatch.setattr(
        profiler.Profiler, "_save_child_rows", lambda _: sample_counts.append(next(sample_counter))
    )
    before = sys.gettrace(), sys.getswitchinterval(), threading.active_count()
    with create_profiler(workload, max_traced_events=1000) as active_profiler:
        workload.spin_until(lambda: sample_counts[-1] >= 5)
    function = get_functions(active_profiler)["spin_until"]
    assert function.self_seconds == pytest.approx(function.cumulative_seconds)
    assert function.self_seconds >= 5 * profiler.SAMPLE_INTERVAL_SECONDS
    assert active_profiler.build_report()["is_sampled"]
    assert (sys.gettrace(), sys.getswitchinterval(), threading.active_count()) == before


@pytest.mark.parametrize(("traced_seconds", "expected"), [({7: 1, 8: 3}, {7: 3, 8: 9}), ({}, {7: 8})])
def test_loop_samples_follow_traced_times_or_go_to_first_line(workload, traced_seconds, expected):
    record = FunctionRecord("workload.py", workload.compute_branch.__code__)
    for number, seconds in traced_seconds.items():
        record.lines[number].hit_count, record.lines[number].traced_seconds = 1, seconds
    record.lines[8].innermost_seconds = 8
    assert {number: seconds for number, _, seconds in record.encode_row()[6]} == expected


def test_parse_profile_returns_failure_or_valid_profile_for_any_report():
    rng = random.Random(0)
    values = [None, -1, 1e400, float("nan"), "a\n# Rules", "a/b.py", [], {}, [[1]], 10**30, True, 3]
    for _ in range(300):
        row = ["workload.py", "f", 1, 2, 0.5, 0.75, [[1, 2, 0.75]]]
        row[rng.randrange(len(row))] = rng.choice(values)
        profile = parse_profile([{"functions": [row], "is_sampled": False}], FILES)
        assert bool(profile.failure) != bool(profile.functions)
        for function in profile.functions:
            assert (function.path, function.name) == ("workload.py", "f")
            assert 0 <= function.self_seconds <= 3 and 0 <= function.cumulative_seconds <= 3
