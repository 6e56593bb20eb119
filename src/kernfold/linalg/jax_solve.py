"""Solves on JAX arrays. The iteration runs within one call of the program, and JAX differentiates the equation."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Final, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from kernfold.formula.dtypes import COMPLEXES, real_of
from kernfold.frameworks.jax.buffers import Spec
from kernfold.frameworks.jax.iteration import iterated
from kernfold.frameworks.jax.place import JAX, Blank
from kernfold.lazy import terms
from kernfold.lazy.linear import Array
from kernfold.linalg.outcome import Info, Status, failure
from kernfold.linalg.preconditioners import Preconditioner
from kernfold.linalg.solvers import Settings, Solution
from kernfold.linalg.system import System
from kernfold.runtime import settings as options

_STATUSES: Final[tuple[Status, ...]] = get_args(Status)


class TracedInfo(NamedTuple):
    """`Info` as arrays, which can leave a transformed function. `status` needs them to have values."""

    code: Any
    steps: Any
    residual: Any
    rank: Any

    @property
    def converged(self) -> Any:
        return self.code == _STATUSES.index("converged")

    @property
    def status(self) -> Status:
        return _STATUSES[int(self.code)]


def _iterate(
    blank: System, settings: Settings, has_start: bool, is_vector: bool, chosen: options.Settings, arrays: list[Array]
) -> list[Any]:
    b, x0, *own = arrays
    system = System(blank.rebuilt(own).operator, terms.as_array(b)[1][0], blank.dtype, blank.device)
    # A preconditioner must not outlive the values that it was built from.
    solution = Solution(system, replace(settings, chooser=copy.copy(settings.chooser)), has_start, is_vector)
    with options.Using(chosen):
        x = solution.of(b, x0)
    info = solution.info
    assert info
    return [x, _STATUSES.index(info.status), info.steps, info.residual, info.rank]


def _known(info: TracedInfo) -> Info | TracedInfo:
    if any(map(JAX.is_tracked, info)):
        return info
    return Info(info.status, int(info.steps), info.residual, int(info.rank))


def _solver(blank: System, settings: Settings, has_start: bool, is_vector: bool) -> Callable[..., Any]:
    chosen = options.Settings(*options.current()[:3])

    def run(b: Array, x0: Array, *arrays: Array) -> tuple[Array, TracedInfo]:
        # Where there are values, a failure can be raised as itself rather than as an error of XLA.
        raises_here = settings.raises and not (settings.is_backward or any(map(JAX.is_tracked, (b, x0, *arrays))))
        own = replace(settings, raises=False) if raises_here else settings
        whole = Spec((), np.dtype(np.int32))
        residual = Spec(b.shape[:-2] + b.shape[-1:] * (not is_vector), np.dtype(real_of(blank.dtype)))
        function = partial(_iterate, blank, own, has_start, is_vector, chosen)
        x, *rest = iterated(function, [b, x0, *arrays], [Spec(b.shape, b.dtype), whole, whole, residual, whole])
        info = TracedInfo(*rest)
        if raises_here and not JAX.is_tracked(x) and not info.converged:
            raise failure("solve", x[..., 0] if is_vector else x, _known(info))
        return x, info

    return run


def _check(system: System, settings: Settings) -> None:
    if type(settings.chooser.chosen) not in (type(None), Preconditioner):
        raise TypeError("With JAX arrays, precond must be 'auto', None or a rank.")
    if system.operator.calls_back:
        raise TypeError("A solve on JAX arrays cannot call a function. Build the operator without from_function.")
    if any(each.dtype == jnp.bfloat16 for each in system.operator.arrays()):
        raise TypeError("A solve on JAX arrays does not take bfloat16. Convert them to float32.")


def solved(system: System, settings: Settings, b: Array, x0: Array | None, is_vector: bool) -> tuple[Array, Any]:
    _check(system, settings)
    arrays = system.operator.arrays()
    blank = system.rebuilt([Blank(each.shape, each.dtype) for each in arrays])
    forward = _solver(blank, settings, x0 is not None, is_vector)
    backward = _solver(blank, settings.for_backward(), False, False)
    chosen = options.current()

    def product(own: Sequence[Array], vectors: Array) -> Array:
        with JAX.full_precision(), options.Using(chosen):
            return blank.rebuilt([*map(jnp.asarray, own)])(vectors)

    solution: Any = jax.custom_jvp(forward)

    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
        (x, info), own = solution(*primals), primals[2:]
        moving = [
            at for at, each in enumerate(tangents[2:]) if not isinstance(each, jax.custom_derivatives.SymbolicZero)
        ]

        def image(*changed: Array) -> Array:
            given = dict(zip(moving, changed, strict=True))
            return product([given.get(at, each) for at, each in enumerate(own)], x)

        def inverse(_: object, vectors: Array) -> Array:
            return backward(vectors, vectors, *own)[0]

        def transposed(_: object, vectors: Array) -> Array:
            return inverse(None, vectors.conj()).conj()

        change = jnp.zeros_like(x) if isinstance(tangents[0], jax.custom_derivatives.SymbolicZero) else tangents[0]
        if moving:
            change -= jax.jvp(image, [own[at] for at in moving], [tangents[2 + at] for at in moving])[1]
        is_real = blank.dtype not in COMPLEXES
        change = jax.lax.custom_linear_solve(partial(product, own), change, inverse, transposed, symmetric=is_real)
        return (x, info), (change, jax.custom_derivatives.zero_from_primal(info, symbolic_zeros=True))

    solution.defjvp(rule, symbolic_zeros=True)
    x, info = solution(b, b if x0 is None else jnp.broadcast_to(x0, b.shape), *arrays)
    return x, _known(info)
