"""Reads an OpenClaus project: its policies, their tests and its history."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from ....kernel.errors import UsageError
from ....kernel.experiment.config_schema import read_yaml, validate_config
from ....kernel.ledger import Ledger
from ....kernel.ledger.candidates import Candidate
from ....kernel.ledger.generations import GenerationRecord
from ....kernel.names import CONFIG, POLICIES
from ....kernel.outcomes import Outcome, ScreeningResult
from ....sandbox import package_data
from ...authoring.init import source_analysis
from ...evolution.state_file import write_state
from ...runtime.layer_staging import POLICY_IMPORTS
from .source import ImportPlan, SourceDirectory, SourceSettings, filter_usable_models

POLICY_FILES = ("core/strategy.py", "core/prompts.py")
STATE_PATH = "logs/state.json"
RENAMED_OUTCOMES = {
    "deploying": "deployed",
    "gen_failed": "generation_failed",
    "health_failed": "verification_failed",
}
SEARCH_SETTINGS = {
    "generations": ("max_generations", int),
    "delay": ("delay_between_generations", float),
    "handshake_seconds": ("hot_deploy_timeout", float),
    "retries": ("api_max_retries", int),
}


def _rename_outcome(name: Any) -> Any:
    return {**RENAMED_OUTCOMES, "success": "deployed"}.get(name, name) if isinstance(name, str) else name


class HistoryEntry(BaseModel):
    generation: int = Field(ge=0, lt=1 << 31)
    outcome: Annotated[Outcome, BeforeValidator(_rename_outcome)] = Outcome.GENERATION_FAILED
    strategy: str | None = None
    timestamp: datetime | None = None
    duration_seconds: float | None = Field(default=None, allow_inf_nan=False)
    changed_files: list[str] | None = None
    commit: str | None = None
    rollback_commit: str | None = None
    review: str | None = None
    error: str | None = None


class ImportedState(BaseModel):
    generation: int = Field(default=0, ge=0, lt=1 << 31)
    history: list[HistoryEntry] = Field(default_factory=list)


def read_project(source: SourceDirectory) -> tuple[ImportPlan, SourceSettings]:
    names = ("config.yaml", "config.yml", "config.example.yaml")
    options = SourceSettings.from_file(source, next(filter(source.paths.__contains__, names), None))
    tests = [path for path in source.paths if re.fullmatch(r"core/tests/test_\w+\.py", path)]
    copied_paths = [*POLICY_FILES, *(path for path in tests if _is_policy_test(source, path))]
    if skipped_paths := [
        path
        for path in source.paths
        if re.match(r"(core|tests)/.*(?<!__)\.py$", path) and path not in copied_paths
    ]:
        source.notes.append(
            f"Not copied, as they are OpenClaus's engine or test it: {', '.join(skipped_paths)}."
        )
    files = {
        _translate_names(path): _translate_names(source.read_redacted(path).decode("latin-1")).encode(
            "latin-1"
        )
        for path in copied_paths
    }

    config = read_yaml(package_data.EXAMPLES / "self" / CONFIG)
    allowed = {*POLICY_IMPORTS, "__future__"}
    for path in copied_paths:
        test_imports = ("pytest", "unittest") if path in tests else ()
        if not source_analysis.passes_static_checks(
            source.root, [path], [*allowed, *test_imports], ["core"], source.notes
        ):
            config["imports"] = "any"
            break
    if model := options.consume_value("gemini.model", str):
        config["models"] = filter_usable_models(
            [{"name": f"gemini/{model.removeprefix('models/')}"}], source.notes
        )
    search = {
        key: options.consume_value(f"evolution.{source_key}", kind)
        for key, (source_key, kind) in SEARCH_SETTINGS.items()
    }
    config["search"] = {"candidates": 1, **{key: value for key, value in search.items() if value is not None}}
    if seconds := options.consume_value("safety.test_timeout", float):
        config["limits"] = {"seconds": seconds}
    history = _read_history(source)
    if history:
        source.notes.append(
            f"Its history ends at generation {history[-1]['generation']}, and `evolve` goes on from there."
        )
    return ImportPlan(config, files, history=history), options


def record_history(root: Path, branch: str, history: list[dict[str, Any]]) -> None:
    """Write `history` to the ledger.

    Its commits belong to another repository, so they appear only in the reason text.
    """
    with Ledger(root) as ledger, ledger.transaction():
        branch_ledger = ledger.open_branch(branch)
        for entry in map(HistoryEntry.model_validate, history):
            ended = (entry.timestamp or datetime.now()).timestamp()
            started = ended - (entry.duration_seconds or 0)
            strategy, screening = (
                _translate_names(entry.strategy or ""),
                ScreeningResult(entry.outcome, entry.error or ""),
            )
            candidate = Candidate("policy", strategy=strategy, note="imported", screening=screening)
            details = {"commit": entry.commit, "rolled back by": entry.rollback_commit, "error": entry.error}
            generation = GenerationRecord(
                layer="policy",
                strategy=strategy,
                number=entry.generation,
                started=started,
                ended=ended,
                outcome=entry.outcome,
                reason="; ".join(
                    ["from OpenClaus", *(f"{name} {detail}" for name, detail in details.items() if detail)]
                ),
                candidate=branch_ledger.candidates.insert_imported_candidate(
                    candidate, entry.generation, started
                ),
                changed_files=[_translate_names(path) for path in entry.changed_files or ()],
                review=entry.review,
                run=None,
                pid=None,
                base_commit=None,
                promoted_commit=None,
                rollback_commit=None,
            )
            branch_ledger.generations.insert_imported_generation(generation)
        write_state(branch_ledger)


def _read_history(source: SourceDirectory) -> list[dict[str, Any]]:
    if not (source.root / STATE_PATH).is_file():
        return []
    try:
        data = json.loads((source.root / STATE_PATH).read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source.root / STATE_PATH} is not valid JSON: {error}.") from None
    state = validate_config(ImportedState, data, STATE_PATH)
    entries = {entry.generation: entry for entry in state.history if entry.generation}
    if state.generation > max(entries, default=0):  # the generation number was consumed without an outcome
        entries[state.generation] = HistoryEntry(generation=state.generation, error="no outcome was recorded")
    return [
        {key: source.redact_keys(value) if type(value) is str else value for key, value in entries[number]}
        for number in sorted(entries)
    ]


def _is_policy_test(source: SourceDirectory, path: str) -> bool:
    text = source.read_text(path)
    names = source_analysis.find_imports(source_analysis.parse_file(source.root / path))
    names |= {
        f"core.{name}"
        for line in re.findall(r"from core import (.*)", text)
        for name in re.findall(r"(?:^|[,(])\s*(\w+)", line)
    }
    return not source_analysis.filter_third_party_modules(
        names - {"core", "core.strategy", "core.prompts"}, ()
    )


def _translate_names(text: str) -> str:
    """Replace core/ with policies/, and OpenClaus's outcome names with Ratchet's."""
    text = re.sub(r"\bcore(?=/|\.(?:strategy|prompts)\b| import\b)", POLICIES, text)
    return re.sub(
        rf"(?<=[\"'])({'|'.join(RENAMED_OUTCOMES)})(?=[\"'])", lambda match: RENAMED_OUTCOMES[match[0]], text
    )
