"""torch tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any, Final

import numpy as np
import torch
from torch.masked import MaskedTensor

from kernfold._storage import BEYOND_OFFSETS, with_storage
from kernfold.formula.dtypes import FLOAT32, KIND_RANK, WORKING, complex_of
from kernfold.formula.node import PAIR, Axes, Shape
from kernfold.frameworks import dynamo, torch_autograd, torch_implicit, torch_op
from kernfold.frameworks.implicit import Implicit
from kernfold.frameworks.numpy import native_copy
from kernfold.frameworks.place import TRACED_INDEX, ArrayInfo, Place, first_of_repeats, refusal, unsupported_dtype
from kernfold.frameworks.torch_state import current_gpu, current_stream, is_traced
from kernfold.frameworks.torch_streams import ordered_launch
from kernfold.frameworks.torch_tools import address_of, outside_transforms, torch_tools
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.host_memory import with_room
from kernfold.runtime.launch import Launch
from kernfold.schedule.ir import GROUP_BYTES
from kernfold.sparse.deferred import Deferred, is_unknown
from kernfold.sparse.source import Pairs
from kernfold.sparse.tools import HOST, Table

_DTYPES: Final = {name: getattr(torch, name) for name in WORKING}
_NAMES: Final = {dtype: name for name, dtype in _DTYPES.items()}
_STRIDED: Final = torch.strided


class TorchPlace(Place):
    framework = "torch"
    scalars_are_weak = indices_are_weak = True
    xp = torch

    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.tools = HOST if gpu is None else torch_tools(gpu)

    def __reduce__(self) -> tuple[Any, ...]:
        return _place, (self.gpu,)

    def packed(self, array: Any) -> Any:
        # Autograd passes some zero cotangents as tensors without memory.
        if array._is_zerotensor():
            return torch.zeros(array.shape, dtype=array.dtype, device=self._device)
        if array.is_contiguous() and not array.is_neg():
            return array
        # A cotangent has not been inspected, and may be sparse.
        inspect(array)
        return self.plain(array).resolve_neg().contiguous()

    def aligned(self, array: Any) -> Any:
        array = self.packed(array)
        return array.clone() if self.gpu is not None and address_of(array) % GROUP_BYTES else array

    def plain(self, array: Any) -> Any:
        if not (self.is_traced(array) or array._is_zerotensor()):
            # The wrappers of transforms have no address to ask for.
            with suppress(RuntimeError):
                address_of(array)
        return array

    def to_table(self, array: Any) -> Table:
        with outside_transforms():
            plain = self.plain(torch_autograd.without_transforms(array)).detach()
            plain = plain.float() if plain.dtype == torch.bfloat16 else plain
            # Routines read a table's memory, which holds the opposite of a negated view.
            plain = plain.resolve_neg() if plain.is_neg() else plain
            return plain.numpy(force=True) if self.tools is HOST else plain

    def from_table(self, table: Table) -> Any:
        with outside_transforms():
            return torch.from_numpy(table) if self.tools is HOST else table

    def memory_of(self, array: Any) -> int:
        if self.is_traced(array):
            return 0
        with outside_transforms():
            address: int = torch_autograd.without_transforms(array, mapped_too=True).data_ptr()
        return address

    def argsort(self, array: Any, axis: int) -> Any:
        return array.argsort(dim=axis, stable=True)

    def empty(self, shape: Shape, dtype: str) -> Any:
        array = torch.empty(shape, dtype=_DTYPES[dtype], device=self._device)
        return with_room(array) if self is _HOST and type(array) is torch.Tensor else array

    def address(self, array: Any) -> int:
        address: int = array.data_ptr()
        return address if address >= BEYOND_OFFSETS else address_of(array)

    def stream(self) -> int:
        return current_stream(self.gpu)

    def default_gpu(self) -> int:
        return (current_gpu() or 0) if self.gpu is None else self.gpu

    def without_repeats(self, array: Any, axes: int) -> Any:
        # Each repeat has a gradient of its own.
        return array if self.is_tracked(array) else array[first_of_repeats(array.stride()[:axes])]

    def is_tracked(self, array: Any) -> bool:
        return torch_autograd.is_tracked(array)

    def is_traced(self, array: Any) -> bool:
        return is_traced()

    def detached(self, array: Any) -> Any:
        return array.detach()

    def native_dtype(self, dtype: str) -> Any:
        return _DTYPES[dtype]

    def default_float(self) -> str:
        return _NAMES.get(torch.get_default_dtype(), FLOAT32)

    def common_dtype(self, first: str, second: str) -> str:
        return _common_dtype(first, second)

    def converted(self, array: Any, dtype: str) -> Any:
        # Even if it stays as it is, torch's own operations are about to read it.
        with_storage(array)
        return array if array.dtype is _DTYPES[dtype] else array.to(_DTYPES[dtype])

    def as_real(self, array: Any) -> Any:
        if array.is_conj() or array.is_neg():
            array = self.plain(array).resolve_conj().resolve_neg()
        return torch.view_as_real(array)

    def as_complex(self, array: Any) -> Any:
        return torch.view_as_complex(array)

    def from_parts(self, real: Any, imag: Any) -> Any:
        # Not torch.complex, whose second derivative vmap cannot map.
        return torch.view_as_complex(torch.stack((real, imag), -1))

    def permuted(self, array: Any, order: Axes) -> Any:
        return array.permute(order)

    def flipped(self, array: Any, axis: int) -> Any:
        return array.flip(axis)

    def take_along(self, array: Any, positions: Any, axis: int) -> Any:
        return array.gather(axis, positions)

    def placed(self, values: Any, positions: Any, length: int) -> Any:
        shape = (len(values), length, values.shape[2])
        return torch.zeros(shape, dtype=values.dtype, device=self._device).index_add(1, positions, values)

    def from_host(self, array: np.ndarray) -> Any:
        return torch.from_numpy(native_copy(array)).to(self._device, non_blocking=True)

    def to_host(self, array: Any) -> np.ndarray:
        if self.is_traced(array):
            raise NotImplementedError(TRACED_INDEX)
        array = self.plain(array)
        # Within torch.func, `.numpy()` refuses even a tensor that is not being transformed.
        if torch._C._are_functorch_transforms_active():
            try:
                entries = array.tolist()
            except RuntimeError as error:
                raise ValueError(
                    "An index into a lazy array is read on the host, so vmap cannot map over it. "
                    "Index the points before kf.rows or kf.cols."
                ) from error
            return np.array(entries, _NAMES[array.dtype]).reshape(array.shape)
        return np.asarray(array.numpy(force=True))

    def from_list(self, values: Sequence[Any], float_dtype: str) -> Any:
        tensor = torch.tensor(values, device=self._device)
        # Read again rather than converted, which would round through float32.
        if tensor.is_complex():
            return tensor.new_tensor(values, dtype=_DTYPES[complex_of(float_dtype)])
        return tensor.new_tensor(values, dtype=_DTYPES[float_dtype]) if tensor.is_floating_point() else tensor

    def from_number(self, number: Any, dtype: str) -> Any:
        return torch_op.as_tensor(number, self._device).to(_DTYPES[dtype])

    def traced_table(self, source: Deferred, name: str, shape: Shape, dtype: str) -> Any:
        return torch_op.traced_table(self, source, name, shape, dtype)

    def welcome(self, array: Any, home: Place) -> Any | None:
        is_host_scalar = home is _HOST and not array.ndim
        return array.to(self._device, non_blocking=True) if is_host_scalar else None

    def implicit(self, rule: Implicit, arrays: Sequence[Any]) -> Sequence[Any]:
        return torch_implicit.implicit(rule, arrays)

    def pull_back(self, function: Callable[..., Any], arrays: Sequence[Any], cotangent: Any) -> Sequence[Any]:
        return torch_implicit.pull_back(function, arrays, cotangent)

    def full_precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, enabled=False)

    def device_bytes(self) -> int | None:
        return None if self.gpu is None else int(torch.cuda.get_device_properties(self.gpu).total_memory)

    def is_direct(self) -> bool:
        return not (torch._C._are_functorch_transforms_active() or is_traced())

    def launch(self, problem: Problem, extent: Extent, gpu: int | None, pairs: Pairs | None) -> Launch:
        if pairs is None or self.gpu is None:
            return Place.launch(self, problem, extent, gpu, pairs)
        return ordered_launch(self, problem, extent, self.gpu, pairs)

    def run(
        self, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None, pairs: Pairs | None
    ) -> list[Any]:
        if is_traced():
            return torch_op.traced_fold(self, problem, extent, operands, gpu, pairs)
        return self.launch(problem, extent, gpu, pairs).run(operands, self)

    def fold(
        self, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None, pairs: Pairs | None = None
    ) -> Sequence[Any]:
        return torch_autograd.fold(self, problem, extent, operands, gpu, pairs)


class _MetaPlace(TorchPlace):
    """Tensors with shapes but no values."""

    def __init__(self) -> None:
        self._device = torch.device("meta")

    def __repr__(self) -> str:
        return "torch on meta"

    def __reduce__(self) -> str:  # type: ignore[override]
        return "_META"

    def from_table(self, table: Table) -> Any:
        return super().from_table(table).to(self._device)

    def is_traced(self, array: Any) -> bool:
        return True

    def full_precision(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def is_direct(self) -> bool:
        return False

    def run(
        self, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None, pairs: Pairs | None
    ) -> list[Any]:
        if is_unknown(extent.pairs) and any(PAIR in result.axes for result in problem.results):
            raise NotImplementedError("The number of pairs in this set depends on values, which meta tensors lack.")
        return [self.empty(extent.shape_of(result), result.dtype) for result in problem.results]


@cache
def _common_dtype(first: str, second: str) -> str:
    try:
        return _NAMES[torch.promote_types(_DTYPES[first], _DTYPES[second])]
    except RuntimeError:
        # torch has no rule for unsigned integers wider than a byte.
        if KIND_RANK[first] != KIND_RANK[second]:
            return max(first, second, key=KIND_RANK.__getitem__)
        return np.promote_types(first, second).name


@cache
def _place(gpu: int | None) -> TorchPlace:
    return TorchPlace(gpu)


# Pickles know it by the private name.
place_on = _place
_HOST: Final = _place(None)
_META: Final = _MetaPlace()
dynamo.hand_over()


def inspect(tensor: torch.Tensor) -> ArrayInfo:
    dtype = _NAMES.get(tensor.dtype)
    if dtype is None:
        raise unsupported_dtype(tensor.dtype)
    if tensor.layout is not _STRIDED or tensor.is_nested:
        raise refusal("ragged" if tensor.is_nested else "sparse", "nested tensor" if tensor.is_nested else "tensor")
    if type(tensor) is MaskedTensor:
        raise refusal("masked", "tensor")
    if tensor.is_cpu:
        return _HOST, (*tensor.shape,), dtype
    if tensor.is_meta:
        return _META, (*tensor.shape,), dtype
    if not tensor.is_cuda:
        raise ValueError(f"Cannot compute on a tensor on {tensor.device}. Move it to the CPU or to a CUDA device.")
    return _place(tensor.get_device()), (*tensor.shape,), dtype


def tracing_place() -> Place | None:
    return _HOST if is_traced() else None
