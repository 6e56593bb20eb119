"""Small complex matrices in the last two trailing axes."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add, mul
from typing import Final

from kernfold.formula import matrices, tensors
from kernfold.formula import node as graph
from kernfold.formula.complex import Complex, is_nonzero, log, where
from kernfold.formula.dtypes import INT32
from kernfold.formula.factorise import entry
from kernfold.formula.node import Node, apply


def _size(z: Complex) -> Node:
    return apply("abs", z.real) + apply("abs", z.imag)


def _reciprocal(z: Complex) -> Complex:
    """1 for 0. It is scaled rather than branched, which keeps its derivatives short."""
    z = Complex(z.real + graph.cast(apply("not", is_nonzero(z)), z.real.dtype), z.imag)
    scale = apply("detach", 1 / _size(z))
    unit = z.map(lambda part: part * scale)
    factor = scale / (unit.real * unit.real + unit.imag * unit.imag)
    return unit.conj().map(lambda part: part * factor)


def _clear_column(a: list[list[Complex]], k: int) -> None:
    """Under a pivot of 0 there are only zeros."""
    reciprocal = _reciprocal(a[k][k])
    for row in a[k + 1 :]:
        multiplier = row[k] * reciprocal
        for column in range(k + 1, len(a)):
            row[column] = (row[column] - multiplier * a[k][column]).map(partial(apply, "exactly"))


def _entries(matrix: Complex) -> list[list[Complex]]:
    order = range(matrix.shape[-1])
    return [[matrix.map(partial(entry, row=row, column=column)) for column in order] for row in order]


class _Elimination:
    """Gaussian elimination with row pivoting.

    It runs twice: to find the order of the rows, and on the rows in that order. Derivatives then meet no swaps, which
    makes them several times faster to compile.
    """

    def __init__(self, matrix: Complex) -> None:
        a, n = _entries(matrix.map(partial(apply, "detach"))), matrix.shape[-1]
        origins = [graph.broadcast(graph.const(row, INT32), a[0][0].shape) for row in range(n)]
        self.swaps: list[Node] = []
        for k in range(n):
            for row in range(k + 1, n):
                self.swaps.append(swap := apply("lt", _size(a[k][k]), _size(a[row][k])))
                first, second = origins[k], origins[row]
                origins[k], origins[row] = apply("where", swap, second, first), apply("where", swap, first, second)
                for column in range(k, n):
                    upper, lower = a[k][column], a[row][column]
                    a[k][column], a[row][column] = where(swap, lower, upper), where(swap, upper, lower)
            _clear_column(a, k)
        is_origin = apply("eq", tensors.concat(origins, -2), graph.cast(tensors.iota(n), INT32))
        a = _entries(matrix.map(partial(tensors.matmul, graph.cast(is_origin, matrix.real.dtype))))
        for k in range(n):
            _clear_column(a, k)
        self.pivots = [a[k][k] for k in range(n)]

    def signed(self, value: Complex) -> Complex:
        if not self.swaps:
            return value
        sign = apply("where", reduce(partial(apply, "xor"), self.swaps), value.constant(-1), 1)
        return value.map(lambda part: part * sign)


def _as_blocks(a: Complex) -> Node:
    """The real matrix that acts alike: each entry becomes a block [[re, -im], [im, re]]."""
    *lead, n, _ = a.shape
    re, im = (graph.reshape(part, (*lead, n, 1, n, 1)) for part in (a.real, a.imag))
    blocks = tensors.concat([tensors.concat([re, -im], -1), tensors.concat([im, re], -1)], -3)
    return graph.reshape(blocks, (*lead, 2 * n, 2 * n))


def _from_rows(columns: Node) -> Complex:
    """From a matrix whose rows hold real and imaginary parts in turn."""
    return Complex(*(tensors.part(columns, -2, range(start, columns.shape[-2], 2)) for start in (0, 1)))


def solve(a: Complex, b: Complex) -> Complex:
    *lead, n, width = b.shape
    parts = tensors.concat([graph.reshape(part, (*lead, n, 1, width)) for part in (b.real, b.imag)], -2)
    return _from_rows(matrices.solve(_as_blocks(a), graph.reshape(parts, (*lead, 2 * n, width))))


def _on_the_diagonal(n: int) -> Node:
    return apply("eq", tensors.iota(n), graph.reshape(tensors.iota(n), (n, 1)))


def inv(a: Complex) -> Complex:
    return solve(a, Complex(graph.cast(_on_the_diagonal(a.shape[-1]), a.real.dtype), None))


def _number(value: Complex, a: Complex) -> Complex:
    return value.map(lambda part: graph.reshape(part, a.shape[:-2]))


def _same_for_all(value: float, a: Complex) -> Complex:
    return Complex(graph.broadcast(graph.const(value, a.real.dtype), a.shape[:-2]), None)


def det(a: Complex) -> Complex:
    if not a.shape[-1]:
        return _same_for_all(1, a)
    done = _Elimination(a)
    value = done.signed(reduce(mul, done.pivots))
    if done.swaps:
        # A pivot of 0 before the last would hide some of the derivative. There, add a 0 whose derivative is NaN.
        is_regular = reduce(partial(apply, "and"), map(is_nonzero, done.pivots[:-1]))
        entries = graph.total(a.real + a.imag, (len(a.shape) - 2, len(a.shape) - 1))
        marked_zero = 1 / (1 / (entries - apply("detach", entries)))
        mark = apply("where", is_regular, 0, marked_zero)
        value += Complex(mark, mark)
    return _number(value, a)


def logdet(a: Complex) -> Complex:
    """The principal logarithm, without forming a determinant that could overflow."""
    if not a.shape[-1]:
        return _same_for_all(0, a)
    done = _Elimination(a)
    phase = done.signed(reduce(mul, [pivot / Complex(apply("detach", _size(pivot)), None) for pivot in done.pivots]))
    return _number(Complex(reduce(add, [log(pivot).real for pivot in done.pivots]), log(phase).imag), a)


def cholesky(a: Complex) -> Complex:
    n = a.shape[-1]
    factor = matrices.cholesky(_as_blocks(Complex(a.real, apply("where", _on_the_diagonal(n), 0, a.imag))))
    return _from_rows(tensors.part(factor, -1, range(0, 2 * n, 2)))


FUNCTIONS: Final[dict[str, Callable[..., Complex]]] = {
    "inv": inv,
    "det": det,
    "logdet": logdet,
    "solve": solve,
    "cholesky": cholesky,
}
