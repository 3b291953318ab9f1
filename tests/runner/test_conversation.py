import json

import pytest

from ratchet.kernel.stop_reasons import BudgetSpentError
from ratchet.runner.config.model_config import ModelConfig
from ratchet.runner.config.settings import Budget
from ratchet.runner.llm.gateway import ModelGateway
from ratchet.runner.llm.providers.base import ModelRefusedError, PromptTooLongError, Reply, Usage
from ratchet.runner.llm.tools.conversation import (
    ConversationEnd,
    ConversationLimits,
    ConversationRequest,
    run_conversation,
)
from ratchet.runner.llm.tools.step_requests import MAX_CALLS_PER_STEP
from tests.support.conversations import (
    CANDIDATE_ID,
    FINISH_RESPONSE,
    ListToolbox,
    build_append_response,
    build_call,
    build_chat_response,
    conversation,  # noqa: F401 - a fixture
)
from tests.support.ledger_sql import execute_sql
from tests.support.model_server import Response

# ruff: noqa: F811 - parameters name the imported fixture

TEXT_APPEND = '<tool_call name="append">\n<text>{}</text>\n</tool_call>'
TEXT_FINISH = '<tool_call name="finish"></tool_call>'
API_KEY = "sk-test-0123456789"


def get_last_message(conversation, request_index=-1):
    return conversation.bodies[request_index]["messages"][-1]["content"]


def test_conversation_answers_invalid_calls_with_errors_and_runs_valid_ones(conversation):
    arguments = [
        '{"text": ',
        "[1]",
        '{"text": 1}',
        '{"text": "a", "other": 1}',
        "[" * 50_000,
        '{"text": "a"}',
    ]
    calls = [build_call("delete"), *(build_call("append", text) for text in arguments)]
    conversation.run_script(build_chat_response(*calls), FINISH_RESPONSE)
    _, reply, *outputs = conversation.bodies[1]["messages"]
    expected_texts = [
        "append, finish",
        "Invalid JSON",
        "an object",
        "text: Input",
        "other: Extra",
        "Invalid JSON",
    ]
    for output, expected_text in zip(outputs[:-1], expected_texts, strict=True):
        assert output["content"].startswith("Error: ")
        assert expected_text in output["content"]
    assert conversation.toolbox.items == ["a"]
    call_ids = [call["id"] for call in reply["tool_calls"]]
    assert [output["tool_call_id"] for output in outputs] == call_ids
    assert len(set(call_ids)) == len(calls)
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in reply["tool_calls"])


def test_conversation_runs_no_call_after_final_result_or_call_limit(conversation):
    append = build_call("append", {"text": "a"})
    result = conversation.run_script(
        build_chat_response(*[append] * MAX_CALLS_PER_STEP),
        build_chat_response(*[append] * (MAX_CALLS_PER_STEP + 1)),
        build_chat_response(build_call("finish"), append),
    )
    assert (result.end, len(conversation.toolbox.items)) == (ConversationEnd.SUBMITTED, MAX_CALLS_PER_STEP)
    assert "It has 33 calls" in get_last_message(conversation)
    assert conversation.run_script() == result
    assert conversation.toolbox.run_count == 0


@pytest.mark.parametrize("tool_protocol", ["auto", "text"])
def test_conversation_returns_reply_without_tool_call_unchanged(conversation, tool_protocol):
    reply = "<think>a</think>\n```python\nx = 1\n```\n"
    result = conversation.run_script(reply, tool_protocol=tool_protocol)
    assert (result.end, result.text) == (ConversationEnd.ANSWERED, reply)
    assert conversation.branch_ledger.calls.find_reply(candidate_id=CANDIDATE_ID) is None


def test_conversation_announces_step_limit_and_only_appends_to_requests(conversation):
    result = conversation.run_script(
        *[build_append_response("a")] * 5, limits=ConversationLimits(max_steps=5)
    )
    assert (result.end, result.step_count, len(conversation.toolbox.items)) == (
        ConversationEnd.STEP_LIMIT,
        5,
        5,
    )
    expected_texts = ["at most 5 times", "a", "3 replies left", "2 replies left", "next reply is the last"]
    assert all(text in get_last_message(conversation, index) for index, text in enumerate(expected_texts))
    last_body = conversation.bodies[-1]
    for body in conversation.bodies:
        assert body == last_body | {"messages": last_body["messages"][: len(body["messages"])]}


def test_conversation_discards_truncated_reply_and_ends_after_three(conversation):
    truncated = build_append_response("partial", finish="length")
    result = conversation.run_script(
        truncated, build_append_response("a"), truncated, Response(""), truncated
    )
    assert (result.end, result.reason) == (ConversationEnd.UNUSABLE_REPLIES, "the reply was truncated")
    assert conversation.toolbox.items == ["a"]
    assert [message["role"] for message in conversation.bodies[-1]["messages"]] == [
        "user",
        "assistant",
        "tool",
    ]
    assert "output limit" in get_last_message(conversation, 1)
    assert "It was empty" in get_last_message(conversation)
    assert conversation.totals.tokens == 5 * 120


def test_conversation_ends_at_blocked_reply(conversation):
    result = conversation.run_script(build_append_response("a", finish="content_filter"))
    assert (result.reason, conversation.toolbox.items) == ("the reply was blocked", [])


@pytest.mark.parametrize(
    ("response", "tool_protocol"),
    [
        (build_append_response(API_KEY), "auto"),
        (build_append_response("a", reasoning_content=API_KEY), "auto"),
        (TEXT_APPEND.format(API_KEY), "text"),
    ],
)
def test_conversation_neither_runs_nor_stores_call_with_secret(
    conversation, monkeypatch, tmp_path, response, tool_protocol
):
    monkeypatch.setenv("ACME_API_KEY", API_KEY)
    conversation.run_script(response, "done", tool_protocol=tool_protocol)
    assert conversation.toolbox.run_count == 0
    assert "secret" in get_last_message(conversation)
    assert not execute_sql(tmp_path, "SELECT text FROM texts WHERE instr(text, ?)", API_KEY)


def test_conversation_truncates_output_and_warns_before_context_window_is_full(conversation):
    def build_response(_):
        input_tokens = len(json.dumps(conversation.bodies[-1])) // 2
        return build_append_response("x", 100_000, input_tokens=input_tokens)

    conversation.server.answer = build_response
    model = ModelConfig(
        name="openai/m", api_base=conversation.server.openai_url, context_tokens=20_000, max_tokens=2000
    )
    request = ConversationRequest(model, "p", "propose", CANDIDATE_ID, ConversationLimits(50, 10_000))
    result = run_conversation(
        ModelGateway(conversation.branch_ledger, Budget(), 0, []), request, ListToolbox()
    )
    assert result.end is ConversationEnd.CONTEXT_LIMIT
    assert 10_000 <= len(get_last_message(conversation, 1)) < 10_100
    assert "nearly full" in get_last_message(conversation)
    assert "nearly full" not in get_last_message(conversation, -2)
    assert 15_000 < conversation.transcript.steps[-1].input_tokens <= 18_000


def test_conversation_ends_when_server_rejects_its_length_after_first_step(conversation):
    rejection = Response("prompt is too long: 210000 tokens > 200000 maximum", 400)
    with pytest.raises(PromptTooLongError):
        conversation.run_script(rejection)
    assert conversation.run_script(build_append_response("a"), rejection).end is ConversationEnd.CONTEXT_LIMIT


def test_conversation_resumes_without_repeating_recorded_replies_or_tools(conversation):
    class InterruptedToolbox(ListToolbox):
        def run_tool(self, name, arguments):
            if arguments.text == "c":
                raise KeyboardInterrupt
            return super().run_tool(name, arguments)

    parallel = build_chat_response(*(build_call("append", {"text": text}, text) for text in "bc"))
    with pytest.raises(KeyboardInterrupt):
        conversation.run_script(build_append_response("a"), parallel, toolbox=InterruptedToolbox())
    assert [result for _, result in conversation.transcript.steps[1].calls][1] is None
    result = conversation.run_script(FINISH_RESPONSE)
    assert (result.end, result.step_count, len(conversation.bodies)) == (ConversationEnd.SUBMITTED, 3, 3)
    assert (conversation.toolbox.items, conversation.toolbox.run_count) == (["a", "b", "c"], 2)
    assert conversation.bodies[2]["messages"][:3] == conversation.bodies[1]["messages"]


def test_conversation_continues_in_text_when_resumed_with_another_model(conversation):
    with pytest.raises(ModelRefusedError):
        conversation.run_script(build_append_response("first"))
    assert conversation.run_script(TEXT_FINISH, name="openai/other").end is ConversationEnd.SUBMITTED
    assert "tools" not in conversation.bodies[-1]
    assert "<text>first</text>" in get_last_message(conversation)


@pytest.mark.parametrize("tool_protocol", ["auto", "text"])
def test_conversation_stays_within_budget_when_every_byte_is_a_token(conversation, tool_protocol):
    def build_response(_):
        input_tokens = len(json.dumps(conversation.bodies[-1], ensure_ascii=False).encode())
        assert input_tokens + 20 <= conversation.totals.held_tokens
        text_call = '<tool_call name="append">{"text": "é", "count": 2000}</tool_call>'
        if tool_protocol == "text":
            return Response(text_call, usage=(input_tokens, 20))
        return build_append_response("é", 2000, input_tokens=input_tokens)

    conversation.server.answer = build_response
    model = ModelConfig(
        name="openai/m", api_base=conversation.server.openai_url, max_tokens=20, tool_protocol=tool_protocol
    )
    gateway = ModelGateway(conversation.branch_ledger, Budget(tokens=100_000), 0, [])
    with pytest.raises(BudgetSpentError):
        run_conversation(gateway, ConversationRequest(model, "p", "propose", CANDIDATE_ID), ListToolbox())
    assert len(conversation.bodies) > 3
    warnings = ["budget is nearly spent" in step.notice for step in conversation.transcript.steps]
    assert (warnings[1], warnings[-1]) == (False, True)
    assert (conversation.totals.tokens <= 100_000, conversation.totals.held_tokens) == (True, 0)


@pytest.mark.parametrize("tool_protocol", ["auto", "text"])
def test_ledger_stores_each_tool_result_once(conversation, tmp_path, tool_protocol):
    calls = [{"text": f"{index:02}", "count": 2500} for index in range(20)]
    responses = [
        build_append_response(**call)
        if tool_protocol == "auto"
        else f'<tool_call name="append">{json.dumps(call)}</tool_call>'
        for call in calls
    ]
    conversation.run_script(*responses, tool_protocol=tool_protocol)
    assert (
        20 * 5000
        < sum(len(row["text"]) for row in execute_sql(tmp_path, "SELECT text FROM texts"))
        < 20 * 6000
    )


def test_plugin_with_only_ask_and_ceiling_gets_text_protocol(conversation, monkeypatch):
    class PluginModel:
        name = "acme/m"

        def ask(self, prompt, temperature=None):
            prompts.append(prompt)
            return Reply(replies[len(prompts) - 1], "complete", "m", Usage(1, 1, 0.0))

        def ceiling(self, prompt):
            return Usage(len(prompt), 1, 0.0)

    prompts, replies = (
        [],
        ["Adding.\n" + TEXT_APPEND.format("a < b"), '<tool_call name="append"><text>', TEXT_FINISH],
    )
    monkeypatch.setattr("ratchet.runner.llm.gateway.create_model", lambda *_: PluginModel())
    assert conversation.run_script(name="acme/m").end is ConversationEnd.SUBMITTED
    assert conversation.toolbox.items == ["a < b"]
    assert (
        "- text (string, required): The text to append.\n- count (integer, minimum: 1, optional)"
        in prompts[0]
    )
    assert "<text> has no </text>" in prompts[2]
    assert prompts[2].startswith(prompts[1])
    assert prompts[1].startswith(prompts[0])
    assert conversation.transcript.steps[0].text == "Adding."
