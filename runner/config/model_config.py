"""One entry of `models:` in ratchet.yaml."""

import os
import re
import shlex
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from ...kernel.experiment.config_schema import Section
from .secrets import contains_random_token, find_secrets

Tier = Literal["frugal", "standard", "frontier"]

API_KEY_HINT = "run `export MY_API_KEY=...` and write `api_key_env: MY_API_KEY`"


def _is_valid_host(name: str) -> bool:
    """Check the syntax of a host name.

    A typo such as 127.0.0..1 would crash the HTTP client instead of causing a connection error.
    """
    try:
        name.encode("idna")
        if re.fullmatch(r"\d+(\.\d+){3}", name):
            IPv4Address(name)
    except ValueError:
        return False
    return True


def _may_contain_key(url: SplitResult) -> bool:
    parameter_names = {name for name, _ in parse_qsl(url.query, keep_blank_values=True)}
    if url.username or url.password or url.fragment or parameter_names - {"api-version"}:
        return True
    path = unquote(url.path)
    # Gateways put lowercase account and deployment IDs in the path, so only mixed case marks a key.
    segments = [segment for segment in path.split("/") if segment != segment.lower()]
    return (
        bool(re.search(r"/sk-[\w-]{20}", path))
        or any(map(contains_random_token, segments))
        or any(secret.is_api_key and secret.value in path for secret in find_secrets(None))
    )


class Price(Section):
    """US dollars for a million tokens."""

    input: float = Field(ge=0, description="US dollars for a million input tokens.")
    output: float = Field(ge=0, description="US dollars for a million output tokens.")


class ModelConfig(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    name: str = Field(
        min_length=1, description="The model's name, which [selects its provider](models.md#providers)."
    )
    api_base: str | None = Field(
        default=None,
        description="The server's URL. If unset, it is the provider's. Redirects are not followed.",
    )
    api_key_env: str | None = Field(
        default=None,
        description="The name of the environment variable that holds the API key. If unset, it is [the "
        "provider's usual one](models.md#providers).",
    )
    temperature: float | None = Field(
        default=None,
        ge=0,
        le=2,
        description="The sampling temperature. It is not sent to a model that refuses it, or that "
        "litellm's table marks as taking none.",
    )
    max_tokens: int | None = Field(
        default=None,
        gt=0,
        description="The [output limit](models.md#usage-and-cost) of one reply, reasoning included.",
    )
    context_tokens: int | None = Field(
        default=None,
        gt=0,
        description="The model's context window, at which [a conversation](models.md#tool-calling) ends. If "
        "unset, it comes from litellm's table, or is 128,000.",
    )
    tool_protocol: Literal["auto", "text"] = Field(
        default="auto",
        description="How the model [calls tools](models.md#tool-calling). `auto` uses the provider's native "
        "tool calling where there is one.",
    )
    timeout: float = Field(
        default=600,
        gt=0,
        le=86_400,
        description="The number of seconds that a server may stay silent, or that a program may run.",
    )
    tier: Tier = Field(
        default="standard",
        description="The model's cost class, by which [calls are routed](models.md#tiers).",
    )
    weight: float = Field(default=1, gt=0, description="The model's relative share of the calls to its tier.")
    price: Price | None = Field(
        default=None,
        description="The model's [price](models.md#prices). If unset, it comes from litellm's table.",
    )
    command: tuple[str, ...] | None = Field(
        default=None,
        description="For `name: command`, [the program](models.md#a-program-as-a-model) and its "
        "arguments: a list, or a string that is split as a shell would split it. No shell "
        "runs it.",
    )

    @property
    def qualified_name(self) -> str:
        """`name`, with the provider prefix that a bare Gemini name implies."""
        return (
            f"gemini/{self.name}" if self.name.startswith("gemini-") and "/" not in self.name else self.name
        )

    def resolve_paths(self, directory: Path) -> Self:
        """Return a copy with absolute paths for the command's program and for arguments that name a file in
        `directory`.
        """
        if not self.command:
            return self
        program, *arguments = map(os.path.expanduser, self.command)
        directory = directory.absolute()
        command = (
            str(directory / program) if "/" in program else program,
            *(
                str(directory / argument) if os.path.isfile(directory / argument) else argument
                for argument in arguments
            ),
        )
        return self.model_copy(update={"command": command})

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"name": value}
        if not isinstance(value, dict):
            return value
        if "api_key" in value:
            raise ValueError(f"a key does not belong in a file that git tracks: {API_KEY_HINT}")
        name = value.get("name")
        if isinstance(name, str) and name.startswith("command:") and not value.get("command"):
            return {**value, "name": "command", "command": name.removeprefix("command:")}
        return value

    @field_validator("command", mode="before")
    @classmethod
    def _split_command(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value

    @field_validator("api_key_env")
    @classmethod
    def _validate_variable_name(cls, value: str) -> str:
        # Some keys, such as gsk_... and AIza..., are valid identifiers, but they are mixed-case or long.
        is_conventional_name = re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+[0-9]?", value)
        if value not in os.environ and not (is_conventional_name and max(map(len, value.split("_"))) < 20):
            raise ValueError(f"this takes the name of a variable, never the key itself: {API_KEY_HINT}")
        return value

    @field_validator("api_base")
    @classmethod
    def _validate_api_base(cls, value: str) -> str:
        url = urlsplit(value)
        if _may_contain_key(url):
            raise ValueError(
                "a key does not belong in the address, and api-version is the only query parameter "
                f"allowed: {API_KEY_HINT}"
            )
        if (
            url.scheme not in ("http", "https")
            or not url.hostname
            or url.port == 0
            or re.search(r"\s", value)
            or not _is_valid_host(url.hostname)
        ):
            raise ValueError("must be an address such as http://127.0.0.1:8080/v1")
        return value

    @model_validator(mode="after")
    def _match_command_and_name(self) -> Self:
        if self.name == "command" and not self.command:
            raise ValueError("the command model needs a program: `command: PROGRAM ARGS`")
        if "\0" in "".join((self.name, *(self.command or ()))):
            raise ValueError("a name or command cannot hold a NUL character")
        if self.name != "command" and self.command is not None:
            raise ValueError("`command:` goes with `name: command`")
        if self.name == "command" and self.api_base:
            raise ValueError("the command model has no api_base")
        return self
