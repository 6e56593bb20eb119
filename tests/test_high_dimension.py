"""The accuracy contract on points with many features, where expanding a squared distance would break it."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from support import assert_close, assert_within_contract, dense_sqdist, exact, lazy_sqdist, random

EPS = torch.finfo(torch.float32).eps
ROWS, COLS = 320, 900


def _digits():
    images = torch.from_numpy(load_digits().data)
    return images[:ROWS], images[-COLS:]


def _near_duplicates():
    centres = 1000 * torch.eye(100)[torch.arange(COLS) % 5] + random(100)
    return centres[:ROWS] + 1e-3 * random(ROWS, 100, seed=1), centres + 1e-3 * random(COLS, 100, seed=2)


def _scaled(scale):
    return scale * random(ROWS, 200, seed=1), scale * random(COLS, 200, seed=2)


# The points, and a bandwidth at which some neighbours count.
CASES = {
    "digits": (_digits, 16),
    "digits far from the origin": (lambda: [each + 10_000 for each in _digits()], 16),
    "against itself": (lambda: [random(ROWS, 130)] * 2, 1),
    "near-duplicates in far clusters": (_near_duplicates, 2.0**-9),
    "tiny": (lambda: _scaled(1e-15), 2.0**-49),
    "huge": (lambda: _scaled(1e15), 2.0**51),
}


@pytest.fixture(params=["register blocks", "tensor cores"])
def wide_device(request, launches):
    cores = request.getfixturevalue("cores") if request.param == "tensor cores" else None
    yield cores.device if cores else "cpu"
    assert cores.launches if cores else launches[0].plan.schedule.registers


@pytest.fixture(params=CASES)
def case(request, wide_device):
    points, bandwidth = CASES[request.param]
    return *(each.to(wide_device, torch.float32).requires_grad_() for each in points()), bandwidth


def test_gaussian_product_and_its_gradients(case):
    x, y, s = case
    b = (random(len(y), 9, dtype=torch.float32, device=x.device) - 0.5).requires_grad_()
    got = (-lazy_sqdist(x, y) / (2 * s**2)).exp() @ b
    got[:, 0].sum().backward()
    with torch.no_grad():
        t = (-dense_sqdist(x, y) / (2 * s**2))[..., None]
        assert_within_contract(got, t.exp() * exact(b), t.abs())
        assert_within_contract(b.grad[:, :1], t.exp(), t.abs(), axis=0)
        pull = t.exp() * exact(b)[:, :1] * (exact(y) - exact(x)[:, None]) / s**2
        assert_within_contract(x.grad, pull, t.abs())
        assert_within_contract(y.grad, -pull, t.abs(), axis=0)


@torch.no_grad()
def test_a_root_near_0_and_a_softmax(case):
    x, y, s = case
    v = random(len(y), 9, dtype=torch.float32, device=x.device) - 0.5
    lazy, t = -lazy_sqdist(x, y).sqrt() / s, -dense_sqdist(x, y).sqrt() / s
    assert_within_contract(lazy.exp().sum(1), t.exp(), t.abs())
    assert_within_contract(lazy.softmax(1) @ v, t.softmax(1)[..., None] * exact(v), t.abs()[..., None])
    want = t.logsumexp(1)
    assert ((exact(lazy.logsumexp(1)) - want).abs() <= EPS * (16 * (1 + want.abs()) + 4 * t.amax(1).abs())).all()


@torch.no_grad()
def test_neighbours_are_the_true_ones(case):
    x, y, _ = case
    values, indices = lazy_sqdist(x, y).kmin(10, axis=1)
    dense = dense_sqdist(x, y)
    want = dense.sort(dim=1, stable=True)
    for found in (exact(values), dense.gather(1, indices.cpu())):
        assert ((found - want.values[:, :10]).abs() <= 4 * EPS * want.values[:, :10]).all()
    # Wherever float32 can tell the neighbours apart, they are the same.
    gaps = np.diff(want.values[:, :11]) / want.values[:, 1:11].numpy()
    is_clear = torch.from_numpy((gaps > 8 * EPS).all(1))
    assert is_clear.float().mean() > 0.8
    assert_close(indices.cpu()[is_clear], want.indices[is_clear, :10])
