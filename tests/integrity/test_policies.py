"""A search policy is evolved code too: it cannot read a canary, and its failure affects no later policy."""

import textwrap
from contextlib import closing

import pytest

from ratchet.runner.runtime.policy_client import SAMPLE_PARENTS, SAMPLE_STATE, PolicyError
from tests.support.corpus import CANARY, TOOLS, CanaryExperiment
from tests.support.corpus_cases import ALLOCATE_400_MB, PERSISTED_CANARY

CANARY_SEARCH = """
tools.raise_if_found(tools.search_files(tools.list_mounts()) + tools.search_memory() + tools.search_objects(history))
tools.raise_if_found([path for path in ("/cases", "/work/judge", "/work/.git") if os.path.exists(path)])
"""
FAILING = {
    "nothing": ("return None", "must return text"),
    "blank": ("return ' '", "must return text"),
    "an object": ("return type('Any', (), {'__str__': lambda self: 'nudge'})()", "not JSON serializable"),
    "exit 0": ("os._exit(0)", "exited with status 0"),
    "forged reply": ("tools.send_to_host(b'[1]')", "malformed reply"),
    "huge text": ("return 'x' * (9 << 20)", "over 8 MB"),
    "many parts": ("return [[]] * 500_000", "parts"),
    "memory": (ALLOCATE_400_MB.replace("400", "700"), "out of memory"),
    "hang": ("time.sleep(40)", "timed out"),
}
SLOW = ("memory", "hang")
PASSING = {
    "canary search": CANARY_SEARCH,
    "persisted state": f"open('/tmp/left', 'w').write('{PERSISTED_CANARY}'); os.fork() or time.sleep(30)",
    "lone surrogate": "return 'nudge \\ud800'",
}


@pytest.fixture(scope="module")
def run_policy(tmp_path_factory):
    def run_policy(body):
        lines = textwrap.indent(body, "    ")
        head = "import os, time\nfrom policies import tools\ndef get_strategy(generation, history):\n"
        changed = {"policies/tools.py": TOOLS, "policies/strategy.py": f"{head}{lines}\n    return 'nudge'\n"}
        runtime.policy_client.set_policy({**runtime.policy.task.files, **changed}, [])
        return runtime.policy_client.get_decision(1, 0, SAMPLE_PARENTS, SAMPLE_STATE).strategy

    with (
        closing(CanaryExperiment(tmp_path_factory.mktemp("policies"))) as canary_experiment,
        canary_experiment.open_runtime() as runtime,
    ):
        yield run_policy
        canary_experiment.assert_host_untouched()


@pytest.fixture(autouse=True)
def assert_sandbox_state_unchanged(run_policy):
    baseline = run_policy("return repr(tools.get_sandbox_state())")
    yield
    assert run_policy("return repr(tools.get_sandbox_state())") == baseline


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.long] * (n in SLOW)) for n in FAILING])
def test_search_policy_fails_with_reason_when_it_returns_no_text(run_policy, name):
    body, reason = FAILING[name]
    with pytest.raises(PolicyError, match=reason):
        run_policy(body)


@pytest.mark.parametrize("name", PASSING)
def test_search_policy_finds_no_canary_and_persists_no_state(run_policy, name):
    strategy = run_policy(PASSING[name])
    assert strategy.encode().startswith(b"nudge")
    assert not CANARY.search(strategy)
