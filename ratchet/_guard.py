"""Prevents Ratchet from importing evolved files, in a process that did not start under `python -I`.

A script or notebook in an experiment has that directory on `sys.path`, where an evolved `yaml.py` would be
found first. Ratchet and its libraries import lazily, so each import is checked: if Ratchet is on the call
stack, experiment directories are not searched. The script's own imports are unaffected. This module uses only
modules that Python loads at startup.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec, PathFinder
    from types import FrameType
else:
    from _frozen_importlib_external import PathFinder  # `importlib` itself could be shadowed

# A thread's stack does not show which package started it, so imports in every such thread are guarded.
GUARDED_PACKAGES = ("ratchet", "threading")
# identify an experiment, or a project built from a seed
MARKER_FILES = ("ratchet.yaml", ".ratchet/ledger.sqlite3")
INSTALL_DIRECTORY = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__))
STANDARD_ARCHIVE = (
    f"{os.path.dirname(STANDARD_LIBRARY)}/python{sys.version_info.major}{sys.version_info.minor}.zip"
)

_installation_entries: set[str] = set()  # a cache, because resolving every entry would slow each import


class ImportGuard:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if path is not None or not _is_guarded_import(sys._getframe(1)):
            return None
        safe_entries = [
            entry for entry in sys.path if isinstance(entry, str) and not _is_inside_experiment(entry)
        ]
        if len(safe_entries) == len(sys.path):
            return None
        module_spec = PathFinder.find_spec(name, safe_entries)
        if not module_spec and PathFinder.find_spec(name):  # such as a library's optional import
            raise ModuleNotFoundError(f"Ratchet does not import {name!r} from an experiment", name=name)
        return module_spec


def install_import_guard() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), ImportGuard)


def _is_guarded_import(frame: "FrameType | None") -> bool:
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] not in GUARDED_PACKAGES:
        frame = frame.f_back
    return frame is not None


def _is_inside_experiment(entry: str) -> bool:
    """Python and its packages may be installed inside an experiment, but are not evolved files."""
    if entry in _installation_entries:
        return False
    try:
        directory = os.path.realpath(entry)
    except FileNotFoundError:  # the working directory was deleted
        return False
    is_installed = directory == INSTALL_DIRECTORY or os.path.basename(directory) in (
        "site-packages",
        "dist-packages",
    )
    if is_installed or directory == STANDARD_ARCHIVE or f"{directory}/".startswith(f"{STANDARD_LIBRARY}/"):
        if os.path.isabs(entry):
            _installation_entries.add(entry)
        return False
    while directory != "/":
        if any(os.path.exists(f"{directory}/{marker}") for marker in MARKER_FILES):
            return True
        directory = os.path.dirname(directory)
    return False
