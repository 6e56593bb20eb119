"""The pass that bounds formulas in machine arithmetic over many columns at once, for one row."""

from collections.abc import Mapping, Sequence
from typing import Final

from kernfold.formula import node as graph
from kernfold.formula.node import COL, Node
from kernfold.formula.ops import OPS, intervals
from kernfold.formula.ops.intervals import Range, Rule
from kernfold.formula.ops.record import POSITIVES

_ROUGH_ROOT: Final = intervals.monotone(POSITIVES, never_negative=True)

# Those of the op table, and those of the instructions that lowering brings in.
RULES: Final[dict[str, Rule]] = {name: op.bounds for name, op in OPS.items() if op.bounds} | {
    "cast": intervals.converted,
    "fma": intervals.fused,
    "capped": intervals.smaller,
    "rough_div": intervals.divided,
    "moderate_div": intervals.divided,
    "flushing_reciprocal": intervals.inverted,
    "rough_rsqrt": intervals.inverted,
    "rough_sqrt": _ROUGH_ROOT,
    "flushing_sqrt": _ROUGH_ROOT,
    **dict.fromkeys(("round_down", "round_up", "round_inwards", "round_to_even"), intervals.monotone(is_exact=True)),
}


def end_of(value: Node, is_high: bool) -> Node:
    """A leaf for one end of the range of a column's value."""
    return graph.make("end", (), (value, is_high), (), value.dtype, COL)


def _as_extremum(node: Node) -> Rule | None:
    """The rule for a `where` that takes the smaller or the larger branch. The general one would lose its other end."""
    condition, a, b = node.args
    tests = condition.args if condition.op == "or" else (condition, None)
    order, nan_test = tests
    if order is None or order.op not in ("lt", "le") or set(order.args) != {a, b}:
        return None
    if nan_test and not (nan_test.op == "ne" and set(nan_test.args) in ({a}, {b})):
        return None
    return intervals.smaller if order.args[0] is a else intervals.larger


def range_of(node: Node, known: Mapping[Node, Range]) -> Range:
    args = [known[arg] for arg in node.args]
    if node.op == "where" and (rule := _as_extremum(node)):
        return rule(node, *args[1:])
    if node.op == "fma" and node.args[0].op == "neg" and node.args[0].args[0] is node.args[1]:
        return intervals.negative(node, intervals.fused(node, args[1], args[1], intervals.negative(node, args[2])))
    return RULES.get(node.op, intervals.anything)(node, *args)


def enclosures_around(roots: Sequence[Node], given: Mapping[Node, Range]) -> dict[Node, Range]:
    """The ranges of `roots` at one pair, where only the nodes `given` are uncertain."""
    known = dict(given)
    for node in graph.walk(roots):
        if any(arg in known for arg in node.args):
            known[node] = range_of(node, {each: known.get(each) or intervals.point(each) for each in node.args} | known)
    return known


def enclosures(roots: Sequence[Node]) -> dict[Node, Range]:
    """The ranges of `roots`, in terms of the row's values and of `end_of` each column value that pairs read."""
    per_pair = graph.walk(roots, lambda node: node.depends > COL)
    known: dict[Node, Range] = {}
    for node in [*roots, *(arg for user in per_pair for arg in user.args)]:
        if node.depends == COL:
            known[node] = intervals.stored(end_of(node, False), end_of(node, True))
        elif node.depends < COL:
            known[node] = intervals.point(node)
    for node in per_pair:
        known[node] = range_of(node, known)
    return known
