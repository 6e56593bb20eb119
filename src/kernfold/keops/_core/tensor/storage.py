"""Graphs as flat lists of plain values, which pickle and deepcopy without recursion. Later releases must read them."""

from collections.abc import Sequence
from typing import Any

from kernfold.keops._core.nodes import Node, Number, Variable, apply, ordered
from kernfold.keops._core.operations import OPS


def flattened(roots: Sequence[Node]) -> tuple[list[tuple[Any, ...]], list[int]]:
    """A record for each node, and the places of the roots among them."""
    nodes = ordered(roots)
    places = {node: at for at, node in enumerate(nodes)}

    def record(node: Node) -> tuple[Any, ...]:
        if isinstance(node, Variable):
            return "Variable", node.source, node.dim, node.category, node.flags, node.spare_axis
        if isinstance(node, Number):
            return "Number", node.value, node.flags
        return node.op.name, [places[arg] for arg in node.args], node.ints

    return [*map(record, nodes)], [places[root] for root in roots]


def restored(records: Sequence[tuple[Any, ...]], roots: Sequence[int]) -> list[Node]:
    nodes: list[Node] = []
    for name, *fields in records:
        if name in ("Variable", "Number"):
            nodes.append(Variable(*fields) if name == "Variable" else Number(*fields))
        else:
            nodes.append(apply(OPS[name], [nodes[at] for at in fields[0]], fields[1]))
    return [nodes[at] for at in roots]
