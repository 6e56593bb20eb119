"""NumPy's side of `Arrays`."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from kernfold.keops._core.arrays import HOST, Array, Arrays

_REAL_OF: Final = {"float16": "float16", "float32": "float32", "float64": "float64"}
_REAL_OF.update(complex64="float32", complex128="float64")


class _NumpyArrays(Arrays):
    kind, xp, takes_integers = np.ndarray, np, True

    def __init__(self) -> None:
        self.dtypes = {
            np.dtype(name).newbyteorder(order): (real, name != real)
            for name, real in _REAL_OF.items()
            for order in ("<", ">")
        }

    def default_dtype(self) -> str:
        return "float64"

    def gpu(self, array: Array) -> int:
        return HOST

    def constant(self, values: Sequence[complex], dtype: str, gpu: int) -> Array:
        return np.array([values], dtype)

    def converted(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def as_pairs(self, array: Array) -> Array:
        return np.ascontiguousarray(array).view(array.real.dtype)

    def fill(self, out: Array, values: Array) -> None:
        out[...] = values

    def segment_sums(self, values: Array, labels: Array, counts: Array) -> Array:
        return np.stack([np.bincount(labels, column, len(counts)) for column in values.T], 1)


ARRAYS: Final = _NumpyArrays()
