"""Answers the prompt judge's requests with model calls, once for each prompt and within a budget."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import Random
from typing import Any

from ...kernel.evaluation.gates import GateFailedError
from ...kernel.ledger import BranchLedger
from ...kernel.stop_reasons import BudgetSpentError, TimeLimitError
from ..llm import prompts
from ..llm.gateway import ModelGateway, restore_reply
from ..llm.providers.base import Reply, Usage
from ..llm.replies import EditError, apply_reply, extract_summary
from ..llm.router import Router
from ..runtime.experiment_runtime import ExperimentRuntime
from ..runtime.layer_staging import PROMPT_CASES
from ..search.prompt_judge import ENTRY_FILE, PROBLEMS, STRATEGIES, Json

PURPOSE = "measure"
CALLS_PER_CASE = len(PROBLEMS) * len(STRATEGIES)
CALLS_PER_TRIAL = 2 * PROMPT_CASES["holdout_cases"] * CALLS_PER_CASE


class PromptLayerGateway(ModelGateway):
    """A gateway that also limits the calls for the prompt layer to `budget.prompts_share`."""

    min_reply_tokens = math.inf  # a reply truncated to fit the budget would count against a candidate

    def __init__(self, branch: BranchLedger, runtime: ExperimentRuntime, deadline: float, layer: str) -> None:
        settings = runtime.settings
        super().__init__(branch, settings.budget, settings.search.retries, runtime.hidden_paths)
        self._share, self._deadline, self._layer = settings.prompts_share, deadline, layer
        self._model_config = Router().select_model(settings.models, 0, Random(0))

    def request_measurement(self, prompt: str) -> Reply:
        if time.monotonic() > self._deadline:
            raise TimeLimitError
        return self.call_model(self._model_config, prompt, PURPOSE)

    def require_generation_budget(self, candidate_count: int) -> None:
        """Raise BudgetSpentError unless, at the mean cost so far, a generation can reach the end of its trial."""
        calls = candidate_count * CALLS_PER_CASE + CALLS_PER_TRIAL
        tokens, usd = self._branch_ledger.calls.get_mean_cost(PURPOSE)
        last_call_ceiling = self.get_model(self._model_config).ceiling("")
        price = None if last_call_ceiling.usd is None else last_call_ceiling.usd + calls * usd
        expected_usage = Usage(last_call_ceiling.tokens + math.ceil(calls * tokens), 0, price)
        if self._count_affordable_calls(expected_usage, False, is_priced=price is not None)[0] < 1:
            raise BudgetSpentError(
                f"The remaining budget (budget.prompts_share={self._share:g}) cannot pay for the {calls} model "
                "calls of one generation."
            )

    def _count_affordable_calls(
        self, ceiling: Usage, reserve_review_budget: bool, *, is_priced: bool, ignore_reserved: bool = False
    ) -> tuple[float, str]:
        model = self.get_model(self._model_config)
        usages = [
            Usage(call.cost.tokens, 0, call.cost.usd)
            if call.unconfirmed_prompt is None
            else model.ceiling(call.unconfirmed_prompt)
            for call in self._branch_ledger.calls.list_layer_costs(self._layer, PURPOSE)
        ]
        dollars = self._share * self._budget.usd - sum(usage.usd or 0 for usage in usages)
        tokens = self._share * self._budget.get_token_limit(is_priced) - sum(usage.tokens for usage in usages)
        calls = min(dollars / ceiling.usd if ceiling.usd else math.inf, tokens / ceiling.tokens)
        return min(
            super()._count_affordable_calls(
                ceiling, reserve_review_budget, is_priced=is_priced, ignore_reserved=ignore_reserved
            ),
            (calls, "the prompts (budget.prompts_share)"),
        )


@dataclass(frozen=True)
class CachedPromptResponder:
    """Answers one round of the judge's requests. Without a model callback, it uses recorded replies only."""

    branch: BranchLedger
    call_model: Callable[[str], Reply] | None = None
    concurrency: int = 1

    def __call__(self, questions: Sequence[Json]) -> list[Any]:
        prompts = [_build_prompt(question) for question in questions]
        unique_prompts = list(dict.fromkeys(prompts))
        with ThreadPoolExecutor(self.concurrency) as pool:
            replies = dict(zip(unique_prompts, pool.map(self._get_reply, unique_prompts), strict=True))
        return [
            _build_answer(replies[prompt], q["files"]) for prompt, q in zip(prompts, questions, strict=True)
        ]

    def _get_reply(self, prompt: str) -> Reply:
        """Reuse a recorded reply, so that nothing is paid for twice and identical prompts tie exactly."""
        if reply := restore_reply(self.branch.calls.find_reply(purpose=PURPOSE, prompt=prompt)):
            return reply
        if not self.call_model:
            raise GateFailedError("score", "the ledger has no reply to one of its prompts")
        return self.call_model(prompt)


def _build_prompt(question: Json) -> str:
    return prompts.frame_improvement_prompt(
        prompts.PromptContext(question["goal"], "minimize", [ENTRY_FILE], ["solve"], ["math"], 0.5),
        question["text"].encode(errors="replace").decode(),
        score=question["score"],
        feedback="",
        metrics={},
        inspirations=[],
        parent=question["files"],
        shown_files=question["files"],
    )


def _build_answer(reply: Reply, parent: dict[str, str]) -> Json:
    if reply.finish != "complete":
        return {"note": "", "error": f"the reply was {reply.finish}"}
    try:
        return {"note": extract_summary(reply.text), "files": apply_reply(reply.text, parent)}
    except EditError as error:
        return {"note": extract_summary(reply.text), "error": str(error)}
