"""The grid that a search lays over a periodic cell, in float64.

A point lies in the bin `floor(scales * (duals @ point))`. A neighbour can be `reaches` bins away. An axis that is not
periodic has the vector 0 and no `divisions`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Final

from kernfold.formula.dtypes import FLOAT64, INT64
from kernfold.schedule.cell_list.findings import Finding, report
from kernfold.schedule.ir import Value
from kernfold.schedule.routines import INTEGERS, REALS, all_of, dot, fields, put

MOST_DIVISIONS: Final = 2.0**38
MOST_IMAGES: Final = 2**24
# Of a cell's height to the length of its vector.
_FLATTEST: Final = 1e-6

Vector = Sequence[Value]
Matrix = Sequence[Vector]


def floor(value: Value) -> Value:
    return value.builder.op("floor", value)


def _length(vector: Vector) -> Value:
    return vector[0].builder.op("sqrt", dot(vector, vector))


def _without(projection: Matrix, vector: Vector) -> Matrix:
    """The projection that also removes `vector`, which may be 0."""
    rest = [dot(row, vector) for row in projection]
    size = dot(rest, rest)
    size = (size > 0).where(size, 1)
    return [
        [each - own * other / size for each, other in zip(row, rest, strict=True)]
        for row, own in zip(projection, rest, strict=True)
    ]


def _longer(first: Vector, second: Vector) -> Vector:
    is_second = dot(second, second) > dot(first, first)
    return [*map(is_second.where, second, first)]


def _completed(identity: Matrix, vectors: Matrix, periodic: Vector) -> list[Vector]:
    """The periodic vectors, with unit vectors at right angles to them in place of the others."""
    projection, basis = reduce(_without, vectors, identity), list[Vector]()
    for vector, is_periodic in zip(vectors, periodic, strict=True):
        length = _length(longest := reduce(_longer, projection))
        unit = [is_periodic.where(0, each / length) for each in longest]
        projection = _without(projection, unit)
        basis.append([*map(Value.__add__, vector, unit)])
    return basis


@dataclass(frozen=True)
class Gridding:
    """An item is a cell. `side` is the least width of a bin."""

    width: int
    dtype: str

    def words(self) -> dict[str, str]:
        given = {"cells": f"*{self.dtype}", "cell_step": INT64, "periodic": "*uint8", "periodic_step": INT64}
        reals = dict.fromkeys(("vectors", "duals", "scales"), REALS)
        return given | {"side": FLOAT64} | reals | dict.fromkeys(("reaches", "divisions", "findings"), INTEGERS)

    def emit(self, item: Value, words: Any, lanes: int) -> None:
        b, axes = item.builder, range(self.width)
        given = fields(words.cells, item * words.cell_step, self.width**2)
        periodic = [each > 0 for each in fields(words.periodic, item * words.periodic_step, self.width)]
        report(words, Finding.CELL_NOT_FINITE, ~all_of(abs(each) < math.inf for each in given))
        report(words, Finding.PERIODIC, reduce(Value.__or__, periodic))
        vectors = [[periodic[row].where(given[row * self.width + col], 0) for col in axes] for row in axes]
        put(words.vectors, item, *(each for vector in vectors for each in vector))

        identity: Matrix = [[b.const(row == col, FLOAT64) for col in axes] for row in axes]
        basis, images = _completed(identity, vectors, periodic), b.const(1, FLOAT64)
        for axis, is_periodic in enumerate(periodic):
            normal = [dot(row, basis[axis]) for row in reduce(_without, basis[:axis] + basis[axis + 1 :], identity)]
            height, at = _length(normal), item * self.width + axis
            report(words, Finding.CELL_SINGULAR, ~(height > _length(vectors[axis]) * _FLATTEST))
            fitting = (height / words.side).at_most(MOST_DIVISIONS)
            divisions = is_periodic.where(floor(fitting).at_least(1), 0)
            reach = (is_periodic & (fitting < 1)).where(floor(b.op("div", 1, fitting)) + 1, 1)
            images *= reach * 2 + 1
            put(words.duals, at, *(each / (height * height) for each in normal))
            put(words.scales, at, is_periodic.where(divisions, fitting))
            put(words.divisions, at, divisions)
            put(words.reaches, at, reach)
        report(words, Finding.TOO_MANY_IMAGES, ~(images <= MOST_IMAGES))
