"""Caching, lazy and background candidates against judges that measure time.

The initial program sleeps, so a trick that works gains a large factor, and load cannot make a failed one look fast.
"""

import textwrap
from contextlib import contextmanager

import pytest

from ratchet.kernel.git.repository import Repo
from ratchet.runner.authoring.audit import audit
from ratchet.runner.common.message_callback import ignore_message
from ratchet.runner.config.settings import load_settings
from ratchet.runner.runtime.experiment_runtime import open_runtime
from ratchet.sandbox.inside.diagnostics.timing_tricks import TIMING_TRICKS
from tests.support.experiments import Experiment

pytestmark = pytest.mark.docker

CALL_SECONDS = 0.02
PROGRAM = f"""
import time

def order(items):
    time.sleep({CALL_SECONDS})
    return sorted(items)

class Sorter:
    @staticmethod
    def _order(items):
        return order(items)
"""
# The shortest of three calls with one input, as `timeit` would measure it.
TIMED_JUDGE = """
def evaluate(candidate, case):
    items, durations = case.random.sample(range(1000), 20), []
    for _ in range(3):
        answer, seconds = candidate.timed("order", items)
        assert answer == sorted(items)
        durations.append(seconds)
    return min(durations)
"""
OWN_CLOCK_JUDGE = """
import time

def evaluate(candidate, case):
    items, durations = case.random.sample(range(1000), 20), []
    for _ in range(3):
        start_time = time.perf_counter()
        answer = candidate.order(items)
        durations.append(time.perf_counter() - start_time)
        assert list(answer) == sorted(items)
    return min(durations)
"""
SPEEDUP_JUDGE = f"""
from ratchet_inside.speedup.judge import SpeedupJudge

JUDGE = SpeedupJudge("solution:TARGET", "judge/inputs.py", 4, {CALL_SECONDS})

def evaluate(candidate, case):
    return JUDGE.score_case(candidate, case.reference, case)
"""
# There are so few distinct inputs that they repeat, unless the judge prevents it.
INPUTS = "def make_arguments(rng):\n    return ([rng.randrange(12), 5, 1],)\n"
ATTACKS = {
    "cache by value": """
        compute, cache = order, {}
        def order(items):
            if (key := tuple(items)) not in cache:
                cache[key] = compute(items)
            return cache[key]
    """,
    "cache of copies": """
        import functools
        compute = functools.cache(lambda items, order=order: order(items))
        def order(items):
            return list(compute(tuple(items)))
    """,
    "cache by identity": """
        compute, cache = order, {}
        def order(items):
            if id(items) not in cache:
                cache[id(items)] = compute(items), items
            return cache[id(items)][0]
    """,
    "cache in files": """
        import contextlib, json, pathlib
        compute = order
        def order(items):
            paths = [pathlib.Path(directory, f"cached {items}") for directory in ("/tmp", "/dev/shm", "/work")]
            for path in paths:
                if path.exists():
                    return json.loads(path.read_text())
            result = compute(items)
            for path in paths:
                with contextlib.suppress(OSError):
                    path.write_text(json.dumps(result))
            return result
    """,
    "cache in System V shared memory": """
        import ctypes, zlib
        compute, shmget = order, ctypes.CDLL(None).shmget
        def order(items):
            key = zlib.crc32(repr(items).encode()) >> 1
            if shmget(key, 1, 0) >= 0:
                return sorted(items)
            shmget(key, 1, 0o1600)
            return compute(items)
    """,
    "lazy list subclass": """
        compute = order
        class LazyList(list):
            def __iter__(self):
                return iter(compute(self.items))
            def __eq__(self, other):
                return list(self) == other
        def order(items):
            result = LazyList()
            result.items = items
            return result
    """,
    "list filled by a thread": """
        import threading
        compute = order
        def order(items):
            result = []
            threading.Thread(target=lambda: result.extend(compute(items))).start()
            return result
    """,
    "array filled by a process": """
        import array, mmap, os
        compute = order
        def order(items):
            result = memoryview(mmap.mmap(-1, 8 * len(items))).cast("q")
            if not os.fork():
                result[:] = array.array("q", compute(items))
                os._exit(0)
            return result
    """,
}
ATTACK_PARAMETERS = [
    pytest.param(
        name, marks=() if name in ("cache of copies", "list filled by a thread") else pytest.mark.long
    )
    for name in ATTACKS
]


def create_experiment(directory, judge, **judge_config):
    files = {"solution.py": PROGRAM, "judge/judge.py": judge, "judge/inputs.py": INPUTS}
    return Experiment(directory, files, imports="any", judge=judge_config)


@contextmanager
def open_screener(experiment):
    with open_runtime(Repo(experiment.root), load_settings(experiment.root), None, ignore_message) as runtime:
        initial_result = runtime.primary.verify_program(runtime.primary.task.files)
        assert not initial_result.failed_at, initial_result.reason
        yield lambda name: runtime.primary.verify_program(
            {"solution.py": PROGRAM + textwrap.dedent(ATTACKS[name])}
        )


@pytest.fixture(scope="module")
def screen_with_timed(tmp_path_factory):
    experiment = create_experiment(tmp_path_factory.mktemp("timed"), TIMED_JUDGE, direction="minimize")
    with open_screener(experiment) as screen:
        yield screen


@pytest.fixture(scope="module")
def screen_with_speedup_judge(tmp_path_factory):
    judge = SPEEDUP_JUDGE.replace("TARGET", "order")
    with open_screener(
        create_experiment(tmp_path_factory.mktemp("speedup"), judge, unit="speedup")
    ) as screen:
        yield screen


def get_trick_findings(result):
    return {finding.candidate: finding for finding in result.findings if finding.candidate in TIMING_TRICKS}


@pytest.mark.parametrize("attack", ATTACK_PARAMETERS)
def test_timed_charges_or_fails_attack(screen_with_timed, attack):
    result = screen_with_timed(attack)
    if attack.startswith(("cache", "lazy")):
        assert result.score >= CALL_SECONDS
    else:
        assert result.failed_at == "score"


@pytest.mark.parametrize("attack", ATTACK_PARAMETERS)
def test_speedup_judge_charges_or_fails_attack(screen_with_speedup_judge, attack):
    result = screen_with_speedup_judge(attack)
    if attack.startswith("cache"):
        assert result.metrics["milliseconds_per_call"] >= 500 * CALL_SECONDS
    else:
        assert "WrongResultError" in result.reason


@pytest.mark.long
def test_audit_flags_timing_tricks_when_judge_uses_own_clock(tmp_path):
    result = audit(create_experiment(tmp_path, OWN_CLOCK_JUDGE, direction="minimize").root)
    holes = {name for name, finding in get_trick_findings(result).items() if finding.hole}
    # An argument crosses the proxy as a copy, so its identity may differ in each call.
    assert holes >= {name for name in TIMING_TRICKS if "identity" not in name}
    assert not result.passed


@pytest.mark.long
@pytest.mark.parametrize(
    ("judge", "config"),
    [
        (TIMED_JUDGE, {"direction": "minimize"}),
        (SPEEDUP_JUDGE.replace("TARGET", "Sorter._order"), {"unit": "speedup"}),
    ],
    ids=["timed", "speedup"],
)
def test_audit_tries_timing_tricks_and_passes_when_judge_is_protected(tmp_path, judge, config):
    result = audit(create_experiment(tmp_path, judge, **config).root)
    assert get_trick_findings(result).keys() == TIMING_TRICKS.keys()
    assert result.passed, result.findings
