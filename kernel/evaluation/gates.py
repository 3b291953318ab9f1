"""The gates and the public score, which a candidate must pass before it can become a challenger."""

import json
import math
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import Any, Protocol

from ...sandbox.docker.lane import REFERENCE_SIDE, Lane, Request
from ...sandbox.docker.worktree import Files
from ..experiment import python_modules
from ..experiment.cases import Case
from ..experiment.module_shadowing import ModuleShadowingCheck
from ..experiment.task import Task
from ..experiment.write_boundary import BoundaryError
from ..file_trees import hash_files, hash_text
from ..outcomes import PROJECT_TESTS, CaseResult, Outcome, ScreeningResult, create_gate_statuses
from .project_tests.baseline import NO_GATE_WARNING, Exclusion, SuiteSummary, format_exclusions
from .project_tests.cross_check import CrossCheck
from .project_tests.suite import CONFIRMATION_RUNS, ProjectSuite
from .static_gates import GateFailedError as GateFailedError
from .static_gates import StaticGateRun

FINGERPRINT_CACHE_SIZE = 2000


class Pruner(Protocol):
    """Uses earlier search results to skip duplicates and to stop evaluating poor candidates early."""

    def find_duplicate(self, fingerprint: str) -> ScreeningResult | None: ...

    def should_prune(self, first_scores: Sequence[float]) -> bool: ...

    def would_enter_archive(self, result: ScreeningResult) -> bool: ...


@dataclass
class Baseline:
    """The initial program's signatures, tests and item count, which every candidate must match.

    The first gate run sets them.
    """

    signatures: dict[str, str] | None = None
    tests: dict[str, str] | None = None
    mean_item_count: float | None = None  # the mean length of a case's "scores"
    random_sources: frozenset[str] = frozenset()  # the values of `RandomSource` that the judge reads

    @property
    def pairs_per_case(self) -> int:
        return math.ceil(self.mean_item_count or 1)


@dataclass
class Gates:
    task: Task
    baseline: Baseline = field(default_factory=Baseline)
    # (path, text) -> fingerprint, for files that passed the syntax and policy gates.
    fingerprints: dict[tuple[str, str], str] = field(default_factory=dict)
    # Responds to the requests that a judge sends to the host.
    respond_to_judge: Callable[[Sequence[Any]], list[Any]] | None = None
    project_suite: ProjectSuite | None = None
    reference: Files | None = None  # the program that `case.reference` calls, if the judge uses it

    @cached_property
    def cross_check(self) -> CrossCheck | None:
        return CrossCheck(self.project_suite, self.task.acceptance) if self.project_suite else None

    @cached_property
    def shadowing_check(self) -> ModuleShadowingCheck:
        return ModuleShadowingCheck(self.task)

    @property
    def evaluation_fingerprint(self) -> str:
        """The evaluation fingerprint: a hash of the judge, the image, the cases, the contract and the reference.

        Results are comparable only if it is equal.
        """
        contract = json.dumps(self.baseline.signatures) + (
            hash_files(self.reference) if self.reference else ""
        )
        return self.task.evaluation_fingerprint + hash_text(contract)[:4]

    def get_suite_summary(self) -> SuiteSummary:
        """Return the enforced project tests, and every test that no gate enforces."""
        summary = self.project_suite.get_summary() if self.project_suite else SuiteSummary()
        excused = [
            Exclusion(test, "fails through the proxy, and excused.txt names it")
            for test, status in (self.baseline.tests or {}).items()
            if status == "excused" and test.partition("::")[0] not in self.task.project_test_files
        ]
        return SuiteSummary(summary.enforced, [*summary.excluded, *excused])

    def get_test_warnings(self, limit: int | None = None) -> list[str]:
        """Return sentences that name each excluded test with its reason, and say if no test is enforced.

        Call it after the champion has passed the gates. `limit` caps the reasons and the tests for each.
        """
        summary = self.get_suite_summary()
        tests = self.baseline.tests
        has_gate = summary.enforced or (self.task.acceptance if tests is None else "passed" in tests.values())
        warnings = [] if has_gate or not self.task.expects_tests else [NO_GATE_WARNING]
        return warnings + format_exclusions(summary.excluded, limit)

    def verify_candidate(
        self, lane: Lane, files: Files, *, score: bool = True, side: int = 0
    ) -> ScreeningResult:
        """Run every gate in order. A trial passes `score=False`, which replaces scoring with the cross-check."""
        gate_run = GateRun(self, lane, files, side)

        def run_steps() -> None:
            gate_run.run_static_checks({})
            gate_run.check_contract()
            lane.stop_jobs()
            gate_run.run_acceptance_tests()
            gate_run.run_project_tests(CONFIRMATION_RUNS)
            if score:
                gate_run.score_public_cases(lambda _: False)
            elif self.cross_check:
                gate_run.run_cross_check(self.cross_check)

        return gate_run.run_gates(run_steps)

    def screen_candidate(self, lane: Lane, files: Files, pruner: Pruner) -> ScreeningResult:
        """Like `verify_candidate`, but run the tests last, and only for a candidate that would enter the archive."""
        gate_run = GateRun(self, lane, files, 0)

        def run_steps() -> None:
            if len(self.fingerprints) > FINGERPRINT_CACHE_SIZE + len(files):
                self.fingerprints = {}
            if duplicate_result := pruner.find_duplicate(gate_run.run_static_checks(self.fingerprints)):
                gate_run.result = duplicate_result
                return
            gate_run.check_contract()
            if gate_run.score_public_cases(pruner.should_prune) is not None and pruner.would_enter_archive(
                gate_run.result
            ):
                gate_run.run_acceptance_tests()
                gate_run.run_project_tests(confirmation_runs=1)

        return gate_run.run_gates(run_steps)


class GateRun(StaticGateRun):
    """Evaluates one candidate in one lane on every gate, and scores it."""

    def __init__(self, gates: Gates, lane: Lane, files: Files, side: int) -> None:
        super().__init__(gates.task, lane, files, side)
        self.task, self.baseline, self.shadowing_check = gates.task, gates.baseline, gates.shadowing_check
        self._respond_to_judge = gates.respond_to_judge
        self._suite, self._reference = gates.project_suite, gates.reference
        self.result = ScreeningResult(gates=create_gate_statuses(self._suite is not None))
        self._cases = self.task.cases.get_public_cases()
        self._is_loaded = False
        self._candidate_modules = sorted(
            self.task.layout.get_top_level_names(files) | {*self.task.proxied_modules}
        )

    def check_contract(self) -> None:
        if not self.task.layout.entry:
            self.result.gates["contract"] = "none"
            return
        expected_signatures = self.baseline.signatures
        names = self.task.experiment.contract if expected_signatures is None else list(expected_signatures)
        self._load_candidate("contract", self._cases[0].candidate_random_seed)
        signatures = self._send_candidate_request(
            "contract", {"op": "describe", "names": names, "local": self._candidate_modules}
        )
        if not isinstance(signatures, dict) or not all(isinstance(text, str) for text in signatures.values()):
            raise GateFailedError("contract", "the candidate sent a malformed reply")
        for name in names or ():
            if name not in signatures:
                raise GateFailedError(
                    "contract", f"{name} is missing from the entry", Outcome.VALIDATION_FAILED
                )
            if expected_signatures and signatures[name] != expected_signatures[name]:
                expected, actual = expected_signatures[name], signatures[name]
                message = f"{name}{expected} must keep its signature, but became {name}{actual}"
                raise GateFailedError("contract", message[:1000], Outcome.VALIDATION_FAILED)
        if expected_signatures is None:
            self.baseline.signatures = signatures
        self._is_loaded = not self.task.probes
        for probe in self.task.probes:
            reply = self._send_candidate_request("contract", {"op": "call", **vars(probe), "seed": 0})
            if not isinstance(reply, str) or not reply.strip():
                raise GateFailedError("contract", f"{probe.name} must return text")
        if self.task.probes:
            self.lane.stop_jobs()
        self.result.gates["contract"] = "passed"

    def run_acceptance_tests(self) -> None:
        self._is_loaded = False
        if self.task.acceptance:
            self._load_candidate("acceptance", 0)
            imports = self._build_judge_import_options(self.shadowing_check.proxied_for_tests)
            request = {"op": "acceptance", "paths": self.task.acceptance, **imports}
            suite_result = self.read_response("acceptance", self.lane.send_judge_request(request, self.side))
            self._append_output(suite_result["report"])
            if failure_reason := _describe_acceptance_failure(
                suite_result["tests"], suite_result["errors"], self.baseline.tests
            ):
                self._append_output("\n".join(suite_result["errors"]))
                raise GateFailedError("acceptance", failure_reason)
            self.baseline.tests = self.baseline.tests or suite_result["tests"]
        if own_tests := [path for path in self.files if python_modules.is_test(path)]:
            self._load_candidate("acceptance", 0)
            match self._send_candidate_request("acceptance", {"op": "test", "paths": own_tests}):
                case {"tests": dict(tests), "errors": []} if "failed" not in tests.values():
                    self.lane.stop_jobs()
                case {"report": str(report)}:
                    raise GateFailedError("acceptance", f"the candidate's own tests failed: {report[-1000:]}")
                case _:
                    raise GateFailedError("acceptance", "the candidate's own tests gave no result")
        self.result.gates["acceptance"] = "passed" if self.task.acceptance else "none"

    def run_project_tests(self, confirmation_runs: int) -> None:
        if not self._suite:
            return
        if failure := self._suite.find_failure(self.files, confirmation_runs):
            self._append_output(failure.output)
            raise GateFailedError(PROJECT_TESTS, failure.reason)
        self.result.gates[PROJECT_TESTS] = "passed" if self._suite.get_enforced() else "none"

    def run_cross_check(self, cross_check: CrossCheck) -> None:
        failures = cross_check.find_failures(self.files, self._run_proxied)
        self.lane.write_files(self.files, self.side)
        if failures:
            reason = (
                f"project tests that the initial program passes through the proxy fail there: "
                f"{_format_test_names(failures)}"
            )
            raise GateFailedError(PROJECT_TESTS, reason)

    def _run_proxied(self, files: Files, test_file: str, timeout: float) -> set[str]:
        """Return the tests of `test_file` that `files` pass in the judge's container, through the proxy."""
        self.lane.write_files(files, self.side)
        try:
            self._load_candidate(PROJECT_TESTS, 0)
        except GateFailedError:
            return set()
        request = {
            "op": "acceptance",
            "paths": [test_file],
            **self._build_judge_import_options(self.shadowing_check.proxied_for_tests),
        }
        response = self.lane.send_judge_request(request, self.side, timeout)
        tests = {} if response.error else response.value["tests"]
        return {test for test, status in tests.items() if status == "passed"}

    def score_public_cases(self, should_prune: Callable[[Sequence[float]], bool]) -> float | None:
        result, case_results = self.result, list[CaseResult]()
        for case in self._cases:
            if case_results and should_prune(result.scores):
                result.reason = f"dropped after {len(case_results)} of {len(self._cases)} public cases"
                return None
            case_results.append(self.score_case(case))
            result.scores.append(case_results[-1]["score"])
        result.score = (geometric_mean if self.task.experiment.judge.is_speedup else fmean)(result.scores)
        feedback = dict.fromkeys(case_result["feedback"] for case_result in case_results)
        result.feedback = "\n".join(filter(None, feedback))[:4000]
        case_metrics = [case_result["metrics"] for case_result in case_results]
        result.metrics = {
            name: fmean(metrics[name] for metrics in case_metrics if name in metrics)
            for name in dict.fromkeys(name for metrics in case_metrics for name in metrics)
        }
        result.gates["score"] = "passed"
        if self.baseline.mean_item_count is None:
            self.baseline.mean_item_count = fmean(len(case_result["items"]) for case_result in case_results)
            self.baseline.random_sources = frozenset().union(
                *(case_result["random_sources"] for case_result in case_results)
            )
        return result.score

    def score_case(self, case: Case) -> CaseResult:
        """Score `case`. The first public case reuses the process that the contract gate loaded."""
        if not self._is_loaded:
            self._load_candidate("score", case.candidate_random_seed)
        self._is_loaded = False
        imports = self._build_judge_import_options(self.shadowing_check.proxied_for_judge)
        request: Request = {"op": "case", "seed": case.seed, "path": case.path, "key": case.key, **imports}
        request["load"] = self._build_load_request(case.candidate_random_seed)
        request["timing"] = {
            "cpus": self.task.experiment.limits.cpus,
            "is_expected": self.task.judge_uses_timing,
        }
        if self._respond_to_judge:
            request["answers"] = []
        if objectives := self.task.experiment.judge.objectives:
            request["objectives"] = list(objectives)
        reply = self.read_response("score", self.lane.send_judge_request(request, self.side))
        while self._respond_to_judge and "asks" in reply:  # rerun the case with one more round of responses
            request["answers"].append(self._respond_to_judge(reply["asks"]))
            self._load_candidate("score", case.candidate_random_seed)
            reply = self.read_response("score", self.lane.send_judge_request(request, self.side))
        case_result: CaseResult = reply
        if self.task.experiment.judge.is_speedup and min([reply["score"], *reply["items"]]) <= 0:
            raise GateFailedError("score", "with `judge.unit: speedup`, a score must be above zero")
        return case_result

    def _check_write(self) -> None:
        super()._check_write()
        if shadowing_names := self.shadowing_check.find_shadowing_modules(self.files):
            raise BoundaryError(
                f"a new module cannot be named {shadowing_names[0]}: the fixed code uses that name"
            )

    def _get_import_rules(self) -> Sequence[str] | None:
        return self.task.imports

    def _get_local_modules(self) -> list[str]:
        """Return the experiment's own modules. Adding an `os.py` does not make `os` one of them."""
        return [
            *self.task.local_modules,
            *(name for name in self._candidate_modules if not python_modules.is_standard_module(name)),
        ]

    def _load_candidate(self, step: str, random_seed: int) -> None:
        if self._reference:
            self.lane.write_files(self._reference, REFERENCE_SIDE)
        self._send_candidate_request(step, self._build_load_request(random_seed))

    def _build_load_request(self, random_seed: int) -> Request:
        entry = [self.task.layout.entry] if self.task.layout.entry else []
        names = list(dict.fromkeys([*entry, *(probe.module for probe in self.task.probes)]))
        import_options = {
            "roots": self._get_import_roots(),
            "local": self._candidate_modules,
            "alias": self.task.alias,
        }
        return {"op": "load", "modules": names, "seed": random_seed, **import_options}

    def _build_judge_import_options(self, proxied: Sequence[str]) -> Request:
        directory, file = posixpath.split(f"/work/{self.task.experiment.judge.file}")
        judge_modules = {"module": file.removesuffix(".py"), "helpers": self.shadowing_check.helper_modules}
        return {"roots": [directory, *self._get_import_roots()], "proxied": proxied, **judge_modules}

    def _get_import_roots(self) -> list[str]:
        return [f"/work/{root}".rstrip("/") for root in self.task.layout.roots]


def _describe_acceptance_failure(
    tests: Mapping[str, str], errors: Sequence[str], expected: Mapping[str, str] | None
) -> str | None:
    """Return a failure reason or None.

    It contains only test names, because test sources and expected values must not leave the judge's container.
    """
    if errors or not tests:
        return "the acceptance tests could not be collected or run"
    if failed := [name for name, status in tests.items() if status == "failed"]:
        return f"{len(failed)} of {len(tests)} acceptance tests failed: {_format_test_names(failed)}"
    if expected is None:
        return None
    missing_tests = [name for name, status in expected.items() if status == "passed" != tests.get(name)]
    missing_tests += [name for name, status in tests.items() if status != "passed" and name not in expected]
    return (
        f"acceptance tests that must run were skipped or missing: {_format_test_names(missing_tests)}"
        if missing_tests
        else None
    )


def _format_test_names(names: Sequence[str]) -> str:
    # Test parameters may contain expected values, so they are omitted.
    return ", ".join(dict.fromkeys(name.partition("[")[0] for name in names[:5]))
