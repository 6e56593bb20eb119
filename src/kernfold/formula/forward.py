"""Forward-mode differentiation of a formula, from the rules of the reverse mode, and Jacobians."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from kernfold.formula import matrices, tensors
from kernfold.formula import node as graph
from kernfold.formula.constants import add_in_any_order
from kernfold.formula.dtypes import BOOL, FLOATS
from kernfold.formula.node import PAIR, Node, Shape, apply
from kernfold.formula.reverse import Seed, adjoints, partials, product, winner


@dataclass(frozen=True)
class Tangent:
    """`value` where `guard` holds, and absent elsewhere. None stands for 1, or for everywhere.

    Both broadcast to (directions, *shape of the node). As in the reverse mode, the guard is applied as late as it can
    be, so that no zero is multiplied by an infinity. The identity is thus all guard, and costs no products.
    """

    value: Node | None = None
    guard: Node | None = None

    def times(self, factors: Sequence[Node]) -> Tangent:
        if factors and factors[0].dtype == BOOL:
            return self.restricted(factors[0]).times(factors[1:])
        # The factors are multiplied first: their product serves every direction.
        return Tangent(product(reduce(product, factors, None), self.value), self.guard)

    def restricted(self, condition: Node) -> Tangent:
        return Tangent(self.value, condition if self.guard is None else apply("and", self.guard, condition))

    def term(self, dtype: str) -> Node:
        value = self.value or graph.const(1, dtype)
        return value if self.guard is None else apply("where", self.guard, value, 0)


def _either(left: Node | None, right: Node | None) -> Node | None:
    return left if left is right else left and right and apply("or", left, right)


def _add(left: Tangent, right: Tangent, dtype: str) -> Tangent:
    if left.guard is right.guard:
        return Tangent(add_in_any_order(Tangent(left.value).term(dtype), Tangent(right.value).term(dtype)), left.guard)
    return Tangent(add_in_any_order(left.term(dtype), right.term(dtype)), _either(left.guard, right.guard))


def _selected(node: Node, taken: Tangent | None, other: Tangent | None) -> Tangent | None:
    condition = node.args[0]
    if taken is None or other is None:
        return taken.restricted(condition) if taken else other and other.restricted(apply("not", condition))
    one, everywhere = graph.const(1, node.dtype), graph.const(True, BOOL)
    guard = taken.guard
    if guard is not other.guard:
        guard = apply("where", condition, taken.guard or everywhere, other.guard or everywhere)
    return Tangent(apply("where", condition, taken.value or one, other.value or one), guard)


def _spread(part: Node, shape: Shape) -> Node:
    """A value or guard of a node of `shape`, with all its axes. It has one direction if it is the same for all."""
    return graph.broadcast(part, (part.shape[0] if len(part.shape) > len(shape) else 1, *shape))


def _ranked(part: Node, shape: Shape, rank: int) -> Node:
    """A value or guard of a node of `shape`, ready to broadcast against those of nodes of `rank` axes."""
    if len(part.shape) <= len(shape):
        return part
    return graph.reshape(part, (part.shape[0], *(1,) * (rank - len(shape)), *part.shape[1:]))


def _viewed(view: Node, part: Node) -> Node:
    """The reshape, permutation, slice or padding `view`, applied in every direction."""
    part = _spread(part, view.args[0].shape)
    shape = (part.shape[0], *view.shape)
    if view.op == "reshape":
        return graph.reshape(part, shape)
    if view.op == "permute":
        return tensors.permuted(part, (0, *(axis + 1 for axis in view.attr)))
    return (tensors.strided if view.op == "slice" else tensors.padded)(part, ((0, 1), *view.attr), shape)


def _mapped(tangent: Tangent, function: Callable[[Node], Node]) -> Tangent:
    return Tangent(tangent.value and function(tangent.value), tangent.guard and function(tangent.guard))


def _stacked(node: Node, parts: Sequence[Node]) -> Node:
    parts = [_spread(part, arg.shape) for part, arg in zip(parts, node.args, strict=True)]
    directions = max(part.shape[0] for part in parts)
    return tensors.concat([graph.broadcast(part, (directions, *part.shape[1:])) for part in parts], node.attr + 1)


def _concatenated(node: Node, given: Sequence[Tangent | None]) -> Tangent:
    absent = Tangent(graph.const(0, node.dtype), graph.const(False, BOOL))
    parts = [tangent or absent for tangent in given]
    value = _stacked(node, [part.value or graph.const(1, node.dtype) for part in parts])
    if not any(part.guard for part in parts):
        return Tangent(value)
    return Tangent(value, _stacked(node, [part.guard or graph.const(True, BOOL) for part in parts]))


def _identity(shape: Shape) -> Node:
    """The guard of the tangent that moves each component in a direction of its own."""
    components = tensors.positions(shape, tuple(range(len(shape))))
    return apply("eq", graph.reshape(components, (components.size, *(1,) * len(shape))), components)


def _summed(node: Node, tangent: Tangent) -> Tangent:
    shape, axes = node.args[0].shape, tuple(axis + 1 for axis in node.attr)
    value = _spread(tangent.value or graph.const(1, node.dtype), shape)
    if node.size == 1 and value.shape[0] == 1 and tangent.guard is _identity(shape):
        # Each direction has one term, so no square of the width is needed.
        return Tangent(graph.reshape(value, (value.size, *node.shape)))
    guard = tangent.guard and graph.total(_spread(tangent.guard, shape), axes)
    return Tangent(graph.total(_spread(tangent.term(node.dtype), shape), axes), guard)


def _through_matrices(node: Node, arg: Node, tangent: Tangent, maps: Sequence[matrices.Linear]) -> Tangent:
    # The rank of the result as a matrix: a determinant has lost two axes.
    rank = max(len(each.shape) for each in node.args)
    value = _ranked(_spread(tangent.term(arg.dtype), arg.shape), arg.shape, rank)
    for step in maps:
        value = step.forward(value)
    guard = tangent.guard and graph.total(_ranked(_spread(tangent.guard, arg.shape), arg.shape, rank), (rank - 1, rank))
    return Tangent(value, guard and graph.reshape(guard, guard.shape[: len(node.shape) + 1]))


def _push_forward(node: Node, given: Sequence[Tangent | None]) -> Tangent | None:
    """The tangent of `node`, from those of its arguments, not all absent."""
    first = given[0] or Tangent()
    if node.op == "cast":
        return Tangent(first.value and graph.cast(first.value, node.dtype), first.guard)
    if node.op in ("reshape", "permute", "slice"):
        return _mapped(first, partial(_viewed, node))
    if node.op == "pad":
        return _mapped(Tangent(first.value, first.guard or graph.const(True, BOOL)), partial(_viewed, node))
    if node.op == "concat":
        return _concatenated(node, given)
    if node.op in tensors.REDUCTIONS:
        return _summed(node, first if node.op == "sum" else first.restricted(winner(node)))
    if node.op in matrices.MATRIX_OPS:
        rules = zip(node.args, given, matrices.differentials(node), strict=True)
        shares = [_through_matrices(node, arg, tangent, maps) for arg, tangent, maps in rules if tangent]
    else:
        given = [
            tangent and _mapped(tangent, partial(_ranked, shape=arg.shape, rank=len(node.shape)))
            for arg, tangent in zip(node.args, given, strict=True)
        ]
        if node.op == "broadcast":
            return given[0]
        if node.op == "where":
            return _selected(node, given[1], given[2])
        shares = [
            tangent.times(factors)
            for tangent, factors in zip(given, partials(node), strict=True)
            if tangent and factors is not None
        ]
    return reduce(partial(_add, dtype=node.dtype), shares) if shares else None


def tangents(roots: Sequence[Node], seeds: Mapping[Node, Tangent]) -> list[Tangent | None]:
    """The tangent of each root, or None if it does not change with the nodes in `seeds`."""
    found: dict[Node, Tangent | None] = dict(seeds)
    for node in graph.walk(roots):
        given = [found.get(arg) for arg in node.args]
        if node.dtype in FLOATS and node not in seeds and any(given):
            found[node] = _push_forward(node, given)
    return [found.get(root) for root in roots]


def weighted_sum(shares: Sequence[tuple[Seed, Tangent]], shape: Shape, dtype: str) -> Node:
    """The tangents of the seeds' formulas, in one direction, times their factors and within their guards."""
    terms = []
    for seed, tangent in shares:
        share = _mapped(tangent, partial(_ranked, shape=seed.formula.shape, rank=len(shape))).times(seed.factors)
        terms.append(share.restricted(seed.guard) if seed.guard else share)
    return graph.reshape(_spread(reduce(partial(_add, dtype=dtype), terms).term(dtype), shape), shape)


def jvp(value: Node, variable: Node, vector: Node) -> Node | None:
    """The change of `value` as `variable` moves along `vector`."""
    (tangent,) = tangents([value], {variable: Tangent(graph.cast(vector, variable.dtype))})
    return None if tangent is None else graph.reshape(_spread(tangent.term(value.dtype), value.shape), value.shape)


def vjp(value: Node, variable: Node, vector: Node | None = None) -> Node | None:
    """The gradient in `variable` of the sum of `value`, weighted by a `vector` that is held fixed."""
    factors = [] if vector is None else [graph.cast(vector, value.dtype)]
    adjoint = adjoints([Seed(value, factors)], [variable], PAIR).get(variable)
    if adjoint is None:
        return None
    return graph.cast(adjoint.joined().term(variable.shape, variable.dtype), value.dtype)


def jacobian(value: Node, variable: Node) -> Node | None:
    """The derivative of `value` in `variable`, any float node under it. Its shape is `value.shape + variable.shape`."""
    shape = value.shape + variable.shape
    if not variable.size:
        return graph.broadcast(graph.const(0, value.dtype), shape)
    if value.size == 1:
        gradient = vjp(value, variable)
        return gradient and graph.reshape(gradient, shape)
    (tangent,) = tangents([value], {variable: Tangent(guard=None if variable.size == 1 else _identity(variable.shape))})
    if tangent is None:
        return None
    by_direction = graph.broadcast(tangent.term(value.dtype), (variable.size, *value.shape))
    return graph.reshape(tensors.permuted(by_direction, (*range(1, len(by_direction.shape)), 0)), shape)
