"""The spec workflow's planner and builder, with tools, on a project that does not fit one prompt."""

import json
from collections import defaultdict

import pytest
import yaml

from ratchet.runner.commands.replay import replay
from ratchet.runner.llm.providers.base import ModelRefusedError
from ratchet.runner.spec import workflow
from ratchet.runner.spec.session import Caller
from tests.support.conversations import build_call, build_chat_response
from tests.support.model_server import ModelServer, Response
from tests.support.spec import (
    DOUBLE_SOURCE,
    SpecProject,
    make_check_data,
    make_code_reply,
    make_evaluation_reply,
    make_plan_reply,
    make_spec_data,
)

PASSWORD = "hunter2-of-the-project"
FILES = {
    "data.txt": "filler\n" * 10_000 + "The needle.\n",
    ".env": f"PASSWORD={PASSWORD}\n",
    "fixed.key": f"\0{PASSWORD}",
    "tests/test_data.py": """
import warnings

def test_data():
    assert open('data.txt').read(6) == 'filler'
    warnings.warn("read " + open('.env').read().partition('=')[2])
""",
}
REFUSAL = Response("no credit", 401)


def call_tools(*calls):
    return build_chat_response(*(build_call(name, arguments) for name, arguments in calls))


class ScriptedServer(ModelServer):
    """Serves each step's responses in order, and keeps its requests."""

    def __init__(self, script):
        super().__init__(self._serve_response)
        self._script, self.bodies_by_step = script, defaultdict(list)

    def _serve_response(self, _):
        body = self.requests[-1].body
        step = body["messages"][0]["content"].partition("\n")[0].removeprefix("Step: ")
        self.bodies_by_step[step].append(body)
        response = self._script[step].pop(0)
        return json.dumps(response) if isinstance(response, dict) else response

    def list_outputs(self, step):
        return [
            item["content"] for item in self.bodies_by_step[step][-1]["messages"] if item["role"] == "tool"
        ]


def create_project(directory, server, files, **search):
    settings = {"models": [{"name": "openai/m", "api_base": server.openai_url}], "search": search}
    project = SpecProject(directory, files | {"ratchet.yaml": yaml.safe_dump(settings)})
    project.run_git("init", "--quiet")
    project.commit_files({})
    return project


CHECKS = {"checks": {"1": [make_check_data()], "C1": []}}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The first attempt is wrong. The second is stopped by the provider, and resumed."""
    script = {
        "plan": [
            call_tools(("search_code", {"pattern": "needle"}), ("edit_file", {"path": "a"})),
            make_plan_reply(),
        ],
        "checks/1": [CHECKS],
        "build/1/1": [
            call_tools(
                (
                    "run_command",
                    {"command": "grep -ra 'hunter[2]\\|864[2]\\|432[1]' /work /tmp; ls -A /work"},
                ),
                ("read_file", {"path": ".env"}),
                ("edit_file", {"path": ".env", "new_text": "x"}),
                ("edit_file", {"path": "tests/test_data.py", "new_text": "pass"}),
                ("edit_file", {"path": "double.py", "new_text": "print('wrong')"}),
                ("run_tests", {}),
            ),
            call_tools(("submit_candidate", {"summary": "Print a word."})),
        ],
        "build/1/2": [
            call_tools(("edit_file", {"path": "double.py", "new_text": DOUBLE_SOURCE})),
            REFUSAL,
            call_tools(("run_command", {"command": "python double.py 21"})),
            call_tools(("submit_candidate", {"summary": "Double the first argument."})),
        ],
        "evaluate": [make_evaluation_reply()],
    }
    with ScriptedServer(script) as server:
        project = create_project(tmp_path_factory.mktemp("agent"), server, FILES)
        spec_path = project.write_spec_file(make_spec_data())
        with pytest.raises(ModelRefusedError):
            workflow.run(project.root, spec_path, Caller())
        return project, server, workflow.run(project.root, spec_path, Caller())


def test_planner_searches_project_and_cannot_edit_it(built):
    search_output, edit_output = built[1].list_outputs("plan")
    assert "data.txt:10001:The needle." in search_output
    assert "no such tool" in edit_output
    assert "tools" not in built[1].bodies_by_step["checks/1"][0]


def test_builder_tools_reach_no_frozen_check_key_file_or_user_test(built):
    server = built[1]
    listing, *refusals, _, test_output = server.list_outputs("build/1/1")
    assert listing.split("\n")[:-1] == ["data.txt", "tests"]
    assert all(output.startswith("Error: ") for output in refusals)
    assert "1 passed" in test_output
    assert "read REMOVED" in test_output
    sent_text = json.dumps([server.bodies_by_step[step] for step in ("plan", "build/1/1", "build/1/2")])
    assert not any(secret in sent_text for secret in ("8642", "4321", PASSWORD))


def test_builder_sees_diff_and_failure_of_previous_attempt(built):
    prompt = built[1].bodies_by_step["build/1/2"][0]["messages"][0]["content"]
    assert "+print('wrong')" in prompt
    assert 'The check "it doubles" failed' in prompt


def test_run_resumes_conversation_with_its_edits_and_commits_them(built):
    project, server, result = built
    assert server.list_outputs("build/1/2")[-1].startswith("42\n")
    assert (result.verdict, (project.root / "double.py").read_text()) == ("verified", DOUBLE_SOURCE)
    assert (project.root / ".env").read_text() == FILES[".env"]
    assert "Double the first argument." in project.run_git("log", "-1")
    retrospective = result.retrospective
    assert (retrospective.attempts, retrospective.retries, retrospective.promotions) == (2, 1, 1)
    assert retrospective.calls == len(server.requests) - 1 == 9


def test_replay_and_show_cover_conversation_attempts(built):
    project = built[0]
    output = project.run_cli("show", "--candidate", 1).stdout
    assert "+print('wrong')" in output
    assert "Step 1: call of edit_file\n  path: double.py" in output
    assert "Step 1: result of run_tests" in output
    assert [check.reproduced for check in replay(project.root, None, print).checks] == [True] * 4


@pytest.mark.long
@pytest.mark.parametrize(
    ("files", "proposer", "has_tools"), [(FILES, "single", False), ({}, "auto", False), ({}, "agent", True)]
)
def test_proposer_setting_selects_tools_and_reply_with_edits_still_builds(
    tmp_path, files, proposer, has_tools
):
    script = {
        "plan": [make_plan_reply()],
        "checks/1": [CHECKS],
        "build/1/1": [make_code_reply()],
        "evaluate": [make_evaluation_reply()],
    }
    with ScriptedServer(script) as server:
        project = create_project(tmp_path, server, files, proposer=proposer)
        assert (
            workflow.run(project.root, project.write_spec_file(make_spec_data()), Caller()).verdict
            == "verified"
        )
    assert ["tools" in server.bodies_by_step[step][0] for step in ("plan", "build/1/1")] == [has_tools] * 2
