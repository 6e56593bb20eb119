"""A graph apart from its arrays and numbers. Graphs that differ only in those share one template."""

from collections.abc import Sequence
from typing import Any

from kernfold.keops._core.nodes import FREE_NUMBER, NUMBER, SYMBOLIC, Node, Number, Variable, rebuilt

# The keys of a template's held variables count down from here, clear of positions and of the unknown of a solve.
FIRST_HELD = -2


def _key(leaf: Any) -> Any:
    return leaf.key if type(leaf) is Variable else leaf


def outline(roots: Sequence[Node]) -> tuple[list[Any], list[Any]]:
    """What tells templates apart, and a leaf for each array, list or number that the graph holds."""
    nodes: list[Any] = [*roots]
    places, count = {node: at for at, node in enumerate(nodes)}, len(nodes)
    shape: list[Any] = []
    held: dict[Any, tuple[int, Any]] = {}
    for node in nodes:
        if args := node.args:
            shape += node.op.name, node.ints
            for arg in args:
                if (at := places.setdefault(arg, count)) == count:
                    nodes.append(arg)
                    count += 1
                shape.append(at)
        elif type(node) is Number:
            is_free = node.flags & FREE_NUMBER
            shape.append(held.setdefault(node, (len(held), node))[0] if is_free else (type(node.value), node.value))
            shape.append(None)
        else:
            key = node.key if node.flags & SYMBOLIC else held.setdefault(node.key, (len(held), node))[0]
            shape.append((key, node.dim, node.category, node.flags, node.spare_axis))
    return shape, [leaf for _, leaf in held.values()]


def template(roots: Sequence[Node], held: Sequence[Node]) -> list[Node]:
    """The graph without transposes, and with a key from FIRST_HELD down in place of each of `held`."""
    keys = {_key(leaf): FIRST_HELD - at for at, leaf in enumerate(held)}

    def emptied(leaf: Node) -> Node:
        if leaf.flags & SYMBOLIC or _key(leaf) not in keys:
            return leaf
        category, spare_axis = (leaf.category, leaf.spare_axis) if isinstance(leaf, Variable) else (NUMBER, 0)
        return Variable(keys[_key(leaf)], leaf.dim, category, leaf.flags, spare_axis)

    return rebuilt(roots, emptied)
