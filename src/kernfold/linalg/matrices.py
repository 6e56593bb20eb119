"""Operators that are not lazy arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from kernfold.lazy import terms
from kernfold.lazy.linear import Array, Change, Diagonal, Operator, Product, Stored, as_operator, dtype_of, joint_dtype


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


class _Blocks(Operator):
    def __init__(self, grid: Sequence[Sequence[Operator | None]]) -> None:
        if not grid or len({len(row) for row in grid}) != 1 or not grid[0]:
            raise ValueError("Blocks come as a list of rows of one length, as in [[K, P], [P.T, None]].")
        self._grid = grid
        heights, widths = _lengths(grid, -2, "row"), _lengths(list(zip(*grid, strict=True)), -1, "column")
        self._cuts = list(itertools.pairwise(itertools.accumulate(widths, initial=0)))
        self._join([each for row in grid for each in row if each], (sum(heights), sum(widths)), "join")

    def _each(self, change: Callable[[Operator], Operator]) -> list[list[Operator | None]]:
        return [[each and change(each) for each in row] for row in self._grid]

    def apply(self, vectors: Array, device: object = None) -> Array:
        place = terms.as_array(vectors)[1][0]
        parts = [vectors[..., start:stop, :] for start, stop in self._cuts]
        rows = [
            sum(each.apply(part, device) for each, part in zip(row, parts, strict=True) if each) for row in self._grid
        ]
        dtype = joint_dtype(place, *map(dtype_of, rows))
        batch = place.xp.broadcast_shapes(self.shape[:-2], vectors.shape[:-2])
        whole: list[Any] = [place.converted(row, dtype) for row in rows]
        return place.xp.concatenate([place.xp.broadcast_to(row, (*batch, *row.shape[-2:])) for row in whole], -2)

    def transposed(self) -> Operator:
        return _Blocks(list(zip(*self._each(lambda each: each.T), strict=True)))

    def conj(self) -> Operator:
        return _Blocks(self._each(lambda each: each.conj()))

    def mapped(self, change: Change) -> Operator:
        return _Blocks(self._each(lambda each: each.mapped(change)))

    @property
    def entries(self) -> int:
        return sum(each.entries for row in self._grid for each in row if each)


def block(grid: Sequence[Sequence[Any]]) -> Operator:
    """A matrix of blocks, as `np.block`. Each is a lazy array, an operator, a plain matrix, or None for zeros."""
    if not isinstance(grid, list | tuple) or not all(isinstance(row, list | tuple) for row in grid):
        raise TypeError("Blocks come as a list of rows, as in [[K, P], [P.T, None]].")
    return _Blocks([[None if each is None else as_operator(each) for each in row] for row in grid])
