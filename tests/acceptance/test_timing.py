"""`case.reference` and `candidate.timed`, in real containers. No test depends on a short duration."""

import pytest

from ratchet.kernel.git.repository import Repo
from ratchet.runner.common.message_callback import ignore_message
from ratchet.runner.config.settings import load_settings
from ratchet.runner.runtime.experiment_runtime import open_runtime
from tests.support.experiments import Experiment

pytestmark = pytest.mark.docker

INITIAL_PROGRAM = """
import os

def work(x):
    return x

def get_origin():
    return "initial", os.uname().nodename
"""
JUDGE = """
import time

def evaluate(candidate, case):
    candidate.work("untimed first")
    after_untimed = candidate.timed("work", "untimed first")[1]
    first, repeated = (candidate.timed("work", "twice")[1] for _ in range(2))
    candidate.timed("work", "start")
    reference_origin = case.reference.timed("get_origin")[0]
    time.sleep(0.15)
    progress, after_pause = candidate.timed("work", "progress")
    origins = candidate.get_origin(), reference_origin
    return {
        "score": 0, "first": first, "repeated": repeated, "after_untimed": after_untimed, "after_pause": after_pause,
        "progress": progress if isinstance(progress, float) else 0,
        "feedback": f"{origins[0][0]} {origins[1][0]} {origins[0][1] == origins[1][1]}",
    }
"""
CACHING_WORK = """
import functools, time

@functools.cache
def work(x):
    time.sleep(0.05)
    return x
"""
# `progress` is the longest gap between two iterations of the background thread.
BACKGROUND_WORK = """
import ctypes, threading, time
gaps = [0.0]

def spin():
    previous_time = time.monotonic()
    while True:
        gaps[0] = max(gaps[0], -previous_time + (previous_time := time.monotonic()))

def work(x):
    if x == "start":
        threading.Thread(target=spin).start()
        on_start()
    time.sleep(0.01)
    return gaps[0] if x == "progress" else x

def on_start():
    pass
"""
# A POSIX timer sends SIGCONT every millisecond. `progress` is the CPU time used between two calls.
SELF_RESUMING_WORK = """
def on_start():
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    assert libc.timer_create(1, (ctypes.c_int * 16)(0, 0, 18), ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 10**6, 0, 10**6), None) == 0

background_work, cpu_times = work, []

def work(x):
    cpu_times.append(time.process_time())
    result = background_work(x)
    return cpu_times[-1] - cpu_times[-2] if x == "progress" else result
"""


@pytest.fixture(scope="module")
def screen_program(tmp_path_factory):
    files = {"solution.py": INITIAL_PROGRAM, "judge/judge.py": JUDGE}
    root = Experiment(tmp_path_factory.mktemp("timing"), files, imports="any").root
    with open_runtime(Repo(root), load_settings(root), None, ignore_message) as runtime:

        def screen(text):
            result = runtime.primary.verify_program({"solution.py": text})
            assert not result.failed_at, result.reason + result.output
            return result

        yield screen


def test_reference_runs_initial_program_in_another_container(screen_program):
    assert screen_program(INITIAL_PROGRAM.replace('"initial"', '"edited"')).feedback == "edited initial False"


def test_timed_charges_repeated_call_at_least_its_first_duration(screen_program):
    metrics = screen_program(INITIAL_PROGRAM + CACHING_WORK).metrics
    assert metrics["repeated"] >= metrics["first"] >= 0.05
    assert metrics["after_untimed"] >= 0.05


def test_timed_pauses_background_thread_between_turns(screen_program):
    assert screen_program(INITIAL_PROGRAM + BACKGROUND_WORK).metrics["progress"] >= 0.15


def test_timed_charges_cpu_time_of_program_that_resumes_itself(screen_program):
    metrics = screen_program(INITIAL_PROGRAM + BACKGROUND_WORK + SELF_RESUMING_WORK).metrics
    assert metrics["after_pause"] >= 0.5 * metrics["progress"]
