"""Products of vectors, layers, and further functions of small matrices."""

import math
from collections.abc import Callable
from numbers import Number
from typing import Any, Final, NamedTuple

from kernfold.formula.dtypes import COMPLEXES
from kernfold.lazy import functions as kf
from kernfold.lazy import terms
from kernfold.lazy.array import LazyArray, either_axis
from kernfold.lazy.elementwise import where
from kernfold.lazy.layout import trailing_axis
from kernfold.lazy.operators import unwrap


class SignAndLog(NamedTuple):
    sign: LazyArray
    logabsdet: LazyArray


def _shape(operand: Any) -> tuple[int, ...]:
    if isinstance(operand, Number):
        return ()
    return operand.shape if isinstance(operand, LazyArray) else terms.plain_shape(operand)


def _dot(left: Any, right: Any) -> Any:
    if not _shape(left) or not _shape(right):
        return left * right
    if len(_shape(left)) > 1 and len(_shape(right)) > 2:
        raise ValueError(
            f"dot of shapes {_shape(left)} and {_shape(right)} would pair every row with every other. "
            "For one product a pair, write (a * b).sum(-1), a @ b or kf.einsum."
        )
    return kf.matmul(left, right)


def _cross(left: Any, right: Any, *, axis: int | None = None, dim: int | None = None) -> LazyArray:
    lead = left if isinstance(left, LazyArray) else right
    rank, along = len(lead._term.layout.value), either_axis(axis, dim)
    at = trailing_axis(lead._term.layout, -1 if along is None else along, "take a cross product")
    factors, _, _ = terms.together([unwrap(left), unwrap(right)], [rank, rank], "multiply")
    if any(factor.layout.value[at - rank :][:1] != (3,) for factor in factors):
        raise ValueError(f"Cannot take the cross product of shapes {_shape(left)} and {_shape(right)}. Pass 3-vectors.")
    (a, b), (c, d) = (
        [kf.take(LazyArray(factor), order, at - rank) for order in ([1, 2, 0], [2, 0, 1])] for factor in factors
    )
    product: LazyArray = a * d - b * c
    return product


def _linear(x: LazyArray, weight: Any, bias: Any = None) -> Any:
    product = x @ (weight if weight.ndim < 2 else weight.mT)
    return product if bias is None else product + bias


def _normalize(x: Any, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Any:
    return x / x.norm(p, dim, keepdim=True).clip(eps)


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    shape = (x1 * x2).shape
    along = dim - len(shape) if dim >= 0 else dim
    # Each is normalised alone where it can be, which is then once a point.
    left, right = (
        _normalize(x if x.ndim >= -along and x.shape[along] == shape[along] else x.broadcast_to(shape), 2, along, eps)
        for x in (x1, x2)
    )
    return (left * right).sum(along)


def _slogdet(x: LazyArray) -> SignAndLog:
    x = LazyArray(terms.floating(x._term))
    log = x.logdet()
    if x._term.dtype in COMPLEXES:
        return SignAndLog(where(log.real == -math.inf, 0, (1j * log.imag).exp()), log.real)
    # The determinant itself may underflow, so its sign is read from its logarithm.
    first_row = LazyArray(terms.iota(x.shape[-1], len(x._term.layout.value))).mT == 0
    size = where(log.isnan()[..., None, None] & first_row, -x, x).logdet()
    one = where(size.isnan(), size, size != -math.inf)
    return SignAndLog(where(log.isnan(), -one, one), size)


def _solve(a: Any, b: Any, *, left: bool = True) -> LazyArray:
    return kf.solve(a, b) if left else kf.solve(a.mT, b.mT).mT


def _solve_triangular(a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False) -> LazyArray:
    triangle = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
    if unitriangular:
        triangle = triangle + ((a == a) | True).tril().triu()
    return _solve(triangle, b, left=left)


def _cholesky_solve(b: Any, input2: Any, upper: bool = False) -> LazyArray:
    lower = input2.triu().mH if upper else input2.tril()
    return kf.solve(lower.mH, kf.solve(lower, b))


FUNCTIONS: Final[dict[str, Callable[..., Any]]] = {
    "dot": _dot,
    "cross linalg_cross": _cross,
    "linear": _linear,
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "slogdet linalg_slogdet": _slogdet,
    "linalg_solve": _solve,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
}
