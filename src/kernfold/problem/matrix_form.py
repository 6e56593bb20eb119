"""The parts of a problem that are matrix products: distances, dot products, and sums of a weight times a vector."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache, reduce
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOATS
from kernfold.formula.node import COL, PAIR, ROW, Node, apply
from kernfold.problem.problem import Problem, formulas_of
from kernfold.problem.reductions import FROM_A_MEAN, Reduction, SoftmaxSum, Sum

# The fewest components that are worth a matrix product.
NARROWEST: Final = 12
_DEEPEST: Final = 10
_DEEPEST_SUM: Final = 5
_MOST_SUMMANDS: Final = 4


class Factor(NamedTuple):
    """An array operand, a scalar formula or the difference of two operands, to the power 1 or -1."""

    node: Node
    divides: bool = False


Factors = tuple[Factor, ...]


class Difference(NamedTuple):
    """The row's operand less the column's."""

    row: Node
    col: Node

    def on(self, side: int) -> Node:
        return self.row if side == ROW else self.col


class Contraction(NamedTuple):
    """The sum over trailing axes `node`, whose terms are a product of `factors` and of the square of any `difference`.

    The `factors` of a distance are the same for all pairs. With a `mean`, a dot product's other side is less that.
    """

    node: Node
    factors: Factors
    difference: Difference | None = None
    mean: Node | None = None

    @property
    def width(self) -> int:
        return self.node.args[0].size

    @property
    def signed(self) -> Factors:
        """The scalar factors that may make a distance negative."""
        odd = (factor for factor, count in Counter(self.factors).items() if count % 2 and factor.node.size == 1)
        return tuple(odd) if self.difference else ()


class WideSum(NamedTuple):
    """A term that is a scalar `weight` times the vectors `factors`, and times any `difference`.

    It adds to `width` components of its reduction, from `start` on.
    """

    start: int
    width: int
    weight: Node
    factors: Factors
    difference: Difference | None = None


def _bare(node: Node) -> Node:
    while node.op == "reshape" or (node.op == "broadcast" and node.args[0].size in (1, node.size)):
        node = node.args[0]
    return node


def _is_point(node: Node, width: int) -> bool:
    return node.op == "array" and node.size == width and node.depends != PAIR


def _sides(node: Node, width: int) -> list[Node] | None:
    """The operands of a difference between a row and a column."""
    sides = [*map(_bare, node.args)] if node.op == "sub" else []
    is_between = {side.depends for side in sides} == {ROW, COL} and all(_is_point(side, width) for side in sides)
    return sides if is_between else None


def _weight(factors: Factors, dtype: str) -> Node:
    """The product of the scalar factors."""
    scalars = [1 / node if divides else node for node, divides in factors if node.size == 1]
    return reduce(Node.__mul__, scalars) if scalars else graph.const(1, dtype)


def _vectors(factors: Factors) -> Factors:
    return tuple(factor for factor in factors if factor.node.size > 1)


def _factors(node: Node, width: int, depth: int = 0) -> Factors | None:
    """None unless the node is a product."""
    node = _bare(node)
    if node.size == 1:
        return (Factor(graph.reshape(node, ())),)
    if _is_point(node, width) or _sides(node, width):
        return (Factor(node),)
    if node.size != width or depth > _DEEPEST or node.op not in ("mul", "div", "neg", "fixed_power", "add", "where"):
        return None
    args = node.args
    if node.op == "fixed_power":
        base = args[0].args[0] if args[0].op == "abs" else args[0]
        once = _factors(base, width, depth + 1) if node.attr == 2 else None
        return once and once * 2
    parts = [_factors(arg, width, depth + 1) or () for arg in args]
    if not all(parts):
        return None
    if node.op == "neg":
        return (*parts[0], Factor(graph.const(-1, node.dtype)))
    if node.op == "mul":
        return parts[0] + parts[1]
    if node.op == "div":
        return parts[0] + tuple(Factor(each, not divides) for each, divides in parts[1])
    *tests, left, right = parts
    weights = [_weight(part, node.dtype) for part in (left, right)]
    if not tests:
        is_alike = Counter(_vectors(left)) == Counter(_vectors(right))
        return (Factor(weights[0] + weights[1]), *_vectors(left)) if is_alike else None
    is_masked = _bare(args[0]).size == 1 and _bare(args[2]) is graph.const(0, node.dtype)
    return (Factor(apply("where", tests[0][0].node, *weights)), *_vectors(left)) if is_masked else None


def _parted(factors: Factors) -> tuple[list[Node], Factors] | None:
    """The differences and the other factors. None if some other varies with both points."""
    differences = [node for node, divides in factors if node.op == "sub" and node.size > 1 and not divides]
    others = tuple(factor for factor in factors if factor.divides or factor.node not in differences)
    return None if any(node.depends == PAIR for node, _ in others) else (differences, others)


def _oriented(node: Node) -> tuple[Difference, int]:
    """With the sign by which it differs from the node."""
    first, second = map(_bare, node.args)
    return (Difference(first, second), 1) if first.depends == ROW else (Difference(second, first), -1)


def contraction(node: Node) -> Contraction | None:
    if node.op != "sum" or node.size > 1 or node.depends != PAIR or node.dtype not in FLOATS:
        return None
    width = node.args[0].size
    factors = _factors(node.args[0], width) if width >= NARROWEST else None
    if not (factors and (parted := _parted(factors))):
        return None
    differences, others = parted
    sides = {each.depends for each, _ in others if each.depends}
    if not differences:
        return Contraction(node, others) if sides == {ROW, COL} else None
    if len(differences) == 2 and differences[0] is differences[1] and not sides:
        return Contraction(node, others, _oriented(differences[0])[0])
    if len(differences) == 1 and differences[0].attr == FROM_A_MEAN:
        values, mean = map(_bare, differences[0].args)
        return Contraction(node, (*others, Factor(values)), mean=mean) if sides == {mean.depends} else None
    return None


def _summands(node: Node, depth: int = 0) -> list[tuple[int, Node]]:
    """Terms that add up to the node, each with its first component. A gradient has one for each use of a point."""
    node = _bare(node)
    if depth > _DEEPEST_SUM or _factors(node, node.size):
        return [(0, node)]
    if node.op == "pad" and len(node.shape) == 1 and node.attr[0][1] == 1:
        return [(node.attr[0][0] + start, each) for start, each in _summands(node.args[0], depth + 1)]
    if node.op == "add" and all(_bare(arg).size == node.size for arg in node.args):
        return [each for arg in node.args for each in _summands(arg, depth + 1)]
    if node.op == "mul":
        for whole, factor in (node.args, node.args[::-1]):
            parts = _summands(whole, depth + 1)
            if len(parts) > 1 and all(factor.size == 1 or each.shape == factor.shape for _, each in parts):
                return [(start, each * factor) for start, each in parts]
    return [(0, node)]


def _wide_sum(start: int, term: Node, takes_differences: bool) -> WideSum | None:
    factors = _factors(term, term.size) if term.dtype in FLOATS else None
    if not (factors and (parted := _parted(_vectors(factors)))):
        return None
    (differences, vectors), weight = parted, _weight(factors, term.dtype)
    has_columns = any(node.depends == COL for node, _ in vectors)
    if not differences:
        return WideSum(start, term.size, weight, vectors) if has_columns else None
    if len(differences) > 1 or has_columns or not takes_differences:
        return None
    difference, sign = _oriented(differences[0])
    return WideSum(start, term.size, weight, (*vectors, Factor(graph.const(sign, term.dtype))), difference)


class MatrixForm(NamedTuple):
    """`wide_sums` has the terms of each reduction, or none if it is not made of such sums."""

    contractions: tuple[Contraction, ...]
    wide_sums: tuple[tuple[WideSum, ...], ...]


def _wide_sums(reduction: Reduction) -> tuple[WideSum, ...]:
    kind = type(reduction)
    term = reduction.formulas[kind is SoftmaxSum]
    if kind not in (Sum, SoftmaxSum) or term.size < NARROWEST:
        return ()
    summands = _summands(term) if kind is Sum else [(0, term)]
    found = tuple(filter(None, (_wide_sum(*each, takes_differences=kind is Sum) for each in summands)))
    return found if len(found) == len(summands) <= _MOST_SUMMANDS else ()


@lru_cache(maxsize=256)
def matrix_form(problem: Problem) -> MatrixForm | None:
    """None if the problem has no such part. The vectors of a point must be operands, as `hoisting` makes them."""
    wide_sums = tuple(map(_wide_sums, problem.reductions))
    nodes = graph.walk(formulas_of(problem.reductions))
    contractions = tuple(filter(None, map(contraction, nodes)))
    return MatrixForm(contractions, wide_sums) if contractions or any(wide_sums) else None
