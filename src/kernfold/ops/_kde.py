"""Kernel density estimates."""

import math
from numbers import Real
from typing import Any

import kernfold as kf
from kernfold.ops._arguments import (
    batch_shape,
    broadcasts_to,
    check_choice,
    point_weights,
    reals,
    two_labels,
    two_sets,
)
from kernfold.ops._arrays import Array, beside, cast, namespace, peek, quietly
from kernfold.ops._clouds import Clouds, cloud_count, within_clouds
from kernfold.ops._kernels import KERNELS, log_integral, log_sums
from kernfold.ops._metrics import squared_distances


def kde(
    x: Array,
    y: Array,
    bandwidth: Any = "scott",
    kernel: str = "gaussian",
    *,
    weights: Array | None = None,
    batch_x: Array | None = None,
    batch_y: Array | None = None,
    batch_size: int | None = None,
) -> Array:
    """The log-density (..., M) at the points `x` (..., M, D), estimated from the samples `y` (..., N, D).

    `kernel` is "gaussian", "tophat", "epanechnikov", "exponential", "linear" or "cosine". `bandwidth` is a number, an
    array with one for each cloud, "scott" or "silverman"; these two rules scale with the samples' spread. `weights`
    (..., N) need not add up to 1. The result is differentiable in all arrays.

    With the labels `batch_x` (M,) and `batch_y` (N,), which count from 0, each cloud has a density of its own. While
    they are traced, `batch_size` must count the clouds.
    """
    check_choice(kernel, "kernel", KERNELS)
    x, y = two_sets(x, y)
    batch_x, batch_y = two_labels(batch_x, batch_y, x, y)
    count, batch = cloud_count(batch_size, batch_x, batch_y), batch_shape(x, y) or ()
    if batch_x is None and not y.shape[-2]:
        raise ValueError(f"A density needs samples, but y has the shape {tuple(y.shape)}.")
    xp, d, queries, samples = namespace(x), int(x.shape[-1]), Clouds(batch_x, count), Clouds(batch_y, count)
    w = xp.ones_like(y[..., 0]) if weights is None else point_weights(weights, y, batch, are_relative=True)
    total = samples.total(w)
    if batch_x is None and not batch and peek((total == 0).any()):
        raise ValueError("All weights of the samples are 0, so they have no density.")
    # A cloud without samples has the density 0.
    log_total = xp.log(xp.where(total == 0, 1, total))

    if isinstance(bandwidth, Real):
        h: Any = float(bandwidth)
        if isinstance(bandwidth, bool) or not 0 < h < math.inf:
            raise ValueError(f"The bandwidth must be positive and finite, not {bandwidth}.")
        log_scale = log_total + d * math.log(h)
    else:
        if isinstance(bandwidth, str):
            widths = _by_rule(bandwidth, y, w, total, samples)
        else:
            widths = _given(bandwidth, y, batch, None if batch_x is None else count)
        h, log_scale = kf.rows(queries.at_points(widths), axis=-1), log_total + d * xp.log(widths)

    d2 = within_clouds(squared_distances(x, y), batch_x, batch_y)
    sums = log_sums(kernel, d2, h, None if weights is None else kf.cols(w, axis=-1))
    densities = sums - queries.at_points(log_scale + log_integral(kernel, d))
    if batch_x is None or batch_size is None:
        return densities
    # Traced labels have not been checked.
    return xp.where(beside((batch_x >= 0) & (batch_x < count), x), densities, math.nan)


def _given(bandwidth: Any, y: Array, batch: tuple[int, ...], count: int | None) -> Array:
    """With a last axis for the clouds, like all that `Clouds` takes."""
    widths, xp = cast(beside(reals(bandwidth, "bandwidth"), y), y.dtype), namespace(y)
    shape = batch if count is None else (*batch, count)
    if not broadcasts_to(widths.shape, shape):
        raise ValueError(
            f"The bandwidth must be one number, or one for each cloud, of shape {shape}, not {tuple(widths.shape)}. "
            "For one along each axis, scale the points."
        )
    widths = _valid(widths, "The bandwidth must be positive and finite.")
    return widths[..., None] if count is None else xp.broadcast_to(widths, shape)


def _by_rule(rule: str, y: Array, w: Array, total: Array, samples: Clouds) -> Array:
    """As in SciPy, with the mean of the axes' variances in place of the covariance."""
    check_choice(rule, "A rule for the bandwidth", ("scott", "silverman"))
    xp, d, is_empty = namespace(y), y.shape[-1], total == 0
    with quietly(y):
        shares = w / samples.at_points(xp.where(is_empty, 1, total))
        effective = 1 / xp.where(is_empty, 0.5, samples.total(shares * shares))
        variance = xp.where(is_empty, 1, samples.variance(y, shares)) * effective / (effective - 1)
        factor = (effective if rule == "scott" else effective * ((d + 2) / 4)) ** (-1 / (d + 4))
        widths = factor * xp.sqrt(variance)
    refusal = f"The rule {rule!r} needs finite samples that do not all coincide or leave all weight to one."
    return _valid(widths, f"{refusal} Pass a bandwidth.")


def _valid(widths: Array, refusal: str) -> Array:
    """Where their values cannot be read at once, bad ones become NaN instead of an error."""
    is_valid = (widths > 0) & (widths < math.inf)
    if peek(is_valid.all()) is False:
        raise ValueError(refusal)
    return namespace(widths).where(is_valid, widths, math.nan)
