"""The full schema of ratchet.yaml: the experiment and its search settings."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator

from ...kernel.experiment.config import Experiment
from ...kernel.experiment.config_schema import Section, read_yaml, validate_config
from ...kernel.names import CONFIG, POLICIES
from .agent_settings import AgentSettings
from .context_servers import ContextServer
from .model_config import ModelConfig

OFFLINE = "offline"
UNPRICED_TOKEN_BUDGET = 5_000_000  # the default token budget for a model without a price
SELF_PROMPTS_SHARE = 0.5


def _parse_auto(value: Any) -> Any:
    return None if value == "auto" else value


class SearchSettings(Section):
    generations: int = Field(
        default=50,
        ge=0,
        description="The number of the last generation. It counts the generations of earlier runs on the "
        "branch.",
    )
    candidates: int = Field(
        default=16, ge=1, le=10_000, description="The number of candidates in each generation."
    )
    lanes: Annotated[Annotated[int, Field(ge=1, le=1024)] | None, BeforeValidator(_parse_auto)] = Field(
        default=None,
        description="The number of candidates that are screened concurrently. If unset or `auto`, it is "
        "the number of cores divided by `limits.cpus`.",
    )
    model_calls: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="The maximum number of concurrent model calls. If unset, it is 8, or `candidates` if "
        "that is fewer.",
    )
    retries: int = Field(
        default=2, ge=0, le=100, description="The number of retries after a failed model call."
    )
    delay: float = Field(default=0, ge=0, description="The pause between generations, in seconds.")
    handshake_seconds: float = Field(
        default=30,
        gt=0,
        le=86_400,
        description="The timeout for a successor process to take over after a promotion.",
    )
    tune_constants: bool = Field(
        default=True,
        description="Whether CMA-ES [tunes the constants](../explanation/search.md#tuning-constants) of each "
        "new program structure. It takes no model call.",
    )
    niche: str | None = Field(
        default=None,
        description="The name of a metric that the judge returns. [The "
        "archive](../explanation/search.md#the-archive) keeps programs that differ in it. If "
        "unset, it uses code size.",
    )
    proposer: Literal["auto", "single", "agent"] = Field(
        default="auto",
        description="How a model writes a candidate: `single` is one reply, and `agent` is [a conversation "
        "with tools](agent.md). `auto` uses the agent when the evolvable files do not fit one prompt.",
    )
    diverse_starts: bool = Field(
        default=True,
        description="Whether the strongest model writes [deliberately different "
        "programs](../explanation/model-proposals.md#diverse-starts) in the first generation.",
    )
    new_approaches: bool = Field(
        default=True,
        description="Whether the strongest model is asked for [new "
        "approaches](../explanation/model-proposals.md#new-approaches) when the search stalls.",
    )
    model_choice: Literal["gain_per_cost", "tiers"] = Field(
        default="gain_per_cost",
        description="[How a proposal's model is chosen](models.md#tiers) if there are several: by its gains "
        "and costs so far, or by `tier` and `weight` alone.",
    )
    agent: AgentSettings = Field(
        default_factory=AgentSettings, description="The limits of one conversation with tools."
    )

    @property
    def max_concurrent_calls(self) -> int:
        """The limit on concurrent model calls.

        The default is at most `candidates`, so that the prompts of one generation can use the results of the
        previous one.
        """
        return self.model_calls or min(8, self.candidates)


class Budget(Section):
    usd: PositiveFloat = Field(
        default=5, description="The limit in US dollars. The run stops before it could spend more."
    )
    tokens: PositiveInt | None = Field(
        default=None,
        description="The limit in tokens. If unset, it is 5,000,000 for [a local model with no "
        "price](models.md#prices), and there is no limit for a model with a price.",
    )
    minutes: PositiveFloat | None = Field(default=None, description="The limit on running time.")
    prompts_share: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The fraction of `usd` and `tokens` that may be spent on [evolving the "
        "prompts](policy-api.md#evolving-the-prompts). If unset, it is 0, or 0.5 where only "
        "`policies/` is evolvable.",
    )

    def get_token_limit(self, is_priced: bool) -> float:
        """Return the token limit for a model with or without a known price."""
        return self.tokens or (math.inf if is_priced else UNPRICED_TOKEN_BUDGET)


class ClusterSettings(Section):
    address: str = Field(description="The `HOST:PORT` of the cluster's head node, or `auto`.")

    @field_validator("address")
    @classmethod
    def _validate_head_address(cls, address: str) -> str:
        """Accept only `auto` or HOST:PORT.

        Ray's other address forms would start a cluster or use its client server.
        """
        match = re.fullmatch(r"auto|(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address)
        if not match or int(match[1] or 0) > 65535:
            raise ValueError("write the head's HOST:PORT, as `ray start --head` prints it, or auto")
        return address


def _ensure_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class Settings(Experiment):
    models: Annotated[list[ModelConfig], BeforeValidator(_ensure_list)] = Field(
        default_factory=list,
        description="One [model](models.md) or a list of models. A bare string stands for `{name: ...}`. "
        "With no model, Ratchet uses the `offline` proposer.",
    )
    review: bool = Field(
        default=True,
        description="Whether a model reads the best candidate's diff and may veto it. The `offline` "
        "proposer has no review.",
    )
    self_improve: bool = Field(
        default=True,
        description="Whether some generations [evolve `policies/`](policy-api.md#self-improvement), if "
        "the experiment has that directory.",
    )
    search: SearchSettings = Field(
        default_factory=SearchSettings, description="The size and concurrency of the search."
    )
    budget: Budget = Field(
        default_factory=Budget,
        description="[Limits on spending](models.md#budgets), as totals for the branch.",
    )
    cluster: ClusterSettings | None = Field(
        default=None,
        description="The [Ray cluster](../explanation/cluster.md) that runs the lanes. If unset, they run "
        "on this machine.",
    )
    context_servers: dict[str, ContextServer] = Field(
        default_factory=dict,
        description="The [MCP servers that an interview reads from](mcp.md#context-servers), by name.",
    )

    @field_validator("models")
    @classmethod
    def _remove_offline_model(cls, models: list[ModelConfig]) -> list[ModelConfig]:
        online_models = [model for model in models if model.name != OFFLINE]
        if online_models and len(online_models) < len(models):
            raise ValueError(f"{OFFLINE} cannot be listed beside other models")
        return online_models

    @property
    def is_policy_only(self) -> bool:
        return all(glob.split("/")[0] == POLICIES for glob in self.evolvable)

    @property
    def prompts_share(self) -> float:
        """The fraction of the budget that may be spent on evolving the prompts."""
        configured_share = self.budget.prompts_share
        return SELF_PROMPTS_SHARE * self.is_policy_only if configured_share is None else configured_share

    @property
    def lane_count(self) -> int:
        """The number of local lanes.

        A lane's two containers run alternately, so one lane uses `limits.cpus` cores.
        """
        max_lane_count = int(len(os.sched_getaffinity(0)) / max(self.limits.cpus, 1))
        return min(self.search.lanes or max(max_lane_count, 1), self.search.candidates)

    def get_cluster_lane_count(self, capacity: int) -> int:
        """Return the number of lanes on a cluster.

        Each lane reserves its CPUs, so `capacity` is the maximum.
        """
        return min(self.search.lanes or capacity, capacity, self.search.candidates)


def load_settings(
    root: Path,
    *,
    model: str | None = None,
    generations: int | None = None,
    candidates: int | None = None,
    proposer: str | None = None,
) -> Settings:
    """Load ratchet.yaml from `root`. Arguments that are not None override its values."""
    settings = validate_config(Settings, read_yaml(root / CONFIG), CONFIG)
    models = [config.resolve_paths(root) for config in settings.models]
    if model == OFFLINE:
        models = []
    elif model:
        matching_models = [
            config for config in models if config.name == model
        ]  # these keep their address and price
        models = matching_models or [
            validate_config(ModelConfig, {"name": model}, "--model").resolve_paths(Path.cwd())
        ]
    options = {"generations": generations, "candidates": candidates, "proposer": proposer}
    overrides = {key: value for key, value in options.items() if value is not None}
    search = validate_config(SearchSettings, settings.search.model_dump() | overrides, "options")
    return settings.model_copy(update={"models": models, "search": search})
