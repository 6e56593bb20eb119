"""Least squares, by the smaller of the two systems of normal equations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernfold.formula.dtypes import real_of
from kernfold.lazy.inputs import as_plain
from kernfold.lazy.linear import Array
from kernfold.linalg.outcome import ConvergenceError, Info, Progress, failure
from kernfold.linalg.solvers import solve
from kernfold.linalg.system import System, plain_operator, tolerance, working_kind


def _magnitude(system: System, array: Array) -> Any:
    """A power of two near the largest entry, or 1."""
    if system.place.framework == "JAX":
        exponent = system.xp.frexp(abs(system.place.detached(array)).max(initial=0))[1]
        return system.place.converted(system.xp.ldexp(1.0, exponent.clip(-120, 120)), real_of(system.dtype))
    largest = float(abs(array).max()) if math.prod(array.shape) else 0
    return 2.0 ** min(max(math.frexp(largest)[1], -120), 120) if 0 < largest < math.inf else 1.0


def _taken(value: Any, system: System) -> Any:
    return value if value is None or np.isscalar(value) else as_plain(value, system.place, system.dtype)[0]


def _magnitudes(system: System, b: Array) -> tuple[float, float]:
    return _magnitude(system, system(system.gaussian(np.random.default_rng(0), 1))), _magnitude(system, b)


def lstsq(
    K: Any,
    b: Array,
    shift: Any = 0,
    rtol: float | None = None,
    atol: float = 0,
    maxiter: int | None = None,
    x0: Array | None = None,
    precond: Any = "auto",
    *,
    return_info: bool = False,
    on_failure: str = "raise",
    progress: bool = False,
    callback: Callable[[Progress], object] | None = None,
    device: object = None,
) -> Any:
    """The `x` that minimises `|K x - b|^2 + sum(shift * |x|^2)`, for any lazy array or operator `K` (..., M, N).

    `b` has the shape (M,) or (..., M, E), and `x` has N in the place of M. With no shift and fewer rows than columns,
    it is the shortest exact solution. The options are those of `solve`, and the tolerances and `info` are about the
    normal equations.
    """
    operator = plain_operator(K)
    b = as_plain(b, operator.place, operator.dtype_name)[0]
    if tuple(b.shape[-2:-1] or b.shape) != operator.shape[-2:-1]:
        raise ValueError(
            f"Cannot fit b of shape {tuple(b.shape)} with a matrix of shape {operator.shape}. It needs the shape "
            f"({operator.shape[-2]},) or (..., {operator.shape[-2]}, E)."
        )
    system = System(operator, *working_kind(operator, b), device)
    shift, x0 = _taken(shift, system), _taken(x0, system)
    columns, start = (each[..., None] if b.ndim == 1 and each is not None else each for each in (system.cast(b), x0))
    is_wide = operator.shape[-2] < operator.shape[-1]
    is_dual = is_wide and x0 is None and tuple(getattr(shift, "shape", ()))[-1:] in ((), (1,))
    if is_wide and not is_dual and isinstance(precond, str) and precond == "auto":
        # A preconditioner would lead into the null space, which the residual hardly sees.
        precond = None

    # The normal equations square the scale of the matrix, so both sides are first brought near 1.
    atol = tolerance(atol, "atol", 0)
    if system.place.framework != "JAX":
        size, height = system.unrecorded(_magnitudes, columns)
    elif atol or callback:
        raise ValueError("With JAX arrays, lstsq takes neither atol nor callback. Use rtol, and progress=True.")
    else:
        with system.place.full_precision():
            size, height = _magnitudes(system, columns)
    operator, columns, unit = operator / size, columns / height, height / size
    atol = atol and atol / (height if is_dual else height * size)

    def outer(inner: Array) -> Array:
        x = (operator.mH.matmul(inner, device=device) if is_dual else inner) * unit
        return x[..., 0] if b.ndim == 1 else x

    def own(info: Info) -> Info:
        return info._replace(residual=info.residual[..., 0]) if b.ndim == 1 else info

    relay = callback and (lambda step: callback(step._replace(x=outer(step.x))))
    options: dict[str, Any] = {"on_failure": on_failure, "progress": progress, "callback": relay, "device": device}
    with system.place.full_precision():
        normal = operator @ operator.mH if is_dual else operator.mH @ operator
        target = columns if is_dual else operator.mH.matmul(columns, device=device)
        limits = (rtol, atol, maxiter, None if start is None else start / unit, precond)
        try:
            inner, info = solve(normal, target, shift / size / size, "cg", *limits, return_info=True, **options)
        except ConvergenceError as error:
            raise failure("lstsq", system.place.detached(outer(error.x)), own(error.info)) from None
        return (outer(inner), own(info)) if return_info else outer(inner)
