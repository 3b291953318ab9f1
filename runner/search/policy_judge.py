"""The judge of a search policy: it measures the progress of a fixed-budget search under that policy.

This module executes proposed programs, so it must only be called inside a container.
"""

from __future__ import annotations

import math
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from random import Random
from statistics import fmean
from typing import Any

from .decisions import IslandState, ParentSummaries, PolicyDecision, list_optional_calls, parse_decision
from .island import Files, Program
from .loop import History, PolicyFunction, ScoreFunction, SearchLoop
from .problems import TRAINING_PROBLEMS, Problem, knapsack
from .racing import Racer

GENERATIONS, CANDIDATES_PER_GENERATION = 8, 12
CANDIDATES_PER_CALL = 4  # a call of the policy costs more than scoring a program
MAX_HISTORY_LENGTH = 40
UNSEEN_CASE_COUNT = 8
EVALUATIONS_PER_STEP = 24  # where cases are generated, progress is measured in evaluations
PROGRAM_TIMEOUT_SECONDS = 0.5  # of CPU time
ENTRY_FILE = "solution.py"


def evaluate(candidate: Any, case: Any) -> dict[str, Any]:
    """Score the fraction of each problem's loss that the search removes, averaged over the search."""
    rng = Random(case.seed)
    create_policy = partial(PolicyCaller, candidate, MAX_HISTORY_LENGTH, CANDIDATES_PER_CALL)
    curves = [
        track_progress(make_problem(rng), create_policy(), CANDIDATES_PER_GENERATION, rng.getrandbits(64))
        for make_problem in TRAINING_PROBLEMS
    ]
    curves.append(track_unseen_progress(knapsack, create_policy(), rng.getrandbits(64)))
    scores = [fmean(islice(curve, GENERATIONS)) for curve in curves]
    return {"score": fmean(scores), "scores": scores}


class PolicyCaller:
    """A `PolicyFunction` for one search. A decision serves `reuse_count` candidates of one island and generation."""

    def __init__(self, policy: Any, history_length: int, reuse_count: int = 1) -> None:
        self._get_strategy = policy.get_strategy
        functions = {name: getattr(policy, name, None) for name in list_optional_calls([], {})}
        self._optional_functions = {
            name: function for name, function in functions.items() if function is not None
        }
        self._history_length, self._reuse_count = history_length, reuse_count
        self._use_counts = Counter[tuple[int, int]]()
        self._decisions: dict[int, PolicyDecision] = {}

    def __call__(
        self, generation: int, history: History, parents: ParentSummaries, state: IslandState
    ) -> PolicyDecision:
        island = state["is_exploring"]
        if self._use_counts[generation, island] % self._reuse_count == 0:
            arguments = list_optional_calls(parents, state)
            results = {"get_strategy": self._get_strategy(generation, history[-self._history_length :])}
            results |= {
                name: function(arguments[name]) for name, function in self._optional_functions.items()
            }
            self._decisions[island] = parse_decision(results, len(parents))
        self._use_counts[generation, island] += 1
        return self._decisions[island]


def track_progress(
    problem: Problem, decide: PolicyFunction, candidate_count: int, random_seed: int, **loop_options: Any
) -> Iterator[float]:
    """Yield the fraction of the initial program's loss that is removed after each generation."""
    files = {ENTRY_FILE: problem.initial_program}
    search = SearchLoop(
        files, [_create_scorer(problem)], decide, candidate_count, random_seed, **loop_options
    )
    return (champion.score for champion in search.run_generations())


def track_unseen_progress(
    make_problem: Callable[[Random], Problem], decide: PolicyFunction, random_seed: int
) -> Iterator[float]:
    """Treat each draw of `make_problem` as one case, so that races matter, and charge for every evaluation.

    Yield the champion's score on unseen cases after each EVALUATIONS_PER_STEP evaluations.
    """
    evaluation_count = 0

    @cache
    def get_scorer(label: str) -> ScoreFunction:
        return _create_scorer(make_problem(Random(f"{random_seed} {label}")))

    def score_charged(label: str, files: Files) -> float | None:
        nonlocal evaluation_count
        evaluation_count += 1
        return get_scorer(label)(files)

    def score_fresh_case(program: Program, leader_id: int, index: int) -> float | None:
        return score_charged(f"fresh {leader_id} {index}", program.files)

    @cache
    def score_unseen(source: str) -> float:
        scorers = [get_scorer(f"unseen {index}") for index in range(UNSEEN_CASE_COUNT)]
        return fmean(score_case({ENTRY_FILE: source}) or 0.0 for score_case in scorers)

    source, step_count = make_problem(Random(0)).initial_program, 0
    search = SearchLoop(
        {ENTRY_FILE: source},
        [partial(score_charged, "public")],
        decide,
        CANDIDATES_PER_GENERATION,
        random_seed,
        racer=Racer(score_fresh_case),
    )
    for champion in search.run_generations():
        while evaluation_count > (step_count + 1) * EVALUATIONS_PER_STEP:  # before this generation had ended
            step_count += 1
            yield score_unseen(source)
        source = champion.files[ENTRY_FILE]


def _create_scorer(problem: Problem) -> ScoreFunction:
    initial_loss = _compute_loss(problem, problem.initial_program) or 1.0

    def score_program(files: Files) -> float | None:
        loss = _compute_loss(problem, files[ENTRY_FILE])
        return None if loss is None else 1 - loss / initial_loss

    return score_program


def _compute_loss(problem: Problem, source: str) -> float | None:
    """Run a program on `problem`. Return its loss, or None on an error, a timeout or a non-finite loss."""
    namespace: dict[str, Any] = {}
    signal.signal(signal.SIGVTALRM, _raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, PROGRAM_TIMEOUT_SECONDS)
    try:
        exec(source, namespace)
        loss = float(problem.loss(namespace["solve"]))
    except Exception:  # noqa: BLE001 - a proposed program may fail in any way
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return loss if math.isfinite(loss) else None


def _raise_timeout(*_: object) -> None:
    raise TimeoutError
