"""Finds the imports and requirements of Python files by parsing them. No file is executed."""

import ast
import posixpath
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ....kernel.errors import UsageError
from ....kernel.experiment import python_modules
from ....sandbox.inside.candidate import static_checks
from ...runtime.project_requirements import RUNTIME_GROUP, read_requirement_groups

PROVIDED_MODULES = {
    "openevolve",
    "shinka",
    "pytest",
    "_pytest",
    "setuptools",
    "pkg_resources",
    "pip",
    "_typeshed",
}
DISTRIBUTION_BY_MODULE = {
    module: name.replace("_", "-") for name, module in python_modules.IMPORT_NAME_BY_DISTRIBUTION.items()
}


def parse_file(file: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes(), file.name)
    except SyntaxError as error:
        raise UsageError(f"{file}:{error.lineno or 1} is not valid Python: {error.msg}.") from None
    except (ValueError, RecursionError, MemoryError):
        raise UsageError(f"{file} cannot be parsed as Python.") from None


def list_function_names(tree: ast.Module) -> list[str]:
    return [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]


def omit_functions(tree: ast.Module) -> ast.Module:
    """An import inside a test function fails only that test, and may be meant for another Python version."""
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    return ast.Module([node for node in tree.body if not isinstance(node, definitions)], [])


def find_imports(tree: ast.AST, required_only: bool = False) -> set[str]:
    """Return the dotted names that `tree` imports.

    `required_only` omits optional imports, and those that importing the file never executes.
    """
    return set(_iterate_imports(tree, required_only))


def _iterate_imports(tree: ast.AST, required_only: bool) -> Iterator[str]:
    pending = [tree]
    for node in pending:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
        elif not (required_only and _is_optional(node)):
            pending += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))


def _is_optional(node: ast.AST) -> bool:
    if isinstance(node, ast.Try):
        return any(
            handler.type and re.search("Import|ModuleNotFound", ast.unparse(handler.type))
            for handler in node.handlers
        )
    return isinstance(node, ast.If) and bool(
        re.search("TYPE_CHECKING|__main__|version_info", ast.unparse(node.test))
    )


def get_local_module_names(paths: Iterable[str]) -> set[str]:
    """Return every name under which one of `paths` or their directories might be imported."""
    return {name for path in paths if path.endswith(".py") for name in path.removesuffix(".py").split("/")}


def filter_third_party_modules(names: Iterable[str], local_modules: Collection[str]) -> set[str]:
    top_level_names = {name.partition(".")[0] for name in names}
    return {
        top_level_name
        for top_level_name in top_level_names
        if top_level_name not in local_modules and not python_modules.is_standard_module(top_level_name)
    } - PROVIDED_MODULES


def read_declared_requirements(root: Path) -> tuple[list[str], list[str]]:
    """Return the project's runtime requirements, and those that it lists for development or as extras."""
    groups = read_requirement_groups(root)
    runtime_requirements = groups.pop(RUNTIME_GROUP)
    return [*map(str, runtime_requirements)], [
        str(requirement) for group in groups.values() for requirement in group
    ]


def infer_requirements(
    root: Path, required_modules: Collection[str], optional_modules: Collection[str], notes: list[str]
) -> list[str]:
    """Return a requirement for each top-level module, using the project's declaration if it has one."""
    runtime_lines, extra_lines = read_declared_requirements(root)
    line_by_module = {
        python_modules.get_import_name(line).lower(): line for line in [*extra_lines, *runtime_lines]
    }
    declared_lines = [
        line
        for line in runtime_lines
        if python_modules.get_import_name(line).lower() in map(str.lower, optional_modules)
    ]
    declared_lines += [
        line_by_module[name.lower()] for name in required_modules if name.lower() in line_by_module
    ]
    # A namespace package, such as `jaraco`, is provided by distributions such as `jaraco.functools`.
    namespaces = {name.lower() for name in required_modules} - line_by_module.keys()
    namespace_lines = {
        line: prefix
        for line in runtime_lines
        if (prefix := re.split(r"[._]", python_modules.get_import_name(line))[0]) in namespaces
    }
    declared_lines += namespace_lines
    inferred_names = sorted(
        DISTRIBUTION_BY_MODULE.get(name, name)
        for name in required_modules
        if name.lower() not in {*line_by_module, *namespace_lines.values()}
    )
    if inferred_names:
        notes.append(
            f"Requirements named after their imports, which you should check: {', '.join(inferred_names)}."
        )
    return sorted({*declared_lines, *inferred_names})


def infer_allowed_imports(
    root: Path,
    paths: Iterable[str],
    local_modules: Collection[str],
    requirement_lines: Iterable[str],
    notes: list[str],
) -> list[str] | str | None:
    """Return the `find_imports` value with which `paths` pass the policy gate, or None if the default suffices."""
    sources = [path for path in paths if posixpath.splitext(path)[1] == ".py"]
    default_modules = python_modules.get_default_imports(requirement_lines)
    used_modules = {name for path in sources for name in find_imports(parse_file(root / path))}
    extra_modules = {
        name
        for name in used_modules
        if name.partition(".")[0] not in {*local_modules, *default_modules} and name not in default_modules
    }
    if not passes_static_checks(root, sources, [*default_modules, *extra_modules], local_modules, notes):
        return "any"
    return sorted({*default_modules, *extra_modules} - {"__future__"}) if extra_modules else None


def passes_static_checks(
    root: Path,
    paths: Iterable[str],
    allowed_modules: list[str],
    local_modules: Collection[str],
    notes: list[str],
) -> bool:
    with warnings.catch_warnings(action="ignore"):
        report = static_checks.check_files(
            {str(root / path): [*allowed_modules, *local_modules] for path in paths}, local_modules
        )
    if "gate" in report:
        reason = report["reason"].removeprefix(f"{root}/")
        notes.append(
            f"`imports: any` turns the policy gate off, as the initial program would fail it ({reason})."
        )
    return "gate" not in report
