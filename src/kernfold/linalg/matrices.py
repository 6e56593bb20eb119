"""Operators that are not lazy arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from kernfold.formula.node import Shape
from kernfold.lazy import shapes, terms
from kernfold.lazy.linear import Array, Diagonal, Operator, Product, Stored, as_operator
from kernfold.lazy.linear_map import Change
from kernfold.lazy.nested import Nested
from kernfold.lazy.operands import dtype_of, joint_dtype
from kernfold.lazy.unnested import Steps, of_each, unnested

Apply = Callable[..., Array]


def diag(entries: Array) -> Operator:
    """The diagonal matrix of `entries`, whose shape is (batch axes, N)."""
    return Diagonal(entries)


def low_rank(left: Array, right: Array | None = None) -> Operator:
    """`left @ right.mH`, for shapes (batch axes, M, R) and (batch axes, N, R). `right` defaults to `left`."""
    return Product(Stored(left), Stored(left if right is None else right).mH)


def _lengths(lines: Sequence[Sequence[Operator | None]], axis: int, name: str) -> list[int]:
    found = [{each.shape[axis] for each in line if each} for line in lines]
    for number, lengths in enumerate(found):
        if len(lengths) != 1:
            raise ValueError(
                f"The blocks in {name} {number} have {sorted(lengths) or 'no'} {name}s. It needs at least one block, "
                "and all of one length."
            )
    return [lengths.pop() for lengths in found]


class _Blocks(Nested, Operator):
    def __init__(self, grid: Sequence[Sequence[Operator | None]]) -> None:
        if not grid or len({len(row) for row in grid}) != 1 or not grid[0]:
            raise ValueError("Blocks come as a list of rows of one length, as in [[K, P], [P.T, None]].")
        self._grid = grid
        heights, widths = _lengths(grid, -2, "row"), _lengths(list(zip(*grid, strict=True)), -1, "column")
        self._cuts = list(itertools.pairwise(itertools.accumulate(widths, initial=0)))
        self._join([each for row in grid for each in row if each], (sum(heights), sum(widths)), "join")
        if self.spread:
            raise TypeError("A block matrix cannot hold a sharded array.")

    def _each(self, *args: Any) -> Steps:
        """The grid of what the calling method gives for each block."""
        found = iter((yield from of_each([each for row in self._grid for each in row if each], *args)))
        return [[each and next(found) for each in row] for row in self._grid]

    def apply(self, vectors: Array, device: object = None) -> Array:
        return self._applied(vectors, device)

    @unnested
    def _applied(self, vectors: Array, device: object) -> Steps:
        place = terms.as_array(vectors)[1][0]
        parts = [vectors[..., start:stop, :] for start, stop in self._cuts]
        rows: list[Array] = [0] * len(self._grid)
        for at, row in enumerate(self._grid):
            for each, part in zip(row, parts, strict=True):
                if each:
                    rows[at] = rows[at] + (yield each, part, device)
        dtype = joint_dtype(place, *map(dtype_of, rows))
        batch = place.xp.broadcast_shapes(self.shape[:-2], vectors.shape[:-2])
        whole: list[Any] = [place.converted(row, dtype) for row in rows]
        return place.xp.concatenate([place.xp.broadcast_to(row, (*batch, *row.shape[-2:])) for row in whole], -2)

    @unnested
    def transposed(self) -> Steps:
        return _Blocks(list(zip(*(yield from self._each()), strict=True)))

    @unnested
    def conj(self) -> Steps:
        return _Blocks((yield from self._each()))

    @unnested
    def mapped(self, change: Change) -> Steps:
        return _Blocks((yield from self._each(change)))

    @property
    @unnested
    def entries(self) -> Steps:
        return sum(count or 0 for row in (yield from self._each()) for count in row)


def block(grid: Sequence[Sequence[Any]]) -> Operator:
    """A matrix of blocks, as `np.block`. Each is a lazy array, an operator, a plain matrix, or None for zeros."""
    if not isinstance(grid, list | tuple) or not all(isinstance(row, list | tuple) for row in grid):
        raise TypeError("Blocks come as a list of rows, as in [[K, P], [P.T, None]].")
    return _Blocks([[None if each is None else as_operator(each) for each in row] for row in grid])


class _OfFunction(Operator):
    calls_back = True

    def __init__(
        self, products: tuple[Apply, Apply], shape: Shape, arrays: Sequence[Array], is_conj: bool = False
    ) -> None:
        self._products, self._arrays, self._is_conj, self.shape = products, list(arrays), is_conj, shape
        found = [terms.as_array(array)[1] for array in arrays]
        self.place = place = found[0][0]
        for home, own, _ in found:
            terms.shared_place(place, home, found[0][1], own)
        self.dtype_name = joint_dtype(place, *(dtype for _, _, dtype in found))

    def apply(self, vectors: Array, device: object = None) -> Array:
        result = self._products[0](vectors.conj() if self._is_conj else vectors, *self._arrays)
        if tuple(result.shape[-2:]) != (wanted := (self.shape[-2], vectors.shape[-1])):
            raise ValueError(
                f"The function of an operator of shape {self.shape} gave the shape {tuple(result.shape)} for vectors "
                f"of shape {tuple(vectors.shape)}. Its last two axes must be {wanted}."
            )
        return result.conj() if self._is_conj else result

    def transposed(self) -> Operator:
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return _OfFunction(self._products[::-1], shape, self._arrays, self._is_conj)

    def conj(self) -> Operator:
        return _OfFunction(self._products, self.shape, self._arrays, not self._is_conj)

    def mapped(self, change: Change) -> Operator:
        return _OfFunction(self._products, self.shape, [change(array) for array in self._arrays], self._is_conj)


def from_function(
    function: Apply, shape: Sequence[int], arrays: Sequence[Array], transposed: Apply | None = None
) -> Operator:
    """The matrix of shape (batch axes, M, N) whose product with vectors (..., N, E) is `function(vectors, *arrays)`.

    `arrays` give it its device and dtype, and only they get gradients from a solve. `transposed` is the same for the
    transpose; without it, the matrix is taken to be its own.
    """
    shape = shapes.whole_numbers([shape], "A length in `shape`")
    if len(shape) < 2 or min(shape) < 0 or (transposed is None and shape[-2] != shape[-1]):
        raise ValueError(
            f"An operator needs a shape (..., M, N), and `transposed` unless M = N. Got the shape {shape}."
        )
    if not isinstance(arrays, list | tuple) or not arrays:
        raise TypeError("`arrays` must be a list of those that the function reads, with at least one.")
    return _OfFunction((function, transposed or function), shape, arrays)
