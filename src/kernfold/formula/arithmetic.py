"""The pass that chooses the machine arithmetic of scalar formulas.

Each node gets two forms. The *exact* one rounds every step as IEEE 754 does, save for fusing products within a sum
over an axis. Comparisons, selections and dense output use it, so that they agree with dense code on ties. The *fast*
one, for sums, changes a term by a few roundings, which the accuracy contract allows:

- a product is fused into the addition that follows it;
- factors that are the same for all pairs are multiplied together once, a divisor as its reciprocal;
- divisions and roots may be off by 2 units in the last place.

A few roundings can push a difference below 0, so a root, logarithm or power of one takes its exact form. So does
any argument of a step, or of a function whose domain has other ends.
A node's form depends on nothing but the nodes under it, so a gradient pass recomputes a value bit for bit.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.constants import ANY_ORDER
from kernfold.formula.dtypes import BOOL, FLOAT32, FLOATS, INT32
from kernfold.formula.node import COMPARISONS, PAIR, PLUMBING, Node, apply
from kernfold.formula.ops import OPS, Argument
from kernfold.formula.ops.elementary import LOG2_E
from kernfold.formula.ops.record import Lowering

# `moderate_div` is a cheaper `rough_div`, for a numerator that stays normal when multiplied or divided by this.
MODERATE: Final = 2.0**64

# The ops whose sign can change when an argument changes by a rounding.
_MAY_CANCEL: Final = frozenset({"add", "sub", "log", "log2", "log10", "logaddexp", "sin", "cos", "tan", "sinc"})
_ON_BOOLEANS: Final = {"add": "or", "maximum": "or", "at_least": "or", "mul": "and", "minimum": "and", "at_most": "and"}


class Scaled(NamedTuple):
    """`core * scale`, not multiplied yet. `scale` is the same for all pairs."""

    core: Node
    scale: Node | None = None

    def value(self) -> Node:
        if self.scale is None:
            return self.core
        return -self.core if _is_sign(self.scale) else self.core * self.scale


def _is_sign(scale: Node) -> bool:
    return scale.op == "const" and scale.attr == -1


def _fused_add(op: str, left: Node, right: Node) -> Node:
    # A product that varies along fewer axes than the sum is computed outside the loop, and so is left alone.
    depends = left.depends | right.depends
    if right.op == "mul" and right.depends == depends:
        a, b = right.args
        return apply("fma", -a if op == "sub" else a, b, left)
    if left.op == "mul" and left.depends == depends:
        return apply("fma", *left.args, -right if op == "sub" else right)
    return apply(op, left, right)


def _whole_power(base: Node, exponent: int) -> Node:
    if exponent <= 1:
        return base if exponent else graph.const(1, base.dtype)
    half = _whole_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _rough(op: str, fast: bool, *args: Node) -> Node:
    if not fast or args[0].dtype != FLOAT32:
        return apply(op, *args)
    is_reciprocal = op == "div" and args[0].op == "const" and args[0].attr == 1
    return apply("moderate_div" if is_reciprocal else f"rough_{op}", *args)


def _power(base: Node, exponent: float, fast: bool) -> Node:
    one = graph.const(1, base.dtype)
    whole, half = divmod(abs(exponent), 1)
    if exponent == -0.5 and fast and base.dtype == FLOAT32:
        return apply("rough_rsqrt", base)
    result = _whole_power(base, int(whole))
    if half:
        root = _rough("sqrt", fast, base)
        result = result * root if whole else root
    return _rough("div", fast, one, result) if exponent < 0 else result


def _instructions(node: Node, args: Sequence[Node], fast: bool) -> Node:
    """`node` on lowered arguments, in the operations that the loop program has."""
    op, first = node.op, args[0]
    if op in PLUMBING:
        return graph.make(op, args, node.attr, (), node.dtype)
    if first.dtype == BOOL and op not in ("where", "cast"):
        if op in COMPARISONS:
            return apply(op, *(graph.cast(arg, INT32) for arg in args))
        if op == "abs":
            return first
        op = _ON_BOOLEANS.get(op, op)
    if op in OPS and (expansion := OPS[op].expansion):
        return expansion(Lowering(node.attr, fast), *args)
    if op == "not" and node.dtype != BOOL:
        return apply("xor", first, -1)
    if op in ("add", "sub"):
        may_fuse = node.dtype in FLOATS and (fast or node.attr == ANY_ORDER)
        return _fused_add(op, *args) if may_fuse else apply(op, *args)
    if op in ("div", "sqrt"):
        return _rough(op, fast, *args)
    if op == "fixed_power":
        return _power(first, node.attr, fast)
    if op == "rsqrt_or_zero":
        return apply("where", apply("eq", first, 0), 0, _power(first, -0.5, fast))
    if op == "rsqrt":
        return _power(first, -0.5, fast)
    return graph.make(op, args, node.attr, (), node.dtype)


def needs_of(node: Node) -> Argument:
    if node.op == "cast":
        return Argument.ANY if node.dtype in FLOATS else Argument.EXACT
    if node.op == "fixed_power" and node.attr % 1:
        return Argument.RIGHT_SIGN
    return OPS[node.op].argument if node.op in OPS else Argument.ANY


def _is_square(node: Node) -> bool:
    if node.op in ("mul", "loop_sum"):
        return len(node.args) == 2 and node.args[0] is node.args[1]
    return node.op == "fixed_power" and node.attr % 2 == 0


class Arithmetic:
    """The exact and the fast form of every node under `roots`."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self._exact: dict[Node, Node] = {}
        self._fast: dict[Node, Scaled] = {}
        self._must_be_normal: dict[Node, list[Node]] = {}
        # The exact forms that fast ones read. A later pass must not change how they round.
        self.kept_exact: list[Node] = []
        never_negative: set[Node] = set()
        unsure_of_sign: set[Node] = set()
        for node in graph.walk(roots):
            exact = _instructions(node, [self._exact[arg] for arg in node.args], False) if node.args else node
            self._exact[node] = exact
            if not node.args or node.depends & PAIR != PAIR or (needs := needs_of(node)) is Argument.EXACT:
                self._fast[node] = Scaled(exact)
                self.kept_exact.append(exact)
                continue
            args = [self._fast[arg] for arg in node.args]
            if needs is Argument.RIGHT_SIGN and node.args[0] in unsure_of_sign:
                args[0] = Scaled(self._exact[node.args[0]])
                self.kept_exact.append(args[0].core)
            self._fast[node] = self._lower_fast(node, args)
            if _is_square(node) or node.op == "exp" or (node.op == "add" and never_negative.issuperset(node.args)):
                never_negative.add(node)
            elif not unsure_of_sign.isdisjoint(node.args) or (node.op in _MAY_CANCEL and self.fast(node) is not exact):
                unsure_of_sign.add(node)

    def exact(self, node: Node) -> Node:
        return self._exact[node]

    def fast(self, node: Node) -> Node:
        return self._fast[node].value()

    def folded_factors(self, fast_roots: Sequence[Node]) -> list[Node]:
        """Values that are the same for all pairs. The fast forms hold only while each is a normal number."""
        return [factor for node in graph.walk(fast_roots) for factor in self._must_be_normal.get(node, ())]

    def _rescaled(self, value: Scaled, op: str, factor: Node) -> Scaled:
        if value.scale is None and op == "mul":
            return Scaled(value.core, factor)
        scale = apply(op, 1 if value.scale is None else value.scale, factor)
        self._must_be_normal[scale] = [scale]
        return Scaled(value.core, scale)

    def _lower_fast(self, node: Node, args: list[Scaled]) -> Scaled:
        if node.dtype in FLOATS:
            first, last = args[0], args[-1]
            if node.op == "neg":
                return Scaled(first.core, graph.const(-1, node.dtype) if first.scale is None else -first.scale)
            if node.op in ("mul", "div") and not last.core.depends:
                return self._rescaled(first, node.op, last.core)
            if node.op == "mul" and not first.core.depends:
                return self._rescaled(last, "mul", first.core)
            if node.op == "div" and node.dtype == FLOAT32 and not first.core.depends:
                quotient = apply("moderate_div", first.core, last.value())
                if first.core is not graph.const(1, FLOAT32):
                    self._must_be_normal[quotient] = [first.core * MODERATE, first.core * (1 / MODERATE)]
                return Scaled(quotient)
            if node.op == "exp":
                return Scaled(apply("exp2", self._rescaled(first, "mul", graph.const(LOG2_E, node.dtype)).value()))
        return Scaled(_instructions(node, [arg.value() for arg in args], True))
