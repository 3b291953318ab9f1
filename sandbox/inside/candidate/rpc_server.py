"""The candidate's RPC server, which handles the judge's requests. It is untrusted: the candidate can patch it."""

from __future__ import annotations

import os
import sys
import warnings
from _thread import RLock
from functools import partial
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..protocol import class_descriptions, value_types
from ..protocol.channel import (
    CALL,
    CALL_WITH_KEYWORDS,
    OPERATION,
    RAISED,
    RESULT,
    WARNING_CALLBACK_ID,
    Channel,
)
from ..protocol.codec import CannotCross, Codec, ObjectDescriptor
from . import judge_object_proxies

if TYPE_CHECKING:
    from socket import socket

MAX_TRACEBACK_LENGTH = 8000
MAX_WARNINGS = 100


def serve_rpc(sock: socket, entry: ModuleType | None, prints_exceptions: bool = False) -> None:
    """Handle requests until the judge disconnects."""
    server = _RpcServer(sock, entry, prints_exceptions)
    try:
        with server.lock:
            server.handle_requests(is_outermost=True)
    except (EOFError, ConnectionError):
        return


class _RpcServer(Channel):
    def __init__(self, sock: socket, entry: ModuleType | None, prints_exceptions: bool = False) -> None:
        super().__init__(sock, is_judge=False)
        self._prints_exceptions = prints_exceptions
        # Released only while candidate code runs, so that its threads can call the judge.
        self.lock = RLock()
        self._entry, self._pid = entry, os.getpid()
        self._objects: dict[int, Any] = {0: None}
        self._object_ids: dict[int, int] = {}
        self._id_counter = count(1)
        self._encoded_hierarchies: dict[int, bytes] = {}
        self._judge_proxies: dict[int, Any] = {}
        self._judge_proxy_ids: dict[int, int] = {}

    def handle_requests(self, is_outermost: bool = False) -> tuple[int, list[Any]]:
        """Handle requests until the reply to a callback arrives. Return that reply's kind and values."""
        lock, objects = self.lock, self._objects
        while True:
            kind, target, args = self.receive_frame()
            if kind >= RESULT:
                return kind, args
            is_attribute = kind == OPERATION and args[0] == "getattr"
            try:
                if is_outermost:
                    lock.release()
                try:
                    if self.copy_back:
                        result = self._execute_with_warnings(kind, objects[target], args)
                    elif kind == CALL:
                        result = objects[target](*args)
                    else:
                        result = self._execute_request(kind, objects[target], args)
                finally:
                    del args  # containers that the candidate did not retain need no change tracking
                    if is_outermost:
                        lock.acquire()
                frame = self.encode_frame(RESULT, 0, (result,), is_attribute)
                del result
            except BaseException as error:  # noqa: BLE001 - the candidate's code, sys.exit() included
                frame = self._encode_error_frame(error)
            self.sock.sendall(frame)

    def _execute_request(self, kind: int, target: Any, args: list[Any]) -> Any:
        if kind == OPERATION:
            return getattr(self, "_do_" + args[0])(target, *args[1:])
        return target(*args) if kind == CALL else target(*args[1:], **dict(args[0]))

    def _execute_with_warnings(self, kind: int, target: Any, args: list[Any]) -> Any:
        """Execute a request and forward its warnings to the judge, for `pytest.warns`."""
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("default")
                return self._execute_request(kind, target, args)
        finally:
            for warning in caught[:MAX_WARNINGS]:
                self.call_judge(WARNING_CALLBACK_ID, (warning.message,), {})

    def call_judge(self, object_id: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the judge's function `object_id`."""
        if os.getpid() != self._pid:
            raise CannotCross("a child process cannot call the judge's functions: use threads")
        with self.lock:
            self.sock.sendall(
                self.encode_frame(CALL_WITH_KEYWORDS, object_id, (tuple(kwargs.items()), *args))
            )
            kind, (result,) = self.handle_requests()
        if kind == RAISED:
            raise result
        return result

    def _encode_error_frame(self, error: BaseException) -> bytearray:
        text = ""
        if not isinstance(error, StopIteration) or error.__traceback__.tb_next:  # type: ignore[union-attr]
            text = _format_traceback(error)
        if self._prints_exceptions:
            os.write(2, text.encode(errors="replace"))
        while True:
            try:
                return self.encode_frame(RAISED, 0, (error, text))
            # Each failure releases one shared container that cannot be encoded.
            except CannotCross as encoding_error:
                error = CannotCross(str(encoding_error))

    def _register_object(self, value: Any) -> int:
        if id(value) not in self._object_ids:
            self._object_ids[id(value)] = object_id = next(self._id_counter)
            self._objects[object_id] = value
        return self._object_ids[id(value)]

    def _encode_class_hierarchy(self, value_type: type) -> bytes:
        """Encode `value_type` and its ancestors, bases first.

        Sent with every handle, so frames are self-contained.
        """
        object_id = self._register_object(value_type)
        if object_id not in self._encoded_hierarchies:
            self._encoded_hierarchies[object_id] = Codec().encode(
                [
                    (
                        self._register_object(ancestor),
                        str(ancestor.__module__),
                        ancestor.__qualname__,
                        [self._register_object(base) for base in ancestor.__bases__ if base is not object],
                        class_descriptions.get_class_traits(ancestor),
                    )
                    for ancestor in value_type.__mro__[-2::-1] or (object,)
                ]
            )
        return self._encoded_hierarchies[object_id]

    def substitute_object(self, value: Any) -> Any:
        """Return what is sent for a `value` that is not plain data, usually the descriptor of a handle to it."""
        value_type = type(value)
        if id(value) in self._judge_proxy_ids:
            return ObjectDescriptor(("yours", self._judge_proxy_ids[id(value)]))
        if issubclass(value_type, type):
            return ObjectDescriptor(("class", self._encode_class_hierarchy(value)))
        if issubclass(value_type, ModuleType) and sys.modules.get(name := value.__name__) is value:
            return ObjectDescriptor(("module", name))
        if issubclass(value_type, BaseException):
            return self._describe_error(value)
        data = value_types.get_base_value(value)
        if data is not None:
            is_record = hasattr(value_type, "_fields") or hasattr(value_type, "__members__")
            if type(data).__name__ == "ndarray" or not (self.copy_back or is_record):
                return data
            if type(data) not in value_types.IMMUTABLE_BASES:
                data = None
        elif class_descriptions.get_compared_fields(value_type) is not None and _is_hashable(value):
            data = class_descriptions.get_comparable_contents(value)
        return ObjectDescriptor(
            ("handle", self._encode_class_hierarchy(value_type), self._register_object(value), data)
        )

    def _describe_error(self, error: BaseException, with_cause: bool = True) -> ObjectDescriptor:
        try:
            text = str(error)
        except Exception:  # noqa: BLE001 - the candidate's __str__
            text = "<str() failed>"
        args = class_descriptions.get_exception_arguments(error)
        try:
            Codec().encode(args)
        except CannotCross:
            args = (text,)
        parts = ("error", self._encode_class_hierarchy(type(error)), self._register_object(error), args, text)
        if with_cause and self.copy_back and error.__suppress_context__:  # it was raised with `from`
            cause = error.__cause__
            return ObjectDescriptor((*parts, None if cause is None else self._describe_error(cause, False)))
        return ObjectDescriptor(parts)

    def build_object(self, name: str, parts: list[Any]) -> Any:
        """Return the proxy for a judge object, or the local object that a handle refers to."""
        if name == "yours":
            return self._objects[parts[0]]
        if name == "module":
            return import_module(parts[0])
        if name == "namedtuple":
            return judge_object_proxies.create_namedtuple_class(*parts[:2])(*parts[2])
        if name == "error class":
            return class_descriptions.find_standard_exception(*parts) or Exception
        if name == "pattern":
            return import_module("re").compile(*parts)
        if name not in ("function", "iterator", "token", "error"):
            return super().build_object(name, parts)
        object_id = parts[0]
        if object_id not in self._judge_proxies:
            proxy: Any = object()
            if name == "error":
                proxy = judge_object_proxies.create_exception(*parts[1:])
            elif name != "token":
                proxy = judge_object_proxies.Callback(partial(self.call_judge, object_id), parts[1])
            self._judge_proxies[object_id] = proxy = (
                judge_object_proxies.Iterator(proxy) if name == "iterator" else proxy
            )
            self._judge_proxy_ids[id(proxy)] = object_id
        return self._judge_proxies[object_id]

    # An OPERATION request names one of the following methods by its suffix.

    def _do_entry(self, _: None) -> ModuleType:
        if self._entry is None:
            raise AttributeError("the entry is not a Python module: use candidate.run(argv)")
        return self._entry

    def _do_module(self, _: None, name: str | None) -> int:
        return self._register_object(import_module(name) if name else self._do_entry(None))

    def _do_getattr(self, target: Any, name: str) -> Any:
        return getattr(target, name)

    def _do_setattr(self, target: Any, name: str, value: Any) -> None:
        setattr(target, name, value)

    def _do_delattr(self, target: Any, name: str) -> None:
        delattr(target, name)

    def _do_dir(self, target: Any) -> list[str]:
        return dir(target)

    def _do_public(self, module: ModuleType) -> list[str]:
        return list(getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")]))

    def _do_special(self, target: Any, name: str, *args: Any) -> Any:
        if name == "__exit__":
            args = (None, None, None) if args[0] is None else (type(args[0]), args[0], args[0].__traceback__)
        method = getattr(type(target), name, None)
        if method is None:
            raise TypeError(f"{type(target).__name__!r} object has no {name}")
        result = method(target, *args)
        return value_types.get_base_value(result) if name in ("__repr__", "__str__", "__format__") else result

    def _do_contents(self, target: Any) -> Any:
        return class_descriptions.get_comparable_contents(target)

    def _do_copy(self, target: Any, name: str) -> Any:
        return getattr(import_module("copy"), name)(target)

    def _do_release(self, _: None, object_ids: tuple[int, ...]) -> None:
        for object_id in object_ids:
            del self._object_ids[id(self._objects.pop(object_id))]

    def _do_run(self, _: None, argv: tuple[str, ...], stdin: bytes) -> tuple[int, bytes, bytes]:
        import subprocess

        process = subprocess.run(argv, input=stdin, capture_output=True, check=False)
        return process.returncode, process.stdout, process.stderr


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return bool(type(value).__dataclass_params__.frozen)


def _format_traceback(error: BaseException) -> str:
    """Format the traceback of `error` without this module's leading frames."""
    start = error.__traceback__
    while start and start.tb_frame.f_globals is globals():
        start = start.tb_next
    if start is None:
        return ""
    import traceback

    return "".join(traceback.format_exception(type(error), error, start))[-MAX_TRACEBACK_LENGTH:]
