"""The nodes that each step of a lazy array stands for."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np

from kernfold.formula import complex as complex_numbers
from kernfold.formula import complex_matrices, forward, matrices, tensors
from kernfold.formula import node as graph
from kernfold.formula.complex import Complex
from kernfold.formula.dtypes import BOOL, COMPLEXES, FLOATS, HALVES, INTEGER_RANGE, UINT64, WORKING
from kernfold.formula.node import COMPARISONS, Axes, Node, Shape, apply
from kernfold.formula.ops import fixed_power
from kernfold.lazy.terms import ASKED, Step
from kernfold.lazy.trailing import SIGN_BIT

Value = Node | Complex

_NARROW_INTEGERS: Final = frozenset(dtype for dtype in INTEGER_RANGE if dtype not in (WORKING[dtype], UINT64))


class Lowered(NamedTuple):
    """`dtype` is the user's, which may be narrower than that of the nodes."""

    value: Value
    dtype: str


def _wrapped(node: Node, dtype: str) -> Node:
    """Integers brought into the range of `dtype`, as an overflow does."""
    if dtype not in _NARROW_INTEGERS:
        return node
    span = INTEGER_RANGE[dtype]
    return apply("and", node - span.start, len(span) - 1) + span.start if span.start else apply("and", node, span[-1])


def _rounded(node: Node, dtype: str) -> Node:
    return apply(f"round_to_{dtype}", node) if dtype in HALVES else node


def _converted(source: Lowered, dtype: str) -> Value:
    value, working = source.value, WORKING[dtype]
    if source.dtype == dtype:
        return value
    if isinstance(value, Complex):
        if dtype == BOOL:
            return complex_numbers.is_nonzero(value)
        return value.map(lambda part: graph.cast(part, working))
    node = graph.cast(value, working)
    if source.dtype == UINT64 and working in FLOATS:
        node = apply("where", apply("lt", value, 0), node + 2.0**64, node)
    if dtype in COMPLEXES:
        return Complex(node, None)
    fits = dtype not in _NARROW_INTEGERS or (source.dtype not in HALVES and np.can_cast(source.dtype, dtype))
    return node if fits else _wrapped(node, dtype)


def _gathered(node: Node, attr: tuple[int, tuple[int, ...]]) -> Node:
    axis, positions = attr
    runs: list[range] = []
    for position in positions:
        if runs and runs[-1].stop == position:
            runs[-1] = range(runs[-1].start, position + 1)
        else:
            runs.append(range(position, position + 1))
    return tensors.concat([tensors.part(node, axis, run) for run in runs or [range(0)]], axis)


# The steps that act on the real and the imaginary part alike.
_LINEAR: Final[dict[str, Callable[[Node, Any], Node]]] = {
    "reshape": graph.reshape,
    "broadcast": graph.broadcast,
    "permute": tensors.permuted,
    "slice": tensors.sliced,
    "gather": _gathered,
    "sum": lambda node, attr: graph.reshape(graph.total(node, attr[0]), attr[1]),
}


def _each_part(value: Value, function: Callable[[Node], Node]) -> Value:
    return value.map(function) if isinstance(value, Complex) else function(value)


def _times(left: Any, right: Any) -> Value:
    product: Value = left * right
    return product


def _product(value: Value, axes: Axes, dtype: str) -> Value:
    """A tree of products, whose derivatives need no division."""

    def part(of: Value, axis: int, start: int, stop: int) -> Value:
        return _each_part(of, lambda node: tensors.part(node, axis, range(start, stop)))

    if not math.prod(value.shape):
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(value.shape))
        ones = graph.broadcast(graph.const(1, WORKING[dtype]), shape)
        return Complex(ones, None) if dtype in COMPLEXES else ones
    for axis in axes:
        odd_ones: list[Value] = []
        while (length := value.shape[axis]) > 1:
            half = length // 2
            if length % 2:
                odd_ones.append(part(value, axis, length - 1, length))
            value = _times(part(value, axis, 0, half), part(value, axis, half, 2 * half))
        for odd_one in odd_ones:
            value = _times(value, odd_one)
    return value


def _derivative(rule: Callable[[Node, Node], Node | None], value: Value, variables: list[Node], shape: Shape) -> Value:
    def of_part(node: Node) -> Node:
        found = [rule(node, variable) for variable in dict.fromkeys(variables)]
        shares = [graph.reshape(graph.cast(share, node.dtype), shape) for share in found if share is not None]
        # The variable is in the formula, so where no share is found the formula is piecewise constant in it.
        return sum(shares[1:], shares[0]) if shares else graph.broadcast(graph.const(0, node.dtype), shape)

    return _each_part(value, of_part)


def _leaf(step: Step, slot: int) -> Value:
    name, dtype, attr = step
    working = WORKING[dtype]
    if name == "array":
        axes, shape = attr
        if dtype in COMPLEXES:
            return complex_numbers.from_last_axis(graph.array(slot, axes, (*shape, 2), working))
        return graph.array(slot, axes, shape, working, None if dtype == UINT64 else dtype)
    if name == "number":
        return graph.number(slot, working)
    if name == "iota":
        return graph.reshape(tensors.iota(attr[-1]), attr)
    return graph.index(attr) if name == "index" else graph.const(attr, working)


def _real(name: str, dtype: str, attr: Any, args: list[Node]) -> Node:
    if name == "concat":
        return tensors.concat(args, attr)
    if name in ("amin", "amax"):
        return tensors.extremum(args[0], name, attr)
    if name in ("argmin", "argmax"):
        return tensors.first_extremum(args[0], name.replace("arg", "a"), attr)
    if name in matrices.MATRIX_OPS:
        result: Node = getattr(matrices, name)(*args)
        return result
    if name == "fixed_power":
        return fixed_power(args[0], attr)
    if name in COMPARISONS:
        # What is compared is what `.dense()` would show.
        args = [apply("xor", arg, SIGN_BIT) if dtype == UINT64 else _rounded(arg, dtype) for arg in args]
    return apply(name, *args)


def _operation(step: Step, args: list[Any]) -> Value:
    """A step whose arguments have its dtype."""
    name, dtype, attr = step
    if name in _LINEAR:
        return _each_part(args[0], lambda node: _LINEAR[name](node, attr))
    if name == "prod":
        return _product(args[0], attr, dtype)
    if dtype in COMPLEXES and name in matrices.MATRIX_OPS:
        return complex_matrices.FUNCTIONS[name](*args)
    if dtype in COMPLEXES:
        return complex_numbers.evaluate(name, args, attr)
    return _real(name, dtype, attr, args)


def lower(step: Step, sources: Sequence[Lowered], slot: int) -> Lowered:
    """`slot` is the operand that a leaf reads."""
    name, dtype, attr = step
    if not sources:
        return Lowered(_leaf(step, slot), dtype)
    raw: list[Any] = [source.value for source in sources]
    if name == "jacobian":
        return Lowered(_derivative(forward.jacobian, raw[0], raw[1:], attr), dtype)
    if name in ("jvp", "vjp"):
        rule = partial(forward.jvp if name == "jvp" else forward.vjp, vector=raw[1])
        return Lowered(_derivative(rule, raw[0], raw[2:], attr), dtype)
    if name in ("complex", "imaginary"):
        return Lowered(Complex(raw[0] if name == "complex" else None, raw[-1]), dtype)
    args = [_converted(each, BOOL if name == "where" and not at else dtype) for at, each in enumerate(sources)]
    if name == "cast":
        return Lowered(_each_part(args[0], lambda node: _rounded(node, dtype)) if attr == ASKED else args[0], dtype)
    value = _operation(step, args)
    if isinstance(value, Complex):
        return Lowered(value, dtype)
    if dtype in COMPLEXES or value.dtype != WORKING[dtype]:
        return Lowered(value, value.dtype)
    only_moves = name in ("where", "concat") or (name in _LINEAR and name != "sum")
    return Lowered(value if only_moves else _wrapped(value, dtype), dtype)
