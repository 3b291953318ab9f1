import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.runner.llm.providers.messages import ToolCall
from ratchet.runner.llm.tools.arguments import ToolCallError, build_tool_schema
from ratchet.runner.llm.tools.text_protocol import format_call, parse_reply
from tests.support.conversations import ListToolbox

SCHEMAS = [*map(build_tool_schema, ListToolbox.tools)]
CALL = '<tool_call name="append"><text>a</text></tool_call>'
HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=100, database=None)

FRAGMENTS = [
    *('<tool_call name="append">', "</tool_call>", "<tool_call", '<tool_result name="append">', CALL),
    *("<text>", "</text>", "<count>", "</count>", "<think>", "</think>"),
    *("\n", "\r\n", " ", "```", "`", '"', "\\", "{", "}", "1", "null"),
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)


def parse_call_arguments(reply):
    return [json.loads(call.arguments) for call in parse_reply(reply, SCHEMAS).tool_calls]


@HYPOTHESIS_SETTINGS
@given(st.lists(st.fixed_dictionaries({"text": texts}, optional={"count": st.integers()}), max_size=3))
def test_parser_returns_formatted_arguments_when_values_contain_delimiters(calls):
    reply = "\nNext:\n".join(format_call(ToolCall("", "append", json.dumps(call))) for call in calls)
    assert parse_call_arguments(reply) == calls


@HYPOTHESIS_SETTINGS
@given(texts)
def test_parser_returns_calls_that_format_and_parse_back_or_rejects_reply(reply):
    with contextlib.suppress(ToolCallError):
        calls = parse_reply(reply, SCHEMAS).tool_calls
        assert parse_reply("\n".join(map(format_call, calls)), SCHEMAS).tool_calls == calls


@pytest.mark.parametrize(
    ("reply", "expected_arguments"),
    [
        (f"```xml\n{CALL}\n```", [{"text": "a"}]),
        (f"I will add it. {CALL}{CALL}", [{"text": "a"}] * 2),
        (f"<think>\n{CALL}\n<tool_call\n</think>{CALL}", [{"text": "a"}]),
        (f"Perhaps\n{CALL}\n</think>\nNo call.", []),
        (f'{CALL}\n<tool_result name="append">a</tool_result>\n{CALL}', [{"text": "a"}]),
        ("I may write `<tool_call>` later.", []),
        (
            "<tool_call name='append'><text>\n\n  12\n\n</text><count> 3 </count></tool_call>",
            [{"text": "\n  12\n", "count": 3}],
        ),
        (
            '<tool_call name="append"><text>12</text><count>x</count></tool_call>',
            [{"text": "12", "count": "x"}],
        ),
        (
            '<tool_call name="append">\n{"text": "a\n</text></tool_call>"}\n</tool_call>',
            [{"text": "a\n</text></tool_call>"}],
        ),
    ],
)
def test_parser_finds_calls_outside_reasoning_and_invented_results(reply, expected_arguments):
    assert parse_call_arguments(reply) == expected_arguments


@pytest.mark.parametrize(
    ("reply", "expected_message"),
    [
        ('<tool_call>{"name": "append"}</tool_call>', "must start with"),
        ('<tool_call name="append"><text>a</text>', "must be followed by"),
        ('<tool_call name="append"><text>a</text>b</text></tool_call>', "one JSON object"),
        ('<tool_call name="append"><text>a</text></tool_call>b</text></tool_call>', "outside any call"),
        ('<tool_call name="append"><text>a</text><text>b</text></tool_call>', "twice"),
        ('<tool_call name="append">' + '{"a":' * 50_000, "not valid JSON"),
        ("<think>never closed", "inside its reasoning"),
    ],
    ids=lambda value: value[:40],
)
def test_parser_rejects_whole_reply_when_one_call_is_malformed(reply, expected_message):
    with pytest.raises(ToolCallError, match=expected_message):
        parse_reply(f"{CALL}\n{reply}", SCHEMAS)
