"""Log-determinants by stochastic Lanczos quadrature.

With a preconditioner P, `logdet(A) = logdet(P) + trace(log(inv(P) A))`, and only the second term is estimated. The
coefficients of conjugate gradients on a random `z` of covariance P give a Gauss rule for it, and the solution `u` gives
the gradient, since `u' dA inv(P) z` has the mean `trace(inv(A) dA)`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from kernfold.formula.dtypes import real_of
from kernfold.lazy.linear import Array
from kernfold.linalg.krylov import conjugate_gradients
from kernfold.linalg.outcome import Progress, Status, Watcher, failure, first_failure
from kernfold.linalg.preconditioners import Given
from kernfold.linalg.solvers import Settings, Solution, chooser_for, gradients_of_product
from kernfold.linalg.system import System, count, dot, norm, raises, system_of, tolerance

# Far below the error of any affordable number of probes.
_RTOL: Final = 1e-4


class LogdetInfo(NamedTuple):
    """As `Info`, with a residual for each probe. `error` is the standard error of the estimate, for each batch."""

    status: Status
    steps: int
    residual: Any
    rank: int
    error: Any

    @property
    def converged(self) -> bool:
        """Whether `status` is "converged"."""
        return self.status == "converged"


def _mean_of_log(lengths: np.ndarray, turns: np.ndarray) -> float:
    """The Gauss rule of one probe, from the step lengths and turns of its conjugate gradients."""
    lengths = lengths[lengths > 0]
    turns = turns[: len(lengths)][:-1].clip(min=0)
    # The tridiagonal matrix is this one's square, whose singular values cannot round to below 0.
    vectors, values, _ = np.linalg.svd(np.diag(lengths**-0.5) + np.diag(np.sqrt(turns / lengths[:-1]), -1))
    return float(vectors[0] ** 2 @ (2 * np.log(values))) if len(lengths) else math.nan


class _Probes(Solution):
    """The solutions for random right-hand sides, which it draws. Their derivatives are those of any solve."""

    name = "logdet"

    def __init__(self, system: System, settings: Settings, probes: int, seed: int) -> None:
        super().__init__(system, settings)
        self._probes, self._seed = probes, seed
        self.estimate: LogdetInfo | None = None

    def _run(self, system: System, b: Array, stepped: Callable[..., None]) -> tuple[Array, np.ndarray, int, Status]:
        """The solutions, and the coefficients of each step. A probe that is done has lengths of 0."""
        xp, settings, inverse = system.xp, self._settings, self._settings.chooser.at_last(system)
        x, size = xp.zeros_like(b), norm(b)
        # Of the residual in the preconditioner's norm, which is what the rule's error follows.
        left, history = size * 0 + 1, []
        status: Status = "step limit"
        for step in conjugate_gradients(system, inverse, b / size):
            assert step.length is not None and step.turn is not None and step.is_indefinite is not None
            is_open = left > settings.rtol
            x, left = x + xp.where(is_open, step.change, 0.0), xp.where(is_open, left * abs(step.turn) ** 0.5, left)
            history.append(xp.stack([xp.where(is_open, step.length, 0.0), step.turn])[..., 0, :])
            stepped(float(left.max()), lambda: None)
            if not system.is_finite(left):
                status = "not finite"
            elif (step.is_indefinite & is_open).any():
                status = "not positive definite"
            elif not (left > settings.rtol).any():
                status = "converged"
            if status != "step limit" or len(history) >= settings.maxiter:
                break
        return x * size, system.place.to_host(xp.stack(history, -1)).astype(float), len(history), status

    def forward(self, arrays: Sequence[Array]) -> Sequence[Array]:
        system, settings = self._system.rebuilt(arrays[2:]), self._settings
        inverse = settings.chooser.at_once(system) or settings.chooser.at_last(system)
        b = system.cast(inverse.sample(system, np.random.default_rng(self._seed), self._probes))
        b = system.xp.broadcast_to(b, (*system.batch, *b.shape[-2:]))
        with settings.watcher.watching(self.name) as stepped:
            x, (lengths, turns), steps, status = self._run(system, b, stepped)
        status = status if status == "not finite" or system.is_symmetric() else "not symmetric"
        eased, means = inverse(b), np.full(lengths.shape[:-1], math.nan)
        if status in ("converged", "step limit"):
            for probe in np.ndindex(means.shape):
                means[probe] = _mean_of_log(lengths[probe], turns[probe])
        samples = system.place.from_host(means) * dot(system.wide(b), system.wide(eased))[..., 0, :]
        mean = samples.mean(-1)
        error = (((samples - mean[..., None]) ** 2).sum(-1) / (self._probes * (self._probes - 1))) ** 0.5
        value = system.place.converted(system.xp.asarray(mean + inverse.logdet()), real_of(system.dtype))
        info = LogdetInfo(status, steps, (norm(b - system(x)) / norm(b))[..., 0, :], inverse.rank, error)
        self.estimate = first_failure(self.estimate, info)
        if settings.raises and status != "converged":
            raise failure(self.name, value, info)
        return [x, system.cast(eased) / self._probes, value]

    def backward(
        self, arrays: Sequence[Array], results: Sequence[Array], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        (x, eased, _), shares = results, []
        if cotangents[0] is not None:
            shares.append(super().backward(arrays, results, cotangents, wanted)[2:])
        if cotangents[2] is not None:
            rate, constant = cotangents[2][..., None, None], self._system.place.detached(eased)
            shares.append(gradients_of_product(self._system, arrays[2:], wanted[2:], constant, rate * x))
        found = ([each for each in share if each is not None] for share in zip(*shares, strict=True))
        return [None, None, *(sum(each[1:], each[0]) if each else None for each in found)]


def logdet(
    K: Any,
    shift: Any = 0,
    *,
    probes: int = 32,
    seed: int = 0,
    rtol: float | None = None,
    maxiter: int | None = None,
    precond: Any = "auto",
    return_info: bool = False,
    on_failure: str = "raise",
    progress: bool = False,
    callback: Callable[[Progress], object] | None = None,
    device: object = None,
) -> Any:
    """An estimate of `log det(K + diag(shift))`, which must be positive definite, and so of its derivatives.

    `K` has the shape (..., N, N), and the result that of its batch axes. Value and derivatives are unbiased, and the
    same for the same `seed`. With `return_info=True` it returns `(value, info)`, where `info.error` is the standard
    error, which falls with the root of the number of `probes`. The other options are those of `solve`.
    """
    system = system_of("logdet", K, shift, device)
    chooser = chooser_for(precond, system, True)
    if isinstance(chooser.chosen, Given):
        raise TypeError("logdet needs the determinant of its preconditioner. Pass one from kf.linalg.preconditioner.")
    limits = tolerance(rtol, "rtol", max(_RTOL, system.eps**0.5)), 0.0, count(maxiter, "maxiter", 1000, 1)
    settings = Settings(
        "cg", max(limits[0], system.eps), *limits[1:], chooser, raises(on_failure), Watcher(progress, callback)
    )
    rule, nothing = _Probes(system, settings, count(probes, "probes", 32, 2), count(seed, "seed", 0)), system.zeros(())
    if math.prod(system.operator.shape):
        value, info = system.place.implicit(rule, [nothing, nothing, *system.operator.arrays()])[2], rule.estimate
    else:
        value = system.zeros(system.batch, real_of(system.dtype))
        info = LogdetInfo("converged", 0, value[..., None], 0, value)
    # A copy, which may be changed in place.
    value = value + 0
    return (value, info) if return_info else value
