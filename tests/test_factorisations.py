"""Matrices per pair: pivots, singular and badly scaled matrices, derivatives, and one factorisation for all uses."""

import pytest
import torch
from support import NAN, assert_close, assert_same_derivatives, exact, random
from torch import func

import kernfold as kf
from kernfold.schedule.body import body_of

FUNCTIONS = {
    "inv": lambda a, b: torch.linalg.inv(a),
    "det": lambda a, b: torch.linalg.det(a),
    "logdet": lambda a, b: torch.logdet(a @ a),
    "solve": torch.linalg.solve,
    "cholesky": lambda a, b: torch.linalg.cholesky(a @ a.mT),
}


def _scrambled(count, n, **options):
    """Well-conditioned matrices, each with its rows in an order of its own."""
    orders = random(count, n, seed=7).argsort(-1)
    return (random(count, n, n) / n - 0.5 / n + 2 * torch.eye(n)[orders]).to(options["device"], options["dtype"])


def _each(name, matrices):
    """The function of each matrix, computed for pairs."""
    a = kf.rows(matrices, axis=-3) * kf.cols(matrices.new_ones(2, 1, 1), axis=-3)
    return getattr(kf, name)(a).sum(1) / 2


def _check(name, n, order, device, dtype):
    options = {"device": device, "dtype": dtype}
    x, y = _scrambled(5, n, **options).requires_grad_(), (random(3, n, n, **options) / (4 * n)).requires_grad_()
    got = FUNCTIONS[name](kf.rows(x, axis=-3) + kf.cols(y, axis=-3), kf.cols(y[..., :2], axis=-3)).sum(1)
    want = FUNCTIONS[name](exact(x)[:, None] + exact(y), exact(y)[None, ..., :2]).sum(1)
    scale = want.abs().max().item()
    assert_same_derivatives(got / scale, want / scale, [x, y], order)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("n", "order"), [(1, 1), (2, 2), (4, 1)])
def test_values_and_gradients(name, n, order, device):
    _check(name, n, order, device, torch.float64)


@pytest.mark.parametrize("name", ["inv", "det", "cholesky"])
def test_the_largest_matrices(name, device):
    _check(name, 8, 0, device, torch.float32)


@pytest.mark.full
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("n", range(1, 9))
def test_every_size(name, n, device, dtype):
    _check(name, n, 2, device, dtype)


def _polynomial_det(a):
    if not a.shape[-1]:
        return a.new_ones(a.shape[:-2])
    minors = (torch.cat([a[..., 1:, :k], a[..., 1:, k + 1 :]], -1) for k in range(a.shape[-1]))
    return sum((-1) ** k * a[..., 0, k] * _polynomial_det(minor) for k, minor in enumerate(minors))


def _singular(n, device):
    """With two equal rows, with a first column of zeros, and all zeros."""
    a = random(3, n, n, device=device)
    a[0, -1], a[1, :, 0], a[2] = a[0, 0], 0, 0
    return a


@pytest.mark.parametrize("n", [2, 3])
def test_a_small_singular_determinant_has_all_its_derivatives(n, device):
    a = _singular(n, device)
    assert not _each("det", a).any()
    for transform in (func.jacrev, func.jacfwd, func.hessian):
        assert_close(transform(lambda a: _each("det", a))(a), transform(_polynomial_det)(exact(a)))


def test_a_large_singular_determinant_has_no_wrong_gradient(device):
    a = _singular(4, device)
    assert not _each("det", a).any()
    got, want = func.grad(lambda a: _each("det", a).sum())(a), func.grad(lambda a: _polynomial_det(a).sum())(exact(a))
    assert_close(torch.where(got.isnan().cpu(), want, exact(got)), want)


def test_a_large_determinant_has_no_wrong_second_derivative(device):
    """The last matrix is singular but for rounding."""
    shifts = torch.tensor([1, 1e-5, 0], dtype=torch.float64)[:, None, None] * torch.eye(4)
    for a in (random(4, 3) @ random(3, 4, seed=1) + shifts).to(device).split(1):
        got, want = func.hessian(lambda a: _each("det", a))(a), func.hessian(_polynomial_det)(exact(a))
        assert got.isnan().all() == (torch.linalg.matrix_rank(exact(a)).item() == 3)
        assert_close(torch.where(got.isnan().cpu(), want, exact(got)), want, 1e-9)


def test_logdet_of_any_sign_and_scale(device):
    a = _scrambled(8, 3, device=device, dtype=torch.float32)
    a = torch.cat([a, a * 1e30, a * 1e-30, _singular(3, device).float()[1:], a[:1] * NAN])
    want = torch.logdet(exact(a))
    assert want[:8].isnan().any() and want[:8].isfinite().any()
    assert_close(_each("logdet", a), want)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_an_inverse_does_not_need_its_determinant_in_range(scale, device):
    a = _scrambled(8, 3, device=device, dtype=torch.float32) * scale
    assert_close(exact(_each("inv", a)) * scale, torch.linalg.inv(exact(a)) * scale, 1e-6)


def test_a_needle_is_inverted_as_accurately_as_its_condition_allows(device):
    """Cofactors would lose the square of the condition number."""
    direction = random(20, 3, 1, dtype=torch.float32, device=device)
    a = direction * direction.mT + 1e-3 * torch.eye(3, device=device)
    want = torch.linalg.inv(exact(a))
    error = (exact(_each("inv", a)) - want).norm(dim=(1, 2)) / want.norm(dim=(1, 2))
    assert (error < torch.linalg.cond(exact(a)) * torch.finfo(torch.float32).eps).all()


def test_cholesky_is_nan_unless_positive_definite(device, dtype):
    a = torch.tensor([[[4, 9], [2, 2]], [[4, 2], [2, 1]], [[1, 2], [2, 1]], [[0, 0], [0, 1]], [[-1, 0], [0, 1]]])
    assert_close(_each("cholesky", a.to(device, dtype)), [[[2, 0], [1, 1]], *[[[NAN, 0], [NAN, NAN]]] * 4])


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_a_singular_matrix_in_a_branch_not_taken_adds_nothing(transform, device):
    a = torch.cat([_scrambled(2, 2, device=device, dtype=torch.float64), torch.zeros(1, 2, 2, device=device)])

    def lazy(a):
        a_i = kf.rows(a, axis=-3)
        return kf.where(kf.det(a_i) != 0, kf.inv(a_i).sum((-2, -1)), 0).sum()

    assert_close(transform(lazy)(a), transform(lambda a: torch.linalg.inv(a[:2]).sum())(exact(a)))


def test_all_uses_of_a_matrix_share_one_factorisation(launches):
    x, y = (_scrambled(4, 3, device="cpu", dtype=torch.float32).requires_grad_() for _ in range(2))
    # The product would be fused into the sum in fast arithmetic, but not where pivots are compared.
    a, b = kf.rows(x, axis=-3) * kf.cols(y, axis=-3) + 0.1 * kf.rows(x, axis=-3), kf.cols(y[:, 0])
    total = (kf.inv(a).sum((-2, -1)) * kf.det(a) + kf.solve(a, b).sum(-1) * kf.logdet(a)).sum(1)
    (gradient,) = torch.autograd.grad(total, x, torch.ones(4), create_graph=True)
    torch.autograd.grad(gradient, y, torch.ones(4, 3, 3))
    assert len(launches) >= 3
    for launch in launches:
        # Elimination in a 3 by 3 matrix takes three multipliers, which alone are true divisions.
        divisions = [node for node in body_of(launch.problem).fast_per_pair if node.op == "div"]
        assert len(divisions) == 3
