"""`import`: creates an experiment from an OpenEvolve, ShinkaEvolve or OpenClaus directory."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ....kernel.errors import UsageError
from ....kernel.experiment.config_schema import validate_config
from ....kernel.names import CONFIG, create_state_directory
from ....sandbox.inside.imported import ProgramTextReadError, SwallowedFailureError
from ... import exit_statuses
from ...authoring.audit import Audit, audit
from ...authoring.init import add_policies, create_root_directory, source_analysis, write_new_files
from ...authoring.init.initial_commit import RepositoryInitializer
from ...authoring.init.project_adoption import to_yaml
from ...authoring.verify import verify
from ...common.message_callback import MessageCallback, ignore_message
from ...config.settings import Settings
from . import openclaus, openevolve, shinka
from .source import ImportPlan, SourceDirectory, SourceSettings
from .tasks import PORTING_INSTRUCTIONS

JUDGE_TEMPLATE = '''"""Runs the {tool} evaluator beside this file, unchanged, on a proxy for the candidate."""

from ratchet_inside import imported


def evaluate(candidate, case):
    return imported.{function}(
        candidate,
{arguments}    )
'''
ADAPTER_FUNCTIONS = {"OpenEvolve": "openevolve", "ShinkaEvolve": "shinka"}


@dataclass(frozen=True)
class Imported:
    tool: str
    root: Path
    branch: str
    not_carried: list[str]  # the names of the settings that were not imported
    notes: list[str]
    problem: str | None  # why the initial program could not be scored
    audit: Audit | None


def import_task(origin: str | Path, folder: str | Path, say: MessageCallback = ignore_message) -> Imported:
    """Import the task in `origin` into `folder`. The source is neither executed on the host nor modified."""
    origin, folder = Path(origin), Path(folder)
    if not origin.is_dir():
        raise UsageError(f"There is no directory {origin}.")
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty, and Ratchet overwrites nothing. Give a new directory.")
    source = SourceDirectory(origin.resolve())
    tool, plan, options = _read_task(source)
    config = {key: value for key, value in plan.config.items() if value is not None}
    validate_config(Settings, config, f"{options.name or origin}, as {CONFIG}")
    did_exist, root = folder.exists(), create_root_directory(folder)
    try:
        branch, problem = _create_experiment(tool, plan, source, root, say)
    except BaseException:
        for created_path in list(root.iterdir()) if did_exist else [root]:
            shutil.rmtree(created_path) if created_path.is_dir() else created_path.unlink()
        raise
    unused_settings = [source.redact_keys(name) for name in options.list_unused_keys()]
    notes = [source.redact_keys(note) for note in source.notes]
    return Imported(
        tool, root, branch, unused_settings, notes, problem, None if problem else audit(root, say)
    )


def _read_task(source: SourceDirectory) -> tuple[str, ImportPlan, SourceSettings]:
    if all(path in source.paths for path in openclaus.POLICY_FILES):
        return "OpenClaus", *openclaus.read_project(source)
    scripts = [path for path in source.paths if "/" not in path and path.endswith(".py")]
    for path in sorted(
        scripts, key=lambda path: (path not in ("evaluator.py", "evaluate.py"), "eval" not in path)
    ):
        text = source.read_text(path)
        if (
            "results_dir" in text
            and "program_path" in text
            and "__main__" in text
            and "EvolutionConfig" not in text
        ):
            return "ShinkaEvolve", *shinka.read_task(source, path)
        if "evaluate" in text and "evaluate" in source_analysis.list_function_names(
            source_analysis.parse_file(source.root / path)
        ):
            return "OpenEvolve", *openevolve.read_task(source, path)
    raise UsageError(
        f"{source.root} is no task that Ratchet knows. It searched for OpenEvolve's evaluator.py, which defines "
        "evaluate(program_path), ShinkaEvolve's evaluate.py, and OpenClaus's core/strategy.py and core/prompts.py."
    )


def _create_experiment(
    tool: str, plan: ImportPlan, source: SourceDirectory, root: Path, on_message: MessageCallback
) -> tuple[str, str | None]:
    initial_commit = RepositoryInitializer(root, source.notes)
    written = [*write_new_files(root, plan.files), *_write_settings(tool, plan, source, root)]
    written += add_policies(root, source.notes)
    initial_commit.prepare_repository()
    initial_commit.commit_files(written, lambda *_: False)
    on_message("Scoring the initial program in the sandbox.")
    try:
        problem = _calibrate_settings(tool, plan, source, root, on_message)
    except exit_statuses.EXPECTED_ERRORS as error:
        problem = exit_statuses.describe_error(error)[1]
    if problem and (message := _find_judge_error(problem, ProgramTextReadError)):
        raise UsageError(f"Refused: {message}.{PORTING_INSTRUCTIONS}")
    if changed := initial_commit.repo.list_dirty_paths():
        initial_commit.commit_files(changed, lambda *_: False)
    initial_commit.create_branch_and_tag()
    create_state_directory(root)
    branch = initial_commit.repo.get_current_branch() or ""
    if plan.history:
        openclaus.record_history(root, branch, plan.history)
    return branch, problem


def _calibrate_settings(
    tool: str, plan: ImportPlan, source: SourceDirectory, root: Path, on_message: MessageCallback
) -> str | None:
    """Set the options that depend on running the initial program. Return the failure reason, or None."""
    result = verify(root, on_message)
    if _find_judge_error(result.reason, SwallowedFailureError):
        plan.judge_arguments["may_raise"] = True
        _write_settings(tool, plan, source, root)
        source.notes.append(
            "The initial program raises and the evaluator goes on, so candidates may raise too (may_raise)."
        )
        result = verify(root, on_message)
    if result.passed and plan.judge_arguments and len(set(result.scores)) == 1:
        plan.config["judge"] |= {"public_cases": 1, "holdout_cases": 1}
        _write_settings(tool, plan, source, root)
        source.notes.append(
            "The initial program scores the same every time, so this is one exact problem (holdout_cases: 1)."
        )
    return None if result.passed else result.reason


def _find_judge_error(reason: str, error_type: type[Exception]) -> str:
    """Return the message of an `error_type` in `reason`, or "". The sandbox reports it as `TypeName:
    message`.
    """
    return reason.partition(f"{error_type.__name__}: ")[2]


def _write_settings(tool: str, plan: ImportPlan, source: SourceDirectory, root: Path) -> list[str]:
    texts = {CONFIG: to_yaml(plan.config)}
    if plan.judge_arguments:
        arguments = "".join(f"        {name}={value!r},\n" for name, value in plan.judge_arguments.items())
        texts[plan.config["judge"]["file"]] = JUDGE_TEMPLATE.format(
            tool=tool, function=ADAPTER_FUNCTIONS[tool], arguments=arguments
        )
    for path, text in texts.items():
        (root / path).write_text(source.redact_keys(text), "utf-8")
    return list(texts)
