"""Lazy products and sums of matrices, against the same of dense ones."""

import pickle

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import aslinearoperator, svds
from support import assert_close, assert_same_derivatives, clouds, dense_gauss, exact, lazy_gauss, random

import kernfold as kf


class Dense:
    diag = torch.diag_embed

    @staticmethod
    def low_rank(left, right=None):
        return left @ (left if right is None else right).mH

    @staticmethod
    def block(grid):
        (a, b), (c, _) = grid
        a, b, c = (each.expand(2, -1, -1) for each in (a, b, c))
        return torch.cat([torch.cat([a, b], -1), torch.cat([c, c.new_zeros(2, c.shape[-2], b.shape[-1])], -1)], -2)


# K is (2, 30, 40), L is (40, 40), d is (40,), U is (40, 3) and s is a number.
EXPRESSIONS = {
    "gram": lambda K, L, d, U, s, m: K.mT @ K,
    "chain": lambda K, L, d, U, s, m: K @ L @ (L @ K.mT),
    "sum": lambda K, L, d, U, s, m: L - K.mT @ K / 7 + s * (L @ L),
    "scaled": lambda K, L, d, U, s, m: -(K @ L) * s / (s + 1) + 2 * K,
    "diagonal": lambda K, L, d, U, s, m: m.diag(d) @ L @ m.diag(d) + (L + m.diag(d * d)),
    "low rank": lambda K, L, d, U, s, m: L + m.low_rank(U) - m.low_rank(U, U**2) * 0.5,
    "plain matrix": lambda K, L, d, U, s, m: U @ U.mT - L @ L,
    "complex": lambda K, L, d, U, s, m: (1j * (L @ (L * (2 + 1j))) + m.low_rank(U * (1 - 3j))).mH,
    "blocks": lambda K, L, d, U, s, m: m.block([[K.mT @ K, U], [K, None]]),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_products_transposes_and_gradients(name, device):
    options = {"device": device, "grad": True}
    x, y = random(2, 30, 3, seed=1, **options), random(40, 3, seed=2, **options)
    others = [random(*shape, seed=3, **options) for shape in ((40,), (40, 3), ())]
    lazy = EXPRESSIONS[name](lazy_gauss(x, y), lazy_gauss(y, y**2), *others, kf.linalg)
    K, L = dense_gauss(x, y), dense_gauss(y, y**2)
    dense = EXPRESSIONS[name](K, L.to(torch.complex128) if name == "complex" else L, *map(exact, others), Dense)
    assert isinstance(lazy, kf.linalg.Operator) and (lazy.shape, lazy.dtype) == (dense.shape, dense.dtype)
    b, a = (random(length, 2, dtype=dense.dtype, **options) for length in (dense.shape[-1], dense.shape[-2]))
    assert_same_derivatives(lazy @ b, dense @ exact(b), [x, y, *others, b], order=2, tolerance=1e-9)
    assert_close(lazy @ b[:, 0], dense @ exact(b)[:, 0])
    assert_close(lazy.T @ a, dense.mT @ exact(a))
    assert_close(a.mT @ lazy, exact(a).mT @ dense)
    assert_close(lazy.dense(), dense)


def test_scipy_takes_lazy_arrays_and_operators():
    x, y = (each.numpy() for each in clouds(60, 50))
    K, dense = lazy_gauss(x, y) * (1 + 1j * kf.cols(y[:, 0])), dense_gauss(*clouds(60, 50)).numpy() * (1 + 1j * y[:, 0])
    for lazy, want in ((K, dense), (pickle.loads(pickle.dumps(K @ K.T)), dense @ dense.T)):
        operator = aslinearoperator(lazy)
        assert_close(operator.H @ x, want.conj().T @ x)
        assert_close(lazy.matmat(lazy.rmatmat(x)), want @ want.conj().T @ x)
        assert_close(np.sort(svds(operator, 3, rng=0)[1])[::-1], np.linalg.svd(want)[1][:3], 1e-10)
    assert_close(x.T @ (K @ K.T), x.T @ dense @ dense.T)


def test_dtypes_promote_as_in_dense_code():
    x = torch.rand(5, 2)
    square = lazy_gauss(x, x) @ lazy_gauss(x, x)
    assert (2.5 * square).dtype == (square * torch.tensor(2.0, dtype=torch.float64)).dtype == torch.float32
    assert ((square + kf.linalg.low_rank(x)) @ x.double()).dtype == torch.float64


K = lazy_gauss(np.ones((4, 2)), np.ones((5, 2)))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: K @ K, ValueError, r"\(4, 5\) and \(4, 5\).*\.T"),
        (lambda: K.T @ K + K, ValueError, "last two axes"),
        (lambda: K.T @ K + 1, TypeError, "kf.linalg.diag"),
        (lambda: K.T @ K + np.ones(5), ValueError, "kf.linalg.diag"),
        (lambda: (K.T @ K) * np.ones(5), ValueError, "one number for each batch"),
        (lambda: (K @ K.T @ K) * K, TypeError, "no elementwise product"),
        (lambda: K.T @ K @ np.ones(4), ValueError, "5 entries"),
        (lambda: K.T @ K @ torch.ones(5), ValueError, "Cannot mix"),
        (lambda: K.T @ K @ K.T[..., None], ValueError, "trailing axes"),
        (lambda: kf.linalg.diag(np.ones((2, 5))) @ np.ones((3, 5, 1)), ValueError, "batch axes"),
        (lambda: K.matmul(K.T, device="cpu"), TypeError, "when you apply it"),
        (lambda: kf.linalg.block([[K, K.T]]), ValueError, r"row 0 have \[4, 5\]"),
        (lambda: kf.linalg.block([[K, None], [K, None]]), ValueError, "column 1"),
        (lambda: kf.linalg.block([K, K]), TypeError, "list of rows"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()


def _from_function(matrix):
    return kf.linalg.from_function(lambda v, a: a @ v, matrix.shape, [matrix], lambda v, a: a.mT @ v)


def test_an_operator_from_a_function(device):
    matrix, v = (random(*shape, dtype=torch.complex128, device=device, grad=True) for shape in ((2, 4, 5), (4, 3)))
    operator, want = _from_function(matrix), exact(matrix)
    assert_close(operator.dense(), want)
    assert_close(operator.T @ v, want.mT @ exact(v))
    solution = kf.linalg.solve(operator @ operator.mH, v, shift=0.5, rtol=1e-13)
    system = want @ want.mH + torch.eye(4) / 2
    assert_same_derivatives(solution, torch.linalg.solve(system, exact(v)[None]), [matrix, v])


def test_a_function_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="`transposed` unless M = N"):
        kf.linalg.from_function(np.multiply, (3, 4), [np.ones(1)])
    with pytest.raises(TypeError, match="at least one"):
        kf.linalg.from_function(np.negative, (3, 3), [])
    with pytest.raises(ValueError, match=r"gave the shape \(2, 1\)"):
        kf.linalg.from_function(lambda v, a: v[:2], (3, 3), [np.ones(1)]) @ np.ones(3)
