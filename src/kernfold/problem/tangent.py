"""The tangent of a problem: one more problem, each of whose results is a tangent as it stands."""

from functools import lru_cache
from typing import NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOATS
from kernfold.formula.forward import Tangent, tangents, weighted_sum
from kernfold.problem.problem import Extent, Problem, pose
from kernfold.problem.reductions import Reduction


class TangentPass(NamedTuple):
    """`sources` index the forward operands, followed by their tangents, followed by the forward results.

    `targets` are the forward results that get a tangent.
    """

    problem: Problem
    sources: tuple[int, ...]
    targets: tuple[int, ...]

    def extent(self, forward: Extent) -> Extent:
        known = forward.operand_batches * 2
        batches = tuple(known[source] if source < len(known) else forward.batch for source in self.sources)
        return forward._replace(operand_batches=batches)


@lru_cache(maxsize=1024)
def tangent_pass(problem: Problem, moving: tuple[int, ...], index_dtype: str) -> TangentPass | None:
    """None if no result changes with the operands `moving`. `problem` must return its residuals."""
    count = len(problem.operands)
    direction = {}
    for leaf in problem.leaves:
        if leaf.attr[0] in moving:
            slot, axes, stored = leaf.attr
            direction[leaf] = Tangent(graph.array(count + slot, axes, leaf.shape, leaf.dtype, stored))

    wanted = [
        (reduction, name, results, reduction.slopes(name, results, index_dtype))
        for reduction, results in zip(problem.reductions, problem.results_as_operands(2 * count), strict=True)
        for name in reduction.keep
        if reduction.offers()[name].differentiable and results[name].dtype in FLOATS
    ]
    formulas = [seed.formula for *_, slopes in wanted for seed in slopes]
    tangent_of = dict(zip(formulas, tangents(formulas, direction), strict=True))

    by_target: dict[int, Reduction] = {}
    for reduction, name, results, slopes in wanted:
        if shares := [(seed, tangent) for seed in slopes if (tangent := tangent_of[seed.formula])]:
            result = results[name]
            change = weighted_sum(shares, result.shape, result.dtype)
            by_target[result.attr[0] - 2 * count] = reduction.tangent(name, results, change)
    return TangentPass(*pose(list(by_target.values())), tuple(by_target)) if by_target else None
