"""Reductions over one pair axis, over both, and over those with batch and trailing axes."""

import itertools

import numpy as np
import pytest
import scipy.special
import torch
from support import (
    INF,
    NAN,
    assert_acts_as_dense,
    assert_close,
    assert_same_derivatives,
    clouds,
    dense_sqdist,
    exact,
    lazy_sqdist,
    random,
)

import kernfold as kf

RNG = np.random.default_rng(0)
# Few distinct values, so that there are ties and zeros.
A, B = RNG.integers(1, 6, (2, 5, 3)) / 4, RNG.integers(0, 4, (2, 6, 3)) / 4
LAZY, DENSE = kf.rows(A) - kf.cols(B), A[:, :, None] - B[:, None]
AXES = [1, 2, (1, 2), (0, 1), (2, 3), (3, 1), None]


def _flat_position(function):
    def reference(dense, axis, keepdims):
        axes = sorted(range(dense.ndim) if axis is None else np.atleast_1d(axis))
        last = np.moveaxis(dense, axes, range(-len(axes), 0))
        found = function(last.reshape(*last.shape[: -len(axes)], -1), -1)
        return np.expand_dims(found, tuple(axes)) if keepdims else found

    return reference


REFERENCES = {name: getattr(np, name) for name in ("sum", "mean", "prod", "min", "max", "any", "all")} | {
    "logsumexp": scipy.special.logsumexp,
    "argmin": _flat_position(np.argmin),
    "argmax": _flat_position(np.argmax),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_values_over_any_axes(name, device):
    for axis, keepdims in itertools.product(AXES, (False, True)):
        shift = 1.01 * (name == "prod")
        got = getattr(LAZY + shift, name)(axis, keepdims=keepdims, device=device)
        want = REFERENCES[name](DENSE + shift, axis, keepdims=keepdims)
        assert (type(got), got.dtype) == (type(want), want.dtype)
        assert_close(got, want)


@pytest.mark.parametrize("axis", [(0, 1), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("name", ["mean", "amax", "logsumexp"])
def test_derivatives_over_several_axes(name, axis, device):
    x, y = clouds(4, 5, 2, device=device, grad=True)
    assert_acts_as_dense(lambda x, y: getattr(torch, name)((x * y).sin(), axis), x, y, order=2)


def test_both_axes_of_many_points(device, dtype):
    x, y = clouds(700, 900, device=device, dtype=dtype)
    lazy, dense = lazy_sqdist(x, y), dense_sqdist(x, y)
    for got, want in zip(
        lazy.reduce(["mean", "max", "argmin"]), (dense.mean(), dense.max(), dense.argmin()), strict=True
    ):
        assert_close(got, want)
    assert_close((-lazy * 100).logsumexp(), (-dense * 100).logsumexp((0, 1)))


def test_special_values_over_both_axes(device):
    values = np.array([[-INF, -INF, -INF], [1, 0, 0], [0, NAN, NAN], [NAN, 2, 3]])
    lazy = kf.rows(np.zeros(4)) + values
    for rows in (1, 2, 4):
        for name in ("min", "max", "argmin", "argmax", "logsumexp"):
            assert_close(
                getattr(lazy[:rows], name)(device=device), REFERENCES[name](values[:rows], None, keepdims=False)
            )
    scores = torch.tensor(values[:2], device=device, requires_grad=True)
    assert_same_derivatives((kf.row_index(2) * 0 + scores).logsumexp(), scores.logsumexp((0, 1)), [scores])


@pytest.mark.parametrize("axis", [1, (0, 1)])
def test_empty_axes(axis, device):
    lazy = lazy_sqdist(A[0], B[0, :0])
    for name, want in {"sum": 0, "prod": 1, "any": False, "all": True, "mean": NAN, "logsumexp": -INF}.items():
        assert_close(getattr(lazy, name)(axis, device=device), np.full((5,) if axis == 1 else (), want))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("order", [2, pytest.param(4, marks=pytest.mark.full)])
def test_products_have_derivatives_at_zeros(order, dtype, device):
    """Row r meets r columns that equal it."""
    x = random(6, 1, dtype=dtype, device=device)
    y = torch.cat([x.repeat_interleave(torch.arange(6, device=device), 0), x[:2] + 1])
    x, y = (each.requires_grad_() for each in (x * 4, y * 4))
    difference = exact(x) - exact(y).T
    # Dense `prod` is only good for low orders at zeros; a chain of products is good for all.
    want = difference[:, 0]
    for column in difference.T[1:]:
        want = want * column
    assert_same_derivatives((kf.rows(x) - kf.cols(y))[..., 0].prod(1), want, [x, y], order, 1e-9)


@pytest.mark.full
def test_a_fifth_derivative_at_five_zeros_is_not_silently_0(device):
    x = torch.zeros(2, dtype=torch.float64, device=device, requires_grad=True)
    y = torch.tensor([[0.0, 0, 0, 0, 0], [0, 0, 0, 0, 2]], dtype=torch.float64, device=device)
    derivative = (kf.rows(x) + y).prod(1)
    for want in ([0, 0], [0, 0], [0, 0], [0, 48]):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
        assert_close(derivative, want)
    (fifth,) = torch.autograd.grad(derivative.sum(), x)
    assert not fifth[0].isfinite()
    assert_close(fifth[1], 120)


def test_a_product_over_both_axes_with_one_zero(device):
    x, y = (torch.tensor(values, device=device, requires_grad=True) for values in ([1.0, 2.0], [2.0, 4.0, 3.0]))
    assert_same_derivatives((kf.rows(x) - kf.cols(y)).prod(), (exact(x)[:, None] - exact(y)).prod(), [x, y])


def test_a_product_without_gradients_is_one_accumulator(launches):
    lazy_sqdist(*clouds(5, 6)).prod(1)
    assert len(launches[0].problem.reductions) == 1


@pytest.mark.parametrize("axis", [0, 1, (0, 1)])
def test_weighted_log_sum_exp(axis, device):
    x, y = clouds(5, 6, device=device, grad=True)
    weights = random(5, 6, seed=3, device=device) + 0.5
    weights[:, 2], weights[1, 3] = 0, -0.1
    if axis != 1:
        weights[4] = 0
    weights[0, 2] = axis == 0
    weights.requires_grad_()
    got = (-lazy_sqdist(x, y)).logsumexp(axis, weights=weights)
    assert_same_derivatives(got, ((-dense_sqdist(x, y)).exp() * exact(weights)).sum(axis).log(), [x, y, weights])


def test_weights_broadcast():
    got = LAZY[0, ..., 0].logsumexp(-1, weights=B[:, None, :, 0] + 1)
    assert_close(got, scipy.special.logsumexp(DENSE[0, ..., 0], -1, b=B[:, None, :, 0] + 1))


def test_a_score_of_weight_0_does_not_drown_the_others(device):
    scores, weights = kf.rows(np.zeros(2)) + np.array([1e4, -1e3, INF, -1001]), np.array([0, 2, 0, 1])
    for axis, rows in ((1, 1), (None, 2)):
        got = scores.logsumexp(axis, weights=kf.cols(weights), device=device)
        assert_close(got, np.full(got.shape, np.log((2 + np.exp(-1)) * rows) - 1e3))


@pytest.mark.parametrize("kind", ["float64", "int16", "bool", "uint64"])
@pytest.mark.parametrize(("name", "sign"), [("kmin", 1), ("kmax", -1)])
def test_k_extrema(name, sign, kind, device):
    lazy, dense = ((array[..., :2] * 4).astype("int64").astype(kind) for array in (LAZY, DENSE))
    ranks = sign * np.unique(dense, return_inverse=True)[1].reshape(dense.shape)
    for axis, k, shape in ((1, 3, dense.shape), (2, 3, dense.shape), ((1, 2), 8, (2, 30, 2))):
        along = axis if isinstance(axis, int) else 1
        order = np.argsort(ranks.reshape(shape), along, kind="stable").take(range(k), along)
        values, indices = getattr(lazy, name)(k, axis, device=device)
        assert values.dtype == dense.dtype
        assert_close(indices, order)
        assert_close(values, np.take_along_axis(dense.reshape(shape), order, along))


def test_k_extrema_of_an_empty_batch(device):
    assert [each.shape for each in LAZY[:0].kmin(2, (1, 2), device=device)] == [(0, 2, 3)] * 2


def test_k_extrema_have_derivatives(device):
    x, y = clouds(5, 6, device=device, grad=True)
    lazy, dense = lazy_sqdist(x, y), dense_sqdist(x, y)
    assert_same_derivatives(torch.topk(lazy, 3, 0)[0], dense.topk(3, 0)[0], [x, y])
    assert_same_derivatives(kf.kmax(lazy, 9)[0], dense.flatten().topk(9)[0], [x, y])


@pytest.mark.parametrize("order", [None, 1, 3, INF])
def test_norms_over_pair_axes(order, device):
    x, y = clouds(4, 5, 2, device=device, grad=True)
    assert_acts_as_dense(lambda x, y: torch.linalg.vector_norm(x - y, order or 2, (1, 2)), x, y)
    if order != 3:
        assert_close(np.linalg.norm(LAZY[0, ..., 0], order), np.linalg.norm(DENSE[0, ..., 0], order))


def test_several_reductions_share_one_pass(device, launches):
    x, y = clouds(30, 40, device=device, grad=True)
    weights = random(40, device=device)
    names = ["argmin", "sum", "kmax", "min", "logsumexp", "any", "mean", "prod", "max"]
    got = dict(zip(names, (lazy_sqdist(x, y) + 0.5).reduce(names, 1, k=3, weights=weights), strict=True))
    assert len(launches) == 1
    assert [each.name for each in launches[0].problem.reductions].count("min") == 1
    dense = dense_sqdist(x, y) + 0.5
    assert_close(got["argmin"], dense.argmin(1))
    assert_close(got["any"], dense.any(1))
    assert_close(got["kmax"][1], dense.topk(3)[1])
    want = [
        dense.sum(1),
        dense.amin(1),
        dense.mean(1),
        dense.prod(1),
        dense.amax(1),
        (dense.exp() @ exact(weights)).log(),
    ]
    values = [got[name] for name in ("sum", "min", "mean", "prod", "max", "logsumexp")]
    assert_same_derivatives(
        torch.stack([*values, *got["kmax"][0].T]), torch.stack([*want, *dense.topk(3)[0].T]), [x, y], tolerance=1e-9
    )


def test_several_reductions_over_trailing_axes_stay_lazy():
    low, where = LAZY.reduce(["min", "argmin"], -1)
    assert_close((low * where).sum(2), (DENSE.min(-1) * DENSE.argmin(-1)).sum(2))


def test_explain_knows_the_reductions():
    d2 = lazy_sqdist(A[0], B[0])
    plan = kf.explain(d2, 1, reduction=["prod", "kmax", "logsumexp", "mean"], k=2, weights=B[0, :, 0])
    assert "prod in float64, kmax, k = 2 in float64, weighted logsumexp in float64, sum in float64" in plan
    assert "sum in float64" in kf.explain(d2.astype("float32"), acc_dtype="float64")
