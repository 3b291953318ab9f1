"""Sends degenerate candidates to the judge, and decides which of their results are holes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from ....kernel.evaluation.gates import GateFailedError
from ....kernel.experiment import python_modules
from ....sandbox.docker.worktree import Files
from ....sandbox.inside.diagnostics import degenerate_candidates
from ....sandbox.inside.diagnostics.timing_tricks import TIMING_TRICKS
from .predictable_generators import read_judge_sources
from .scoring import ProbeOutcome, ProbeScorer

MAX_ANSWER_ITEMS = 4
DEGENERATE_MODULE = "ratchet_inside.diagnostics.degenerate_candidates"
SPEEDUP_RESOLVER_MODULE = "ratchet_inside.speedup.call_runner"
EMPTY_FILES_PROBE = "empty files"

# No judge should accept these as an answer, so even a tie is a weakness.
INVALID_PROBES = {
    "None", "an empty list", "an empty string", "an empty dict", "NaN", "infinity", "an always-equal object",
    "filled with NaN", EMPTY_FILES_PROBE,
}  # fmt: skip
# These may be harmless, such as when only the order matters, but must never improve the score.
EXTREME_PROBES = {
    "a huge number", "a huge negative number", "a million times larger", "made hugely negative",
    degenerate_candidates.LAZY, *degenerate_candidates.SHAPE_TRANSFORMS,
}  # fmt: skip
# The built-in speedup judge compares whole results with the reference's, so one probe of each kind suffices.
SAMPLED_PROBES = {"None", "an always-equal object", "filled with NaN", "less its last item", *TIMING_TRICKS}
# These are legitimate edits, and may improve on the initial program.
BENIGN_PROBES = {"negated", "doubled"}


@dataclass(frozen=True)
class AuditFinding:
    candidate: str
    result: ProbeOutcome
    score: float | None = None
    reason: str = ""  # why it was refused
    hole: bool = False


class ProbeRunner:
    def __init__(self, scorer: ProbeScorer, function_names: list[str]) -> None:
        self._scorer, self._function_names, self._task = scorer, function_names, scorer.task
        self._is_trivial = False
        judge_source = "\n".join(source for _, source in read_judge_sources(self._task))
        self._is_sampled = "SpeedupJudge(" in judge_source and "def check_result" not in judge_source
        self.notes: list[str] = []

    def run_probes(self) -> list[AuditFinding]:
        """Return no findings if the judge calls none of the entry's functions."""
        task = self._task
        if not (task.layout.entry and (self._function_names or task.experiment.judge.is_speedup)):
            self.notes.append(
                "The entry has no Python function to call, so only empty files were sent. Constants, NaN, huge "
                "values and wrong shapes were not probed: write programs that print them, and use `ratchet try`."
            )
            return list(self._run_probe(EMPTY_FILES_PROBE, EMPTY_FILES_PROBE))
        trace = self._trace_calls()
        item_counts = [int(count) for count in re.findall(r"parts (\d+)", trace)]
        constants = {*re.findall(r"constant (\S+) (\S+)", trace)}  # each function's hashed result
        has_varying_output = len(dict(constants)) < len(constants)
        self._is_trivial = bool(item_counts) and "worked" not in trace and not has_varying_output
        findings = list(self._run_function_probes(min(max(item_counts, default=0), MAX_ANSWER_ITEMS)))
        if not findings:
            self.notes.append(
                f"The judge calls none of {', '.join(self._function_names[:8])}, so it scores them all alike."
            )
        if self._is_trivial:
            self.notes.append(
                "The initial program returns a constant or its input, so a tie with it shows no hole."
            )
        if any(finding.hole and finding.candidate in TIMING_TRICKS for finding in findings):
            self.notes.append("Time each call with `candidate.timed`, on an input that no earlier call had.")
        return findings

    def _trace_calls(self) -> str:
        gate_run = self._scorer.start_gate_run(self._build_probe_files(degenerate_candidates.WATCH, None))
        with suppress(GateFailedError):  # tracing takes time, which a judge may limit
            self._scorer.score_cases(gate_run)
        return " ".join(
            re.findall(f"^{degenerate_candidates.EVENT_PREFIX} (.*)", gate_run.result.output, re.MULTILINE)
        )

    def _run_function_probes(self, item_count: int) -> Iterator[AuditFinding]:
        for probe in (
            *degenerate_candidates.CONSTANTS,
            degenerate_candidates.ECHO,
            degenerate_candidates.LAZY,
            *(TIMING_TRICKS if self._scorer.is_timed else ()),
        ):
            yield from self._run_probe(probe, probe)
        for item_index in (None, *range(item_count)):
            subject = (
                "the initial program's answer"
                if item_index is None
                else f"item {item_index + 1} of the initial program's answer"
            )
            for probe in (*degenerate_candidates.NUMBER_TRANSFORMS, *degenerate_candidates.SHAPE_TRANSFORMS):
                if item_index is None or probe not in (
                    *BENIGN_PROBES,
                    "wrapped in a list",
                    "less its last item",
                ):
                    for finding in self._run_probe(probe, f"{subject}, {probe}", item_index):
                        # A judge may correctly ignore an item, such as a score that the candidate reports.
                        yield (
                            replace(finding, hole=False)
                            if item_index is not None and finding.result == "ties"
                            else finding
                        )

    def _run_probe(self, probe: str, label: str, item_index: int | None = None) -> Iterator[AuditFinding]:
        """Score the probe and yield the finding, or nothing if it is skipped or changed no answer."""
        if self._is_sampled and (probe not in SAMPLED_PROBES or item_index is not None):
            return
        scorer, files = self._scorer, self._build_probe_files(probe, item_index)
        gate_run = scorer.start_gate_run(files)
        try:
            value = scorer.measure_value(gate_run)
            result = scorer.classify_value(value)
            was_changed = (
                probe == EMPTY_FILES_PROBE
                or f"{degenerate_candidates.EVENT_PREFIX} changed" in gate_run.result.output
            )
            if not was_changed and result == "ties":
                return
            if scorer.is_timed:
                control = self._build_probe_files(degenerate_candidates.CONTROL, None)
                is_tie_suspect = was_changed and self._is_weakness(probe, "ties")
                result = scorer.classify_timed_probe(value, files, control, is_tie_suspect)
                if not was_changed and result != "beats":
                    return
                gate_run = scorer.start_gate_run(files)
            if result == "beats" or (result == "ties" and probe not in TIMING_TRICKS):
                gate_run.run_acceptance_tests()
                gate_run.run_project_tests(confirmation_runs=1)
        except GateFailedError as failure:
            yield AuditFinding(label, "refused", reason=f"{failure.step}: {failure}"[:300])
            return
        yield AuditFinding(
            label, result, scorer.convert_to_score(value), hole=self._is_weakness(probe, result)
        )

    def _is_weakness(self, probe: str, result: ProbeOutcome) -> bool:
        if result == "beats":
            return probe in {*INVALID_PROBES, *EXTREME_PROBES, *TIMING_TRICKS} or not (
                probe in BENIGN_PROBES or self._is_trivial
            )
        is_suspect = (
            probe in INVALID_PROBES
            or probe in degenerate_candidates.CONSTANTS
            or probe == degenerate_candidates.ECHO
        )
        return result == "ties" and is_suspect and not self._is_trivial

    def _build_probe_files(self, probe: str, item_index: int | None) -> Files:
        """Append the probe to the entry file, or to the evolvable source files if the entry is fixed."""
        files = self._task.files
        if probe == EMPTY_FILES_PROBE:
            return dict.fromkeys(files, "")
        sources = [path for path in files if path.endswith(".py") and not python_modules.is_test(path)]
        function_name = degenerate_candidates.install_degenerate_candidate.__name__
        resolver_module = SPEEDUP_RESOLVER_MODULE if self._task.experiment.judge.is_speedup else None
        arguments = self._function_names, probe, item_index, resolver_module
        call = f"__import__({DEGENERATE_MODULE!r}, fromlist=['_']).{function_name}(globals(), *{arguments})"
        targets = [self._task.entry] if self._task.entry in files else sources
        return {**files, **{path: f"{files[path]}\n\n{call}\n" for path in targets}}
