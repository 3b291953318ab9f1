"""A toolbox and a scripted server for tests of the conversation loop."""

import json

import pytest
from pydantic import Field

from ratchet.kernel.ledger import Ledger
from ratchet.runner.config.model_config import ModelConfig
from ratchet.runner.config.settings import Budget
from ratchet.runner.llm.gateway import ModelGateway
from ratchet.runner.llm.tools.conversation import ConversationLimits, ConversationRequest, run_conversation
from ratchet.runner.llm.tools.toolbox import Tool, ToolArguments, ToolResult
from ratchet.runner.llm.tools.transcript import read_transcript
from tests.support.model_server import ModelServer, Response

CANDIDATE_ID = 1


class AppendArguments(ToolArguments):
    text: str = Field(description="The text to append.")
    count: int | None = Field(default=None, ge=1)


class ListToolbox:
    """`append` adds an item to `items`, and returns it."""

    tools = (
        Tool("append", "Append an item.", AppendArguments),
        Tool("finish", "End the task.", ToolArguments),
    )

    def __init__(self):
        self.items, self.run_count = [], 0

    def run_tool(self, name, arguments):
        self.run_count += 1
        if name == "finish":
            return ToolResult("finished", is_final=True)
        self.items.append(arguments.text)
        return ToolResult(arguments.text * (arguments.count or 1), state_change=json.dumps(arguments.text))

    def restore_state(self, state_change):
        self.items.append(json.loads(state_change))


class ScriptedConversation:
    def __init__(self, server, branch_ledger):
        self.server, self.branch_ledger = server, branch_ledger

    def run_script(self, *responses, name="openai/m", toolbox=None, budget=None, limits=None, **options):
        """Serve `responses` in order. Another call resumes the conversation, as a new process would."""
        script = list(responses)
        self.server.answer = lambda _: script.pop(0) if script else Response("the script has ended", 401)
        self.toolbox = toolbox or ListToolbox()
        url = self.server.gemini_url if name.startswith(("gemini", "anthropic")) else self.server.openai_url
        model = ModelConfig(name=name, api_base=url, **options)
        request = ConversationRequest(
            model, "The task.", "propose", CANDIDATE_ID, limits or ConversationLimits()
        )
        return run_conversation(
            ModelGateway(self.branch_ledger, budget or Budget(), 0, []), request, self.toolbox
        )

    @property
    def bodies(self):
        return [request.body for request in self.server.requests]

    @property
    def transcript(self):
        return read_transcript(self.branch_ledger, CANDIDATE_ID)

    @property
    def totals(self):
        return self.branch_ledger.state.get_state()


@pytest.fixture
def conversation(tmp_path):
    with ModelServer(None) as server, Ledger(tmp_path) as ledger:
        yield ScriptedConversation(server, ledger.open_branch("evolve/test"))


def build_call(name, arguments="{}", call_id="call00001", **fields):
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def build_chat_response(*calls, finish="tool_calls", input_tokens=100, **fields):
    message = {"role": "assistant", "content": None, "tool_calls": list(calls), **fields}
    usage = {"prompt_tokens": input_tokens, "completion_tokens": 20, "total_tokens": input_tokens + 20}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return Response(body={"id": "1", "created": 1, "model": "m", "choices": [choice], "usage": usage})


def build_append_response(text, count=None, **options):
    return build_chat_response(build_call("append", {"text": text, "count": count}), **options)


FINISH_RESPONSE = build_chat_response(build_call("finish"))
