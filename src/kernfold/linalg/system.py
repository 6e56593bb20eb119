"""A square operator with the dtype that it is iterated in, and the dense algebra on its vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

import numpy as np

from kernfold.formula.dtypes import COMPLEXES, FLOAT64, HALVES, INEXACT, WORKING, real_of
from kernfold.formula.node import Shape
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.lazy import terms
from kernfold.lazy.inputs import as_plain
from kernfold.lazy.linear import Array, Diagonal, Operator, as_operator
from kernfold.lazy.operands import joint_dtype
from kernfold.linalg.points import Points

Found = TypeVar("Found")

# More columns would not fit a kernel's registers, and each other number of them is another kernel.
_COLUMNS_AT_ONCE: Final = 32


def adjoint(matrix: Array) -> Array:
    return matrix.conj().swapaxes(-1, -2)


def dot(left: Array, right: Array) -> Array:
    """The real part of the inner product of each column, of shape (batch axes, 1, columns)."""
    return (left.conj() * right).real.sum(-2)[..., None, :]


def norm(vectors: Array) -> Array:
    return dot(vectors, vectors) ** 0.5


class System:
    """`size` is the length of the vectors in this process."""

    def __init__(
        self, operator: Operator, place: Place, dtype: str, device: object, points: Points | None = None
    ) -> None:
        if operator.spread and points is None:
            raise NotImplementedError("Of kf.linalg, only solve with 'cg' or 'minres' takes a sharded array.")
        self.points = points or Points(place, operator.shape[-1])
        self.operator, self.place, self.xp, self.dtype, self.device = operator, place, place.xp, dtype, device
        self.batch, self.size = operator.shape[:-2], operator.shape[-1]
        self.kind = operator.shape, place, dtype
        self.eps = float(np.finfo(WORKING[dtype]).eps)

    def on(self, operator: Operator) -> "System":
        return System(operator, self.place, self.dtype, self.device, self.points)

    def rebuilt(self, arrays: Sequence[Array]) -> "System":
        """The same system, with `arrays` in place of its operator's."""
        replacement = dict(zip(map(id, self.operator.arrays()), arrays, strict=True))
        return self.on(self.operator.mapped(lambda array: replacement[id(array)]))

    def unrecorded(self, function: Callable[..., Found], *others: Array) -> Found:
        """`function(system, *others)` on plain arrays, hidden from derivatives. Under vmap, the last entry's."""
        rule = _Unrecorded(self, function, len(others))
        self.place.implicit(rule, [self.zeros(()), *others, *self.operator.arrays()])
        found: Found = rule.found
        return found

    def cast(self, array: Array) -> Array:
        return self.place.converted(array, self.dtype)

    def wide(self, array: Array) -> Array:
        """In double precision."""
        return self.place.converted(array, "complex128" if self.dtype in COMPLEXES else FLOAT64)

    def __call__(self, vectors: Array) -> Array:
        return self.cast(self.operator.apply(self.cast(vectors), self.device))

    def of_many(self, vectors: Array) -> Array:
        starts = range(0, vectors.shape[-1], _COLUMNS_AT_ONCE)
        return self.xp.concatenate([self(vectors[..., at : at + _COLUMNS_AT_ONCE]) for at in starts], -1)

    def zeros(self, shape: Shape, dtype: str | None = None) -> Array:
        return self.xp.zeros_like(self.place.empty(shape, dtype or self.dtype))

    def gaussian(self, rng: np.random.Generator, columns: int) -> Array:
        """The same for each batch, framework and device."""
        return self.cast(self.place.from_host(rng.standard_normal((self.size, columns), np.float32)))

    def signs(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self.wide(self.place.from_host(rng.integers(0, 2, shape, np.int8) * 2 - 1))

    def is_finite(self, array: Array) -> bool:
        return self.points.all(self.xp.isfinite(array))

    def dot(self, left: Array, right: Array) -> Array:
        return self.points.total(dot(left, right))

    def norm(self, vectors: Array) -> Array:
        return self.dot(vectors, vectors) ** 0.5

    def is_symmetric(self) -> bool:
        """As far as two random vectors tell. NaN is no evidence against it."""
        vectors = self.gaussian(np.random.default_rng(self.points.start), 2)
        images = self.wide(self(vectors))
        products = self.points.total(adjoint(self.wide(vectors)) @ images)
        return not (abs(products - adjoint(products)) > 1000 * self.eps * self.norm(images).sum(-1)[..., None]).any()


class _Unrecorded:
    name, unread = "unrecorded", 0
    found: Any = None

    def __init__(self, system: System, function: Callable[..., Any], others: int) -> None:
        self._system, self._function, self._first = system, function, 1 + others

    def forward(self, arrays: Sequence[Array]) -> Sequence[Array]:
        self.found = self._function(self._system.rebuilt(arrays[self._first :]), *arrays[1 : self._first])
        return [arrays[0] + 0]

    def backward(self, *_: Any) -> Sequence[Any]:
        raise NotImplementedError


def _shift_operator(shift: Any, operator: Operator, place: Place, dtype: str) -> Operator:
    size = operator.shape[-1]
    if isinstance(shift, int | float | np.integer | np.floating):
        shift = place.converted(place.from_host(np.array(float(shift))), real_of(dtype))
    if isinstance(shift, complex | np.complexfloating):
        raise TypeError(f"The shift must be real, not {shift}. For a general system, use kf.linalg.lstsq.")
    array, (home, shape, own) = as_plain(shift, place, dtype)
    if home is not place and (moved := place.welcome(array, home)) is not None:
        array, home = moved, place
    terms.shared_place(place, home, operator.shape, shape)
    if own in COMPLEXES or shape[-1:] not in ((), (1,), (size,)):
        raise ValueError(
            f"The shift for a matrix of shape {operator.shape} must be a real number, or one for each of its {size} "
            f"points along the last axis, not {own} of shape {shape}. For one a batch, add a last axis."
        )
    return Diagonal(place.xp.broadcast_to(place.converted(array, real_of(dtype)), (*shape[:-1], size)))


def working_kind(operator: Operator, *others: Array) -> tuple[Place, str]:
    """Where, and in which dtype, the operator is iterated with those arrays."""
    place, dtypes = operator.place, [operator.dtype_name] if operator.place else []
    for _, (home, shape, own) in map(terms.as_array, others):
        place = terms.shared_place(place, home, operator.shape, shape)
        dtypes.append(own)
    place = place or NUMPY
    dtype = joint_dtype(place, *dtypes or [operator.dtype_name])
    dtype = WORKING[dtype] if dtype in HALVES else dtype if dtype in INEXACT else place.default_float()
    return place, dtype


def plain_operator(matrix: Any) -> Operator:
    """On arrays that the framework's own dense algebra can take."""
    operator = as_operator(matrix)
    plain = {id(array): as_plain(array)[0] for array in operator.arrays()}
    return operator if [*plain] == [*map(id, plain.values())] else operator.mapped(lambda array: plain[id(array)])


def system_of(name: str, matrix: Any, shift: Any, device: object, *others: Array) -> System:
    """`matrix + diag(shift)`, in the dtype that it has with the arrays `others`."""
    operator = plain_operator(matrix)
    points = operator.spread(operator.shape) if operator.spread and name in ("solve", "preconditioner") else None
    if operator.shape[-1] != operator.shape[-2]:
        remedy = " For a rectangular system, use kf.linalg.lstsq." * (name == "solve")
        raise ValueError(f"{name} takes a square matrix, not the shape {operator.shape}.{remedy}")
    place, dtype = working_kind(operator, *others)
    if not (isinstance(shift, int | float) and shift == 0):
        operator += _shift_operator(shift, operator, place, dtype)
    return System(operator, place, dtype, device, points)


def tolerance(value: Any, name: str, default: float) -> float:
    if value is not None and not (isinstance(value, int | float | np.number) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return default if value is None else float(value)


def count(value: Any, name: str, default: int, least: int = 0) -> int:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least):
        raise ValueError(f"{name} must be an integer, {least} or more, not {value!r}.")
    return default if value is None else int(value)


def raises(on_failure: Any) -> bool:
    if on_failure not in ("raise", "report"):
        raise ValueError(f"on_failure must be 'raise' or 'report', not {on_failure!r}.")
    return bool(on_failure == "raise")
