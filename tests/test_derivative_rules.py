"""Derivatives where a plain chain rule goes wrong: components left out, ties, narrow storage, missing rules."""

import pytest
import torch
from support import INF, assert_close, clouds, dense_gauss, dense_sqdist, exact, lazy_gauss, lazy_sqdist, random
from torch import func

import kernfold as kf
from kernfold.formula import node as graph
from kernfold.formula.forward import jacobian
from kernfold.formula.node import ROW
from kernfold.schedule.body import body_of

both_modes = pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd], ids=["reverse", "forward"])


@both_modes
@pytest.mark.parametrize("width", [4, 70])
def test_components_that_a_slice_leaves_out_add_nothing(width, transform, device):
    x, y = clouds(3, 5, width, device=device)
    x[:, ::2] = 0
    got = transform(lambda x: (kf.rows(x) * kf.cols(y)).log()[..., 1::2].sum((1, 2)))(x)
    assert_close(got, transform(lambda x: (x[:, None, 1::2] * exact(y)[:, 1::2]).log().sum((1, 2)))(exact(x)))


@both_modes
def test_a_part_of_a_concatenation_is_not_spoilt_by_another(transform, device):
    x, y = clouds(3, 5, 1, device=device)

    def lazy(x):
        return kf.concat([kf.rows(x) * kf.cols(y), 0 * kf.cols(y) + kf.rows(torch.zeros_like(y[:3]))], -1).log().sum(1)

    assert_close(transform(lazy)(x)[:, 1], torch.zeros(3, 3, 1))
    assert_close(transform(lazy)(x)[:, 0, :, 0], torch.diag(5 / exact(x)[:, 0]))


@both_modes
def test_the_first_of_equal_components_takes_the_derivative(transform, device):
    x = torch.tensor([[2.0, 1.0, 1.0, INF], [3.0, 3.0, 3.0, 3.0]], device=device)
    got = transform(lambda x: (kf.rows(x) ** 2 * kf.cols(x.new_ones(3, 1))).min(-1).sum())(x)
    assert_close(got, [[0, 6, 0, 0], [18, 0, 0, 0]])


@pytest.mark.parametrize("width", [3, 70])
def test_an_infinite_entry_of_a_jacobian_spoils_no_other(width, device):
    x = random(2, width, device=device)
    x[0, 1] = 0
    x_i = kf.rows(x)
    got = kf.jacobian(x_i.log().flip(-1) * kf.cols(x.new_ones(3, 1)), x_i).sum(1)
    assert_close(got, torch.diag_embed(3 / exact(x)).flip(-2))


@pytest.mark.parametrize(("width", "most"), [(3, 25), (8, 60)])
def test_a_laplacian_costs_no_square_of_the_dimension(width, most, launches):
    x, y = clouds(5, 6, width)
    d2 = dense_sqdist(x, y)
    assert_close(kf.laplacian(lazy_gauss(x, y), kf.rows(x)).sum(1), ((4 * d2 - 2 * width) * (-d2).exp()).sum(1))
    assert body_of(launches[0].problem).operations <= most


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_derivatives_of_half_precision_operands_are_rounded_once(half, device):
    x, y = clouds(5, 3000, dtype=half, device=device)
    for derivative in (
        lambda gauss, x, y: func.grad(lambda x: gauss(x, y).sum())(x),
        lambda gauss, x, y: func.jvp(lambda x: gauss(x, y).sum(1), (x,), (x,))[1],
    ):
        got, want = derivative(lazy_gauss, x, y), derivative(dense_gauss, exact(x), exact(y))
        assert got.dtype == half
        torch.testing.assert_close(exact(got), want, rtol=0.51 * torch.finfo(half).eps, atol=1e-3)


@both_modes
def test_a_huge_score_of_weight_0_adds_nothing(transform, device):
    x, y = clouds(3, 4, 1, device=device)
    bias, weights = (torch.tensor(each, dtype=x.dtype, device=device) for each in ([0, 1e4, 1, INF], [1, 0, 2, 0]))
    got = transform(lambda x: (bias - lazy_sqdist(x, y)).logsumexp(1, weights=weights))(x)
    want = transform(lambda x: (exact(bias + weights.log())[::2] - dense_sqdist(x, y[::2])).logsumexp(1))(exact(x))
    assert_close(got, want)


@pytest.mark.parametrize("shape", [(), (2,)], ids=["reverse", "forward"])
def test_a_missing_rule_raises_by_name(shape):
    x = graph.array(0, (ROW,), shape, "float32")
    with pytest.raises(NotImplementedError, match="`mystery` has no derivative"):
        jacobian(graph.apply("mystery", x), x)


@pytest.mark.parametrize("shape", [(), (2,)], ids=["reverse", "forward"])
def test_an_absent_derivative_is_not_a_zero(shape):
    x, y = (graph.array(slot, (ROW,), shape, "float32") for slot in range(2))
    assert jacobian(graph.apply("where", graph.apply("lt", x, y), y, -y), x) is None
