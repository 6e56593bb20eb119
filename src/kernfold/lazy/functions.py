"""The functions that start, rearrange, reduce and differentiate lazy arrays."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from kernfold import _limits as limits
from kernfold.formula.node import COL, ROW
from kernfold.lazy import derivatives, indexing, matrices, shapes, terms
from kernfold.lazy import einsum as contractions
from kernfold.lazy.array import Array, LazyArray, either_axis, unwrapped, wrap
from kernfold.lazy.jobs import Options
from kernfold.lazy.layout import check_lengths, length_of, whole_number
from kernfold.lazy.matmul import matmul_with
from kernfold.lazy.operators import unwrap
from kernfold.lazy.traced.entries import make_recordable
from kernfold.runtime.settings import Precision, Prune, Using, changed

__all__ = [
    "all",
    "angle",
    "any",
    "argmax",
    "argmin",
    "asarray",
    "astype",
    "broadcast_to",
    "cholesky",
    "col_index",
    "cols",
    "concat",
    "conj",
    "det",
    "diagonal",
    "divergence",
    "einsum",
    "expand_dims",
    "flatten",
    "flip",
    "grad",
    "imag",
    "inv",
    "jacobian",
    "jvp",
    "kmax",
    "kmin",
    "laplacian",
    "logdet",
    "logsumexp",
    "matmul",
    "matrix_transpose",
    "max",
    "mean",
    "min",
    "moveaxis",
    "norm",
    "one_hot",
    "permute",
    "prod",
    "real",
    "reshape",
    "row_index",
    "rows",
    "softmax",
    "solve",
    "squeeze",
    "stack",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "trace",
    "unsqueeze",
    "vjp",
]


def rows(x: Array, axis: int = -2) -> LazyArray:
    """The points `x` along the row axis, as `x[..., :, None, :]` would be in dense code.

    `axis` names the axis of the points; for 1-D input it is 0. Axes before it are batch axes, and axes after it hold
    the value of one point. The array is held by reference and read when the formula is reduced.
    """
    return LazyArray(terms.points_term(x, axis, ROW))


def cols(y: Array, axis: int = -2) -> LazyArray:
    """The points `y` along the column axis, as `y[..., None, :, :]` would be in dense code. See `rows`."""
    return LazyArray(terms.points_term(y, axis, COL))


def asarray(array: Array, trailing: int = 0) -> LazyArray:
    """A plain array as the lazy array of its shape. The pair axes are the two before the last `trailing`."""
    if not 0 <= (trailing := whole_number(trailing, "trailing")) <= limits.MOST_AXES:
        raise ValueError(f"Cannot have {trailing} trailing axes. Pass 0 or more, up to {limits.MOST_AXES:,}.")
    return LazyArray(terms.plain_term(*terms.as_array(array), trailing))


def _indices(count: int, pair_axis: int) -> LazyArray:
    if (count := length_of(count, "The number of points")) < 0:
        raise ValueError(f"Cannot number {count} points. Pass 0 or more.")
    check_lengths("number", (count,))
    return LazyArray(terms.index_term(count, pair_axis))


def row_index(count: int) -> LazyArray:
    """The int64 row numbers, of shape (count, 1), for masks such as `i != j`."""
    return _indices(count, ROW)


def col_index(count: int) -> LazyArray:
    """The int64 column numbers, of shape (1, count)."""
    return _indices(count, COL)


def _function(method: Any, name: str | None = None) -> Callable[..., Any]:
    """A method or a property of lazy arrays, as a function."""
    call = method.fget if isinstance(method, property) else method

    @functools.wraps(call)  # type: ignore[arg-type]
    def function(x: LazyArray, /, *args: Any, **kwargs: Any) -> Any:
        unwrapped(function.__name__, x)
        return call(x, *args, **kwargs)  # type: ignore[misc]

    function.__name__ = function.__qualname__ = name or function.__name__
    function.__module__ = __name__
    # `help` and the reference would otherwise show `self`, which the function does not take.
    signature = inspect.signature(function)
    _, *others = signature.parameters.values()
    first = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY, annotation="LazyArray")
    vars(function)["__signature__"] = signature.replace(parameters=[first, *others])
    return function


astype = _function(LazyArray.astype)
real = _function(LazyArray.real)
imag = _function(LazyArray.imag)
conj = _function(LazyArray.conj)
angle = _function(LazyArray.angle)
reshape = _function(LazyArray.reshape)
flatten = _function(LazyArray.flatten)
squeeze = _function(LazyArray.squeeze)
unsqueeze = _function(LazyArray.unsqueeze)
permute = _function(LazyArray.permute)
swapaxes = _function(LazyArray.swapaxes)
moveaxis = _function(LazyArray.moveaxis)
flip = _function(LazyArray.flip)
broadcast_to = _function(LazyArray.broadcast_to)
diagonal = _function(LazyArray.diagonal)
sum = _function(LazyArray.sum)  # noqa: A001
mean = _function(LazyArray.mean)
prod = _function(LazyArray.prod)
min = _function(LazyArray.min)  # noqa: A001
max = _function(LazyArray.max)  # noqa: A001
argmin = _function(LazyArray.argmin)
argmax = _function(LazyArray.argmax)
any = _function(LazyArray.any)  # noqa: A001
all = _function(LazyArray.all)  # noqa: A001
norm = _function(LazyArray.norm)
kmin = _function(LazyArray.kmin)
kmax = _function(LazyArray.kmax)
logsumexp = _function(LazyArray.logsumexp)
softmax = _function(LazyArray.softmax)
inv = _function(LazyArray.inv)
det = _function(LazyArray.det)
logdet = _function(LazyArray.logdet)
cholesky = _function(LazyArray.cholesky)
trace = _function(LazyArray.trace)
expand_dims = _function(LazyArray.unsqueeze, "expand_dims")
matrix_transpose = _function(LazyArray.mT, "matrix_transpose")


def _listed(name: str, arrays: Sequence[Any]) -> list[Any]:
    if isinstance(arrays, LazyArray):
        raise TypeError(f"{name} takes a list of arrays, as in kf.{name}([a, b], axis=-1).")
    return unwrapped(name, *arrays)


def concat(arrays: Sequence[Any], axis: int | None = None, *, dim: int | None = None) -> LazyArray:
    """Joins lazy and plain arrays along the trailing `axis` (or `dim`). Their batch and pair axes broadcast."""
    return LazyArray(shapes.concat(_listed("concat", arrays), either_axis(axis, dim) or 0))


def stack(arrays: Sequence[Any], axis: int | None = None, *, dim: int | None = None) -> LazyArray:
    """Joins lazy and plain arrays along a new trailing `axis` (or `dim`). Their batch and pair axes broadcast."""
    return LazyArray(shapes.stack(_listed("stack", arrays), either_axis(axis, dim) or 0))


def one_hot(labels: LazyArray, num_classes: int, *, dtype: Any = "int64") -> LazyArray:
    """A new last axis of length `num_classes` that holds 1 at each label. A label out of range gives only zeros."""
    return LazyArray(shapes.one_hot(unwrapped("one_hot", labels)[0], num_classes, dtype))


def take(source: Any, indices: Any, axis: int | None = None) -> Any:
    """Indexes a lazy array along `axis`, or looks up lazy indices in a small plain table, as `table[indices]`."""
    source, indices = unwrapped("take", source, indices)
    return wrap(indexing.take(source, indices, axis))


def take_along_axis(source: Any, indices: Any, axis: int = -1) -> Any:
    """The values of `source` at `indices` along `axis`, as in NumPy.

    Along a pair axis it is an array. Along a trailing axis it is lazy, and an index out of range gives NaN, or 0 among
    integers.
    """
    source, indices = unwrapped("take_along_axis", source, indices)
    return wrap(indexing.take_along_axis(source, indices, axis))


def matmul(
    left: Any,
    right: Any,
    *,
    device: object = None,
    acc_dtype: Any = None,
    prune: Prune | None = None,
    rtol: float | None = None,
    precision: Precision | None = None,
) -> Any:
    """`left @ right`, of which at least one is a lazy array. The shapes and options are those of `LazyArray.matmul`."""
    left, right = unwrapped("matmul", left, right)
    return wrap(matmul_with(left, right, device, acc_dtype, prune, rtol, precision))


def einsum(
    subscripts: str,
    *operands: Any,
    dtype: Any = None,
    acc_dtype: Any = None,
    device: object = None,
    prune: Prune | None = None,
    rtol: float | None = None,
    precision: Precision | None = None,
) -> Any:
    """The contraction of lazy and plain `operands` by `subscripts`, as in dense code.

    Each axis has a letter, or lies under `...`. The result is lazy if it keeps both pair axes, and otherwise an array.
    The options mean what they do for `LazyArray.sum`.
    """
    with Using(changed(prune, rtol, precision)):
        return wrap(contractions.einsum(subscripts, unwrapped("einsum", *operands), Options(device, dtype, acc_dtype)))


def solve(a: Any, b: Any) -> LazyArray:
    """`inv(a) @ b` for each pair, where `a` has a matrix of up to 8 by 8 in its last two trailing axes.

    `b` holds vectors if it has one trailing axis fewer than `a`, else matrices. A singular matrix gives infinities or
    NaN. To solve with the matrix of all pairs, use `kf.linalg.solve`.
    """
    return LazyArray(matrices.solve(*unwrapped("solve", a, b)))


def grad(function: LazyArray, variable: Any) -> LazyArray:
    """The lazy gradient in `variable` of `function`, which has no trailing axes. It gets those of `variable`.

    `variable` is a lazy array that the formula was built from, or a plain array that all pairs share.
    """
    return LazyArray(derivatives.grad(unwrapped("grad", function)[0], unwrap(variable)))


def jacobian(function: LazyArray, variable: Any) -> LazyArray:
    """As `grad`, for values of any shape. Their trailing axes come first, then those of `variable`."""
    return LazyArray(derivatives.jacobian(unwrapped("jacobian", function)[0], unwrap(variable)))


def jvp(function: LazyArray, variable: Any, vector: Any) -> LazyArray:
    """The Jacobian times `vector`, which has the trailing axes of `variable`. The Jacobian is not formed."""
    return LazyArray(
        derivatives.jacobian_product("jvp", unwrapped("jvp", function)[0], unwrap(variable), unwrap(vector))
    )


def vjp(function: LazyArray, variable: Any, vector: Any) -> LazyArray:
    """`vector`, which has the trailing axes of `function`, times the Jacobian. The Jacobian is not formed."""
    return LazyArray(
        derivatives.jacobian_product("vjp", unwrapped("vjp", function)[0], unwrap(variable), unwrap(vector))
    )


def divergence(field: LazyArray, variable: Any) -> LazyArray:
    """The trace of the Jacobian of `field`, whose last axes are the trailing axes of `variable`."""
    return LazyArray(derivatives.divergence(unwrapped("divergence", field)[0], unwrap(variable)))


def laplacian(function: LazyArray, variable: Any) -> LazyArray:
    """The sum of the second derivatives in each component of `variable`."""
    return LazyArray(derivatives.laplacian(unwrapped("laplacian", function)[0], unwrap(variable)))


make_recordable(globals(), __all__)
