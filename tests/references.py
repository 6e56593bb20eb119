"""True values of the elementwise functions, from NumPy, SciPy and mpmath, and arguments that cover their domains."""

import functools

import mpmath
import numpy as np
import scipy.special

from kernfold.formula.ops import Bound


def _matern(d2, nu, exp=np.exp, sqrt=np.sqrt):
    s = sqrt(2 * nu * d2.dtype.type(1) if hasattr(d2, "dtype") else 2 * nu) * sqrt(d2)
    return {0.5: exp(-s), 1.5: exp(-s) + s * exp(-s), 2.5: exp(-s) + s * exp(-s) + s * exp(-s) * s / 3}[nu]


_NOT_IN_NUMPY = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.logaddexp(x, 0),
    "matern": _matern,
}


def dense(manual):
    """The function as dense code has it."""
    if not manual.reference:
        return _NOT_IN_NUMPY[manual.name]
    return getattr(np, manual.reference, None) or getattr(scipy.special, manual.reference)


def _lgamma(x):
    return mpmath.inf if x <= 0 and x == int(x) else mpmath.loggamma(x).real


_IN_MPMATH = {
    "add": mpmath.fadd,
    "subtract": mpmath.fsub,
    "multiply": mpmath.fmul,
    "divide": mpmath.fdiv,
    "pow": mpmath.power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "erfc": lambda x: mpmath.erfc(min(x, 100)),
    "lgamma": _lgamma,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "softplus": lambda x: max(x, 0) + mpmath.log1p(mpmath.exp(-abs(x))),
    "logaddexp": lambda x, y: max(x, y) + mpmath.log1p(mpmath.exp(-abs(x - y))),
    "xlogy": lambda x, y: x * mpmath.log(y),
    "sinc": mpmath.sincpi,
    "matern": functools.partial(_matern, exp=mpmath.exp, sqrt=mpmath.sqrt),
}
# Dense code rounds pi x, and SciPy computes these in float64 at most.
_NEVER_WIDE = {"sinc"}
_AT_MOST_FLOAT64 = {"erf", "erfc", "lgamma", "xlogy"}


def has_wider_type(manual, precision):
    if manual.name in _NEVER_WIDE:
        return False
    return precision == np.float32 or (np.finfo(np.longdouble).eps < 1e-18 and manual.name not in _AT_MOST_FLOAT64)


def truth(manual, args, options):
    """The nearest floats to the true values, and by how many of their ulps the true values exceed them."""
    precision = args[0].dtype.type
    if has_wider_type(manual, precision):
        wide = np.float64 if precision == np.float32 else np.longdouble
        true = dense(manual)(*(arg.astype(wide) for arg in args), *options)
        nearest = true.astype(precision)
        return nearest, ((true - nearest) / ulp(nearest)).astype(np.float64)
    function = _IN_MPMATH.get(manual.name) or getattr(mpmath, manual.name)
    with mpmath.workprec(100):
        true = [function(*(mpmath.mpf(float(x)) for x in row), *options) for row in zip(*args, strict=True)]
        nearest = np.array([float(value) for value in true]).astype(precision)
        excess = [(t - float(n)) / float(u) for t, n, u in zip(true, nearest, ulp(nearest), strict=True)]
        return nearest, np.array(excess, np.float64)


def ulp(values):
    return np.spacing(np.minimum(np.abs(values), np.nextafter(np.finfo(values.dtype).max, 0, dtype=values.dtype)))


def allowed_ulps(manual, nearest, args, options, in_sum):
    if in_sum and manual.ulps_in_sums:
        return manual.ulps_in_sums
    return manual.ulps.ulps(nearest, *args, *options) if isinstance(manual.ulps, Bound) else manual.ulps


def sample(interval, precision, count, rng):
    """Of every size, and dense where routines change method, cancel, underflow or overflow."""
    info, n = np.finfo(precision), count // 8

    def signed(values):
        return values * rng.choice([-1, 1], len(values))

    def offsets():
        return signed(2 ** rng.uniform(-info.nmant - 1, 0, n))

    limits = [np.log(info.max), np.log(2) + np.log(info.max), -np.log(info.tiny), np.sqrt(-np.log(info.tiny))]
    values = np.concatenate(
        [
            signed(2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1e-6, n)),
            signed(2 ** rng.uniform(-30, 30, n)),
            rng.uniform(-1, 1, n),
            rng.uniform(-4, 4, n),
            rng.uniform(-30, 30, n),
            signed(rng.uniform(0, 1.5 * np.log(info.max), n)),
            signed(rng.choice([0.5, 0.75, 1, 1, 2, 2.75, 7.75, info.maxexp, *limits], n)) * (1 + offsets()),
            signed(np.round(2 ** rng.uniform(0, 28, n))) * (np.pi / 2),
            # The floats nearest to a multiple of pi / 2.
            [16367173 * 2.0**72, 6381956970095103 * 2.0**797, float(info.max), float(info.smallest_subnormal)],
        ]
    ).astype(precision)
    values = values[np.isfinite(values) & (values != 0)]
    low, high = interval
    inside = values[(low < values) & (values < high)]
    return rng.permutation(np.resize(inside, count))
