"""A matrix for each pair, through the functions of NumPy and torch."""

import numpy as np
import pytest
import torch
from support import assert_acts_as_dense, assert_close, assert_same_derivatives, clouds, exact, random

import kernfold as kf


def _covariances(count, n, seed, **options):
    roots = random(count, n, n, seed=seed, dtype=options.pop("dtype", torch.float64)) - 0.4
    return (roots @ roots.mH + 0.3 * torch.eye(n)).to(options["device"]).requires_grad_()


PROGRAMS = {
    "inv": lambda a, b: torch.linalg.inv(a @ b),
    "det": lambda a, b: torch.linalg.det(a - b.flip(-1)),
    "logdet": lambda a, b: torch.logdet(a + b),
    "solve": lambda a, b: torch.linalg.solve(a.flip(-2) + b, (a * b)[..., :1]),
    "solve a vector": lambda a, b: torch.linalg.solve(a + b, (a * b)[..., 0]),
    "cholesky": lambda a, b: torch.linalg.cholesky(a + a.mH) * torch.linalg.cholesky(b + b.mH, upper=True),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("n", "order"), [(3, 1), *(pytest.param(*case, marks=pytest.mark.full) for case in [(1, 2), (2, 2), (8, 1)])]
)
def test_values_and_derivatives(n, order, dtype, name, device):
    a, b = (_covariances(count, n, count, dtype=dtype, device=device) for count in (4, 5))
    assert_acts_as_dense(lambda a, b: PROGRAMS[name](a, b).sum(1), a, b, axis=0, order=order, tolerance=1e-8)


def test_plain_operands_of_solve(device):
    rng = np.random.default_rng(0)
    a, v, shared = rng.random((4, 2, 2)), rng.random((5, 2)), rng.random((2, 2))
    lazy, dense = kf.rows(a, 0) + kf.cols(v)[..., None], a[:, None] + v[..., None]
    for program in (
        lambda m: np.linalg.solve(m, v[0]),
        lambda m: np.linalg.solve(m, shared),
        lambda m: np.linalg.solve(shared, m),
        lambda m: np.linalg.inv((m * 9).astype("int32") + np.eye(2, dtype="int32") * 20),
    ):
        assert_close(program(lazy).dense(device=device), program(dense), 1e-9)
    assert_close(kf.solve(shared, kf.cols(v)).dense(device=device), np.linalg.solve(shared, v.T).T[None])


def test_a_singular_complex_determinant_has_no_silently_wrong_derivative(device):
    a = torch.tensor([[[0, 1j], [0, 2]], [[1j, 2j], [2, 4]]], device=device, requires_grad=True)
    det = kf.rows(a, 0).det().sum(1)
    assert_close(det, np.zeros(2))
    (got,) = torch.autograd.grad(det.real.sum(), a)
    assert got[0].isnan().all()
    assert_close(got[1], [[4, -2], [2j, -1j]])


def test_the_non_stationary_kernel(device, dtype):
    x, y = clouds(6, 7, 2, device=device, dtype=dtype, grad=True)
    Sx, Sy = (_covariances(count, 2, count, device=device).detach().to(dtype).requires_grad_() for count in (6, 7))

    d, S = kf.rows(x) - kf.cols(y), kf.rows(Sx, axis=-3) + kf.cols(Sy, axis=-3)
    K = (-(d * kf.solve(S, d)).sum(-1) / 2).exp() / kf.det(S).sqrt()

    d, S = exact(x)[:, None] - exact(y), exact(Sx)[:, None] + exact(Sy)
    dense = (-torch.einsum("ija,ijab,ijb->ij", d, S.inverse(), d) / 2).exp() / S.det().sqrt()
    assert_same_derivatives(K @ y, dense @ exact(y), [x, y, Sx, Sy], order=2 if dtype == torch.float64 else 1)
