"""Keeps concurrent model requests in flight, with no barrier at the end of a generation.

A proposal is a row in the ledger from the moment that it is requested. After a handover the predecessor
lives on until its calls are answered, and the successor finds their results there. A conversation with tools
is suspended after its current step instead, and the successor resumes it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from random import Random

from ....kernel.ledger import BranchLedger
from ....kernel.ledger.candidates import Candidate, Stage
from ....kernel.outcomes import Outcome, ResultCause, ScreeningResult
from ....kernel.stop_reasons import BudgetSpentError, TimeLimitError
from ...config.settings import SearchSettings
from ...llm.providers.base import PROVIDER_FAILED, ModelError, ModelRefusedError
from ..events import Notice
from ..protocols import EventSink, Proposer
from .agent.tool_lanes import ConversationSuspendedError
from .model import ProposalRequester
from .planner import ProposalRequest

LOOKAHEAD = 3  # for each further call allowed in flight, this many proposals may wait beyond one generation's
MAX_FAILED_ROUNDS, MIN_FAILURES_TO_STOP = 4, 5  # consecutive; a round is every call in flight
POLL_SECONDS = 0.01


class ProposalQueue(Proposer):
    def __init__(
        self,
        branch: BranchLedger,
        requester: ProposalRequester,
        search: SearchSettings,
        random_seed: int,
        deadline: float,
        events: EventSink,
    ) -> None:
        self._candidates, self._requester, self._events = branch.candidates, requester, events
        self._search, self._random_seed, self._deadline = search, random_seed, deadline
        self._lock = threading.Lock()
        self._capacity_changed, self._state_changed = (
            threading.Condition(self._lock),
            threading.Condition(self._lock),
        )
        self._ready: deque[Candidate] = deque()
        self._generation = self._allowed_count = self._policy_user_count = self._failure_count = 0
        self._budget_error: BudgetSpentError | None = None
        self._fatal_error: BaseException | None = None
        inherited_ids = {*self._candidates.list_unscreened(requester.layer)}
        # Open proposals have been requested, and not yet taken by a generation.
        self._in_flight_count = self._open_count = len(inherited_ids)
        self._request_count = branch.state.get_state().candidates + len(inherited_ids)
        threading.Thread(target=self._collect_inherited, args=(inherited_ids,), daemon=True).start()
        for _ in range(search.max_concurrent_calls):
            threading.Thread(target=self._run_worker, daemon=True).start()

    def propose_candidates(self, generation: int, screened: Sequence[Candidate]) -> Iterator[Candidate]:
        """Yield proposals as they arrive. There are fewer than the generation lacks once no more can come."""
        search = self._search
        missing_count = max(search.candidates - len(screened), 0)
        later_count = (search.generations - generation) * search.candidates
        lookahead_count = 0 if search.delay else self._get_lookahead_count()
        with self._lock:
            self._generation, self._allowed_count = (
                generation,
                missing_count + min(lookahead_count, later_count),
            )
            self._capacity_changed.notify_all()
        for _ in range(missing_count):
            with self._lock:
                self._state_changed.wait_for(
                    lambda: (
                        self._ready or self._fatal_error or (self._budget_error and not self._in_flight_count)
                    )
                )
                if self._fatal_error or not self._ready:
                    return
                candidate = self._ready.popleft()
                self._open_count, self._allowed_count = self._open_count - 1, self._allowed_count - 1
            yield candidate

    def raise_if_stopped(self, has_candidates: bool) -> None:
        if error := self._fatal_error or (None if has_candidates else self._budget_error):
            raise error

    def abort_requests(self, cause: BaseException) -> None:
        """Request no more proposals. Unless `cause` is a spent budget, start no repair or review either."""
        with self._lock:
            if isinstance(cause, BudgetSpentError):
                self._budget_error = self._budget_error or cause
            else:
                self._fatal_error = self._fatal_error or cause
                if agent := self._requester.agent:
                    agent.lanes.close()
                self._requester.gateway.stop_new_calls()
            self._state_changed.notify()

    def pause_requests(self) -> None:
        """Return once no request is using the search policy."""
        with self._lock:
            self._allowed_count = 0
            self._state_changed.wait_for(lambda: not self._policy_user_count)

    def drain_requests(self) -> None:
        self.pause_requests()
        if self._fatal_error and self._in_flight_count:
            self._events.emit_event(
                Notice("Stopping, once the calls in flight are answered. Ctrl-C gives them up.")
            )
        with self._lock:
            self._state_changed.wait_for(lambda: not self._in_flight_count)

    @contextmanager
    def acquire_call_slot(self) -> Iterator[None]:
        """Count a call that is no proposal towards `search.model_calls`. It gets the next free slot."""
        with self._lock:
            self._in_flight_count += 1
            self._state_changed.wait_for(lambda: self._in_flight_count <= self._search.max_concurrent_calls)
        try:
            yield
        finally:
            with self._lock:
                self._in_flight_count -= 1
                self._capacity_changed.notify()

    def _get_lookahead_count(self) -> int:
        """A conversation costs too much to start from an outdated parent, unless `model_calls` asks for that."""
        call_count = self._search.max_concurrent_calls
        if self._requester.author is self._requester.agent:
            return max(call_count - self._search.candidates, 0)
        return LOOKAHEAD * (call_count - 1)

    def _run_worker(self) -> None:
        while True:
            with self._lock:
                self._capacity_changed.wait_for(self._has_capacity)
                self._in_flight_count, self._open_count = self._in_flight_count + 1, self._open_count + 1
                self._policy_user_count, self._request_count = (
                    self._policy_user_count + 1,
                    self._request_count + 1,
                )
                rng = Random(f"{self._random_seed} {self._request_count}")
            self._run_request(partial(self._request_proposal, rng))

    def _run_request(self, obtain_candidate: Callable[[], Candidate]) -> None:
        candidate = None
        try:
            candidate = obtain_candidate()
        except ConversationSuspendedError:
            pass
        except BaseException as error:  # noqa: BLE001  (`raise_if_stopped` raises it in the controller's thread)
            self.abort_requests(error)
        self._finish_request(candidate)

    def _has_capacity(self) -> bool:
        return (
            not (self._budget_error or self._fatal_error)
            and self._open_count < self._allowed_count
            and self._in_flight_count < self._search.max_concurrent_calls
        )

    def _request_proposal(self, rng: Random) -> Candidate:
        try:
            if time.monotonic() > self._deadline:
                raise TimeLimitError
            request = self._requester.begin_request(self._generation, rng)
        finally:
            with self._lock:
                self._policy_user_count -= 1
                self._state_changed.notify()
        return self._complete_proposal(request, self._requester.send_request)

    def _resume_conversation(self, candidate_id: int) -> Candidate:
        agent = self._requester.agent
        assert agent
        request = agent.build_resume_request(self._candidates.get_candidate(candidate_id))
        return self._complete_proposal(request, agent.obtain_files)

    def _complete_proposal(
        self, request: ProposalRequest, send_request: Callable[[ProposalRequest], None]
    ) -> Candidate:
        candidate = request.candidate
        try:
            send_request(request)
            self._failure_count = 0 if request.model else self._failure_count
        except (BudgetSpentError, ModelRefusedError, ConversationSuspendedError) as error:
            if not candidate.screening:
                self._requester.abandon_request(candidate.id)
                raise
            self.abort_requests(error)  # only its repair was refused
        except ModelError as error:
            reason = f"{PROVIDER_FAILED}{error}"
            candidate.screening = ScreeningResult(
                Outcome.GENERATION_FAILED, reason, cause=ResultCause.PROVIDER_ERROR
            )
            self._failure_count += 1
            if self._failure_count >= max(
                MAX_FAILED_ROUNDS * self._search.max_concurrent_calls, MIN_FAILURES_TO_STOP
            ):
                self.abort_requests(error)
        self._candidates.save_proposal(candidate, request.parent_files)
        return candidate

    def _collect_inherited(self, candidate_ids: set[int]) -> None:
        """Enqueue what an earlier process requested, as each reply reaches the ledger, and resume its conversations."""
        try:
            while candidate_ids:
                stages = self._candidates.list_unscreened(self._requester.layer)
                for candidate_id in sorted(candidate_ids):
                    if stages.get(candidate_id) is Stage.SUSPENDED:
                        if self._candidates.claim_suspended_candidate(candidate_id):
                            resume = partial(self._resume_conversation, candidate_id)
                            threading.Thread(target=self._run_request, args=(resume,), daemon=True).start()
                            candidate_ids.remove(candidate_id)
                    elif stages.get(candidate_id) is not Stage.ASKED:
                        self._finish_request(self._candidates.find_candidate(candidate_id))
                        candidate_ids.remove(candidate_id)
                time.sleep(POLL_SECONDS)
        except BaseException as error:  # noqa: BLE001  (as above)
            self.abort_requests(error)
            for _ in candidate_ids:
                self._finish_request(None)

    def _finish_request(self, candidate: Candidate | None) -> None:
        with self._lock:
            self._in_flight_count -= 1
            if candidate:
                self._ready.append(candidate)
            else:
                self._open_count -= 1
            self._state_changed.notify()
            self._capacity_changed.notify()
