"""Wide values of a point, such as `y / scale`, computed once by a problem of their own rather than by every task.

What depends on one point alone has exact arithmetic wherever it is computed, so this changes no bit.
"""

import math
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

import numpy as np

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOATS
from kernfold.formula.node import COL, PAIR, ROW, Node
from kernfold.formula.tensors import VIEWS
from kernfold.problem.problem import Extent, Problem, formulas_of, pose, rewritten
from kernfold.problem.reductions import Dense

_NARROWEST: Final = 8
_FEWEST_READS: Final = 256
# A value may take so many times the memory of what it is computed from.
_MOST_GROWTH: Final = 2
# These have constant components, which change how the products with them are fused.
_WITH_CONSTANTS: Final = frozenset({"concat", "pad", "iota"})
_IN_ORDER: Final = frozenset({"reshape", "broadcast"})


class Hoisting(NamedTuple):
    """The rows of `first` are the points of `side`. Sources index the operands, followed by the results of `first`."""

    side: int
    first: Problem
    first_sources: tuple[int, ...]
    rest: Problem
    rest_sources: tuple[int, ...]

    def pays(self, whole: Extent) -> bool:
        """Whether many rows read each column, and the values have no more batches than what they come from."""
        first, _ = self.extents(whole)
        own = (batch for batch, leaf in zip(first.operand_batches, self.first.operands, strict=True) if leaf.depends)
        is_read_often = (whole.pairs or whole.rows * whole.cols) >= _FEWEST_READS * whole.cols > 0
        return is_read_often and math.prod(first.batch) <= max(map(math.prod, own))

    def extents(self, whole: Extent) -> tuple[Extent, Extent]:
        own = tuple(whole.operand_batches[source] for source in self.first_sources)
        batch = np.broadcast_shapes(*own)
        known = whole.operand_batches + (batch,) * len(self.first.results)
        rest = whole._replace(operand_batches=tuple(known[source] for source in self.rest_sources))
        return Extent(batch, whole.length(self.side), 1, own), rest


def _is_worth_storing(value: Node) -> bool:
    nodes = graph.walk([value])
    read = sum(node.size for node in nodes if node.op == "array" and node.depends)
    has_constants = any(node.op in _WITH_CONSTANTS for node in nodes)
    fits = read >= _NARROWEST and 0 < value.size <= _MOST_GROWTH * read
    return bool(value.args) and fits and value.dtype in FLOATS and not has_constants


def _under(views: Container[str], node: Node) -> Node:
    while node.op in views:
        node = node.args[0]
    return node


def _read_by_pairs(problem: Problem, formulas: Sequence[Node], side: int) -> Iterator[Node]:
    for node in graph.walk(formulas):
        if node.depends == PAIR:
            yield from (arg for arg in node.args if arg.depends == side)
    for reduction in problem.reductions:
        yield from (formula for formula in reduction.formulas[1:] if formula.depends == side == COL)


def _reading(formulas: Sequence[Node], stored: dict[Node, Node]) -> list[Node]:
    """Values of a point that are not stored keep their own arguments."""
    new = dict(stored)
    for node in graph.walk(formulas, lambda node: node not in stored and (node.depends == PAIR or node.op in VIEWS)):
        if node.args:
            new[node] = graph.make(node.op, [new.get(arg, arg) for arg in node.args], node.attr, node.shape, node.dtype)
    return [new.get(formula, formula) for formula in formulas]


@lru_cache(maxsize=256)
def hoisting(problem: Problem, side: int = COL, with_slices: bool = False) -> Hoisting | None:
    """`with_slices`, the components of each value lie in the order in which pairs read them."""
    formulas = formulas_of(problem.reductions)
    read = (_under(_IN_ORDER if with_slices else VIEWS, each) for each in _read_by_pairs(problem, formulas, side))
    values = list(filter(_is_worth_storing, dict.fromkeys(read)))
    if not values:
        return None
    stored = {
        value: graph.array(slot, (side,), value.shape, value.dtype)
        for slot, value in enumerate(values, start=len(problem.operands))
    }
    first = pose([Dense((value,)) for value in (values if side == ROW else graph.transpose(values))])
    return Hoisting(side, *first, *pose(rewritten(problem.reductions, lambda formulas: _reading(formulas, stored))))
