"""Runs a trusted user program as a model, with the prompt on stdin and the reply on stdout."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...config.model_config import ModelConfig
from ..replies.markdown_scanner import MAX_REPLY_CHARS
from .base import Model, ModelError, ModelRefusedError
from .catalog import KNOWN_MODEL_MAX_TOKENS, Card
from .keys import find_key
from .metered import BYTES_PER_TOKEN, Answer, MeteredModel, Request
from .process import choose_temporary_root, find_program, is_inside, run_program

_SHELL_EXEC_FAILURE_STATUSES = (126, 127)


def create_command_model(config: ModelConfig, retries: int, hidden: Sequence[Path]) -> Model:
    assert config.command
    find_key(config)
    argv = [find_program(config.command[0]), *config.command[1:]]
    temporary_root = choose_temporary_root(hidden)
    # Python imports from a script's directory first, where a promoted `json.py` would run on the host.
    has_experiment_script = any(os.path.isabs(argument) and is_inside(argument, hidden) for argument in argv)
    variables = {"PYTHONSAFEPATH": "1"} if has_experiment_script else {}

    def send_request(request: Request) -> Answer:
        max_bytes = min(request.max_tokens * BYTES_PER_TOKEN, MAX_REPLY_CHARS)
        output = run_program(
            argv, request.prompt, config.timeout, max_bytes, os.environ | variables, temporary_root
        )
        if output.status:
            error_type = ModelRefusedError if output.status in _SHELL_EXEC_FAILURE_STATUSES else ModelError
            raise error_type(f"{argv[0]} ended with status {output.status}: {output.stderr}")
        return Answer(output.stdout, "truncated" if output.status is None else "complete")

    return MeteredModel(config, send_request, Card(KNOWN_MODEL_MAX_TOKENS), retries)
