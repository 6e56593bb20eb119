"""The gradient of a problem: one more problem for each axis along which operands lie."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOAT64
from kernfold.formula.node import COL, PAIR, ROW, Node
from kernfold.formula.reverse import Adjoint, Seed, adjoints
from kernfold.problem.problem import Extent, Problem, pose, rewritten
from kernfold.problem.reductions import KahanSum, PairGradient, Reduction, Sum, ValuesGradient


class Target(NamedTuple):
    """The operand whose gradient a result adds to. A parameter's result must still be summed over its rows."""

    slot: int
    is_parameter: bool


class GradientPass(NamedTuple):
    """`sources` index the forward operands, followed by the forward results, followed by their cotangents."""

    problem: Problem
    sources: tuple[int, ...]
    kept_axis: int  # of the forward pass. It changes places with the rows.
    targets: tuple[Target, ...]

    def extent(self, forward: Extent) -> Extent:
        known = forward.operand_batches
        batches = tuple(known[source] if source < len(known) else forward.batch for source in self.sources)
        cols = forward.rows if self.kept_axis == COL else forward.cols
        pairs = forward.rows if self.kept_axis == PAIR else forward.pairs
        return Extent(forward.batch, forward.length(self.kept_axis), cols, batches, pairs)


def _seeds(problem: Problem, has_cotangent: Sequence[bool], index_dtype: str) -> list[Seed]:
    seeds: list[Seed] = []
    first_result = len(problem.operands)
    first_cotangent = first_result + len(problem.results)
    leaves = map(problem.results_as_operands, (first_result, first_cotangent))
    for reduction, results, rates in zip(problem.reductions, *leaves, strict=True):
        cotangents = {name: rate for name, rate in rates.items() if has_cotangent[rate.attr[0] - first_cotangent]}
        if cotangents:
            seeds += reduction.seeds(results, cotangents, index_dtype)
    return seeds


def _reduction(leaf: Node, adjoint: Adjoint, problem: Problem) -> Reduction:
    """It sums as carefully, and in as wide a dtype, as `problem` does."""
    if leaf.depends == PAIR:
        stored = ValuesGradient if leaf.attr[1] == (PAIR,) else PairGradient
        return stored((adjoint.joined().term(leaf.shape, leaf.dtype),))
    kind = KahanSum if any(isinstance(each, KahanSum) for each in problem.reductions) else Sum
    dtype = FLOAT64 if any(result.dtype == FLOAT64 for result in problem.results) else leaf.dtype
    factors = (adjoint.term(leaf.shape, leaf.dtype), adjoint.outer)
    return kind(tuple(graph.cast(factor, dtype) for factor in factors if factor is not None))


def _along_data(seed: Seed) -> Seed:
    formula, *factors = graph.transpose([seed.formula, *seed.factors], PAIR)
    return Seed(formula, factors, seed.guard and graph.transpose([seed.guard], PAIR)[0])


@lru_cache(maxsize=1024)
def gradient_passes(
    problem: Problem, wanted: tuple[int, ...], has_cotangent: tuple[bool, ...], index_dtype: str, shares_data: bool
) -> tuple[GradientPass, ...]:
    """The passes that give the gradients of the operands `wanted`. `problem` must return its residuals.

    If the pair set `shares_data` among its pairs, the gradient of that is a sum too, and takes a third pass.
    """
    by_last_axis: dict[int, list[Node]] = {0: [], ROW: [], COL: [], PAIR: []}
    for leaf in problem.leaves:
        slot, axes = leaf.attr[:2]
        if slot in wanted:
            by_last_axis[axes[-1] if axes and (shares_data or axes != (PAIR,)) else 0].append(leaf)
    # Any order serves parameters and the data of single pairs, so they join a pass that runs anyway.
    by_last_axis[next((axis for axis in (ROW, COL, PAIR) if by_last_axis[axis]), ROW)] += by_last_axis[0]

    seeds = _seeds(problem, has_cotangent, index_dtype)
    passes = []
    for kept_axis in (ROW, COL, PAIR):
        own, own_seeds = by_last_axis[kept_axis], seeds
        if own and kept_axis == PAIR:
            own, own_seeds = graph.transpose(own, PAIR), [*map(_along_data, seeds)]
        found = adjoints(own_seeds, own, ROW if kept_axis == COL else COL) if own else {}
        if leaves := [leaf for leaf in own if leaf in found]:
            reductions = tuple(_reduction(leaf, found[leaf], problem) for leaf in leaves)
            if kept_axis == COL:
                reductions = rewritten(reductions, graph.transpose)
            targets = tuple(Target(leaf.attr[0], not leaf.attr[1]) for leaf in leaves)
            passes.append(GradientPass(*pose(reductions), kept_axis, targets))
    return tuple(passes)
