"""The judge's RPC client: sends requests, serves callbacks, and treats all received data as untrusted."""

from __future__ import annotations

import sys
import warnings
from _thread import RLock
from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from typing import TYPE_CHECKING, Any

from ..protocol import class_descriptions, value_types
from ..protocol.channel import CALL_WITH_KEYWORDS, OPERATION, RAISED, RESULT, Channel
from ..protocol.codec import CannotCross, MalformedFrameError, ObjectDescriptor
from . import object_proxies, proxy_classes
from .module_proxy import ModuleProxy
from .object_proxies import RemoteReference

if TYPE_CHECKING:
    from socket import socket

__tracebackhide__ = True  # hides this module's frames in pytest tracebacks

MAX_CLASSES = 5000
MAX_ANCESTORS = 64
MAX_NOTE_LENGTH = 8000
_HANDLE_COST = 4  # in containers: the memory of a handle, its dict and its reference


class ConnectionBroken(Exception):
    """The candidate disconnected or violated the protocol, or the connection was closed."""


class RpcClient(Channel):
    """The RPC connection to the candidate for one case."""

    def __init__(self, sock: socket, copy_back: bool) -> None:
        super().__init__(sock, is_judge=True)
        if copy_back:
            self.enable_copy_back()
        self.lock, self.peer_role = RLock(), "candidate"
        self.broken: str | None = None
        self.closed = self.decoding = False
        self.reply_had_handles = False
        self.on_next_request: Callable[[], object] | None = None  # resumes a paused program
        self.classes: dict[int, type] = {}
        self.exception_wrappers: dict[type, type] = {}
        self.module_ids: dict[str | None, int] = {}
        self.function_cache: dict[tuple[str | None, str], Any] = {}
        self._classes_by_hierarchy: dict[bytes, type] = {}
        self._handles: dict[int, Any] = {}
        self._release_threshold = 64
        # (object, callback) for each exported object. Index 0 is the warning callback.
        self._exported_objects: list[tuple[Any, Callable[..., Any] | None]] = [
            (None, _emit_warning if copy_back else None)
        ]
        self._exported_ids: dict[int, int] = {}

    def send_operation(self, target: int, operation: str, *args: Any) -> Any:
        """Run `operation`, such as "getattr", on the candidate's object `target`."""
        return self.send_request(OPERATION, target, (operation, *args))

    def get_module_id(self, name: str | None) -> int:
        """Import the module `name` in the candidate's process and return its object ID.

        None selects the entry.
        """
        if name not in self.module_ids:
            object_id = self.send_operation(0, "module", name)
            if type(object_id) is not int or not 0 <= object_id < 1 << 32:
                raise self._mark_broken("the candidate sent a malformed frame: a module has no number")
            self.module_ids[name] = object_id
        return self.module_ids[name]

    def send_request(self, kind: int, target: int, args: Sequence[Any]) -> Any:
        """Send a request and serve callbacks until the reply arrives. Return its value or raise its exception."""
        with self.lock:
            if self.broken or self.closed or self.decoding:
                raise ConnectionBroken(self.broken or "the candidate's objects end with their case")
            if self.on_next_request:
                self.on_next_request()
            if len(self._handles) > self._release_threshold:
                self._release_unused_handles()
            reply_kind, object_id, values = self._exchange_frame(self.encode_frame(kind, target, args))
            pending_error = None
            while reply_kind == CALL_WITH_KEYWORDS:
                frame, callback_error = self._run_callback(object_id, values)
                pending_error = pending_error or callback_error
                reply_kind, object_id, values = self._exchange_frame(frame)
            if reply_kind == RESULT and len(values) == 1:
                if not (pending_error or self.copy_back_error):
                    return values[0]
            elif reply_kind != RAISED or len(values) != 2 or not isinstance(values[0], Exception):
                raise self._mark_broken("the candidate sent a malformed frame: it is no reply")
            copy_back_error, self.copy_back_error = self.copy_back_error, None
            is_next_call = kind == OPERATION and args[0] == "special" and args[1] == "__next__"
            raise pending_error or copy_back_error or _prepare_exception(values[0], values[1], is_next_call)

    def _exchange_frame(self, frame: bytearray) -> tuple[int, int, list[Any]]:
        self.decoding, self.reply_had_handles = True, False
        try:
            if self.broken:  # during a callback
                raise EOFError
            self.sock.sendall(frame)
            return self.receive_frame()
        except (EOFError, OSError):
            raise self._mark_broken("the candidate hung up without answering") from None
        except MalformedFrameError as error:
            raise self._mark_broken(f"the candidate sent a malformed frame: {error}") from None
        except BaseException as error:
            self._mark_broken(f"a call to the candidate was interrupted by {type(error).__name__}")
            raise
        finally:
            self.decoding = False

    def _mark_broken(self, reason: str) -> ConnectionBroken:
        reason = reason.replace("the candidate", f"the {self.peer_role}", 1)
        if not self.closed:
            self.broken = self.broken or reason
        return ConnectionBroken(self.broken or reason)

    def _run_callback(self, object_id: int, values: list[Any]) -> tuple[bytearray, BaseException | None]:
        """Run a callback.

        Return the reply frame, and any exception to re-raise even if the candidate catches it.
        """
        function = self._exported_objects[object_id][1] if object_id < len(self._exported_objects) else None
        if not function or not values or not _are_keyword_pairs(values[0]):
            raise self._mark_broken("the candidate sent a malformed frame: it calls what it was not given")
        try:
            return self.encode_frame(RESULT, 0, (function(*values[1:], **dict(values[0])),)), None
        except BaseException as error:  # noqa: BLE001 - the judge's code; it is raised in the candidate
            must_propagate = not isinstance(error, Exception) or isinstance(error, CannotCross)
            try:
                return self.encode_frame(RAISED, 0, (error,)), error if must_propagate else None
            except CannotCross as encoding_error:
                raise self._mark_broken(
                    f"a callback's exception could not be sent: {encoding_error}"
                ) from None

    def _release_unused_handles(self) -> None:
        handles = self._handles
        unused_ids = tuple(
            object_id for object_id in list(handles) if sys.getrefcount(handles[object_id]) <= 2
        )
        for object_id in unused_ids:
            del handles[object_id]
        self._release_threshold = 2 * len(handles) + 64
        if unused_ids:
            self.send_operation(0, "release", unused_ids)

    def _export_object(self, value: Any, function: Callable[..., Any] | None) -> int:
        if id(value) not in self._exported_ids:
            self._exported_ids[id(value)] = len(self._exported_objects)
            self._exported_objects.append((value, function))
        return self._exported_ids[id(value)]

    def substitute_object(self, value: Any) -> Any:
        """Return what is sent for a `value` that is not plain data, or raise `CannotCross`."""
        value_type = type(value)
        if object_proxies.is_proxy(value):
            reference = object_proxies.get_reference(value)
            if reference.client is not self:
                raise CannotCross(
                    f"this {value_type.__name__} belongs to an earlier case: keep plain data instead"
                )
            return ObjectDescriptor(("yours", reference.object_id))
        if value_type is ModuleProxy:
            return ObjectDescriptor(("module", value.__name__))
        if isinstance(value, BaseException):
            return ObjectDescriptor(
                (
                    "error",
                    self._export_object(value, None),
                    _find_standard_base(value_type),
                    _get_safe_arguments(value),
                )
            )
        if isinstance(value, type) and issubclass(value, BaseException):
            base = _find_standard_base(value)
            return ObjectDescriptor(("error class", base.__module__, base.__name__))
        if isinstance(value, tuple) and hasattr(value_type, "_fields"):
            return ObjectDescriptor(
                ("namedtuple", value_type.__name__, tuple(value_type._fields), tuple(value))
            )
        if callable(value):
            return ObjectDescriptor(
                ("function", self._export_object(value, value), str(getattr(value, "__name__", "call")))
            )
        if isinstance(value, Iterator):
            return ObjectDescriptor(("iterator", self._export_object(value, lambda: next(value)), "next"))
        if value_type is object:
            return ObjectDescriptor(("token", self._export_object(value, None)))
        if isinstance(value, (KeysView, ValuesView, ItemsView)):
            return list(value)
        if value_type.__module__ == "re" and value_type.__name__ == "Pattern":
            return ObjectDescriptor(("pattern", value.pattern, value.flags))
        data = value_types.get_base_value(value)
        if data is not None and (type(data) in value_types.IMMUTABLE_BASES or not self.copy_back):
            return data
        raise CannotCross(
            f"A {value_type.__name__} of the judge's cannot be sent to the candidate. Pass plain data (numbers, "
            "strings, lists, dicts, numeric arrays), a function, or an object that the candidate made."
        )

    def build_object(self, name: str, parts: list[Any]) -> Any:
        """Create a proxy from a descriptor that the candidate sent."""
        if name == "yours":
            return self._exported_objects[_validate_object_id(*parts)][0]
        if name not in ("handle", "class", "error", "module"):
            return super().build_object(name, parts)
        self.reply_had_handles = True
        self.count_containers(_HANDLE_COST)
        if name == "module":
            if type(parts[0]) is not str:
                raise MalformedFrameError("a module has no name")
            loaded = sys.modules.get(parts[0])
            return loaded if type(loaded) is ModuleProxy else ModuleProxy(parts[0], lambda: self)
        proxy_class = self._resolve_class(parts[0])
        if name == "class":
            return proxy_class
        object_id = _validate_object_id(parts[1])
        if name == "error":
            return self._register_proxy(
                proxy_classes.create_exception(
                    proxy_class, RemoteReference(self, object_id, text=parts[3]), parts[2], parts[4:]
                )
            )
        cached_proxy: Any = self._handles.get(object_id)
        if (
            cached_proxy is not None
            and _is_same_data(cached_proxy.__remote__.data, parts[2])
            and type(cached_proxy) is proxy_class
        ):
            return cached_proxy
        return self._register_proxy(
            proxy_classes.create_handle(proxy_class, RemoteReference(self, object_id, parts[2]))
        )

    def _register_proxy(self, proxy: Any) -> Any:
        """Register `proxy`.

        A second proxy for the same object references the first, which prevents its release.
        """
        proxy.__remote__.first_proxy = self._handles.get(proxy.__remote__.object_id)
        self._handles.setdefault(proxy.__remote__.object_id, proxy)
        return proxy

    def _resolve_class(self, hierarchy: bytes) -> type:
        if type(hierarchy) is not bytes or len(hierarchy) > 1 << 16:
            raise MalformedFrameError("a class is not well formed")
        if hierarchy not in self._classes_by_hierarchy:
            ancestors = self.read_value(hierarchy, 0, 0)[0]
            if type(ancestors) is not list or not 0 < len(ancestors) <= MAX_ANCESTORS:
                raise MalformedFrameError(f"a class has more than {MAX_ANCESTORS} ancestors")
            for object_id, module, name, bases, traits in ancestors:
                if (type(module), type(name), type(bases), type(traits)) != (str, str, list, dict):
                    raise MalformedFrameError("a class is not well formed")
                if _validate_object_id(object_id) not in self.classes:
                    parents = [self.classes[base] for base in bases[:MAX_ANCESTORS]]
                    proxy_class = proxy_classes.create_proxy_class(
                        RemoteReference(self, object_id), module, name, parents, traits
                    )
                    if len(proxy_class.__mro__) > MAX_ANCESTORS + 4 or len(self.classes) >= MAX_CLASSES:
                        raise MalformedFrameError(
                            f"more than {MAX_CLASSES} classes, or {MAX_ANCESTORS} ancestors"
                        )
                    self.classes[object_id] = proxy_class
            self._classes_by_hierarchy[hierarchy] = self.classes[ancestors[-1][0]]
        return self._classes_by_hierarchy[hierarchy]


def _emit_warning(warning: Any) -> None:
    if isinstance(warning, Warning):
        warnings.warn_explicit(warning, type(warning), "<the candidate>", 0)


def _validate_object_id(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 32:
        raise MalformedFrameError("an object's number is out of range")
    return value


def _is_same_data(cached_data: Any, received_data: Any) -> bool:
    """Compare one level deep.

    A handle is reused only for equal data, so its size stays bounded by the bytes received.
    """
    if type(cached_data) is not tuple or type(received_data) is not tuple:
        cached_data, received_data = (cached_data,), (received_data,)
    return len(cached_data) == len(received_data) and all(
        old is new or (type(old) is type(new) in (int, float, complex, str, bytes) and old == new)
        for old, new in zip(cached_data, received_data)  # noqa: B905 - Python 3.9
    )


def _are_keyword_pairs(pairs: Any) -> bool:
    return type(pairs) is tuple and all(
        type(pair) is tuple and len(pair) == 2 and type(pair[0]) is str for pair in pairs
    )


def _find_standard_base(error_type: type) -> type:
    standard_bases = (
        base
        for base in error_type.__mro__
        if class_descriptions.find_standard_exception(base.__module__, base.__name__)
    )
    return next(standard_bases, Exception)


def _get_safe_arguments(error: BaseException) -> tuple[Any, ...]:
    """Return the arguments of `error` that the candidate may see.

    An assertion's message may contain the expected value.
    """
    if isinstance(error, AssertionError) or not isinstance(error, Exception):
        return ()
    return tuple(
        arg
        for arg in class_descriptions.get_exception_arguments(error)
        if type(arg) in (str, int, float, bytes)
    )


def _prepare_exception(error: Exception, traceback: Any, is_next_call: bool) -> Exception:
    if isinstance(error, (StopIteration, StopAsyncIteration)):
        if is_next_call:
            return error
        error = RuntimeError(f"the candidate raised {type(error).__name__}")
    if type(traceback) is str and traceback:
        object_proxies.add_note(error, "In the candidate:\n" + traceback[-MAX_NOTE_LENGTH:].rstrip())
    return error
