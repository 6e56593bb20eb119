"""Check a function against its manual. `put` makes an input, of any framework and device, from a NumPy array."""

import itertools

import numpy as np
import pytest
import references

import kernfold as kf
from kernfold.formula.ops.record import REALS
from kernfold.lazy.catalogue import FUNCTIONS

ON_FLOATS = [name for name in FUNCTIONS if not name.startswith("bitwise")]
CASES = [(name, ()) for name in ON_FLOATS if name != "matern"] + [("matern", (nu,)) for nu in (0.5, 1.5, 2.5)]
every_function = pytest.mark.parametrize(
    ("name", "options"), CASES, ids=["-".join([name, *map(str, options)]) for name, options in CASES]
)
every_precision = pytest.mark.parametrize("precision", [np.float32, np.float64])
# Either zero is a right answer to these when their arguments are zeros.
EITHER_ZERO = {"maximum", "minimum", "clip", "relu"}


def _fetched(array):
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def computed(name, args, options, put):
    """The function's values from dense output, which has exact arithmetic, and from a sum, which has the fast one."""
    first, *others = map(put, args)
    ones = kf.cols(put(np.ones(2, args[0].dtype)))
    lazy = getattr(kf, name)(kf.rows(first) * ones, *map(kf.rows, others), *options)
    exact = _fetched(lazy.dense()[:, 0])
    if exact.dtype == bool:
        return {False: exact}
    return {False: exact, True: _fetched(kf.where(kf.col_index(2) == 0, lazy, 0).sum(1))}


def check_bound(name, args, options, put):
    """Returns the largest share of the bound that is used."""
    manual, info = FUNCTIONS[name].manual, np.finfo(args[0].dtype)
    if not manual.ulps:
        want = references.dense(manual)(*args)
        for got in computed(name, args, options, put).values():
            np.testing.assert_array_equal(got, want, strict=True)
        return 0
    nearest, excess = references.truth(manual, args, options)
    used = 0
    for in_sum, got in computed(name, args, options, put).items():
        # An overflow counts as the float after the largest.
        finite_got, finite_nearest = (np.clip(values, -info.max, info.max) for values in (got, nearest))
        steps = (finite_got - finite_nearest) / references.ulp(nearest) + np.sign(got) * np.isinf(got)
        error = np.abs(steps - np.where(np.isinf(nearest), np.sign(nearest), excess))
        error[(got == 0) & (np.abs(nearest) < manual.flushed * info.tiny)] = 0
        share = error / references.allowed_ulps(manual, nearest, args, options, in_sum)
        at = np.argmax(share)
        assert share[at] <= 1.001, f"{name}{[arg[at] for arg in args]} = {got[at]!r} is {error[at]:.2f} ulps off"
        used = max(used, share[at])
    return used


def sweep(name, options, precision, put, count):
    manual = FUNCTIONS[name].manual
    if manual.ulps and not references.has_wider_type(manual, precision):
        count //= 20
    rng = np.random.default_rng(0)
    domain = manual.domain or [REALS] * len(manual.parameters)
    return check_bound(name, [references.sample(each, precision, count, rng) for each in domain], options, put)


def check_special_values(name, options, precision, put, count):
    manual, info = FUNCTIONS[name].manual, np.finfo(precision)
    sizes = [0.0, info.smallest_subnormal, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 1e30, info.max, np.inf]
    values = [*sizes, *(-size for size in sizes), np.nan]
    if name == "matern":
        # The GPU's sums take this for 0.
        values.remove(-info.smallest_subnormal)
    rows = itertools.product(values, repeat=len(manual.parameters) - len(options))
    # As many as the sweep has, so that its kernels serve.
    args = [np.resize(np.array(column, precision), count) for column in zip(*rows, strict=True)]
    want = references.dense(manual)(*args, *options)
    if name == "matern":
        want[args[0] == np.inf] = 0
    elif name == "lgamma":
        # SciPy departs from C at -inf and for subnormal numbers.
        want[args[0] == -np.inf] = np.inf
        want = np.where(np.abs(args[0]) < info.tiny, -np.log(np.abs(args[0])), want)
    elif name == "sinc":
        want[np.isfinite(args[0]) & (np.abs(args[0]) >= 1) & (args[0] % 1 == 0)] = 0
    for in_sum, got in computed(name, args, options, put).items():
        assert got.dtype == want.dtype
        if got.dtype == bool:
            np.testing.assert_array_equal(got, want)
            continue
        np.testing.assert_allclose(got, want, rtol=50 * info.eps if manual.ulps else 0, atol=info.tiny)
        if not in_sum and name not in {*EITHER_ZERO, "sinc"}:
            zeros = (got == 0) & (want == 0)
            np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))
