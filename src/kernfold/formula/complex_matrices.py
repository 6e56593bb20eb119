"""Small complex matrices in the last two trailing axes."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add, mul
from typing import Final

import numpy as np

from kernfold.formula import node as graph
from kernfold.formula import tensors
from kernfold.formula.complex import Complex, concat, is_nonzero, log, one_like, where
from kernfold.formula.factorise import entry
from kernfold.formula.node import Node, apply


def _size(z: Complex) -> Node:
    return apply("abs", z.real) + apply("abs", z.imag)


class _Elimination:
    """Gaussian elimination. Step k swaps row k with each later row that has a larger entry, then clears its column."""

    def __init__(self, matrix: Complex) -> None:
        order = range(n := matrix.shape[-1])
        a = [[matrix.map(partial(entry, row=row, column=column)) for column in order] for row in order]
        self.swaps: dict[tuple[int, int], Node] = {}
        for k in order:
            for row in range(k + 1, n):
                self.swaps[k, row] = swap = apply("lt", _size(a[k][k]), _size(a[row][k]))
                for column in range(k, n):
                    upper, lower = a[k][column], a[row][column]
                    a[k][column], a[row][column] = where(swap, lower, upper), where(swap, upper, lower)
            # Under a pivot of 0 there are only zeros.
            divisor = where(is_nonzero(a[k][k]), a[k][k], one_like(a[k][k]))
            for row in range(k + 1, n):
                a[row][k] /= divisor
                for column in range(k + 1, n):
                    a[row][column] -= a[row][k] * a[k][column]
        # U, with the multipliers under it.
        self.factors = a
        self.pivots = [a[k][k] for k in order]

    def signed(self, value: Complex) -> Complex:
        return where(reduce(partial(apply, "xor"), self.swaps.values()), -value, value) if self.swaps else value


def solve(a: Complex, b: Complex) -> Complex:
    if not math.prod(b.shape):
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
        return b.map(lambda part: graph.broadcast(part, shape))
    done, n = _Elimination(a), a.shape[-1]
    x = [b.map(partial(tensors.part, axis=-2, positions=range(row, row + 1))) for row in range(n)]
    for k in range(n):
        for row in range(k + 1, n):
            x[k], x[row] = where(done.swaps[k, row], x[row], x[k]), where(done.swaps[k, row], x[k], x[row])
        for row in range(k + 1, n):
            x[row] -= done.factors[row][k] * x[k]
    for k in reversed(range(n)):
        x[k] *= one_like(done.pivots[k]) / done.pivots[k]
        for row in range(k):
            x[row] -= done.factors[row][k] * x[k]
    return concat(x, len(x[0].shape) - 2)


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
        value = where(is_regular, value, Complex(marked_zero, marked_zero))
    return _number(value, a)


def logdet(a: Complex) -> Complex:
    """The principal logarithm, without forming a determinant that could overflow."""
    if not a.shape[-1]:
        return _same_for_all(0, a)
    done = _Elimination(a)
    phase = done.signed(reduce(mul, [pivot / Complex(apply("detach", _size(pivot)), None) for pivot in done.pivots]))
    return _number(Complex(reduce(add, [log(pivot).real for pivot in done.pivots]), log(phase).imag), a)


def cholesky(a: Complex) -> Complex:
    """With each entry as a block [[re, -im], [im, re]], the real factor holds the complex one in the same way."""
    *lead, n, _ = a.shape
    if not n:
        return a
    imag = apply("where", _on_the_diagonal(n), 0, a.imag)
    re, im = (graph.reshape(part, (*lead, n, 1, n, 1)) for part in (a.real, imag))
    blocks = tensors.concat([tensors.concat([re, -im], -1), tensors.concat([im, re], -1)], -3)
    real_matrix = graph.reshape(blocks, (*lead, 2 * n, 2 * n))
    factor = graph.make("cholesky", (real_matrix,), None, real_matrix.shape, real_matrix.dtype)
    columns = tensors.part(factor, -1, range(0, 2 * n, 2))
    return Complex(*(tensors.part(columns, -2, range(start, 2 * n, 2)) for start in (0, 1)))


FUNCTIONS: Final[dict[str, Callable[..., Complex]]] = {
    "inv": inv,
    "det": det,
    "logdet": logdet,
    "solve": solve,
    "cholesky": cholesky,
}
