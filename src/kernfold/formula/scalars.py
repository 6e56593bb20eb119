"""The pass that unrolls trailing axes, turning each node into one scalar node per component."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Final, NamedTuple

import numpy as np

from kernfold.formula import matrices
from kernfold.formula import node as graph
from kernfold.formula.node import Axes, Node, Shape

# Unrolled code is slow to compile and needs stack in proportion to its size.
MOST_COMPONENTS: Final = 100_000
# Longer sums are added as a tree of such chains, which bounds their rounding error.
_LONGEST_CHAIN: Final = 8

# The attribute of an addition within a sum over an axis, whose rounding dense code leaves open too.
ANY_ORDER: Final = "any order"


class Element(NamedTuple):
    """The attribute of an `element` node: one of the `width` components of a point of an array operand."""

    slot: int
    axes: Axes
    component: int
    width: int


def _positions(shape: Shape, size: int) -> np.ndarray:
    return np.arange(size).reshape(shape)


def _spread(components: list[Node], of: Node, shape: Shape) -> list[Node]:
    if of.shape == shape:
        return components
    return [components[at] for at in np.broadcast_to(_positions(of.shape, of.size), shape).flat]


def _add_up(terms: list[Node], dtype: str) -> Node:
    if not terms:
        return graph.const(0, dtype)
    if len(terms) <= _LONGEST_CHAIN:
        return reduce(lambda total, term: graph.apply("add", total, term, attr=ANY_ORDER), terms)
    half = len(terms) // 2
    return _add_up(terms[:half], dtype) + _add_up(terms[half:], dtype)


def _better(op: str, best: Node, other: Node) -> Node:
    stays = graph.apply("le", *((best, other) if op == "amin" else (other, best)))
    return graph.apply("where", graph.apply("or", stays, graph.apply("ne", best, best)), best, other)


def _components(node: Node, known: dict[Node, list[Node]]) -> list[Node]:
    if node.op == "array":
        slot, axes, _ = node.attr
        elements = (Element(slot, axes, component, node.size) for component in range(node.size))
        return [graph.make("element", (), element, (), node.dtype, node.depends) for element in elements]
    if node.op == "iota":
        return [graph.const(at, node.dtype) for at in range(node.size)]
    if not node.args:
        return [node]
    first = node.args[0]
    if node.op == "permute":
        return [known[first][at] for at in _positions(first.shape, first.size).transpose(node.attr).flat]
    if node.op in ("slice", "pad"):
        whole, part = (first, node) if node.op == "slice" else (node, first)
        grid = np.ix_(*(start + step * np.arange(n) for (start, step), n in zip(node.attr, part.shape, strict=True)))
        taken = np.ravel(_positions(whole.shape, whole.size)[grid])
        if node.op == "slice":
            return [known[first][at] for at in taken]
        placed = dict(zip(taken, known[first], strict=True))
        return [placed.get(at, graph.const(0, node.dtype)) for at in range(node.size)]
    if node.op == "concat":
        parts = [np.array(known[arg], object).reshape(arg.shape) for arg in node.args]
        return list(np.concatenate(parts, node.attr).flat)
    if node.op == "reshape":
        return known[first]
    if node.op in ("sum", "amin", "amax"):
        if not node.size:
            return []
        summed_last = np.moveaxis(_positions(first.shape, first.size), node.attr, range(-len(node.attr), 0))
        groups = summed_last.reshape(node.size, first.size // node.size)
        if node.op != "sum":
            return [reduce(partial(_better, node.op), [known[first][at] for at in group]) for group in groups]
        return [_add_up([known[first][at] for at in group], node.dtype) for group in groups]
    columns = [_spread(known[arg], arg, node.shape) for arg in node.args]
    if node.op == "broadcast":
        return columns[0]
    return [graph.make(node.op, args, node.attr, (), node.dtype) for args in zip(*columns, strict=True)]


def scalarise(roots: Sequence[Node]) -> list[list[Node]]:
    """The components of each root, in C order."""
    roots = matrices.expanded(roots)
    known: dict[Node, list[Node]] = {}
    nodes = graph.walk(roots)
    if (size := sum(node.size for node in nodes)) > MOST_COMPONENTS:
        widest = max(nodes, key=lambda node: node.size).shape
        raise ValueError(
            f"The formula has {size:,} operations a pair, with values of shape up to {widest}; the limit is "
            f"{MOST_COMPONENTS:,}. Check that the point axis is the one that kf.rows and kf.cols were given, "
            "or reduce wide values a slice at a time."
        )
    for node in nodes:
        known[node] = _components(node, known)
    return [known[root] for root in roots]
