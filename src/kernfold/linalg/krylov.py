"""Conjugate gradients and MINRES as endless streams of steps from 0. Each column runs its own recurrence."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernfold.lazy.linear import Array
from kernfold.linalg.system import System

Inverse = Callable[[Array], Array]


class Step(NamedTuple):
    """The iterate grows by `change`, whose product with the matrix is `image`."""

    change: Array
    image: Array
    # For conjugate gradients: which columns met a direction that is not positive, and the Lanczos coefficients.
    is_indefinite: Array | None = None
    length: Array | None = None
    turn: Array | None = None


def _ratio(system: System, top: Array, bottom: Array) -> Array:
    """0 for a column that has run out. NaN stays."""
    return system.xp.where(bottom == 0, 0.0, top / system.xp.where(bottom == 0, 1.0, bottom))


def conjugate_gradients(system: System, inverse: Inverse, residual: Array) -> Iterator[Step]:
    direction = system.cast(inverse(residual))
    energy = system.dot(residual, direction)
    while True:
        image = system(direction)
        curvature = system.dot(direction, image)
        is_indefinite = ((curvature <= 0) | (energy < 0)) & (energy != 0)
        length = system.xp.where(is_indefinite, 0.0, _ratio(system, energy, curvature))
        change, image = length * direction, length * image
        residual = residual - image
        eased = system.cast(inverse(residual))
        before, energy = energy, system.dot(residual, eased)
        turn = _ratio(system, energy, before)
        yield Step(change, image, is_indefinite, length, turn)
        direction = eased + turn * direction


def _length(system: System, vector: Array, eased: Array) -> Array:
    """In the preconditioner's norm. Its square may be out of range in single precision."""
    return system.cast(abs(system.dot(system.wide(vector), system.wide(eased))) ** 0.5).real


def minres(system: System, inverse: Inverse, residual: Array) -> Iterator[Step]:
    """Lanczos vectors, and a QR factorisation of their tridiagonal matrix by rotations (Paige and Saunders)."""
    eased = system.cast(inverse(residual))
    beta = left = _length(system, residual, eased)
    zero, current = beta * 0, residual
    previous, coupling = residual * 0, zero
    # The last two rotations as cosine and sine, directions, and their images.
    older, old = (zero + 1, zero), (zero + 1, zero)
    directions, images = (previous, previous), (previous, previous)
    while True:
        scale = _ratio(system, zero + 1, beta)
        vector, current = eased * scale, current * scale
        image = system(vector)
        following = image - coupling * previous
        alpha = system.dot(vector, following)
        previous, current = current, following - alpha * current
        eased = system.cast(inverse(current))
        beta = _length(system, current, eased)
        far, rotated = older[1] * coupling, older[0] * coupling
        near, pivot = old[0] * rotated + old[1] * alpha, old[0] * alpha - old[1] * rotated
        reciprocal = _ratio(system, zero + 1, system.xp.hypot(pivot, beta))
        older, old, coupling = old, (pivot * reciprocal, beta * reciprocal), beta
        directions, images = (
            (last, (new - far * first - near * last) * reciprocal)
            for new, (first, last) in ((vector, directions), (image, images))
        )
        length, left = old[0] * left, -old[1] * left
        yield Step(length * directions[1], length * images[1])
