"""Drive a Krylov method until the true residual is small, or until it is plain that it never will be."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

from kernfold.lazy.linear import Array
from kernfold.linalg import preconditioners
from kernfold.linalg.krylov import Inverse, Step, conjugate_gradients, minres
from kernfold.linalg.outcome import Info, Status
from kernfold.linalg.preconditioners import Preconditioner
from kernfold.linalg.system import System

METHODS: Final[dict[str, Callable[[System, Inverse, Array], Iterator[Step]]]] = {
    "cg": conjugate_gradients,
    "minres": minres,
}

# A preconditioner that takes many products to build waits so long for the iteration to end without it.
_PATIENCE: Final = 30
# If one that was held back by its cost turns out too weak, it is built again with this many times the rank.
_GROWTH: Final = 3
# Steps between two looks at the true residual.
_AUDIT: Final = 50
# A fresh start from the true residual must leave at most this share of it, or rounding has won.
_LEAST_PROGRESS: Final = 0.7


@dataclass
class Chooser:
    """Builds the preconditioner when it is first needed, and keeps it for the solves of the backward pass."""

    is_definite: bool
    rank: int | None = None
    chosen: Preconditioner | None = None
    may_grow: bool = False
    # Where the arrays lie that `chosen` was built from, unless the user chose it.
    _addresses: frozenset[int] | None = None

    def at_once(self, system: System) -> Preconditioner | None:
        addresses = frozenset(map(system.place.memory_of, system.operator.arrays()))
        # Under vmap, each entry may be another matrix.
        if self.chosen is None or self._addresses not in (None, addresses):
            self.chosen, self._addresses = None, addresses
        if self.chosen is None and self.is_definite:
            self.chosen = preconditioners.cholesky(system, self.rank)
        return self.chosen if self.rank is None else self.at_last(system)

    def at_last(self, system: System) -> Preconditioner:
        self.chosen = self.chosen or preconditioners.spectral(system, self.rank)
        return self.chosen

    def attempts(self, system: System) -> Iterator[tuple[Preconditioner, int | None]]:
        """Ever dearer ones, each with the steps that the next would cost, roughly."""
        if self.at_once(system) is None:
            yield Preconditioner(), _PATIENCE
        chosen = self.at_last(system)
        rank, larger = (
            min(preconditioners.largest_rank(system, chosen.is_spectral, effort), system.points.count)
            for effort in (1, _GROWTH)
        )
        if self.may_grow and chosen.rank == rank < larger:
            yield chosen, _PATIENCE * _GROWTH * (_GROWTH if chosen.is_spectral else 1)
            build = preconditioners.spectral if chosen.is_spectral else preconditioners.cholesky
            self.chosen, chosen = None, Preconditioner()
            self.chosen = build(system, larger)
        yield self.at_last(system), None


class Iteration:
    """Each column is scaled to entries near 1, so that nothing depends on the size of the right-hand side."""

    def __init__(self, system: System, b: Array, x0: Array | None, rtol: float, atol: float) -> None:
        self._system, xp = system, system.xp
        largest = system.points.largest(abs(b), -2)[..., None, :]
        # A power of two, and a normal number.
        exponents = xp.floor(xp.log2(xp.where(largest > 0, largest, 1.0)))
        self._scale = 2.0 ** exponents.clip(*((-1022, 1023) if system.eps < 1e-10 else (-126, 127)))
        self._b = b / self._scale
        size = system.norm(self._b)
        self._size, self._target = xp.where(size == 0, 1.0, size), xp.maximum(rtol * size, atol / self._scale)
        self._x, self._residual = xp.zeros_like(self._b), self._b
        if x0 is not None:
            residual = self._b - system(x0 / self._scale)
            # A start that is much worse than 0 would only cost digits.
            is_useful = system.norm(residual) < size / system.eps**0.5
            self._x, self._residual = xp.where(is_useful, x0 / self._scale, 0.0), xp.where(is_useful, residual, self._b)
        self._error = system.norm(self._residual)
        self._stuck = xp.zeros_like(size) > 0
        self.steps = 0

    def _open(self) -> Array:
        return (self._error > self._target) & (self._error < float("inf")) & ~self._stuck

    def _cycle(
        self, steps: Iterator[Step], limit: int, stepped: Callable[..., None]
    ) -> tuple[Array, Array, Status | None]:
        """From the true residual until the tracked one is small enough or no longer to be believed.

        Gives the best correction, the columns that ran to such an end, and any status that ends the solve.
        """
        system, xp, is_open = self._system, self._system.xp, self._open()
        # The method sees columns of norm 1.
        unit, residual = xp.where(is_open, self._error, 0.0), self._residual
        total = best = xp.zeros_like(residual)
        least, target = self._error, xp.maximum(self._target, system.eps * self._error)
        last_gain, first = xp.zeros_like(least), self.steps
        for step in steps:
            self.steps += 1
            taken = self.steps - first
            total, residual = (
                total + xp.where(is_open, unit * step.change, 0.0),
                residual - xp.where(is_open, unit * step.image, 0.0),
            )
            error = system.norm(residual)
            best, last_gain = xp.where(error < least, total, best), xp.where(error < least, float(taken), last_gain)
            least = xp.where(error < least, error, least)
            status: Status | None = None
            if not system.is_finite(xp.where(is_open, error, 0.0)):
                status = "not finite"
            elif step.is_indefinite is not None and (step.is_indefinite & is_open).any():
                status = "not positive definite"
            elif self.steps == _AUDIT and not system.is_symmetric():
                status = "not symmetric"
            is_open = is_open & (error > target)
            if not taken % _AUDIT:
                drift = system.norm(self._residual - system(total) - residual)
                is_idle = (drift > self._target) & (taken - last_gain > max(2 * _AUDIT, taken / 2))
                is_open = (
                    is_open
                    & (error > drift)
                    & ~is_idle
                    & ((system.norm(step.change) > 0) | (last_gain > taken - _AUDIT))
                )
            stepped(float((error / self._size).max()), lambda total=total: (self._x + total) * self._scale)
            if status or self.steps >= limit or not is_open.any():
                break
        return best, (unit > 0) & ~is_open, status

    def _improve(self, method: str, inverse: Inverse, limit: int, stepped: Callable[..., None]) -> Status | None:
        system, xp = self._system, self._system.xp
        while self._open().any() and self.steps < limit:
            start = xp.where(self._open(), self._residual / self._error, 0.0)
            correction, has_ended, status = self._cycle(METHODS[method](system, inverse, start), limit, stepped)
            x = self._x + correction
            residual = self._b - system(x)
            error = system.norm(residual)
            self._stuck = self._stuck | (has_ended & ~(error <= _LEAST_PROGRESS * self._error))
            is_better = error < self._error
            self._x, self._residual = xp.where(is_better, x, self._x), xp.where(is_better, residual, self._residual)
            self._error = xp.where(is_better, error, self._error)
            if status:
                return status
        return None

    def _is_done(self) -> bool:
        return bool((self._error <= self._target).all())

    def run(self, method: str, chooser: Chooser, maxiter: int, stepped: Callable[..., None]) -> tuple[Array, Info]:
        system, xp = self._system, self._system.xp
        status: Status | None = None
        inverse = Preconditioner()
        for inverse, patience in chooser.attempts(system) if self._open().any() and maxiter else ():
            self._stuck = xp.zeros_like(self._stuck)
            status = self._improve(method, inverse, min(self.steps + (patience or maxiter), maxiter), stepped)
            if status or self._is_done() or self.steps >= maxiter:
                break
        is_finite = xp.isfinite(self._error)
        if not is_finite.all():
            status = "not finite"
        elif self._is_done():
            status = "converged"
        elif status not in ("not finite", "not symmetric") and not system.is_symmetric():
            status = "not symmetric"
        x = xp.where(is_finite, self._x * self._scale, float("nan"))
        status = status or ("step limit" if self._open().any() else "stagnated")
        return x, Info(status, self.steps, (self._error / self._size)[..., 0, :], inverse.rank)
