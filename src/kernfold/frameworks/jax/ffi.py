"""XLA's foreign function interface, served by a Python function. The layouts follow its `c_api.h`."""

import atexit
import ctypes
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any, Final

TARGET: Final = "kernfold"

_VERSION: Final = (0, 3)
_METADATA: Final = 1
# The most that may be asked for.
_ALIGNMENT: Final = 16
_INVALID_ARGUMENT, _RESOURCE_EXHAUSTED = 3, 8
# The places of the functions that we call, in XLA's table of them.
_CREATE_ERROR, _READ_ERROR, _DESTROY_ERROR, _STREAM, _ALLOCATE, _FREE, _ORDINAL = 0, 1, 2, 4, 9, 10, 17


def _struct(**fields: Any) -> Any:
    """Each starts with its size and a chain of extensions."""
    return type(
        "Struct", (ctypes.Structure,), {"_fields_": [("bytes", c_size_t), ("extensions", c_void_p), *fields.items()]}
    )


class _Extension(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("kind", c_int), ("next", c_void_p), ("metadata", c_void_p))


class _Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


_Version = _struct(major=c_int, minor=c_int)
_Api = _struct(version=_Version, internal=c_void_p, functions=c_void_p * (_ORDINAL + 1))
_Buffer = _struct(dtype=c_int, data=c_void_p)
_Buffers = _struct(count=c_int64, kinds=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_Attributes = _struct(count=c_int64, kinds=c_void_p, names=c_void_p, values=POINTER(POINTER(_Scalar)))
_CallFrame = _struct(
    api=POINTER(_Api), context=c_void_p, stage=c_int, operands=_Buffers, results=_Buffers, attributes=_Attributes
)
_NewError = _struct(message=c_char_p, code=c_int)
_OldError = _struct(error=c_void_p, message=c_char_p, code=c_int)
_StreamQuery = _struct(context=c_void_p, stream=c_void_p)
_OrdinalQuery = _struct(context=c_void_p, ordinal=c_int32)
_Allocation = _struct(context=c_void_p, size=c_size_t, alignment=c_size_t, data=c_void_p)
_Release = _struct(context=c_void_p, size=c_size_t, data=c_void_p)
_Function: Final = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_function_at: Final = cache(_Function)


class _Metadata(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("version", _Version), ("traits", c_uint32))


class Frame:
    """One call by XLA, with the addresses of its operands and results. It is of no use once that has returned."""

    def __init__(self, raw: Any, is_on_gpu: bool) -> None:
        self._functions, self._context = raw.api.contents.functions, raw.context
        self._allocated: list[tuple[int, int]] = []
        self.operands, self.results = (
            [each.buffers[at].contents.data or 0 for at in range(each.count)] for each in (raw.operands, raw.results)
        )
        self.gpu: int | None = None
        self.stream = 0
        if is_on_gpu:
            self.gpu = self._ask(_ORDINAL, _OrdinalQuery).ordinal
            self.stream = self._ask(_STREAM, _StreamQuery).stream or 0

    def call(self, function: int, kind: Any, *fields: Any) -> tuple[int | None, Any]:
        arguments = kind(ctypes.sizeof(kind), None, *fields)
        return _function_at(self._functions[function])(ctypes.addressof(arguments)), arguments

    def _ask(self, function: int, kind: Any, *fields: Any) -> Any:
        error, answer = self.call(function, kind, self._context, *fields)
        if error:
            reason = self.call(_READ_ERROR, _OldError, error)[1].message.decode(errors="replace")
            self.call(_DESTROY_ERROR, _OldError, error)
            if function == _ALLOCATE:
                raise MemoryError(f"XLA did not give {fields[0]:,} bytes on the GPU: {reason}")
            raise RuntimeError(f"XLA refused a request: {reason}")
        return answer

    def allocate(self, size: int) -> int:
        """From XLA's pool on the GPU, which hands memory out again only in the order of the stream."""
        size = max(size, 1)
        self._allocated.append((size, self._ask(_ALLOCATE, _Allocation, size, _ALIGNMENT).data))
        return self._allocated[-1][1]

    def release(self) -> None:
        for size, address in self._allocated:
            self._ask(_FREE, _Release, size, address)


# What a compiled program asks for by its one attribute.
JOBS: Final[weakref.WeakValueDictionary[int, Callable[[Frame], None]]] = weakref.WeakValueDictionary()

_running: Final[set[int]] = set()
_idle: Final = threading.Condition()


def _run(raw: Any, is_on_gpu: bool) -> None:
    if (job := JOBS.get(raw.attributes.values[0].contents.value[0])) is None:
        raise ValueError("This program was compiled in another process. Trace the function again in this one.")
    frame = Frame(raw, is_on_gpu)
    try:
        job(frame)
    finally:
        frame.release()


def _handle(address: int, is_on_gpu: bool) -> int | None:
    raw = _CallFrame.from_address(address)
    if raw.extensions and (extension := _Extension.from_address(raw.extensions)).kind == _METADATA:
        metadata = _Metadata.from_address(extension.metadata)
        # Without traits, XLA keeps the call out of its command buffers.
        metadata.version, metadata.traits = _Version(ctypes.sizeof(_Version), None, *_VERSION), 0
        return None
    _running.add(address)
    try:
        _run(raw, is_on_gpu)
    except BaseException as error:
        # ctypes would only print it, and XLA would go on with results that were never written.
        code = _RESOURCE_EXHAUSTED if isinstance(error, MemoryError) else _INVALID_ARGUMENT
        message = f"kernfold: {type(error).__name__}: {error}".encode(errors="replace")
        return Frame(raw, False).call(_CREATE_ERROR, _NewError, message, code)[0]
    finally:
        with _idle:
            _running.discard(address)
            _idle.notify_all()
    return None


_HANDLERS: Final = {
    "cpu": _Function(lambda address: _handle(address, False)),
    "CUDA": _Function(lambda address: _handle(address, True)),
}


def _finish(jax: Any) -> None:
    """XLA's threads must not call into an interpreter that is shutting down."""
    if JOBS:
        for device in {*jax.local_devices(), *jax.local_devices(backend="cpu")}:
            with suppress(Exception):
                jax.jit(lambda one: jax.lax.while_loop(lambda x: x < 2, lambda x: x + 1, one))(
                    jax.device_put(1, device)
                ).block_until_ready()
        with _idle:
            _idle.wait_for(lambda: not _running)


def register(jax: Any) -> None:
    for platform, handler in _HANDLERS.items():
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=platform)
    atexit.register(_finish, jax)
