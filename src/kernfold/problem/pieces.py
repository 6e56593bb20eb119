"""A problem on some of its rows and columns, as when they do not fit on one GPU or lie with several processes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT64
from kernfold.formula.node import COL, ROW, Node
from kernfold.problem import reductions as kinds
from kernfold.problem.problem import Extent, Problem, pose, rewritten


class Piece(NamedTuple):
    """`sources` index the operands of the whole, followed by the positions of the piece's first row and column."""

    problem: Problem
    sources: tuple[int, ...]

    def operands(self, whole: Sequence[Any], first_row: int, first_col: int) -> list[Any]:
        known = [*whole, first_row, first_col]
        return [known[source] for source in self.sources]

    def along_columns(self) -> list[int]:
        return [slot for slot, leaf in enumerate(self.problem.operands) if COL in leaf.attr[1]]

    def extent(self, own: Extent) -> Extent:
        """`own` has the piece's sizes, and the operands of the whole."""
        batches = (*own.operand_batches, (), ())
        return own._replace(operand_batches=tuple(batches[source] for source in self.sources))


def _mergeable(reduction: kinds.Reduction, cols: int) -> kinds.Reduction:
    """It returns what `runtime.merging` needs."""
    if isinstance(reduction, kinds.KMin):
        return replace(reduction, keep=("value", "index"), k=min(reduction.k, cols))
    if isinstance(reduction, kinds.Selection):
        return replace(reduction, keep=("value", "index"))
    if isinstance(reduction, kinds.SoftmaxSum):
        return replace(reduction, keep=("weighted", "shift", "total"))
    if isinstance(reduction, kinds.LogSumExp):
        # Without its shift, a plain one has a faster kernel.
        is_plain = type(reduction) is kinds.LogSumExp and reduction.keep == ("value",)
        return reduction if is_plain else replace(reduction, keep=("shift", "total"))
    if "exponent" in (offered := reduction.offers()):
        # A part of a product may overflow where the whole does not.
        return replace(reduction, keep=tuple(name for name in offered if name not in reduction.residuals))
    return reduction


@lru_cache(maxsize=1024)
def _piece(problem: Problem, cols: int | None) -> Piece:
    leaves, count = problem.leaves, len(problem.operands)
    slots = {leaf: slot for slot, leaf in enumerate(leaves)}

    def own(leaf: Node) -> Node:
        if leaf.op == "index":
            return leaf + graph.number(len(leaves) + (leaf.attr == COL), INT64)
        if leaf not in slots:
            return leaf
        # An operand that serves as rows and as columns is cut in two ways.
        return graph.make(leaf.op, (), (slots[leaf], *leaf.attr[1:]), leaf.shape, leaf.dtype, leaf.depends)

    reductions = problem.reductions if cols is None else [_mergeable(each, cols) for each in problem.reductions]
    posed, used = pose(rewritten(reductions, lambda formulas: graph.substitute(formulas, own)))
    sources = [*(leaf.attr[0] for leaf in leaves), count, count + 1]
    return Piece(posed, tuple(sources[slot] for slot in used))


def piece_of(problem: Problem, cols: int | None = None) -> Piece:
    """For a piece of all columns, or else of `cols` of them, whose results are to be merged with those of others."""
    if cols is not None:
        cols = min(cols, max(each.k if isinstance(each, kinds.KMin) else 1 for each in problem.reductions))
    return _piece(problem, cols)


def shaped(array: Any, leaf: Node, batch: tuple[int, ...], rows: int, cols: int) -> Any:
    """An operand with one axis for each of its batch axes, its pair axes and its trailing axes."""
    return array.reshape((*batch, *(rows if axis == ROW else cols for axis in leaf.attr[1]), *leaf.shape))
