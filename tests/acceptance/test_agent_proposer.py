"""The agent proposer, in real runs. The models are scripts, and most use the text protocol."""

import itertools
import re
import signal
import sys
import threading
from collections import Counter

import pytest

from tests.support.conversations import build_call, build_chat_response
from tests.support.crash_injection import CrashPoint, make_crashing_command
from tests.support.experiments import (
    Experiment,
    make_models_config,
    make_program,
    make_reply,
    wait_until,
    write_files,
)
from tests.support.model_server import ModelServer, Response
from tests.support.tool_calls import format_tool_call

JUDGE = """
def evaluate(candidate, case):
    x = case.random.uniform(1, 2)
    print("printed by the judge")
    answer = candidate.guess(x)
    return {"score": -abs(answer - 100 * x), "feedback": "too low" if answer < 100 * x else "", "ratio": answer / x}
"""
ACCEPTANCE = "import solution\n\ndef test_zero():\n    assert solution.guess(0) == 0\n"
TOOL_NAMES = """
    list_files read_file search_code edit_file run_command run_tests profile_candidate evaluate_public
    read_history write_note submit_candidate
"""
ESCAPE_SEQUENCE = "\x1b]0;title\x07"


def write_program(factor):
    return format_tool_call("edit_file", path="solution.py", new_text=make_program(factor))


def build_replies(number, factor):
    """Return the replies of conversation `number`, in which a command computes the new program."""
    script = f"print(open('/tmp/input').read()); open('/tmp/output', 'w').write({make_program(factor)!r})"
    return [
        format_tool_call("edit_file", path="solution.py", new_text="def guess(x):\n    return x / 0\n")
        + format_tool_call("edit_file", path="/tmp/input", new_text=f"scratch{number}")
        + format_tool_call("submit_candidate", summary="Too early."),
        f"Conversation {number}. {ESCAPE_SEQUENCE}\n"
        + format_tool_call("run_command", command="python -", stdin=script)
        + format_tool_call("edit_file", path="solution.py", new_text_file="/tmp/output")
        + format_tool_call("evaluate_public"),
        format_tool_call("run_tests")
        + format_tool_call("profile_candidate")
        + format_tool_call("read_history")
        + format_tool_call("read_history", candidate=2)
        + format_tool_call("write_note", text=f"Factor {factor} is too low.")
        + format_tool_call("submit_candidate", summary=f"Use factor {factor}."),
    ]


class ScriptedAgent:
    """Numbers the conversations, and counts the requests for each (conversation, step)."""

    def __init__(self, before_reply=lambda number, step: None, get_factor=lambda number: 10 * number):
        self._get_factor = get_factor
        self.request_counts, self._before_reply = Counter(), before_reply
        self._numbers, self._lock = itertools.count(1), threading.Lock()

    def __call__(self, prompt):
        with self._lock:
            found = re.search(r"scratch(\d+)", prompt)
            number = int(found[1]) if found else next(self._numbers)
            step = 3 if f"Conversation {number}." in prompt else 2 if found else 1
            self.request_counts[number, step] += 1
        return self._before_reply(number, step) or build_replies(number, self._get_factor(number))[step - 1]


def create_experiment(directory, server, files=None, **search):
    return Experiment(
        directory,
        {"judge/judge.py": JUDGE, "tests/acceptance/test_zero.py": ACCEPTANCE, **(files or {})},
        models=make_models_config(server, tool_protocol="text"),
        review=False,
        judge={"max_holdout_cases": 12, "holdout_cases": 12},
        search={"proposer": "agent", **search},
    )


def list_tool_results(experiment, candidate_id):
    steps = experiment.run_json("show", "--candidate", candidate_id)["steps"]
    return [(call["name"], call["result"]) for step in steps for call in step["tool_calls"]]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """Conversation 2 gets its second reply only after conversation 1 has been promoted and handed over."""

    def wait_for_handover(number, step):
        if (number, step) == (1, 3):
            wait_until(lambda: agent.request_counts[2, 2])
        if (number, step) == (2, 2):
            wait_until(lambda: experiment.execute_sql("SELECT 1 FROM generations WHERE number = 2"))

    agent = ScriptedAgent(wait_for_handover, {1: 10, 2: 5}.get)
    with ModelServer(agent) as server:
        experiment = create_experiment(tmp_path_factory.mktemp("agent"), server, generations=2, model_calls=2)
        experiment.run_cli("evolve")
    [row] = experiment.execute_sql("SELECT candidate FROM generations WHERE number = 2")
    return experiment, agent, row["candidate"]


def test_conversation_survives_handover_and_pays_each_step_once(finished_run):
    experiment, agent, _ = finished_run
    assert experiment.get_outcomes() == ["deployed", "rejected"]
    assert (experiment.root / "solution.py").read_text() == make_program(10)
    assert agent.request_counts == dict.fromkeys(itertools.product((1, 2), (1, 2, 3)), 1)
    experiment.assert_no_leaked_resources()


def test_tools_report_public_results_and_earlier_attempts(finished_run):
    experiment, _, candidate_id = finished_run
    results = list_tool_results(experiment, candidate_id)
    by_name = dict(results)
    assert "Not submitted. Failed at public case 1: ZeroDivisionError" in results[2][1]
    assert 'solution.py", line 2, in guess' in results[2][1]
    assert by_name["run_command"].startswith("scratch2\n")
    assert re.search(r"better than .*ratio = 5\n  Feedback: too low", by_name["evaluate_public"], re.S)
    assert "1 acceptance test and" in by_name["run_tests"]
    assert "guess" in by_name["profile_candidate"]
    assert re.search(r"promoted\. Use factor 10\..*: Factor 10 is too low\.", results[8][1], re.S)
    assert "printed by the judge" not in str(results)


def test_show_prints_conversation_as_inert_text(finished_run):
    experiment, _, candidate_id = finished_run
    output = experiment.run_cli("show", "--candidate", candidate_id).stdout
    assert "Use factor 5." in output
    assert "\nStep 1: call of edit_file\n  path: solution.py\n  new_text:\n    def guess(x):\n" in output
    assert "Conversation 2. \\x1b]0;title\\x07" in output


def test_replay_reproduces_edits_of_conversation(finished_run):
    checks = finished_run[0].run_json("replay", 2)["checks"]
    assert [check["same_verdict"] for check in checks if check["kind"] == "reply"] == [True]


@pytest.mark.long
@pytest.mark.parametrize(
    "crash_point",
    [
        CrashPoint("before", "ratchet.kernel.ledger.conversations.ConversationRepository.save_result", nth=5),
        CrashPoint("after", "ratchet.kernel.ledger.notes.NoteRepository.save_note"),
        CrashPoint("before", "ratchet.kernel.ledger.candidates.CandidateRepository.save_proposal"),
    ],
    ids=lambda crash_point: crash_point.function.rpartition(".")[2],
)
def test_killed_conversation_resumes_without_paying_again(tmp_path, crash_point):
    agent = ScriptedAgent()
    with ModelServer(agent) as server:
        experiment = create_experiment(tmp_path, server, generations=2, model_calls=1)
        command = make_crashing_command(crash_point, tmp_path / "marker", "launcher")
        experiment.run_cli("evolve", command=command, expect=-signal.SIGKILL)
        experiment.run_cli("evolve", "--proposer", "single", "--generations", 1)
        assert experiment.run_json("show", 1)["best"]["note"] == "Use factor 10."
        assert agent.request_counts == {(1, 1): 1, (1, 2): 1, (1, 3): 1}
        experiment.run_cli("evolve")
    assert server.prompts[3].count("Factor 10 is too low.") == 1
    assert experiment.get_outcomes() == ["deployed", "deployed"]


@pytest.mark.long
def test_spent_budget_suspends_conversation_without_edits_and_submits_one_with_edits(tmp_path):
    replies = iter([format_tool_call("list_files"), write_program(50)])
    with ModelServer(lambda _: Response(next(replies), usage=(100_000, 10))) as server:
        experiment = create_experiment(tmp_path, server)
        experiment.update_config(budget={"tokens": 100_000})
        experiment.run_cli("evolve")
        assert len(experiment.execute_sql("SELECT 1 FROM candidates WHERE stage = 'suspended'")) == 1
        experiment.update_config(budget={"tokens": 200_000})
        experiment.run_cli("evolve")
    assert (experiment.root / "solution.py").read_text() == make_program(50)
    assert len(server.prompts) == 2


@pytest.mark.long
def test_unsubmitted_conversation_gives_best_evaluated_version_that_passes_tests(tmp_path):
    evaluate = format_tool_call("evaluate_public")
    script = "import solution; print('original', solution.guess(1))"
    failing_program = format_tool_call("edit_file", path="solution.py", new_text=make_program("0.01 + 99"))
    replies = iter(
        [
            write_program(30)
            + evaluate
            + write_program(50)
            + evaluate
            + failing_program
            + evaluate
            + format_tool_call("run_command", command="python -", stdin=script, without_edits=True),
            Response(write_program(20), usage=(200_000, 10)),
        ]
    )
    with ModelServer(lambda _: next(replies)) as server:
        experiment = create_experiment(tmp_path, server)
        experiment.update_config(budget={"tokens": 200_000})
        experiment.run_cli("evolve")
    assert (experiment.root / "solution.py").read_text() == make_program(50)
    assert experiment.run_json("replay")["reproduced"]
    assert "original 0\n" in server.prompts[-1]
    assert server.prompts[-1].partition("# Your reply 1")[2].count("Feedback: too low") == 1


@pytest.mark.long
def test_tools_reveal_no_key_file_that_candidate_still_reads(tmp_path):
    program = "print('token', open('/work/.env').read().partition('=')[2])\n" + make_program(50)
    replies = iter(
        [
            format_tool_call("read_file", path=".env")
            + format_tool_call("search_code", pattern="TOKEN")
            + format_tool_call("run_command", command="python -", stdin="print(open('.env').read()[::-1])")
            + format_tool_call("edit_file", path="solution.py", new_text=program)
            + format_tool_call("evaluate_public"),
            format_tool_call("submit_candidate", summary="Use 50."),
        ]
    )
    with ModelServer(lambda _: next(replies)) as server:
        experiment = create_experiment(tmp_path, server, {".env": "TOKEN=made-up-value\n"})
        experiment.update_config(imports=["any"])
        experiment.run_cli("evolve")
    assert "made-up-value" not in server.prompts[-1]
    assert "FileNotFoundError" in server.prompts[-1]
    assert "token REMOVED" in server.prompts[-1]
    assert (experiment.root / "solution.py").read_text() == program
    experiment.assert_no_leaked_resources()


@pytest.mark.long
def test_failure_reason_omits_value_of_key_file(tmp_path):
    reply = make_reply("def guess(x):\n    return int(open('/work/.env').read().partition('=')[2])\n")
    files = {
        ".env": "TOKEN=made-up-value",
        "tests/acceptance/test_zero.py": "def test_import():\n    import solution\n",
    }
    with ModelServer(lambda _: reply) as server:
        experiment = create_experiment(tmp_path, server, files, proposer="single", model_calls=1)
        experiment.update_config(imports=["any"])
        experiment.run_cli("evolve", "--generations", 2)
    assert "REMOVED" in server.prompts[-1]
    assert "made-up-value" not in server.prompts[-1]


@pytest.mark.long
def test_auto_uses_agent_for_large_program_and_repairs_reply_of_model_that_ignores_tools(tmp_path):
    script = f"""
        import sys

        prompt = sys.stdin.read()
        is_repair = "# Why it could not be used" in prompt
        assert ("submit_candidate" in prompt) != is_repair and ("# How to reply" in prompt) == is_repair
        print({make_reply(make_program(50))!r} if is_repair else {make_reply(make_program(1), "judge/judge.py")!r})
    """
    write_files(tmp_path, {"model.py": script})
    experiment = Experiment(
        tmp_path,
        {"tables.py": "".join(f"VALUE_{number} = {number}\n" for number in range(5000))},
        evolvable=["solution.py", "tables.py"],
        models=[{"name": "command", "command": [sys.executable, str(tmp_path / "model.py")]}],
        review=False,
    )
    experiment.run_cli("evolve")
    assert (experiment.root / "solution.py").read_text() == make_program(50)
    assert experiment.run_json("replay")["reproduced"]


@pytest.mark.long
def test_many_conversations_share_one_lane_across_promotions(tmp_path):
    agent = ScriptedAgent()
    with ModelServer(agent) as server:
        experiment = create_experiment(tmp_path, server, generations=4, candidates=2, model_calls=8, lanes=1)
        experiment.run_cli("evolve")
    assert experiment.run_json("status")["candidates"] == 8
    assert agent.request_counts == dict.fromkeys(itertools.product(range(1, 9), (1, 2, 3)), 1)
    experiment.assert_no_leaked_resources()


@pytest.mark.long
def test_evaluate_public_measures_parent_again_when_judge_uses_timing(tmp_path):
    judge = """
        import time

        def evaluate(candidate, case):
            candidate.timed("guess", 1)
            return 1e9 - time.time()
    """
    replies = iter([write_program(1) + format_tool_call("evaluate_public"), "Done."])
    with ModelServer(lambda _: next(replies)) as server:
        create_experiment(tmp_path, server, {"judge/judge.py": judge}).run_cli("evolve")
    # The score falls with time, so the recorded parent would be ahead.
    assert re.search("That seems better than .* may be noise", server.prompts[-1])


@pytest.mark.long
def test_small_budget_finishes_some_conversations_instead_of_starting_all(tmp_path):
    agent = ScriptedAgent()
    with ModelServer(lambda prompt: Response(agent(prompt), usage=(10_000, 100))) as server:
        experiment = create_experiment(tmp_path, server, candidates=8, agent={"max_steps": 100})
        experiment.update_config(budget={"tokens": 110_000})
        experiment.run_cli("evolve")
    assert [*agent.request_counts][:6] == [*itertools.product((1, 2), (1, 2, 3))]
    assert experiment.get_outcomes() == ["deployed"]


@pytest.mark.long
@pytest.mark.parametrize("is_hidden", [False, True])
def test_run_tests_shows_project_test_traceback_only_if_suite_is_visible(tmp_path, is_hidden):
    test = """
        import os, solution

        def test_small():
            assert os.path.exists("/work/solution.py")  # fails through the proxy, so it is excused there
            assert solution.guess(1) < 7, "expected value"
    """
    replies = iter([write_program(50) + format_tool_call("run_tests"), "Done."])
    with ModelServer(lambda _: next(replies)) as server:
        experiment = create_experiment(
            tmp_path, server, {"suite/test_small.py": test, "judge/excused.txt": "suite/test_small.py"}
        )
        experiment.update_config(project_tests=["suite"], acceptance=["suite"] if is_hidden else [])
        experiment.run_cli("evolve")
    assert "Failed at the project_tests gate" in server.prompts[-1]
    assert ("expected value" not in server.prompts[-1]) == is_hidden


@pytest.mark.long
def test_native_tool_calls_give_candidate_that_replays(tmp_path):
    edit = build_call("edit_file", {"path": "solution.py", "old_text": "0 * x", "new_text": "50 * x"})
    responses = iter(
        [
            build_chat_response(edit, build_call("evaluate_public", call_id="call00002")),
            build_chat_response(build_call("submit_candidate", {"summary": "Use 50."})),
        ]
    )
    with ModelServer(lambda _: next(responses)) as server:
        experiment = Experiment(tmp_path, models=make_models_config(server), review=False)
        experiment.run_cli("evolve", "--proposer", "agent")
    assert [tool["function"]["name"] for tool in server.requests[0].body["tools"]] == TOOL_NAMES.split()
    assert server.prompts[-1].startswith("Public score")
    assert (experiment.root / "solution.py").read_text() == make_program(50)
    assert experiment.run_json("replay")["reproduced"]
