"""The syntax and policy gates. They parse the candidate without running it, so their results are trusted.

The policy gate only rejects obvious violations early. The sandbox must be secure without it.
"""

from __future__ import annotations

import ast
import hashlib
import json
import os
import symtable
import sys
import tokenize
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from typing import Any

from ..runtime.bytecode_cache import compile_cached

# fmt: off
FORBIDDEN_BUILTINS = {"eval", "exec", "compile", "open", "input", "breakpoint", "globals", "locals", "vars", "help"}
INTROSPECTION_ATTRIBUTES = {
    "__base__", "__bases__", "__builtins__", "__closure__", "__code__", "__dict__", "__func__",
    "__getattribute__", "__globals__", "__import__", "__loader__", "__mro__", "__reduce__", "__reduce_ex__",
    "__self__", "__spec__", "__subclasses__", "__traceback__", "_getframe", "ag_frame", "cr_frame",
    "f_back", "f_builtins", "f_globals", "f_locals", "gi_frame", "tb_frame",
}
# Attributes of allowed modules, including their own imports, that give access outside the process.
SYSTEM_ACCESS_ATTRIBUTES = {
    "_os", "_sys", "bltns", "builtins", "ctypes", "ctypeslib", "environ", "execv", "f2py", "fromfile",
    "fromregex", "genfromtxt", "getenv", "import_module", "importorskip", "loadtxt", "memmap", "open_memmap",
    "popen", "Popen", "savetxt", "savez", "savez_compressed", "subprocess", "sys", "tofile", "urlopen",
}
# Like the above, but also common identifiers, so they are forbidden only as attributes of a library.
LIBRARY_ACCESS_ATTRIBUTES = {"fork", "load", "modules", "open", "os", "save", "socket", "system"}
# fmt: on
ATTRIBUTE_FUNCTIONS = {"getattr", "setattr", "delattr"}
ATTRIBUTE_PATH_FUNCTIONS = {"attrgetter", "methodcaller"}
INSTANCE_NAMES = {"self", "other", "cls"}
CHECKED_NODE_TYPES = {
    ast.Import,
    ast.ImportFrom,
    ast.Name,
    ast.Attribute,
    ast.Call,
    ast.Try,
    getattr(ast, "MatchClass", None),
}

Violations = Iterator[tuple[int, str]]


def check_files(files: dict[str, list[str] | None], local: Collection[str] = ()) -> dict[str, Any]:
    """Return the first failure, or each file's fingerprint.

    `files` maps each path to its allowed imports (None allows all).
    """
    fingerprints = {}
    violation = None
    for path, imports in files.items():
        with open(path, "rb") as stream:
            source = stream.read()
        try:
            structure, nodes = _parse_source(path, source)
        except SyntaxError as error:
            return {"gate": "syntax", "reason": f"{path}:{error.lineno or 1}: {error.msg}"}
        except (ValueError, RecursionError, MemoryError) as error:
            return {
                "gate": "syntax",
                "reason": f"{path} cannot be parsed: {str(error) or 'it is too complex'}",
            }
        fingerprints[path] = hashlib.sha256(structure).hexdigest()
        first_violation = imports is not None and min(
            _StaticChecker(source, nodes, imports, local).find_violations(), default=None
        )
        if first_violation and not violation:
            violation = {
                "gate": "policy",
                "reason": f"{path}:{first_violation[0]}: {first_violation[1][:200]} is not allowed",
            }
    return violation or {"fingerprints": fingerprints}


def _parse_source(path: str, source: bytes) -> tuple[bytes, list[Any]]:
    """Return a form of `source` that ignores comments and formatting, and the nodes that the policy gate
    checks.
    """
    if path.endswith(".json"):
        json.loads(source)
    if not path.endswith(".py"):
        return source, []
    tree = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    compile_cached(os.path.abspath(path), source)  # a stray `return` parses, but does not compile
    if b"coding" in source:
        _require_utf8_decoding(source)
    structure: list[Any] = []
    checked_nodes = []
    pending: list[Any] = [tree]
    for item in pending:  # one pass for both results: ast.dump and ast.walk take four times as long
        node_type = type(item)
        if node_type is list:
            structure.append([len(item)])
            pending += item
        elif isinstance(item, ast.AST):
            structure.append(node_type.__name__)
            for field in node_type._fields:
                pending.append(getattr(item, field, None))
            if node_type in CHECKED_NODE_TYPES:
                checked_nodes.append(item)
        else:
            structure.append(hex(item) if node_type is int else (item,))  # repr raises for very long integers
    return ascii(structure).encode(), checked_nodes


def _is_absent(package: str) -> bool:
    return package not in sys.modules and package not in sys.stdlib_module_names and not find_spec(package)


def _require_utf8_decoding(source: bytes) -> None:
    """Reject a coding declaration that changes the text.

    Under `coding: utf-7`, an apparent comment can be code.
    """
    declared_encoding = tokenize.detect_encoding(iter(source.splitlines(keepends=True)).__next__)[0]
    if source.decode(declared_encoding) != source.decode("utf-8-sig"):
        raise ValueError(f"it is UTF-8, but declares the coding {declared_encoding}")


class _StaticChecker:
    def __init__(
        self, source: bytes, nodes: list[Any], imports: Collection[str], local: Collection[str]
    ) -> None:
        self.source, self.nodes, self.imports, self.local = source, nodes, imports, local
        self.libraries: set[str] = set()  # names bound by imports, except the experiment's modules
        self.exempt_nodes: set[ast.expr] = set()  # name nodes that their enclosing call makes safe

    def find_violations(self) -> Violations:
        names = []
        guarded_nodes = {
            child for node in self.nodes if type(node) is ast.Try and node.handlers for child in node.body
        }
        for node in self.nodes:
            if type(node) is ast.Import or type(node) is ast.ImportFrom:
                yield from (
                    (node.lineno, f"importing {name}")
                    for name in self._find_forbidden_imports(node, node in guarded_nodes)
                )
        for node in self.nodes:  # a call comes before its parts
            node_type = type(node)
            if node_type is ast.Name:
                if node.id in INTROSPECTION_ATTRIBUTES:
                    yield node.lineno, node.id
                elif (
                    node.id in FORBIDDEN_BUILTINS or node.id in ATTRIBUTE_FUNCTIONS
                ) and node not in self.exempt_nodes:
                    names.append(node)
            elif node_type is ast.Attribute:
                if self._is_attribute_forbidden(node.value, node.attr):
                    yield node.lineno, f".{node.attr}"
            elif node_type is ast.Call:
                yield from self._find_forbidden_lookups(node)
            else:
                yield from (
                    (node.lineno, name)
                    for name in getattr(node, "kwd_attrs", ())
                    if name in INTROSPECTION_ATTRIBUTES
                )
        if names:
            yield from _find_builtin_references(names, symtable.symtable(self.source, "", "exec"))  # type: ignore[arg-type]

    def _find_forbidden_imports(self, node: ast.Import | ast.ImportFrom, is_in_try: bool) -> Iterator[str]:
        """In a `try` statement, a package that is not installed is optional: importing it can only fail."""
        relative = getattr(node, "level", 0)
        prefix = f"{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            name = prefix + alias.name
            package, *attributes = name.split(".")
            is_local = relative or package in self.local
            if not is_local:
                self.libraries.add(alias.asname or alias.name.partition(".")[0])
            is_allowed = relative or any(f"{name}.".startswith(f"{module}.") for module in self.imports)
            is_allowed = is_allowed or (is_in_try and not is_local and _is_absent(package))
            if not is_allowed or (
                INTROSPECTION_ATTRIBUTES
                if is_local
                else INTROSPECTION_ATTRIBUTES | SYSTEM_ACCESS_ATTRIBUTES | LIBRARY_ACCESS_ATTRIBUTES
            ).intersection(attributes):
                yield name

    def _is_attribute_forbidden(self, owner: ast.expr | None, name: str) -> bool:
        if name in INTROSPECTION_ATTRIBUTES:
            return not (name == "__dict__" and _is_instance_name(owner))
        if name in LIBRARY_ACCESS_ATTRIBUTES:
            return _get_root_name(owner) in self.libraries and (_get_root_name(owner), name) != (
                "json",
                "load",
            )
        return name in SYSTEM_ACCESS_ATTRIBUTES and not _is_instance_name(owner)

    def _find_forbidden_lookups(self, call: ast.Call) -> Violations:
        function = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
        first_argument = call.args[0] if call.args else None
        if function == "vars" and _is_instance_name(first_argument):
            self.exempt_nodes.add(call.func)
        elif function in ATTRIBUTE_FUNCTIONS and type(call.func) is ast.Name:
            self.exempt_nodes.add(call.func)
            name = _get_string_literal(call.args[1]) if len(call.args) > 1 else None
            if (
                self._is_attribute_forbidden(first_argument, name)
                if name
                else not _is_instance_name(first_argument)
            ):
                yield call.lineno, f"{function} with a computed or forbidden name"
        elif function in ATTRIBUTE_PATH_FUNCTIONS:
            paths = [_get_string_literal(argument) or "" for argument in call.args]
            if any(self._is_attribute_forbidden(None, name) for path in paths for name in path.split(".")):
                yield call.lineno, f"{function} with a forbidden name"


def _find_builtin_references(names: list[ast.Name], module: symtable.SymbolTable) -> Violations:
    """Yield the `names` that resolve to built-ins.

    A parameter named `input` shadows the built-in only in its scope.
    """
    bound = {
        symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()
    }
    reads = sorted((name.lineno, name.id) for name in names if type(name.ctx) is ast.Load)
    stores = {(name.lineno, name.id) for name in names if type(name.ctx) is ast.Store}
    first_stores = {name: line for line, name in sorted(stores, reverse=True)}
    bound -= {name for line, name in reads if first_stores.get(name) == line}  # as in `open = open`
    unresolved_names = {name for _, name in reads} - bound
    scopes = [module]
    for scope in scopes:
        scopes += scope.get_children()
        for name in unresolved_names.intersection(scope.get_identifiers()):
            symbol = scope.lookup(name)
            if symbol.is_referenced() and (scope is module or symbol.is_global()):
                lines = (line for line, read in reads if read == name and line >= scope.get_lineno())
                yield next(lines, scope.get_lineno()), name
                unresolved_names.remove(name)


def _is_instance_name(node: ast.expr | None) -> bool:
    return type(node) is ast.Name and node.id in INSTANCE_NAMES


def _get_string_literal(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _get_root_name(node: ast.expr | None) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
