"""The command line. Each command imports its dependencies lazily, so that `--help` starts quickly."""

from . import (
    agent_setup_commands,
    audit_command,
    doctor_command,
    evolve_commands,
    init_commands,
    inspect_commands,
    mcp_commands,
    result_commands,
    spec_commands,
    spec_writing_commands,
    speedup_command,
    submit_commands,
)
from .group import main

__all__ = [
    "agent_setup_commands",
    "audit_command",
    "doctor_command",
    "evolve_commands",
    "init_commands",
    "inspect_commands",
    "main",
    "mcp_commands",
    "result_commands",
    "spec_commands",
    "spec_writing_commands",
    "speedup_command",
    "submit_commands",
]
