"""Each provider's wire format for tools, through its real SDK."""

import json

import pytest

from ratchet.runner.llm.tools.conversation import ConversationEnd
from tests.support.conversations import (
    FINISH_RESPONSE,
    build_call,
    build_chat_response,
    conversation,  # noqa: F401 - a fixture
)
from tests.support.model_server import Response

# ruff: noqa: F811 - parameters name the imported fixture

SIGNATURE = "c2ln-_9uYXR1cmU="
APPEND_SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "The text to append."},
        "count": {"type": "integer", "minimum": 1},
    },
    "required": ["text"],
    "additionalProperties": False,
}
TEXT_FINISH = '<tool_call name="finish"></tool_call>'


def build_gemini_response(*parts, finish="STOP"):
    candidate = {"content": {"role": "model", "parts": list(parts)}, "finishReason": finish}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 20}
    return Response(body={"candidates": [candidate], "usageMetadata": usage})


def build_anthropic_response(*blocks, stop_reason="tool_use", **usage):
    message = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": list(blocks)}
    usage = {"input_tokens": 100, "output_tokens": 20, **usage}
    return Response(body=message | {"stop_reason": stop_reason, "usage": usage})


def build_tool_use(name, call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def test_gemini_gets_signed_parts_back_and_all_outputs_in_one_message(conversation):
    parts = [
        {"text": "Thinking.", "thought": True},
        {"functionCall": {"id": "1", "name": "append", "args": {"text": "é"}}, "thoughtSignature": SIGNATURE},
        {"functionCall": {"name": "append", "args": {"text": None, "snake_case": 1}}},
    ]
    result = conversation.run_script(
        build_gemini_response(*parts),
        build_gemini_response({"functionCall": {"name": "finish"}}),
        name="gemini/m",
    )
    assert (result.end, conversation.toolbox.items) == (ConversationEnd.SUBMITTED, ["é"])
    body = conversation.bodies[1]
    declaration = body["tools"][0]["functionDeclarations"][0]
    assert declaration.get("parametersJsonSchema", declaration.get("parameters_json_schema")) == APPEND_SCHEMA
    _, reply, outputs = body["contents"]
    assert reply == {"role": "model", "parts": parts}
    first_output, second_output = (part["functionResponse"] for part in outputs["parts"])
    assert first_output == {"id": "1", "name": "append", "response": {"output": "é"}}
    assert (list(second_output["response"]), "id" in second_output) == (["error"], False)


def test_gemini_is_asked_again_after_malformed_function_call(conversation):
    result = conversation.run_script(
        build_gemini_response(finish="MALFORMED_FUNCTION_CALL"), "done", name="gemini/m"
    )
    assert (result.end, result.text) == (ConversationEnd.ANSWERED, "done")
    assert "malformed" in conversation.server.prompts[1]


@pytest.mark.parametrize(
    ("name", "reasoning", "call_fields"),
    [
        (
            "openai/m",
            {"reasoning_content": ""},
            {"extra_content": {"google": {"thought_signature": SIGNATURE}}},
        ),
        ("openai/m", {"reasoning_details": [{"type": "reasoning.encrypted", "data": SIGNATURE}]}, {}),
        ("deepseek/m", {"reasoning_content": "Thinking."}, {}),
        (
            "openrouter/acme/m",
            {"reasoning_details": [{"type": "reasoning.encrypted", "data": SIGNATURE}]},
            {},
        ),
    ],
)
def test_chat_route_gets_reasoning_and_parallel_calls_back(conversation, name, reasoning, call_fields):
    calls = [build_call("append", {"text": text}, f"call_{text}", **call_fields) for text in "ab"]
    conversation.run_script(build_chat_response(*calls, **reasoning), FINISH_RESPONSE, name=name)
    body = conversation.bodies[1]
    assert body["tools"][0]["function"]["parameters"] == APPEND_SCHEMA
    _, reply, *outputs = body["messages"]
    assert reply == reply | reasoning | {"role": "assistant", "tool_calls": calls}
    assert "provider_specific_fields" not in reply
    assert outputs == [{"role": "tool", "tool_call_id": f"call_{text}", "content": text} for text in "ab"]
    assert "cache_control" not in json.dumps(body)


def test_anthropic_gets_thinking_blocks_back_with_cache_markers_and_cached_price(conversation):
    blocks = [
        {"type": "thinking", "thinking": "Thinking.", "signature": SIGNATURE},
        {"type": "redacted_thinking", "data": SIGNATURE},
        {"type": "text", "text": "Adding."},
        build_tool_use("append", "toolu_a", text="a"),
        build_tool_use("append", "toolu_b", text="b"),
    ]
    conversation.run_script(
        build_anthropic_response(*blocks, cache_creation_input_tokens=5000),
        build_anthropic_response(build_tool_use("finish", "toolu_c"), cache_read_input_tokens=5000),
        name="anthropic/claude-sonnet-5",
    )
    prompt, reply, outputs = conversation.bodies[1]["messages"]
    assert reply["content"] == blocks
    assert [block["tool_use_id"] for block in outputs["content"]] == ["toolu_a", "toolu_b"]
    assert ["cache_control" in block for block in (*prompt["content"], *outputs["content"])] == [
        True,
        False,
        True,
    ]
    assert conversation.totals.usd == pytest.approx((200 * 2 + 5000 * 2.5 + 5000 * 0.2 + 40 * 10) / 1e6)


def test_anthropic_cache_write_costs_more_than_configured_input_price(conversation):
    response = build_anthropic_response(build_tool_use("finish", "toolu_a"), cache_creation_input_tokens=1000)
    conversation.run_script(response, name="anthropic/claude-unlisted", price={"input": 4, "output": 0})
    assert conversation.totals.usd == pytest.approx((100 * 4 + 1000 * 5) / 1e6)


def test_anthropic_call_does_not_run_when_reply_is_truncated(conversation):
    conversation.run_script(
        build_anthropic_response(build_tool_use("append", "toolu_a", text="a"), stop_reason="max_tokens"),
        build_anthropic_response(build_tool_use("finish", "toolu_b")),
        name="anthropic/claude-sonnet-5",
    )
    assert (conversation.transcript.steps[0].finish, conversation.toolbox.items) == ("truncated", [])


def test_openai_route_requests_caching_for_claude_on_openrouter(conversation, monkeypatch):
    monkeypatch.setattr("ratchet.runner.llm.providers.addresses.find_provider", lambda _: "openrouter")
    conversation.run_script(FINISH_RESPONSE, name="openai/anthropic/claude-sonnet-5")
    assert conversation.bodies[0]["cache_control"] == {"type": "ephemeral"}


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("openai/m", 400, "codellama:latest does not support tools"),
        ("openai/m", 500, "tools param requires --jinja flag"),
        ("openai/m", 404, "No endpoints found that support tool use."),
        ("hosted_vllm/m", 400, '"auto" tool choice requires --enable-auto-tool-choice to be set'),
        ("gemini/m", 400, "Function calling is not enabled for models/m"),
    ],
)
def test_conversation_uses_text_protocol_when_server_rejects_tools(conversation, name, status, message):
    result = conversation.run_script(Response(message, status), TEXT_FINISH, name=name)
    assert (result.end, result.step_count) == (ConversationEnd.SUBMITTED, 1)
    assert ["tools" in body for body in conversation.bodies] == [True, False]
    assert (conversation.totals.tokens, conversation.totals.held_tokens) == (120, 0)


def test_conversation_uses_text_protocol_where_litellm_would_drop_tools(conversation):
    assert conversation.run_script(TEXT_FINISH, name="perplexity/m").end is ConversationEnd.SUBMITTED
    assert "<tool_call" in conversation.server.prompts[0]
