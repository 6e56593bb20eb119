import warnings

import numpy as np
import pykeops
import pytest
import torch
from pykeops.torch import KernelSolve, LazyTensor, Vi, Vj
from pykeops.torch.cluster import from_matrix
from support import assert_close, assert_same_derivatives, dense_gauss, dense_sqdist, exact, random

import kernfold as kf

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

N = 30
EYE = torch.eye(N, dtype=torch.float64)
ALIASES = ["x = Vi(2)", "y = Vj(2)", "b = Vj(2)"]


def gauss(x):
    return (-Vi(x).sqdist(Vj(x))).exp()


@pytest.fixture
def problem(device):
    return random(N, 2, device=device, grad=True), random(N, 2, seed=1, device=device, grad=True)


@pytest.fixture
def solves(monkeypatch):
    """The matrix, the method and the outcome of each call of `kf.linalg.solve`."""
    seen, solve = [], kf.linalg.solve

    def recording(matrix, b, shift, method, **options):
        x, info = solve(matrix, b, shift, method, **options)
        seen.append((matrix, method, info))
        return x, info

    monkeypatch.setattr(kf.linalg, "solve", recording)
    return seen


def test_every_way_to_ask(problem, solves):
    (x, b), options = problem, {"alpha": 0.1, "eps": 1e-12}
    want = torch.linalg.solve(dense_gauss(x, x) + 0.1 * EYE, exact(b))
    symbolic = (-Vi(0, 2).sqdist(Vj(1, 2))).exp()
    for got in [
        gauss(x).solve(b, **options),
        gauss(x).solve(Vj(b), **options),
        gauss(x).solve(LazyTensor(b[:, None]), call=False, **options)(),
        (gauss(x) * Vj(0, 2)).solve(b, var=Vj(0, 2), **options),
        symbolic.solve(Vi(2, 2), alpha=7)(x, x, b, **options),
        (Vj(2, 2) * symbolic * 2 / 2.0).solve(Vi(2, 2), Vj(2, 2), **options)(x, x, b),
        KernelSolve("Exp(-SqDist(x,y))*b", ALIASES, "b", axis=1)(x, x, b, **options),
        KernelSolve("b*Exp(-SqDist(x,y))", [*ALIASES[:2], "b = Vi(2)"], "b")(x, x, b, **options),
    ]:
        assert_same_derivatives(got, want, [x, b], tolerance=1e-8)
    assert all(isinstance(matrix, kf.LazyArray) and info.rank and info.steps < 5 for matrix, _, info in solves)
    assert_close(gauss(x).solve(b[:, 0], **options), want[:, 0], 1e-9)
    x, b = x.numpy(force=True), b.numpy(force=True)
    assert_close(pykeops.numpy.KernelSolve("Exp(-SqDist(x,y))*b", ALIASES, "b", 1)(x, x, b, **options), want, 1e-9)


@pytest.mark.parametrize("twist", [0, 1])
def test_a_matrix_valued_kernel_symmetric_or_not(twist, problem):
    (x, b), alpha = problem, random(N, 1, seed=2, device=problem[0].device).add(3).requires_grad_()
    formula = f"Exp(-SqDist(x,y))*(b+(x-y)*((x-y)|b)+{twist}*x*Sum(b))"
    got = KernelSolve(formula, ALIASES, "b", axis=1)(x, x, b, alpha=alpha, eps=1e-13)
    d = exact(x)[:, None] - exact(x)
    blocks = torch.eye(2) + d[..., None] * d[..., None, :] + twist * exact(x)[:, None, :, None]
    matrix = (dense_gauss(x, x)[..., None, None] * blocks).transpose(1, 2).reshape(2 * N, 2 * N)
    want = torch.linalg.solve(matrix + exact(alpha).repeat_interleave(2).diag(), exact(b).flatten()).view(N, 2)
    assert_same_derivatives(got, want, [x, b, alpha], tolerance=1e-7)


def test_an_unknown_along_both_axes(problem):
    (x, b), v = problem, Vj(0, 2)
    got = (gauss(x) * (v.t() - v)).solve(b, v, alpha=0.5, eps=1e-12)
    laplacian = dense_gauss(x, x).sum(1).diag() - dense_gauss(x, x)
    assert_same_derivatives(got, torch.linalg.solve(laplacian + 0.5 * EYE, exact(b)), [x, b], tolerance=1e-8)


def test_an_indefinite_matrix_gets_another_method(problem, solves):
    x, b = problem
    got = Vi(x).sqdist(Vj(x)).sqrt().solve(b, alpha=0, eps=1e-11)
    assert_close(got, torch.linalg.solve(dense_sqdist(x, x).sqrt(), exact(b)), 1e-7)
    assert [method for _, method, _ in solves] == ["cg", "minres"]


@pytest.mark.parametrize("scale", [1e-20, 1, 1e4])
def test_it_is_as_accurate_as_keops_promises_at_any_scale(scale, device):
    x, b = random(3000, 3, device=device), scale * random(3000, 1, seed=1, device=device, grad=True)
    kernel = (-10 * Vi(x).sqdist(Vj(x)).sqrt()).exp()
    a = kernel.solve(b, alpha=0.1, eps=1e-4)
    assert (kernel @ a + 0.1 * a - b).square().mean().sqrt() < 1e-4 * min(scale, 1)
    (gradient,) = torch.autograd.grad(a, b, 1e-20 * torch.ones_like(a))
    assert (1e20 * (kernel @ gradient + 0.1 * gradient) - 1).square().mean().sqrt() < 1e-4


def test_float32_below_its_precision_is_quiet(problem):
    x, b = (each.detach().float().requires_grad_() for each in problem)
    want = torch.linalg.solve(dense_gauss(x, x) + 0.1 * EYE, exact(b))
    assert_same_derivatives(gauss(x).solve(b, alpha=0.1, eps=1e-9), want, [x, b], tolerance=5e-3)


def test_a_failure_warns_at_the_callers_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gauss(torch.zeros(2, 1)).solve(torch.tensor([[1.0], [0]]), alpha=0)
    assert [(each.filename, "relative residual" in str(each.message)) for each in caught] == [(__file__, True)]


def test_batches_ranges_and_vmap(problem):
    x, b = problem
    x, halves = torch.stack([x, 2 * x]), torch.tensor([[0, 10], [10, N]])
    kernel = (-LazyTensor(x[:, :, None]).sqdist(LazyTensor(x[:, None]))).exp()
    kernel.ranges = from_matrix(halves, halves, torch.eye(2, dtype=torch.bool))
    mask = torch.block_diag(torch.ones(10, 10), torch.ones(N - 10, N - 10))
    want = torch.linalg.solve(dense_gauss(x, x) * mask + EYE, exact(b).expand(2, N, 2))
    assert_close(kernel.solve(b, alpha=1, eps=1e-12), want, 1e-9)
    assert_close((kernel * [1.0, 1.0]).solve(b, alpha=1, eps=1e-12), want, 1e-9)
    mapped = torch.func.vmap(lambda b: kernel.solve(b, alpha=1, eps=1e-12))(torch.stack([b, -b]))
    assert_close(mapped, torch.stack([want, -want]), 1e-9)


@pytest.mark.parametrize(
    ("solve", "words"),
    [
        (lambda x: (Vi(x) | Vj(x[:5])).solve(x), "as many points"),
        (lambda x: gauss(x).solve(2 * Vi(x)), "right-hand side"),
        (lambda x: gauss(x).solve(x, Vj(x)), "symbolic"),
        (lambda x: gauss(x).solve(x, Vj(0, 2)), "linear in the unknown"),
        (lambda x: gauss(x).solve(x, eps=-1), "eps"),
        (lambda x: gauss(x).solve(x, alpha=x), "alpha"),
        (lambda x: KernelSolve("b", ALIASES, "bb", 1)(x, x, x), "nearest is 'b'"),
        (lambda x: KernelSolve("b", ALIASES, "b", 0)(x, x, x), "indexed by"),
    ],
)
def test_refusals(solve, words):
    with pytest.raises(ValueError, match=words):
        solve(random(N, 2))


def test_scipy_takes_a_lazy_tensor():
    from scipy.sparse.linalg import aslinearoperator

    x, y = random(4, 2).numpy(), random(5, 2).numpy()
    operator = aslinearoperator(pykeops.numpy.Vi(x) | pykeops.numpy.Vj(y))
    assert_close(operator @ np.eye(5), x @ y.T)
    assert_close(operator.T @ np.arange(4), y @ x.T @ np.arange(4))


@pytest.mark.parametrize("seed", range(4))
def test_a_small_matrix_that_is_not_symmetric_has_exact_derivatives(seed, device):
    x, b, w = (random(6, 2, seed=3 * seed + at, device=device, grad=True) for at in range(3))
    got = (gauss(2 * x) * Vi(w[:, :1] + 0.5)).solve(b, alpha=0.5, eps=1e-13)
    matrix = dense_gauss(2 * x, 2 * x) * exact(w[:, :1] + 0.5) + 0.5 * torch.eye(6)
    assert_same_derivatives(got, torch.linalg.solve(matrix, exact(b)), [x, b, w], order=2, tolerance=1e-8)


def test_one_point():
    x, b = random(1, 2), random(1, 3)
    assert_close((LazyTensor(x[:, None]) | LazyTensor(x[None])).solve(LazyTensor(b[:, None])), b / (x @ x.T), 1e-6)
