"""Reductions that are made of others."""

import math
from collections.abc import Callable
from typing import Any, Final

from kernfold.formula.dtypes import COMPLEXES, WORKING, real_of
from kernfold.frameworks.numpy import NUMPY
from kernfold.lazy import terms
from kernfold.lazy.array import Axis, LazyArray, either_axis
from kernfold.lazy.jobs import per_sample_size
from kernfold.lazy.span import span_of
from kernfold.lazy.values import delivered


def _spread(name: str) -> Callable[..., Any]:
    """The mean takes a pass of its own, so that nothing cancels."""

    def function(
        x: LazyArray,
        axis: Axis = None,
        *,
        dim: Axis = None,
        keepdims: bool = False,
        keepdim: bool = False,
        ddof: float | None = None,
        correction: float | None = None,
        unbiased: bool | None = None,
    ) -> Any:
        term, axis, keep = terms.floating(x._term), either_axis(axis, dim), keepdims or keepdim
        place, span = term.place or NUMPY, span_of(term.layout, axis, keep, name)
        lost = next(
            given + 0 for given in (ddof, correction, unbiased, place.framework == "torch") if given is not None
        )
        scale: Any = 1 / (span.length - lost) if span.length > lost else math.inf
        is_ragged = bool(term.pairs and span.pair_axis)
        if term.pairs and is_ragged:
            scale = per_sample_size(
                term.pairs, span, place, WORKING[term.dtype], lambda n: 1 / (n - float(lost)).clip(min=0)
            )
        x = LazyArray(terms.widened(term))
        centred = x - x.mean(axis, keepdims=True)
        if name == "std":
            spread = centred.norm(2, axis, keep) * scale**0.5
        else:
            squares = centred.real**2 + centred.imag**2 if term.dtype in COMPLEXES else centred**2
            spread = squares.sum(axis, keepdims=keep) * scale
        if isinstance(spread, LazyArray):
            return LazyArray(terms.converted(spread._term, real_of(term.dtype)))
        return delivered(spread, place, real_of(term.dtype))

    return function


def _log_softmax(x: LazyArray, dim: int, dtype: Any = None) -> LazyArray:
    if span_of(x._term.layout, dim, True, "log_softmax").pair_axis:
        raise ValueError(
            f"log_softmax takes a trailing axis, not axis {dim} of shape {x.shape}. "
            f"Write K - K.logsumexp({dim}, keepdims=True)."
        )
    x = x if dtype is None else x.astype(dtype)
    shifted = x - x.max(dim, keepdims=True).detach()
    logs: LazyArray = shifted - shifted.logsumexp(dim, keepdims=True)
    return logs


def _ufunc_reduction(name: str) -> Callable[..., Any]:
    return lambda x, axis=0, **options: getattr(x, name)(axis, **options)


_UFUNCS: Final = {"add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max", "logaddexp": "logsumexp"}

FUNCTIONS: Final[dict[str, Callable[..., Any]]] = {
    **{f"{ufunc}.reduce": _ufunc_reduction(name) for ufunc, name in _UFUNCS.items()},
    "var": _spread("var"),
    "std": _spread("std"),
    "count_nonzero": lambda x, *args, **options: (x != 0).sum(*args, **options),
    "log_softmax special_log_softmax": _log_softmax,
}
