"""NumPy arrays."""

import ctypes
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from kernfold.formula.dtypes import INT64, UINT64, WORKING, complex_of
from kernfold.formula.node import Axes, Shape
from kernfold.frameworks.place import ArrayInfo, Place, first_of_repeats, unsupported_dtype

_DTYPES: Final = {name: np.dtype(name) for name in WORKING if name != "bfloat16"}
_NAMES: Final = {dtype: name for name, native in _DTYPES.items() for dtype in (native, native.newbyteorder())}


class _NumpyPlace(Place):
    framework = "NumPy"

    def __reduce__(self) -> str:
        return "NUMPY"

    def packed(self, array: Any) -> Any:
        flags = array.flags
        if flags.c_contiguous and flags.aligned and array.dtype.isnative:
            return array
        return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")

    def empty(self, shape: Shape, dtype: str) -> Any:
        return np.empty(shape, dtype)

    def address(self, array: Any) -> int:
        # The buffer protocol is several times faster, but takes only arrays that are writable and not empty.
        if array.size and array.flags.writeable:
            return ctypes.addressof(ctypes.c_char.from_buffer(array))
        address: int = array.ctypes.data
        return address

    def without_repeats(self, array: Any, axes: int) -> Any:
        return np.asarray(array)[first_of_repeats(array.strides[:axes])]

    def native_dtype(self, dtype: str) -> Any:
        if dtype not in _DTYPES:
            raise TypeError(f"NumPy has no {dtype}. Use float16 or float32, or pass torch tensors.")
        return _DTYPES[dtype]

    def common_dtype(self, first: str, second: str) -> str:
        return _NAMES[np.promote_types(self.native_dtype(first), self.native_dtype(second))]

    def function_dtype(self, dtype: str) -> str:
        return self.common_dtype(dtype, "float16")

    def total_dtype(self, dtype: str) -> str:
        return UINT64 if dtype.startswith("uint") else INT64

    def converted(self, array: Any, dtype: str) -> Any:
        return array.astype(self.native_dtype(dtype), copy=False)

    def as_real(self, array: Any) -> Any:
        return np.asarray(array)[..., None].view(array.real.dtype)

    def as_complex(self, array: Any) -> Any:
        return array.view(complex_of(_NAMES[array.dtype]))[..., 0]

    def from_parts(self, real: Any, imag: Any) -> Any:
        return self.as_complex(np.stack([real, imag], axis=-1))

    def permuted(self, array: Any, order: Axes) -> Any:
        return array.transpose(order)

    def flipped(self, array: Any, axis: int) -> Any:
        return np.flip(array, axis)

    def take_along(self, array: Any, positions: Any, axis: int) -> Any:
        return np.take_along_axis(array, positions, axis)

    def placed(self, values: Any, positions: Any, length: int) -> Any:
        whole = np.zeros((len(values), length, values.shape[2]), values.dtype)
        whole[:, positions] += values
        return whole

    def from_host(self, array: np.ndarray) -> Any:
        return array

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def from_list(self, values: Sequence[Any], float_dtype: str) -> Any:
        return np.asarray(values)


NUMPY: Final = _NumpyPlace()


def inspect(array: np.ndarray) -> ArrayInfo:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError("Cannot take a masked array: its mask would be ignored. Use its .filled(...) and kf.where.")
    dtype = _NAMES.get(array.dtype)
    if dtype is None:
        raise unsupported_dtype(array.dtype)
    return NUMPY, array.shape, dtype
