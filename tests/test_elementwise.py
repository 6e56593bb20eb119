import operator

import numpy as np
import pytest
import torch
from programs import ELEMENTWISE
from support import INF, NAN, as_numpy, assert_close, assert_same_derivatives, clouds, exact

import kernfold as kf
from kernfold.formula.ops import OPS

SPECIALS = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, 1e-42, 1e30, -1e30, INF, -INF, NAN]


def test_every_public_primitive_is_in_a_program():
    x, y = clouds(2, 3)
    pending, used = [program(kf.rows(x), kf.cols(y))._term for program in ELEMENTWISE.values()], set()
    while pending:
        term = pending.pop()
        used.add(term.step[0])
        pending += term.args
    assert {name for name, op in OPS.items() if op.manual} <= used


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_values_and_gradients(name, device, dtype):
    x, y = clouds(19, 45, 2, dtype=dtype, device=device, grad=True)
    lazy = ELEMENTWISE[name](kf.rows(x), kf.cols(y))
    dense = ELEMENTWISE[name](exact(x)[:, None], exact(y)[None])
    assert lazy.shape == dense.shape and lazy.dtype == dtype
    assert_close(lazy.dense(), dense)
    # torch's own second derivatives of lgamma and sinc have few digits. test_functions.py checks them closely.
    tolerance = 1e-4 if name == "special" else None
    assert_same_derivatives(lazy.sum(axis=1), dense.sum(1), [x, y], 2 if dtype == torch.float64 else 1, tolerance)


@pytest.mark.parametrize("exponent", [0.3, -9.1, 100.0, 7, -2.5, 64])
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_powers_over_the_whole_range(precision, device, exponent):
    info = np.finfo(precision)
    octaves = 0.98 * info.maxexp / max(abs(exponent), 1)
    x = (2 ** np.linspace(-octaves, octaves, 100_000)).astype(precision)
    got = as_numpy((kf.cols(torch.as_tensor(x, device=device)) ** exponent).dense())[0]
    assert np.abs(got / x.astype(np.longdouble) ** precision(exponent) - 1).max() <= (3 + abs(exponent)) * info.eps


@pytest.mark.parametrize("function", [operator.pow, operator.truediv, operator.lt, operator.ge, operator.ne])
def test_special_values_of_operators(function, device, dtype):
    x = torch.tensor(SPECIALS, dtype=dtype, device=device)
    got = function(kf.rows(x), kf.cols(x)).dense()
    with np.errstate(all="ignore"):
        want = function(as_numpy(exact(x))[:, None], as_numpy(exact(x))).astype(as_numpy(got).dtype)
    assert_close(got, want, 1e-4 if dtype == torch.float32 else None)


def test_exp_is_one_at_zero_and_never_above_it_for_negative_arguments(device, dtype):
    x = torch.cat([torch.zeros(1), -torch.logspace(-40, 0, 100_000)]).to(device, dtype)
    values = kf.cols(x).exp().dense()
    assert values[0, 0] == 1 and values.max() == 1


def test_an_underflow_never_becomes_anything_larger(device, dtype):
    x = -torch.logspace(1.9, 30, 20_000, dtype=dtype, device=device)
    got, want = exact(kf.cols(x).exp().dense()[0]), exact(x).exp()
    assert (got >= 0).all() and (got <= 1.001 * want + 2 * torch.finfo(dtype).tiny * torch.finfo(dtype).eps).all()


def test_comparisons_see_correctly_rounded_quotients_and_roots(device, dtype):
    """A reciprocal or an approximate root would move pairs across the boundary."""
    n = torch.arange(1, 200, dtype=dtype, device=device)
    for divisor in (41, 47, 49, 55):
        assert (kf.rows(n) * kf.cols(n) / divisor == 1).sum() == (n[:, None] * n == divisor).sum()
    assert_close((((kf.rows(n) * kf.cols(n)).sqrt() == kf.rows(n)) * 1.0).sum(axis=1), torch.ones(199))


@pytest.mark.parametrize("radius", [3, 10, 41, 49])
def test_kernels_that_end_exactly_on_grid_points(radius, device, dtype):
    """With a reciprocal, 1 - r / radius could be slightly negative on the boundary."""
    grid = torch.arange(120, dtype=dtype, device=device)
    lazy, dense = ((kf.rows(grid) - kf.cols(grid)) ** 2).sqrt(), (exact(grid)[:, None] - exact(grid)).abs()
    for program in (
        lambda r: torch.where(r / radius <= 1, (1 - r / radius).sqrt(), 0),
        lambda r: torch.where(r <= radius, (2 * (1 - r / radius)) ** 1.5 + (1 - r / radius) ** 0.3, 0),
    ):
        assert_close(program(lazy).sum(1), program(dense).sum(1))
    assert_close((lazy / radius).astype("int64").sum(1), (dense / radius).long().sum(1))


def test_equal_products_cancel_in_comparisons_and_dense_output(device, dtype):
    u, v = (points[:, 0] for points in clouds(100, 100, dtype=dtype, device=device))
    cross = kf.rows(u) * kf.cols(v) - kf.rows(v) * kf.cols(u)
    assert (cross == 0).sum() == 100
    assert torch.equal(cross.dense(), -cross.dense().T)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "tanh", "lgamma"])
def test_functions_of_a_parameter_a_row_and_a_column(name, device):
    x, y = (points[:, 0] for points in clouds(70, 9, device=device, grad=True))

    def program(x_i, y_j, p):
        function = getattr(torch, name)
        return (-(function(x_i) - function(y_j)) / function(p)).exp().sum(1)

    got = program(kf.rows(x), kf.cols(y), kf.rows(y[:1]) / 3)
    assert_same_derivatives(got, program(exact(x)[:, None], exact(y), exact(y[0]) / 3), [x, y])


@pytest.mark.parametrize("scale", [1e-41, 3e38, 0.0, INF, NAN])
def test_a_divisor_whose_reciprocal_is_out_of_range(scale, device):
    size = scale if 0 < scale < INF else 1.0
    x, y = clouds(5, 70, 1, dtype=torch.float32, device=device)
    x = x * size
    got = (kf.rows(x) * kf.cols(y) / scale).sum(axis=1)
    assert_close(got, exact((x[:, None] * y).cpu() / torch.tensor(scale)).sum(1), 1e-3)


@pytest.mark.parametrize("numerator", [1.0, 3e-9, 1e-30, 1e30, 0.0])
def test_a_number_over_divisors_of_any_size(numerator, device):
    x = torch.cat([torch.logspace(-44, 38.5, 2000), torch.tensor(SPECIALS)]).to(device)
    got = (numerator / (kf.rows(x) * kf.cols(torch.tensor([1.0, 1.0], device=device)))) @ torch.ones(2, device=device)
    want = 2 * (torch.tensor(numerator).double() / exact(x)).float()
    np.testing.assert_allclose(as_numpy(got), as_numpy(want), rtol=4e-7, atol=1e-44)


def test_integers_and_booleans(device):
    labels = torch.tensor([3, -1, 3, 2**40, 0], device=device)
    small, mask = labels[:3].int(), labels > 0
    programs = [
        lambda a, b, m: (a == b) & m,
        lambda a, b, m: abs(a - b) * 3 + m,
        lambda a, b, m: (-a) ** 2 * m - b,
        lambda a, b, m: torch.where(m, a, 7) / (b + 9),
    ]
    for program in programs:
        lazy, dense = (
            program(kf.rows(small), kf.cols(labels), kf.cols(mask)),
            program(small[:, None], labels[None], mask[None]),
        )
        assert lazy.dense().dtype == dense.dtype and lazy.sum(axis=1).dtype == dense.sum(1).dtype
        assert_close(lazy.dense(), dense)
        assert_close(lazy.sum(axis=1), dense.sum(1))
    gaps = kf.rows(labels) - kf.cols(labels)
    assert_close(gaps.max(axis=1), labels + 1)
    assert_close(gaps.argmin(axis=0), torch.ones(5, dtype=torch.int64))


def test_indices_make_masks(device):
    x, y = clouds(40, 50, 1, device=device)
    i, j = kf.row_index(40), kf.col_index(50)
    got = kf.where(i < j, (kf.rows(x) * kf.cols(y)).sum(-1), 0)
    assert_close(got.sum(axis=1), (x @ y.T).triu(1).sum(1))
    assert_close(got.sum(axis=0), (x @ y.T).triu(1).sum(0))
    assert_close((kf.row_index(1) + 2 * j).dense(), 2 * np.arange(50)[None])
