"""The primitives that move, join and reduce trailing axes. Axes count from the first trailing axis."""

import math
from collections.abc import Sequence
from typing import Final

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT64
from kernfold.formula.node import Axes, Node, Shape, apply

# For each axis, the first position taken and the step to the next.
Strides = tuple[tuple[int, int], ...]

VIEWS: Final = frozenset({"reshape", "broadcast", "permute", "slice"})
REDUCTIONS: Final = frozenset({"sum", "amin", "amax"})


def iota(length: int) -> Node:
    """The int64 vector 0, 1, 2, ..."""
    return graph.make("iota", (), None, (length,), INT64)


def permuted(node: Node, order: Axes) -> Node:
    if order == tuple(range(len(order))):
        return node
    return graph.make("permute", (node,), order, tuple(node.shape[axis] for axis in order), node.dtype)


def strided(node: Node, strides: Strides, shape: Shape) -> Node:
    if shape == node.shape and all(step > 0 for _, step in strides):
        return node
    return graph.make("slice", (node,), strides, shape, node.dtype)


def sliced(node: Node, ranges: Sequence[range]) -> Node:
    """The positions `ranges`, one range for each axis."""
    return strided(node, tuple((each.start, each.step) for each in ranges), tuple(map(len, ranges)))


def part(node: Node, axis: int, positions: range) -> Node:
    ranges = [range(length) for length in node.shape]
    ranges[axis] = positions
    return sliced(node, ranges)


def padded(node: Node, strides: Strides, shape: Shape) -> Node:
    """The zeros of `shape`, with `node` where a slice of these strides would read."""
    return graph.make("pad", (node,), strides, shape, node.dtype)


def concat(nodes: Sequence[Node], axis: int) -> Node:
    """Nodes of one dtype, whose other axes agree, joined along `axis`."""
    nodes = [node for node in nodes if node.shape[axis]] or nodes[:1]
    if len(nodes) == 1:
        return nodes[0]
    shape = list(nodes[0].shape)
    shape[axis] = sum(node.shape[axis] for node in nodes)
    return graph.make("concat", nodes, axis % len(shape), tuple(shape), nodes[0].dtype)


def extremum(node: Node, op: str, axes: Axes) -> Node:
    """The "amin" or "amax" of numbers over `axes`, which stay with length 1. NaN wins."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(node.shape))
    return node if shape == node.shape else graph.make(op, (node,), axes, shape, node.dtype)


def positions(shape: Shape, axes: Axes) -> Node:
    """The flat position within `axes`, in ascending order of axis. It broadcasts to `shape`."""
    kept = tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
    return graph.reshape(iota(math.prod(kept)), kept)


def first_extremum(node: Node, op: str, axes: Axes) -> Node:
    """The flat position within `axes` of the first component that `extremum` could have returned."""
    wins = apply("or", apply("eq", node, extremum(node, op, axes)), apply("ne", node, node))
    return extremum(apply("where", wins, positions(node.shape, axes), node.size), "amin", axes)


def matrix_transpose(node: Node) -> Node:
    rank = len(node.shape)
    return permuted(node, (*range(rank - 2), rank - 1, rank - 2))


def matmul(left: Node, right: Node) -> Node:
    """The product of matrices in the last two axes. The axes before them broadcast."""
    columns = graph.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
    products = graph.reshape(left, (*left.shape, 1)) * columns
    summed = graph.total(products, (len(products.shape) - 2,))
    return graph.reshape(summed, (*summed.shape[:-2], summed.shape[-1]))
