"""What pruning needs to know of a problem: coordinates to order its points by, and bounds of its formulas."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Final

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOAT32, FLOAT64, FLOATS
from kernfold.formula.enclosure import enclosures
from kernfold.formula.node import COL, PAIR, ROW, Node
from kernfold.formula.ops.intervals import ALWAYS
from kernfold.problem.problem import Problem
from kernfold.problem.reductions import LogSumExp, Reduction, Selection, SoftmaxSum, Sum
from kernfold.schedule.body import body_of, flat, instructions

# With more, tiles of any likely number of points all lie next to each other.
MOST_COORDINATES: Final = 12
# Of the bounds, which take 3 to 20 times those of their formula. More would compile for several seconds.
_MOST_INSTRUCTIONS: Final = 6000
_TOO_LARGE: Final = "the formula is too wide or too long to bound"
# What a sum does with its terms anyway. Under any other operation a term may vanish with distance.
_LINEAR: Final = frozenset({"add", "sub", "mul", "fma", "neg", "cast", "where"})


def _steering(reduction: Reduction, inputs: Sequence[Sequence[Node]]) -> Iterator[Node]:
    """The values that decide which pairs count."""
    for at, components in enumerate(inputs):
        if not (at or isinstance(reduction, Sum)):
            yield from components
        elif not isinstance(reduction, SoftmaxSum):
            per_pair = graph.walk(components, lambda node: node.depends == PAIR)
            yield from (arg for node in per_pair if node.op not in _LINEAR for arg in node.args)


def _coordinates(roots: Sequence[Node]) -> list[tuple[Node, Node]]:
    """Each value of the row from which one of the column is subtracted or, failing any, by which one is multiplied."""
    nodes = graph.walk(roots, lambda node: node.depends == PAIR)
    for ops in (("sub",), ("mul", "fma")):
        sides = (sorted(node.args[:2], key=lambda side: side.depends) for node in nodes if node.op in ops)
        found = {col: row for row, col in sides if (row.depends, col.depends) == (ROW, COL) and col.dtype in FLOATS}
        if found:
            return [(row, col) for col, row in found.items()]
    return []


def slots_under(nodes: Sequence[Node]) -> tuple[int, ...]:
    """The array operands that they read."""
    return tuple(dict.fromkeys(node.attr.slot for node in graph.walk(nodes) if node.op == "element"))


class Prunable:
    """`obstacle` says why no pair can be skipped. If there is one, nothing else is set."""

    def __init__(self, problem: Problem) -> None:
        self.obstacle = self._study(problem)

    def _study(self, problem: Problem) -> str | None:
        body = body_of(problem)
        for reduction in body.reductions:
            selects_floats = isinstance(reduction, Selection) and reduction.formulas[0].dtype in FLOATS
            if not (selects_floats or isinstance(reduction, Sum | LogSumExp)):
                return f"a {reduction.name} in {reduction.formulas[0].dtype} needs every pair"
        if body.has_loops or body.is_long or body.code_size > _MOST_INSTRUCTIONS // 3:
            return _TOO_LARGE
        if problem.numbers_pairs or any(len(leaf.attr[1]) > 1 for leaf in problem.leaves):
            return "an array has a value for each pair"
        steering = [node for both in zip(body.reductions, body.fast, strict=True) for node in _steering(*both)]
        self.coordinates = _coordinates(steering)
        if not self.coordinates:
            return "nothing in the formula falls off with a distance"
        if len(self.coordinates) > MOST_COORDINATES:
            return f"the points have over {MOST_COORDINATES} coordinates"
        roots = flat(body.fast)
        self.ranges = enclosures(roots)
        if any(self.ranges[root].unsure is ALWAYS for root in roots):
            return "the formula has an operation without a bound"
        bounds = (node for root in roots for node in self.ranges[root] if isinstance(node, Node))
        self.instructions = instructions(graph.walk(bounds))
        if self.instructions > _MOST_INSTRUCTIONS:
            return _TOO_LARGE
        self.coordinate_dtype = FLOAT64 if any(col.dtype == FLOAT64 for _, col in self.coordinates) else FLOAT32
        self.selects = any(isinstance(reduction, Selection) for reduction in body.reductions)
        return None

    def column_values(self, problem: Problem, index_dtype: str) -> list[Node]:
        """What is stored of each column. A selection adds its index, as the last value."""
        values = body_of(problem).columns.values
        if self.selects:
            index = graph.cast(graph.index(COL), index_dtype)
            values = [*(value for value in values if value is not index), index]
        return values


prunable = lru_cache(maxsize=256)(Prunable)
