"""The tools that evaluate the workspace: run_tests, profile_candidate, evaluate_public and submit_candidate."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pydantic import Field

from .....kernel.file_trees import Files, hash_files
from .....kernel.ledger.public_history import PublicAttempt
from .....kernel.outcomes import CaseResult
from ....common.formatting import format_score
from ....common.pluralization import format_count
from ....common.speedup import estimate_speedup
from ....llm.profile_text import format_profile
from ....llm.prompts import SCORE_DIGITS, truncate_middle
from ....llm.tools.toolbox import ToolArguments, ToolResult
from ....runtime.profiling import profile_program
from ....runtime.task_evaluator import TaskEvaluator
from ....runtime.workspace.files import Workspace, WorkspaceError
from ....runtime.workspace.toolbox import NoArguments
from ...pareto_front import is_at_least_as_good
from . import public_run
from .history import format_metrics
from .public_run import PublicRun
from .tool_lanes import ToolLanes

EVALUATE_TOOL_NAME = "evaluate_public"
MAX_SUMMARY_CHARACTERS = 300
MAX_PRINTED_CHARACTERS = 4000
MAX_ITEM_SCORES = 40
MIN_CASE_CHARACTERS = 200
UNCHANGED_NOTE = "[Metrics and feedback that equal the last evaluation's are left out.]"


class SubmitCandidateArguments(ToolArguments):
    summary: str = Field(min_length=1, description="One sentence on what you changed and why.")


@dataclass
class EvaluationTools:
    """No result here is recorded as a score: the submitted files are screened like any candidate's."""

    task_evaluator: TaskEvaluator
    lanes: ToolLanes
    workspace: Workspace
    parent: PublicAttempt | None
    max_characters: int
    # The hashes of the files that have passed the tests, and the last run of each that finished the public cases.
    _tested_hashes: set[str] = field(default_factory=set)
    _scored_runs: dict[str, PublicRun] = field(default_factory=dict)
    _shown_cases: dict[int, CaseResult] = field(default_factory=dict)  # each case's last result, by index

    def run_tests(self, _: NoArguments) -> ToolResult:
        """A failure is not rerun to detect a flaky test, because that takes longer than finding it."""
        if failure := self._find_test_failure(self.workspace.files, confirmation_runs=0):
            return ToolResult(failure, is_error=True)
        gates = self.task_evaluator.gates
        acceptance_count = [*(gates.baseline.tests or {}).values()].count("passed")
        return ToolResult(
            f"Passed: the static checks, the contract, {format_count(acceptance_count, 'acceptance test')} and "
            f"{format_count(gates.get_suite_summary().enforced, 'project test')}."
        )

    def evaluate_public(self, _: NoArguments) -> ToolResult:
        run = self._score_files(self.workspace.files)
        if run.score is None:
            text = _join_sections(self._format_failure(run), self._format_cases(run, []))
            return ToolResult(text, is_error=True)
        parent_scores = self._get_parent_scores()
        return ToolResult(
            _join_sections(
                self._format_score(run.score, [case["score"] for case in run.cases], parent_scores),
                self._format_cases(run, parent_scores),
                self._format_output(run),
            )
        )

    def profile_candidate(self, _: NoArguments) -> ToolResult:
        files = self.workspace.files
        with self.lanes.admit_call():
            profile = profile_program(self.task_evaluator, files)
        return ToolResult(format_profile(profile, files), is_error=bool(profile.failure))

    def submit_candidate(self, arguments: SubmitCandidateArguments) -> ToolResult:
        """The text of the final result is the candidate's summary."""
        if not self.workspace.is_changed:
            raise WorkspaceError(
                "Not submitted: no file has changed. Use edit_file, or give up with a reply that calls no tool."
            )
        files = self.workspace.files
        if failure := self._find_score_failure(files) or self._find_test_failure(files, confirmation_runs=1):
            return ToolResult(f"Not submitted. {failure}", is_error=True)
        summary = "".join(filter(str.isprintable, " ".join(arguments.summary.split())))
        return ToolResult(summary[:MAX_SUMMARY_CHARACTERS], is_final=True)

    def select_best_files(self, earlier_versions: Sequence[Files]) -> Files:
        """Return the workspace's files, unless one of `earlier_versions` passes the tests and is better."""
        best_files = self.workspace.files
        if not (versions := [files for files in earlier_versions if files != best_files]):
            return best_files
        best_run: PublicRun | None = None
        for files in (best_files, *reversed(versions)):
            run = self._get_or_score_files(files)
            is_better = run.score is not None and (best_run is None or self._is_better(run, best_run))
            if is_better and not self._find_test_failure(files, confirmation_runs=1):
                best_files, best_run = files, run
        return best_files

    def _is_better(self, run: PublicRun, other: PublicRun) -> bool:
        judge = self.task_evaluator.task.experiment.judge
        if objectives := judge.list_objectives():
            is_no_worse = is_at_least_as_good(objectives, run.metrics, other.metrics)
            return is_no_worse and not is_at_least_as_good(objectives, other.metrics, run.metrics)
        assert run.score is not None and other.score is not None
        return run.score > other.score if judge.direction == "maximize" else run.score < other.score

    def _find_test_failure(self, files: Files, confirmation_runs: int) -> str:
        gates = self.task_evaluator.gates
        if hash_files(files) not in self._tested_hashes:
            run = self.lanes.run_in_lane(
                lambda lane: public_run.run_tests(gates, lane, files, confirmation_runs)
            )
            if run.failed_at:
                return self._format_failure(run)
            self._tested_hashes.add(hash_files(files))
        return ""

    def _find_score_failure(self, files: Files) -> str:
        run = self._get_or_score_files(files)
        return self._format_failure(run) if run.failed_at else ""

    def _get_or_score_files(self, files: Files) -> PublicRun:
        return self._scored_runs.get(hash_files(files)) or self._score_files(files)

    def _score_files(self, files: Files) -> PublicRun:
        gates = self.task_evaluator.gates
        run = self.lanes.run_in_lane(lambda lane: public_run.score_public_cases(gates, lane, files))
        if not run.failed_at:
            self._scored_runs[hash_files(files)] = run
        return run

    def _get_parent_scores(self) -> list[float]:
        """Return the parent's score on each public case, or [] if there is nothing to compare with.

        A recorded time depends on the load at that moment, so it is measured again, unless the judge itself
        times a reference.
        """
        gates = self.task_evaluator.gates
        if not self.workspace.is_changed:
            return []
        if gates.task.judge_uses_timing and not gates.reference:
            run = self._score_files(self.workspace.initial_files)
            return [] if run.failed_at else [case["score"] for case in run.cases]
        return self.parent.scores if self.parent and self.parent.score is not None else []

    def _format_score(self, score: float, scores: list[float], parent_scores: list[float]) -> str:
        task = self.task_evaluator.task
        maximizes = task.experiment.judge.direction == "maximize"
        sentences = [f"Public score: {score:.10g} ({'higher' if maximizes else 'lower'} is better)."]
        if task.experiment.judge.is_speedup:
            sentences = [f"Public score against the initial program: {estimate_speedup(scores)}."]
            if parent_scores:
                sentences.append(f"Without your edits it is {estimate_speedup(parent_scores)}.")
        elif parent_scores and score == fmean(parent_scores):
            sentences.append("That equals the score without your edits.")
        elif parent_scores:
            verdict = "better" if (score > fmean(parent_scores)) == maximizes else "worse"
            verb = "seems" if task.judge_uses_timing else "is"
            sentences.append(f"That {verb} {verdict} than {fmean(parent_scores):.10g} without your edits.")
        if task.judge_uses_timing or task.experiment.judge.is_speedup:
            sentences.append("The judge measures time, so a small difference may be noise.")
        return " ".join(sentences)

    def _format_cases(self, run: PublicRun, parent_scores: list[float]) -> str:
        limit = max(self.max_characters * 2 // 3 // max(len(run.cases), 1), MIN_CASE_CHARACTERS)
        is_speedup = self.task_evaluator.task.experiment.judge.is_speedup
        texts, has_omissions = [], False
        for index, case in enumerate(run.cases):
            new_parts = _omit_unchanged(case, self._shown_cases.get(index))
            has_omissions |= new_parts != case
            if is_speedup and index:  # each case's feedback is only a sample of the timed inputs
                new_parts["feedback"] = ""
            text = _format_case(index, new_parts, parent_scores[index : index + 1], is_speedup)
            texts.append(truncate_middle(text, limit))
        self._shown_cases |= dict(enumerate(run.cases))
        return "\n".join([*texts, *[UNCHANGED_NOTE] * has_omissions])

    def _format_failure(self, run: PublicRun) -> str:
        location = (
            f"public case {len(run.cases) + 1}" if run.failed_at == "score" else f"the {run.failed_at} gate"
        )
        return _join_sections(f"Failed at {location}: {run.reason}", self._format_output(run))

    def _format_output(self, run: PublicRun) -> str:
        limit = min(MAX_PRINTED_CHARACTERS, self.max_characters // 4)
        text = f"[earlier output was cut]\n{run.output[-limit:]}" if len(run.output) > limit else run.output
        return f"Output:\n{text}" if text.strip() else ""


def _omit_unchanged(case: CaseResult, previous: CaseResult | None) -> CaseResult:
    """Return a copy of `case` without the metrics and the feedback that `previous` has too."""
    result = case.copy()
    if previous:
        old_metrics = previous["metrics"]
        result["metrics"] = {
            name: value for name, value in case["metrics"].items() if old_metrics.get(name) != value
        }
        if case["feedback"] == previous["feedback"]:
            result["feedback"] = ""
    return result


def _format_case(index: int, case: CaseResult, parent_scores: list[float], is_speedup: bool) -> str:
    items = ", ".join(format_score(score, is_speedup) for score in case["items"][:MAX_ITEM_SCORES])
    case_score, *old_scores = (
        format_score(score, is_speedup, SCORE_DIGITS) for score in (case["score"], *parent_scores)
    )
    lines = [
        f"Case {index + 1}: {case_score}{''.join(f' (was {score})' for score in old_scores)}",
        items and f"  Item scores: {items}{', ...' * (len(case['items']) > MAX_ITEM_SCORES)}",
        case["metrics"] and f"  Metrics: {format_metrics(case['metrics'])}",
        case["feedback"] and f"  Feedback: {case['feedback']}",
    ]
    return "\n".join(str(line) for line in lines if line)


def _join_sections(*sections: str) -> str:
    return "\n\n".join(section.rstrip() for section in sections if section)
