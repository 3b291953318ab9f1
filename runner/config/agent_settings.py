"""The `search.agent` section of ratchet.yaml: the limits of one conversation with tools."""

from pydantic import Field

from ...kernel.experiment.config_schema import Section


class AgentSettings(Section):
    max_steps: int = Field(
        default=20, ge=1, le=1000, description="The maximum number of model calls for one candidate."
    )
    max_output_characters: int = Field(
        default=16_000, ge=2000, le=1_000_000, description="The maximum length of one tool result."
    )
    command_seconds: float = Field(
        default=60, gt=0, le=86_400, description="The timeout for one `run_command` call."
    )
