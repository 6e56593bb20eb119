"""Reverse-mode differentiation of a formula, giving more formulas."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kernfold.formula import matrices, tensors
from kernfold.formula import node as graph
from kernfold.formula.constants import add_in_any_order
from kernfold.formula.dtypes import BOOL, FLOATS
from kernfold.formula.node import Node, Shape, apply
from kernfold.formula.ops import OPS, Factors


@dataclass(frozen=True)
class Seed:
    """The cotangent of `formula`: the product of `factors` where `guard` holds, and absent elsewhere."""

    formula: Node
    factors: Sequence[Node]
    guard: Node | None = None


@dataclass(frozen=True)
class Adjoint:
    """`outer * inner` where `guard` holds. None stands for 1, or for everywhere.

    `outer` is a scalar that is constant along the axis to be summed, so it is applied once, after the sum.
    The guard is kept apart until the end: multiplying a zero through an untaken branch could give NaN.
    """

    outer: Node | None = None
    inner: Node | None = None
    guard: Node | None = None

    def times(self, factors: Sequence[Node], summed_axis: int) -> Adjoint:
        if factors and factors[0].dtype == BOOL:
            return self.restricted(factors[0]).times(factors[1:], summed_axis)
        outer, inner = self.outer, self.inner
        for factor in factors:
            if self.guard is None and factor.size == 1 and not factor.depends & summed_axis:
                outer = product(outer, graph.reshape(factor, ()))
            else:
                inner = product(inner, factor)
        return Adjoint(outer, inner, self.guard)

    def joined(self) -> Adjoint:
        """The same value with nothing held outside."""
        return Adjoint(None, product(self.inner, self.outer), self.guard)

    def restricted(self, condition: Node) -> Adjoint:
        guard = condition if self.guard is None else apply("and", self.guard, condition)
        return replace(self.joined(), guard=guard)

    def term(self, shape: Shape, dtype: str) -> Node:
        """What is summed: `inner`, with zeros where the guard fails."""
        value = graph.const(1, dtype) if self.inner is None else self.inner
        if self.guard is not None:
            value = apply("where", self.guard, value, 0)
        return graph.broadcast(value, shape)


def partials(node: Node) -> Sequence[Factors | None]:
    """Those of an elementwise node, one for each argument."""
    if node.op not in OPS:
        raise NotImplementedError(f"The operation `{node.op}` has no derivative rule.")
    return OPS[node.op].partials(node, *node.args)


def winner(extremum: Node) -> Node:
    """Which components an "amin" or "amax" node takes its derivative from: on a tie, the first."""
    (values,), axes = extremum.args, extremum.attr
    return apply("eq", tensors.positions(values.shape, axes), tensors.first_extremum(values, extremum.op, axes))


def product(left: Node | None, right: Node | None) -> Node | None:
    return right if left is None else left if right is None else left * right


def _add(left: Adjoint, right: Adjoint, of: Node) -> Adjoint:
    if left.outer is not right.outer:
        left, right = left.joined(), right.joined()
    guard = None
    if left.guard is not None and right.guard is not None:
        guard = left.guard if left.guard is right.guard else apply("or", left.guard, right.guard)
    return Adjoint(left.outer, add_in_any_order(left.term(of.shape, of.dtype), right.term(of.shape, of.dtype)), guard)


def _unbroadcast(adjoint: Adjoint, user: Node, shape: Shape) -> Adjoint:
    if user.shape == shape:
        return adjoint
    guard = adjoint.guard and graph.total_to(graph.broadcast(adjoint.guard, user.shape), shape)
    return Adjoint(adjoint.outer, graph.total_to(adjoint.term(user.shape, user.dtype), shape), guard)


def _moved(adjoint: Adjoint, of: Node, move: Callable[[Node], Node]) -> Adjoint:
    """The adjoint with its components rearranged, or some of them picked."""
    inner, guard = (
        part and (graph.reshape(part, ()) if part.size == 1 else move(graph.broadcast(part, of.shape)))
        for part in (adjoint.inner, adjoint.guard)
    )
    return Adjoint(adjoint.outer, inner, guard)


def _unsliced(adjoint: Adjoint, node: Node) -> Adjoint:
    whole = node.args[0]
    # Joined, and guarded: the components left out must stay 0 whatever multiplies them.
    inner = tensors.padded(adjoint.joined().term(node.shape, node.dtype), node.attr, whole.shape)
    if not whole.args:
        return Adjoint(None, inner)
    taken = graph.broadcast(adjoint.guard or graph.const(True, BOOL), node.shape)
    return Adjoint(None, inner, tensors.padded(taken, node.attr, whole.shape))


def _through_matrices(adjoint: Adjoint, node: Node, arg: Node, maps: Sequence[matrices.Linear]) -> Adjoint:
    inner = adjoint.term(node.shape, node.dtype)
    for step in reversed(maps):
        inner = step.backward(inner)
    guard = adjoint.guard
    if guard is None:
        return Adjoint(adjoint.outer, graph.total_to(inner, arg.shape))
    # A matrix counts if any part of its result does.
    guard = graph.reshape(graph.broadcast(guard, node.shape), (*node.shape, 1, 1)[: len(inner.shape)])
    guard = graph.total_to(guard, (*inner.shape[:-2], 1, 1))
    if inner.shape != arg.shape:
        inner = graph.total_to(apply("where", guard, inner, 0), arg.shape)
    return Adjoint(adjoint.outer, inner, graph.total_to(guard, (*arg.shape[:-2], 1, 1)))


def _pull_back(node: Node, adjoint: Adjoint, summed_axis: int) -> Iterator[tuple[Node, Adjoint]]:
    """The share of `adjoint` that goes to each argument of `node`."""
    first = node.args[0]
    if node.op == "cast":
        # Joined first: a factor on its own may not fit in a narrower type.
        inner = adjoint.joined().inner
        yield first, Adjoint(None, inner and graph.cast(inner, first.dtype), adjoint.guard)
    elif node.op == "reshape":
        yield first, _moved(adjoint, node, partial(graph.reshape, shape=first.shape))
    elif node.op == "permute":
        back = tuple(node.attr.index(axis) for axis in range(len(node.attr)))
        yield first, _moved(adjoint, node, partial(tensors.permuted, order=back))
    elif node.op == "pad":
        yield first, _moved(adjoint, node, partial(tensors.strided, strides=node.attr, shape=first.shape))
    elif node.op == "concat":
        start = 0
        for arg in node.args:
            span = range(start, start + arg.shape[node.attr])
            yield arg, _moved(adjoint, node, partial(tensors.part, axis=node.attr, positions=span))
            start = span.stop
    elif node.op == "slice":
        yield first, _unsliced(adjoint, node)
    elif node.op == "sum":
        yield first, adjoint
    elif node.op in ("amin", "amax"):
        yield first, adjoint.restricted(winner(node))
    elif node.op == "broadcast":
        yield first, _unbroadcast(adjoint, node, first.shape)
    elif node.op in matrices.MATRIX_OPS:
        for arg, maps in zip(node.args, matrices.differentials(node), strict=True):
            yield arg, _through_matrices(adjoint, node, arg, maps)
    else:
        for position, (arg, factors) in enumerate(zip(node.args, partials(node), strict=True)):
            if factors is not None:
                share = adjoint.times(factors, summed_axis)
                if node.op == "where":
                    share = share.restricted(first if position == 1 else apply("not", first))
                yield arg, _unbroadcast(share, node, arg.shape)


def adjoints(seeds: Sequence[Seed], wanted: Collection[Node], summed_axis: int) -> dict[Node, Adjoint]:
    """The adjoint of each node in `wanted` that the seeds reach, arranged for a sum along `summed_axis`."""
    order = graph.walk(seed.formula for seed in seeds)
    ends = frozenset(wanted)
    active = set(ends)
    for node in order:
        if node.dtype in FLOATS and not active.isdisjoint(node.args):
            active.add(node)

    found: dict[Node, Adjoint] = {}

    def receive(node: Node, share: Adjoint) -> None:
        if node in active:
            found[node] = _add(found[node], share, node) if node in found else share

    for seed in seeds:
        receive(seed.formula, Adjoint(guard=seed.guard).times(seed.factors, summed_axis))
    for node in reversed(order):
        if node in found and node not in ends:
            for arg, share in _pull_back(node, found.pop(node), summed_axis):
                receive(arg, share)
    return found
