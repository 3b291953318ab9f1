"""Converts tools, tool calls and their outputs to and from OpenAI's chat format, which litellm also uses."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from .messages import ToolCall
from .metered import Request

CALL_ID_LENGTH = 9  # Mistral accepts only 9 letters and digits


class _Function(BaseModel):
    name: str | None = None
    arguments: Any = None


class ChatToolCall(BaseModel):
    model_config = ConfigDict(extra="allow")  # such as Gemini's signature, in `extra_content`

    id: str | None = None
    function: _Function = _Function()


def build_chat_parameters(request: Request) -> dict[str, Any]:
    """Return `messages`, and `tools` if the request has any."""
    if not (chat := request.chat):
        return {"messages": [{"role": "user", "content": request.prompt}]}
    messages = [{"role": "user", "content": chat.prompt}]
    for turn in chat.turns:
        messages.append(json.loads(turn.provider_message))
        messages += [
            {"role": "tool", "tool_call_id": output.call.id, "content": output.text}
            for output in turn.outputs
        ]
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": tool._asdict()} for tool in chat.tools],
    }


def read_tool_calls(
    chat_calls: list[ChatToolCall], message: Mapping[str, Any]
) -> tuple[tuple[ToolCall, ...], str]:
    """Return the calls, and `message` as the JSON to send back.

    Its other fields stay intact, because providers require their reasoning back under several names. A missing
    or repeated ID is replaced, and malformed arguments are sent back as `{}`, since servers reject both.
    """
    calls: dict[str, ToolCall] = {}
    returned_calls = []
    for chat_call in chat_calls:
        call_id, arguments = chat_call.id, chat_call.function.arguments or "{}"
        if not call_id or call_id in calls:
            call_id = secrets.token_hex(CALL_ID_LENGTH)[:CALL_ID_LENGTH]
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call = calls[call_id] = ToolCall(call_id, chat_call.function.name or "unnamed", arguments)
        function = {"name": call.name, "arguments": arguments if _is_json_object(arguments) else "{}"}
        returned_calls.append(
            chat_call.model_dump(exclude_none=True)
            | {"id": call_id, "type": "function", "function": function}
        )
    fields = {name: value for name, value in message.items() if value is not None or name == "content"}
    returned_message = fields | {"role": "assistant", "tool_calls": returned_calls}
    return tuple(calls.values()), json.dumps(returned_message, ensure_ascii=False, default=str)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
