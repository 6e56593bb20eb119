"""Inputs, and the dense side of each comparison."""

import numpy as np

import kernfold as kf


def random(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).random(shape).astype(dtype)


def clouds(m, n, d=3, dtype=np.float64):
    return random(m, d, seed=1, dtype=dtype), random(n, d, seed=2, dtype=dtype)


def lazy_sqdist(x, y):
    return ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1)


def dense_sqdist(x, y):
    return ((x.astype(np.float64)[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def logsumexp(scores, axis):
    return np.logaddexp.reduce(scores, axis)


def softmax(scores, axis):
    return np.exp(scores - np.expand_dims(logsumexp(scores, axis), axis))


def assert_close(got, want, slack=1):
    assert isinstance(got, np.ndarray | np.generic) and got.shape == np.shape(want)
    if got.dtype.kind in "fc":
        tolerance = slack * {2: 2e-3, 4: 1e-5, 8: 1e-12}[got.real.itemsize]
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def assert_smallest(found, scores):
    """Of two scores that differ only by rounding, either may come first."""
    values, indices = found
    assert indices.dtype == np.int64 and np.diff(np.sort(indices)).all()
    assert_close(values, np.sort(scores)[..., : values.shape[-1]])
    assert_close(values, np.take_along_axis(scores, indices, -1))
