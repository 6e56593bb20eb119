"""What a launch must know of a torch or CuPy array. A framework is touched only once the user has imported it."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from kernfold._storage import BEYOND_OFFSETS, is_offset

# The GPU or -1, the name of the dtype, the address, the bytes, and what is wrong with its layout.
Facts = tuple[int, str, int, int, str]
_SCATTERED = "is not contiguous. Pass {}, and copy it back if the kernel writes to it"


class Framework(NamedTuple):
    read: Callable[[Any], Facts]
    stream: Callable[[int], int]
    current_gpu: Callable[[], int | None]
    is_tracing: Callable[[], bool]


@cache
def dtype_name(dtype: Any) -> str:
    return f"records of {dtype.itemsize} bytes" if getattr(dtype, "names", None) else str(dtype).removeprefix("torch.")


def _read_tensor(tensor: Any) -> Facts:
    gpu, dtype = tensor.get_device() if tensor.is_cuda else -1, dtype_name(tensor.dtype)
    try:
        address, size = tensor.data_ptr(), tensor.nbytes
    except RuntimeError:
        address, size = 0, 1
    if tensor.is_nested or (size and address < BEYOND_OFFSETS and (not address or is_offset(tensor, address))):
        fault = "has no plain memory. Pass a dense tensor, and use torch.func only on a kf.inline.torch_op"
    elif not tensor.is_contiguous():
        fault = _SCATTERED.format("x.contiguous()")
    elif tensor.is_neg() or tensor.is_conj():
        fault = "is a negated or conjugated view. Pass x.resolve_neg().resolve_conj()"
    else:
        fault = ""
    return gpu, dtype, address, size, fault


def _read_cupy(array: Any) -> Facts:
    memory = array.data
    fault = "" if array.flags.c_contiguous else _SCATTERED.format("cupy.ascontiguousarray(x)")
    return memory.device_id, dtype_name(array.dtype), memory.ptr, array.nbytes, fault


@cache
def _torch() -> Framework:
    from kernfold.frameworks.torch_state import current_gpu, current_stream, is_traced

    is_scripting = sys.modules["torch"]._C._is_tracing
    return Framework(_read_tensor, current_stream, current_gpu, lambda: is_scripting() or is_traced())


@cache
def _cupy() -> Framework:
    cuda = sys.modules["cupy"].cuda
    return Framework(_read_cupy, lambda gpu: cuda.get_current_stream(gpu).ptr, cuda.get_device_id, bool)


@cache
def framework_of(kind: type) -> Framework | None:
    for library, name, framework in (("torch", "Tensor", _torch), ("cupy", "ndarray", _cupy)):
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return framework()
    return None


def current_place() -> tuple[Framework | None, int]:
    """For a call without arrays: torch's GPU once it has used one, or else CuPy's."""
    for library, framework in (("torch", _torch), ("cupy", _cupy)):
        if library in sys.modules and (gpu := framework().current_gpu()) is not None:
            return framework(), gpu
    return None, 0
