"""A job in the judge's container: one case, or one run of the acceptance tests, against one candidate."""

from __future__ import annotations

import importlib
import math
import numbers
import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime import job_server
from . import proxy_importer
from .candidate_proxy import Connection
from .judge_case import Case, GlobalGeneratorMonitor
from .programs import ProgramGroup
from .random_sources import RandomSource

EXCUSED_TESTS_FILE = "excused.txt"  # in the judge's directory: one test or test file per line, or * for all
MAX_FEEDBACK_LENGTH = 4000
MAX_METRICS = 32
MAX_MAGNITUDE = 1e150  # sums and squares of scores must stay finite


class _JudgeFinder(NamedTuple):
    """Imports the judge as a package of its directory, so that `from judge import helper` and `.helper` work."""

    module: str
    directory: str

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.module:
            return None
        file = f"{self.directory.rstrip('/')}/{name}.py"
        return spec_from_file_location(name, file, submodule_search_locations=[self.directory])


def score_case(
    host: socket.socket,
    peer: int,
    roots: list[str],
    proxied: list[str],
    module: str,
    seed: int,
    path: str | None,
    key: str = "",
    objectives: Sequence[str] = (),
    helpers: Sequence[str] = (),
    answers: list[Any] | None = None,
    timing: dict[str, Any] | None = None,
) -> Any:
    """Score one case.

    If `answers` is set, the judge may return `asks`, requests for the host, instead of a score.
    """
    programs = ProgramGroup(host, peer, **timing or {})
    connection = programs.candidate.connection
    _install_importers(connection, roots, proxied, module, helpers)
    job_server.seed_global_generators(seed)
    monitor = GlobalGeneratorMonitor()
    instance = Case(seed, Path(path) if path else None, key, lambda: programs.reference.proxy)
    try:
        evaluate = importlib.import_module(module).evaluate
        result = evaluate(programs.candidate.proxy, instance, *([] if answers is None else [answers]))
        if answers is not None and "asks" in result:
            return result
        if monitor.was_used:
            instance.random_sources.add(RandomSource.GLOBAL_GENERATOR)
        parsed = _parse_objectives(result, objectives) if objectives else _parse_judge_result(result)
        return parsed | {"random_sources": sorted(instance.random_sources)}
    finally:
        programs.candidate.resume_if_paused()
        require_intact_connection(programs.candidate.connection)


def run_acceptance_tests(
    peer: int,
    roots: list[str],
    proxied: list[str],
    paths: list[str],
    module: str = "",
    helpers: Sequence[str] = (),
) -> Any:
    from . import proxied_suite

    connection = Connection(socket.socket(socket.AF_UNIX, fileno=peer), copy_back=True)
    _install_importers(connection, roots, proxied, module, helpers)
    job_server.seed_global_generators(0)
    is_excused = _load_excused_tests(Path(roots[0], EXCUSED_TESTS_FILE))
    result = proxied_suite.run_proxied_tests(paths, "/work", is_excused)
    require_intact_connection(connection)
    return _mark_excused_tests(result, is_excused)


def main(sock: socket.socket) -> None:
    job_server.serve_requests(sock, {"case": partial(score_case, sock), "acceptance": run_acceptance_tests})


def warm_up_imports() -> None:
    if suite := sys.modules.get(f"{__package__}.proxied_suite"):
        suite.warm_up_imports()


def _install_importers(
    connection: Connection, roots: list[str], proxied: list[str], module: str, helpers: Sequence[str]
) -> None:
    sys.path[:0] = roots
    job_server.unload_modules([*proxied, module, *helpers])
    sys.meta_path.insert(0, _JudgeFinder(module, roots[0]))
    proxy_importer.install_import_hook(lambda: connection, proxied)


def _load_excused_tests(list_path: Path) -> Callable[[str], bool]:
    """Return a predicate for the tests listed in `list_path`.

    The user lists tests that cannot pass through the proxy, and they fail no candidate.
    """
    lines = list_path.read_text("utf-8-sig").splitlines() if list_path.is_file() else []
    names = {line.strip() for line in lines}

    def is_excused(test: str) -> bool:
        is_test = test.partition("::")[0].endswith(".py")  # excludes pytest's internal errors
        return is_test and not names.isdisjoint(("*", test, test.partition("[")[0], test.partition("::")[0]))

    return is_excused


def _mark_excused_tests(suite_result: dict[str, Any], is_excused: Callable[[str], bool]) -> dict[str, Any]:
    files = {error: error.partition("\n")[0] for error in suite_result["errors"]}
    failed = [test for test, status in suite_result["tests"].items() if status == "failed"]
    excused = dict.fromkeys(filter(is_excused, [*failed, *files.values()]), "excused")
    errors = [error for error, file in files.items() if file not in excused]
    return {**suite_result, "tests": {**suite_result["tests"], **excused}, "errors": errors}


def require_intact_connection(connection: Connection) -> None:
    """Fail the job if the candidate disconnected or violated the protocol, even if the judge caught the error."""
    if connection.broken:
        raise job_server.PeerError(connection.broken) from None


def _parse_judge_result(result: Any) -> dict[str, Any]:
    fields = dict(result) if isinstance(result, dict) else {"score": result}
    items = [_validate_score(item) for item in fields.pop("scores", ())]
    if "score" not in fields and not items:
        raise ValueError('the judge returned a dict with neither "score" nor "scores"')
    score = _validate_score(fields.pop("score")) if "score" in fields else math.fsum(items) / len(items)
    feedback = str(fields.pop("feedback", None) or "")[:MAX_FEEDBACK_LENGTH]
    metrics = [(str(name)[:64], float(value)) for name, value in fields.items() if _is_number(value)]
    return {"score": score, "items": items, "feedback": feedback, "metrics": dict(metrics[:MAX_METRICS])}


def _parse_objectives(result: Any, names: Sequence[str]) -> dict[str, Any]:
    """Like `_parse_judge_result`, for `judge.objectives`. The first objective is the score."""
    fields = dict(result) if isinstance(result, dict) else {}
    for name in names:
        if name not in fields:
            raise ValueError(f"judge.objectives names {name}, but the judge returned no dict with that key")
    objectives = {name: _validate_score(fields[name], f"the objective {name}") for name in names}
    parsed = _parse_judge_result(fields | {"score": objectives[names[0]], "scores": ()})
    return parsed | {"metrics": objectives | parsed["metrics"]}


def _is_number(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.generic, numpy.ndarray)) and value.ndim == 0:
        value = value.item()
    return isinstance(value, numbers.Real) and -MAX_MAGNITUDE <= float(value) <= MAX_MAGNITUDE


def _validate_score(value: Any, label: str = "a score") -> float:
    if not _is_number(value):
        description = value if isinstance(value, float) else f"a value of type {type(value).__name__}"
        raise ValueError(
            f"{label} must be a finite number within {MAX_MAGNITUDE:g}, and the judge gave {description}"
        )
    return float(value)
