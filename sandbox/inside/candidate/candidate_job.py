"""A job in the candidate's container. After it has loaded the candidate, its responses are untrusted."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import socket
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..runtime import job_server
from . import judge_object_proxies, static_checks
from .command_job import CommandProcess
from .rpc_server import serve_rpc

if TYPE_CHECKING:
    from ..diagnostics.profiler import Profiler


class CandidateJob:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.modules: list[ModuleType] = []
        self.stored_argument: list[Any] = []
        self._profiler: Profiler | None = None
        self._prints_exceptions = False

    def load_modules(
        self,
        roots: list[str],
        local: list[str],
        modules: list[str],
        seed: int,
        alias: str = "",
        kept: Any = (),
        prints_exceptions: bool = False,
    ) -> None:
        """Import `modules`, of which the first is the entry.

        `kept` is stored as the last argument of calls that set `with_kept`. With `prints_exceptions`, the
        traceback of each exception that is sent to the judge also goes to this job's output.
        """
        self.stored_argument, self._prints_exceptions = kept, prints_exceptions
        sys.path[:0] = roots
        job_server.unload_modules(local)
        job_server.seed_global_generators(seed)
        self.modules = [importlib.import_module(name) for name in modules]
        if alias:
            sys.modules[alias] = self.modules[0]

    def get_signatures(self, names: list[str] | None, local: list[str]) -> dict[str, str]:
        """Return the signatures of `names`, or if None, of all public functions and classes defined in
        `local`.
        """
        members = {name: value for module in self.modules for name, value in vars(module).items()}
        if names is None:
            names = [
                name for name, value in members.items() if name[0] != "_" and _is_local_callable(value, local)
            ]
        return {name: _format_signature(members[name]) for name in names if name in members}

    def call_function(
        self, module: str, name: str, arguments: list[Any], seed: int, with_kept: bool = False
    ) -> Any:
        job_server.seed_global_generators(seed)
        return getattr(sys.modules[module], name)(
            *arguments, *([list(self.stored_argument)] if with_kept else [])
        )

    def call_batch(self, optional_calls: dict[str, Any], module: str, name: str, **call: Any) -> Any:
        """Call `name`, then each function of `optional_calls` that `module` has, with its one argument."""
        results = {name: self.call_function(module, name, **call)}
        for optional_name, argument in optional_calls.items():
            if function := getattr(sys.modules[module], optional_name, None):
                results[optional_name] = function(argument)
        return results

    def run_tests(self, paths: list[str]) -> Any:
        from ..runtime import pytest_runner

        return pytest_runner.run_tests(paths, "/work")

    def enable_profiling(self, paths: list[str]) -> None:
        """Make `serve_judge` profile the functions in `paths`. Callbacks and warm-up calls are not counted."""
        from ..diagnostics.profiler import Profiler

        warm_up_file = os.path.join(os.path.dirname(os.path.dirname(__file__)), "speedup", "warm_up.py")
        self._profiler = Profiler("/work", paths, [judge_object_proxies.__file__, warm_up_file])

    def serve_judge(self) -> Any:
        """Serve the judge's RPC requests until end of file. Then return the profiler's report, or exit."""
        with self._profiler or contextlib.nullcontext():
            serve_rpc(self.sock, self.modules[0] if self.modules else None, self._prints_exceptions)
        return self._profiler.build_report() if self._profiler else os._exit(0)


def main(sock: socket.socket) -> None:
    # Otherwise a surviving child process would keep the socket open after the job exits.
    os.register_at_fork(after_in_child=sock.close)
    job, command = CandidateJob(sock), CommandProcess()
    operations: dict[str, Callable[..., Any]] = {
        "check": static_checks.check_files,
        "load": job.load_modules,
        "describe": job.get_signatures,
        "call": job.call_function,
        "call_batch": job.call_batch,
        "test": job.run_tests,
        "profile": job.enable_profiling,
        "serve": job.serve_judge,
        "start_command": command.start_command,
        "wait_for_command": command.wait_for_command,
        "finish_command": command.finish_command,
    }
    job_server.serve_requests(sock, operations)


def warm_up_imports() -> None:
    """Run the static checks on Ratchet's own code in the fork server, so that jobs inherit the warm caches."""
    static_checks.check_files({job_server.__file__: []})
    _format_signature(job_server.serve_requests)


def _is_local_callable(value: object, local_modules: list[str]) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).partition(".")[0] in local_modules


def _format_signature(value: Any) -> str:
    """Format what callers depend on: each parameter's name and kind, and whether it is optional."""
    if not callable(value):
        return " as a value"
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return "(...)"
    bare_parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.empty if parameter.default is parameter.empty else ...,
        )
        for parameter in parameters
    ]
    return str(inspect.Signature(bare_parameters)).replace("Ellipsis", "...")
