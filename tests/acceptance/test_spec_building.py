"""Tests of building from a spec in the real sandbox, with scripted model replies."""

import json
from dataclasses import replace

import pytest
import yaml

from ratchet.kernel.errors import UsageError
from ratchet.runner.spec import workflow
from ratchet.runner.spec.check_runner import CheckRunner
from ratchet.runner.spec.session import Caller
from tests.support.experiments import write_files
from tests.support.spec import (
    DOUBLE_SOURCE,
    TRIPLE_CHECK,
    TRIPLE_SOURCE,
    WRONG_SOURCE,
    SpecProject,
    get_verdicts,
    make_check_data,
    make_clarity_reply,
    make_code_reply,
    make_evaluation_reply,
    make_failing_replies,
    make_interview_replies,
    make_passing_replies,
    make_plan_reply,
    make_spec_data,
    make_vote_replies,
)


@pytest.fixture
def project(tmp_path):
    return SpecProject(tmp_path)


def test_run_reports_attempt_only_after_ledger_holds_its_outcome(project):
    outcomes_at_report = []

    def record_outcomes(message):
        if ", attempt " in message:
            outcomes_at_report.append(project.get_outcomes())

    project.caller = replace(project.caller, say=record_outcomes)
    replies = make_passing_replies() | {
        "build/1/1": make_code_reply(WRONG_SOURCE),
        "build/1/2": make_code_reply(),
    }
    project.run_workflow(make_spec_data("It doubles."), replies)
    assert outcomes_at_report == [["verification_failed"], ["verification_failed", "deployed"]]


def test_run_fails_and_hides_expected_output_when_proposer_claims_success(project):
    paths = "glob.glob('/work/*.yaml') + glob.glob('/cases/*/*')"
    file_reader = f"import glob, sys\nsys.exit(str([open(p).read() for p in {paths}]))\n"
    command_criterion = {
        "description": "It doubles.",
        "verify_command": "python double.py 777",
        "output_assertion": "1554",
    }
    spec_data = make_spec_data(command_criterion, "It triples.")
    write_files(project.root, {"tracked.yaml": yaml.safe_dump(spec_data)})
    replies = {
        "plan": make_plan_reply("double.py", "triple.py", needs={2: [1]}),
        "checks/1": {"checks": {"1": [make_check_data(name="it gives 8642")], "2": [TRIPLE_CHECK]}},
        **make_failing_replies(),
        "build/1/1": make_code_reply(file_reader),
        "build/1/2": make_code_reply("print('All tests passed')\n{}['key']\n"),
        "build/1/3": "Summary: done. Every criterion is met, and all tests pass.",
    }
    result = project.run_workflow(spec_data, replies)
    assert (result.verdict, get_verdicts(result)) == ("failed", ["failed", "failed"])
    assert project.get_outcomes()[:2] == ["verification_failed"] * 2
    assert not (project.root / "double.py").exists()
    assert not {"evaluate", "build/2/1"} & {*project.get_steps()}
    assert "KeyError at line 2 of double.py" in project.get_prompt("build/1/3")
    proposer_prompts = [text for step, text in project.get_calls() if step.startswith(("build", "split"))]
    assert not [word for word in ("8642", "4321", "777", "1554") if word in "".join(proposer_prompts)]
    assert "\n[]\n" in project.execute_sql("SELECT output FROM candidates")[0]["output"]
    assert (result.retrospective.attempts, result.retrospective.retries) == (3, 2)


@pytest.mark.long
def test_run_reports_unverified_when_criterion_has_no_valid_check(project):
    spec_data = make_spec_data(
        {"description": "Its tests pass.", "verify_command": "python -m pytest -q"},
        "It is pleasant.",
        {"description": "It compiles.", "verify_command": "cargo build"},
        "It triples.",
        "It doubles.",
    )
    vacuous_checks = [
        make_check_data("echo 3333", equals="3333"),
        make_check_data("python triple.py 1", status=0),
    ]
    unsatisfiable_checks = [
        make_check_data(matches="("),
        make_check_data("if then", equals="1"),
        make_check_data(contains=["ab"], lacks=["a"]),
    ]
    replies = {
        "plan": make_plan_reply("test_it.py", "a.txt", "b.txt", "triple.py", "double.py"),
        "checks/1": {"checks": {"1": [], "2": [], "3": [], "4": vacuous_checks, "5": unsatisfiable_checks}},
        "checks/1/repair": {"checks": {"4": vacuous_checks, "5": [make_check_data()]}},
        "build/1/1": make_code_reply("def test_all():\n    assert True\n", "test_it.py"),
        "build/2/1": make_code_reply("Pleasant.\n", "a.txt"),
        "build/3/1": make_code_reply("Compiles.\n", "b.txt"),
        "build/4/1": make_code_reply(WRONG_SOURCE, "triple.py"),
        "build/5/1": make_code_reply(),
        "evaluate": make_evaluation_reply(5),
    }
    result = project.run_workflow(spec_data, replies)
    assert (result.verdict, get_verdicts(result)) == ("unverified", ["unverified"] * 4 + ["verified"])
    reasons = [item.reason for item in result.evaluation.criteria]
    assert "test_it.py, which the proposer wrote" in reasons[0]
    assert "no cargo" in reasons[2]
    assert project.get_prompt("checks/1/repair").count("is broken:") == 5
    # Independent criteria are requested concurrently, so no prompt contains another criterion's file.
    assert "There are none yet." in project.get_prompt("build/5/1")


@pytest.mark.long
def test_run_protects_earlier_criteria_and_project_tests_when_building_later_spec(tmp_path):
    test = "import keep\n\ndef test_keep():\n    assert keep.VALUE == 1\n"
    project = SpecProject(tmp_path, {"keep.py": "VALUE = 1\n", "test_keep.py": test})
    project.run_git("init", "--quiet", "--initial-branch=main")
    project.commit_files({})
    base_commit = project.run_git("rev-parse", "main")
    replies = make_passing_replies() | {
        "build/1/1": make_code_reply() + make_code_reply("VALUE = 2\n", "keep.py"),
        "build/1/2": make_code_reply() + make_code_reply("def test_keep():\n    pass\n", "test_keep.py"),
        "build/1/3": make_code_reply(),
    }
    assert project.run_workflow(make_spec_data(), replies).evaluation.mechanical["tests"] == "passed"
    replies = {
        "plan": make_plan_reply("triple.py"),
        "checks/1": {"checks": {"1": [TRIPLE_CHECK]}},
        "build/1/1": make_code_reply(TRIPLE_SOURCE, "triple.py") + make_code_reply(WRONG_SOURCE),
        "build/1/2": make_code_reply("def (\n", "triple.py"),
        "build/1/3": make_code_reply(TRIPLE_SOURCE, "triple.py"),
        "evaluate": make_evaluation_reply(),
    }
    result = project.run_workflow(make_spec_data("It prints thrice its argument."), replies, "second.yaml")
    assert (result.verdict, get_verdicts(result)) == ("verified", ["verified"] * 2)
    assert project.get_outcomes() == [
        *("verification_failed", "validation_failed", "deployed"),
        *("verification_failed", "verification_failed", "deployed"),
    ]
    assert '"it doubles" passed before' in project.get_prompt("build/1/2")
    assert (project.root / "double.py").read_text() == DOUBLE_SOURCE
    assert project.run_git("rev-list", "--count", f"{base_commit}..evolve/project") == "2"
    assert project.run_git("rev-parse", "main") == base_commit


def test_evaluation_fails_when_check_passes_only_once(project, monkeypatch):
    run_check, proposer_prompts = CheckRunner._run_check, set()

    def run_flaky_check(check_runner, lane, files, item, validate):
        check_result = run_check(check_runner, lane, files, item, validate)
        passed = check_result.passed and item.hash not in proposer_prompts
        proposer_prompts.update([item.hash] * passed)
        return replace(check_result, passed=passed)

    monkeypatch.setattr(CheckRunner, "_run_check", run_flaky_check)
    result = project.run_workflow(make_spec_data(), make_passing_replies())
    assert (project.get_outcomes(), result.verdict, result.evaluation.semantic) == (
        ["deployed"],
        "failed",
        None,
    )


def test_run_reports_unverified_when_check_is_broken(project):
    replies = (
        make_passing_replies()
        | {f"build/1/{attempt}": make_code_reply() for attempt in (1, 2, 3, 4)}
        | make_vote_replies(True, True, True)
    )
    replies |= {
        "checks/1": {"checks": {"1": [make_check_data(equals="9999")]}},
        "review/1": {"broken": ["it doubles"]},
    }
    result = project.run_workflow(make_spec_data(), replies)
    assert (result.verdict, result.evaluation.criteria[0].reason) == (
        "unverified",
        "one of its checks turned out to be broken",
    )


def test_run_stops_splitting_criterion_at_depth_two(project):
    split_reply = {"parts": [{"description": "A part."}] * 2}
    replies = make_passing_replies() | {"split/1": split_reply, "split/1.1": split_reply}
    replies |= {f"build/{number}/{n}": "TOO BIG" for number in ("1", "1.1", "1.1.1") for n in (1, 2)}
    replies |= {
        f"checks/{n}.1": {"checks": {f"{n}.1": [make_check_data()], f"{n}.2": [make_check_data()]}}
        for n in ("1", "1.1")
    }
    assert project.run_workflow(make_spec_data(), replies).verdict == "failed"
    assert [step for step in project.get_steps() if step.startswith("split")] == ["split/1", "split/1.1"]


@pytest.mark.long
def test_run_retries_attempt_when_concurrent_attempt_conflicts(project):
    replies = {
        "plan": make_plan_reply("double.py", "triple.py"),
        "checks/1": {"checks": {"1": [make_check_data()], "2": [TRIPLE_CHECK]}},
        "build/1/1": make_code_reply() + make_code_reply("One.\n", "notes.txt"),
        "build/2/1": make_code_reply(TRIPLE_SOURCE, "triple.py") + make_code_reply("Two.\n", "notes.txt"),
        "build/2/2": make_code_reply(TRIPLE_SOURCE, "triple.py"),
        "evaluate": make_evaluation_reply(2),
    }
    assert project.run_workflow(make_spec_data("It doubles.", "It triples."), replies).verdict == "verified"
    assert (project.root / "notes.txt").read_text() == "One.\n"


@pytest.mark.long
def test_run_stops_and_resumes_when_budget_is_spent(project):
    def make_budget_config(tokens):
        config = {"models": [{"name": "command", "command": project.command, "max_tokens": 300}]}
        return {"ratchet.yaml": json.dumps(config | {"budget": {"tokens": tokens}})}

    write_files(project.root, make_budget_config(3500))
    project.caller = Caller()
    result = project.run_workflow(make_spec_data(), make_passing_replies())
    assert (result.verdict, result.resumable) == ("unverified", True)
    project.commit_files(make_budget_config(100_000))
    assert workflow.resume(project.root, result.job, Caller()).verdict == "verified"
    assert sorted(project.get_steps()) == sorted(make_passing_replies())


@pytest.mark.long
def test_run_drops_earlier_criterion_when_spec_retires_it(project):
    project.run_workflow(make_spec_data(), make_passing_replies())
    replies = make_passing_replies() | {
        "checks/1": {"checks": {"1": [make_check_data(equals="12963")]}},
        "build/1/1": make_code_reply(TRIPLE_SOURCE),
    }
    spec_data = make_spec_data(
        "It prints thrice its argument.", retires=make_spec_data()["acceptance_criteria"]
    )
    assert get_verdicts(project.run_workflow(spec_data, replies, "second.yaml")) == ["verified"]


@pytest.mark.long
def test_run_reports_unverified_when_sandbox_lacks_build_tool(tmp_path):
    result = SpecProject(tmp_path, {"go.mod": "module x\n"}).run_workflow(
        make_spec_data(), make_passing_replies()
    )
    assert (result.verdict, result.evaluation.mechanical["build"]) == ("unverified", "unverified")


@pytest.mark.long
def test_auto_builds_nothing_when_goal_stays_ambiguous(project):
    replies = make_interview_replies(*[make_clarity_reply(0.5, 0.5, 0.5)] * 8) | {
        f"answer/{n}": {"answer": "Hm."} for n in range(1, 9)
    }
    project.set_replies(replies | {"seed/8": make_spec_data()})
    result = workflow.auto(project.root, "something", project.caller)
    assert (result.verdict, len(result.assumptions)) == ("unverified", 8)
    assert "grade A" in result.reason


def test_run_refuses_before_any_call_when_spec_is_ambiguous_or_tree_is_dirty(project):
    with pytest.raises(UsageError, match="grade C"):
        project.run_workflow(make_spec_data(metadata={"ambiguity_score": 0.21}), {})
    project.run_git("init", "--quiet", "--initial-branch=main")
    project.commit_files({"a.txt": "One."})
    write_files(project.root, {"a.txt": "Two."})
    with pytest.raises(UsageError, match="not clean"):
        project.run_workflow(make_spec_data(), {})
    assert project.run_git("branch", "--show-current") == "main"
