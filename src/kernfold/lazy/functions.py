"""The functions that start lazy arrays, and the NumPy and torch names of their reductions."""

from typing import Any, Final

from kernfold.formula.node import COL, ROW
from kernfold.lazy import terms
from kernfold.lazy.array import OVERRIDES, Array, LazyArray
from kernfold.lazy.layout import whole_number


def rows(x: Array, axis: int = -2) -> LazyArray:
    """The points `x` along the row axis, as `x[..., :, None, :]` would be in dense code.

    `axis` names the axis of the points; for 1-D input it is 0. Axes before it are batch axes, and axes after it hold
    the value of one point. The array is held by reference and read when the formula is reduced.
    """
    return LazyArray(terms.points_term(x, axis, ROW))


def cols(y: Array, axis: int = -2) -> LazyArray:
    """The points `y` along the column axis, as `y[..., None, :, :]` would be in dense code. See `rows`."""
    return LazyArray(terms.points_term(y, axis, COL))


def _indices(count: int, pair_axis: int) -> LazyArray:
    if (count := whole_number(count, "The number of points")) < 0:
        raise ValueError(f"Cannot number {count} points. Pass 0 or more.")
    return LazyArray(terms.index_term(count, pair_axis))


def row_index(count: int) -> LazyArray:
    """The int64 row numbers, of shape (count, 1), for masks such as `i != j`."""
    return _indices(count, ROW)


def col_index(count: int) -> LazyArray:
    """The int64 column numbers, of shape (1, count)."""
    return _indices(count, COL)


def _matmul(left: Any, right: Any) -> Array:
    return left.matmul(right) if isinstance(left, LazyArray) else right.__rmatmul__(left)


# Each method, and its names in NumPy and torch.
_METHODS: Final = {"min": "min amin", "max": "max amax"} | {
    name: name for name in ("sum", "logsumexp", "softmax", "argmin", "argmax")
}

OVERRIDES.update({name: getattr(LazyArray, method) for method, names in _METHODS.items() for name in names.split()})
OVERRIDES.update(matmul=_matmul, shape=lambda x: x.shape, ndim=lambda x: x.ndim)
