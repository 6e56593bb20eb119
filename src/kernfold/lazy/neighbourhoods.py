"""The neighbourhoods that users hold."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from kernfold.formula.dtypes import FLOAT64, REALS
from kernfold.formula.node import Shape
from kernfold.frameworks.place import Place
from kernfold.lazy import functions, terms
from kernfold.lazy.array import Array, LazyArray
from kernfold.lazy.pair_set import PairSet
from kernfold.lazy.prepared import prepare
from kernfold.sparse.neighbourhoods import Tabulated
from kernfold.sparse.source import Pairs


def _vector(ends: PairSet, x: Any, images: Any = None, cell: Any = None) -> LazyArray:
    """In float64, so that an edge across a large cell is as exact as one within."""
    x_j = functions.cols(x)
    place = x_j._term.place
    assert place
    wide = place.granted_dtype(FLOAT64)
    vector = x_j.astype(wide) - ends.data(x).astype(wide)
    if cell is not None:
        vectors = functions.asarray(cell, trailing=2) if cell.ndim == 2 else ends.data(cell, axis=-3)
        vector = vector + (functions.rows(images).astype(wide)[..., None] * vectors.astype(wide)).sum(-2)
    result: LazyArray = vector.astype(x_j.dtype if x_j._term.dtype in REALS else place.default_float())
    return result


@cache
def _vectors() -> Callable[..., Any]:
    return prepare(_vector, "sum", 1)


class Neighbourhoods:
    """The edges from each point to its neighbours, and the angles between them. `kf.pairs.neighbourhoods` builds one.

    `edges` and `angles` are sets of triples. Their rows are groups: each point has one for each species of neighbour,
    and one for each pair of species. Their columns and their data lie along the edges, as `vectors` does.
    """

    def __init__(self, tables: Tabulated, place: Place, x: Array, cell: Array | None) -> None:
        self._tables, self._place, self._x, self._cell = tables, place, x, cell
        self._shape: Shape = tuple(x.shape)

    @property
    def ends(self) -> PairSet:
        """The triples (edge, neighbour, centre), with the points of all batches numbered through."""
        return PairSet(Pairs(self._tables.ends), self._place)

    @property
    def edges(self) -> PairSet:
        """The triples (group, edge, edge). Point `i` has the group `i * S + a` for its neighbours of species `a`."""
        return PairSet(Pairs(self._tables.edges), self._place)

    @property
    def angles(self) -> PairSet:
        """The triples (group, first edge, second edge), for each two edges of a point within the angle radius.

        The first leads to the lower species. A point has `S (S + 1) / 2` groups, in the order (0, 0), (0, 1) and so on.
        """
        if self._tables.angles is None:
            raise ValueError("These neighbourhoods have no angles. Pass angle_radius= to kf.pairs.neighbourhoods.")
        return PairSet(Pairs(self._tables.angles), self._place)

    def vectors(self, x: Array | None = None, cell: Array | None = None) -> Array:
        """From the centre to the neighbour of each edge, followed by some zeros. It is differentiable in both arrays.

        By default they are those that the neighbourhoods were built with, which are held by reference.
        """
        x, (place, shape, _) = terms.as_array(self._x if x is None else x, self._place)
        if shape != self._shape:
            raise ValueError(f"The neighbourhoods were built for points of shape {self._shape}, not {shape}.")
        points, width = math.prod(shape[:-1]), shape[-1]
        x = x.reshape((points, width)) if len(shape) > 2 else x
        if self._cell is None:
            if cell is not None:
                raise ValueError("These neighbourhoods have no cell. Pass one to kf.pairs.neighbourhoods.")
            return _vectors()(self.ends, x)
        cell, (_, own, _) = terms.as_array(self._cell if cell is None else cell, place)
        if own != tuple(self._cell.shape):
            raise ValueError(f"The neighbourhoods were built for a cell of shape {tuple(self._cell.shape)}, not {own}.")
        if math.prod(own[:-2]) > 1:
            cell = place.xp.broadcast_to(cell[:, None], (*shape, width)).reshape((points, width, width))
        elif len(own) > 2:
            cell = cell[0]
        with place.tools.working():
            images = place.from_table(place.tools.taken(self._tables.images, self._tables.ends.tools))
        return _vectors()(self.ends, x, images, cell)

    def __repr__(self) -> str:
        angles = f", {len(self.angles):,} angles" if self._tables.angles else ""
        return f"Neighbourhoods({math.prod(self._shape[:-1]):,} points, {len(self.edges):,} edges{angles})"
