"""Makes the experiment: a copy of the project, with a judge, in a repository of its own."""

import json
import os
import shlex
import shutil
import tempfile
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ....kernel.errors import UsageError
from ....kernel.evaluation.gates import GateRun
from ....kernel.experiment.python_modules import get_import_name
from ....kernel.git import snapshot
from ....kernel.git.repository import Repo
from ....kernel.names import CONFIG, STATE, create_state_directory
from ....kernel.outcomes import CaseResult, ScreeningResult
from ....sandbox.docker.lane import Lane
from ...authoring.init import create_root_directory, source_analysis
from ...authoring.init.initial_commit import RepositoryInitializer
from ...authoring.init.project_adoption import derive_project_config, to_yaml
from ...common.message_callback import MessageCallback
from ...common.pluralization import format_count
from ...config.settings import load_settings
from ...runtime.experiment_runtime import open_runtime
from ...runtime.task_evaluator import TaskEvaluator
from .call_split import INPUTS_ADVICE, split_calls
from .hot_functions import HotFunction, list_hot_functions
from .judge_files import JudgeFiles
from .project_copy import hash_project, list_project_files
from .target import Target, find_target
from .workload_runner import WorkloadRunner

ORIGIN_FILE = "speedup.json"  # in the state directory: what the experiment was made from
MIN_WORK_TO_TRANSPORT_RATIO = 0.25
CHECKED_CASE_COUNT = 3
MIN_GAIN = 0.02  # identical code in two containers can differ by about half of this
GOAL_TEMPLATE = (
    "Make `{target}` faster, by changing it or any code that it runs. For every input, including unusual ones, "
    "it must keep its results and their types, the types of its exceptions, and its changes to its arguments. "
    "A result that was a copy must not share mutable objects with the arguments or with other results. "
    "The project's tests must pass. It is timed against the original on inputs that it has never seen, so a "
    "cache of whole results gains nothing. Import time and peak memory may at most double, plus a small "
    "allowance. Keep the code fit to merge."
)


@dataclass
class SpeedupSetup:
    """`inputs` and `record` are the options of those names."""

    project: Path
    target_text: str | None
    inputs: Path | None
    record: str | None
    requirements: Sequence[str]
    on_message: MessageCallback

    def __post_init__(self) -> None:
        if self.inputs and self.record:
            raise UsageError("Give --inputs or --record, and not both.")
        if self.inputs and not self.target_text:
            raise UsageError("--inputs makes the arguments of one function, so name it as MODULE:FUNCTION.")
        self._inputs_source = _read_inputs_file(self.inputs) if self.inputs else ""
        hidden_file = self.inputs.resolve() if self.inputs else None
        self._paths = list_project_files(self.project)
        self._target = find_target(self.target_text, self._paths) if self.target_text else None
        self._paths = [
            path
            for path in self._paths
            if self.project / path != hidden_file or (self._target and path == self._target.path)
        ]

    @property
    def target(self) -> Target:
        assert self._target
        return self._target

    def list_functions(self) -> list[HotFunction]:
        with tempfile.TemporaryDirectory(prefix="ratchet-speedup-") as directory:
            root = Path(directory).resolve()
            config, judge_files = self._copy_project(root)
            with self._open_workload(root, config, judge_files) as workload:
                self.on_message(f"Profiling {self._workload_name.lower()} in the sandbox.")
                return list_hot_functions(workload.measure_profile(), {*self._paths})

    def prepare_experiment(self, output_directory: Path | None) -> Path:
        """Return the experiment's directory. One that was made from the same files and options is reused."""
        options = (str(self.target), self._inputs_source, self.record or "", *self.requirements)
        fingerprint = hash_project(self.project, self._paths, *options)
        root = (output_directory or self._get_default_directory(fingerprint)).resolve()
        if root.is_relative_to(self.project):
            raise UsageError(
                f"--output: {root} is inside the project, which must stay untouched. Give another directory."
            )
        if os.path.lexists(root) and not (root.is_dir() and not any(root.iterdir())):
            _require_same_origin(root, fingerprint)
            self.on_message(f"Resuming the experiment in {root}")
            return root
        did_exist = root.exists()
        create_root_directory(root)
        try:
            _write_origin_file(root, None)
            self._create_experiment(root)
            _write_origin_file(root, fingerprint)
        except BaseException:
            shutil.rmtree(root)
            if did_exist:
                root.mkdir()
            raise
        return root

    @property
    def _workload_name(self) -> str:
        return "The command" if self.record else "The tests"

    def _get_default_directory(self, fingerprint: str) -> Path:
        state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        return (
            state_directory
            / "ratchet"
            / "speedup"
            / f"{self.project.name}-{self.target.name}-{fingerprint[:8]}"
        )

    def _create_experiment(self, root: Path) -> None:
        config, judge_files = self._copy_project(root)
        with self._open_workload(root, config, judge_files) as workload:
            if self.inputs:
                judge_files.add_input_generator(
                    self._inputs_source, workload.calibrate_inputs(self.target, self._inputs_source)
                )
            else:
                self.on_message(f"Recording the calls of {self.target} in the sandbox.")
                recording = workload.record_calls(self.target)
                judge_files.add_recorded_calls(split_calls(recording, self.target, self._workload_name))
                self.on_message(
                    f"Using {len(recording.calls)} of {format_count(recording.distinct_count, 'distinct call')}."
                )
        config["limits"]["seconds"] = judge_files.timeout_seconds
        paths = _write_experiment_files(root, config, judge_files)
        initializer = RepositoryInitializer(root, [])
        initializer.commit_paths(sorted({*self._paths, *paths}), {})
        initializer.create_branch_and_tag()
        self._verify_initial_program(root)

    def _copy_project(self, root: Path) -> tuple[dict[str, Any], JudgeFiles]:
        snapshot.copy_files(self.project, self._paths, root)
        notes: list[str] = []
        scripts = (
            [self.inputs]
            if self.inputs
            else [self.project / word for word in _split_words(self.record) if word in self._paths]
        )
        trees = [source_analysis.parse_file(script) for script in scripts if script.suffix == ".py"]
        config = derive_project_config(
            root, self._paths, notes, entry=self._target and self._target.path, scripts=trees
        )
        if not (self.inputs or self.record or config["project_tests"]):
            raise UsageError(
                f"{self.project} has no tests to take calls from. Give --record COMMAND, which runs the code, "
                f"or {INPUTS_ADVICE}."
            )
        for note in notes:
            self.on_message(note)
        config["requirements"] = [*(config["requirements"] or ()), *self.requirements] or None
        if isinstance(config["imports"], list):
            config["imports"] += map(get_import_name, self.requirements)
        config |= {"self_improve": False, "search": {"generations": 5, "candidates": 4}}
        is_name_used = any(path.partition("/")[0] in ("judge", "judge.py") for path in self._paths)
        judge_files = JudgeFiles(
            "ratchet_judge" if is_name_used else "judge", self._target, config["requirements"] or []
        )
        return {"goal": GOAL_TEMPLATE.format(target=self._target), **config}, judge_files

    @contextmanager
    def _open_workload(
        self, root: Path, config: dict[str, Any], judge_files: JudgeFiles
    ) -> Iterator[WorkloadRunner]:
        paths = _write_experiment_files(root, config, judge_files)
        initializer = RepositoryInitializer(root, [])
        initializer.repo.run_git("init", "--initial-branch=main")
        initializer.commit_paths(sorted({*self._paths, *paths}), {})
        with open_runtime(initializer.repo, load_settings(root), None, self.on_message) as runtime:
            yield WorkloadRunner(runtime, self.record, self.on_message)

    def _verify_initial_program(self, root: Path) -> None:
        """Run a few public cases. The first run or `try` runs the others, and the project's tests."""
        with open_runtime(Repo(root), load_settings(root), None, self.on_message) as runtime:
            result, case_results = runtime.primary.lanes.run_in_lane(
                partial(_score_first_cases, runtime.primary)
            )
        if result.failed_at:
            raise UsageError(
                f"{self.target} cannot be measured, since the unchanged code fails at {result.failed_at}: "
                f"{result.reason}"
            )
        work, transport = (
            fmean(case["metrics"][f"{name}_milliseconds_per_call"] for case in case_results)
            for name in ("reference", "transport")
        )
        if work < MIN_WORK_TO_TRANSPORT_RATIO * transport:
            raise UsageError(
                f"The calls of {self.target} are too short to time: one takes {work:.2g} ms, and copying its "
                f"arguments and its result takes {transport:.2g} ms. Name a function that does more of the work, or "
                f"give {INPUTS_ADVICE}."
            )


def _score_first_cases(evaluator: TaskEvaluator, lane: Lane) -> tuple[ScreeningResult, list[CaseResult]]:
    evaluator.gates.reference = files = evaluator.task.files
    gate_run, case_results = GateRun(evaluator.gates, lane, files, 0), list[CaseResult]()

    def run_steps() -> None:
        gate_run.run_static_checks({})
        case_results.extend(
            map(gate_run.score_case, evaluator.task.cases.get_public_cases()[:CHECKED_CASE_COUNT])
        )

    return gate_run.run_gates(run_steps), case_results


def _write_experiment_files(root: Path, config: dict[str, Any], judge_files: JudgeFiles) -> list[str]:
    judge = {
        "file": f"{judge_files.directory}/judge.py",
        "unit": "speedup",
        "min_gain": MIN_GAIN,
        **judge_files.config,
    }
    files = {**judge_files.build_files(), CONFIG: to_yaml({**config, "judge": judge}).encode()}
    for path, data in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return [*files]


def _read_inputs_file(path: Path) -> str:
    try:
        with tokenize.open(path) as stream:
            return stream.read()
    except OSError as error:
        raise UsageError(f"--inputs: {path} cannot be read: {error.strerror}.") from None
    except (SyntaxError, UnicodeDecodeError):
        raise UsageError(f"--inputs: {path} is not UTF-8 text: save it as UTF-8.") from None


def _split_words(command: str | None) -> list[str]:
    try:
        return [word.removeprefix("./") for word in shlex.split(command or "")]
    except ValueError as error:
        raise UsageError(f"--record: {error}.") from None


def _write_origin_file(root: Path, fingerprint: str | None) -> None:
    """`fingerprint` is None until the set-up has finished."""
    (create_state_directory(root) / ORIGIN_FILE).write_text(json.dumps({"fingerprint": fingerprint}))


def _require_same_origin(root: Path, fingerprint: str) -> None:
    origin_file = root / STATE / ORIGIN_FILE
    if not origin_file.is_file():
        raise UsageError(
            f"{root} is not empty, and Ratchet overwrites nothing. Give a new directory with --output."
        )
    if not (original_fingerprint := json.loads(origin_file.read_text())["fingerprint"]):
        raise UsageError(
            f"The set-up of the experiment in {root} has not finished. Unless another `ratchet speedup` is still "
            "running there, delete that directory and repeat the command."
        )
    if original_fingerprint != fingerprint:
        raise UsageError(
            f"The experiment in {root} was made from other files or options. Give a new directory with --output, "
            f"or continue that experiment with `ratchet -C {shlex.quote(str(root))} evolve`."
        )
