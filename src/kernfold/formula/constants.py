"""Scalar nodes that constants decide. Unrolling makes many, out of identity matrices and the guards of slices."""

import operator
from collections.abc import Sequence
from typing import Any, Final

from kernfold.formula import node as graph
from kernfold.formula.dtypes import BOOL, FLOATS
from kernfold.formula.node import COMPARISONS, Node

# The attribute of an addition within a sum over an axis or of derivatives, whose rounding dense code leaves open too.
ANY_ORDER: Final = "any order"


def add_in_any_order(left: Node, right: Node) -> Node:
    return graph.apply("add", left, right, attr=ANY_ORDER)


def _decided(op: str, args: Sequence[Node], attr: Any, dtype: str) -> Node | None:
    if op == "where":
        return args[1 if args[0].attr else 2] if args[0].op == "const" else None
    if op == "not" and dtype == BOOL:
        return graph.const(not args[0].attr, BOOL)
    if len(args) != 2:
        return None
    known, other = args if args[0].op == "const" else reversed(args)
    if op in COMPARISONS and other.op == "const" and other.dtype not in FLOATS:
        return graph.const(getattr(operator, op)(args[0].attr, args[1].attr), BOOL)
    if dtype == BOOL and op in ("and", "or", "add"):
        return other if known.attr == (op == "and") else known
    # Adding 0 would only change the sign of a zero. A product by 0 is kept: it may be NaN.
    is_neutral = (op == "mul" and known.attr == 1) or (op == "add" and attr == ANY_ORDER and known.attr == 0)
    return other if is_neutral else None


def scalar(op: str, args: Sequence[Node], attr: Any, dtype: str) -> Node:
    """The scalar node, or a simpler one of the same value."""
    decided = _decided(op, args, attr, dtype) if any(arg.op == "const" for arg in args) else None
    return decided or graph.make(op, args, attr, (), dtype)
