"""The `ratchet` command's first step: it starts again under `python -I`, where no evolved file can shadow a module."""

import os
import sys

# -I drops the user's site-packages too, and Ratchet may be installed there.
BOOTSTRAP_CODE = "import site, sys; site.addsitedir(sys.argv.pop(1)); "
# Imports allocate many objects and little garbage, so collecting it at the default threshold wastes time.
CLI_CODE = (
    "import gc; gc.set_threshold(20_000); "
    "from ratchet.runner.cli import main; gc.freeze(); main(prog_name='ratchet')"
)


def build_command(code: str = CLI_CODE) -> list[str]:
    """What to run for an isolated `ratchet`, or for another of its programs. The arguments follow."""
    home = os.path.abspath(os.path.join(__file__, "..", "..", ".."))  # the directory that holds `ratchet`
    return [sys.executable, "-I", "-c", BOOTSTRAP_CODE + code, home]


def main() -> None:
    os.execv(sys.executable, [*build_command(), *sys.argv[1:]])
