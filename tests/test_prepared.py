"""kf.prepare: a formula that is built once gives what a fresh one gives."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_derivatives, clouds, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf


def weighted_gauss(x, y, b, scale):
    return (-lazy_sqdist(x, y) * scale).exp()[..., None] * kf.cols(b)


def test_each_call_reads_its_own_arrays_and_numbers(device, dtype):
    shapes = []
    product = kf.prepare(lambda *inputs: shapes.append(inputs[0].shape) or weighted_gauss(*inputs), "sum", 1)
    for seed, (rows, scale) in enumerate([(5, 0.5), (5, 0.0), (5, 3), (1, 1.0), (5, np.float32(2))]):
        x, y, b = (random(n, 3, seed=seed + n, dtype=dtype, device=device, grad=True) for n in (rows, 6, 6))
        want = (-dense_sqdist(x, y) * float(scale)).exp() @ exact(b)
        assert_same_derivatives(got := product(x, y, b, scale), want, [x, y, b], order=2)
        assert got.dtype == dtype
    assert shapes == [(5, 3), (1, 3)]


def test_an_array_that_was_given_twice_may_differ_later():
    nearest = kf.prepare(lazy_sqdist, ["min", "argmin", "kmin"], 0, k=2)
    x, y = clouds(5, 5)
    for inputs in ((x, x), (x, y), (x.numpy(), y.numpy())):
        least, place, (values, places) = nearest(*inputs)
        want = dense_sqdist(*map(torch.as_tensor, inputs)).sort(0)
        assert_close(least, want.values[0])
        assert_close(place, want.indices[0])
        assert_close(values, want.values[:2])
        assert_close(places, want.indices[:2])


def test_weights_pair_sets_complex_numbers_and_detached_inputs(device):
    (x, y), w = clouds(5, 6, device=device, grad=True), random(6, device=device, grad=True)
    d2, kept = dense_sqdist(x, y), torch.ones(5, 6).triu().tril(2)
    weighted = kf.prepare(lambda x, y, w: (lazy_sqdist(x, y), kf.cols(w, 0)), "logsumexp", 1)
    banded = kf.prepare(lambda x, y: lazy_sqdist(x, y).on(kf.pairs.band(0, 2)), "sum", 1)
    waves = kf.prepare(lambda x, y, z: (1j * lazy_sqdist(x, y)).exp() * kf.cols(z, 0), "sum", 1)
    stopped = kf.prepare(lambda x, y: (kf.rows(x).detach() * kf.rows(x) * kf.cols(y)).sum(-1), "sum", 1)
    for _ in range(2):
        assert_same_derivatives(weighted(x, y, w), (d2.exp() @ exact(w)).log(), [x, y, w])
        assert_same_derivatives(banded(x, y), (d2 * kept).sum(1), [x, y])
        assert_same_derivatives(waves(x, y, w * 2j), (1j * d2).exp() @ exact(w * 2j), [x, y, w])
        assert_same_derivatives(stopped(x, y), exact(x.detach() * x) @ exact(y).sum(0), [x, y])


def test_plain_operands_and_mixed_dtypes():
    def formula(x, y, scales, number):
        d2 = (((kf.rows(x) - kf.cols(y)) / scales) ** 2).sum(-1)
        return scales * kf.grad(d2, scales) * number[..., None]

    (x, y), scales = clouds(5, 6), random(3) + 1
    want = -2 * (((x.float()[:, None] - y) / scales) ** 2).sum(1) * 1e-50
    assert_close(kf.prepare(formula, "sum", 1)(x.float(), y, scales, 1e-50) / want, torch.ones(5, 3))


def test_it_keeps_no_input_alive():
    product = kf.prepare(weighted_gauss, "sum", 1)
    x, y = clouds(5, 6, grad=True)
    product(x, y, y, 0.5)
    held = [weakref.ref(x), weakref.ref(y)]
    del x, y
    gc.collect()
    assert [each() for each in held] == [None, None]


def test_threads_may_share_it():
    product, (x, y) = kf.prepare(weighted_gauss, "sum", 1), clouds(50, 60)
    with ThreadPoolExecutor(4) as pool:
        for scale, got in enumerate(pool.map(lambda scale: product(x + scale / 99, y, y, scale), range(40))):
            assert_close(got, (-dense_sqdist(x + scale / 99, y) * scale).exp() @ y)


X, Y = clouds(5, 6)


@pytest.mark.parametrize(
    ("function", "reduction", "inputs", "error", "message"),
    [
        (lambda x: lazy_sqdist(x, Y), "sum", [X], ValueError, r"shape \(6, 3\) that is not an input"),
        (lambda x, y: lazy_sqdist(x * 2, y), "sum", [X, Y], TypeError, "StandIn"),
        (lambda x: kf.rows(x) / np.std(x), "sum", [X.numpy()], TypeError, "cannot compute with an input"),
        (lambda x: kf.rows(x) / x[0, 0], "sum", [X.numpy()], TypeError, "cannot compute with an input"),
        (lambda x, s: kf.rows(x) / float(s), "sum", [X, X[0, 0]], TypeError, "cannot compute with an input"),
        (lambda x, y: lazy_sqdist(x, y)[:2], "sum", [X, Y], ValueError, "not an input as it was given"),
        (lambda x, w: lazy_sqdist(x, x) * w, "sum", [X, X @ X.T], ValueError, "a value for each pair"),
        (lambda x: X, "sum", [X], TypeError, "must return a lazy array, not a Tensor"),
        (lambda s: s, "sum", [1.0], TypeError, "needs an array"),
        (lazy_sqdist, "prod", [X, Y], ValueError, "any reduction but prod"),
        (lazy_sqdist, "sum", [X, "Y"], TypeError, "Input 1 .* real number, not a str"),
        (lambda x, s: kf.rows(x) * s, "sum", [X, 1j], TypeError, "Input 1 .* real number, not a complex"),
    ],
)
def test_bad_input(function, reduction, inputs, error, message):
    with pytest.raises(error, match=message):
        kf.prepare(function, reduction, 1)(*inputs)
