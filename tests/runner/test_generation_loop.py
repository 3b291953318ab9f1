"""The generation loop with a real ledger, scheduler and screener, and stubs in place of the sandbox and git."""

from types import SimpleNamespace

import pytest

from ratchet.kernel.errors import UsageError
from ratchet.kernel.evaluation import approval
from ratchet.kernel.evaluation.approval import Approval, Rejection
from ratchet.kernel.ledger import Ledger
from ratchet.kernel.ledger.candidates import Candidate, EvaluationContext
from ratchet.kernel.outcomes import Outcome, ScreeningResult
from ratchet.kernel.stop_reasons import BudgetSpentError, Stop, StopReason, TimeLimitError
from ratchet.runner.evolution.events import GenerationEnded, Notice
from ratchet.runner.evolution.layer_providers import ConditionalLayerProvider, PaidLayerProvider
from ratchet.runner.evolution.loop import GenerationLoop
from ratchet.runner.evolution.protocols import Layer, Proposer
from ratchet.runner.evolution.recorder import GenerationRecorder
from ratchet.runner.evolution.scheduler import LayerProvider, Scheduler, SelfImprovementBudget
from ratchet.runner.evolution.screener import Screener


class StubLayer(Proposer):
    """Implements every part of a layer. Its attributes script the results."""

    def __init__(self, branch, name):
        self.branch, self.name = branch, name
        self.champion, self.history, self.calls = Candidate(name, files={"a.py": "0"}), [], []
        self.wins_trial = self.is_vetoed = self.fails_gates = False
        self.screening_error = self.champion_error = None

    def build_layer(self):
        return Layer(self.name, self, self, self, self)

    def propose_candidates(self, generation, screened):
        candidate = Candidate(self.name, files={"a.py": str(generation)})
        self.branch.candidates.save_proposal(candidate, {})
        yield candidate

    def pause_requests(self):
        self.calls.append("pause")

    def screen_candidate(self, candidate, generation):
        if self.screening_error:
            raise self.screening_error
        outcome = Outcome.VERIFICATION_FAILED if self.fails_gates else Outcome.REJECTED
        candidate.screening = ScreeningResult(outcome, gates={"syntax": "passed"})
        self.branch.candidates.save_screening_result(candidate, generation, EvaluationContext("", ""))

    def verify_champion(self):
        if self.champion_error:
            raise self.champion_error

    def select_challenger(self, generation, candidates):
        return candidates[0]

    def review_challenger(self, generation, challenger):
        return Rejection(challenger, Outcome.REJECTED, "vetoed", is_denied=True) if self.is_vetoed else None

    def decide_challenge(self, generation, challenger):
        self.calls.append("trial")
        if self.wins_trial:
            return Approval(generation, challenger, self.champion.files, approval._ISSUER)
        return Rejection(challenger, Outcome.REJECTED, "lost")

    def add_results(self, generation, candidates, denied):
        self.calls.append("denied" if denied else "added")

    def append_history(self, generation):
        self.history.append(generation.number)


class Harness:
    def __init__(self, ledger):
        self.branch = ledger.open_branch("evolve/test")
        self.branch.state.set_champion_commit("commit")
        self.primary, self.secondary = StubLayer(self.branch, "primary"), StubLayer(self.branch, "secondary")
        self.events, self.approvals = [], []

    def emit_event(self, event):
        self.events.append(event)

    def get_stop(self):
        return Stop(StopReason.LAST_GENERATION, "") if len(self.get_reasons()) == 3 else None

    def deploy_candidate(self, layer, approval):
        self.approvals.append(approval)
        return True

    def get_reasons(self):
        return [record.reason for record in self.branch.generations.list_finished()]

    def run_loop(self, *providers):
        providers = [*providers, LayerProvider("primary", self.primary.build_layer)]
        promoter = SimpleNamespace(
            complete_pending_deployment=lambda: None, deploy_candidate=self.deploy_candidate
        )
        scheduler, recorder = (
            Scheduler(self.branch, providers, lambda _: None),
            GenerationRecorder(self.branch, 1),
        )
        loop = GenerationLoop(self, scheduler, recorder, Screener(self.branch, 2, self), promoter, self)
        return loop.run_generations().reason

    def create_paid_provider(self):
        return PaidLayerProvider(
            "secondary", self.secondary.build_layer, lambda: True, self, lambda: None, False
        )


@pytest.fixture
def harness(tmp_path):
    with Ledger(tmp_path) as ledger:
        yield Harness(ledger)


def test_loop_records_and_reports_each_lost_trial(harness):
    assert harness.run_loop() is StopReason.LAST_GENERATION
    assert (harness.get_reasons(), harness.primary.history, harness.approvals) == (
        ["lost"] * 3,
        [1, 2, 3],
        [],
    )
    assert [event.generation for event in harness.events if isinstance(event, GenerationEnded)] == [1, 2, 3]


def test_loop_hands_over_with_generation_open_after_approval(harness):
    harness.primary.wins_trial = True
    assert harness.run_loop() is StopReason.HANDED_OVER
    assert (len(harness.approvals), harness.branch.generations.find_open_generation().number) == (1, 1)


def test_loop_runs_no_trial_after_veto(harness):
    harness.primary.wins_trial = harness.primary.is_vetoed = True
    harness.run_loop()
    assert (harness.get_reasons(), harness.primary.calls) == (["vetoed"] * 3, ["denied"] * 3)


def test_loop_stops_with_generation_open_when_budget_is_spent(harness):
    harness.primary.screening_error = BudgetSpentError("spent")
    assert harness.run_loop() is StopReason.BUDGET_SPENT
    assert harness.branch.generations.find_open_generation().number == 1


def test_loop_continues_with_primary_layer_when_secondary_budget_is_spent(harness):
    harness.secondary.screening_error = BudgetSpentError("spent")
    harness.run_loop(harness.create_paid_provider())
    assert harness.get_reasons() == ["secondary cannot be measured: spent", "lost", "lost"]


def test_loop_stops_when_time_runs_out_in_secondary_layer(harness):
    harness.secondary.screening_error = TimeLimitError()
    assert harness.run_loop(harness.create_paid_provider()) is StopReason.TIME_LIMIT


def test_loop_finishes_open_generation_of_missing_layer(harness):
    harness.branch.generations.begin_generation("removed", "commit", 1, 1)
    harness.run_loop()
    assert "no removed layer" in harness.get_reasons()[0]


def test_scheduler_pauses_primary_layer_and_charges_time_during_secondary_generation(harness):
    is_due_sequence = iter([False, True, False])
    harness.run_loop(
        ConditionalLayerProvider(
            "secondary", harness.secondary.build_layer, is_due_sequence.__next__, harness
        )
    )
    assert (harness.primary.history, harness.secondary.history) == ([1, 3], [2])
    assert "pause" in harness.primary.calls
    assert harness.branch.state.get_state().policy_seconds > 0


@pytest.mark.parametrize(
    ("outcomes", "expected_seconds"),
    [([], 200), (["rejected"], 800), (["rejected"] * 2, 2400), (["rejected", "deployed"], 600)],
)
def test_self_improvement_budget_backs_off_until_promotion(harness, monkeypatch, outcomes, expected_seconds):
    branch = harness.branch
    budget = SelfImprovementBudget(branch, 100, "policy")
    for layer, outcome in [*(("policy", outcome) for outcome in outcomes), ("solution", "deployed")]:
        generation = branch.generations.begin_generation(layer, "commit", 1, 1)
        branch.generations.finish_generation(generation, Outcome(outcome), "")
    state = SimpleNamespace(policy_seconds=20.0 * len(outcomes), seconds=expected_seconds - 1)
    monkeypatch.setattr(branch.state, "get_state", lambda: state)
    assert not budget.has_time(backs_off=True)
    state.seconds += 2
    assert budget.has_time(backs_off=True)


def test_scheduler_skips_unbuildable_layer_and_emits_one_notice(harness):
    def build_layer():
        raise UsageError("It is broken.")

    harness.run_loop(ConditionalLayerProvider("secondary", build_layer, lambda: True, harness))
    notices = [event.text for event in harness.events if isinstance(event, Notice)]
    assert (notices, harness.primary.history) == (
        ["The secondary will not be evolved. It is broken."],
        [1, 2, 3],
    )


def test_screener_resets_failures_when_champion_fails_too(harness):
    harness.primary.fails_gates, harness.primary.champion_error = True, UsageError("the judge is broken")
    with pytest.raises(UsageError, match="broken"):
        harness.run_loop()
    assert (harness.branch.candidates.list_generation(1), harness.branch.state.get_state().candidates) == (
        [],
        0,
    )
