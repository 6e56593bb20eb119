import copy
import pickle

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_derivatives, clouds, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf
from kernfold.formula.node import COL, ROW

X, Y = (points.numpy() for points in clouds(5, 8))


def test_shapes_follow_dense_code():
    points = np.ones((2, 5, 3, 4))
    assert kf.rows(points).shape == (2, 5, 3, 1, 4)
    assert kf.cols(points, axis=-3).shape == (2, 1, 5, 3, 4)
    assert kf.rows(points, axis=1).T.shape == (2, 1, 5, 3, 4)
    assert kf.rows(np.ones(5)).shape == (5, 1)
    d2 = lazy_sqdist(X, Y)
    assert (d2.shape, d2.ndim, len(d2), d2.dtype) == ((5, 8), 2, 5, np.float64)
    assert d2[..., None].shape == d2[:, :, None].shape == (5, 8, 1)
    assert repr(d2) == "LazyArray(shape=(5, 8), dtype=float64, NumPy on cpu)"


def test_a_matrix_for_each_point():
    a, b = np.random.default_rng(0).random((2, 6, 3, 4))
    lazy, dense = kf.rows(a, axis=-3) * kf.cols(b, axis=-3), a[:, None] * b
    for axis in (-1, 2, (2, 3)):
        assert_close(lazy.sum(axis).dense(), dense.sum(axis))
    assert_close((lazy / lazy.sum(-2, keepdims=True)).sum(1), (dense / dense.sum(-2, keepdims=True)).sum(1))


def _unaligned(array):
    raw = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    raw[...] = array
    return raw


NUMPY_VIEWS = {
    "reversed": lambda a: a[::-1, ::-1],
    "strided": lambda a: a[::2],
    "Fortran": np.asfortranarray,
    "broadcast and read-only": lambda a: np.broadcast_to(a[0], a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": _unaligned,
    "list": np.ndarray.tolist,
}
TORCH_VIEWS = {
    "transposed": lambda t: t.T.contiguous().T,
    "strided and offset": lambda t: t[1::2],
    "expanded": lambda t: t[:1].expand(8, 3),
    "negated": lambda t: torch.complex(t, t).conj().imag,
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("view", NUMPY_VIEWS)
def test_numpy_arrays_of_any_stride(view, device):
    y = NUMPY_VIEWS[view](Y)
    got = lazy_sqdist(X, y).matmul(y, device=device)
    assert type(got) is np.ndarray
    assert_close(got, ((X[:, None] - y) ** 2).sum(-1) @ y)


@pytest.mark.parametrize("view", TORCH_VIEWS)
def test_tensors_of_any_stride(view, device):
    x, y = clouds(5, 8, device=device)
    y = TORCH_VIEWS[view](y)
    got = lazy_sqdist(x, y).sum(1)
    assert got.device == x.device
    assert_close(got, dense_sqdist(x, y).sum(1))


@pytest.mark.parametrize("array", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize("base", ["float32", "float64", "int32", "bool"])
def test_dtypes_promote_as_in_dense_code(array, base):
    x = array(np.array([[1.0], [2.0], [3.0]]).astype(base))
    operands = [2, 2.5, True, np.float32(2), np.float64(2), np.int64(2)]
    operands += [array(np.full(shape, 2, dtype)) for shape in [(), (1,)] for dtype in ("float32", "float64", "int64")]
    for operand in operands:
        for program in (lambda a, b: a * b, lambda a, b: a / b, lambda a, b: a < b):
            lazy, dense = program(kf.rows(x), operand), program(x[:, None], operand)
            assert lazy.dtype == dense.dtype, (operand, lazy)
            assert_close(lazy.dense(), dense)


@pytest.mark.parametrize("xp", [np, torch])
def test_framework_functions_and_reflected_operators(xp):
    x, y, w = (xp.asarray(array) for array in (X, Y, Y[0]))

    def program(x_i, y_j):
        u = xp.exp(w * x_i) - xp.sqrt(w / y_j) + xp.sin(w - x_i) * xp.cos(w + y_j) + xp.abs(w**y_j - 0.5)
        return xp.sum(xp.where(w < x_i, xp.log(xp.square(u)), -u), -1)

    lazy, dense = program(kf.rows(x), kf.cols(y)), program(x[:, None], y[None])
    assert_close(xp.sum(lazy, 1), dense.sum(1))
    assert_close(xp.argmin(lazy, 0), dense.argmin(0))
    assert_close(xp.matmul(lazy, y), dense @ y)
    assert_close(x.T @ lazy, x.T @ dense)


def test_a_list_keeps_the_precision_of_the_formula(device):
    x = torch.asarray(X, device=device)
    assert_close((kf.rows(x) * [0.1, 0.2, 3]).sum(1), X * [0.1, 0.2, 3], 1e-15)
    assert_close(kf.where(kf.rows(x) > 0.5, [0.1], kf.rows(x)).sum(1), np.where(X > 0.5, 0.1, X), 1e-15)
    assert (kf.rows(x.float()) * [0.1, 0.2, 3]).dtype == torch.float32


def test_formulas_of_indices_take_the_framework_of_what_they_join():
    i, j = kf.row_index(5), kf.col_index(8)
    single = lazy_sqdist(*clouds(5, 8, dtype=torch.float32))
    for term in ((i - j) / 2, (i == j) * 1e9, kf.where(i == j, 0.0, 1.0)):
        assert (single * term).dtype == (term * torch.ones(8)).dtype == (term @ torch.ones(8)).dtype == torch.float32
        assert (term * np.ones(8, np.float32)).dtype == np.float64
    assert (single * (i.astype("float64") - j)).dtype == torch.float64
    assert (kf.row_index(2**32) - kf.col_index(2**32)).shape == (2**32, 2**32)


def test_torch_spellings():
    x, y = clouds(5, 8)
    lazy, dense, sevens = lazy_sqdist(x, y), dense_sqdist(x, y), torch.full((5, 8), 7.0)
    assert_close(sevens.where(lazy > 0.5, 0.0).dense(), sevens.where(dense > 0.5, 0.0))
    assert_close(torch.nn.functional.softmax(lazy, dim=1) @ y, dense.softmax(1) @ y)


@pytest.mark.parametrize("xp", [np, torch])
def test_a_broadcast_view_is_not_copied_for_all_pairs(xp, launches):
    x = xp.asarray(np.linspace(0, 1, 5000))
    lazy = kf.rows(x) * xp.broadcast_to(x, (5000, 5000))
    assert_close(lazy.sum(1), x * x.sum())
    assert [leaf.attr[1] for leaf in launches[0].problem.operands] == [(ROW,), (COL,)]


def test_astype():
    assert_close((kf.rows(X) * 10).astype(np.int32).astype("float32").sum(0), (X * 10).astype(np.int32).sum(0)[None])


def test_arrays_are_held_by_reference():
    y = Y.copy()
    d2 = lazy_sqdist(X, y)
    y += 1
    assert_close(d2.dense(), ((X[:, None] - y) ** 2).sum(-1))


@pytest.mark.parametrize("array", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_copies_reduce_alike(array):
    d2 = lazy_sqdist(array(X), array(Y))
    for twin in (copy.deepcopy(d2), pickle.loads(pickle.dumps(d2))):
        assert_close((twin - d2 / 2).sum(1), d2.sum(1) / 2)


def test_explain(device):
    d2 = lazy_sqdist(*clouds(3000, 4000, dtype=torch.float32, device=device))
    plan = kf.explain((-d2).exp(), axis=0)
    assert "4,000 kept x 3,000 reduced" in plan and "1 exp a pair" in plan
    assert ("CPU (" if device == "cpu" else "cuda:0") in plan
    assert "kmin, k = 7" in kf.explain(d2, dim=1, reduction="kmin", k=7)
    assert ("void @fold(" if device == "cpu" else "__global__") in kf.explain(d2, 1, source=True)


FUNC_PROGRAMS = {
    "slices": lambda K: K[1:, [2, 0]].sum(1) + K.diagonal()[1:],
    "both axes": lambda K: K.logsumexp((0, 1)) + K.amax((0, 1)) + K.norm(),
    "prod": lambda K: (K * (K > 0.3)).prod(1),
    "complex": lambda K: (1j * K).exp().sum(1).imag,
}


@pytest.mark.parametrize("name", FUNC_PROGRAMS)
def test_torch_func_goes_through_the_steps_around_a_kernel(name, device):
    x, y = clouds(4, 5, device=device)
    batch = torch.stack([x, x * 0.5])
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        got, want = (
            torch.func.vmap(transform(lambda x, sqdist=sqdist: FUNC_PROGRAMS[name](sqdist(x, y))))(batch)
            for sqdist in (lazy_sqdist, dense_sqdist)
        )
        assert_close(got, want)


def test_a_plain_array_becomes_lazy_in_its_own_shape(device):
    x, y = (random(*shape, device=device, grad=True) for shape in ((2, 4, 1, 3), (5, 3)))
    lazy = kf.asarray(x, trailing=1) * kf.asarray(y, trailing=1)
    assert lazy.shape == (2, 4, 5, 3)
    assert_same_derivatives(lazy.sum(2), exact(x * y).sum(2), [x, y])
    assert_same_derivatives(kf.asarray(y).logsumexp(0), exact(y).logsumexp(0), [y])
    with pytest.raises(ValueError, match="Cannot have -1 trailing axes"):
        kf.asarray(y, -1)
