"""The kernels of a density estimate, and their integrals."""

import math
from typing import Any, Final

import kernfold as kf
from kernfold.ops._arrays import Array, namespace

KERNELS: Final = ("gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine")


def log_sums(kernel: str, d2: kf.LazyArray, h: Any, weights: kf.LazyArray | None) -> Array:
    """For each row, the logarithm of the weighted sum of a kernel that is 1 at distance 0."""
    if kernel == "gaussian":
        return (-d2 / (2 * h * h)).logsumexp(axis=-1, weights=weights)
    if kernel == "exponential":
        return (-d2.sqrt() / h).logsumexp(axis=-1, weights=weights)
    reach = d2.sqrt() / h if kernel in ("linear", "cosine") else d2 / (h * h)
    if kernel == "tophat":
        # Unlike a plain 1, this lets a NaN through.
        inside = kf.maximum(reach, 1)
    else:
        # Near the edge, a sine stays accurate and positive where the cosine would not.
        inside = (math.pi / 2 * (1 - reach)).sin() if kernel == "cosine" else 1 - reach
    terms = kf.where(reach >= 1, 0, inside)
    return log((terms if weights is None else terms * weights).sum(axis=-1))


def log(values: Array) -> Array:
    """At 0 it is -inf, with the derivative 0, so that a point out of reach does not spoil the others' gradients."""
    xp, is_zero = namespace(values), values == 0
    return xp.where(is_zero, -math.inf, xp.log(xp.where(is_zero, 1, values)))


def log_integral(kernel: str, d: int) -> float:
    """Over all of `d` dimensions, at bandwidth 1."""
    if kernel == "gaussian":
        return d / 2 * math.log(2 * math.pi)
    ball = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)
    if kernel == "exponential":
        return ball + math.lgamma(d + 1)
    means = {"tophat": 1.0, "epanechnikov": 2 / (d + 2), "linear": 1 / (d + 1), "cosine": _mean_cosine(d)}
    return ball + math.log(means[kernel])


def _mean_cosine(d: int) -> float:
    """Over the unit ball, by the series of sin(pi / 2 * (1 - r)). The closed form cancels in high dimension."""
    total, term = 0.0, math.pi / 2 / (d + 1)
    for n in range(2, 26, 2):
        total += term
        term *= -((math.pi / 2) ** 2) / ((d + n) * (d + n + 1))
    return total
