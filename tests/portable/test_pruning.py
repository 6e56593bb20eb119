"""Calls that skip most of their pairs still give the dense result."""

import numpy as np
import pytest

import kernfold as kf

from .dense import assert_close, assert_smallest, clouds, dense_sqdist, lazy_sqdist, logsumexp, softmax
from .recording import visited_shares

SAMPLE = slice(None, None, 97)
REDUCTIONS = {
    "product": (lambda s, v: s.exp() @ v, lambda s, v: np.exp(s) @ v),
    "logsumexp": (lambda s, v: s.logsumexp(1), lambda s, v: logsumexp(s, 1)),
    "softmax": (lambda s, v: s.softmax(1) @ v, lambda s, v: softmax(s, 1) @ v),
    "argmax": (lambda s, v: s.argmax(1),) * 2,
}


@pytest.fixture
def shares(monkeypatch):
    return visited_shares(monkeypatch)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_narrow_kernel(name, precision, shares):
    (x, y), (lazy, dense) = clouds(3000, 4000, 2, precision), REDUCTIONS[name]
    with kf.pruning(True):
        got = lazy(-lazy_sqdist(x, y) * 4096, y)
    assert len(shares) == 1 and shares[0] < 0.3
    assert_close(got[SAMPLE], dense(-dense_sqdist(x[SAMPLE], y) * 4096, y))


def test_a_large_search_prunes_unasked(shares):
    x, y = clouds(20_000, 20_000, dtype=np.float32)
    values, indices = lazy_sqdist(x, y).kmin(5, 1)
    assert len(shares) == 1 and shares[0] < 0.1
    assert_smallest((values[SAMPLE], indices[SAMPLE]), dense_sqdist(x[SAMPLE], y))


def test_points_that_no_integer_can_place(precision, shares):
    """Out of range, x86 converts a float to the lowest integer and Arm to the nearest."""
    x, y = clouds(3000, 4000, 2, precision)
    x[[0, 97, 194], 0], y[[5, 6, 7], 1] = [np.nan, np.inf, -1e15], [-np.inf, 1e15, np.inf]
    with kf.pruning(True):
        got = (-lazy_sqdist(x, y) * 4096).exp().sum(1)
    assert len(shares) == 1 and shares[0] < 0.5
    assert_close(got[SAMPLE], np.exp(-dense_sqdist(x[SAMPLE], y) * 4096).sum(1))
