"""Builds a tool's JSON Schema, and validates a call's arguments against it."""

from typing import Any

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from ..providers.messages import ToolCall, ToolSchema
from .toolbox import Tool, ToolArguments

MAX_REPORTED_ERRORS = 10


class ToolCallError(Exception):
    """A call cannot run. The message tells the model how to correct it."""


class _PortableSchemaGenerator(GenerateJsonSchema):
    """Omits titles, which only cost tokens, and unions with null, which some chat templates cannot render."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if schema.get("default") is None:
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)


def build_tool_schema(tool: Tool) -> ToolSchema:
    schema = tool.arguments_type.model_json_schema(schema_generator=_PortableSchemaGenerator)
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return ToolSchema(tool.name, tool.description, parameters)


def parse_arguments(tool: Tool, call: ToolCall) -> ToolArguments:
    """Raises ToolCallError unless `call.arguments` is a JSON object that is valid for `tool`."""
    try:
        return tool.arguments_type.model_validate_json(call.arguments)
    except ValidationError as error:
        raise ToolCallError(
            f"Invalid arguments for {tool.name}: {describe_validation_error(error)}"
        ) from None


def describe_validation_error(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}".removeprefix(": ")
        for detail in error.errors()[:MAX_REPORTED_ERRORS]
    )
