"""The gateway for all model calls: it reserves budget, sends the request and records the result.

Each attempt, including retries, is a row in `calls`, and its maximum usage is reserved on disk before it is
sent. The budget is therefore enforced with any number of concurrent calls and processes, and after a power
failure. The branch's `usd` and `tokens` are confirmed spending. `held_usd` and `held_tokens` are upper bounds
on the rest.
"""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from ...kernel.ledger import BranchLedger
from ...kernel.ledger.calls import CallResult, Cost, StoredReply
from ...kernel.ledger.conversations import ConversationRepository
from ...kernel.stop_reasons import BudgetSpentError
from ..config.model_config import ModelConfig
from ..config.settings import Budget
from .providers.base import NOT_BILLED, Finish, Model, ModelError, ModelRefusedError, Reply, Usage
from .providers.connect import CODING_AGENTS, create_model, is_remote_model
from .providers.retries import build_retry_policy

COST_REPORTING_AGENTS = ("claude-code", "opencode")
MAX_REVIEW_RESERVE_FRACTION = 0.2
BUDGET_WARNING_CEILINGS = 2


class ModelRequest(Protocol):
    """The content of one call. The gateway selects the model, since it may reduce `max_tokens`."""

    @property
    def prompt(self) -> str:
        """The text that the ledger records."""

    @property
    def step_number(self) -> int | None:
        """The call's number in its conversation, or None for a single prompt."""

    def compute_ceiling(self, model: Model) -> Usage: ...

    def send_to_model(self, model: Model) -> Reply: ...

    def encode_message(self, reply: Reply) -> str | None:
        """Return what a conversation must record of `reply` besides its text."""


class _PromptRequest(NamedTuple):
    prompt: str
    temperature: float | None
    step_number: None = None

    def compute_ceiling(self, model: Model) -> Usage:
        return model.ceiling(self.prompt)

    def send_to_model(self, model: Model) -> Reply:
        return model.ask(self.prompt, self.temperature)

    def encode_message(self, reply: Reply) -> None:
        return None


class _Reservation(NamedTuple):
    call_id: int
    model: Model
    amount: Usage


class ModelGateway:
    min_reply_tokens: float = 256  # the lower bound when `max_tokens` is reduced to fit the budget

    def __init__(
        self, branch_ledger: BranchLedger, budget: Budget, retries: int, hidden: Sequence[Path]
    ) -> None:
        self._branch_ledger, self._budget, self._hidden_paths = branch_ledger, budget, hidden
        self._retry = build_retry_policy(retries)
        self._models: dict[ModelConfig, Model] = {}
        self._models_lock = threading.Lock()
        self._is_stopped = False

    def call_model(
        self,
        config: ModelConfig,
        prompt: str,
        purpose: str,
        candidate_id: int | None = None,
        *,
        temperature: float | None = None,
        reserve_review_budget: bool = False,
    ) -> Reply:
        """Call the model with one prompt."""
        request = _PromptRequest(prompt, temperature)
        return self.submit_request(config, request, purpose, candidate_id, reserve_review_budget)

    def submit_request(
        self,
        config: ModelConfig,
        request: ModelRequest,
        purpose: str,
        candidate_id: int | None,
        reserve_review_budget: bool,
    ) -> Reply:
        """Send `request`, with retries.

        With `reserve_review_budget`, enough budget must remain for one more call, which reviews the proposal.
        """
        errors: list[ModelError] = []

        def run_attempt() -> Reply:
            try:
                reservation = self._reserve_budget(
                    config, request, purpose, candidate_id, reserve_review_budget
                )
                return self._send_request(reservation, request)
            except ModelError as error:
                errors.append(error)
                raise

        try:
            return self._retry(run_attempt)
        except BudgetSpentError:
            if errors:  # a retry could not be reserved, so the call ends with the provider's error
                raise errors[-1] from None
            raise

    @property
    def conversations(self) -> ConversationRepository:
        return self._branch_ledger.conversations

    def find_reply(
        self, *, candidate_id: int | None = None, purpose: str | None = None, prompt: str | None = None
    ) -> Reply | None:
        """Return the latest reply that is already paid for, and that matches every argument given."""
        return restore_reply(
            self._branch_ledger.calls.find_reply(candidate_id=candidate_id, purpose=purpose, prompt=prompt)
        )

    def _send_request(self, reservation: _Reservation, request: ModelRequest) -> Reply:
        start_time = time.monotonic()
        try:
            reply = request.send_to_model(reservation.model)
        except ModelError as error:
            usage = error.usage or (NOT_BILLED if isinstance(error, ModelRefusedError) else None)
            self._record_result(reservation, None, usage, bool(usage), start_time)
            raise
        # An estimate can miss hidden reasoning tokens. It is final only where it costs nothing.
        is_confirmed = not (reply.is_usage_estimated and reservation.amount.usd)
        stored_reply = StoredReply(reply.text, reply.finish, reply.version, request.encode_message(reply))
        self._record_result(reservation, stored_reply, reply.usage, is_confirmed, start_time)
        return reply

    def _record_result(
        self,
        reservation: _Reservation,
        reply: StoredReply | None,
        usage: Usage | None,
        is_confirmed: bool,
        start_time: float,
    ) -> None:
        """Add `usage` to the totals. Unless `is_confirmed`, the unused amount stays reserved."""
        reserved, spent = reservation.amount, usage or NOT_BILLED
        released = Cost(reserved.tokens, reserved.usd)
        if not is_confirmed:
            released = Cost(min(reserved.tokens, spent.tokens), min(reserved.usd or 0, spent.usd or 0))
        stated_usage = (usage.input_tokens, usage.output_tokens, usage.usd) if usage else None
        result = CallResult(time.monotonic() - start_time, reply, stated_usage)
        self._branch_ledger.calls.finish_call(reservation.call_id, result, released)

    def count_affordable_prompts(self, config: ModelConfig, prompt: str) -> float:
        """Return how often the remaining budget can pay for `prompt` at its ceiling, leaving out the replies."""
        model = self.get_model(config)
        usage = _subtract_reply_ceiling(model, model.ceiling(prompt))
        return self._count_affordable_calls(usage, False, is_priced=usage.usd is not None)[0]

    def is_budget_nearly_spent(
        self, config: ModelConfig, request: ModelRequest, reserve_review_budget: bool
    ) -> bool:
        """Return whether the budget covers only a few more calls like `request`.

        A prompt's ceiling is about four times its real size, so a margin of one ceiling is a few calls.
        """
        model = self.get_model(config)
        ceiling = request.compute_ceiling(model)
        is_priced = ceiling.usd is not None
        if config.name.partition("/")[0] in CODING_AGENTS:  # its reply ceiling cannot be reduced
            amount = ceiling if is_priced else self._add_max_stated_cost(model, ceiling)
        else:
            amount = _subtract_reply_ceiling(model, ceiling)
        # Calls in flight release most of their reservations.
        ignore_reserved = bool(self._branch_ledger.calls.count_in_flight())
        affordable_count, _ = self._count_affordable_calls(
            amount, reserve_review_budget, is_priced=is_priced, ignore_reserved=ignore_reserved
        )
        return affordable_count < BUDGET_WARNING_CEILINGS

    def stop_new_calls(self) -> None:
        """Reject new calls. Calls in flight are still recorded."""
        self._is_stopped = True

    def get_model(self, config: ModelConfig) -> Model:
        with self._models_lock:
            if config not in self._models:
                # The gateway retries, with one reservation per attempt.
                model = create_model(config, 0, self._hidden_paths)
                if not self._budget.tokens and model.ceiling("").usd is None and is_remote_model(config):
                    raise ModelRefusedError(
                        f"The price of {config.name} is unknown, so budget.usd cannot limit its cost. In "
                        "ratchet.yaml, give the model `price: {input: ..., output: ...}` in US dollars per "
                        "million tokens, or set budget.tokens."
                    )
                self._models[config] = model
            return self._models[config]

    def _reserve_budget(
        self,
        config: ModelConfig,
        request: ModelRequest,
        purpose: str,
        candidate_id: int | None,
        reserve_review_budget: bool,
    ) -> _Reservation:
        ledger, calls, model = self._branch_ledger.ledger, self._branch_ledger.calls, self.get_model(config)
        while True:
            if self._is_stopped:
                raise BudgetSpentError("the run is stopping")
            ceiling = request.compute_ceiling(model)
            with ledger.transaction():
                amount = ceiling if ceiling.usd is not None else self._add_max_stated_cost(model, ceiling)
                affordable_count, limit_description = self._count_affordable_calls(
                    amount, reserve_review_budget, is_priced=ceiling.usd is not None
                )
                if affordable_count >= 1 and not self._awaits_first_cost(config, amount):
                    reserved = Cost(amount.tokens, amount.usd)
                    call_id = calls.begin_call(
                        purpose, candidate_id, model.name, request.prompt, reserved, request.step_number
                    )
                    break
                in_flight_count = calls.count_in_flight()
            if in_flight_count:  # they will probably use less than their reservations
                time.sleep(0.02)
                continue
            # The remaining budget may still cover a shorter reply.
            reduced_max_tokens = min(
                ceiling.output_tokens * 3 // 4, (config.max_tokens or ceiling.output_tokens) * 3 // 4
            )
            spent_error = BudgetSpentError(
                f"the budget of {limit_description} is spent{self._describe_unconfirmed_calls()}"
            )
            if reduced_max_tokens < max(self.min_reply_tokens, self._get_mean_reply_tokens(model, purpose)):
                raise spent_error
            config = config.model_copy(update={"max_tokens": reduced_max_tokens})
            try:
                model = self.get_model(config)
            except ModelRefusedError:  # a coding agent takes no max_tokens
                raise spent_error from None
        return _Reservation(call_id, model, amount)

    def _awaits_first_cost(self, config: ModelConfig, amount: Usage) -> bool:
        """Return whether to wait for a call in flight.

        A coding agent's cost is unknown until it reports one, so its calls are serialized until its first
        reply.
        """
        calls = self._branch_ledger.calls
        if amount.usd is not None or config.name.partition("/")[0] not in COST_REPORTING_AGENTS:
            return False
        return bool(calls.count_in_flight()) and calls.find_max_recent_cost(config.name) is None

    def _add_max_stated_cost(self, model: Model, ceiling: Usage) -> Usage:
        """Price the ceiling of an unpriced model at the highest cost that its recent calls stated, if any did."""
        usd = self._branch_ledger.calls.find_max_recent_cost(model.name)
        return replace(ceiling, usd=usd or None)

    def _get_mean_reply_tokens(self, model: Model, purpose: str) -> float:
        """Return the mean length of recent replies.

        A lower `max_tokens` would probably truncate the reply.
        """
        return self._branch_ledger.calls.get_mean_recent_output_tokens(model.name, purpose)

    def _describe_unconfirmed_calls(self) -> str:
        call_count = self._branch_ledger.calls.count_unconfirmed()
        text = f", counting the most that {call_count} calls, failed or lost in flight, can have cost"
        return text if call_count else ""

    def _count_affordable_calls(
        self, ceiling: Usage, reserve_review_budget: bool, *, is_priced: bool, ignore_reserved: bool = False
    ) -> tuple[float, str]:
        """Return how many calls of size `ceiling` the tightest limit still allows, and its description."""
        totals, budget = self._branch_ledger.state.get_state(), self._budget
        token_limit = budget.get_token_limit(is_priced)
        held_usd, held_tokens = (0, 0) if ignore_reserved else (totals.held_usd, totals.held_tokens)
        limits = [
            (budget.usd, totals.usd + held_usd, ceiling.usd, f"${budget.usd:g} (budget.usd)"),
            (
                token_limit,
                totals.tokens + held_tokens,
                ceiling.tokens,
                f"{token_limit:,} tokens (budget.tokens)",
            ),
        ]
        call_counts = [
            (
                (limit - used - reserve_review_budget * min(required, MAX_REVIEW_RESERVE_FRACTION * limit))
                / required,
                description,
            )
            for limit, used, required, description in limits
            if required
        ]
        return min(call_counts, default=(math.inf, ""))


def _subtract_reply_ceiling(model: Model, ceiling: Usage) -> Usage:
    reply_ceiling = model.ceiling("")
    usd = ceiling.usd and ceiling.usd - (reply_ceiling.usd or 0)
    return Usage(ceiling.tokens - reply_ceiling.tokens, 0, usd)


def restore_reply(stored: StoredReply | None) -> Reply | None:
    """Return a stored reply, with no usage, since that was counted when it was received."""
    return Reply(stored.text, cast(Finish, stored.finish), stored.version, Usage()) if stored else None
