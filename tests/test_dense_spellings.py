"""What users of NumPy and torch write without thinking, against the same line on dense arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
import torch
from support import INF, NAN, assert_close, random, stored
from torch.nn import functional

import kernfold as kf

M, N = 4, 3


def operands(lazy, convert=lambda tensor: tensor):
    x, y, roots = random(M, 3, seed=1, grad=True), random(N, 3, seed=2, grad=True), random(M, 3, 3, seed=3, grad=True)
    points = [convert(each) for each in (x, y, roots - 0.5, torch.arange(M) % 3)]
    if lazy:
        x_i, y_j, a_i, labels = kf.rows(points[0]), kf.cols(points[1]), kf.rows(points[2], -3), kf.rows(points[3])
    else:
        x_i, y_j, a_i, labels = points[0][:, None], points[1][None], points[2][:, None], points[3][:, None]
    d = x_i - y_j
    K = (d**2).sum(-1)
    plain = {"W": random(3, 3, seed=4) + torch.eye(3), "w": random(3, seed=5), "full": random(M, N, 3, seed=6)}
    lines = {"x_i": x_i, "y_j": y_j, "d": d, "K": K, "A": a_i + d[..., None], "Z": K * 1j + d[..., 0], "labels": labels}
    return SimpleNamespace(**lines, **{name: convert(each) for name, each in plain.items()}), [x, y, roots]


def special(v):
    return torch.where(v.d > 0.3, INF, torch.where(v.d < -0.3, -INF, torch.where(v.d > 0.1, NAN, v.d)))


TORCH = [
    lambda v: (v.labels.to(v.W.device, torch.float32), v.labels.to(device="cpu", dtype=torch.float64)),
    lambda v: (torch.where(v.d > 0, other=v.full, input=v.d), v.full.where(condition=v.d > 0, other=v.d)),
    lambda v: (v.K.gather(1, torch.topk(v.K, 2).indices), torch.take_along_dim(v.K, v.K.argmin(0, True), 0)),
    lambda v: ((v.K > 0.5).double() * v.K, (v.K * 9).long(), (v.K * 9).int(), v.K.bool(), v.labels.to(v.W)),
    lambda v: (v.labels.float(), v.labels.half(), v.labels.to(torch.int8), v.labels.type_as(v.K), v.K.to("cpu")),
    lambda v: (v.K * v.K.detach(), v.Z * v.Z.detach(), v.labels.detach(), v.K.clone().contiguous().t()),
    lambda v: (v.K.mul(2).add(v.K, alpha=3).sub(1).div(v.K).neg().clamp_min(-4).clamp_max(-2), v.K.where(v.K.gt(1), 0)),
    lambda v: (
        v.K.masked_fill(v.K > 0.5, 2),
        v.full.masked_fill(v.d > 0, -INF),
        v.labels.masked_fill(v.labels == 1, 7),
    ),
    lambda v: (v.K.sum(1, True), v.K.logsumexp(0, True), torch.sum(input=v.K, dim=1), torch.pow(v.K, exponent=3)),
    lambda v: (v.K.topk(2, dim=0, largest=False).indices, torch.topk(v.K, 2).values),
    lambda v: (torch.zeros_like(v.Z), torch.ones_like(v.K, dtype=torch.int32), torch.full_like(v.d, 0.1) * v.d),
    lambda v: (torch.complex(v.d, v.full), torch.polar(v.K, v.K * 3), torch.view_as_real(v.Z)),
    lambda v: torch.view_as_complex(v.d[..., :2].contiguous()),
    lambda v: (special(v).nan_to_num(1, 2, 3), special(v).detach().nan_to_num()),
    lambda v: (*v.d.unbind(-1), *v.d.split([1, 2], -1), *v.d.chunk(2, -1), *v.K.split(3)),
    lambda v: (v.x_i.expand(-1, N, -1), v.y_j.expand_as(v.d), v.A.view(M, N, 9).unflatten(-1, (1, 9))),
    lambda v: (v.d.roll(1, -1), v.A.flatten(2).cumsum(-1), (v.d > 0).cumsum(dim=2), torch.diff(v.A, dim=-2)),
    lambda v: (v.A.tril(-1), torch.triu(v.K, diagonal=1), v.d.diag_embed(), torch.diag(v.K, -1)),
    lambda v: (v.A.diagonal(dim1=-2, dim2=-1), v.d.gather(-1, v.d.argmax(-1, keepdim=True))),
    lambda v: (torch.linalg.cross(v.x_i, v.y_j), v.d.cross(v.full, dim=-1)),
    lambda v: torch.linalg.slogdet(v.A),
    lambda v: (v.A * v.Z[..., None, None] + v.W).slogdet(),
    lambda v: (torch.linalg.solve(v.A + v.W, v.full), torch.linalg.solve(A=v.A + v.W, B=v.A, left=False)),
    lambda v: torch.linalg.solve_triangular(v.A + 3, v.d[..., None], upper=False),
    lambda v: torch.linalg.solve_triangular(v.W, v.A, upper=True, left=False, unitriangular=True),
    lambda v: torch.linalg.solve_triangular(v.A, v.W, upper=False, unitriangular=True),
    lambda v: torch.cholesky_solve(v.d[..., None], (v.A + 3).triu(), upper=True),
    lambda v: (v.K.var(1), v.K.std(dim=0, keepdim=True), v.d.var(-1, unbiased=False), v.Z.var(), v.A.std((-1, -2))),
    lambda v: (torch.count_nonzero(v.d > 0, 1), v.d.log_softmax(-1), torch.softmax(v.labels, 0, torch.float64)),
    lambda v: functional.linear(functional.gelu(functional.linear(v.d, v.W, v.w)), v.w),
    lambda v: (functional.gelu(v.d, approximate="tanh"), functional.silu(v.d), functional.logsigmoid(v.d)),
    lambda v: (functional.leaky_relu(v.d, 0.2), functional.elu(v.d, 2.0), torch.special.ndtr(v.d)),
    lambda v: (functional.normalize(v.d, dim=-1), functional.cosine_similarity(v.x_i, v.y_j, dim=2)),
    lambda v: (functional.cosine_similarity(v.w, v.d[..., :1], dim=-1), functional.embedding(v.labels, v.W)),
]
NUMPY = [
    lambda v: (np.add.reduce(v.d), np.logaddexp.reduce(v.K, axis=None), np.maximum.reduce(v.d, -1, keepdims=True)),
    lambda v: (np.take_along_axis(v.K, v.K.argmin(1, keepdims=True), 1), v.K.sum(axis=0, out=None)),
    lambda v: np.linalg.slogdet((v.A > 0) + np.eye(3, dtype=np.uint8)[::-1] * 9),
    lambda v: (v.K.dot(v.w), np.dot(v.d, v.W), np.dot(v.K, 2), np.dot(v.w, v.A), np.cross(v.w, v.d)),
    lambda v: (np.zeros_like(v.labels), np.full_like(v.labels, 2.5), v.K.copy().astype(np.float32, copy=False)),
    lambda v: (np.var(v.K, axis=1), v.d.std(-1, ddof=1), v.K.std(), v.labels.var(0), v.K.sum(1, np.float32)),
    lambda v: (*np.split(v.d, 3, -1), *np.split(v.K, [1]), np.roll(v.d, -4, axis=-1), np.diff(v.d > 0, 2)),
    lambda v: (np.tril(v.K, k=1), np.cumsum(v.d, -1), v.d.take([2, 0], -1), *divmod(v.d, 0.3), np.fabs(v.labels)),
    lambda v: (np.linalg.slogdet(v.A * 1e-200).logabsdet, np.linalg.slogdet(v.A * 1e-200).sign),
    lambda v: (*np.linalg.slogdet(v.A * 0), np.linalg.matrix_norm(v.A, keepdims=True), np.sum(a=v.K, axis=1)),
    lambda v: (np.nan_to_num(np.where(v.d > 0, NAN, v.d), nan=5), scipy.special.log_expit(v.d)),
]


def results(line, values):
    found = line(values)
    return [stored(each) for each in (found if isinstance(found, tuple) else [found])]


@pytest.mark.parametrize("line", TORCH)
def test_torch_spellings(line):
    (lazy, inputs), (dense, twins) = operands(True), operands(False)
    for got, want in zip(results(line, lazy), results(line, dense), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want, 1e-10)
        if want.requires_grad:
            weight = random(*want.shape, seed=9, dtype=want.dtype)
            gradients = (
                torch.autograd.grad(value, leaves, weight, retain_graph=True, materialize_grads=True)
                for value, leaves in ((got, inputs), (want, twins))
            )
            for pair in zip(*gradients, strict=True):
                assert_close(*pair, 1e-9)


@pytest.mark.parametrize("line", NUMPY)
def test_numpy_spellings(line):
    lazy, dense = (operands(is_lazy, lambda tensor: tensor.detach().numpy())[0] for is_lazy in (True, False))
    for got, want in zip(results(line, lazy), results(line, dense), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want)


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match=r"`diag_embed` with these arguments.*'offset'"):
        torch.diag_embed(operands(True)[0].d, offset=1)


def test_properties_follow_the_framework():
    tensor, array = operands(True)[0], operands(True, lambda tensor: tensor.detach().numpy())[0]
    assert (tensor.d.size(), tensor.d.size(-1), tensor.d.dim(), tensor.d.numel()) == ((M, N, 3), 3, 3, M * N * 3)
    assert (array.d.size, np.size(array.d, 0), array.d.device) == (M * N * 3, M, "cpu")
    assert tensor.d.device == torch.device("cpu")
    assert tensor.d.requires_grad and not tensor.labels.requires_grad and not tensor.d.detach().requires_grad
    assert tensor.Z.sum(1).requires_grad and not tensor.Z.detach().sum(1).requires_grad
    assert tensor.Z.is_complex() and np.iscomplexobj(array.Z) and np.isrealobj(array.K)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (lambda v: torch.vmap(lambda at: v.K[:, at].sum(1))(torch.eye(2, dtype=int)), "Index the points"),
        (lambda v: v.K.gather(1, torch.zeros(2, 2, dtype=int)), "4 entries"),
        (lambda v: v.K.to("cuda"), "Move its inputs"),
        (lambda v: v.K.log_softmax(1), "K - K.logsumexp"),
        (lambda v: v.K.cumsum(1), "not a trailing axis"),
        (lambda v: v.d.tril(), "kf.row_index"),
        (lambda v: v.d.split([1, 1], -1), "add up to 3"),
        (lambda v: v.d.dot(v.d), "kf.einsum"),
        (lambda v: v.d[..., :2].cross(v.d[..., :2], dim=-1), "3-vectors"),
    ],
)
def test_refusals_name_a_remedy(line, message):
    with pytest.raises(ValueError, match=message):
        line(operands(True)[0])
