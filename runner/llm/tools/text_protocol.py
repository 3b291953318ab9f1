"""Tool calls as plain text, for models that take only a prompt. docs/reference/models.md defines the format.

A value is raw text, so code needs no escaping, and only its own closing tag ends it. A value that contains that
tag needs the JSON form of a call. A reply that does not parse as a whole runs no call.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..prompts import wrap_in_fence
from ..providers.messages import ToolCall, ToolSchema
from ..replies.errors import EditError
from ..replies.reasoning import ReasoningFilter, remove_unbracketed_reasoning
from .arguments import ToolCallError

_INSTRUCTIONS = """\
# Tools

You work through the tools below, and through no others. To call one, write this in your reply:

<tool_call name="TOOL">
<PARAMETER>a short value</PARAMETER>
<OTHER_PARAMETER>
a value of
several lines
</OTHER_PARAMETER>
</tool_call>

Write a string exactly as it is, with no quotes and no escaping. One line break after its opening tag and one before \
its closing tag are dropped. Write any other value as JSON. If a value contains its own closing tag, write all of \
that call's arguments as one JSON object instead: <tool_call name="TOOL">{"PARAMETER": "value"}</tool_call>

A reply may contain several calls, which run in order. End your reply after the last one, and never write a result \
yourself: the results follow in the next request."""

_JSON_HINT = "If a value contains its own closing tag, write the call's arguments as one JSON object."
_CLOSING_TAG = "</tool_call>"

# A tag that directly follows a backtick is quoted in prose.
_TAG_OR_LINE_END = re.compile(r"(?<!`)<(?P<tag>/?tool_call|tool_result)\b|\n|\Z")
_OPENING_TAG = re.compile(r"""<tool_call[ \t]+name[ \t]*=[ \t]*(["']?)(?P<name>[\w.-]+)\1[ \t]*>\s*""")
_PARAMETER_TAG = re.compile(r"\s*<(\w+)>")
_CALL_END = re.compile(rf"\s*{_CLOSING_TAG}")
_JSON_DECODER = json.JSONDecoder(strict=False)  # allows a literal line break in a string


class ParsedReply(NamedTuple):
    prose: str
    tool_calls: tuple[ToolCall, ...]


def format_instructions(tools: Sequence[ToolSchema]) -> str:
    return "\n\n".join([_INSTRUCTIONS, *map(_format_tool, tools)])


def format_call(call: ToolCall) -> str:
    """Format `call` with raw values where they parse back unchanged, and otherwise as JSON."""
    body = call.arguments
    arguments = _decode_json(body)
    if isinstance(arguments, dict):
        values = {
            name: value if isinstance(value, str) else json.dumps(value) for name, value in arguments.items()
        }
        if all(re.fullmatch(r"\w+", name) and f"</{name}>" not in value for name, value in values.items()):
            body = "\n".join(
                f"<{name}>\n{value}\n</{name}>" if "\n" in value else f"<{name}>{value}</{name}>"
                for name, value in values.items()
            )
    return "\n".join(filter(None, [f'<tool_call name="{call.name}">', body, _CLOSING_TAG]))


def format_result(call: ToolCall, text: str) -> str:
    """The fence is longer than any in `text`, so a tool's output cannot end its own result."""
    return f'<tool_result name="{call.name}">\n{wrap_in_fence(text)}\n</tool_result>'


def parse_reply(reply: str, tools: Sequence[ToolSchema]) -> ParsedReply:
    """Split `reply` into prose and calls. Reasoning is dropped, as is everything from an invented result on.

    Raises ToolCallError if a call is malformed.
    """
    try:
        return _scan_reply(remove_unbracketed_reasoning(reply), tools)
    except EditError as error:
        raise ToolCallError(str(error)) from None


def _scan_reply(reply: str, tools: Sequence[ToolSchema]) -> ParsedReply:
    reasoning = ReasoningFilter(reply)
    prose: list[str] = []
    calls: list[ToolCall] = []
    position = 0
    while position < len(reply) and (match := _TAG_OR_LINE_END.search(reply, position)):
        line = reasoning.filter_line(reply[position : match.start()])
        if line.discards_previous:
            prose, calls = [], []
        prose.append(line.text)
        position = match.end()
        if not match["tag"] or reasoning.is_inside_reasoning:
            continue
        if match["tag"] == "tool_result":
            break
        if match["tag"] == "/tool_call":
            raise ToolCallError(f"There is a {_CLOSING_TAG} outside any call. {_JSON_HINT}")
        call, position = _parse_call(reply, match.start(), tools)
        calls.append(call)
    reasoning.check_closed()
    return ParsedReply("\n".join(prose).strip(), tuple(calls))


def _parse_call(reply: str, start: int, tools: Sequence[ToolSchema]) -> tuple[ToolCall, int]:
    """Return the call at index `start`, and the index after it."""
    if not (opening := _OPENING_TAG.match(reply, start)):
        raise ToolCallError('A call must start with <tool_call name="TOOL">.')
    name, position = opening["name"], opening.end()
    if reply.startswith("{", position):
        try:
            arguments, position = _JSON_DECODER.raw_decode(reply, position)
        except (ValueError, RecursionError) as error:
            raise ToolCallError(f"The arguments of {name} are not valid JSON: {error}") from None
    else:
        properties = {tool.name: tool.parameters.get("properties", {}) for tool in tools}.get(name, {})
        arguments, position = _parse_parameters(reply, position, properties)
    if not (closing := _CALL_END.match(reply, position)):
        raise ToolCallError(f"The arguments of {name} must be followed by {_CLOSING_TAG}. {_JSON_HINT}")
    return ToolCall("", name, json.dumps(arguments)), closing.end()


def _parse_parameters(reply: str, position: int, properties: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    arguments: dict[str, Any] = {}
    while tag := _PARAMETER_TAG.match(reply, position):
        name, closing_tag = tag[1], f"</{tag[1]}>"
        if (end := reply.find(closing_tag, tag.end())) < 0:
            raise ToolCallError(f"<{name}> has no {closing_tag}.")
        if name in arguments:
            raise ToolCallError(f"<{name}> is given twice in one call. {_JSON_HINT}")
        value = reply[tag.end() : end].removeprefix("\n").removesuffix("\n")
        is_string = properties.get(name, {}).get("type", "string") == "string"
        arguments[name], position = value if is_string else _decode_json(value), end + len(closing_tag)
    return arguments, position


def _decode_json(text: str) -> Any:
    """Return invalid JSON as a string, for which validation reports the expected type."""
    try:
        return _JSON_DECODER.decode(text)
    except (ValueError, RecursionError):
        return text


def _format_tool(tool: ToolSchema) -> str:
    lines = [f"## {tool.name}\n\n{tool.description}\n"]
    for name, schema in tool.parameters.get("properties", {}).items():
        constraints = [
            str(value) if key == "type" else f"{key}: {json.dumps(value)}"
            for key, value in reversed(schema.items())
            if key != "description"
        ]
        constraints.append("required" if name in tool.parameters.get("required", ()) else "optional")
        lines.append(f"- {name} ({', '.join(constraints)}): {schema.get('description', '')}".rstrip(": "))
    return "\n".join(lines).strip()
