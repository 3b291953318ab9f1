"""Finds the file of the function that `speedup` is given, without importing it."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import NamedTuple

from ....kernel.errors import UsageError
from ....kernel.experiment.python_modules import ModuleLayout, is_test

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


class Target(NamedTuple):
    path: str
    module: str
    name: str  # a function, or Class.method

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


def get_module_name(path: str, paths: Collection[str]) -> str:
    return ModuleLayout.from_entry(path, paths).entry or ""


def find_target(text: str, paths: Collection[str]) -> Target:
    """`text` is MODULE:NAME. A file's path may stand for MODULE, and a dot or `::` for the colon."""
    path_set, text = {*paths}, text.strip().removesuffix("()").replace("::", ":")
    # A shallower file wins over a copy of the same package in, say, an examples directory.
    sources = sorted((path for path in paths if path.endswith(".py")), key=lambda path: -path.count("/"))
    path_by_module = {get_module_name(path, path_set): path for path in sources}
    module, separator, name = text.partition(":")
    if not separator:
        prefixes = [text[: match.start()] for match in re.finditer(r"\.", text)]
        module = next(filter(path_by_module.__contains__, reversed(prefixes)), "")
        name = "" if text in path_by_module or text in path_set else text.removeprefix(f"{module}.")
    if not (module and _DOTTED_NAME.fullmatch(name)):
        raise UsageError(
            f"`{text}` does not name a function of this project. Write MODULE:FUNCTION or MODULE:Class.method, "
            "or give no target to list the functions that take the most time."
        )
    file = module.replace("\\", "/").removeprefix("./")
    if not (path := file if file in path_set and file.endswith(".py") else path_by_module.get(module)):
        suggestions = [f"; did you mean {one}?" for one in get_close_matches(module, path_by_module, 1)]
        raise UsageError(f"The project has no module {module}{''.join(suggestions) or '.'}")
    if is_test(path):
        raise UsageError(f"{path} is a test file. Name a function that the tests call.")
    return Target(path, get_module_name(path, path_set), name)
