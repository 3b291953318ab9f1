"""Reads an interview's context from the MCP servers that ratchet.yaml lists.

Only the listed resources and calls are requested. No model selects them, and responses are treated as text.
"""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, TextIO

from ...kernel.errors import UsageError
from ..common.sensitive_files import redact_secrets
from ..config.context_servers import ContextServer
from ..llm.prompts import truncate_middle

MAX_CHARACTERS = 50_000  # from all servers together
GOAL_PLACEHOLDER = "{goal}"

# The SDK would buffer a line of any length. dd forwards each read immediately, and stops at 16 MB.
_OUTPUT_LIMIT_SCRIPT = '"$@" | dd bs=4096 count=4096 2>/dev/null'

# Otherwise each non-protocol line that a server prints would be logged as a traceback.
logging.getLogger("mcp").addHandler(logging.NullHandler())


def read_context(
    servers: Mapping[str, ContextServer], goal: str, on_message: Callable[[str], None]
) -> dict[str, str]:
    """Return each server's text by prompt heading. All resources and calls get the same character limit."""
    if servers and not find_spec("mcp"):
        raise UsageError("context_servers needs Ratchet's `mcp` extra: pip install mcp")
    request_count = sum(len(server.resources) + len(server.tools) for server in servers.values())
    sections = {}
    for name, server in servers.items():
        on_message(f"Reading context from {name}")
        parts = _read_server(name, server, goal)
        sections[f"Context from {name}"] = "\n\n".join(
            f"{title}:\n{truncate_middle(_redact_secrets(text, server), MAX_CHARACTERS // request_count)}"
            for title, text in parts
        )
    return sections


def _read_server(name: str, server: ContextServer, goal: str) -> list[tuple[str, str]]:
    import anyio
    from mcp import MCPError

    def create_error(reason: str) -> UsageError:
        return UsageError(
            f"The context server {name} {truncate_middle(_redact_secrets(reason, server), 2000)}"
        )

    if unset_variables := [variable for variable in server.env if variable not in os.environ]:
        raise create_error(f"needs a variable: run `export {unset_variables[0]}=...` first.")
    if not (program := shutil.which(os.path.expanduser(server.command))):
        raise create_error(
            f"cannot start: {server.command} is not an executable file, nor a program on PATH."
        )
    with (
        tempfile.TemporaryDirectory(
            prefix="ratchet-context-", ignore_cleanup_errors=True
        ) as working_directory,
        tempfile.TemporaryFile("w+", errors="replace") as stderr_file,
    ):
        try:
            return anyio.run(
                _query_server, os.path.abspath(program), server, goal, working_directory, stderr_file
            )
        except* TimeoutError:
            reason = f"did not answer within {server.seconds:g} s."
        except* (MCPError, OSError, ValueError, RuntimeError) as group:
            reason = f"failed: {_get_first_exception(group)}"
        stderr_file.seek(max(stderr_file.seek(0, os.SEEK_END) - 100_000, 0))
        raise create_error(f"{reason}\n{stderr_file.read()}".strip())


async def _query_server(
    program: str, server: ContextServer, goal: str, working_directory: str, stderr_file: TextIO
) -> list[tuple[str, str]]:
    import anyio
    from mcp import Client, StdioServerParameters, stdio_client

    parameters = StdioServerParameters(
        command="/bin/sh",
        args=["-c", _OUTPUT_LIMIT_SCRIPT, "sh", program, *map(os.path.expanduser, server.args)],
        env={variable: os.environ[variable] for variable in server.env},  # added to the SDK's safe defaults
        cwd=working_directory,
    )
    parts = []
    with anyio.fail_after(server.seconds):
        async with Client(stdio_client(parameters, stderr_file)) as client:
            for uri in server.resources:
                parts.append((uri, _join_text_blocks((await client.read_resource(uri)).contents)))
            for call in server.tools:
                result = await client.call_tool(call.name, _substitute_goal(call.arguments, goal))
                if result.is_error:
                    raise ValueError(f"its tool {call.name} said: {_join_text_blocks(result.content)}")
                is_structured_only = result.structured_content and not result.content
                parts.append(
                    (
                        call.name,
                        json.dumps(result.structured_content)
                        if is_structured_only
                        else _join_text_blocks(result.content),
                    )
                )
    return parts


def _join_text_blocks(blocks: list[Any]) -> str:
    return "\n".join(getattr(getattr(block, "resource", block), "text", "(not text)") for block in blocks)


def _substitute_goal(value: Any, goal: str) -> Any:
    if isinstance(value, dict):
        return {key: _substitute_goal(item, goal) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute_goal(item, goal) for item in value]
    return value.replace(GOAL_PLACEHOLDER, goal) if isinstance(value, str) else value


def _redact_secrets(text: str, server: ContextServer) -> str:
    for variable in server.env:
        # a shorter value is probably a setting that also occurs as a common word
        if len(value := os.environ.get(variable, "")) >= 8:
            text = text.replace(value, f"[{variable}]")
    return redact_secrets(text)


def _get_first_exception(error: BaseException) -> BaseException:
    return _get_first_exception(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
