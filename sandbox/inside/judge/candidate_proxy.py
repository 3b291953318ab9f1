"""The judge's connection to a candidate, and the `candidate` argument of `evaluate`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ..protocol.codec import CannotCross
from . import object_proxies
from .module_proxy import ModuleProxy, read_module_attribute
from .rpc_client import ConnectionBroken, RpcClient

if TYPE_CHECKING:
    from socket import socket
    from subprocess import CompletedProcess

__all__ = ["Candidate", "CannotCross", "Connection", "ConnectionBroken"]
_SHUT_RDWR = 2  # socket.SHUT_RDWR, without importing the module

CallTimer = Callable[[Callable[[], Any]], tuple[Any, float]]


def time_call(call: Callable[[], Any]) -> tuple[Any, float]:
    start_time = perf_counter()
    return call(), perf_counter() - start_time


class Connection:
    """The judge's connection to one candidate process.

    Calls are serialized by a lock, and callbacks may reenter.
    """

    def __init__(self, sock: socket, copy_back: bool, timer: CallTimer = time_call) -> None:
        self.client = RpcClient(sock, copy_back)
        self.candidate = Candidate(self.client, timer)

    @property
    def broken(self) -> str | None:
        """The error message if the candidate disconnected or violated the protocol, else None."""
        return self.client.broken

    def import_module(self, dotted_name: str) -> Any:
        """Import `dotted_name` in the candidate's process, and return its proxy."""
        self.client.get_module_id(dotted_name)
        return ModuleProxy(dotted_name, lambda: self.client)

    def close(self) -> None:
        """Close the socket, which also unblocks a thread that is waiting for a reply."""
        self.client.closed = True
        with suppress(OSError):
            self.client.sock.shutdown(_SHUT_RDWR)
        self.client.sock.close()


class Candidate:
    """A proxy for the entry module's attributes, plus the methods `run`, `run_program` and `timed`."""

    def __init__(self, client: RpcClient, timer: CallTimer) -> None:
        vars(self).update(__client__=client, __timer__=timer)

    def __getattr__(self, name: str) -> Any:
        if object_proxies.is_dunder(name):
            raise AttributeError(name)
        value = read_module_attribute(self.__client__, None, name)
        if (None, name) in self.__client__.function_cache:
            vars(self)[name] = value  # cached, so later lookups bypass __getattr__
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        client = self.__client__
        client.function_cache.clear()
        vars(self).pop(name, None)
        client.send_operation(client.get_module_id(None), "setattr", name, value)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the entry module's `run` if it defines one. Otherwise call `run_program(argv, stdin=b"")`."""
        try:
            entry_function = read_module_attribute(self.__client__, None, "run")
        except AttributeError:
            return self.run_program(*args, **kwargs)
        return entry_function(*args, **kwargs)

    def run_program(self, argv: Sequence[Any], stdin: bytes = b"") -> CompletedProcess[bytes]:
        """Run `argv` in the candidate's container, even if the entry module defines `run`."""
        from subprocess import CompletedProcess

        if isinstance(argv, (str, bytes)) or not isinstance(stdin, (bytes, bytearray)):
            raise TypeError('run takes a list and bytes, as in candidate.run(["./solver"], stdin=b"1 2")')
        process_result = self.__client__.send_operation(0, "run", tuple(map(os.fspath, argv)), bytes(stdin))
        if type(process_result) is not tuple or tuple(map(type, process_result)) != (int, bytes, bytes):
            raise CannotCross("the candidate's answer is not that of a finished program")
        return CompletedProcess(argv, *process_result)

    def timed(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, float]:
        """Call the entry module's function `name`.

        Return its result and its duration in seconds, which the candidate cannot influence except by being fast.
        """
        client = self.__client__
        function = read_module_attribute(client, None, name)
        if not object_proxies.is_proxy(function):
            raise TypeError(f"the candidate's {name} is not a function")
        with client.lock:
            result, seconds = self.__timer__(lambda: function(*args, **kwargs))
            for entry in client.shared.entries.values():
                entry.two_way = False
            if client.reply_had_handles:
                raise CannotCross(
                    f"{name} returned an object that stays with the candidate, so work could be put off "
                    "until after the clock stops. Return plain data: a list, not a generator or an instance."
                )
        return result, seconds
