"""What a provider plugin imports. docs/how-to/add-a-provider.md shows how to write one."""

from .runner.config.model_config import ModelConfig
from .runner.llm.providers.base import Model, ModelError, ModelRefusedError, Reply, Usage
from .runner.llm.providers.catalog import Card
from .runner.llm.providers.failures import TransientError
from .runner.llm.providers.messages import Chat, ToolCall
from .runner.llm.providers.metered import Answer, MeteredModel, Request

__all__ = [
    "Answer",
    "Card",
    "Chat",
    "MeteredModel",
    "Model",
    "ModelConfig",
    "ModelError",
    "ModelRefusedError",
    "Reply",
    "Request",
    "ToolCall",
    "TransientError",
    "Usage",
]
