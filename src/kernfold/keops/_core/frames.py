"""What the arrays of a formula must agree on."""

from functools import lru_cache
from typing import Any, Final, NamedTuple

import numpy as np

from kernfold.keops._core.arrays import HOST
from kernfold.keops._core.nodes import COLS, PARAMETER, ROWS

Shape = tuple[int, ...]


class Frame(NamedTuple):
    """None stands for what no array has settled. `dtype` is a real one."""

    batch: Shape = ()
    rows: int | None = None
    cols: int | None = None
    dtype: str | None = None
    gpu: int | None = None

    @property
    def shape(self) -> Shape:
        batch, rows, cols, _, _ = self
        return (*batch, 1 if rows is None else rows, 1 if cols is None else cols)

    def turned(self) -> "Frame":
        return Frame(self.batch, self.cols, self.rows, self.dtype, self.gpu)


OPEN: Final = Frame()


def _place(gpu: int) -> str:
    return "the host" if gpu == HOST else f"cuda:{gpu}"


def _agreed(first: Any, second: Any, refusal: str, shown: Any = str) -> Any:
    if first is not None and second is not None and first != second:
        raise ValueError(refusal.format(shown(first), shown(second)))
    return second if first is None else first


@lru_cache(maxsize=1024)
def joined(first: Frame, second: Frame) -> Frame:
    try:
        batch = np.broadcast_shapes(first.batch, second.batch)
    except ValueError:
        raise ValueError(
            f"Cannot combine the batch axes {first.batch} and {second.batch}. From the right, they must match or be 1."
        ) from None
    unequal = "Cannot combine variables of {{}} and {{}} points along {}. Check which are indexed by i and which by j."
    return Frame(
        batch,
        _agreed(first.rows, second.rows, unequal.format("i")),
        _agreed(first.cols, second.cols, unequal.format("j")),
        _agreed(first.dtype, second.dtype, "Cannot combine arrays of dtypes {} and {}. Convert them to one."),
        _agreed(first.gpu, second.gpu, "Cannot combine arrays on {} and on {}. Move them to one device.", _place),
    )


@lru_cache(maxsize=1024)
def along(category: int, batch: Shape, points: int, dtype: str | None, gpu: int) -> Frame:
    return Frame(batch, points if category == ROWS else None, points if category == COLS else None, dtype, gpu)


@lru_cache(maxsize=1024)
def of_array(shape: Shape, axis: int | None, dtype: str | None, gpu: int) -> tuple[Frame, int, int, int]:
    """For an array given to LazyTensor: its frame, size, category and spare axis."""
    shape, spare_axis = tuple(shape), 0
    if len(shape) >= 3:
        if axis is not None:
            raise ValueError(f"An array of shape {shape} shows by its shape what indexes it. Leave the axis out.")
        if shape[-3] != 1 != shape[-2]:
            raise ValueError(
                f"An array of shape {shape} cannot be a variable. It needs the shape (..., M, 1, D) to be indexed by "
                "i, (..., 1, N, D) by j, or (..., 1, 1, D) to be a parameter."
            )
        axis, spare_axis = (ROWS, -2) if shape[-3] != 1 else (COLS, -3) if shape[-2] != 1 else (PARAMETER, -2)
    elif len(shape) == 2 and axis not in (ROWS, COLS) and (axis, shape[0]) != (PARAMETER, 1):
        raise ValueError(
            f"An array of shape {shape} needs axis=0 to be indexed by i, or axis=1 by j. A parameter has one axis."
        )
    elif len(shape) < 2:
        if axis not in (None, PARAMETER):
            raise ValueError(f"An array of shape {shape} is a parameter. To index it by i or j, add a last axis.")
        axis = PARAMETER
    assert axis is not None
    points = shape[-3 if spare_axis == -2 else -2] if len(shape) > 1 else 1
    return along(axis, shape[:-3], points, dtype, gpu), shape[-1] if shape else 1, axis, spare_axis
