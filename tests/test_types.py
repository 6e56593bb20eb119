"""Integers, half precision, promotion and accumulators."""

import itertools
import operator

import numpy as np
import pytest
import torch
from support import assert_close, clouds, dense_gauss, exact, lazy_gauss, lazy_sqdist, random

import kernfold as kf

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
NUMPY_DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
# torch does no arithmetic on wider unsigned integers.
TORCH_DTYPES = [name for name in [*NUMPY_DTYPES, "bfloat16"] if name not in ("uint16", "uint32", "uint64")]
FRAMEWORKS = pytest.mark.parametrize(
    ("xp", "names"), [(np, NUMPY_DTYPES), (torch, TORCH_DTYPES)], ids=["numpy", "torch"]
)
SCALARS = [True, 2, 2.5, 2j, np.True_, np.int8(2), np.uint32(2), np.float16(2), np.float64(2), np.complex64(2)]


def _array(xp, values, name):
    return xp.asarray(values, dtype=getattr(xp, name))


def _dtype_of(dense):
    """complex32 is one of torch's experiments, in which hardly anything works."""
    return torch.complex64 if dense.dtype is torch.complex32 else dense.dtype


@FRAMEWORKS
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_all_pairs_of_dtypes_promote_as_in_dense_code(xp, names):
    for first, second in itertools.product(names, names):
        x, y = _array(xp, [1, 0], first), _array(xp, [1, 1], second)
        for combine in (operator.mul, operator.eq):
            assert combine(kf.rows(x), kf.cols(y)).dtype == combine(x, y).dtype, (first, second)
        assert (kf.rows(x) / kf.cols(y)).dtype == (x / y).dtype, (first, second)
        assert (kf.rows(x) * y[0]).dtype == _dtype_of(x * y[0]), (first, second)
        assert kf.stack([kf.rows(x), kf.cols(y)], -1).dtype == xp.stack([x, y]).dtype, (first, second)
    for name, scalar in itertools.product(names, SCALARS):
        x = _array(xp, [1, 0], name)
        dense = x * (scalar.item() if xp is torch and isinstance(scalar, np.generic) else scalar)
        assert (kf.rows(x) * scalar).dtype == _dtype_of(dense), (name, scalar)


@FRAMEWORKS
def test_functions_and_reductions_have_the_dtypes_of_dense_code(xp, names):
    for name in names:
        dense = _array(xp, [[[1, 0]], [[1, 1]]], name)
        lazy = kf.rows(dense[:, 0])
        for program in (
            xp.exp,
            xp.real,
            lambda a: a.sum(-1),
            lambda a: a.prod(-1),
            lambda a: a.sum(0),
            lambda a: a.sum(),
        ):
            assert program(lazy).dtype == program(dense).dtype, name
        assert_close(lazy.dense() == dense, np.ones((2, 1, 2), bool))


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap_as_in_dense_code(name, device):
    info = np.iinfo(name)
    x = np.array([info.min, info.max, info.max // 2 + 1, 0, 3, 100], name)

    def program(a, b):
        mixed = (a * b + a - b) ** 2 ^ ~a
        parts = [
            mixed,
            -a * b,
            np.where(a - b < a, a, b),
            (a + b > 7).astype(name),
            (a + b).astype("int8").astype(name),
        ]
        if name != "uint64":
            parts += [abs(a + b), (a + b) // (b | 1), (a - b) % (b | 1), (a + b) >> 1, a + b << 3, np.maximum(a + b, b)]
        return np.stack(parts, -1)

    with np.errstate(all="ignore"):
        lazy, dense = program(kf.rows(x), kf.cols(x)), program(x[:, None], x[None])
    assert_close(lazy.dense(device=device), dense)
    lazy, dense = lazy[..., :2], dense[..., :2]
    names = ["sum", "min", "argmax", "mean", "prod"]
    for reduction, got in zip(names, lazy.reduce(names, 1, device=device), strict=True):
        want = getattr(dense, reduction)(1)
        assert got.dtype == want.dtype
        assert_close(got, want, 1e-9)
    assert_close(lazy[..., 0].matmul(x, device=device), dense[..., 0] @ x)
    assert_close(
        (lazy.max(-1) + lazy.argmin(-1).astype(name)).dense(device=device),
        dense.max(-1) + dense.argmin(-1).astype(name),
    )


def test_small_integers_compare_with_any_number():
    x = np.array([0, 200], np.uint8)
    assert_close(((kf.rows(x) < 300) & (kf.rows(x) > -1)).dense(), [[True], [True]])


def test_booleans_as_data(device):
    x, y = np.array([True, False, True]), np.array([False, False, True, True])
    lazy, dense = kf.rows(x) & kf.cols(y), x[:, None] & y
    for name, axis in itertools.product(("min", "max", "argmax", "sum", "mean"), (0, None)):
        got, want = getattr(lazy, name)(axis, device=device), getattr(dense, name)(axis)
        assert got.dtype == want.dtype
        assert_close(got, want)
    assert (lazy @ y).dtype == bool
    assert_close(lazy.matmul(y, device=device), dense @ y)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_stored_narrow_and_computed_wide(half, device, launches):
    x, y = clouds(20, 3000, device=device, dtype=half, grad=True)
    lazy, dense, eps = lazy_gauss(x, y), dense_gauss(x, y), torch.finfo(half).eps
    programs = [
        lambda K, y: K @ y,
        lambda K, y: K.softmax(1) @ y,
        lambda K, y: K.mean(1),
        lambda K, y: K.logsumexp(1),
        lambda K, y: K.amax(1),
    ]
    for program in programs:
        got, want = program(lazy, y), program(dense, exact(y))
        assert got.dtype == half
        # One rounding, of the result.
        assert ((exact(got) - want).abs() <= 0.51 * eps * want.abs()).all()
    assert {leaf.attr[2] for leaf in launches[0].problem.operands} == {str(half).removeprefix("torch.")}
    got, want = (torch.autograd.grad((K @ values).sum(), x)[0] for K, values in ((lazy, y), (dense, exact(y))))
    assert got.dtype == half
    assert_close(exact(got), exact(want), 2 * eps)


def test_a_mean_of_halves_does_not_overflow():
    assert (kf.rows(np.full(1000, 1000, np.float16)) * 1).mean() == np.float16(1000)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_astype_rounds_and_comparisons_see_rounded_values(half, device):
    x, y = (random(n, seed=n, device=device, dtype=torch.float32) for n in (30, 40))
    got = (kf.rows(x) * kf.cols(y)).astype(half).astype(torch.float32).dense()
    assert torch.equal(got, (x[:, None] * y).to(half).float())
    x, y = x.to(half), y.to(half)
    product = kf.rows(x) * kf.cols(y)
    assert (product == x[:, None] * y).all()
    assert torch.equal(product.astype(half).astype("float32").dense(), (x[:, None] * y).float())


def test_a_wider_accumulator(device):
    """Each group of four terms adds up to 2, which float32 loses beside the large ones."""
    terms = np.tile(np.array([2.0**30, 1, 1, -(2.0**30)], np.float32), 50)
    lazy, wide = kf.rows(np.ones(3, np.float32)) * kf.cols(terms), {"acc_dtype": "float64", "device": device}
    results = [
        lazy.sum(1, **wide),
        lazy.mean(1, **wide) * 200,
        lazy.matmul(np.ones(200, np.float32), **wide),
        kf.einsum("ij->i", lazy, **wide),
        kf.rows(np.tile(terms[:4], (3, 1))).sum(-1, acc_dtype="float64").sum(1, device=device) * 50,
        (lazy * 1j).sum(1, **wide).imag,
        (lazy * 0).logsumexp(1, weights=terms, **wide) / np.float32(np.log(100)) * 100,
    ]
    for got in results:
        assert got.dtype == np.float32
        assert_close(got, np.full(3, 100))
    assert (lazy.sum(1, device=device) != 100).all()


def test_a_wider_accumulator_has_derivatives(device):
    x, y = clouds(5, 8, device=device, dtype=torch.float32, grad=True)
    got, want = (torch.autograd.grad(lazy_sqdist(x, y).sum(acc_dtype=wide), x)[0] for wide in (torch.float64, None))
    assert_close(got, want)


def test_dtype_converts_the_terms():
    x = np.array([1.7, 100.2, 90.9])
    for name, kind in itertools.product(("sum", "prod"), ("int8", "float32", "complex128", "bool")):
        got, want = getattr(kf.rows(x), name)(0, dtype=kind), getattr(x[:, None], name)(0, dtype=kind)
        assert got.dtype == want.dtype
        assert_close(got, want)
    assert np.mean(kf.row_index(4), dtype=np.float32) == np.float32(1.5)
