"""The pass that writes matrix primitives as slices, elementwise operations and concatenations.

Equal nodes are one object, so all the primitives of one matrix share one factorisation.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import add, mul
from typing import Final

from kernfold.formula import node as graph
from kernfold.formula import tensors
from kernfold.formula.node import Node, apply

MATRIX_OPS: Final = frozenset({"inv", "det", "logdet", "cholesky", "solve", "cofactors"})
# The attribute of an `inv` of a lower triangular matrix, and that of a `solve` with the transpose of its matrix.
LOWER: Final = "lower"
TRANSPOSED: Final = "transposed"

Entries = list[list[Node]]


def entry(matrix: Node, row: int, column: int) -> Node:
    """One entry, as a 1 by 1 matrix."""
    return tensors.sliced(matrix, [*map(range, matrix.shape[:-2]), range(row, row + 1), range(column, column + 1)])


def from_entries(entries: Entries) -> Node:
    return tensors.concat([tensors.concat(row, -1) for row in entries], -2)


def _entries(matrix: Node) -> Entries:
    order = range(matrix.shape[-1])
    return [[entry(matrix, row, column) for column in order] for row in order]


def _rows(matrix: Node) -> list[Node]:
    return [tensors.part(matrix, -2, range(row, row + 1)) for row in range(matrix.shape[-2])]


def _less(value: Node, left: Node, right: Node) -> Node:
    """`value - left * right`, fused in exact arithmetic too."""
    return apply("fma", -left, right, value)


def _swapped(swap: Node, first: Node, second: Node) -> tuple[Node, Node]:
    return apply("where", swap, second, first), apply("where", swap, first, second)


class _PivotedLU:
    """Gaussian elimination. Step k swaps row k with each later row that has a larger entry, then clears its column.

    Choosing a pivot takes the exact form of all that came before. So the factors are exact too, and are computed once.
    """

    def __init__(self, matrix: Node) -> None:
        a = _entries(matrix)
        self._order = n = len(a)
        # Whether each two rows were swapped.
        self._swaps: dict[tuple[int, int], Node] = {}
        for k in range(n):
            for row in range(k + 1, n):
                self._swaps[k, row] = swap = apply("lt", apply("abs", a[k][k]), apply("abs", a[row][k]))
                for column in range(k, n):
                    a[k][column], a[row][column] = _swapped(swap, a[k][column], a[row][column])
            # Under a pivot of 0 there are only zeros. A true division cancels equal rows exactly.
            divisor = apply("where", apply("eq", a[k][k], 0), 1, a[k][k])
            for row in range(k + 1, n):
                a[row][k] /= divisor
                for column in range(k + 1, n):
                    a[row][column] = _less(a[row][column], a[row][k], a[k][column])
        # U, with the multipliers under it. Later swaps do not move those.
        self._factors = [[apply("exactly", value) for value in row] for row in a]
        self._pivots = [self._factors[k][k] for k in range(n)]

    def det(self) -> Node:
        product = reduce(mul, self._pivots)
        if not self._swaps:
            return product
        return apply("where", reduce(partial(apply, "xor"), self._swaps.values()), -product, product)

    def logdet(self) -> Node:
        total = reduce(add, [apply("log", apply("abs", pivot)) for pivot in self._pivots])
        flips = [*self._swaps.values(), *(apply("lt", pivot, 0) for pivot in self._pivots)]
        # A determinant of 0 has no sign.
        is_negative = reduce(
            partial(apply, "and"),
            [apply("ne", pivot, 0) for pivot in self._pivots],
            reduce(partial(apply, "xor"), flips),
        )
        return apply("where", is_negative, math.nan, total)

    def solve(self, b: list[Node]) -> list[Node]:
        n, factors, x = self._order, self._factors, list(b)
        for k in range(n):
            for row in range(k + 1, n):
                x[k], x[row] = _swapped(self._swaps[k, row], x[k], x[row])
            for row in range(k + 1, n):
                x[row] = _less(x[row], factors[row][k], x[k])
        for k in reversed(range(n)):
            x[k] *= 1 / self._pivots[k]
            for row in range(k):
                x[row] = _less(x[row], factors[row][k], x[k])
        return x

    def solve_transposed(self, b: list[Node]) -> list[Node]:
        """The steps of `solve`, each transposed, in reverse order."""
        n, factors, x = self._order, self._factors, list(b)
        for k in range(n):
            for row in range(k):
                x[k] = _less(x[k], factors[row][k], x[row])
            x[k] *= 1 / self._pivots[k]
        for k in reversed(range(n)):
            for row in range(k + 1, n):
                x[k] = _less(x[k], factors[row][k], x[row])
            for row in reversed(range(k + 1, n)):
                x[k], x[row] = _swapped(self._swaps[k, row], x[k], x[row])
        return x


def _identity(n: int, dtype: str) -> list[Node]:
    zero, one = (graph.reshape(graph.const(value, dtype), (1, 1)) for value in (0, 1))
    return [tensors.concat([one if row == column else zero for column in range(n)], -1) for row in range(n)]


def _zeros(matrix: Node) -> Entries:
    zero = graph.broadcast(graph.const(0, matrix.dtype), (*matrix.shape[:-2], 1, 1))
    return [[zero] * matrix.shape[-1] for _ in range(matrix.shape[-1])]


def _cholesky(matrix: Node) -> Node:
    a, factor, n = _entries(apply("exactly", matrix)), _zeros(matrix), matrix.shape[-1]
    for k in range(n):
        for row in range(k, n):
            for column in range(k):
                a[row][k] = _less(a[row][k], factor[row][column], factor[k][column])
        factor[k][k] = apply("sqrt", a[k][k])
        for row in range(k + 1, n):
            factor[row][k] = a[row][k] * (1 / factor[k][k])
    # This is finite only if every pivot was positive. Otherwise adding 0 times it gives NaN.
    last = 1 / factor[-1][-1]
    for row in range(n):
        factor[row][: row + 1] = [apply("fma", last, 0, value) for value in factor[row][: row + 1]]
    return from_entries(factor)


def _lower_inverse(matrix: Node) -> Node:
    a, inverse = _entries(matrix), _zeros(matrix)
    for row in range(len(a)):
        inverse[row][row] = 1 / a[row][row]
        for column in range(row):
            products = [a[row][k] * inverse[k][column] for k in range(column, row)]
            inverse[row][column] = -reduce(add, products) * inverse[row][row]
    return from_entries(inverse)


def _written_out(node: Node, args: Sequence[Node], factorised: dict[Node, _PivotedLU]) -> Node:
    matrix = args[0]
    if node.op == "cholesky":
        return _cholesky(matrix)
    if node.attr == LOWER:
        return _lower_inverse(matrix)
    if matrix not in factorised:
        factorised[matrix] = _PivotedLU(matrix)
    lu = factorised[matrix]
    if node.op in ("det", "logdet"):
        return graph.reshape(lu.det() if node.op == "det" else lu.logdet(), node.shape)
    b = _rows(args[1]) if node.op == "solve" else _identity(matrix.shape[-1], matrix.dtype)
    solved = tensors.concat(lu.solve_transposed(b) if node.attr == TRANSPOSED else lu.solve(b), -2)
    # The cofactors of a singular matrix are 0 * inf wherever they are not right.
    return lu.det() * tensors.matrix_transpose(solved) if node.op == "cofactors" else solved


def expanded(roots: Sequence[Node]) -> list[Node]:
    """The same formulas without matrix primitives."""
    new: dict[Node, Node] = {}
    factorised: dict[Node, _PivotedLU] = {}
    for node in graph.walk(roots):
        args = tuple(new[arg] for arg in node.args)
        if node.op in MATRIX_OPS:
            new[node] = _written_out(node, args, factorised)
        else:
            new[node] = node if args == node.args else graph.make(node.op, args, node.attr, node.shape, node.dtype)
    return [new[root] for root in roots]
