"""NumPy arrays."""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from kernfold.formula.dtypes import ITEMSIZE
from kernfold.formula.node import Shape
from kernfold.frameworks.place import ArrayInfo, Place, first_of_repeats, unsupported_dtype

_NAMES: Final = {dtype: name for name in ITEMSIZE for dtype in (np.dtype(name), np.dtype(name).newbyteorder())}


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
        address: int = array.ctypes.data
        return address

    def without_repeats(self, array: Any, axes: int) -> Any:
        return np.asarray(array)[first_of_repeats(array.strides[:axes])]

    def native_dtype(self, dtype: str) -> Any:
        return np.dtype(dtype)

    def common_dtype(self, first: str, second: str) -> str:
        return _NAMES[np.promote_types(first, second)]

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
