"""A Gaussian in fewer operations, for a task whose rows lie within a few bandwidths of their middle m.

In `exp2(-c * sum((x - y) ** 2))`, each point p becomes `p * r - m * r`, with `r = sqrt(c)`. That is one rounding, which
is the smaller the nearer p is to m. For such points x and y the exponent has two forms:

- `-sum((x - y) ** 2)` saves one operation. If something is added to it, the squares are taken from that one by one.
- `2 x.y - |x|^2 - |y|^2` takes one for each component. It cancels, so the rows must lie closer still.

Below, R is the largest |x|, and errors are in units of `eps * (1 + |t|)` for a term `exp(t)`.
"""

import math
from collections.abc import Callable, Container, Sequence
from functools import reduce
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOAT32, FLOAT64, SMALLEST_NORMAL
from kernfold.formula.node import COL, PAIR, ROW, Node, apply

# Scaling changes a term by at most 0.84 R + 1. This R is 4.7 bandwidths, at which that is 4.4.
_FARTHEST: Final = 4.0
# What all the roundings of an expanded exponent may add up to, at worst.
EXPANSION_ERROR: Final = 8.0
# A column beyond this has a norm that makes its term 0, and must not add an infinite product to that.
_FAR: Final = 2.0**60
# An expanded Gaussian may be a little over 1 at coincident points, which only these users cannot notice.
_AS_A_FACTOR: Final = frozenset({"mul", "neg", "rounded", "where"})


class Prescaled(NamedTuple):
    """`roots` may stand in for the plain ones in a task on whose rows all `conditions` hold."""

    roots: list[Node]
    conditions: list[Node]


class _Gaussian(NamedTuple):
    """`exp2(sum(added) - sum((rows - cols) ** 2))`, of scaled points."""

    rows: list[Node]
    cols: list[Node]
    added: list[Node]


def middle_of(coordinate: Node) -> Node:
    """A leaf for the middle of the range that a row's value has within a task."""
    return graph.make("middle", (), coordinate, (), coordinate.dtype)


def expansion_radius(components: int) -> float:
    """The largest R for `EXPANSION_ERROR`, or 0.

    A column at distance d has a norm of up to R + d. Its square is rounded once and then with each product, the row's
    once and the exponent once, and scaling adds 2 d (2 R + d), all in half units. That is a parabola in d, which at
    this R touches the one that is allowed.
    """
    allowed, spare = 2 * EXPANSION_ERROR / math.log(2), max(2 * EXPANSION_ERROR - components - 4, 0)
    return math.sqrt(allowed * spare / ((components + 3) ** 2 + spare * (components + 2)))


def _coordinates(total: Node) -> list[tuple[Node, Node]] | None:
    """The row's and the column's side of each difference, if `total` is a chain of their squares."""
    found = []
    while total.op in ("fma", "mul") and total.args[0] is total.args[1] and total.args[0].op == "sub":
        row, col = sorted(total.args[0].args, key=lambda side: side.depends)
        if (row.depends, col.depends) != (ROW, COL):
            return None
        found.append((row, col))
        if total.op == "mul":
            return found
        total = total.args[2]
    return None


def _sum_of_squares(values: Sequence[Node]) -> Node:
    total = values[0] * values[0]
    for value in values[1:]:
        total = apply("fma", value, value, total)
    return total


def _less_square(total: Node, value: Node) -> Node:
    return apply("fma", -value, value, total)


def _by_differences(gaussian: _Gaussian) -> tuple[Node, float]:
    """The exponent, and the largest R for it."""
    steps = [row - col for row, col in zip(gaussian.rows, gaussian.cols, strict=True)]
    return reduce(_less_square, steps, *gaussian.added) if gaussian.added else -_sum_of_squares(steps), _FARTHEST


def _by_products(gaussian: _Gaussian) -> tuple[Node, float]:
    def own_part(point: Sequence[Node], sides: Sequence[int]) -> Node:
        """In float64, so that it is rounded just once."""
        part = -_sum_of_squares([graph.cast(each, FLOAT64) for each in point])
        added = (graph.cast(each, FLOAT64) for each in gaussian.added if each.depends in sides)
        return graph.cast(sum(added, part), FLOAT32)

    exponent = own_part(gaussian.cols, [COL])
    for row, col in zip(gaussian.rows, gaussian.cols, strict=True):
        exponent = apply("fma", row * 2, apply("floored", apply("capped", col, _FAR), -_FAR), exponent)
    exponent += own_part(gaussian.rows, [0, ROW])
    exponent = sum((each for each in gaussian.added if each.depends == PAIR), exponent)
    return exponent, expansion_radius(len(gaussian.rows))


def _count_per_pair(roots: Sequence[Node]) -> int:
    return sum(node.depends == PAIR and node.op != "neg" for node in graph.walk(roots))


def _rewritten(
    roots: Sequence[Node], exact: Container[Node], form: Callable[[_Gaussian], tuple[Node, float]]
) -> Prescaled | None:
    new: dict[Node, Node] = {}
    conditions = []
    for node in graph.walk(roots):
        new[node] = graph.make(node.op, [new[arg] for arg in node.args], node.attr, (), node.dtype, node.depends)
        if node.op == "exp2" and node.args[0].op in ("mul", "fma") and node not in exact:
            distance, scale, *added = node.args[0].args
            if distance.op == "neg":
                distance, scale = distance.args[0], -scale
            if not scale.depends and (sides := _coordinates(distance)):
                root = apply("sqrt", -scale)
                scaled = [[apply("fma", each, root, -(middle_of(both[0]) * root)) for each in both] for both in sides]
                rows, cols = map(list, zip(*scaled, strict=True))
                exponent, radius = form(_Gaussian(rows, cols, [new[each] for each in added]))
                if not radius:
                    return None
                new[node] = apply("exp2", exponent)
                conditions.append(apply("le", _sum_of_squares(rows), radius**2))
                conditions.append(apply("le", SMALLEST_NORMAL[node.dtype], -scale))
    return Prescaled([new[root] for root in roots], conditions)


def _may_expand(roots: Sequence[Node]) -> bool:
    above: set[Node] = set()
    for node in graph.walk(roots):
        if not above.isdisjoint(node.args):
            if node.op not in _AS_A_FACTOR:
                return False
            above.add(node)
        elif node.op == "exp2" and node.depends == PAIR:
            if node.dtype != FLOAT32:
                return False
            above.add(node)
    return True


def prescaled(roots: Sequence[Node], kept_exact: Sequence[Node]) -> list[Prescaled]:
    """Of scalar formulas in their fast form, the cheapest last. There are none if the differences have other users."""
    found, count, exact = list[Prescaled](), _count_per_pair(roots), set(graph.walk(kept_exact))
    for form in (_by_differences, _by_products)[: 1 + _may_expand(roots)]:
        if (rewritten := _rewritten(roots, exact, form)) and (own := _count_per_pair(rewritten.roots)) < count:
            found, count = [*found, rewritten], own
    return found
