"""The arguments and the options of a call."""

import math

import numpy as np
import pykeops
import pytest
import torch
from pykeops.torch import Genred, Vi, Vj
from support import assert_close, assert_same_derivatives, clouds, dense_gauss, exact, random

import kernfold as kf
from kernfold.runtime import dispatch

ALIASES = ["x = Vi(3)", "y = Vj(3)", "p = Pm(1)"]
SCALED = Genred("x*y*p", ALIASES, axis=1)
(X, Y), P = clouds(4, 5), random(1)
WANT = X * Y.sum(0) * P


def test_arguments_are_converted_where_the_meaning_is_clear():
    for p in (P[0], P[None], P[None, None], torch.nn.Parameter(P)):
        assert_close(SCALED(X, Y, p), WANT)
    assert_close(SCALED(X.float(), Y, P), WANT.float())
    assert_close(SCALED((9 * X).long(), Y, torch.tensor([2])), (9 * X).floor() * Y.sum(0) * 2)
    assert_close(Genred("x*y", ["x = Vi(1)", "y = Vj(1)"])(X[:, 0], Y[:, 0]), Y[:, :1] * X[:, 0].sum())
    matrices = random(2, 3, 3)
    product = Genred("MatVecMult(S,x)", ["S = Pm(9)", "x = Vi(3)"], axis=1)
    assert_close(product(matrices[0], X), X @ matrices[0].T)
    assert_close(product(matrices, X[None]), X @ matrices.mT)


def test_batch_axes_broadcast():
    x, y, p = random(2, 1, 4, 3), random(1, 3, 5, 3, seed=1), random(2, 3, 1, seed=2)
    assert_close(SCALED(x, y, p), x * y.sum(2, True) * p[..., None])
    assert_close(SCALED(x, Y, P), x * Y.sum(0) * P)
    assert_close(Genred("x", ALIASES, axis=1)(x, y, p), 5 * x.expand(2, 3, 4, 3))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((X, Y), "takes 3 array"),
        ((X, Y[:, :2], P), r"Argument 1 is declared as Vj\(3\)"),
        ((X, Y, X[:, :1]), r"Argument 2 is declared as Pm\(1\)"),
        ((X, Y, 2.0), "Argument 2 cannot be a float"),
        ((X.numpy(), Y, P), "Argument 0 cannot be a ndarray"),
        ((X.expand(2, 4, 3), Y.expand(3, 5, 3), P), "batch axes"),
    ],
)
def test_wrong_arguments_are_refused(args, words):
    with pytest.raises(ValueError, match=words):
        SCALED(*args)


def test_an_argument_that_the_kernel_does_not_read_has_the_gradient_zero():
    inputs = [each.clone().requires_grad_() for each in (X, Y, P)]
    for formula in ("y", "Grad(x|y,x,1)"):
        gradients = torch.autograd.grad(Genred(formula, ALIASES, axis=1)(*inputs).sum(), inputs)
        assert [each.unique().tolist() for each in gradients] == [[0], [4], [0]]


def test_accumulators_keep_their_meaning(device):
    terms = torch.tensor([2.0**24, *[1.0] * 20], device=device)[:, None]
    assert Vj(terms).sum(1).item() != 2**24 + 20
    for options in ({"dtype_acc": "float64"}, {"use_double_acc": True}, {"sum_scheme": "kahan_scheme"}):
        for total in (Vj(terms).sum(1, **options), Genred("y", ["y = Vj(1)"], axis=1, **options)(terms)):
            assert (total.item(), total.dtype) == (2**24 + 20, torch.float32)
    terms = torch.tensor([1, *[1e-16] * 30], dtype=torch.float64, device=device)[:, None]
    assert Vj(terms).sum(1).item() != Vj(terms).sum(1, sum_scheme="kahan_scheme").item() == math.fsum(terms[:, 0])


@pytest.mark.parametrize("options", [{"dtype_acc": "float64"}, {"sum_scheme": "kahan_scheme"}], ids=str)
def test_accumulators_hold_for_gradients_and_solves(options, device, launches):
    x, b = (random(20, 2, seed=seed, dtype=torch.float32, device=device, grad=True) for seed in (0, 1))
    got = (-Vi(x).sqdist(Vj(x))).exp().solve(b, alpha=1, **options)
    want = torch.linalg.solve(dense_gauss(x, x) + torch.eye(20), exact(b))
    assert_same_derivatives(got, want, [x, b])
    sums = [each for launch in launches if launch.extent.cols == 20 for each in launch.problem.reductions]
    kinds = {(each.name, each.formulas[0].dtype) for each in sums}
    assert kinds == {("sum", "float64") if "dtype_acc" in options else ("compensated sum", "float32")}


def test_hints_are_accepted():
    hints = {"enable_chunks": False, "use_fast_math": False, "sum_scheme": "direct_sum"}
    assert_close(Genred("x*y*p", ALIASES, axis=1, rec_multVar_highdim=1, **hints)(X, Y, P), WANT)
    assert_close(Vi(X).min(0, **hints), X.amin(0, True))


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("sum", {"dtype_acc": "float32"}, ValueError),
        ("sum", {"dtype_acc": "float64", "use_double_acc": True}, ValueError),
        ("sum", {"sum_scheme": "pairwise"}, ValueError),
        ("min", {"sum_scheme": "kahan_scheme"}, ValueError),
        ("argmax", {"dtype_acc": "float64"}, ValueError),
        ("sum", {"backend": "gpu"}, ValueError),
        ("sum", {"out": torch.empty(4, 2, dtype=torch.float64)}, ValueError),
        ("sum", {"out": torch.empty(4, 3)}, ValueError),
        *(("sum", {name: None}, TypeError) for name in ("dtype", "cuda_type", "keepdim", "alpha")),
    ],
)
def test_wrong_options_are_refused(name, options, error):
    with pytest.raises(error, match=next(iter(options))):
        getattr(Vi(X), name)(1, **options)


def test_ignored_arguments_are_mentioned_unless_quiet(capsys, monkeypatch):
    for verbose in (True, False):
        monkeypatch.setattr(pykeops, "verbose", not verbose)
        pykeops.set_verbose(verbose)
        assert_close(Genred("x*y*p", ALIASES, axis=1, cuda_type="float")(X, Y, P), WANT)
        assert ("cuda_type is ignored" in capsys.readouterr().out) == verbose


def test_out_is_overwritten(device):
    x, y = clouds(4, 5, device=device)
    score, dense, whole = Vi(x) | Vj(y), x @ y.T, x.new_ones(6, 2)
    out = whole[1:5, :1]
    assert score.sum(1, out=out) is out
    assert_close(whole[:, 0], torch.cat([x.new_ones(1), dense.sum(1), x.new_ones(1)]))
    values, indices = score.min_argmin(1, out=whole[:4])
    assert_close(whole[:4], torch.cat([values, indices], 1))
    assert_close(score.logsumexp(1, out=whole[:4]), whole[:4, :1] + whole[:4, 1:].log())
    score.argmax(1, out=out)
    assert_close(out[:, 0].long(), dense.argmax(1))
    buffer = np.empty((4, 3))
    assert pykeops.numpy.Vi(X.numpy()).sum(1, out=buffer) is buffer and np.array_equal(buffer, X)


def test_out_may_be_used_again_under_autograd():
    x, out = X.clone().requires_grad_(), torch.empty_like(X)
    for _ in range(2):
        assert_close(torch.autograd.grad((Vi(x) ** 2 * Vj(Y)).sum(1, out=out).sum(), x)[0], 2 * X * Y.sum(0))


def test_out_must_hold_every_index():
    with pytest.raises(ValueError, match="cannot hold each of 300 indices"):
        Vj(random(300, 1).bfloat16()).argmin(1, out=torch.empty(1, 1).bfloat16())


@pytest.fixture
def asked_gpus(monkeypatch):
    """As if there were GPUs: the CPU stands in, and this lists which were asked for."""
    asked = []

    def launch_for(problem, extent, gpu):
        asked.append(gpu)
        return dispatch.launch_for(problem, extent, None)

    monkeypatch.setattr("kernfold.frameworks.place.launch_for", launch_for)
    monkeypatch.setattr(kf, "gpu_count", lambda: 4)
    monkeypatch.setattr(pykeops.config, "gpu_available", True)
    return asked


def test_host_arrays_go_through_the_gpu_that_the_options_choose(asked_gpus, monkeypatch):
    for options in [{}, {"backend": "CPU"}, {"device_id": 2}, {"backend": "GPU_2D_host"}]:
        assert_close(SCALED(X, Y, P, **options), WANT)
    monkeypatch.setattr(pykeops, "default_device_id", 3)
    Vi(X).argKmin(2, 0)
    pykeops.config.gpu_available = False
    Vi(X).argKmin(2, 0)
    Vi(X).argKmin(2, 0, backend="GPU_1D")
    assert asked_gpus == [0, None, 2, 0, 3, None, 3]


def test_a_solve_runs_on_the_chosen_gpu(asked_gpus):
    x = X.numpy()
    (pykeops.numpy.Vi(x) | pykeops.numpy.Vj(x)).solve(x, alpha=1, device_id=1)
    assert set(asked_gpus) == {1}


@pytest.mark.parametrize(("home", "backend"), [("cpu", "auto"), ("cuda", "CPU")])
def test_a_solve_moves_its_tensors_once(home, backend, gpu, monkeypatch):
    x, alpha = (each.to(home, copy=True).requires_grad_() for each in (X, P))
    seen, solve = [], kf.linalg.solve
    monkeypatch.setattr(kf.linalg, "solve", lambda K, b, *args, **more: seen.append(b) or solve(K, b, *args, **more))
    got = (Vi(x) | Vj(x)).solve(x, alpha=alpha, eps=1e-13, backend=backend)
    assert got.device == x.device != seen[0].device
    assert_same_derivatives(got, torch.linalg.solve(exact(x @ x.T) + exact(alpha) * torch.eye(4), exact(x)), [x, alpha])


def test_asking_for_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(kf, "gpu_count", lambda: 0)
    with pytest.raises(KeyError, match="needs a GPU"):
        SCALED(X, Y, P, backend="GPU")


def test_tensors_on_a_gpu(gpu, launches):
    x, y, p = (each.to(gpu).requires_grad_() for each in (X, Y, P))
    for backend, where in [("auto", "cuda"), ("GPU_1D_device", "cuda"), ("CPU", "CPU")]:
        got = SCALED(x, y, p, backend=backend, device_id=x.get_device())
        assert got.is_cuda and launches[-1].describe_device().startswith(where)
        assert_close(got, WANT)
        assert_close(torch.autograd.grad(got.sum(), x)[0], WANT / X)
    assert not SCALED(X, Y, P).is_cuda and launches[-1].describe_device().startswith("cuda")
    with pytest.raises(ValueError, match="one device"):
        SCALED(x, Y, P)
    with pytest.raises(ValueError, match="device_id is 7"):
        SCALED(x, y, p, device_id=7)
