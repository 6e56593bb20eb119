"""The lazy array."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from kernfold.formula.node import COL, Shape
from kernfold.frameworks.dynamo import never_compiled
from kernfold.frameworks.numpy import NUMPY
from kernfold.lazy import indexing, matmul, matrices, reduce, shapes, terms
from kernfold.lazy.jobs import Options
from kernfold.lazy.layout import length_of
from kernfold.lazy.methods import OVERRIDES, DenseMethods, override
from kernfold.lazy.operators import unwrap
from kernfold.lazy.restriction import described
from kernfold.lazy.terms import Term
from kernfold.lazy.values import delivered, dense, listed, pair_indices, pairs_of
from kernfold.runtime.settings import Precision, Prune, Using, changed
from kernfold.sparse.source import Pairs

if TYPE_CHECKING:
    from kernfold.lazy.pair_set import PairSet

# An array of NumPy, torch, JAX or CuPy: the kind that went in.
Array = Any
Axis = int | Sequence[int] | None


def either_axis(axis: Axis, dim: Axis) -> Axis:
    if axis is not None and dim is not None:
        raise TypeError(f"Got both axis={axis} and dim={dim}, which mean the same. Pass one of them.")
    return dim if axis is None else axis


def wrap(result: Any) -> Any:
    return LazyArray(result) if type(result) is Term else result


def unwrapped(name: str, *operands: Any) -> list[Any]:
    """The operands of the function `name`, of which at least one must be lazy."""
    if not any(isinstance(operand, LazyArray) for operand in operands):
        given = f"a {type(operands[0]).__name__}" if operands else "nothing"
        raise TypeError(f"{name} takes a lazy array, not {given}. Start with kf.rows or kf.cols.")
    return [unwrap(operand) for operand in operands]


def _from_last(order: Sequence[Term]) -> LazyArray:
    return LazyArray(order[-1])


def _reduction(name: str, doc: str) -> Callable[..., Any]:
    def method(
        self: LazyArray,
        axis: Axis = None,
        *more: Any,
        keepdims: bool = False,
        dim: Axis = None,
        keepdim: bool = False,
        **options: Any,
    ) -> Any:
        if more:
            if len(more) > 1:
                raise TypeError(f"{name} of a lazy array takes its options by name, as in keepdims=True.")
            # After the axis, torch takes keepdim and NumPy a dtype.
            if isinstance(more[0], bool):
                keepdim = more[0]
            else:
                options["dtype"] = more[0]
        axis, keepdims = either_axis(axis, dim), keepdims or keepdim
        if not options:
            return wrap(reduce.reduce(self._term, name, axis, keepdims, None))
        with settings_of(options):
            return wrap(reduce.reduce(self._term, name, axis, keepdims, checked_options(name, options)))

    shared = "It reduces along `axis`, and takes the options that `LazyArray` lists for all reductions."
    method.__name__, method.__doc__ = name, f"{doc}\n\n{shared}"
    return method


def settings_of(options: dict[str, Any]) -> Using:
    """Takes `prune`, `rtol` and `precision` out of the options."""
    return Using(changed(options.pop("prune", None), options.pop("rtol", None), options.pop("precision", None)))


def check_names(names: Sequence[str]) -> None:
    if isinstance(names, str) or not names:
        raise TypeError(f"reduce takes a list of reductions, such as ['min', 'sum'], not {names!r}.")


def checked_options(name: str, given: Mapping[str, Any]) -> Options:
    given = {option: value for option, value in given.items() if value is not None}
    if unknown := given.keys() - set(Options._fields):
        raise TypeError(f"{name} has no option `{min(unknown)}`. Leave it out; to mask values, use kf.where.")
    return Options(**{option: unwrap(value) for option, value in given.items()})


def _matrix_function(name: str, doc: str) -> Callable[[LazyArray], LazyArray]:
    def method(self: LazyArray) -> LazyArray:
        return LazyArray(matrices.of_matrix(name, self._term))

    method.__name__, method.__doc__ = name, doc
    return method


class LazyArray(DenseMethods):
    """A formula over all pairs of two point sets, of shape (batch axes, M, N, trailing axes).

    It behaves as the dense array would, but nothing is computed until a pair axis is reduced. Start one with `kf.rows`
    or `kf.cols`. It has Python's arithmetic, bitwise and comparison operators, `@` and indexing. The other operand may
    be a lazy array, a number, a list or a plain array, and broadcasts as in dense code.

    Reductions take `axis` (or `dim`), which is one axis, several, or None for all; `keepdims` (or `keepdim`);
    `device="cuda"` to send host arrays through the GPU; `prune` and `rtol`, as `kf.pruning` does; and `precision`, as
    `kf.precision` does. They stay lazy over trailing axes. Once a pair axis is among the axes they give an array, of
    the inputs' kind and on their device. Batch axes alone raise `ValueError`.
    """

    __slots__ = ()
    # pandas then leaves `frame * lazy` to us.
    __pandas_priority__ = 5000

    @property
    def shape(self) -> Shape:
        """The lengths (batch axes, M, N, trailing axes)."""
        return self._term.layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes, which is at least 2."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype, as the framework of the inputs names it."""
        return (self._term.place or NUMPY).native_dtype(self._term.dtype)

    def __repr__(self) -> str:
        pairs = f", on {described(self._term.pairs)}" if self._term.pairs else ""
        return f"LazyArray(shape={self.shape}, dtype={self._term.dtype}, {self._term.place or NUMPY}{pairs})"

    def on(self, pairs: PairSet) -> LazyArray:
        """The array restricted to a set from `kf.pairs`. Other pairs are absent from every reduction and gradient."""
        if not isinstance(own := getattr(pairs, "_pairs", None), Pairs):
            raise TypeError(
                f"on takes a pair set from kf.pairs, not a {type(pairs).__name__}. For a mask, use kf.where, or "
                "kf.pairs.edges of the indices where it holds."
            )
        return LazyArray(terms.restricted(self._term, own))

    def values(self, *, device: object = None) -> Array:
        """On a pair set, the value of each pair, of shape (batch axes, pairs, trailing axes)."""
        return listed(self._term, device)

    def indices(self) -> tuple[Array, Array]:
        """On a pair set, the int64 row and column of each pair, in the order of `values`."""
        term = self._term
        return pair_indices(pairs_of(term, ".indices()"), (term.layout.rows, term.layout.cols), term.place or NUMPY)

    def astype(self, dtype: Any, *, copy: bool = True) -> LazyArray:
        """The values converted to a NumPy or torch dtype, or to one named by a string. Nothing is ever copied."""
        return LazyArray(terms.astype(self._term, dtype))

    @property
    def real(self) -> LazyArray:
        """The real part."""
        return LazyArray(terms.complex_part(self._term, "real"))

    @property
    def imag(self) -> LazyArray:
        """The imaginary part."""
        return LazyArray(terms.complex_part(self._term, "imag"))

    def conj(self) -> LazyArray:
        """The complex conjugate."""
        return LazyArray(terms.complex_part(self._term, "conj"))

    conjugate = conj

    def angle(self) -> LazyArray:
        """The argument of a complex number, from -pi to pi."""
        return LazyArray(terms.complex_part(self._term, "angle"))

    def __getitem__(self, key: Any) -> Any:
        """Lazy while both pair axes remain. An integer for either gives an array."""
        return wrap(indexing.getitem(self._term, tuple(map(unwrap, key)) if isinstance(key, tuple) else unwrap(key)))

    @property
    def T(self) -> LazyArray:  # noqa: N802
        """The array with its two pair axes exchanged, whatever the batch and trailing axes."""
        return LazyArray(terms.transposed(self._term))

    @property
    def mT(self) -> LazyArray:  # noqa: N802
        """The array with its last two axes exchanged."""
        return self.swapaxes(-2, -1)

    @property
    def mH(self) -> LazyArray:  # noqa: N802
        """The conjugate of `mT`."""
        return self.mT.conj()

    def swapaxes(self, axis1: int, axis2: int) -> LazyArray:
        """Exchanges two batch axes, the pair axes, or two trailing axes."""
        return LazyArray(shapes.swapaxes(self._term, axis1, axis2))

    def permute(self, *axes: Any) -> LazyArray:
        """The array with its axes in the order `axes`. Batch, pair and trailing axes each move among themselves."""
        return LazyArray(shapes.permute(self._term, shapes.whole_numbers(axes, "axis")))

    def transpose(self, *axes: Any) -> LazyArray:
        """`permute` as in NumPy, or `swapaxes` as in torch. If both could be meant, the inputs' framework decides."""
        order = shapes.whole_numbers(axes, "axis")
        if len(axes) == 2 and (self.ndim > 2 or (self._term.place or NUMPY).framework == "torch"):
            return self.swapaxes(*order)
        return self.permute(order or tuple(range(self.ndim))[::-1])

    def moveaxis(self, source: Axis, destination: Axis) -> LazyArray:
        """Moves the axes `source` to the positions `destination`, within the batch, pair or trailing axes."""
        return LazyArray(shapes.moveaxis(self._term, source, destination))

    def reshape(self, *shape: Any) -> LazyArray:
        """The array in a new `shape`, given whole. The pair axes must stay as they are; one length may be -1."""
        return LazyArray(shapes.reshape(self._term, shapes.whole_numbers(shape, "A length", length_of)))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> LazyArray:
        """Merges the axes from `start_dim` to `end_dim`, which must be all trailing axes or all batch axes."""
        return LazyArray(shapes.flatten(self._term, start_dim, end_dim))

    def squeeze(self, axis: Axis = None, *, dim: Axis = None) -> LazyArray:
        """Removes the batch and trailing axes of length 1: those in `axis` (or `dim`), and by default all."""
        return LazyArray(shapes.squeeze(self._term, either_axis(axis, dim)))

    def unsqueeze(self, axis: Axis = None, *, dim: Axis = None) -> LazyArray:
        """Adds a batch or trailing axis of length 1, at the position `axis` (or `dim`) of the result."""
        return LazyArray(shapes.expand_dims(self._term, either_axis(axis, dim)))

    def flip(self, axis: Axis = None, *, dims: Axis = None) -> LazyArray:
        """Reverses the axes in `axis` (or `dims`); by default all."""
        return LazyArray(shapes.flip(self._term, either_axis(axis, dims)))

    def broadcast_to(self, *shape: Any) -> LazyArray:
        """The array repeated to `shape`, along its axes of length 1 and along new batch axes."""
        return LazyArray(shapes.broadcast_to(self._term, shapes.whole_numbers(shape, "A length", length_of)))

    def diagonal(
        self,
        offset: int = 0,
        axis1: Axis = None,
        axis2: Axis = None,
        *,
        dim1: Axis = None,
        dim2: Axis = None,
        device: object = None,
    ) -> Any:
        """The values of the pairs (i, i + offset), as an array with the diagonal as its last axis, in linear time.

        `axis1` and `axis2` (or `dim1` and `dim2`) default to the pair axes. For two trailing axes, the result is lazy.
        """
        axis1, axis2 = either_axis(axis1, dim1), either_axis(axis2, dim2)
        axes = None if axis1 is None and axis2 is None else (axis1, axis2)
        return wrap(indexing.diagonal(self._term, offset, axes, device))

    def trace(self, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Any:
        """The sum of the diagonal `offset` of two axes: an array for the pair axes, and lazy for trailing ones."""
        diagonal = self.diagonal(offset, axis1, axis2)
        if isinstance(diagonal, LazyArray):
            return diagonal.sum(-1)
        total = LazyArray(terms.points_term(diagonal, -1, COL)).sum(-1)
        return delivered(total, self._term.place or NUMPY, terms.dtype_name(total.dtype), total.shape[:-1])

    sum = _reduction("sum", "The sum. `dtype` converts the terms; `acc_dtype` and `compensated` set the accumulator.")
    mean = _reduction("mean", "The mean, with the options of `sum`.")
    prod = _reduction("prod", "The product, in `dtype` if one is given.")
    any = _reduction("any", "Whether some value is not 0.")
    all = _reduction("all", "Whether no value is 0.")
    logsumexp = _reduction(
        "logsumexp",
        "`log(sum(weights * exp(x)))`, without overflow. `weights=` is optional, lazy or plain. `acc_dtype=` widens.",
    )
    min = amin = _reduction("min", "The smallest value. The gradient goes to the first such pair.")
    max = amax = _reduction("max", "The largest value. The gradient goes to the first such pair.")
    argmin = _reduction("argmin", "The int64 index of the first smallest value or NaN; flat over several axes.")
    argmax = _reduction("argmax", "The int64 index of the first largest value or NaN; flat over several axes.")

    def kmin(
        self,
        k: int,
        axis: Axis = None,
        *,
        dim: Axis = None,
        device: object = None,
        prune: Prune | None = None,
        precision: Precision | None = None,
    ) -> tuple[Array, Array]:
        """The `k` smallest values along a pair axis, which gets length `k`, and their int64 indices.

        They ascend; ties go to the lowest index, and NaN comes last, as in a stable sort. Both pair axes at once become
        one axis, with the flat indices `i * N + j`. A `k` beyond the length raises `ValueError`, except on a pair set,
        where short rows are padded with the index -1.
        """
        with Using(changed(prune, None, precision)):
            return reduce.k_extrema(self._term, "kmin", k, either_axis(axis, dim), device)

    def kmax(
        self,
        k: int,
        axis: Axis = None,
        *,
        dim: Axis = None,
        device: object = None,
        prune: Prune | None = None,
        precision: Precision | None = None,
    ) -> tuple[Array, Array]:
        """As `kmin`, for the `k` largest values. They descend, and NaN comes first."""
        with Using(changed(prune, None, precision)):
            return reduce.k_extrema(self._term, "kmax", k, either_axis(axis, dim), device)

    def reduce(
        self,
        names: Sequence[str],
        axis: Axis = None,
        *,
        keepdims: bool = False,
        dim: Axis = None,
        keepdim: bool = False,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Several reductions, such as `["min", "argmin", "sum"]`, in one pass over the pairs.

        The results come in that order. Each option goes to the reductions that take it.
        """
        check_names(names)
        with settings_of(options):
            chosen = checked_options("reduce", options)
            results = reduce.reduce_each(self._term, names, either_axis(axis, dim), keepdims or keepdim, chosen)
        return tuple(map(wrap, results))

    def norm(
        self,
        ord: float | str | None = None,  # noqa: A002
        axis: Axis = None,
        keepdims: bool = False,
        *,
        p: float | str | None = None,
        dim: Axis = None,
        keepdim: bool = False,
        device: object = None,
        prune: Prune | None = None,
        rtol: float | None = None,
        precision: Precision | None = None,
    ) -> Any:
        """The vector norm of order `ord` (or `p`), by default 2. Its derivative at 0 is 0."""
        order, axis, keepdims = p if ord is None else ord, either_axis(axis, dim), keepdims or keepdim
        if prune is None and rtol is None and precision is None:
            return wrap(matrices.norm(self._term, order, axis, keepdims, device))
        with Using(changed(prune, rtol, precision)):
            return wrap(matrices.norm(self._term, order, axis, keepdims, device))

    def softmax(self, axis: Axis = None, dtype: Any = None, *, dim: Axis = None) -> LazyArray:
        """The lazy softmax along trailing axes or one pair axis, of the values converted to `dtype` if that is given.

        Along a pair axis, `K.softmax(-1) @ v` takes one pass, and any other use two.
        """
        term = self._term if dtype is None else terms.astype(self._term, dtype)
        return LazyArray(reduce.softmax(term, either_axis(axis, dim)))

    inv = inverse = _matrix_function("inv", "The inverse of the matrix in the last two trailing axes.")
    det = _matrix_function("det", "The determinant of the matrix in the last two trailing axes.")
    logdet = _matrix_function("logdet", "The logarithm of `det`, without overflow. It is NaN where `det` is negative.")
    cholesky = _matrix_function("cholesky", "The lower Cholesky factor. It is NaN unless that exists.")

    def matmul(
        self,
        other: Any,
        *,
        device: object = None,
        acc_dtype: Any = None,
        prune: Prune | None = None,
        rtol: float | None = None,
        precision: Precision | None = None,
    ) -> Any:
        """`self @ other`. With a plain `other` of shape (N,) or (..., N, E), an array (..., M) or (..., M, E).

        If both are lazy matrices, it is a `kf.linalg.Operator`. Over trailing axes it is a lazy product within each
        pair. `acc_dtype` widens the accumulator, and the other options are those of any reduction.
        """
        return wrap(matmul.matmul_with(self._term, unwrap(other), device, acc_dtype, prune, rtol, precision))

    def __matmul__(self, other: Any) -> Any:
        return wrap(matmul.matmul(self._term, unwrap(other)))

    def matvec(self, vectors: Array) -> Array:
        """`self @ vectors`. With `rmatvec`, it lets `scipy.sparse.linalg.aslinearoperator` take the array."""
        return self @ vectors

    def rmatvec(self, vectors: Array) -> Array:
        """The conjugate transpose times `vectors`, of shape (M,) or (..., M, E)."""
        return self.mH @ vectors

    matmat, rmatmat = matvec, rmatvec

    def __rmatmul__(self, other: Array) -> Any:
        return wrap(matmul.matmul(unwrap(other), self._term))

    def dense(self, *, device: object = None) -> Array:
        """Every value, as an ordinary array. This alone takes memory for all pairs.

        Pairs outside a pair set are 0, and repeated ones add up.
        """
        return dense(self._term, device)

    def __reduce__(self) -> tuple[Any, ...]:
        # With arguments listed before their users, pickle and deepcopy need no recursion.
        return _from_last, (terms.walk(self._term),)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"A lazy array of shape {self.shape} has no truth value. "
            "Select with kf.where, combine conditions with & and |, or reduce it first."
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"Cannot iterate over a lazy array of shape {self.shape}. Reduce it, or call .dense(). "
            "To look it up in a table, use kf.take."
        )

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(
            f"A lazy array of shape {self.shape} is not stored. Reduce it, or call .dense() to store it. "
            "To look it up in a table, use kf.take."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if method == "reduce" and kwargs.get("axis", 0) is None:
            # Here None is not the default.
            kwargs["axis"] = tuple(range(self.ndim))
        # Not under NumPy's name, because torch's `equal` compares whole tensors.
        return override("eq" if name == "equal" else name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = function.__name__
        if function.__module__ == "numpy.linalg":
            name = f"linalg_{name}"
        return override(f"numpy_{name}" if f"numpy_{name}" in OVERRIDES else name, args, kwargs)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # Formatted, so that torch.compile takes it for a plain string.
        name = f"{function.__name__}".removeprefix("__").removesuffix("__")
        options = {key: value for key, value in (kwargs or {}).items() if key != "_stacklevel"}
        if name == "where":
            args = (*args, *[options.pop(key) for key in ("condition", "input", "other") if key in options])
            # The method takes the condition second.
            args = (*args[1::-1], *args[2:]) if hasattr(function, "__objclass__") else args
        return override(name, args, options)
