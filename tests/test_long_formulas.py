"""Building, rearranging and freeing a formula takes time linear in its operations, and no recursion."""

import numpy as np
import pytest
from support import assert_close, run_python

import kernfold as kf
from kernfold.lazy import calls, translate

X = np.linspace(0.1, 0.9, 6)
ROUNDS = {
    "shared": (30, lambda t, x: t * t + t),
    "chain": (2000, lambda t, x: t * 0.999 + x),
    "transposed": (2000, lambda t, x: t.T + x),
    "sliced": (2000, lambda t, x: t[::-1] + x),
    "shared and transposed": (30, lambda t, x: (t + t.T[:, ::-1]) / 2),
    "complex": (2000, lambda t, x: t.conj() + x),
}


@pytest.mark.parametrize("name", ROUNDS)
def test_many_rounds(name, device, monkeypatch):
    rounds, step = ROUNDS[name]
    visits = []

    def counted(function):
        return lambda *args: visits.append(None) or function(*args)

    monkeypatch.setattr(translate, "lower", counted(translate.lower))
    monkeypatch.setattr(calls, "_rebuilt", counted(calls._rebuilt))
    x_i = kf.rows(X)
    y = X * (1 + 2j) if name == "complex" else X
    lazy, dense = -x_i * kf.cols(y), -X[:, None] * y
    for _ in range(rounds):
        lazy, dense = step(lazy, x_i), step(dense, X[:, None])
    assert_close(lazy.T[1:].sum(1, device=device), dense.T[1:].sum(1), 1e-10)
    assert rounds < len(visits) < 100 * rounds


def test_a_deep_derivative(device):
    x_i = kf.rows(X)
    t = x_i * kf.cols(X)
    for _ in range(2000):
        t = t + x_i
    assert_close(kf.grad(t, x_i).sum(1, device=device), np.full(6, (X + 2000).sum()))


def test_nested_softmaxes_need_no_recursion():
    run_python("""
        import sys, numpy as np, scipy.special, kernfold as kf
        x = np.linspace(0, 1, 4)
        lazy, dense = kf.rows(x) * kf.cols(x), x[:, None] * x
        for round in range(24):
            lazy, dense = (lazy * 4).softmax(round % 2), scipy.special.softmax(dense * 4, round % 2)
        kf.rows(x).sum(0)
        sys.setrecursionlimit(60)
        np.testing.assert_allclose(lazy.sum(0), dense.sum(0))
    """)


def test_a_very_deep_formula_is_freed_copied_and_promoted():
    run_python("""
        import copy, pickle, torch, kernfold as kf
        t, total = kf.row_index(3) / 2, kf.cols(torch.ones(3))
        for _ in range(20_000):
            t = t.T + 1.0
            total = total + t
        assert total.dtype == torch.float32
        assert pickle.loads(pickle.dumps(total)).shape == copy.deepcopy(total).shape == (3, 3)
        del t, total
    """)
