"""Calls the search policy's functions, in a container of their own."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from ...kernel.errors import UsageError
from ...kernel.evaluation.lane_pool import LanePool
from ...kernel.experiment.task import Probe
from ...sandbox.docker.lane import Lane, Request
from ...sandbox.docker.worktree import Files
from ..search.decisions import (
    IslandState,
    ParentSummaries,
    PolicyDecision,
    list_optional_calls,
    parse_decision,
    parse_text,
)

STRATEGY_MODULE, PROMPTS_MODULE = "policies.strategy", "policies.prompts"
MAX_CONSECUTIVE_FAILURES = 3

_SAMPLE_FILES = {"solution.py": "def f(x):\n    return x\n"}
_SAMPLE_ENTRY = {
    "generation": 1,
    "strategy": "nudge a constant",
    "move": "nudge",
    "error": "",
    "note": "",
    "timestamp": "",
}
_SAMPLE_HISTORY = [
    {**_SAMPLE_ENTRY, "outcome": "deployed", "gain": 0.5, "score": 1.0},
    {**_SAMPLE_ENTRY, "outcome": "verification_failed", "gain": None, "score": None, "error": "timed out"},
]
SAMPLE_PARENTS = [{"rank": 0, "lead": 0.75, "children": 9}, {"rank": 1, "lead": 0.25, "children": 0}]
SAMPLE_STATE = {"is_exploring": True, "candidates": 12, "stalled": 3}
PROBES = (
    Probe(STRATEGY_MODULE, "get_strategy", [1, []]),
    Probe(STRATEGY_MODULE, "get_strategy", [2, _SAMPLE_HISTORY]),
    Probe(PROMPTS_MODULE, "build_improvement_prompt", [_SAMPLE_FILES, "nudge a constant", _SAMPLE_HISTORY]),
    Probe(PROMPTS_MODULE, "build_review_prompt", [_SAMPLE_FILES, _SAMPLE_FILES, "nudge a constant"]),
)

History = Sequence[Mapping[str, Any]]
Result = TypeVar("Result")


class PolicyError(Exception):
    """The policy raised, hung, or returned an invalid value."""


class PolicyClient:
    """One job serves a whole generation, and is sent the history once."""

    def __init__(self, lanes: LanePool) -> None:
        self.lanes = lanes
        self.files: Files = {}
        self._history: History = []
        self._is_loaded = False
        self._failures: dict[str, list[str]] = {}  # each function's consecutive errors
        self._lock = threading.Lock()

    def set_policy(self, files: Files, history: History) -> None:
        with self._lock:
            self.files, self._history, self._is_loaded = files, history, False

    def stop_job(self) -> None:
        """End the policy's job. A lost container is no error."""
        with self._lock:
            self._is_loaded = False
            self.lanes.run_in_lane(lambda lane: lane.stop_jobs())

    def validate_policy(self) -> None:
        for probe in PROBES:
            self._get_text(probe.module, probe.name, probe.arguments, 0)
        self.get_decision(1, 0, SAMPLE_PARENTS, SAMPLE_STATE)

    def get_decision(
        self, generation: int, random_seed: int, parents: ParentSummaries, state: IslandState
    ) -> PolicyDecision:
        """Call `get_strategy` and the optional functions, in one request."""
        request = {
            **_build_request(STRATEGY_MODULE, "get_strategy", [generation], random_seed, history=True),
            "op": "call_batch",
            "optional_calls": list_optional_calls(parents, state),
        }
        return self._send_request(request, "strategy.py", partial(parse_decision, parent_count=len(parents)))

    def build_improvement_prompt(self, files: Files, strategy: str, random_seed: int) -> str:
        return self._get_text(
            PROMPTS_MODULE, "build_improvement_prompt", [files, strategy], random_seed, history=True
        )

    def build_review_prompt(self, original: Files, modified: Files, strategy: str) -> str:
        return self._get_text(PROMPTS_MODULE, "build_review_prompt", [original, modified, strategy], 0)

    def _get_text(
        self, module: str, name: str, arguments: Sequence[Any], random_seed: int, history: bool = False
    ) -> str:
        request = _build_request(module, name, arguments, random_seed, history)
        return self._send_request(request, name, partial(parse_text, name))

    def _send_request(self, request: Request, name: str, parse_value: Callable[[Any], Result]) -> Result:
        """`name` identifies the called code in errors. `parse_value` raises TypeError for an invalid value."""

        def call_in_lane(lane: Lane) -> Result:
            was_loaded, self._is_loaded = (
                self._is_loaded,
                False,
            )  # an error ends the job, and so does a lost container
            if not was_loaded:
                lane.write_files(self.files)
                load = {
                    "roots": ["/work"],
                    "local": [],
                    "modules": [STRATEGY_MODULE, PROMPTS_MODULE],
                    "seed": 0,
                }
                if error := lane.send_candidate_request({"op": "load", **load, "kept": self._history}).error:
                    raise PolicyError(f"the policy does not load: {error}")
            response = lane.send_candidate_request(request)
            if response.error:
                raise PolicyError(f"the policy's {name} failed: {response.error}")
            try:
                result = parse_value(response.value)
            except TypeError as error:
                raise PolicyError(f"the policy's {error}") from None
            self._is_loaded = True
            return result

        with self._lock:
            failures = self._failures.setdefault(name, [])
            if len(failures) >= MAX_CONSECUTIVE_FAILURES:
                raise UsageError(f"{MAX_CONSECUTIVE_FAILURES} times in a row, {failures[-1]}")
            try:
                result = self.lanes.run_in_lane(call_in_lane)
            except PolicyError as error:
                failures.append(str(error))
                raise
            failures.clear()
            return result


def _build_request(
    module: str, name: str, arguments: Sequence[Any], random_seed: int, history: bool
) -> Request:
    call = {"module": module, "name": name, "arguments": arguments}
    return {"op": "call", **call, "seed": random_seed, "with_kept": history}
