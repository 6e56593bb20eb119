"""A problem is the structure of a call; its extent is the sizes, which need no new code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from kernfold._concurrency import cached_property
from kernfold.formula import node as graph
from kernfold.formula.node import COL, PAIR, ROW, Node, Shape
from kernfold.problem.reductions import Reduction, Result


class Extent(NamedTuple):
    """`operand_batches` holds the batch shape of each operand; they broadcast to `batch`.

    `pairs` is the length of the data of a pair set: its pairs, unless they share the data.
    """

    batch: Shape
    rows: int
    cols: int
    operand_batches: tuple[Shape, ...]
    pairs: int = 0

    def length(self, axis: int) -> int:
        return self.rows if axis == ROW else self.cols if axis == COL else self.pairs

    def shape_of(self, result: Result) -> Shape:
        return (*self.batch, *map(self.length, result.axes), *result.shape)

    def mapped(self, length: int, is_mapped: Sequence[bool]) -> Extent:
        """With a new first batch axis, which only the operands that `is_mapped` marks have."""
        batches = tuple(
            (length, *(1,) * (len(self.batch) - len(batch)), *batch) if mapped else batch
            for batch, mapped in zip(self.operand_batches, is_mapped, strict=True)
        )
        return self._replace(batch=(length, *self.batch), operand_batches=batches)


class Problem:
    """Reductions along the column axis that share one pass over the pairs. Build it with `pose`."""

    def __init__(self, reductions: tuple[Reduction, ...]) -> None:
        self.reductions = reductions
        self.leaves = _operand_leaves(reductions)
        by_slot = {leaf.attr[0]: leaf for leaf in self.leaves}
        # One leaf for each operand. An operand has two when it serves as rows and, transposed, as columns.
        self.operands = tuple(by_slot[slot] for slot in range(len(by_slot)))
        self.array_slots = tuple(slot for slot, leaf in enumerate(self.operands) if leaf.op == "array")
        self.results = tuple(reduction.offers()[name] for reduction in reductions for name in reduction.keep)
        self.is_residual = tuple(name in reduction.residuals for reduction in reductions for name in reduction.keep)

    def __repr__(self) -> str:
        """All of it, and alike in every process."""
        nodes = graph.walk(formulas_of(self.reductions))
        at = {node: position for position, node in enumerate(nodes)}
        roots = [[at[formula] for formula in reduction.formulas] for reduction in self.reductions]
        return f"Problem({self.reductions}, {roots}, {[(node, [at[arg] for arg in node.args]) for node in nodes]})"

    def with_numbers_as_arrays(self, slots: tuple[int, ...]) -> Problem:
        """The numbers in `slots` are read from memory, as arrays without axes."""
        return _with_numbers_as_arrays(self, slots) if slots else self

    @cached_property
    def numbers_pairs(self) -> bool:
        """Whether it needs the place of each pair in its pair set."""
        nodes = graph.walk(formulas_of(self.reductions))
        return (
            graph.index(PAIR) in nodes
            or any(leaf.attr[1] == (PAIR,) for leaf in self.leaves)
            or any(result.axes == (PAIR,) for result in self.results)
            or any("pair" in reduction.keep for reduction in self.reductions)
        )

    @cached_property
    def with_residuals(self) -> Problem:
        """The same problem, also returning what its derivative reads, after each reduction's own results."""
        return _shared(tuple(reduction.with_residuals() for reduction in self.reductions))

    @cached_property
    def places_among_residuals(self) -> tuple[int, ...]:
        """Where each result is among those of `with_residuals`."""
        places: list[int] = []
        start = 0
        for reduction in self.reductions:
            places += range(start, start + len(reduction.keep))
            start += len(reduction.with_residuals().keep)
        return tuple(places)

    @cached_property
    def values_read_back(self) -> tuple[int, ...]:
        """The places of the results that go to the user, and that the derivative reads too."""
        names = [name for reduction in self.reductions for name in reduction.keep]
        return tuple(at for at, name in enumerate(names) if self.is_residual[at] and name == "value")

    def results_as_operands(self, first_slot: int) -> list[dict[str, Node]]:
        """For each reduction, leaves that read arrays like its results, in slots counted from `first_slot`."""
        leaves = (
            graph.array(slot, result.axes, result.shape, result.dtype)
            for slot, result in enumerate(self.results, start=first_slot)
        )
        return [{name: next(leaves) for name in reduction.keep} for reduction in self.reductions]


_shared = lru_cache(maxsize=1024)(Problem)


def formulas_of(reductions: Sequence[Reduction]) -> list[Node]:
    return [formula for reduction in reductions for formula in reduction.formulas]


def _operand_leaves(reductions: Sequence[Reduction]) -> list[Node]:
    nodes = graph.walk(formulas_of(reductions))
    return [node for node in nodes if node.op in ("array", "number")]


def rewritten(reductions: Sequence[Reduction], rewrite: Callable[[list[Node]], list[Node]]) -> tuple[Reduction, ...]:
    """The reductions after one pass over all their formulas."""
    formulas = iter(rewrite(formulas_of(reductions)))
    return tuple(reduction.over([next(formulas) for _ in reduction.formulas]) for reduction in reductions)


@lru_cache(maxsize=1024)
def _with_numbers_as_arrays(problem: Problem, slots: tuple[int, ...]) -> Problem:
    def stored(leaf: Node) -> Node:
        is_chosen = leaf.op == "number" and leaf.attr[0] in slots
        return graph.array(leaf.attr[0], (), (), leaf.dtype) if is_chosen else leaf

    return _shared(rewritten(problem.reductions, lambda formulas: graph.substitute(formulas, stored)))


def pose(reductions: Sequence[Reduction]) -> tuple[Problem, tuple[int, ...]]:
    """The problem with its operands renumbered in order of use, and the slot that each had before."""
    used = tuple(dict.fromkeys(leaf.attr[0] for leaf in _operand_leaves(reductions)))
    new_slot = {old: new for new, old in enumerate(used)}

    def renumber(leaf: Node) -> Node:
        if leaf.op not in ("array", "number"):
            return leaf
        slot, *rest = leaf.attr
        return graph.make(leaf.op, (), (new_slot[slot], *rest), leaf.shape, leaf.dtype, leaf.depends)

    return _shared(rewritten(reductions, lambda formulas: graph.substitute(formulas, renumber))), used
