"""Between dense arrays and the data of a pair set. Our own kernels add up repeats, and so in a fixed order."""

import math
from functools import cache
from typing import Any, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT64
from kernfold.formula.node import PAIR, ROW, Shape
from kernfold.frameworks.place import Place
from kernfold.problem.problem import Extent, Problem, pose
from kernfold.problem.reductions import Sum, Values
from kernfold.sparse.edges import Edges
from kernfold.sparse.source import Pairs, Size
from kernfold.sparse.tools import Table, Tools


class _Distinct(NamedTuple):
    """The flat `positions` of the distinct pairs of a set, perhaps followed by zeros, and which one each pair is."""

    positions: Table
    picks: Pairs


def picks_of(tools: Tools, positions: Table, length: int) -> Pairs:
    """One pair for each position, which is its row."""
    count = len(positions)
    return Pairs(Edges(tools, positions, tools.full(count, 0), (length, 1), (count, count)))


@cache
def _moving(width: int, dtype: str, spreads: bool) -> Problem:
    kind, axis = (Values, ROW) if spreads else (Sum, PAIR)
    return pose([kind((graph.array(0, (axis,), (width,), dtype),))])[0]


def moved(place: Place, array: Any, dtype: str, picks: Pairs, spreads: bool, gpu: int | None) -> Any:
    """Of shape (batch, rows, width) to one entry for each pick if it `spreads`, else back by adding."""
    assert picks.source.shape
    batch, size = tuple(array.shape[:1]), picks.source.shape
    extent = Extent(batch, *size, (batch,), picks.length(size))
    return place.fold(_moving(array.shape[2], dtype, spreads), extent, [array], gpu, picks)[0]


def _distinct(pairs: Pairs, size: Size, tools: Tools) -> _Distinct:
    source, own_size = pairs.source, pairs.oriented(size)

    def build() -> _Distinct:
        with tools.working():
            rows, cols = (
                tools.cast(tools.taken(each, source.tools), INT64) for each in pairs.oriented(source.indices(own_size))
            )
            keys = rows * size[1] + cols
            order = tools.order(keys, math.prod(size))
            keys = tools.take(keys, order)
            slots = tools.totals_before(keys[1:] != keys[:-1])[: len(keys)]
            positions = tools.full(tools.at_most(slots[-1] + 1, len(keys)) if len(keys) else 0, 0)
            positions[slots] = keys
            slot_of_pair = tools.full(len(keys), 0)
            slot_of_pair[order] = slots
            return _Distinct(positions, picks_of(tools, slot_of_pair, len(positions)))

    return source.kept(("distinct", size, pairs.turned, tools), build)


def at_pairs(
    place: Place, array: Any, batch: Shape, width: int, dtype: str, pairs: Pairs, size: Size, gpu: int | None
) -> Any:
    """The entries of an array of shape (`batch`, `size`, `width`) at each pair of the set."""
    positions, picks = _distinct(pairs, size, place.tools)
    distinct = array.reshape((math.prod(batch), math.prod(size), width))[:, place.from_table(positions)]
    return moved(place, place.converted(distinct, dtype), dtype, picks, True, gpu)


def spread_out(place: Place, values: Any, dtype: str, pairs: Pairs, size: Size, gpu: int | None) -> Any:
    """The inverse, for `values` of shape (batch, pairs, width): 0 outside the set, and the sum of repeats."""
    positions, picks = _distinct(pairs, size, place.tools)
    totals = moved(place, values, dtype, picks, False, gpu)
    return place.placed(totals, place.from_table(positions), math.prod(size))
