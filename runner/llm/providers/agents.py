"""Coding agents as text-only models. With tools enabled on the host, an agent could read the holdout."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...config.model_config import ModelConfig
from ..replies.markdown_scanner import MAX_REPLY_CHARS
from . import transcripts
from .base import Model, ModelError, ModelRefusedError, Usage
from .bubblewrap import AgentPaths, build_sandbox_command
from .catalog import KNOWN_MODEL_MAX_TOKENS, Card
from .environment import select_environment
from .installation import find_installation_paths
from .keys import find_key
from .metered import Answer, MeteredModel, Request
from .process import ProcessOutput, choose_temporary_root, find_program, run_program

MAX_TRANSCRIPT_BYTES = 8 << 20
AGENT_PROMPT_TOKENS = 32_768  # the estimated size of the instructions that an agent adds

_OPENCODE_SETTINGS_VARIABLES = ("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR")
_PERMANENT_ERROR = re.compile(
    r"^bwrap: |not logged in|/login|unauthorized|authenticat|api key|usage limit"
    r"|credit balance|hit your limit|model.{0,100}(not.?found|not exist|not supported)"
    r"|(unknown|unexpected|unrecognized) (option|argument)",
    re.I,
)


@dataclass(frozen=True)
class CodingAgent:
    program: str
    arguments: Sequence[str]
    parse_transcript: Callable[[str], Answer]
    # Paths to mount under bubblewrap; None if its tools can be disabled reliably.
    get_access: Callable[[], AgentPaths] | None
    # Globs for the names of the agent's environment variables, excluding API keys.
    inherited_patterns: Sequence[str]
    key_variable: str | None = None  # where it reads the key that `api_key_env` names
    variables: Mapping[str, str] = field(default_factory=dict)
    newer_arguments: Sequence[str] = ()  # omitted for an older release that rejects them


def _get_directory(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def _get_codex_access() -> AgentPaths:
    home = _get_directory("CODEX_HOME", ".codex")
    read_only_names = ("config.toml", "hooks.json", "AGENTS.md", "rules", "skills", "plugins", "packages")
    history_names = (
        "sessions",
        "archived_sessions",
        "history.jsonl",
        "memories",
        "shell_snapshots",
        "log",
        "worktrees",
    )
    return AgentPaths(
        [home], [home / name for name in read_only_names], [home / name for name in history_names]
    )


def _get_opencode_access() -> AgentPaths:
    settings_directory = _get_directory("XDG_CONFIG_HOME", ".config") / "opencode"
    data_directory = _get_directory("XDG_DATA_HOME", ".local/share") / "opencode"
    custom_settings = [Path(path) for name in _OPENCODE_SETTINGS_VARIABLES if (path := os.environ.get(name))]
    return AgentPaths(
        writable=[data_directory],
        read_only=[settings_directory, *custom_settings],
        hidden=[
            # The address and password of the user's background server, whose tools run outside the sandbox.
            settings_directory / "service.json",
            # Copies of the user's projects and of earlier sessions.
            *(data_directory / name for name in ("snapshot", "worktree", "storage", "tool-output", "log")),
        ],
    )


def _get_hermes_access() -> AgentPaths:
    home = _get_directory("HERMES_HOME", ".hermes")
    read_only_names = (
        "config.yaml",
        ".env",
        "SOUL.md",
        "hermes-agent",
        "bin",
        "node",
        "hooks",
        "plugins",
        "skills",
    )
    history_names = ("cron", "sessions", "memories", "logs", "checkpoints")
    # Its launcher may be a shell script, and this environment's interpreter may be installed elsewhere.
    interpreter = find_installation_paths(home / "hermes-agent/venv/bin/python")
    return AgentPaths(
        [home],
        [*(home / name for name in read_only_names), *interpreter],
        [home / name for name in history_names],
    )


AGENTS = {
    "claude-code": CodingAgent(
        "claude",
        [
            *("-p", "--output-format", "json", "--no-session-persistence", "--disable-slash-commands"),
            *("--tools", "", "--strict-mcp-config", "--setting-sources", ""),
        ],
        transcripts.read_claude_code,
        get_access=None,
        inherited_patterns=(
            *("CLAUDE_CONFIG_DIR", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_*", "CLAUDE_CODE_SKIP_*_AUTH"),
            *(
                "CLAUDE_CODE_CLIENT_*",
                "CLAUDE_CODE_DISABLE_*",
                "DISABLE_TELEMETRY",
                "DISABLE_ERROR_REPORTING",
            ),
            *("DISABLE_AUTOUPDATER", "ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_*MODEL"),
        ),
        key_variable="ANTHROPIC_API_KEY",
        # Otherwise `@path` in a prompt reads that file, even with tools disabled.
        variables={"CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"},
    ),
    "codex": CodingAgent(
        "codex",
        ["exec", "--json", "--skip-git-repo-check", "--ephemeral", "--sandbox", "read-only"],
        transcripts.read_codex,
        _get_codex_access,
        inherited_patterns=("CODEX_HOME", "OPENAI_BASE_URL"),
        key_variable="CODEX_API_KEY",
    ),
    "opencode": CodingAgent(
        "opencode",
        ["run", "--format", "json"],
        transcripts.read_opencode,
        # The user's agent rules override the deny rule, and OpenCode 2 uses a different syntax for it.
        _get_opencode_access,
        inherited_patterns=_OPENCODE_SETTINGS_VARIABLES,
        variables={"OPENCODE_CONFIG_CONTENT": '{"permission": {"*": "deny"}}'},
        newer_arguments=["--standalone"],
    ),
    "hermes": CodingAgent(
        "hermes",
        ["chat", "-Q", "--query-file", "-"],
        transcripts.read_hermes,
        _get_hermes_access,
        ("HERMES_HOME",),
    ),
}


def create_agent_model(config: ModelConfig, retries: int, hidden: Sequence[Path]) -> Model:
    return MeteredModel(
        config, _Provider(config, hidden), Card(KNOWN_MODEL_MAX_TOKENS), retries, AGENT_PROMPT_TOKENS
    )


class _Provider:
    def __init__(self, config: ModelConfig, hidden_paths: Sequence[Path]) -> None:
        name, _, model = config.name.partition("/")
        if config.api_base or config.max_tokens:
            raise ModelRefusedError(f"{name} takes no api_base or max_tokens: set those in the agent itself.")
        self._agent = agent = AGENTS[name]
        self._environment = _build_environment(agent, config)
        self._temporary_root = choose_temporary_root(hidden_paths)
        self._timeout = config.timeout
        self._newer_arguments = agent.newer_arguments
        self._argv = [find_program(agent.program), *agent.arguments, *(["--model", model] if model else [])]
        if agent.get_access:
            self._argv = build_sandbox_command(self._argv, agent.get_access(), hidden_paths)

    def __call__(self, request: Request) -> Answer:
        output = self._run_agent(request, self._newer_arguments)
        if output.status and self._newer_arguments and "{" not in output.stdout:
            output = self._run_agent(request, ())
            if output.status == 0:
                self._newer_arguments = ()
        if output.status is None:
            return Answer(None, "truncated")
        try:
            answer = self._agent.parse_transcript(output.stdout)
        except ModelError as error:
            raise _build_error(output, str(error), error.usage) from None
        if output.status:
            raise _build_error(output, answer.text or "", transcripts.get_stated_usage(answer))
        if len(answer.text or "") > MAX_REPLY_CHARS:
            return answer._replace(text=None, finish="truncated")
        return answer

    def _run_agent(self, request: Request, extra_arguments: Sequence[str]) -> ProcessOutput:
        argv = [*self._argv, *extra_arguments]
        return run_program(
            argv, request.prompt, self._timeout, MAX_TRANSCRIPT_BYTES, self._environment, self._temporary_root
        )


def _build_environment(agent: CodingAgent, config: ModelConfig) -> dict[str, str]:
    """Build the agent's environment.

    An exported API key would override the agent's login, so it is passed only if `api_key_env` names it.
    """
    environment = select_environment(agent.inherited_patterns)
    if (key := find_key(config)) and config.api_key_env:
        environment[config.api_key_env] = key
        is_bearer_token = config.api_key_env in ("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
        if agent.key_variable and not is_bearer_token:
            environment[agent.key_variable] = key
    return {**environment, **agent.variables}


def _build_error(output: ProcessOutput, message: str, usage: Usage | None) -> ModelError:
    is_permanent = _PERMANENT_ERROR.search(output.stderr) or _PERMANENT_ERROR.search(message)
    error_type = ModelRefusedError if is_permanent else ModelError
    return error_type(f"ended with status {output.status}: {message} {output.stderr}", usage=usage)
