"""Linear operators: matrices that are known by what they do to vectors, such as products of lazy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from kernfold.formula.dtypes import COMPLEXES
from kernfold.formula.node import COL, ROW
from kernfold.frameworks.numpy import NUMPY
from kernfold.lazy import indexing, operands, products, terms
from kernfold.lazy.jobs import Options
from kernfold.lazy.leaves import with_arrays
from kernfold.lazy.linear_map import Change, LinearMap, batch_of
from kernfold.lazy.nested import Nested
from kernfold.lazy.operands import dtype_of, joint_dtype
from kernfold.lazy.operators import unwrap
from kernfold.lazy.reduce import reduce as reduce_term
from kernfold.lazy.selection import Positions, picked
from kernfold.lazy.terms import Term
from kernfold.lazy.unnested import Steps, of_each, unnested
from kernfold.lazy.values import check_dense_fits, dense

Array = Any

# Up to so many steps, a product is found by recursion, which is quicker.
_SHALLOW: Final = 64


class Operator(LinearMap):
    """A matrix of shape (batch axes, M, N) that is applied without being stored.

    `@` between lazy arrays makes one, as do `kf.linalg.diag`, `low_rank`, `block` and `from_function`. Operators add,
    subtract, scale and multiply among themselves and with lazy arrays. `@` with a plain array applies one,
    differentiably. A member that is marked "For solvers" checks no arguments, and programs have no need of it.
    """

    # NumPy then leaves `array @ operator` to us.
    __array_ufunc__ = None

    @property
    def dtype(self) -> Any:
        """The dtype, as the framework of the inputs names it."""
        return (self.place or NUMPY).native_dtype(self.dtype_name)

    @property
    def ndim(self) -> int:
        """The number of axes: 2, and the batch axes."""
        return len(self.shape)

    @property
    def T(self) -> Operator:  # noqa: N802
        """The transpose, within each batch."""
        return self.transposed()

    mT = T  # noqa: N815

    @property
    def mH(self) -> Operator:  # noqa: N802
        """The conjugate transpose."""
        return self.transposed().conj() if self.dtype_name in COMPLEXES else self.transposed()

    def conj(self) -> Operator:
        """The complex conjugate."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"Operator(shape={self.shape}, dtype={self.dtype_name}, {self.place or NUMPY})"

    def matmul(self, other: Any, *, device: object = None) -> Any:
        """`self @ other`: an operator if `other` is lazy too, else an array.

        A plain `other` has the shape (N,) or (..., N, E). `device="cuda"` sends host arrays through the GPU.
        """
        if isinstance(other := unwrap(other), Operator | Term):
            return Product(self, as_operator(other))
        vectors, (place, shape, _) = terms.as_array(other, self.place, self.dtype_name)
        terms.shared_place(self.place, place, self.shape, shape)
        if not shape or shape[-min(len(shape), 2)] != self.shape[-1]:
            raise ValueError(
                f"Cannot take the matrix product of shapes {self.shape} and {shape}: the plain array needs "
                f"{self.shape[-1]} entries along the summed axis. Missing a .T?"
            )
        matrix = vectors[:, None] if len(shape) == 1 else vectors
        if len(shape) > 2:
            batch_of([self, Stored(matrix)], "multiply")
        return self.apply(matrix, device)[..., 0] if len(shape) == 1 else self.apply(matrix, device)

    __matmul__ = matvec = matmat = matmul

    def __rmatmul__(self, other: Any) -> Any:
        if isinstance(other := unwrap(other), Term):
            return Product(Formula(other), self)
        vectors = terms.as_array(other, self.place, self.dtype_name)[0]
        return self.T @ vectors if vectors.ndim < 2 else (self.T @ vectors.swapaxes(-1, -2)).swapaxes(-1, -2)

    def rmatvec(self, other: Array) -> Array:
        """`self.mH @ other`. With `matvec`, it lets `scipy.sparse.linalg.aslinearoperator` take the operator."""
        return self.mH @ other

    rmatmat = rmatvec

    def dense(self, *, device: object = None) -> Array:
        """Every entry, as an ordinary array of shape (batch axes, M, N). It is the product with the identity."""
        if self.spread:
            raise TypeError("A sharded array cannot be stored. Reduce it, or multiply it by vectors.")
        check_dense_fits(place := self.place or NUMPY, self.shape, self.dtype_name)
        check_dense_fits(place, self.shape[-1:] * 2, self.dtype_name)
        return self.apply(place.converted(place.from_host(np.eye(self.shape[-1], dtype=bool)), self.dtype_name), device)

    def __add__(self, other: Any) -> Operator:
        return Sum([self, as_operator(other)])

    __radd__ = __add__

    def __sub__(self, other: Any) -> Operator:
        return self + -as_operator(other)

    def __rsub__(self, other: Any) -> Operator:
        return as_operator(other) - self

    def __neg__(self) -> Operator:
        return self * -1

    def __mul__(self, factor: Any) -> Operator:
        return Scaled(self, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Operator:
        return Scaled(self, 1 / Scaled(self, divisor).factor)


def as_operator(value: Any) -> Operator:
    if isinstance(value := unwrap(value), Operator):
        return value
    if isinstance(value, int | float | complex | np.generic):
        raise TypeError(f"The number {value!r} is no matrix. For a multiple of the identity, use kf.linalg.diag.")
    return Formula(value) if isinstance(value, Term) else Stored(value)


class Formula(Nested, Operator):
    """A lazy array."""

    def __init__(self, term: Term) -> None:
        if term.layout.value:
            raise ValueError(
                f"A lazy array of shape {term.layout.shape} has trailing axes, and so is no matrix. Sum them first."
            )
        self._term, self.shape, self.place, self.dtype_name = term, term.layout.shape, term.place, term.dtype

    def apply(self, vectors: Array, device: object = None) -> Array:
        return products.matmul(self._term, vectors, device)

    def transposed(self) -> Operator:
        return Formula(terms.transposed(self._term))

    def conj(self) -> Operator:
        return Formula(terms.complex_part(self._term, "conj"))

    def mapped(self, change: Change) -> Operator:
        return Formula(with_arrays(self._term, change))

    @property
    def entries(self) -> int:
        pairs = self._term.pairs
        return pairs.length(self._term.layout[1:3]) if pairs else super().entries

    def own_diagonal(self, device: object) -> Array | None:
        term = self._term
        if term.place is None:
            return None
        if not term.pairs:
            return indexing.diagonal(term, 0, None, device)
        is_own = terms.elementwise("eq", *(terms.index_term(self.shape[-1], axis) for axis in (ROW, COL)))
        return reduce_term(terms.elementwise("where", is_own, term, 0), "sum", -1, False, Options(device))

    def own_columns(self, positions: np.ndarray, device: object) -> Array | None:
        return None if self._term.pairs else dense(picked(self._term, None, Positions.of(positions)), device)


class _OfArray(Operator):
    def __init__(self, array: Array) -> None:
        self._array, (self.place, self.shape, self.dtype_name) = terms.as_array(array)

    def _beside(self, vectors: Array) -> tuple[Array, Array]:
        assert self.place
        dtype = joint_dtype(self.place, self.dtype_name, dtype_of(vectors))
        return self.place.converted(self._array, dtype), self.place.converted(vectors, dtype)

    def conj(self) -> Operator:
        return type(self)(self._array.conj())

    def mapped(self, change: Change) -> Operator:
        return type(self)(change(self._array))


class Stored(_OfArray):
    def __init__(self, array: Array) -> None:
        super().__init__(array)
        if len(self.shape) < 2:
            raise ValueError(f"An array of shape {self.shape} is no matrix. For a diagonal, use kf.linalg.diag.")

    def apply(self, vectors: Array, device: object = None) -> Array:
        matrix, vectors = self._beside(vectors)
        return matrix @ vectors

    def transposed(self) -> Operator:
        return Stored(self._array.swapaxes(-1, -2))

    def own_diagonal(self, device: object) -> Array | None:
        return self._array.diagonal(0, -2, -1)

    def own_columns(self, positions: np.ndarray, device: object) -> Array | None:
        assert self.place
        return self._array[..., self.place.from_host(positions)]


class Diagonal(_OfArray):
    def __init__(self, array: Array) -> None:
        super().__init__(array)
        if not self.shape:
            raise ValueError("A diagonal needs one entry for each point, along its last axis. Broadcast the number.")
        self.shape = (*self.shape, self.shape[-1])

    def apply(self, vectors: Array, device: object = None) -> Array:
        entries, vectors = self._beside(vectors)
        return entries[..., None] * vectors

    def transposed(self) -> Operator:
        return self

    def own_diagonal(self, device: object) -> Array | None:
        return self._array

    @property
    def is_diagonal(self) -> bool:
        return True

    @property
    def entries(self) -> int:
        return self.shape[-1]


class Scaled(Nested, Operator):
    """`factor` is a number, or an array whose last two axes, if it has any, are of length 1."""

    def __init__(self, inner: Operator, factor: Any) -> None:
        self._inner, self.factor = inner, factor.item() if isinstance(factor, np.generic) else factor
        if isinstance(unwrap(factor), Operator | Term):
            raise TypeError(
                "Operators have no elementwise product. Use @, or multiply lazy arrays before composing them."
            )
        if operands.is_number(self.factor):
            self.shape, self.place = inner.shape, inner.place
            self.calls_back, self.spread, self._steps = inner.calls_back, inner.spread, inner._steps + 1
            self.dtype_name = operands.scaled_dtype(inner.dtype_name, inner.place, self.factor)
            return
        self.factor = factor = operands.as_factor(factor, inner.shape, inner.dtype_name, inner.place)
        self._join([inner, Stored(factor.reshape((*factor.shape[:-2], 1, 1)))], inner.shape[-2:], "scale")
        self.dtype_name = operands.scaled_dtype(inner.dtype_name, self.place, factor)

    def apply(self, vectors: Array, device: object = None) -> Array:
        if self._steps > _SHALLOW:
            return self._applied(vectors, device)
        return self._inner.apply(vectors, device) * self.factor

    @unnested
    def _applied(self, vectors: Array, device: object) -> Steps:
        return (yield self._inner, vectors, device) * self.factor

    @unnested
    def transposed(self) -> Steps:
        return Scaled((yield (self._inner,)), self.factor)

    @unnested
    def conj(self) -> Steps:
        return Scaled((yield (self._inner,)), operands.conjugate(self.factor))

    @unnested
    def mapped(self, change: Change) -> Steps:
        is_number = operands.is_number(self.factor)
        return Scaled((yield self._inner, change), self.factor if is_number else change(self.factor))

    @unnested
    def own_diagonal(self, device: object) -> Steps:
        found = yield self._inner, device
        return None if found is None else (found[..., None] * self.factor)[..., 0]

    @unnested
    def own_columns(self, positions: np.ndarray, device: object) -> Steps:
        found = yield self._inner, positions, device
        return None if found is None else found * self.factor

    @unnested
    def summands(self) -> Steps:
        return iter([Scaled(each, self.factor) for each in (yield (self._inner,))])

    @property
    @unnested
    def is_diagonal(self) -> Steps:
        return (yield (self._inner,))

    @property
    @unnested
    def entries(self) -> Steps:
        return (yield (self._inner,))


class Sum(Nested, Operator):
    _parts: list[Operator]

    def __init__(self, parts: Sequence[Operator]) -> None:
        if len({part.shape[-2:] for part in parts}) > 1:
            shapes = " and ".join(str(part.shape) for part in parts)
            raise ValueError(f"Cannot add operators of shapes {shapes}: their last two axes must match.")
        self._parts = [each for part in parts for each in (part._parts if isinstance(part, Sum) else [part])]
        self._join(parts, parts[0].shape[-2:], "add")

    def apply(self, vectors: Array, device: object = None) -> Array:
        if self._steps > _SHALLOW:
            return self._applied(vectors, device)
        return operands.total([part.apply(vectors, device) for part in self._parts])

    @unnested
    def _applied(self, vectors: Array, device: object) -> Steps:
        return operands.total((yield from of_each(self._parts, vectors, device)))

    @unnested
    def transposed(self) -> Steps:
        return Sum((yield from of_each(self._parts)))

    @unnested
    def conj(self) -> Steps:
        return Sum((yield from of_each(self._parts)))

    @unnested
    def mapped(self, change: Change) -> Steps:
        return Sum((yield from of_each(self._parts, change)))

    @unnested
    def own_diagonal(self, device: object) -> Steps:
        return operands.total((yield from of_each(self._parts, device)))

    @unnested
    def own_columns(self, positions: np.ndarray, device: object) -> Steps:
        return operands.total((yield from of_each(self._parts, positions, device)))

    @unnested
    def summands(self) -> Steps:
        return iter([each for own in (yield from of_each(self._parts)) for each in own])

    @property
    @unnested
    def entries(self) -> Steps:
        return sum((yield from of_each(self._parts)))


class Product(Nested, Operator):
    def __init__(self, left: Operator, right: Operator) -> None:
        if left.shape[-1] != right.shape[-2]:
            raise ValueError(
                f"Cannot take the matrix product of shapes {left.shape} and {right.shape}: the last axis of the first "
                "must match the last but one of the second. Missing a .T?"
            )
        self._left, self._right = left, right
        self._join([left, right], (left.shape[-2], right.shape[-1]), "multiply")

    def apply(self, vectors: Array, device: object = None) -> Array:
        if self._steps > _SHALLOW:
            return self._applied(vectors, device)
        return self._left.apply(self._right.apply(vectors, device), device)

    @unnested
    def _applied(self, vectors: Array, device: object) -> Steps:
        return (yield self._left, (yield self._right, vectors, device), device)

    @unnested
    def transposed(self) -> Steps:
        return Product(*(yield from of_each([self._right, self._left])))

    @unnested
    def conj(self) -> Steps:
        return Product(*(yield from of_each([self._left, self._right])))

    @unnested
    def mapped(self, change: Change) -> Steps:
        return Product(*(yield from of_each([self._left, self._right], change)))

    @unnested
    def own_diagonal(self, device: object) -> Steps:
        left, right = self._left, self._right
        if isinstance(left, Stored) and isinstance(right, Stored):
            return (left._array * right._array.swapaxes(-1, -2)).sum(-1)
        if not (left.is_diagonal or right.is_diagonal):
            return None
        first, second = yield from of_each([left, right], device)
        return None if first is None or second is None else first * second

    @unnested
    def own_columns(self, positions: np.ndarray, device: object) -> Steps:
        left, right = self._left, self._right
        if right.is_diagonal and self.place and not self.spread:
            found, scales = (yield left, positions, device), right.own_diagonal(device)
            return (
                None if found is None or scales is None else found * scales[..., None, self.place.from_host(positions)]
            )
        found = (yield right, positions, device) if isinstance(left, _OfArray) else None
        return None if found is None else left.apply(found)

    @property
    @unnested
    def is_diagonal(self) -> Steps:
        return (yield (self._left,)) and (yield (self._right,))

    @property
    @unnested
    def entries(self) -> Steps:
        return sum((yield from of_each([self._left, self._right])))
