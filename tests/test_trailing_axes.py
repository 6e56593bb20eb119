"""Programs on the value of a pair. Each runs unchanged on lazy arrays and on dense ones."""

import numpy as np
import pytest
import scipy.special
import torch
from support import INF, NAN, assert_acts_as_dense, assert_close, clouds, exact, random, stored

import kernfold as kf

RNG = np.random.default_rng(0)
# Two batches of 5 rows and 6 columns, with a 3 by 4 matrix for each pair.
A, B = RNG.random((2, 5, 3, 4)), RNG.random((2, 6, 3, 4))
LAZY, DENSE = kf.rows(A, -3) - kf.cols(B, -3), A[:, :, None] - B[:, None]
TABLE = RNG.random((4, 2))

KEYS = [
    np.s_[..., 0],
    np.s_[..., -1, :],
    np.s_[..., 1, -2],
    np.s_[..., ::2, 1:3],
    np.s_[..., ::-1, 3:0:-2],
    np.s_[..., 5:, :],
    np.s_[:, :, :, None, 1, ..., None],
    np.s_[..., [3, 0, 1, 1, -1]],
    np.s_[..., [[0, 2], [1, 1]], :],
    np.s_[..., [0, 2], [3, 1]],
    np.s_[..., 1, [0, 2]],
    np.s_[..., [True, False, True], 1:],
    np.s_[..., TABLE.T[[0, 1, 0]] > 0.5],
    np.s_[..., []],
    np.s_[..., np.int32(2), np.array(1)],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing(key, device):
    assert LAZY[key].shape == DENSE[key].shape
    assert_close(LAZY[key].dense(device=device), DENSE[key])


NUMPY_PROGRAMS = {
    "reshape": lambda a: a.reshape(2, 5, 6, -1, 6),
    "np.reshape": lambda a: np.reshape(a, (1, 2, 5, 6, 12)),
    "mT": lambda a: a.mT,
    "mT of pairs": lambda a: np.linalg.matrix_transpose(a[..., 0, 0]),
    "transpose": lambda a: np.transpose(a[..., None], (0, 2, 1, 4, 5, 3)),
    "swapaxes": lambda a: np.swapaxes(a, 3, 4).swapaxes(1, 2),
    "moveaxis": lambda a: np.moveaxis(a[..., None], 3, -1),
    "squeeze": lambda a: np.squeeze(a[:1, ..., :1, :]),
    "expand_dims": lambda a: np.expand_dims(a, (0, -2)),
    "flip": lambda a: np.flip(a, (0, 2, 4)),
    "broadcast_to": lambda a: np.broadcast_to(a[:, :1, :, :1], (3, 2, 7, 6, 2, 4)),
    "concatenate": lambda a: np.concatenate([a, a[..., :1, :] > 0, DENSE[..., :2, :]], axis=3),
    "stack": lambda a: np.stack([a, -a, a * a], axis=-2),
    "diagonal": lambda a: np.diagonal(a, 1, -2, -1) + a.diagonal(-1, 4, 3) + np.linalg.diagonal(a, offset=-2),
    "trace": lambda a: np.linalg.trace(a) + np.trace(a, -1, 3, 4),
    "sum": lambda a: np.sum(a, (3, 4)),
    "mean": lambda a: np.mean(a, -2, keepdims=True),
    "prod": lambda a: np.prod(a, -2) + a.prod((-1, -2))[..., None] + a[..., :0, :].prod(-2),
    "min": lambda a: np.min(a, -1) + np.amax(a, (3, 4))[..., None],
    "argmin": lambda a: np.argmin(a, -1) * 10 + a.argmax(-1),
    "any": lambda a: np.any(a > 0.5, -1) ^ np.all(a > -0.5, axis=-1),
    "max of booleans": lambda a: (a > 0.5).max(-1) ^ (a > -0.5).min(-1),
    "count": lambda a: (a > 0).sum(-1) + (a > 0).mean(-1),
    "norms": lambda a: np.stack([np.linalg.norm(a, p, -1) for p in (None, 1, 0, 3, 0.3, -1, INF, -INF)], -1),
    "matrix norms": lambda a: np.stack([np.linalg.norm(a, p, (3, 4)) for p in ("fro", 1, -1, INF, -INF)], -1),
    "vector_norm": lambda a: np.linalg.vector_norm(a, axis=(3, 4), ord=1, keepdims=True),
    "matrix @ matrix": lambda a: a @ a.mT,
    "matrix @ plain": lambda a: a @ TABLE + (a @ TABLE[:, 0])[..., None],
    "plain @ matrix": lambda a: TABLE[:3].T @ a + (TABLE[:3, 0] @ a)[..., None, :],
    "matrix @ plain for each column": lambda a: a @ B[0].mT,
    "vector @ plain": lambda a: a[..., 0, :] @ TABLE + (a[..., 0, :] @ TABLE[:, 0])[..., None],
    "vector @ plain for each row": lambda a: a[..., 0, :] @ A.mT + a[..., 0, :] @ A[0].mT,
    "plain @ vector": lambda a: B[0, :, 0].T @ a[..., 0],
    "stacks of matrices": lambda a: a[..., None, :, :] @ np.stack([a.mT, -a.mT], -3),
    "vecdot": lambda a: np.vecdot(a, a[..., ::-1]) + np.linalg.vecdot(TABLE[:, 0], a),
    "take": lambda a: np.take(a, [2, 0], axis=-1),
    "take_along_axis": lambda a: np.take_along_axis(a, np.stack([a.argmin(-1), a.argmax(-1) - 4], -1), -1),
}


@pytest.mark.parametrize("name", NUMPY_PROGRAMS)
def test_numpy_programs(name, device):
    got, want = NUMPY_PROGRAMS[name](LAZY), NUMPY_PROGRAMS[name](DENSE)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert_close(got.dense(device=device) if isinstance(got, kf.LazyArray) else got, want, 1e-11)


TORCH_PROGRAMS = {
    "views": lambda x, y: torch.permute((x * y).flatten(2).reshape(4, 5, 2, 3), (1, 0, 3, 2))[..., ::2, [1, 1, 0]],
    "cat": lambda x, y: torch.stack([torch.cat([x, y * x], dim=-2).exp(), torch.cat([y, y * x], -2)], 2).sum(1),
    "mean": lambda x, y: torch.mean(x * y, -1, True).squeeze(-1).unsqueeze(2).transpose(2, 3).sum(0),
    "prod": lambda x, y: (x - y).flatten(-2).prod(-1).sum(1),
    "prod with zeros": lambda x, y: ((x - y) - (x - y).amax(-1, keepdim=True)).prod(-1).sum(1),
    "amin": lambda x, y: (torch.amin(x * y, -1) * (x + y).amax((-1, -2))[..., None]).sum(0),
    "norm": lambda x, y: (torch.norm(x - y, dim=-1) + (x - y).norm(3, -1) + torch.linalg.norm(x * y, 1, -1)).sum(1),
    "logsumexp": lambda x, y: torch.logsumexp(x * y * 3, -1).sum(1),
    "softmax": lambda x, y: (torch.softmax(x * y, -2) * y).sum(1),
    "matmul": lambda x, y: torch.matmul(x.mT, (x * y).sin()).sum(1),
    "take_along_dim": lambda x, y: torch.take_along_dim(x * y, (x - y).argmax(-1, keepdim=True), -1).sum(1),
}


@pytest.mark.parametrize("name", TORCH_PROGRAMS)
def test_derivatives(name, device):
    x, y = (random(n, 3, 2, seed=n, device=device, grad=True) for n in (4, 5))
    assert_acts_as_dense(TORCH_PROGRAMS[name], x, y, axis=0, order=1)


@pytest.mark.full
@pytest.mark.parametrize("name", TORCH_PROGRAMS)
def test_second_derivatives(name, device, dtype):
    x, y = (random(n, 3, 2, seed=n, device=device, dtype=dtype, grad=True) for n in (4, 5))
    assert_acts_as_dense(TORCH_PROGRAMS[name], x, y, axis=0, order=2)


def test_joining_broadcasts_rows_against_columns():
    x, y = A[0, :, 0], B[0, :, 0]
    joined = kf.concat([kf.rows(x), kf.cols(y), [7.0]], axis=-1)
    assert_close(joined.dense(), np.concatenate([*np.broadcast_arrays(x[:, None], y), np.full((5, 6, 1), 7)], -1))


def test_norms_have_the_derivative_0_at_0(device):
    x = random(4, 3, device=device, grad=True)
    for order in (2, 1, 3, 0.5, INF):
        (got,) = torch.autograd.grad((kf.rows(x) - kf.cols(x)).norm(order, -1).sum(), x)
        (want,) = torch.autograd.grad(torch.linalg.vector_norm(exact(x)[:, None] - exact(x), order, -1).sum(), x)
        assert_close(got, want)


def test_special_values(device):
    values = np.array([[1, NAN, 0, NAN], [-INF, -INF, -INF, -INF], [INF, 1, INF, 0], [2, 1, 1, 2], [1e30, 1e30, 0, 0]])
    lazy, dense = kf.rows(values), torch.from_numpy(values[:, None])
    for name in ("amin", "amax", "argmin", "argmax", "logsumexp", "softmax"):
        assert_close(getattr(lazy, name)(-1).dense(device=device), getattr(dense, name)(-1))
    assert_close(lazy[..., :0].logsumexp(-1).dense(device=device), np.full((5, 1), -INF))


def test_a_cold_softmax_stays_finite(device):
    x, y = clouds(40, 50, dtype=torch.float32, device=device)
    weights = (kf.rows(x) * kf.cols(y) * 1e12).softmax(-1)
    assert_close(weights.sum((1, 2)), torch.full((40,), 50.0))


def test_weighted_log_sum_exp(device):
    weights = np.array([0.0, 2.0, 0.5, 0.0])
    scores = LAZY + np.array([1e4, 0, 0, INF])
    want = scipy.special.logsumexp(DENSE[..., 1:3], -1, b=weights[1:3])
    assert_close(scores.logsumexp(-1, weights=weights).dense(device=device), want)


def test_labels_as_indices(device):
    rows, cols = torch.tensor([2, 0, 1, -1], device=device), torch.tensor([1, 1, 0, 2, 2], device=device)
    table, values = random(3, 3, device=device, grad=True), random(5, 3, seed=1, device=device, grad=True)
    a_i, b_j = kf.rows(rows), kf.cols(cols)
    got = (kf.take(table, a_i, 0)[..., b_j] * kf.cols(values)[..., a_i]).sum(1)
    want = (table[rows[:, None], cols] * values[:, rows].T).sum(1)
    assert_close(got, want)
    for pair in zip(*(torch.autograd.grad(each.square().sum(), [table, values]) for each in (got, want)), strict=True):
        assert_close(*pair)
    assert_close(kf.take(table, a_i * b_j).dense(), table.flatten()[rows[:, None] * cols])
    one_hot = torch.nn.functional.one_hot
    assert_close(one_hot(b_j, 4).dense(), one_hot(cols[None], 4))


def test_a_lazy_index_reads_only_what_it_chooses():
    labels = kf.rows(np.array([0, 2, 3, -4]))
    assert_close(kf.take([1.0, NAN, 3.0], labels).dense()[:, 0], [1, 3, NAN, NAN])
    assert_close(kf.take([5, 6, 7], labels).dense()[:, 0], [5, 7, 0, 0])
    assert_close(kf.one_hot(labels, 3, dtype=bool).any(-1).dense()[:, 0], [True, True, False, False])


EINSUMS = [
    ("...ab,...cb->...ac", "LL"),
    ("...ab,...ab", "LL"),
    ("zijab,bc->zijca", "LT"),
    ("zijab,zjab->zi", "LB"),
    ("zijab,zjcb,ziad->dzc", "LBA"),
    ("zijab,zijcb,zicd,de->zjie", "LLAT"),
    ("zijab,wjab->wzij", "LB"),
    ("zijab,wijab->wzij", "LL"),
    ("zijab,zjiab->j", "SS"),
    ("zijaa,jj->zija", "SQ"),
    ("zijab->", "L"),
    ("DEFab,bc", "LT"),
]


@pytest.mark.parametrize(("subscripts", "names"), EINSUMS)
def test_einsum(subscripts, names, device):
    plain = {"A": A, "B": B, "T": TABLE, "Q": DENSE[0, :, :5, 0, 0]}
    lazy, dense = ([(plain | {"L": a, "S": a[:, :, :5, :, :3]})[name] for name in names] for a in (LAZY, DENSE))
    got = kf.einsum(subscripts, *lazy, device=device)
    assert isinstance(got, kf.LazyArray) == (
        ">" not in subscripts or set(subscripts.partition(">")[2]) & set("ij.") in ({"."}, {"i", "j"})
    )
    assert_close(stored(got), np.einsum(subscripts, *dense))


def test_einsum_has_derivatives(device, dtype):
    x, y = clouds(4, 5, device=device, dtype=dtype, grad=True)
    assert_acts_as_dense(lambda x, y: torch.einsum("ija,ijb,ijb->bia", x, (x * y).exp(), y), x, y)


def test_einsum_keeps_work_out_of_the_pairs():
    """x W y costs D a pair if W meets one of the points first, and D * D otherwise."""
    x, y, W = RNG.random((50, 8)), RNG.random((60, 8)), RNG.random((8, 8))
    bilinear = np.einsum("...a,...b,ab->...", kf.rows(x), kf.cols(y), W, optimize=True)
    assert_close(bilinear.exp().sum(1), np.exp(x @ W @ y.T).sum(1))
    assert int(kf.explain(bilinear, 1).split("about ")[1].split()[0]) <= 16
