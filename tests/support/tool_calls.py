"""Calls an agent's tools, directly or as a model does under the text protocol."""

import json


def call_tool(toolbox, name, /, **arguments):
    [tool] = [tool for tool in toolbox.tools if tool.name == name]
    return toolbox.run_tool(name, tool.arguments_type(**arguments))


def format_tool_call(name, /, **arguments):
    return f'<tool_call name="{name}">{json.dumps(arguments)}</tool_call>\n'
