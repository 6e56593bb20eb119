"""Every reduction over all pairs, on shapes that choose different schedules."""

import math

import numpy as np
import pytest

import kernfold as kf

from .dense import assert_close, assert_smallest, clouds, dense_sqdist, lazy_sqdist, logsumexp, random, softmax

SHAPES = {"ragged": (67, 301), "few rows": (3, 40_000), "one pair": (1, 1)}
# On lazy scores and on dense ones, with a vector for each column.
REDUCTIONS = {
    "product": (lambda s, v: s.exp() @ v, lambda s, v: np.exp(s) @ v),
    "compensated sum": (lambda s, v: s.sum(1, compensated=True), lambda s, v: s.sum(1)),
    "mean of the rows": (lambda s, v: s.mean(0),) * 2,
    "prod": (lambda s, v: (1 + s[:, :50] / 50).prod(1),) * 2,
    "any": (lambda s, v: (s > -0.01).any(1),) * 2,
    "all": (lambda s, v: (s > -4).all(1),) * 2,
    "min": (lambda s, v: s.min(1),) * 2,
    "max of all": (lambda s, v: s.max(),) * 2,
    "argmin": (lambda s, v: s.argmin(1),) * 2,
    "argmax": (lambda s, v: s.argmax(1),) * 2,
    "norm": (lambda s, v: np.linalg.norm(s, axis=1),) * 2,
    "logsumexp": (lambda s, v: (40 * s).logsumexp(1), lambda s, v: logsumexp(40 * s, 1)),
    "weighted logsumexp": (
        lambda s, v: s.logsumexp(1, weights=v[:, 0]),
        lambda s, v: np.log(np.exp(s) @ v[:, 0]),
    ),
    "softmax": (lambda s, v: s.softmax(1) @ v, lambda s, v: softmax(s, 1) @ v),
    "dense": (lambda s, v: s.dense(), lambda s, v: s),
    "diagonal": (lambda s, v: s.diagonal(),) * 2,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_each_reduction(name, shape, precision):
    (x, y), (lazy, dense) = clouds(*SHAPES[shape], dtype=precision), REDUCTIONS[name]
    got = lazy(-2 * lazy_sqdist(x, y), y)
    assert got.dtype in (precision, bool, np.int64)
    assert_close(got, dense(-2 * dense_sqdist(x, y), y))


def test_all_reductions_in_one_pass(precision):
    x, y = clouds(67, 301, dtype=precision)
    names, d2 = ["sum", "mean", "min", "max", "argmin", "argmax"], dense_sqdist(x, y)
    *got, last = lazy_sqdist(x, y).reduce([*names, "logsumexp"], axis=1)
    for name, values in zip(names, got, strict=True):
        assert_close(values, getattr(d2, name)(1))
    assert_close(last, logsumexp(d2, 1))


@pytest.mark.parametrize(("k", "shape"), [(3, "ragged"), (40, "ragged"), (130, "ragged"), (5, "few rows")])
def test_each_form_of_list(k, shape, precision):
    x, y = clouds(*SHAPES[shape], dtype=precision)
    assert_smallest(lazy_sqdist(x, y).kmin(k, 1), dense_sqdist(x, y))


def test_ties_go_to_the_lowest_index(precision):
    y = np.round(5 * random(200)).astype(precision)
    lazy, dense = abs(kf.rows(y[:9]) - kf.cols(y)), abs(y[:9, None] - y)
    assert_close(lazy.argmin(1), dense.argmin(1))
    assert_close(lazy.kmax(6, 1)[1], np.argsort(-dense, kind="stable")[:, :6])


@pytest.mark.parametrize("k", [3, 40, 130])
def test_nan_comes_last_whatever_its_sign(k):
    """x86 makes a NaN with the sign bit set, and Arm without."""
    x, y = np.array([np.inf, 0.5, -np.inf], np.float32), random(130, dtype=np.float32)
    y[[0, 1, 50]] = np.inf, -np.nan, np.nan
    with np.errstate(invalid="ignore"):
        dense = x[:, None] - y
    values, indices = (kf.rows(x) - kf.cols(y)).kmin(k, 1)
    assert_close(values, np.sort(dense)[:, :k])
    assert_close(indices, np.argsort(dense, kind="stable")[:, :k])


def test_special_values_and_empty_axes(precision):
    x, y = np.array([0, np.nan, -np.inf, np.inf], precision), random(50, dtype=precision)
    lazy, dense = kf.rows(x) + kf.cols(y), x[:, None].astype(np.float64) + y
    with np.errstate(invalid="ignore"):
        want = [dense.sum(1), dense.min(1), dense.argmax(1), logsumexp(dense, 1)]
    for got, values in zip(lazy.reduce(["sum", "min", "argmax", "logsumexp"], axis=1), want, strict=True):
        assert_close(got, values)
    assert lazy[:, :0].sum(1).tolist() == [0] * 4 and lazy[:0].sum(1).shape == (0,)


def test_batches_broadcast(precision):
    x, y = random(2, 1, 33, 3, dtype=precision), random(3, 45, 3, seed=1, dtype=precision)
    assert_close((-lazy_sqdist(x, y)).softmax(-1) @ y, softmax(-dense_sqdist(x, y), -1) @ y)


def test_a_long_sum_keeps_its_digits(precision):
    terms = np.full(10**6, 0.1, precision)
    got = (kf.rows(np.ones(2, precision)) * kf.cols(terms)).sum(1)
    assert abs(got / math.fsum(terms.tolist()) - 1).max() <= 16 * np.finfo(precision).eps


def test_points_far_from_the_origin_keep_the_contract():
    x, y = ((each + 1e4).astype(np.float32) for each in clouds(70, 900))
    t = -dense_sqdist(x, y) / 0.02
    allowed = 16 * np.finfo(np.float32).eps * (np.exp(t) * (1 - t)).sum(1)
    assert (abs((-lazy_sqdist(x, y) / 0.02).exp().sum(1) - np.exp(t).sum(1)) <= allowed).all()


def test_any_layout_of_memory(tmp_path):
    x, y = clouds(40, 50)
    np.save(tmp_path / "x.npy", x)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for same in (np.asfortranarray(x), np.repeat(x, 2, 0)[::2], x.astype(">f8"), unaligned, mapped):
        assert_close(lazy_sqdist(same, y).sum(1), dense_sqdist(x, y).sum(1))


def test_a_prepared_reduction():
    density = kf.prepare(lambda x, y, scale: (-lazy_sqdist(x, y) * scale).exp(), "sum", axis=1)
    x, y = clouds(40, 50)
    for scale in (0.5, 7):
        assert_close(density(x, y, scale), np.exp(-dense_sqdist(x, y) * scale).sum(1))


@pytest.mark.full
def test_indices_beyond_32_bits():
    n = 2**31 + 100
    flags = np.zeros(n, bool)
    flags[n - 7] = True
    assert (kf.rows(np.ones(2, np.float32)) * kf.cols(flags)).argmax(1).tolist() == [n - 7] * 2
