"""Positive definite matrices that are near a system and cheap to invert. They are held in double precision."""

import math
from collections.abc import Callable
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import Any, Final

import numpy as np

from kernfold.formula.dtypes import COMPLEXES, FLOAT64
from kernfold.formula.node import Shape
from kernfold.frameworks.place import Place
from kernfold.lazy.linear import Array, Operator, Sum
from kernfold.linalg.points import Points
from kernfold.linalg.system import System, adjoint

# Pivots that are drawn at once.
_BLOCK: Final = 64
# A factor grows by panels of about this rank, so that none of it is copied or set aside in vain.
_PANEL: Final = 256
# A factor of rank r takes N r^2 operations, which at this many times the root of a row's entries is some ten products.
_RANK_PER_ROOT: Final = 10
_HOST_BYTES: Final = 1 << 30
_DEVICE_SHARE: Final = 0.25
# A factorisation ends once the condition number is known to be below this, or a block removes less than that share.
_GOOD_ENOUGH: Final = 4
_LEAST_GAIN: Final = 0.005
_NEARLY_OWN: Final = 1.1
# The noise in a block of entries, in epsilons of the largest.
_NOISE: Final = 100


class Preconditioner:
    """An approximate inverse. `kf.linalg.preconditioner` builds one, to pass as `precond=` more than once.

    `rank` is that of its low-rank part. It serves systems of the shape, dtype and device that it was built for.
    """

    rank = 0
    is_spectral = False
    built_for: tuple[Shape, Place, str] | None = None

    def __call__(self, vectors: Array) -> Array:
        """The inverse of the preconditioner, applied to an array of shape (batch axes, N, E)."""
        return vectors

    def logdet(self) -> Any:
        """The log-determinant of the matrix that it inverts, for each batch."""
        return 0.0

    def sample(self, system: System, rng: np.random.Generator, count: int) -> Array:
        """For solvers: `count` random columns whose covariance is the preconditioner."""
        return system.signs(rng, (system.size, count))


class Given(Preconditioner):
    def __init__(self, inverse: Callable[[Array], Array]) -> None:
        self._inverse = inverse

    def __call__(self, vectors: Array) -> Array:
        found = self._inverse(vectors)
        if tuple(getattr(found, "shape", ())) != tuple(vectors.shape):
            raise ValueError(f"precond must give an array of the shape that it is given, {tuple(vectors.shape)}.")
        return found


class _Cholesky(Preconditioner):
    """`roots (I + F F') roots`. The transpose of `F` is stored in `panels` of its rows."""

    def __init__(self, system: System, roots: Array, panels: list[Array]) -> None:
        xp, self._roots, self._panels = system.xp, roots[..., None], panels
        self._system, self.built_for = system, system.kind
        self._cuts = [slice(*ends) for ends in pairwise(accumulate((each.shape[-2] for each in panels), initial=0))]
        self.rank = sum(each.shape[-2] for each in panels)
        gram = system.wide(
            system.zeros((*system.batch, self.rank, self.rank)) + system.place.from_host(np.eye(self.rank))
        )
        # A Cholesky factorisation reads the lower triangle alone.
        for (cols, right), (rows, left) in combinations_with_replacement(zip(self._cuts, panels, strict=True), 2):
            gram[..., rows, cols] += system.points.total(left.conj() @ right.swapaxes(-1, -2))
        lower = xp.linalg.cholesky(gram)
        self._logdet = 2 * (xp.log(roots).sum(-1) + xp.log(lower.diagonal(0, -2, -1).real).sum(-1))
        self._inverse = xp.linalg.inv(lower)

    def _times(self, weights: Array) -> Array:
        return sum(
            each.swapaxes(-1, -2) @ weights[..., cut, :] for cut, each in zip(self._cuts, self._panels, strict=True)
        )

    def __call__(self, vectors: Array) -> Array:
        scaled = self._system.wide(vectors) / self._roots
        if self.rank:
            shares = self._system.xp.concatenate([each @ scaled.conj() for each in self._panels], -2).conj()
            shares = self._system.points.total(shares)
            scaled = scaled - self._times(adjoint(self._inverse) @ (self._inverse @ shares))
        return scaled / self._roots

    def logdet(self) -> Any:
        return self._logdet

    def sample(self, system: System, rng: np.random.Generator, count: int) -> Array:
        own, shared = (system.signs(rng, (length, count)) for length in (system.size, self.rank))
        return self._roots * (own + self._times(shared))


class _Spectral(Preconditioner):
    """The absolute values of the leading eigenpairs, and the least of those values in all other directions."""

    is_spectral = True

    def __init__(self, system: System, vectors: Array, values: Array) -> None:
        self._system, self._vectors = system, vectors
        self.rank, self.built_for = vectors.shape[-1], system.kind
        self._level = system.xp.amin(values, -1)[..., None, None]
        self._ratios = values[..., None] / self._level

    def _power(self, vectors: Array, exponent: float) -> Array:
        vectors = self._system.wide(vectors)
        weights = (self._ratios**exponent - 1) * adjoint(adjoint(vectors) @ self._vectors)
        return (vectors + self._vectors @ weights) * self._level**exponent

    def __call__(self, vectors: Array) -> Array:
        return self._power(vectors, -1)

    def logdet(self) -> Any:
        log = self._system.xp.log
        return log(self._ratios).sum((-2, -1)) + self._system.size * log(self._level[..., 0, 0])

    def sample(self, system: System, rng: np.random.Generator, count: int) -> Array:
        return self._power(system.signs(rng, (system.size, count)), 0.5)


def largest_rank(system: System, is_spectral: bool, effort: int = 1) -> int:
    """From sizes alone, so that results do not depend on what else is in memory."""
    copies = 4 if is_spectral else 1
    device_bytes, itemsize = system.place.device_bytes(), 16 if system.dtype in COMPLEXES else 8
    budget = _HOST_BYTES if device_bytes is None else int(_DEVICE_SHARE * device_bytes)
    fitting = budget // (copies * itemsize * system.points.most * math.prod(system.batch))
    worthwhile = effort * _RANK_PER_ROOT * math.sqrt(system.operator.entries / system.size) if system.size else fitting
    return system.points.least(min(int(worthwhile), fitting)) // (_BLOCK // 2) * (_BLOCK // 2)


def spectral(system: System, rank: int | None) -> Preconditioner:
    """From products alone, and for a matrix of either sign: a Nystrom sketch and its Ritz pairs."""
    if system.points.is_spread:
        # Its QR factorisation would need all rows in one process.
        return Preconditioner()
    xp, rank = system.xp, min(largest_rank(system, True) if rank is None else rank, system.size)
    if not rank or not system.is_finite(sketch := system.of_many(system.gaussian(np.random.default_rng(0), rank))):
        return Preconditioner()
    basis = xp.linalg.qr(system.wide(sketch))[0]
    del sketch
    values, rotation = xp.linalg.eigh(adjoint(basis) @ system.wide(system.of_many(basis)))
    floor = xp.amax(abs(values), -1)[..., None] * _NOISE * system.eps
    if not (floor > 0).all():
        return Preconditioner()
    return _Spectral(system, basis @ rotation, xp.maximum(abs(values), floor))


def _columns(system: System, operator: Operator, pivots: np.ndarray) -> Array:
    found = operator.own_columns(pivots, system.device)
    if found is None:
        units = system.zeros((system.size, len(pivots)))
        units[system.points.own(pivots)] = 1
        found = system.on(operator).of_many(units)
    return system.wide(found)


def _pivots(system: System, rng: np.random.Generator, weights: Array, count: int) -> np.ndarray:
    """Drawn in proportion to `weights`. All batches share them."""
    summed = weights.reshape(math.prod(weights.shape[:-1]), system.size).sum(0)
    return system.points.drawn(system.place.to_host(summed), rng.random(count))


def _is_nearly_diagonal(points: Points, before: Array, after: Array, at: Callable[[Array], Array]) -> bool:
    """Whether a few pivots took little but their own entries. A factor then costs more than it saves."""
    own, whole = float(at(before).sum()), float(points.total(before.sum()))
    return own < whole / 4 and whole - float(points.total(after.sum())) < _NEARLY_OWN * own


def _factorised(
    system: System, operator: Operator, units: Array, diagonal: Array, shift: Array, rank: int
) -> tuple[list[Array], Array]:
    """A randomly pivoted Cholesky factor of `operator` in the `units` of each row, and the diagonal it leaves."""
    xp, points, rng, used = system.xp, system.points, np.random.default_rng(0), 0
    panels: list[Array] = []
    largest = points.largest(diagonal, -1)[..., None]
    noise = _NOISE * system.eps * largest
    left, scale = diagonal, xp.maximum(shift, noise).clip(min=1e-300)
    excess = float(points.total((left / scale).sum(-1)).max())
    while used < rank and excess > _GOOD_ENOUGH:
        pivots = _pivots(system, rng, left / scale, min(_BLOCK, rank - used))
        at, rows = points.picker(pivots), _columns(system, operator, pivots).swapaxes(-1, -2)
        rows = rows / at(units)[..., None] / units[..., None, :]
        for known in panels:
            rows = rows - adjoint(at(known)) @ known
        if not system.is_finite(rows):
            break
        # In place of a Cholesky factor of the pivots, since some of them may add nothing to the others.
        values, rotation = xp.linalg.eigh(at(rows).swapaxes(-1, -2))
        counts = values > noise
        kept = int(counts.sum(-1).max())
        rotation = rotation * xp.where(counts, xp.where(counts, values, 1.0) ** -0.5, 0.0)[..., None, :]
        rows = rotation[..., len(pivots) - kept :].swapaxes(-1, -2) @ rows
        remaining = left - (rows.conj() * rows).real.sum(-2)
        # Otherwise the matrix is indefinite, and its factor would only mislead.
        if not kept or not points.all(~(remaining < -1e-2 * largest)):
            break
        if not used and _is_nearly_diagonal(points, left / scale, remaining / scale, at):
            break
        has_room = panels and panels[-1].shape[-2] + kept <= _PANEL
        panels.append(xp.concatenate([panels.pop(), rows], -2) if has_room else rows)
        used, left = used + kept, remaining.clip(min=0)
        before, excess = excess, float(points.total((left / scale).sum(-1)).max())
        if excess > (1 - _LEAST_GAIN) * before:
            break
    return panels, left


def cholesky(system: System, rank: int | None) -> Preconditioner | None:
    """None for an operator whose diagonal is not at hand."""
    xp, points, parts = system.xp, system.points, list(system.operator.summands())
    diagonals: list[Array] = [part.own_diagonal(system.device) for part in parts]
    if any(each is None for each in diagonals):
        return None
    zero = system.zeros((*system.batch, system.size), FLOAT64)
    shift: Array
    diagonal: Array
    shift, diagonal = (
        sum((each.real for part, each in zip(parts, diagonals, strict=True) if part.is_diagonal == kind), zero)
        for kind in (True, False)
    )
    total = shift + diagonal
    if not (system.is_finite(total) and points.all(total > 0)):
        return Preconditioner()
    rank = min(largest_rank(system, False) if rank is None else rank, points.count)
    if not (rank and points.all(diagonal >= 0)) or points.all(diagonal == 0):
        return _Cholesky(system, total**0.5, [])
    # With a unit diagonal, one level of noise holds for all rows.
    units, diagonal, shift = total**0.5, diagonal / total, shift / total
    operator = Sum([part for part in parts if not part.is_diagonal])
    panels, left = _factorised(system, operator, units, diagonal, shift, rank)
    # What the factor leaves is spread like the diagonal. The floor keeps the inverse clear of rounding.
    trace = points.total(diagonal.sum(-1))[..., None]
    spread = points.total(left.sum(-1))[..., None] / trace.clip(min=1e-300) * diagonal
    roots = xp.maximum(shift.clip(min=0) + spread, _NOISE * (2.0**-52 * trace).clip(min=system.eps)) ** 0.5
    for panel in panels:
        panel /= roots[..., None, :]  # noqa: PLW2901
    return _Cholesky(system, roots * units, panels)
