"""Wide values, matrices and long formulas: the kernels with register blocks, subroutines and large stack frames."""

import numpy as np
import pytest

import kernfold as kf
from kernfold.backends.cpu import jit
from kernfold.backends.cpu.target import host_target

from .dense import assert_close, assert_smallest, clouds, dense_sqdist, lazy_sqdist, random, softmax
from .frames import assert_probes_each_page, spilling


@pytest.mark.parametrize("width", [17, 64, 200])
def test_wide_points_and_values(width, precision):
    x, y = clouds(300, 150, width, precision)
    scores = -dense_sqdist(x, y) / width
    assert_close((-lazy_sqdist(x, y) / width).softmax(1) @ y, softmax(scores, 1) @ y)


def test_wide_neighbours(precision):
    x, y = clouds(300, 150, 100, precision)
    assert_smallest(abs(kf.rows(x) - kf.cols(y)).sum(-1).kmin(5, 1), abs(x[:, None].astype(np.float64) - y).sum(-1))


def test_a_matrix_for_each_pair(precision):
    roots, x = random(20, 4, 4, dtype=precision), random(20, 4, seed=1, dtype=precision)
    S = roots @ roots.mT + np.eye(4, dtype=precision)
    lazy, d = kf.rows(S, axis=-3) + kf.cols(S, axis=-3), kf.rows(x) - kf.cols(x)
    dense, e = S.astype(np.float64)[:, None] + S, x.astype(np.float64)[:, None] - x
    want = (e * np.linalg.solve(dense, e[..., None])[..., 0]).sum(-1) + np.log(np.linalg.det(dense))
    assert_close(((d * kf.solve(lazy, d)).sum(-1) + kf.logdet(lazy)).sum(1), want.sum(1))


def test_symbolic_derivatives(precision):
    x, y = clouds(30, 40, dtype=precision)
    x_i, d2 = kf.rows(x), dense_sqdist(x, y)
    gauss = (-((x_i - kf.cols(y)) ** 2).sum(-1) / 2).exp()
    assert_close(kf.grad(gauss, x_i).sum(1), (np.exp(-d2 / 2)[..., None] * (y - x[:, None].astype(np.float64))).sum(1))
    assert_close(kf.laplacian(gauss, x_i).sum(1), ((d2 - 3) * np.exp(-d2 / 2)).sum(1))


def test_a_chain_that_is_cut_into_segments_and_calls_subroutines():
    x, y = random(9), random(11, seed=1)
    lazy, dense = kf.rows(x) * kf.cols(y), x[:, None] * y
    for _ in range(300):
        lazy, dense = (lazy.tanh() + kf.cols(y)) * 0.75, (np.tanh(dense) + y) * 0.75
    assert_close(lazy.sum(1), dense.sum(1))


def test_a_stack_frame_of_several_pages():
    lazy, dense = spilling()
    source = kf.explain(lazy, axis=1, source=True)
    assert_probes_each_page(jit.assembly(source[source.index("target triple") :], host_target()))
    assert_close(lazy.sum(1), dense.sum(1), slack=10)
