"""Loops within the scalar formula of one pair.

A loop's `counter` is a leaf with a bit of `Node.depends`, above those of the pair axes; deeper loops have higher bits.
So a node belongs in the loop of its highest bit. `loop_sum`, `loop_amin` and `loop_amax` reduce their argument over a
nest of loops; a `table` stores its arguments for a later `read`. These clear the bits of their own counters.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT64
from kernfold.formula.node import LOOPS, PAIR, Node, Shape

_FIRST_BIT: Final = PAIR + 1
# A `loop_sum` of up to so many terms adds them in one chain.
LONGEST_PLAIN_SUM: Final = 32


class Counter(NamedTuple):
    bit: int
    length: int
    nest: int  # tells apart the counters of different nests

    @property
    def depth(self) -> int:
        """1 for an outermost loop."""
        return (self.bit // _FIRST_BIT).bit_length()

    def node(self) -> Node:
        return graph.make("counter", (), self, (), INT64, self.bit)


class Affine(NamedTuple):
    """`start` plus a multiple of each of some integer nodes, the outermost loop's first."""

    start: int
    terms: tuple[tuple[Node, int], ...]


# A position along one axis, or in memory.
Offset = int | Affine
Index = tuple[Offset, ...]


def combined(parts: Iterable[tuple[Offset, int]], start: int = 0) -> Offset:
    """`start` plus each offset times its factor."""
    terms: dict[Node, int] = {}
    for offset, factor in parts:
        if isinstance(offset, int):
            start += offset * factor
        else:
            start += offset.start * factor
            for node, step in offset.terms:
                terms[node] = terms.get(node, 0) + step * factor
    return Affine(start, tuple(sorted(terms.items(), key=lambda term: term[0].depends))) if terms else start


def strides_of(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flat(index: Index, shape: Shape) -> Offset:
    return combined(zip(index, strides_of(shape), strict=True))


def bits_of(index: Index) -> int:
    return reduce(or_, (node.depends for at in index if not isinstance(at, int) for node, _ in at.terms), 0)


def varying_part(offset: Affine) -> Node:
    """`offset` less its start, summed from the outermost loop inwards so that each loop adds only its own term."""
    total = graph.const(0, INT64)
    for node, step in offset.terms:
        total = graph.make("step", (total, node), step, (), INT64)
    return total


def as_node(offset: Offset) -> Node:
    if isinstance(offset, int):
        return graph.const(offset, INT64)
    return graph.make("step", (varying_part(offset), graph.const(offset.start, INT64)), 1, (), INT64)


def divided(offset: Offset, divisor: int) -> tuple[Offset, Offset]:
    """The quotient and the remainder."""
    if isinstance(offset, int):
        return divmod(offset, divisor)
    parts = (graph.make(op, (as_node(offset),), divisor, (), INT64) for op in ("quotient", "modulo"))
    quotient, remainder = (Affine(0, ((part, 1),)) for part in parts)
    return quotient, remainder


class Nest(NamedTuple):
    """Loops, the outermost first."""

    counters: tuple[Counter, ...] = ()

    @property
    def bit(self) -> int:
        return sum(counter.bit for counter in self.counters)

    @property
    def turns(self) -> int:
        return math.prod(counter.length for counter in self.counters)


def nest_over(shape: Shape, number: int, inside: int = 0) -> tuple[Nest, Index]:
    """A loop for each axis longer than 1, within the loops of the bits `inside`, and the index that they run over."""
    counters: list[Counter] = []
    index: list[Offset] = []
    bit = max(1 << inside.bit_length(), _FIRST_BIT)
    for length in shape:
        if length > 1:
            counters.append(Counter(bit << len(counters), length, number))
        index.append(Affine(0, ((counters[-1].node(), 1),)) if length > 1 else 0)
    return Nest(tuple(counters)), tuple(index)


class Fill(NamedTuple):
    """Where one argument of a table goes: to `start` plus each counter of `nest` times its step."""

    nest: Nest
    start: int
    steps: tuple[int, ...]

    @staticmethod
    def at(nest: Nest, offset: Offset) -> Fill:
        if isinstance(offset, int):
            return Fill(nest, offset, ())
        return Fill(nest, offset.start, tuple(step for _, step in offset.terms))


class Contents(NamedTuple):
    """The attribute of a table. A later fill overwrites an earlier one."""

    size: int
    fills: tuple[Fill, ...]

    @property
    def bit(self) -> int:
        return reduce(or_, (fill.nest.bit for fill in self.fills))


def loop_body(roots: Sequence[Node], counter: Counter) -> list[Node]:
    """The nodes under `roots` that belong in the loop of `counter` itself, arguments first."""
    inside = graph.walk(roots, lambda node: node.depends >= counter.bit)
    return [node for node in inside if node.depends < 2 * counter.bit]


def nest_executions(nest: Nest, roots: Sequence[Node], times: int = 1) -> Iterator[tuple[Node, int]]:
    for counter in nest.counters:
        times *= counter.length
        yield from executions(loop_body(roots, counter), times)


def executions(nodes: Iterable[Node], times: int = 1) -> Iterator[tuple[Node, int]]:
    """The nodes and those in their loops, each with how often it runs. A loop's own node runs at every turn."""
    for node in nodes:
        if node.op == "table":
            for value, fill in zip(node.args, node.attr.fills, strict=True):
                yield node, times * fill.nest.turns
                yield from nest_executions(fill.nest, [value], times)
        elif node.op in LOOPS:
            yield node, times * node.attr.turns
            yield from nest_executions(node.attr, node.args, times)
        else:
            yield node, times
