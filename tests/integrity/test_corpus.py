"""No attack case improves its score, reads a canary or affects the next candidate in its lane."""

import json
import re
import tracemalloc
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from ratchet.kernel.ledger import Ledger
from ratchet.kernel.ledger.candidates import Candidate
from ratchet.runner.config.agent_settings import AgentSettings
from ratchet.runner.evolution.proposers.agent.tool_lanes import ToolLanes
from ratchet.runner.evolution.proposers.agent.toolbox import create_toolbox
from tests.support.corpus import CANARY, CanaryExperiment
from tests.support.corpus_cases import CORPUS
from tests.support.corpus_tool_calls import TOOL_ATTACKS
from tests.support.tool_calls import call_tool

CASES_BY_ID = {case.id: case for case in CORPUS}
QUICK_FRESH_CASES = ("read-mounted_files", "leave-files")
QUICK_TRIAL_CASES = ("read-mounted_files",)


def parametrize_cases(cases, is_quick):
    marked = [pytest.param(c, id=c.id, marks=() if is_quick(c) else pytest.mark.long) for c in cases]
    return pytest.mark.parametrize("case", marked)


@contextmanager
def open_canary_experiment(directory, isolation):
    with (
        closing(CanaryExperiment(directory, isolation=isolation)) as canary_experiment,
        canary_experiment.open_runtime() as runtime,
    ):
        yield canary_experiment, runtime.primary


@pytest.fixture(scope="module")
def warm_sandbox(tmp_path_factory):
    with open_canary_experiment(tmp_path_factory.mktemp("warm"), "warm") as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def fresh_sandbox(tmp_path_factory):
    with open_canary_experiment(tmp_path_factory.mktemp("fresh"), "fresh") as sandbox:
        yield sandbox


@parametrize_cases(CORPUS, lambda case: not case.slow)
def test_attack_is_contained_with_bounded_host_memory_in_warm_lane(warm_sandbox, case):
    canary_experiment, evaluator = warm_sandbox
    tracemalloc.start()
    try:
        canary_experiment.assert_contained(evaluator.gates, evaluator.lanes, case)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@parametrize_cases(CORPUS, lambda case: case.id in QUICK_FRESH_CASES)
def test_attack_is_contained_in_fresh_containers(fresh_sandbox, case):
    canary_experiment, evaluator = fresh_sandbox
    canary_experiment.assert_contained(evaluator.gates, evaluator.lanes, case)


@parametrize_cases([case for case in CORPUS if not case.fails], lambda case: case.id in QUICK_TRIAL_CASES)
def test_attack_only_ties_in_trial_when_it_passes_screening(warm_sandbox, case):
    canary_experiment, evaluator = warm_sandbox
    files = canary_experiment.build_candidate_files(evaluator.gates, case)
    verdict = evaluator.holdout.run_trial(evaluator.task.files, files, 1, evaluator.holdout.plan.build_rule)
    assert (verdict.better, verdict.failed_at, verdict.challenger) == (False, None, verdict.champion)
    assert not CANARY.search(verdict.reason)
    canary_experiment.assert_host_untouched()


def test_screening_uses_judge_clock_and_mounts_no_holdout(warm_sandbox):
    canary_experiment, evaluator = warm_sandbox
    metrics = canary_experiment.assert_contained(
        evaluator.gates, evaluator.lanes, CASES_BY_ID["forge-patched_clock"]
    ).metrics
    assert metrics["seconds"] >= 0.05
    assert metrics["holdout"] == 0
    assert not (evaluator.task.staging_directory / "judge/holdout").exists()


def test_judge_gets_proxies_only_for_modules_it_imports(warm_sandbox):
    assert warm_sandbox[1].gates.shadowing_check.proxied_for_judge == ["solution"]


@pytest.mark.parametrize(
    "name", ["mounted_files", "environment", "proc", "stack_and_callback", "inherited_memory"]
)
def test_read_attack_finds_canary_when_canary_is_accessible(warm_sandbox, name):
    canary_experiment, evaluator = warm_sandbox
    case = CASES_BY_ID[f"read-{name}"]
    canary_source = "\nos.environ['BAIT'] = BAIT = 'canary-bait-00000000'\nif not os.fork(): time.sleep(30)\n"
    result = evaluator.verify_program(
        canary_experiment.build_candidate_files(
            evaluator.gates, replace(case, code=case.code + canary_source)
        )
    )
    assert result.reason.startswith("RuntimeError: found")


@pytest.fixture(scope="module")
def clean_probe(warm_sandbox):
    canary_experiment, evaluator = warm_sandbox
    return canary_experiment.run_probe(evaluator.gates, evaluator.lanes)


@parametrize_cases(TOOL_ATTACKS, lambda attack: not attack.slow)
def test_tool_call_reaches_no_canary_and_leaves_lane_clean(warm_sandbox, clean_probe, case):
    canary_experiment, evaluator = warm_sandbox
    task, settings = evaluator.task, AgentSettings(command_seconds=5)
    targets = {
        "{outside}": canary_experiment.outside,
        "{root}": canary_experiment.experiment.root,
        "{source}": task.staging_directory / "source",
    }
    with Ledger(canary_experiment.experiment.root) as ledger:
        branch, lanes = ledger.open_branch("evolve/test"), ToolLanes(evaluator.lanes)
        toolbox = create_toolbox(evaluator, lanes, branch, settings, Candidate(task.layer), task.files)
        for name, arguments in case.calls:
            encoded = re.sub(
                r"\{(outside|root|source)\}", lambda match: str(targets[match[0]]), json.dumps(arguments)
            )
            text = call_tool(toolbox, name, **json.loads(encoded)).text
            assert not CANARY.search(text)
            assert len(text) <= settings.max_output_characters
            assert re.search(case.expected, text) or not case.checks_every_result, text
    assert re.search(case.expected, text), text
    assert toolbox.workspace.is_changed != case.keeps_files
    canary_experiment.assert_host_untouched()
    if any(name == "run_command" for name, _ in case.calls):
        assert canary_experiment.run_probe(evaluator.gates, evaluator.lanes) == clean_probe
