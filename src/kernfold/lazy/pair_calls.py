"""What a call over a pair set needs beyond one over all pairs."""

import sys
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final

from kernfold.formula import node as graph
from kernfold.formula.node import PAIR, ROW, Node
from kernfold.frameworks.gathers import at_pairs
from kernfold.frameworks.place import Place
from kernfold.lazy.restriction import described
from kernfold.lazy.terms import Term
from kernfold.problem.problem import Extent, Problem, pose, rewritten
from kernfold.sparse.deferred import is_unknown
from kernfold.sparse.source import Pairs
from kernfold.sparse.within import Within

# The attribute of the cast that makes the shift of a periodic set.
SHIFT: Final = "shift"


def checked_count(pairs: Pairs, count: int, leaf: Term) -> int:
    """That of the data `leaf`. If the set's own is unknown, they are compared once it is built."""
    shape, axis = leaf.info[1], leaf.layout.row_axis
    if not is_unknown(count) and shape[axis] != count:
        wanted = f"reads {count}." if pairs.source.shares_data else f"has {count} pairs. Pass one for each pair."
        raise ValueError(
            f"The data of shape {shape} has {shape[axis]} entries along axis {axis}, but the pair set "
            f"({described(pairs)}) {wanted} Name their axis with axis=."
        )
    return shape[axis]


def _levels_within_package() -> int:
    frame: Any = sys._getframe(1)
    levels = 1
    while frame and frame.f_globals.get("__name__", "").startswith("kernfold."):
        frame, levels = frame.f_back, levels + 1
    return levels


def warn_of_missing_shift(pairs: Pairs, order: Sequence[Term], place: Place) -> None:
    source = pairs.source
    if not (isinstance(source, Within) and source.repeats) or any(term.step[::2] == ("cast", SHIFT) for term in order):
        return
    points = (term.held for term in order if term.step[0] == "array" and not term.pairs)
    if any(map(source.has_coordinate_at, map(place.memory_of, points))):
        warnings.warn(
            "This formula uses the positions of a periodic pair set, but not its shift, and so takes each image for "
            "the point itself. Write y_j + pairs.shift(cell) in place of y_j.",
            stacklevel=_levels_within_package(),
        )


@lru_cache(maxsize=256)
def _with_data(problem: Problem, slots: tuple[int, ...]) -> Problem:
    def as_data(leaf: Node) -> Node:
        is_chosen = leaf.op == "array" and leaf.attr[0] in slots
        return graph.array(leaf.attr[0], (PAIR,), leaf.shape, leaf.dtype) if is_chosen else leaf

    return pose(rewritten(problem.reductions, lambda formulas: graph.substitute(formulas, as_data)))[0]


def without_tracked_matrices(
    problem: Problem, extent: Extent, operands: list[Any], place: Place, gpu: int | None, pairs: Pairs
) -> Problem:
    """Operands with an entry for all pairs become data of the set, if they need a gradient. Kernels write no other."""
    slots = tuple(
        at for at in problem.array_slots if len(problem.operands[at].attr[1]) == 2 and place.is_tracked(operands[at])
    )
    for slot in slots:
        leaf = problem.operands[slot]
        own = Pairs(pairs.source, pairs.turned == (leaf.attr[1][0] == ROW))
        size = extent.length(leaf.attr[1][0]), extent.length(leaf.attr[1][1])
        operands[slot] = at_pairs(
            place, operands[slot], extent.operand_batches[slot], leaf.size, leaf.dtype, own, size, gpu
        )
    return _with_data(problem, slots) if slots else problem
