"""Linear solves against dense float64, SciPy's splines and scikit-learn's Gaussian processes."""

import pickle

import numpy as np
import pytest
import torch
from scipy.interpolate import RBFInterpolator
from support import (
    NAN,
    as_numpy,
    assert_close,
    assert_same_derivatives,
    clouds,
    dense_sqdist,
    exact,
    lazy_sqdist,
    random,
)
from torch import func

import kernfold as kf
from kernfold.linalg import ConvergenceError, lstsq, solve


def kernels(x, s=0.3, y=None):
    y = x if y is None else y
    return (-lazy_sqdist(x, y) / (2 * s**2)).exp(), (
        -dense_sqdist(x, y) / (2 * (exact(s) if torch.is_tensor(s) else s) ** 2)
    ).exp()


def shifted(dense, shift):
    return dense + torch.diag_embed(exact(torch.as_tensor(shift, dtype=torch.float64)).expand(dense.shape[:-1]))


def true_residual(dense, x, b):
    return (exact(b) - dense @ exact(x)).norm(dim=0) / exact(b).norm(dim=0)


@pytest.mark.parametrize("precond", ["auto", None, 20])
@pytest.mark.parametrize("method", ["cg", "minres"])
def test_values_and_two_orders_of_gradient(method, precond, device):
    options = {"device": device, "grad": True}
    x, b = random(2, 120, 3, seed=1, **options), random(120, 3, seed=2, **options)
    s, shift = torch.tensor(0.3, dtype=torch.float64, device=device, requires_grad=True), random(120, **options)
    lazy, dense = kernels(x, s)
    got = solve(lazy, b, shift + 0.1, method, 1e-12, precond=precond)
    assert_same_derivatives(got, torch.linalg.solve(shifted(dense, shift + 0.1), exact(b)), [x, b, s, shift], 2, 1e-6)


def test_the_non_stationary_kernel(device):
    x, roots, b = (random(*shape, seed=len(shape), device=device, grad=True) for shape in ((70, 2), (70, 2, 2), (70,)))
    S = roots @ roots.mT / 10 + 0.05 * torch.eye(2, device=device)

    def kernel(steps, joint):
        return (-(steps * torch.linalg.solve(joint, steps[..., None])[..., 0]).sum(-1) / 2).exp() / joint.det().sqrt()

    lazy = kernel(kf.rows(x) - kf.cols(x), kf.rows(S, axis=0) + kf.cols(S, axis=0))
    dense = kernel(exact(x)[:, None] - exact(x), exact(S)[:, None] + exact(S))
    want = torch.linalg.solve(shifted(dense, 0.5), exact(b))
    assert_same_derivatives(solve(lazy, b, 0.5, rtol=1e-12), want, [x, roots, b], 2, 1e-6)


def test_inputs_that_depend_on_each_other_get_their_own_shares(device):
    x = random(50, 2, device=device, grad=True)
    y = x * 2
    lazy, dense = ((-a / 9 - b).exp() for a, b in ((f(x, x), f(y, y)) for f in (lazy_sqdist, dense_sqdist)))
    want = torch.linalg.solve(shifted(dense, y[:, 0] + 1), exact(x))
    assert_same_derivatives(solve(lazy, x, y[:, 0] + 1, rtol=1e-13), want, [x], 3, 1e-7)


def test_torch_func(device):
    x, b = clouds(30, 30, 2, device=device)

    def loss(s, lazy=True):
        K = kernels(x, s[0])[not lazy]
        return ((solve(K, b, s[1], rtol=1e-13) if lazy else torch.linalg.solve(shifted(K, s[1]), exact(b))) ** 2).sum()

    s = torch.tensor([[0.3, 0.5], [0.2, 1.0]], dtype=torch.float64, device=device)
    assert_close(func.vmap(func.grad(loss))(s), func.vmap(func.grad(loss))(s.cpu(), lazy=False), 1e-9)
    assert_close(func.jacrev(func.jacrev(loss))(s[0]), func.hessian(loss)(s[0].cpu(), False), 1e-8)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        func.jacfwd(loss)(s[0])


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
@pytest.mark.parametrize("tolerances", [{}, {"rtol": 0, "atol": 1e-2}])
def test_gradients_do_not_depend_on_the_scale_of_the_loss(scale, tolerances, device):
    x, b = clouds(200, 200, dtype=torch.float32, device=device, grad=True)
    loss = solve(kernels(x)[0], b, 0.5, precond=None, **tolerances).square().sum()
    plain, scaled = (torch.autograd.grad(loss * each, (x, b), retain_graph=True) for each in (1, scale))
    want = torch.autograd.grad(torch.linalg.solve(shifted(kernels(x)[1], 0.5), exact(b)).square().sum(), (x, b))
    for one, other, truth in zip(plain, scaled, want, strict=True):
        assert_close(other / scale / truth.abs().max(), one / truth.abs().max(), 1e-6)
        assert (one - truth).norm() < 0.02 * truth.norm()


def test_each_column_meets_its_own_tolerance(dtype, device):
    x, b = random(500, 3, dtype=dtype, device=device), random(500, 4, dtype=dtype, device=device)
    lazy, dense = kernels(x)
    b = b * torch.tensor([1e30, 1, 1e-30, 0], dtype=dtype, device=device)
    got, info = solve(lazy, b, 0.1, precond=None, return_info=True)
    residuals = true_residual(shifted(dense, 0.1), got, b)[:3]
    assert (got.dtype, info.status, info.rank) == (dtype, "converged", 0) and not got[:, 3].any()
    assert residuals.max() < 1.1 * torch.finfo(dtype).eps ** 0.5
    assert_close(info.residual[:3], residuals, 200 * torch.finfo(dtype).eps)


def test_the_preconditioner_saves_most_steps(dtype, device):
    x, b = random(3000, 3, dtype=dtype, device=device), random(3000, dtype=dtype, device=device)
    K, rtol = kernels(x, 0.3)[0], 1e-6 if dtype == torch.float64 else 3e-3
    plain, eased = (solve(K, b, 0.05, rtol=rtol, precond=each, return_info=True)[1] for each in (None, "auto"))
    assert eased.steps <= 8 and plain.steps > 40 and 64 <= eased.rank < 544
    # A diagonal within the operator is as good as a shift.
    within = solve(2 * (K + kf.linalg.diag(b * 0 + 0.05)), b, rtol=rtol, return_info=True)[1]
    assert (within.steps, within.rank) == (eased.steps, eased.rank)


def test_a_weak_preconditioner_is_built_again_with_a_higher_rank(device):
    x, b = random(2000, 3, device=device), random(2000, device=device)
    lazy, dense = kernels(x, 0.15)
    got, info = solve(lazy, b, 1e-6, rtol=1e-5, return_info=True)
    assert 90 < info.steps < 130 and info.rank > 1000
    assert true_residual(shifted(dense, 1e-6), got, b) < 1.1e-5


def test_given_preconditioners_and_starting_points(device):
    x, b = clouds(300, 300, device=device)
    lazy, dense = kernels(x)
    inverse = torch.linalg.inv(shifted(dense, 0.01)).to(device)
    for precond in (inverse, lambda vectors: inverse @ vectors, kf.linalg.preconditioner(lazy, 0.01, 300)):
        got, info = solve(lazy, b, 0.01, precond=precond, return_info=True)
        assert_close(got, inverse @ b, 1e-4)
        assert info.steps <= 5
    assert solve(lazy, b, 0.01, x0=inverse @ b, return_info=True)[1].steps == 0
    assert_close(solve(lazy, b[:, 0], 0.01, rtol=1e-11, x0=-b[:, 1]), inverse @ b[:, 0], 1e-7)


def test_numpy_batches_and_the_device_option(device):
    x, b, shift = random(3, 1, 80, 2), random(2, 80, 1), random(3, 1, 1) + 0.1
    dense = shifted(kernels(x)[1], shift)
    got, info = solve(
        (-lazy_sqdist(x.numpy(), x.numpy()) / 0.18).exp(),
        b.numpy(),
        shift.numpy(),
        rtol=1e-11,
        return_info=True,
        device=device,
    )
    assert isinstance(got, np.ndarray) and info.residual.shape == (3, 2, 1)
    assert_close(got, torch.linalg.solve(dense, b.expand(3, 2, 80, 1)), 1e-8)


@pytest.mark.parametrize("name", ["segments", "within"])
def test_pair_sets(name, device):
    x, b = clouds(400, 400, 2, device=device, grad=True)
    labels, (lazy, dense) = (b[:, 0] * 4).long(), kernels(x)
    if name == "segments":
        lazy, dense = lazy.on(kf.pairs.segments(labels)), dense * (labels[:, None] == labels).cpu()
    else:
        lazy, dense = (
            (1 - f(x, x).sqrt() / 0.2).relu() ** 4 for f in (lazy_sqdist, lambda *_: dense_sqdist(x, x) + 1e-300)
        )
        lazy = lazy.on(kf.pairs.within(x, x, 0.2))
    want = torch.linalg.solve(shifted(dense, 0.1), exact(b))
    assert_same_derivatives(solve(lazy, b, 0.1, rtol=1e-12), want, [x, b], 1, 1e-7)


@pytest.mark.parametrize("method", ["cg", "minres"])
def test_complex_hermitian(method, device):
    x, b = random(200, 2, device=device, grad=True), random(200, 2, dtype=torch.complex128, device=device, grad=True)
    lazy, dense = kernels(x)
    lazy, dense = (
        lazy * (3j * (kf.rows(x) - kf.cols(x)).sum(-1)).exp(),
        dense * (3j * (x[:, None] - x).sum(-1)).exp().cpu(),
    )
    got, info = solve(lazy, b, 0.05, method, 1e-12, return_info=True)
    assert_same_derivatives(got, torch.linalg.solve(shifted(dense, 0.05), exact(b)), [x, b], 2, 1e-5)
    assert info.rank and info.steps < 45


def test_composed_operators(device):
    x, y = clouds(300, 100, device=device, grad=True)
    U, d = random(100, 2, device=device, grad=True), random(100, device=device, grad=True)
    (A, a), (L, square) = kernels(x, y=y), kernels(y)
    D, diagonal = kf.linalg.diag(d + 1), exact(d + 1).diag()
    for lazy, dense in (
        (A.T @ A + L, a.T @ a + square),
        (D @ L @ D + kf.linalg.low_rank(U), diagonal @ square @ diagonal + exact(U) @ exact(U).T),
    ):
        got, info = solve(lazy, y, 0.1, rtol=1e-11, return_info=True)
        assert_same_derivatives(got, torch.linalg.solve(shifted(dense, 0.1), exact(y)), [x, y, U, d], 1, 1e-6)
        assert info.rank and info.steps < 45


@pytest.mark.parametrize("kernel", ["thin_plate_spline", "cubic"])
@pytest.mark.parametrize("smoothing", [0, 0.01])
def test_splines_agree_with_scipy(kernel, smoothing, device):
    x, z = clouds(700, 50, 2, device=device)
    values = torch.sin(5 * x[:, 0]) * x[:, 1]

    def basis(a):
        d2 = lazy_sqdist(a, x)
        return kf.xlogy(d2, d2) / 2 if kernel == "thin_plate_spline" else d2**1.5, torch.cat([a, a[:, :1] ** 0], 1)

    (K, P), zeros = basis(x), x.new_zeros(3)
    system, shift = kf.linalg.block([[K, P], [P.T, None]]), torch.cat([values * 0 + smoothing, zeros])
    weights = solve(system, torch.cat([values, zeros]), shift, "minres", 1e-10)
    want = RBFInterpolator(as_numpy(x), as_numpy(values), kernel=kernel, smoothing=smoothing, degree=1)(as_numpy(z))
    assert_close(kf.linalg.block([basis(z)]) @ weights, want, 1e-6)
    with pytest.raises(ConvergenceError, match="MINRES"):
        solve(system, torch.cat([values, zeros]), shift)


@pytest.mark.parametrize(("m", "n", "shift"), [(200, 30, 0), (200, 90, 0.1), (25, 150, 0), (25, 150, 0.1)])
def test_least_squares(m, n, shift, device):
    x, y = clouds(m, n, device=device, grad=True)
    (lazy, dense), b = kernels(x, 0.15, y), random(m, device=device, grad=True)
    want = (
        torch.linalg.solve(shifted(dense.T @ dense, shift), dense.T @ exact(b))
        if shift
        else dense.pinverse() @ exact(b)
    )
    got, info = lstsq(lazy, b, shift, 1e-13, return_info=True)
    assert_same_derivatives(got, want, [x, y, b], 1, 1e-6)
    assert info.converged and info.residual.shape == ()
    assert_close(solve(lazy, b[:, None], shift, "lstsq", 1e-13), want[:, None], 1e-7)


@pytest.mark.parametrize(
    ("matrix", "b", "want"),
    [
        (np.array([[20], [30]], np.uint8), np.array([20, 30], np.uint8), [1]),
        (torch.ones(1000, 1).half(), torch.full((1000,), 100).half(), [100]),
        (torch.eye(2) * 1e-25, torch.ones(2) * 1e-25, [1, 1]),
        (torch.eye(2) * 1e25, torch.ones(2), [1e-25, 1e-25]),
    ],
)
def test_least_squares_in_narrow_dtypes_and_at_far_scales(matrix, b, want):
    assert_close(as_numpy(lstsq(matrix, b)) / want, np.ones(len(want)), 1e-6)


@pytest.mark.parametrize("shift", [1e-10, np.float32(0), np.zeros(3), np.array(0.0)])
@pytest.mark.parametrize("x0", [None, [0.0, 0.0, 0.0]])
def test_a_wide_system_keeps_out_of_its_null_space(shift, x0):
    assert_close(lstsq(np.array([[1.0, 2, 3], [1, 0, 1]]), [14, 4], shift, x0=x0), [1.0, 2, 3], 1e-7)


def test_autocast_changes_nothing(device):
    U, b = (random(200, n, dtype=torch.float32, device=device, grad=True) for n in (5, 1))

    def results():
        x = solve(kf.linalg.low_rank(U), b, 0.1)
        return [x, lstsq(U, b), *torch.autograd.grad(x.sum(), U)]

    want = results()
    with torch.autocast(device):
        assert all(map(torch.equal, results(), want))


def test_each_entry_under_vmap_has_its_own_preconditioner_and_no_failure_is_hidden(device):
    x, b = clouds(300, 300, 2, device=device)
    K, seen = kernels(x)[0], []

    def run(shift):
        found, info = solve(K, b, shift, rtol=1e-6, return_info=True, on_failure="report")
        seen.append(info)
        return found

    for shifts in ([10, 1e-6], [NAN, 1]):
        func.vmap(run)(torch.tensor(shifts, dtype=torch.float64, device=device))
    assert seen[0].converged and seen[0].steps < 10 and seen[1].status == "not finite"


def test_rows_of_very_different_scales(device):
    x, b = clouds(500, 500, 2, device=device)
    (lazy, dense), a = kernels(x), torch.logspace(-4, 4, 500, dtype=torch.float64, device=device)
    got, info = solve(kf.rows(a) * lazy * kf.cols(a), a[:, None] * b, 0.01 * a * a, rtol=1e-11, return_info=True)
    assert_close(got * a[:, None], torch.linalg.solve(shifted(dense, 0.01), exact(b)), 1e-6)
    assert info.steps < 15
    got = solve(lazy.dense().float() * 1e18, b.float(), 1e18, "minres") * 1e18
    assert_close(got, torch.linalg.solve(shifted(dense, 1.0), exact(b)), 5e-3)


def test_what_the_backward_pass_does_not_read_may_change(device):
    x, b = random(50, 2, device=device, grad=True), random(50, device=device)
    (lazy, dense), start = kernels(x), torch.full_like(b, 1e200)
    want = torch.linalg.solve(shifted(dense, 0.1), exact(b).clone())
    got = solve(lazy, b, 0.1, rtol=1e-20, atol=1e-10, x0=start)
    start.copy_(got.detach())
    b.zero_()
    assert_same_derivatives(got, want, [x], 1, 1e-6)


def _failures(device):
    x, b = random(400, 2, device=device), random(400, device=device)
    K, poisoned = kernels(x)[0], x.clone()
    poisoned[7] = NAN
    return {
        "NaN in the points": ("not finite", lambda **options: solve(kernels(poisoned)[0], b, 0.1, **options)),
        "NaN in b": ("not finite", lambda **options: solve(K, poisoned[:, 0], 0.1, **options)),
        "negative": ("not positive definite", lambda **options: solve(-K, b, **options)),
        "indefinite": ("not positive definite", lambda **options: solve(K, b, -0.5, **options)),
        "zero": ("not positive definite", lambda **options: solve(0 * K, b, **options)),
        "singular": ("stagnated", lambda **options: solve(0 * K, b, method="minres", **options)),
        "lopsided": ("not symmetric", lambda **options: solve(kernels(x, y=x**2)[0], b, 0.01, **options)),
        "float32": ("stagnated", lambda **options: solve(kernels(x.float())[0], b.float(), 1e-3, rtol=1e-7, **options)),
        "no tolerance": ("stagnated", lambda **options: solve(K, b, 0.1, rtol=0, precond=None, **options)),
        "few steps": ("step limit", lambda **options: solve(K, b, 1e-3, maxiter=3, precond=None, **options)),
        "least squares": ("step limit", lambda **options: lstsq(K[:, :50], b, maxiter=3, **options)),
    }


@pytest.mark.parametrize("name", _failures("cpu"))
def test_a_failure_raises_or_is_reported(name, device):
    status, run = _failures(device)[name]
    with pytest.raises(ConvergenceError, match="stopped after") as caught:
        run()
    x, info = run(on_failure="report", return_info=True)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.info.status == info.status == status and info.steps < 1000
    assert_close(error.x, x, 1e-30)
    assert status == "not finite" or info.residual <= 1


def test_the_best_iterate_is_kept_although_the_residual_rises(device):
    x, b = random(400, 2, device=device), random(400, device=device)
    (lazy, dense), seen = kernels(x), []
    got, info = solve(
        lazy, b, 1e-4, maxiter=40, precond=None, on_failure="report", return_info=True, callback=seen.append
    )
    residuals = torch.stack([true_residual(shifted(dense, 1e-4), step.x, b) for step in seen])
    assert [step.step for step in seen] == list(range(1, 41)) and residuals[-1] > residuals.min()
    assert_close(torch.tensor([step.residual for step in seen], dtype=torch.float64), residuals, 1e-8)
    assert_close(
        torch.stack([info.residual.cpu(), true_residual(shifted(dense, 1e-4), got, b)]), residuals.min().expand(2), 1e-8
    )


def test_a_failure_in_the_backward_pass_is_not_silent(device):
    x = random(200, 2, device=device, grad=True)
    options = {"b": x.new_zeros(200), "shift": 1e-3, "maxiter": 2, "precond": None}
    with pytest.raises(ConvergenceError, match="backward pass"):
        solve(kernels(x)[0], **options).sum().backward()
    with pytest.warns(UserWarning, match="gradients are inexact"):
        solve(kernels(x)[0], on_failure="report", **options).sum().backward()


def test_progress_shows_a_bar(capsys):
    x = random(50, 2)
    solve(kernels(x)[0], x, 0.1, precond=None, progress=True)
    assert "residual" in capsys.readouterr().err


def test_empty_and_tiny_systems(device):
    for n, columns in ((0, 2), (5, 0), (1, 1)):
        x, b = random(n, 2, device=device), random(n, columns, device=device)
        assert_close(solve(kernels(x)[0], b, 1), b / 2)
    assert solve((kf.row_index(3) == kf.col_index(3)) * 2, [2, 4, 6]).tolist() == [1, 2, 3]


K, ONES = lazy_sqdist(np.ones((4, 2)), np.ones((4, 2))), np.ones(4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"K": K[:3]}, ValueError, "lstsq"),
        ({"K": K[..., None]}, ValueError, "trailing axes"),
        ({"b": np.ones(3)}, ValueError, r"\(4,\), or"),
        ({"b": torch.ones(4)}, ValueError, "Cannot mix"),
        ({"b": np.ones(3), "method": "lstsq"}, ValueError, r"\(4,\) or"),
        ({"shift": np.ones(3)}, ValueError, "each of its 4"),
        ({"shift": 1j}, TypeError, "must be real"),
        ({"method": "gmres"}, ValueError, "minres"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"atol": NAN}, ValueError, "atol"),
        ({"maxiter": 2.5}, ValueError, "maxiter"),
        ({"x0": np.ones((4, 2))}, ValueError, "x0"),
        ({"precond": "jacobi"}, TypeError, "precond"),
        ({"precond": lambda vectors: vectors[1:]}, ValueError, "shape that it is given"),
        ({"precond": kf.linalg.preconditioner(K[:3, :3], 1)}, ValueError, "Build it again"),
        ({"on_failure": "ignore"}, ValueError, "report"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        solve(**{"K": K, "b": ONES, "shift": 1} | options)


def test_a_nearly_diagonal_matrix_gets_no_factor(device):
    x, b = random(2000, 10, device=device), random(2000, device=device)
    lazy, dense = kernels(x, 0.08)
    weights, info = solve(lazy, b, 1, return_info=True)
    assert info.rank == 0 and info.steps < 10 and true_residual(shifted(dense, 1), weights, b) < 2e-8
