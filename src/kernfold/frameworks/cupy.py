"""CuPy arrays."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np

from kernfold.formula.node import Shape
from kernfold.frameworks.numpy import NumpyLike, dtype_name
from kernfold.frameworks.place import ArrayInfo
from kernfold.schedule.ir import GROUP_BYTES
from kernfold.sparse.tools import Table


class _CupyPlace(NumpyLike):
    """The tables of its pair sets are built on the host."""

    framework = "CuPy"
    xp = cupy
    gpu: int

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu

    def __reduce__(self) -> tuple[Any, ...]:
        return _place, (self.gpu,)

    def packed(self, array: Any) -> Any:
        return array if array.flags.c_contiguous and not array.data.ptr % array.itemsize else self._copy(array)

    def aligned(self, array: Any) -> Any:
        return array if array.flags.c_contiguous and not array.data.ptr % GROUP_BYTES else self._copy(array)

    def _copy(self, array: Any) -> Any:
        with cupy.cuda.Device(self.gpu):
            return array.copy()

    def empty(self, shape: Shape, dtype: str) -> Any:
        with cupy.cuda.Device(self.gpu):
            return cupy.empty(shape, dtype)

    def converted(self, array: Any, dtype: str) -> Any:
        with cupy.cuda.Device(self.gpu):
            return super().converted(array, dtype)

    def as_real(self, array: Any) -> Any:
        return super().as_real(self.packed(array))

    def address(self, array: Any) -> int:
        address: int = array.data.ptr
        return address

    memory_of = address

    def stream(self) -> int:
        stream: int = cupy.cuda.get_current_stream(self.gpu).ptr
        return stream

    def default_gpu(self) -> int:
        return self.gpu

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array.get())

    to_table = to_host

    def from_host(self, array: np.ndarray) -> Any:
        with cupy.cuda.Device(self.gpu):
            return cupy.asarray(array)

    def from_table(self, table: Table) -> Any:
        # A pair set keeps it, and any stream may read it next.
        with cupy.cuda.Device(self.gpu):
            return cupy.asarray(table, blocking=True)

    def from_list(self, values: Sequence[Any], float_dtype: str) -> Any:
        return self.from_host(np.asarray(values))

    def device_bytes(self) -> int | None:
        return int(cupy.cuda.Device(self.gpu).mem_info[1])


_place = cache(_CupyPlace)


def inspect(array: Any) -> ArrayInfo:
    return _place(array.device.id), array.shape, dtype_name(array.dtype)


def view(address: int, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """Of memory on the current GPU that someone else owns."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return cupy.empty(shape, dtype)
    memory = cupy.cuda.UnownedMemory(address, size, None, cupy.cuda.Device().id)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


class _Foreign:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


@contextmanager
def on_stream(gpu: int, stream: int) -> Iterator[None]:
    streams = cupy.cuda.Stream
    with cupy.cuda.Device(gpu):
        is_new = hasattr(streams, "from_external")
        with streams.from_external(_Foreign(stream)) if is_new else cupy.cuda.ExternalStream(stream):
            yield
