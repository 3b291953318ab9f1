"""Derives an experiment from an existing Python project."""

import ast
import posixpath
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml

from ....kernel.errors import UsageError
from ....kernel.experiment import python_modules
from ....kernel.experiment.project_test_layout import (
    TEST_DIRECTORY_NAMES,
    UNITTEST_FILE_NAMES,
    find_test_roots,
    is_under,
    read_pytest_config,
)
from ....kernel.experiment.write_boundary import WriteBoundary
from ....kernel.git.repository import Repo
from ....kernel.names import ACCEPTANCE, CONFIG, POLICIES
from ...common import sensitive_files
from ...runtime.layer_staging import has_policies
from . import source_analysis

MAX_LISTED_SUITES = 5
NON_SOURCE_NAMES = {
    *TEST_DIRECTORY_NAMES, "bench", "benchmarks", "build", "conftest", "dist", "doc", "docs", "examples", "judge",
    "manage", "noxfile", "scripts", "setup", "tasks", "tools",
}  # fmt: skip
JUDGE_TEMPLATE = '''"""Scores a candidate. It runs in a container of its own, and no candidate can read or change it."""


def evaluate(candidate, case):
    """A starter that scores all candidates alike, so none is promoted until you say what "better" means.

    Make an input with `case.random`, call the candidate, check its answer, and work out the score here:

        data = case.random.choices(range(1000), k=10_000)
        answer, seconds = candidate.timed("{function}", data)
        assert answer == expected(data)
        return -seconds
    """
    return {{"score": 0.0, "feedback": "This is the starter judge, which measures nothing yet."}}
'''


def generate_experiment_files(
    root: Path, paths: Sequence[str], notes: list[str], submodule_files: Sequence[str] = ()
) -> dict[str, str]:
    """Return the files that turn the project at `root` into an experiment."""
    config = derive_project_config(root, paths, notes, submodule_files)
    judge, files = _select_judge(root, config["entry"], notes)
    goal, limits = f"Improve {root.name}, and keep its tests passing.", config.pop("limits")
    return {**files, CONFIG: to_yaml({"goal": goal, **config, "judge": {"file": judge}, "limits": limits})}


def derive_project_config(
    root: Path,
    paths: Sequence[str],
    notes: list[str],
    submodule_files: Sequence[str] = (),
    *,
    entry: str | None = None,
    scripts: Sequence[ast.Module] = (),
) -> dict[str, Any]:
    """Return the keys of ratchet.yaml that follow from the project's files. An unset key is None.

    With `entry`, only its package and those that it imports are evolvable. The imports of `scripts` are installed.
    """
    python_paths = [path for path in paths if path.endswith(".py") and "/." not in f"/{path}"]
    suites = find_test_roots(root, (path for path in python_paths if not _is_ratchet_path(root, path)))
    source_paths = [path for path in python_paths if not is_under(path, suites)]
    if entry:
        globs = _select_imported_sources(root, entry, [entry, *source_paths], {*paths})
    else:
        globs, entry = _select_sources(root, source_paths)
    boundary = WriteBoundary(globs, suites, ())
    sources = [path for path in python_paths if boundary.allows_path(path)]
    tests = [path for path in python_paths if any(f"{path}/".startswith(f"{suite}/") for suite in suites)]
    local_modules = source_analysis.get_local_module_names([*python_paths, *submodule_files])
    trees = [*scripts, *(source_analysis.parse_file(root / path) for path in sources)]
    trees += [
        source_analysis.omit_functions(source_analysis.parse_file(root / path))
        for path in tests
        if _is_needed_test(path)
    ]
    required_modules, all_modules = (
        source_analysis.filter_third_party_modules(
            (name for tree in trees for name in source_analysis.find_imports(tree, required_only)),
            local_modules,
        )
        for required_only in (True, False)
    )
    requirement_lines = source_analysis.infer_requirements(root, required_modules, all_modules, notes)
    top_level_names = python_modules.ModuleLayout.from_entry(entry, python_paths).get_top_level_names(
        python_paths
    )
    return {
        "evolvable": globs,
        "entry": entry,
        "imports": source_analysis.infer_allowed_imports(
            root, sources, top_level_names, requirement_lines, notes
        ),
        "requirements": requirement_lines or None,
        "project_tests": _select_suite_paths(root, suites) or None,
        "limits": {"seconds": 300, "memory": "2g", "pids": 256, "scratch": "512m"},  # sized for a test suite
    }


def find_ignored_package_data(repo: Repo, paths: Sequence[str]) -> list[str]:
    """Return the data files that a source distribution ships in its packages, and its .gitignore matches."""
    if "PKG-INFO" not in paths or repo.resolve_commit():
        return []
    packages = [posixpath.dirname(path) for path in paths if path.endswith("/__init__.py")]
    return [
        path
        for path in repo.read_git_records("ls-files", "--others", "--ignored", "--exclude-standard")
        if is_under(path, packages) and not path.endswith((".py", "/"))
        if not (
            sensitive_files.is_tool_artifact(path)
            or sensitive_files.has_secret_name(path)
            or sensitive_files.find_secret_line(repo.root / path)
        )
    ]


def create_no_source_error(root: Path) -> UsageError:
    return UsageError(
        f"{root} is not empty, and has neither {CONFIG} nor Python source to adopt. "
        f"Write a {CONFIG} with `goal` and `evolvable`, and a judge/judge.py, or give a new directory."
    )


def to_yaml(config: dict[str, Any]) -> str:
    values = {key: value for key, value in config.items() if value is not None}
    return yaml.dump(
        values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110
    )


class _Dumper(yaml.SafeDumper):
    """Writes a multi-line string in block style, which is easier to edit."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _is_ratchet_path(root: Path, path: str) -> bool:
    return is_under(path, [ACCEPTANCE, "judge"]) or (is_under(path, [POLICIES]) and has_policies(root))


def _is_needed_test(path: str) -> bool:
    """Whether the imports of `path` become requirements. Those of examples and benchmarks do not."""
    is_auxiliary = path.partition("/")[0] in NON_SOURCE_NAMES - {*TEST_DIRECTORY_NAMES}
    return not is_auxiliary and (python_modules.is_test(path) or "conftest" in path)


def _select_suite_paths(root: Path, test_roots: Sequence[str]) -> list[str]:
    """Return the value of `project_tests`. `.` leaves the collection to pytest's own configuration."""
    config = read_pytest_config(root)
    if config.get("testpaths"):
        return ["."]
    unittest_files = [path for path in test_roots if posixpath.basename(path) in UNITTEST_FILE_NAMES]
    if "--doctest" in str(config.get("addopts")) or len(test_roots) > MAX_LISTED_SUITES:
        return [".", *unittest_files]
    return list(test_roots)


def _select_imported_sources(
    root: Path, entry: str, sources: Sequence[str], paths: Collection[str]
) -> list[str]:
    """Return a glob for the top-level module that contains `entry`, and for each local one that it imports."""
    import_root = python_modules.ModuleLayout.from_entry(entry, paths).roots[0]
    prefix = f"{import_root}/" if import_root else ""
    paths_by_module: dict[str, list[str]] = {}
    for path in sources:
        if path.startswith(prefix):
            paths_by_module.setdefault(
                path.removeprefix(prefix).partition("/")[0].removesuffix(".py"), []
            ).append(path)
    names = [next(iter(paths_by_module))]
    for name in names:
        trees = (source_analysis.parse_file(root / path) for path in paths_by_module[name])
        imported = {
            module.partition(".")[0] for tree in trees for module in source_analysis.find_imports(tree)
        }
        names += sorted(imported.intersection(paths_by_module).difference(names))
    return [_build_module_glob(prefix, name, sources) for name in names]


def _build_module_glob(prefix: str, name: str, paths: Collection[str]) -> str:
    return f"{prefix}{name}.py" if f"{prefix}{name}.py" in paths else f"{prefix}{name}/**/*.py"


def _select_sources(root: Path, python_paths: Sequence[str]) -> tuple[list[str], str]:
    """Return the evolvable globs and the entry path."""
    source_prefix = "src/" if any(path.startswith("src/") for path in python_paths) else ""
    source_prefix = "" if "src/__init__.py" in python_paths else source_prefix
    paths_by_module: dict[str, list[str]] = {}
    for path in python_paths:
        name = path.removeprefix(source_prefix).partition("/")[0].removesuffix(".py")
        is_source = name.isidentifier() and name not in NON_SOURCE_NAMES and not name.startswith("__")
        if path.startswith(source_prefix) and is_source and not python_modules.is_test(path):
            paths_by_module.setdefault(name, []).append(path)
    paths_by_module = {
        name: files for name, files in paths_by_module.items() if files[0] != "policies/prompts.py"
    }
    if not paths_by_module:
        raise create_no_source_error(root)
    project_name = re.sub(r"\W", "_", root.name.lower())

    def get_rank(name: str) -> tuple[bool, bool, int]:
        size = sum((root / path).stat().st_size for path in paths_by_module[name])
        return (
            name.lower() in project_name.split("_") or name.lower() == project_name,
            len(paths_by_module[name]) > 1,
            size,
        )

    names = sorted(paths_by_module, key=get_rank, reverse=True)
    globs = [_build_module_glob(source_prefix, name, python_paths) for name in names]
    entry = min(
        paths_by_module[names[0]],
        key=lambda path: (path.count("/"), posixpath.basename(path) != "__init__.py"),
    )
    return globs, entry


def _select_judge(root: Path, entry: str, notes: list[str]) -> tuple[str, dict[str, str]]:
    path = "judge/judge.py"
    if (root / path).is_file() and "evaluate" in source_analysis.list_function_names(
        source_analysis.parse_file(root / path)
    ):
        return path, {}
    if (root / "judge").exists() or (root / "judge.py").exists():
        path = "ratchet_judge/scoring.py"
    public_functions = [
        name
        for name in source_analysis.list_function_names(source_analysis.parse_file(root / entry))
        if not name.startswith("_")
    ]
    notes.append(f"Say what is better in {path}, and give the goal in {CONFIG}.")
    return path, {path: JUDGE_TEMPLATE.format(function=[*public_functions, "solve"][0])}
