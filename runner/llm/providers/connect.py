"""Selects the provider for a model name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from ...config.model_config import ModelConfig
from . import command
from .addresses import is_loopback_model, resolve_billing_name
from .base import Model, ModelRefusedError
from .catalog import Card, get_model_card
from .metered import MeteredModel, Provider

CODING_AGENTS = ("claude-code", "codex", "opencode", "hermes")

ModelFactory = Callable[[ModelConfig, int, Sequence[Path]], Model]


def create_model(config: ModelConfig, retries: int, hidden: Sequence[Path] = ()) -> Model:
    """Create the model for `config`.

    Raises ModelRefusedError if its API key or program is missing. A coding agent cannot read the paths in
    `hidden`.
    """
    return _load_factory(config)(config, retries, hidden)


def preload_provider(config: ModelConfig) -> None:
    """Run the slow imports of `create_model` before a fork, without starting a thread or opening a connection."""
    if config.name != "offline":
        _load_factory(config)


def is_remote_model(config: ModelConfig) -> bool:
    """Return whether a built-in hosted route sends this model's requests to another machine."""
    return isinstance(_load_factory(config), _HostedFactory) and not is_loopback_model(config)


@dataclass(frozen=True)
class _HostedFactory:
    create_provider: Callable[[ModelConfig], Provider]
    card: Card

    def __call__(self, config: ModelConfig, retries: int, _hidden: Sequence[Path]) -> Model:
        return MeteredModel(config, self.create_provider(config), self.card, retries)


def _load_factory(config: ModelConfig) -> ModelFactory:
    return _resolve_factory(config.qualified_name, bool(config.api_base), resolve_billing_name(config))


@cache
def _resolve_factory(name: str, has_api_base: bool, billing_name: str) -> ModelFactory:
    prefix = name.partition("/")[0]
    if name == "command":
        return command.create_command_model
    if prefix in CODING_AGENTS:
        from . import agents

        return agents.create_agent_model
    if prefix == "gemini":
        return _load_hosted_factory("via_gemini", billing_name)
    if prefix == "openai" and has_api_base:
        return _load_hosted_factory("via_openai", billing_name)
    return _load_plugin_factory(prefix) or _load_hosted_factory("via_litellm", billing_name)


def _load_hosted_factory(module: str, billing_name: str) -> ModelFactory:
    from .transport import create_http_client

    create_http_client().close()  # an invalid proxy setting would crash the SDK's import
    return _HostedFactory(
        import_module(f"ratchet.runner.llm.providers.{module}").Provider, get_model_card(billing_name)
    )


def _load_plugin_factory(prefix: str) -> ModelFactory | None:
    for entry in entry_points(group="ratchet.models", name=prefix):
        try:
            factory: ModelFactory = entry.load()
        except Exception as error:  # noqa: BLE001 - another package's import
            raise ModelRefusedError(f"The model plugin {entry.value} failed to load: {error!r}") from None
        if not callable(factory):
            raise ModelRefusedError(
                f"The model plugin {entry.value} must be a function that returns a model."
            )
        return factory
    return None
