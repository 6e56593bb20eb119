"""Eigenpairs and log-determinants against dense float64, and a Gaussian process against scikit-learn."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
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

import kernfold as kf
from kernfold.linalg import ConvergenceError, eigsh, logdet, solve


def both(formula, x):
    return formula(lazy_sqdist(x, x)), formula(dense_sqdist(x, x))


def gaussian(d2):
    return (-d2 / 0.08).exp()


@pytest.mark.parametrize(("n", "k"), [(600, 1), (600, 20), (30, 30)])
def test_leading_eigenpairs(n, k, dtype, device):
    x = random(2, n, 3, dtype=dtype, device=device, grad=True)
    lazy, dense = both(gaussian, x)
    values, vectors, info = eigsh(lazy, k, return_info=True)
    want, tolerance = torch.linalg.eigvalsh(dense).flip(-1)[..., :k], torch.finfo(dtype).eps ** 0.5
    assert (values.dtype, vectors.shape, info.status) == (dtype, (2, n, k), "converged") and info.steps < 12
    assert_close(values, want)
    assert_close(vectors.mT @ vectors, torch.eye(k).expand(2, k, k))
    assert (
        (dense @ exact(vectors) - exact(vectors * values[:, None])).norm(dim=-2)
        < 1.1 * tolerance * want + 1e-5 * tolerance
    ).all()
    assert_same_derivatives(values, want, [x], 1, 100 * tolerance)


@pytest.mark.parametrize("which", ["largest", "magnitude", "smallest"])
def test_either_end_of_an_indefinite_spectrum(which, device):
    lazy, dense = both(lambda d2: (d2 + 0.01).sqrt() * (9 * d2).cos(), random(400, 2, device=device))
    want = torch.linalg.eigvalsh(dense)
    order = {"largest": -want, "magnitude": -want.abs(), "smallest": want}[which].argsort()
    assert_close(eigsh(lazy, 5, which=which)[0], want[order[:5]], 1e-10)


def test_low_rank_repeated_eigenvalues_and_a_slow_spectrum(device):
    x = random(500, 2, device=device)
    values, vectors = eigsh((kf.rows(x) * kf.cols(x)).sum(-1), 6)
    assert_close(values, torch.cat([torch.linalg.eigvalsh(exact(x).T @ exact(x)).flip(0), torch.zeros(4)]), 1e-10)
    assert_close(vectors.T @ vectors, torch.eye(6))
    assert_close(eigsh(0 * lazy_sqdist(x, x), 2)[0], torch.zeros(2))
    cliques = kf.rows(x[:, 0] * 0 + 1).on(kf.pairs.segments(np.arange(500) // 100))
    assert_close(eigsh(cliques, 6)[0], [100.0] * 5 + [0], 1e-10)
    path = kf.rows(x[:, 0] * 0 + 1).on(kf.pairs.band(-1, 1, shape=500))
    values, _, info = eigsh(path, 3, return_info=True)
    assert_close(values, 1 + 2 * np.cos(np.pi * np.arange(1, 4) / 501), 1e-10)
    assert info.steps > 20


def test_small_eigenvalues_beside_a_huge_one_in_float32(device):
    x = random(1500, 2, dtype=torch.float32, device=device) * 10
    lazy, dense = both(lambda d2: (-d2 / 0.02).exp() + 100, x)
    values, vectors, info = eigsh(lazy, 4, return_info=True)
    assert_close(values, torch.linalg.eigvalsh(dense).flip(0)[:4], 1e-3)
    residuals = (dense @ exact(vectors) - exact(vectors * values)).norm(dim=0) / exact(values)
    assert (residuals < 2 * exact(info.residual) + 1e-6).all()


def test_eigenpairs_of_numpy_and_complex_operators():
    x = random(300, 2).numpy()
    lazy = gaussian(lazy_sqdist(x, x)) * (4j * kf.cols(x[:, 0])).exp()
    values, vectors = eigsh(lazy.mH @ lazy, 4)
    dense = gaussian(dense_sqdist(random(300, 2), random(300, 2))).numpy() * np.exp(4j * x[:, 0])
    assert values.dtype == np.float64
    assert_close(values, np.linalg.svd(dense)[1][:4] ** 2)
    assert_close(dense.conj().T @ dense @ vectors, vectors * values, 1e-4)


def test_derivatives_that_eigsh_lacks_raise():
    x = random(100, 2, grad=True)
    values, vectors = eigsh(gaussian(lazy_sqdist(x, x)), 2)
    (first,) = torch.autograd.grad(values.sum(), x, create_graph=True)
    for loss in (vectors.sum(), first.square().sum()):
        with pytest.raises(NotImplementedError, match="eigenvectors"):
            loss.backward(retain_graph=True)


@pytest.mark.parametrize("precond", ["auto", None, 16])
def test_the_error_estimate_is_honest(precond, dtype, device):
    x = random(2, 300, 2, dtype=dtype, device=device)
    lazy, dense = both(gaussian, x)
    want = torch.logdet(dense + 0.1 * torch.eye(300))
    runs = [logdet(lazy, 0.1, seed=seed, precond=precond, return_info=True) for seed in range(12)]
    scores = torch.stack(
        [
            (exact(value) - want) / (exact(info.error) + 2e-6 * want.abs() * (dtype == torch.float32))
            for value, info in runs
        ]
    )
    assert runs[0][0].dtype == dtype and scores.abs().max() < 4 and scores.mean().abs() < 1
    assert precond == "auto" or scores.std() > 0.5
    assert runs[0][1].error.max() < (0.05 if precond == "auto" else 6)
    assert torch.equal(logdet(lazy, 0.1, precond=precond), runs[0][0])


@pytest.mark.parametrize("composed", [False, True])
def test_two_orders_of_gradient_are_unbiased(composed, device):
    x = random(60, 2, device=device)

    def derivatives(function):
        s = torch.tensor([0.1, 0.3], dtype=torch.float64, device=device, requires_grad=True)
        value = function(s)
        (first,) = torch.autograd.grad(value, s, create_graph=True)
        return torch.cat([value[None].cpu(), first.cpu(), torch.autograd.grad(first.sum(), s)[0].cpu()])

    def lazy(s, seed):
        K = (-lazy_sqdist(x, x) / s[0]).exp()
        return logdet(K @ K if composed else K, s[1], probes=400, seed=seed)

    def dense(s):
        K = (-dense_sqdist(x, x) / exact(s)[0]).exp()
        return torch.logdet((K @ K if composed else K) + exact(s)[1] * torch.eye(60, dtype=torch.float64))

    samples, want = torch.stack([derivatives(partial(lazy, seed=seed)) for seed in range(25)]), derivatives(dense)
    errors = samples.std(0) / 5
    assert ((samples.mean(0) - want).abs() < 4 * errors + 1e-9).all() and (errors < 0.02 * want.abs()).all()


def test_log_determinants_on_numpy_pair_sets_and_complex_matrices():
    x, labels = random(300, 2), np.arange(300) % 3
    lazy, dense = gaussian(lazy_sqdist(x.numpy(), x.numpy())), gaussian(dense_sqdist(x, x)).numpy()
    phases = np.exp(5j * x.numpy()[:, 0])
    for matrix, stored in (
        (lazy.on(kf.pairs.segments(labels)), dense * (labels[:, None] == labels)),
        (lazy * kf.rows(phases) * kf.cols(phases.conj()), dense),
    ):
        value, info = logdet(matrix, 0.2, return_info=True)
        assert (
            value.dtype == np.float64
            and abs(value - np.linalg.slogdet(stored + 0.2 * np.eye(300))[1]) < 4 * info.error < 10
        )
    assert logdet(lazy[:0, :0]) == 0
    assert_close(logdet(lazy[:1, :1], 1), math.log(2))


def test_a_gaussian_process_agrees_with_scikit_learn(device):
    x, z = clouds(800, 20, 2, device=device)
    y = torch.sin(6 * x[:, 0]) * x[:, 1] + 0.1 * torch.randn(800, generator=torch.Generator().manual_seed(0)).to(x)
    logs = torch.tensor([1.0, 0.5, 0.05], dtype=torch.float64, device=device).log().requires_grad_()

    def covariance(a, b):
        return logs[0].exp() * (-lazy_sqdist(a, b) / (2 * logs[1].exp() ** 2)).exp()

    def likelihood(seed=0):
        K, noise = covariance(x, x), logs[2].exp()
        shared = kf.linalg.preconditioner(K, noise)
        fit = y @ solve(K, y, noise, precond=shared)
        return -(fit + logdet(K, noise, seed=seed, precond=shared) + len(x) * math.log(2 * math.pi)) / 2

    kernel = ConstantKernel(1.0) * RBF(0.5) + WhiteKernel(0.05)
    reference = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(as_numpy(x), as_numpy(y))
    want, slopes = reference.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    assert abs(likelihood().item() - want) < 0.02
    assert np.abs(as_numpy(torch.autograd.grad(likelihood(), logs)[0]) - slopes).max() < 0.02 * np.abs(slopes).max()

    mean, deviation = reference.predict(as_numpy(z), return_std=True)
    cross = covariance(x, z).dense()
    assert_close(covariance(z, x) @ solve(covariance(x, x), y, 0.05), mean, 1e-6)
    assert_close((1.05 - (cross * solve(covariance(x, x), cross, 0.05)).sum(0)).sqrt(), deviation, 1e-5)

    optimiser = torch.optim.Adam([logs], lr=0.15)
    for step in range(60):
        optimiser.zero_grad()
        (-likelihood(step)).backward()
        optimiser.step()
    best = GaussianProcessRegressor(kernel, alpha=0).fit(as_numpy(x), as_numpy(y)).log_marginal_likelihood_value_
    assert reference.log_marginal_likelihood(as_numpy(logs)) > best - 3 > want + 100


@pytest.mark.parametrize(
    ("run", "status"),
    [
        (lambda K, **options: eigsh(K * NAN, 2, **options), "not finite"),
        (lambda K, **options: eigsh(K.tril(), 2, **options), "not symmetric"),
        (lambda K, **options: eigsh(K, 2, maxiter=1, **options), "step limit"),
        (lambda K, **options: logdet(K * NAN, **options), "not finite"),
        (lambda K, **options: logdet(K, -0.5, **options), "not positive definite"),
        (lambda K, **options: logdet(K.tril(), 1, maxiter=20, **options), "not symmetric"),
        (lambda K, **options: logdet(K, 0.01, maxiter=2, precond=None, **options), "step limit"),
    ],
)
def test_failures(run, status, device):
    x, seen = random(200, 2, device=device), []
    K = gaussian(lazy_sqdist(x, x))
    with pytest.raises(ConvergenceError) as caught:
        run(K)
    info = run(K, on_failure="report", return_info=True, callback=seen.append)[-1]
    assert caught.value.info.status == info.status == status
    assert status == "not finite" or len(seen) == info.steps


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda K: eigsh(K, 5), ValueError, "k = 5"),
        (lambda K: eigsh(K, 0), ValueError, "1 or more"),
        (lambda K: eigsh(K[1:], 1), ValueError, "square"),
        (lambda K: eigsh(K, 1, which="LM"), ValueError, "magnitude"),
        (lambda K: logdet(K, probes=1), ValueError, "2 or more"),
        (lambda K: logdet(K, precond=np.eye(4)), TypeError, "kf.linalg.preconditioner"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action(lazy_sqdist(np.ones((4, 2)), np.ones((4, 2))))
