"""A Gaussian with one operation less, for rows that lie within a few bandwidths of the origin.

`exp2(-c * sum((x - y) ** 2))` becomes `exp2(-sum((x * r - y * r) ** 2))`, with `r = sqrt(c)`. Each product moves its
point by half a unit in the last place, and together they change a term by at most `(0.84 |x r| + 1) eps (1 + |t|)`,
where `t` is its exponent. The other roundings are those of the plain form. If something is added to the exponent, the
squares are taken from it one by one.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import SMALLEST_NORMAL
from kernfold.formula.node import COL, PAIR, ROW, Node, apply

# The largest |x r|: 4.7 bandwidths, at which that is 4.4 eps.
_FARTHEST: Final = 4.0


class Prescaled(NamedTuple):
    """`roots` may stand in for the plain ones on the rows where all `conditions` hold."""

    roots: list[Node]
    conditions: list[Node]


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


def _count_per_pair(roots: Sequence[Node]) -> int:
    return sum(node.depends == PAIR and node.op != "neg" for node in graph.walk(roots))


def prescaled(roots: Sequence[Node]) -> Prescaled | None:
    """Of scalar formulas in their fast form. None if nothing is saved, as when the differences have other users."""
    new: dict[Node, Node] = {}
    conditions = []
    for node in graph.walk(roots):
        new[node] = graph.make(node.op, [new[arg] for arg in node.args], node.attr, (), node.dtype, node.depends)
        if node.op == "exp2" and node.args[0].op in ("mul", "fma"):
            distance, scale, *added = node.args[0].args
            if distance.op == "neg":
                distance, scale = distance.args[0], -scale
            if not scale.depends and (sides := _coordinates(distance)):
                root = apply("sqrt", -scale)
                rows = [row * root for row, _ in sides]
                steps = [row - col * root for row, (_, col) in zip(rows, sides, strict=True)]
                exponent = reduce(_less_square, steps, new[added[0]]) if added else -_sum_of_squares(steps)
                new[node] = apply("exp2", exponent)
                conditions.append(apply("le", _sum_of_squares(rows), _FARTHEST**2))
                conditions.append(apply("le", SMALLEST_NORMAL[node.dtype], -scale))
    rewritten = [new[root] for root in roots]
    return Prescaled(rewritten, conditions) if _count_per_pair(rewritten) < _count_per_pair(roots) else None
