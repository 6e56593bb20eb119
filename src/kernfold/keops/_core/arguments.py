"""The arrays that a call gives for symbolic variables."""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from kernfold.keops._core.arrays import Array, Arrays
from kernfold.keops._core.frames import Frame, Shape, along, joined
from kernfold.keops._core.nodes import PARAMETER, Variable


class Symbol(NamedTuple):
    position: int
    dim: int
    category: int


def symbols_of(variables: Iterable[Variable]) -> tuple[Symbol, ...]:
    """One position may serve both i and j."""
    found = sorted({Symbol(variable.key, variable.dim, variable.category) for variable in variables})
    for first, second in itertools.pairwise(found):
        if first.position == second.position and (first.dim != second.dim or second.category == PARAMETER):
            shown = " and as ".join("Var({},{},{})".format(*each) for each in (first, second))
            raise ValueError(f"Argument {first.position} is declared as {shown}. Give each its own position.")
    return tuple(found)


def _as_points(symbol: Symbol, shape: Shape, batch_rank: int) -> Shape:
    """The shape (batch axes, points, size) in which to read an argument."""
    position, dim, category = symbol
    if category != PARAMETER:
        if len(shape) >= 2 and shape[-1] == dim:
            return shape
        if len(shape) == 1 == dim:
            return (*shape, 1)
    elif math.prod(shape) == dim:
        return (*(1,) * min(batch_rank, len(shape) - 1), 1, dim)
    elif shape[-1:] == (dim,) and len(shape) <= batch_rank + 1:
        return (*shape[:-1], 1, dim)
    elif math.prod(shape[batch_rank:]) == dim:
        return (*shape[:batch_rank], 1, dim)
    lead = ", ".join(["B"] * batch_rank + [("M", "N", "")[category]]).rstrip(", ")
    wanted = f"({lead}, {dim})" if lead else f"({dim},)"
    raise ValueError(
        f"Argument {position} is declared as {('Vi', 'Vj', 'Pm')[category]}({dim}), which takes the shape {wanted}, "
        f"but it has the shape {shape}. Check the order of the arguments."
    )


@lru_cache(maxsize=1024)
def _fitted(
    symbols: tuple[Symbol, ...], shapes: tuple[Shape, ...], gpus: tuple[int, ...], frame: Frame, dtype: str
) -> tuple[Frame, list[tuple[int, Shape | None]]]:
    """The whole frame. For each position, its place among the arguments, and its new shape if it needs one."""
    positions = sorted({symbol.position for symbol in symbols})
    if len(shapes) not in (len(positions), max(positions, default=-1) + 1):
        raise ValueError(f"The formula takes {len(positions)} array(s), but {len(shapes)} were given.")
    places = {position: at if len(shapes) == len(positions) else position for at, position in enumerate(positions)}
    given = [(symbol, tuple(shapes[places[symbol.position]])) for symbol in symbols]
    ranks = [len(shape) - 2 for symbol, shape in given if symbol.category != PARAMETER]
    batch_rank = max(len(frame.batch), 0, *(ranks or [len(shape) - 1 for _, shape in given]))
    taken = {}
    for symbol, shape in given:
        at, points = places[symbol.position], _as_points(symbol, shape, batch_rank)
        try:
            frame = joined(frame, along(symbol.category, points[:-2], points[-2], None, gpus[at]))
        except ValueError as error:
            raise ValueError(
                f"Argument {symbol.position}, of shape {shape}, does not fit the others. {error}"
            ) from None
        taken[symbol.position] = at, None if points == shape else points
    return frame._replace(dtype=dtype), [*taken.values()]


def bound(
    arrays: Arrays, symbols: tuple[Symbol, ...], args: Sequence[Array], frame: Frame
) -> tuple[Frame, list[Array]]:
    """The whole frame, and the points of each position. The first float sets the dtype, and others are converted."""
    reals: list[Array] = []
    dtypes, dtype = [], frame.dtype
    for arg in args:
        if not arrays.holds(arg):
            raise arrays.refusal(arg, f"Argument {len(reals)}")
        own, is_complex = arrays.dtypes.get(arg.dtype) or (None, False)
        reals.append(arrays.as_pairs(arg) if is_complex else arg)
        dtypes.append(own)
        dtype = dtype or own
    dtype = dtype or arrays.default_dtype()
    frame, taken = _fitted(symbols, tuple([arg.shape for arg in reals]), tuple(map(arrays.gpu, reals)), frame, dtype)
    points = []
    for at, shape in taken:
        array = reals[at] if dtypes[at] == dtype else arrays.converted(reals[at], dtype)
        points.append(array if shape is None else array.reshape(shape))
    return frame, points
