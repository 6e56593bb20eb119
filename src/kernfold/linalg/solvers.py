"""Linear systems and least squares."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np

from kernfold.lazy import terms
from kernfold.lazy.inputs import as_plain, is_array_like
from kernfold.lazy.linear import Array, Operator, as_operator
from kernfold.lazy.operators import Elementwise
from kernfold.linalg.iteration import METHODS, Chooser, Iteration
from kernfold.linalg.outcome import Info, Progress, Watcher, failure, first_failure
from kernfold.linalg.preconditioners import Given, Preconditioner
from kernfold.linalg.system import System, count, norm, raises, system_of, tolerance

_SUITED: Final = {"not positive definite": "minres", "not symmetric": "lstsq"}


@dataclass
class Settings:
    method: str
    rtol: float
    atol: float
    maxiter: int
    chooser: Chooser
    raises: bool
    watcher: Watcher
    is_backward: bool = False

    def for_backward(self) -> Settings:
        """An absolute tolerance would depend on the scale of the loss."""
        return replace(self, atol=0.0, watcher=self.watcher._replace(callback=None), is_backward=True)


def gradients_of_product(
    system: System, arrays: Sequence[Array], wanted: Sequence[bool], vectors: Array, cotangent: Array
) -> list[Array | None]:
    """Those of `system(vectors)` in its `arrays`, for which `system` stands in."""
    slots = [slot for slot, is_wanted in enumerate(wanted) if is_wanted]

    def product(*chosen: Array) -> Array:
        given = dict(zip(slots, chosen, strict=True))
        return system.rebuilt([given.get(slot, array) for slot, array in enumerate(arrays)])(vectors)

    found = system.place.pull_back(product, [arrays[slot] for slot in slots], cotangent) if slots else []
    return [dict(zip(slots, found, strict=True)).get(slot) for slot in range(len(arrays))]


class Solution:
    """Its arrays are the right-hand side, the starting point or else the right-hand side again, and the system's."""

    name, unread = "solve", 2

    def __init__(self, system: System, settings: Settings, has_start: bool = False, is_vector: bool = False) -> None:
        self._system, self._settings, self._has_start, self._is_vector = system, settings, has_start, is_vector
        self.info: Info | None = None

    def _as_given(self, array: Array) -> Array:
        return array[..., 0] if self._is_vector else array

    def of(self, b: Array, x0: Array | None = None) -> Array:
        return self._system.place.implicit(self, [b, b if x0 is None else x0, *self._system.operator.arrays()])[0]

    def forward(self, arrays: Sequence[Array]) -> Sequence[Array]:
        (b, x0, *own), settings = arrays, self._settings
        system, name = (
            self._system.rebuilt(own),
            "The solve of the backward pass" if settings.is_backward else "solve",
        )
        if not math.prod((*b.shape[:-2], system.points.count, b.shape[-1])):
            self.info = Info("converged", 0, self._as_given(norm(b)[..., 0, :]))
            return [b * 0]
        with settings.watcher.watching(settings.method, self._as_given) as stepped:
            iteration = Iteration(system, b, x0 if self._has_start else None, settings.rtol, settings.atol)
            x, info = iteration.run(settings.method, settings.chooser, settings.maxiter, stepped)
        if settings.is_backward and info.status in _SUITED:
            # The forward pass came through with a method that does not suit this matrix.
            options: dict[str, Any] = {"return_info": True, "on_failure": "report", "device": system.device}
            x, info = solve(system.operator, b, 0, _SUITED[info.status], settings.rtol, 0, settings.maxiter, **options)
        info = info._replace(residual=self._as_given(info.residual))
        self.info = first_failure(self.info, info)
        if settings.atol and float(info.residual.max()) >= settings.rtol:
            # The backward pass is then asked for what this one reached.
            reached = min(max(float(info.residual.max()), 100 * system.eps), system.eps**0.5)
            self._settings = replace(settings, rtol=max(reached, settings.rtol))
        # A cotangent that is not finite gives such gradients, as everywhere else.
        if not info.converged and not (settings.is_backward and not system.is_finite(b)):
            if settings.raises:
                raise failure(name, self._as_given(x), info)
            is_close = info.status == "stagnated" and float(info.residual.max()) <= system.eps**0.5
            if settings.is_backward and not is_close:
                warnings.warn(f"{name} failed ({info.status}), so the gradients are inexact.", stacklevel=2)
        return [x]

    def backward(
        self, arrays: Sequence[Array], results: Sequence[Array], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        own = arrays[2:]
        adjoint = self._system.on(self._system.rebuilt(own).operator.mH)
        weights = Solution(adjoint, self._settings.for_backward()).of(cotangents[0])
        return [weights, None, *gradients_of_product(self._system, own, wanted[2:], results[0], -weights)]


def chooser_for(precond: Any, system: System, is_definite: bool) -> Chooser:
    if precond is None:
        return Chooser(is_definite, chosen=Preconditioner())
    if isinstance(precond, str) and precond == "auto":
        return Chooser(is_definite, may_grow=True)
    if isinstance(precond, int | np.integer):
        return Chooser(is_definite, count(precond, "The rank of the preconditioner", 0))
    if isinstance(precond, Preconditioner):
        if precond.built_for not in (None, system.kind):
            shape, place, dtype = precond.built_for
            raise ValueError(
                f"precond was built for {dtype} of shape {shape} ({place}), and this system is {system.dtype} of shape "
                f"{system.operator.shape} ({system.place}). Build it again."
            )
        return Chooser(is_definite, chosen=precond)
    if isinstance(precond, Operator | Elementwise | list) or is_array_like(precond):
        return Chooser(is_definite, chosen=Given(as_operator(precond).matmul))
    if callable(precond):
        return Chooser(is_definite, chosen=Given(precond))
    raise TypeError(f"precond must be 'auto', None, a rank, or an approximate inverse, not {precond!r}.")


def _as_columns(system: System, array: Array, name: str) -> Array:
    shape = tuple(array.shape)
    try:
        batch = np.broadcast_shapes(system.batch, shape[:-2])
    except ValueError:
        batch = None
    if not shape or shape[-min(len(shape), 2)] != system.size or batch is None:
        raise ValueError(
            f"Cannot solve with a matrix of shape {system.operator.shape} and {name} of shape {shape}. It needs the "
            f"shape ({system.size},), or (..., {system.size}, E) with batch axes that broadcast."
        )
    columns = system.cast(array[:, None] if len(shape) == 1 else array)
    return system.xp.broadcast_to(columns, (*batch, *columns.shape[-2:]))


def solve(
    K: Any,
    b: Array,
    shift: Any = 0,
    method: str = "cg",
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
    """The `x` with `(K + diag(shift)) x = b`, for a symmetric or Hermitian lazy array or operator `K`.

    `b` has the shape (N,) or (..., N, E), and so has `x`, which is differentiable. `shift` is a number or one for each
    point. `method` is "cg" for a positive definite system, "minres" for any other, or "lstsq". It starts from `x0`, or
    from 0. Each column runs until its true residual is within `max(rtol * |b|, atol)`. `rtol` defaults to the root of
    the dtype's epsilon, and `maxiter` to `max(1000, 10 N)`.

    `precond` is "auto", None, the rank to build, a `Preconditioner`, or an approximate inverse as a matrix or function.
    A failure raises `ConvergenceError`, unless `on_failure="report"`. `return_info=True` returns `(x, info)`.

    `progress=True` shows a bar, and needs tqdm. `callback` gets a `Progress` after each step. `device="cuda"` sends the
    products of host arrays through the GPU.
    """
    if method == "lstsq":
        # It is built on this function.
        from kernfold.linalg.least_squares import lstsq

        options: dict[str, Any] = {
            "on_failure": on_failure,
            "progress": progress,
            "callback": callback,
            "device": device,
        }
        return lstsq(K, b, shift, rtol, atol, maxiter, x0, precond, return_info=return_info, **options)
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"Unknown method {method!r}. Choose 'cg', 'minres' or 'lstsq'.")
    operator = as_operator(K)
    b = as_plain(b, operator.place, operator.dtype_name)[0]
    system = system_of("solve", operator, shift, device, b)
    columns, start = _as_columns(system, b, "b"), None
    if x0 is not None:
        x0, (place, shape, _) = as_plain(x0, system.place, system.dtype)
        terms.shared_place(system.place, place, operator.shape, shape)
        start = _as_columns(system, system.place.detached(x0[..., None] if b.ndim == 1 and shape else x0), "x0")
        if (
            np.broadcast_shapes(start.shape[:-1], columns.shape[:-1]) != columns.shape[:-1]
            or start.shape[-1] != columns.shape[-1]
        ):
            raise ValueError(f"x0 of shape {shape} does not broadcast to the solution for b of shape {tuple(b.shape)}.")
    settings = Settings(
        method,
        tolerance(rtol, "rtol", system.eps**0.5),
        tolerance(atol, "atol", 0),
        count(maxiter, "maxiter", max(1000, 10 * system.points.count)),
        chooser_for(precond, system, method == "cg"),
        raises(on_failure),
        Watcher(progress, callback),
    )
    chosen = precond if isinstance(precond, str | int | np.integer) else type(precond).__name__
    limits = settings.rtol, settings.atol, settings.maxiter
    system.points.agree(method, limits, chosen, x0 is None, system.dtype, columns.shape[:-2], columns.shape[-1])
    if system.place.framework == "JAX":
        from kernfold.linalg.jax_solve import solved

        x, info = solved(system, settings, columns, start, b.ndim == 1)
    else:
        solution = Solution(system, settings, start is not None, b.ndim == 1)
        x, info = solution.of(columns, start), solution.info
    x = x[..., 0] if b.ndim == 1 else x
    return (x, info) if return_info else x


def preconditioner(
    K: Any, shift: Any = 0, rank: int | None = None, *, method: str = "cg", device: object = None
) -> Preconditioner:
    """What `solve` would build for `K + diag(shift)` and `method`, to pass as `precond=` to several calls.

    It stays valid, if less apt, as the parameters of `K` change. By default the `rank` is chosen from the matrix.
    """
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}. Choose 'cg' or 'minres'.")
    system = system_of("preconditioner", K, shift, device)
    chooser = chooser_for("auto" if rank is None else count(rank, "rank", 0), system, method == "cg")
    system.points.agree(rank, method)
    if math.prod(system.batch) * system.points.count:
        system.unrecorded(lambda plain: chooser.at_once(plain) or chooser.at_last(plain))
    return chooser.chosen or Preconditioner()
