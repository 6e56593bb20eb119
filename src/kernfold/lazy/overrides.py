"""NumPy's and torch's own names and signatures for the functions that are not elementwise.

A name that starts with "numpy_" is for NumPy alone, where torch has another function of that name.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, NoReturn

import numpy as np

from kernfold import frameworks
from kernfold.lazy import composed, matrices
from kernfold.lazy import functions as kf
from kernfold.lazy.array import Axis, LazyArray, either_axis, wrap
from kernfold.lazy.methods import OVERRIDES
from kernfold.lazy.operators import unwrap


class TopK(NamedTuple):
    values: Any
    indices: Any


def _reduction(name: str) -> Callable[..., Any]:
    def function(x: LazyArray, axis: Any = None, *more: Any, **options: Any) -> Any:
        if name in ("min", "max") and (isinstance(axis, LazyArray) or frameworks.inspect(axis)):
            return OVERRIDES[f"{name}imum"](x, axis)
        return getattr(x, name)(axis, *more, **options)

    return function


def _einsum(subscripts: str, *operands: Any, optimize: object = None, **options: Any) -> Any:
    is_list = len(operands) == 1 and isinstance(operands[0], list | tuple)
    return kf.einsum(subscripts, *(operands[0] if is_list else operands), **options)


def _linalg_norm(
    x: LazyArray,
    ord: Any = None,  # noqa: A002
    axis: Axis = None,
    keepdims: bool = False,
    *,
    dim: Axis = None,
    keepdim: bool = False,
) -> Any:
    return wrap(matrices.linalg_norm(unwrap(x), ord, either_axis(axis, dim), keepdims or keepdim))


def _matrix_norm(
    x: LazyArray,
    ord: Any = "fro",  # noqa: A002
    dim: Axis = (-2, -1),
    keepdim: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    return _linalg_norm(x, ord, dim, keepdim or keepdims)


def _vecdot(left: Any, right: Any, *, axis: int | None = None, dim: int | None = None) -> Any:
    chosen = either_axis(axis, dim)
    products = left.conj() * right
    return products.sum(-1 if chosen is None else chosen, dtype=products.dtype)


def _cholesky(x: LazyArray, upper: bool = False) -> LazyArray:
    return x.mH.cholesky().mH if upper else x.cholesky()


def _diagonal(first: int, second: int) -> Callable[..., Any]:
    """Dense functions have their own default axes, which need not be the pair axes."""

    def function(x: LazyArray, offset: int = 0, axis1: int = first, axis2: int = second, **dims: int) -> Any:
        return x.diagonal(offset, dims.pop("dim1", axis1), dims.pop("dim2", axis2), **dims)

    return function


def _numpy_transpose(x: LazyArray, axes: Sequence[int] | None = None) -> LazyArray:
    return x.transpose() if axes is None else x.permute(axes)


def _topk(x: LazyArray, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:  # noqa: A002
    return TopK(*(x.kmax(k, dim) if largest else x.kmin(k, dim)))


def _one_hot(labels: LazyArray, num_classes: int = -1) -> LazyArray:
    return kf.one_hot(labels, num_classes)


def _embedding(labels: LazyArray, weight: Any, **options: Any) -> Any:
    for option in ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"):
        if options.get(option, False) is not False:
            raise TypeError(f"Lazy arrays do not support `embedding` with `{option}=`. Embed the points first.")
    return kf.take(weight, labels, 0)


def _look_up(table: Any, key: Any) -> NoReturn:
    raise TypeError("A tensor cannot take a lazy index. Write kf.take(table, labels, axis=0).")


_FUNCTIONS: Final[dict[str, Callable[..., Any]]] = {
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "numpy_result_type": lambda *given: np.result_type(*(x.dtype if isinstance(x, LazyArray) else x for x in given)),
    "astype": kf.astype,
    "real": kf.real,
    "imag": kf.imag,
    "conj conjugate conj_physical": kf.conj,
    "angle": kf.angle,
    "reshape": lambda x, shape: x.reshape(shape),
    "flatten": kf.flatten,
    "squeeze": kf.squeeze,
    "unsqueeze expand_dims": kf.unsqueeze,
    "permute": lambda x, dims: x.permute(dims),
    "numpy_transpose": _numpy_transpose,
    "transpose swapdims": lambda x, dim0, dim1: x.swapaxes(dim0, dim1),
    "swapaxes": kf.swapaxes,
    "moveaxis movedim": kf.moveaxis,
    "matrix_transpose linalg_matrix_transpose": kf.matrix_transpose,
    "adjoint": lambda x: x.mH,
    "flip": kf.flip,
    "broadcast_to": lambda x, shape: x.broadcast_to(shape),
    "cat concat concatenate": kf.concat,
    "stack": kf.stack,
    "one_hot": _one_hot,
    "take": kf.take,
    "embedding": _embedding,
    "getitem": _look_up,
    "index_select": lambda x, dim, index: kf.take(x, index, dim),
    "take_along_axis": kf.take_along_axis,
    "take_along_dim": lambda x, indices, dim: kf.take_along_axis(x, indices, axis=dim),
    "diagonal": _diagonal(0, 1),
    "linalg_diagonal": _diagonal(-2, -1),
    "trace": lambda x, offset=0, axis1=0, axis2=1: x.trace(offset, axis1, axis2),
    "linalg_trace": kf.trace,
    "min amin": _reduction("min"),
    "max amax": _reduction("max"),
    "logsumexp special_logsumexp": _reduction("logsumexp"),
    "topk": _topk,
    "softmax special_softmax": kf.softmax,
    "norm linalg_vector_norm": kf.norm,
    "linalg_norm": _linalg_norm,
    "linalg_matrix_norm": _matrix_norm,
    "matmul linalg_matmul mm mv bmm": kf.matmul,
    "vecdot linalg_vecdot": _vecdot,
    "matvec": lambda a, v: kf.einsum("...ab,...b->...a", a, v),
    "vecmat": lambda v, a: kf.einsum("...a,...ab->...b", v.conj(), a),
    "einsum": _einsum,
    "inverse linalg_inv": kf.inv,
    "det linalg_det": kf.det,
    "logdet": kf.logdet,
    "cholesky linalg_cholesky": _cholesky,
    **{name: _reduction(name) for name in ("sum", "mean", "prod", "any", "all", "argmin", "argmax")},
    **composed.FUNCTIONS,
}

OVERRIDES.update({name: function for names, function in _FUNCTIONS.items() for name in names.split()})
