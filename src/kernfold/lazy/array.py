"""The lazy array."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from kernfold.formula.dtypes import ITEMSIZE
from kernfold.formula.node import Shape
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import unsupported_dtype
from kernfold.lazy import reduce, terms
from kernfold.lazy.layout import pair_axis, value_with_new_axes
from kernfold.lazy.operators import Elementwise, unwrap
from kernfold.lazy.terms import Term

# A NumPy array or a torch tensor: the kind that went in.
Array = Any
Axis = int | Sequence[int] | None

# The functions that NumPy's and torch's own dispatch to, by name. The modules that define them fill it.
OVERRIDES: dict[str, Callable[..., Any]] = {}


def either_axis(axis: Axis, dim: Axis) -> Axis:
    if axis is not None and dim is not None:
        raise TypeError(f"Got both axis={axis} and dim={dim}, which mean the same. Pass one of them.")
    return dim if axis is None else axis


def _pair_reduction(name: str, doc: str) -> Callable[..., Array]:
    def method(
        self: LazyArray,
        axis: int | None = None,
        *,
        keepdims: bool = False,
        dim: int | None = None,
        keepdim: bool = False,
        device: object = None,
    ) -> Array:
        return reduce.along_pair_axis(self._term, name, either_axis(axis, dim), keepdims or keepdim, device)

    method.__name__, method.__doc__ = name, doc
    return method


class LazyArray(Elementwise):
    """A formula over all pairs of two point sets, of shape (batch axes, M, N, trailing axes).

    It behaves as the dense array would, but nothing is computed until a pair axis is reduced. Start one with
    `kf.rows` or `kf.cols`. Reductions take `axis` (or `dim`), `keepdims` (or `keepdim`), and `device="cuda"` to send
    host arrays through the GPU.
    """

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self._term.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype, as the framework of the inputs names it."""
        return (self._term.place or NUMPY).native_dtype(self._term.dtype)

    @property
    def T(self) -> LazyArray:  # noqa: N802
        """The array with its two pair axes exchanged, whatever the batch and trailing axes."""
        return LazyArray(terms.transposed(self._term))

    def __repr__(self) -> str:
        return f"LazyArray(shape={self.shape}, dtype={self._term.dtype}, {self._term.place or NUMPY})"

    def astype(self, dtype: Any) -> LazyArray:
        """The values converted to a NumPy or torch dtype, or to one named by a string."""
        is_torch = type(dtype).__module__ == "torch"
        name = str(dtype).removeprefix("torch.") if is_torch else np.dtype(dtype).name
        if name not in ITEMSIZE:
            raise unsupported_dtype(name)
        return LazyArray(terms.converted(self._term, name))

    def __getitem__(self, key: Any) -> LazyArray:
        """Adds trailing axes of length 1, as in `K[..., None]`."""
        return LazyArray(terms.reshaped(self._term, value_with_new_axes(self._term.layout, key)))

    def sum(
        self,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        dim: Axis = None,
        keepdim: bool = False,
        device: object = None,
    ) -> Any:
        """The sum: lazy over trailing axes, an array once a pair axis is among them. By default over all axes."""
        result = reduce.total(self._term, either_axis(axis, dim), keepdims or keepdim, device)
        return LazyArray(result) if isinstance(result, Term) else result

    logsumexp = _pair_reduction("logsumexp", "`log(sum(exp(self)))` over a pair axis, without overflow.")
    min = _pair_reduction("min", "The smallest value along a pair axis. The gradient goes to the first such pair.")
    max = _pair_reduction("max", "The largest value along a pair axis. The gradient goes to the first such pair.")
    argmin = _pair_reduction("argmin", "The int64 index of the first smallest value, or first NaN, along a pair axis.")
    argmax = _pair_reduction("argmax", "The int64 index of the first largest value, or first NaN, along a pair axis.")

    def kmin(
        self, k: int, axis: int | None = None, *, dim: int | None = None, device: object = None
    ) -> tuple[Array, Array]:
        """The `k` smallest values along a pair axis, which gets length `k`, and their int64 indices.

        They ascend; ties go to the lowest index, and NaN comes last, as in a stable sort.
        """
        return reduce.kmin(self._term, k, either_axis(axis, dim), device)

    def softmax(self, axis: int | None = None, *, dim: int | None = None) -> LazyArray:
        """The softmax along a pair axis. `softmax(-1) @ v` takes one pass; any other use takes two."""
        return LazyArray(terms.softmax(self._term, pair_axis(self._term.layout, either_axis(axis, dim), "softmax")))

    def matmul(self, other: Array, *, device: object = None) -> Array:
        """`self @ other`, for `other` of shape (N,) or (..., N, E), with a choice of device."""
        return reduce.product(self._term, unwrap(other), device)

    __matmul__ = matmul

    def __rmatmul__(self, other: Array) -> Array:
        return reduce.product(self._term, unwrap(other), None, on_the_left=True)

    def dense(self, *, device: object = None) -> Array:
        """Every value, as an ordinary array. This alone takes memory for all pairs."""
        return reduce.dense(self._term, device)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"A lazy array of shape {self.shape} has no truth value. "
            "Select with kf.where, combine conditions with & and |, or reduce it first."
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(f"Cannot iterate over a lazy array of shape {self.shape}. Reduce it, or call .dense().")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f"A lazy array of shape {self.shape} is not stored. Reduce it, or call .dense() to store it.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        # Not under NumPy's name, because torch's `equal` compares whole tensors.
        return _override("eq" if name == "equal" else name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return _override(function.__name__, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = function.__name__.removeprefix("__").removesuffix("__")
        if name == "where" and hasattr(function, "__objclass__"):
            # The method takes the condition second.
            args = (*args[1::-1], *args[2:])
        return _override(name, args, {key: value for key, value in (kwargs or {}).items() if key != "_stacklevel"})


def _override(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name not in OVERRIDES or "out" in kwargs:
        what = f"`{name}` in place" if name in OVERRIDES else f"`{name}`"
        raise TypeError(f"Lazy arrays do not support {what}. Write it with other operations, or call .dense() first.")
    # A None is a default that the framework filled in.
    return OVERRIDES[name](*args, **{key: value for key, value in kwargs.items() if value is not None})
