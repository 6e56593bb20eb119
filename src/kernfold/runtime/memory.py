"""What the runtime needs from the framework that owns the arrays."""

import ctypes
import math
from typing import Any, Protocol

import numpy as np

from kernfold.formula.node import Shape


class Memory(Protocol):
    """Arrays of one framework on one device."""

    # The GPU that holds them, or None for host memory.
    gpu: int | None
    # Whether a call may wait for the device, to choose its plan.
    may_wait: bool

    def packed(self, array: Any) -> Any:
        """The array, or a copy of it, that is C-contiguous, aligned and in native byte order."""

    def aligned(self, array: Any) -> Any:
        """`packed`, and on a GPU at an address from which a lane can load a whole group."""

    def empty(self, shape: Shape, dtype: str) -> Any: ...

    def address(self, array: Any) -> int: ...

    def memory_of(self, array: Any) -> int:
        """The address of the first element of any array, whatever its strides."""

    def stream(self) -> int:
        """The CUDA stream on which the framework queues its own work now."""


def host_view(address: int, shape: Shape, dtype: Any) -> np.ndarray:
    """Of memory that someone else owns."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)
