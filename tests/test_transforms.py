"""Forward mode and torch.func, nested, against the same transforms of dense float64 code."""

import itertools

import pytest
import torch
from support import INF, assert_close, clouds, dense_gauss, dense_sqdist, exact, lazy_gauss, lazy_sqdist, random
from torch import func
from torch.autograd import forward_ad, functional

import kernfold as kf


def _weights(v):
    return v[:, 0] - v[:, 0].detach() * (torch.arange(len(v), device=v.device) == 1)


# Each takes scores and a value for each column. The second is for dense scores, where it differs.
REDUCTIONS = {
    "product": (lambda s, v: s.exp() @ v, None),
    "sum of all": (lambda s, v: s.exp().sum(), None),
    "logsumexp": (lambda s, v: s.logsumexp(0), None),
    "softmax product": (lambda s, v: s.softmax(1) @ v, None),
    "softmax in a formula": (lambda s, v: (s.softmax(0) * s).sum(1), None),
    "min": (lambda s, v: s.exp().min(1), lambda s, v: s.exp().amin(1)),
    "kmin": (lambda s, v: s.exp().kmin(2, 0)[0], lambda s, v: s.exp().topk(2, 0, largest=False)[0]),
    "max": (lambda s, v: s.exp().max(0), lambda s, v: s.exp().amax(0)),
    "kmax": (lambda s, v: s.exp().kmax(2, 1)[0], lambda s, v: s.exp().topk(2, 1)[0]),
    "prod": (lambda s, v: (1 + s).prod(1), None),
    "complex prod": (lambda s, v: torch.view_as_real((1 + s + 0.5j * s * s).prod(0)), None),
    # The weight of the second column is 0, but not its derivative.
    "weighted logsumexp": (
        lambda s, v: s.logsumexp(1, weights=_weights(v)),
        lambda s, v: (s.exp() @ _weights(v)).log(),
    ),
    "dense": (lambda s, v: s.exp().dense(), lambda s, v: s.exp()),
}
JACOBIANS = {"f": func.jacfwd, "r": func.jacrev}


def _both(name):
    """Functions of one vector, from which rows, columns, values and a parameter are cut."""
    on_lazy, on_dense = REDUCTIONS[name]

    def run(reduce, sqdist, z):
        x, y = z[:6].reshape(3, 2), z[3:].reshape(4, 2) ** 2
        return reduce(-sqdist(x, y) * z[0], y.sin())

    return (lambda z: run(on_lazy, lazy_sqdist, z)), (lambda z: run(on_dense or on_lazy, dense_sqdist, exact(z)))


def _nested(function, modes):
    for mode in modes:
        function = JACOBIANS[mode](function)
    return function


def _check_nested(name, modes, device, dtype=torch.float64):
    lazy, dense = _both(name)
    z = random(11, device=device, dtype=dtype)
    want = _nested(dense, "r" * len(modes))(exact(z))
    assert want.abs().max() > 0.01
    assert_close(_nested(lazy, modes)(z), want, 1e-10 if dtype == torch.float64 else 1e-4)


@pytest.mark.parametrize("modes", ["ff", "fr", "rf", "rr"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_second_derivatives(name, modes, device):
    _check_nested(name, modes, device)


@pytest.mark.parametrize("name", ["softmax product", "min"])
def test_single_precision(name, device):
    _check_nested(name, "rf", device, torch.float32)


@pytest.mark.parametrize(("name", "modes"), [("logsumexp", "frf"), ("softmax product", "fff"), ("kmin", "rfr")])
def test_third_derivatives(name, modes, device):
    _check_nested(name, modes, device)


@pytest.mark.full
@pytest.mark.parametrize("modes", ["".join(modes) for modes in itertools.product("fr", repeat=3)])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_all_third_derivatives(name, modes, device):
    _check_nested(name, modes, device)


def _dual(function, z):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(z, z.cos()))).tangent


def _gradient(function, z):
    z = z if z.requires_grad else z.requires_grad_()
    return torch.autograd.grad(function(z).sin().sum(), z, create_graph=True)[0]


def _vjp_of_vjp(function, z):
    def pulled(z):
        value, pull = func.vjp(function, z)
        return pull(value)[0]

    value, pull = func.vjp(pulled, z)
    return pull(value)[0]


def _mapped_backward(function, z):
    value = function(z.requires_grad_())
    rates = torch.stack([value.detach(), value.detach().cos()])
    return func.vmap(lambda rate: torch.autograd.grad(value, z, rate, retain_graph=True)[0])(rates)


def _loss(function):
    return lambda z: function(z).sin().sum()


def _batch(z):
    return torch.stack([z, z.flip(0), z.sqrt()])


USES = {
    "grad": lambda f, z: func.grad(_loss(f))(z),
    "jvp": lambda f, z: func.jvp(f, (z,), (z.cos(),))[1],
    "hessian": lambda f, z: func.hessian(_loss(f))(z),
    "vjp of vjp": _vjp_of_vjp,
    "vmap of grad": lambda f, z: func.vmap(func.grad(_loss(f)))(_batch(z)),
    "grad of vmap": lambda f, z: func.grad(_loss(func.vmap(f, 1)))(_batch(z).T),
    "jvp of vmap of jvp": lambda f, z: func.jvp(
        func.vmap(lambda u: func.jvp(f, (u,), (u.cos(),))[1]), (_batch(z),), (_batch(z).exp(),)
    )[1],
    "autograd through torch.func": lambda f, z: _gradient(func.vmap(func.jacfwd(f)), _batch(z)),
    "vmap of autograd": _mapped_backward,
    "dual numbers": _dual,
    "dual numbers through backward": lambda f, z: _dual(lambda u: _gradient(f, u), z.requires_grad_()),
    "backward through dual numbers": lambda f, z: _gradient(lambda u: _dual(f, u), z),
    "batched gradients": lambda f, z: functional.jacobian(f, z, vectorize=True),
    "batched tangents": lambda f, z: functional.jacobian(f, z, vectorize=True, strategy="forward-mode"),
    "batched hessian": lambda f, z: functional.hessian(_loss(f), z, vectorize=True),
    "backward through batched gradients": lambda f, z: _gradient(
        lambda u: functional.jacobian(f, u, create_graph=True, vectorize=True), z
    ),
}


@pytest.mark.parametrize("use", USES)
def test_ways_to_ask(use, device):
    lazy, _ = _both("softmax product")

    def dense(z):
        # Written out, since torch's own softmax cannot run backward through dual numbers.
        x, y = z[:6].reshape(3, 2), z[3:].reshape(4, 2) ** 2
        weights = (-dense_sqdist(x, y) * z[0]).exp()
        return weights @ y.sin() / weights.sum(1, keepdim=True)

    assert_close(USES[use](lazy, random(11, device=device)), USES[use](dense, random(11)), 1e-10)


@pytest.mark.filterwarnings("ignore:Attempted to insert")
def test_linearize(device):
    x, y = clouds(5, 6, device=device)
    tangents = random(4, 5, 3, seed=3, device=device)
    got = func.vmap(func.linearize(lambda x: lazy_gauss(x, y).logsumexp(1), x)[1])(tangents)
    want = [func.jvp(lambda x: dense_gauss(x, y).logsumexp(1), (exact(x),), (exact(each),))[1] for each in tangents]
    assert_close(got, torch.stack(want))


def test_vmap_is_one_launch_with_a_batch_axis(device, launches):
    x, y, b = (random(*shape, device=device) for shape in [(2, 5, 4, 3), (3, 2, 6, 3), (6, 1)])

    def mapped(gauss):
        return func.vmap(func.vmap(lambda x, y, b: gauss(x, y) @ b, (2, None, None)), (None, 0, None))

    assert_close(mapped(lazy_gauss)(x, y, b), mapped(dense_gauss)(exact(x), exact(y), exact(b)))
    assert [launch.extent.batch for launch in launches] == [(3, 4, 2)]


def test_vmap_of_indices_and_of_a_parameter(device):
    (x, y), scales = clouds(5, 6, device=device), random(4, 3, device=device)
    got = func.vmap(lambda s: ((kf.rows(x) - kf.cols(y)) ** 2 * s).sum(-1).argmin(1))(scales)
    assert_close(got, ((x[:, None] - y) ** 2 * scales[:, None, None]).sum(-1).argmin(2))


def test_a_tangent_of_another_dtype_is_differentiated_too(device):
    x, y = clouds(5, 6, device=device)

    def twice(gauss, x, y):
        return func.jvp(lambda u: func.jvp(lambda v: gauss(v, y).sum(1), (u,), (u.float(),))[1], (x,), (x.cos(),))[1]

    assert_close(twice(lazy_gauss, x, y), twice(dense_gauss, exact(x), exact(y)), 1e-6)


def test_an_input_that_only_steers_comparisons_has_tangent_zero(device):
    x, y = clouds(5, 6, device=device)
    assert_close(func.jacfwd(lambda x: ((kf.rows(x) < 0.5) * kf.cols(y)).sum(1))(x), torch.zeros(5, 3, 5, 3))


@pytest.mark.parametrize(("m", "n"), [(1, 6), (5, 0), (0, 5), (3, 100_000)])
def test_tangents_at_degenerate_and_split_sizes(m, n, device):
    def tangent(sqdist, x, y):
        return func.jvp(lambda x, y: (-sqdist(x, y)).softmax(1) @ y, (x, y), (x.cos(), y.cos()))[1]

    x, y = clouds(m, n, device=device)
    assert_close(tangent(lazy_sqdist, x, y), tangent(dense_sqdist, exact(x), exact(y)))


@pytest.mark.parametrize("modes", ["f", "ff", "fr", "rf"])
def test_a_branch_not_taken_adds_nothing(modes, device):
    x, eye = random(4, 2, device=device), torch.eye(4, dtype=torch.float64)

    def lazy(x):
        d2 = lazy_sqdist(x, x)
        return (kf.where(d2 > 0, d2.log(), 0) + (-1 / kf.where(d2 > 0, d2, 0)).exp()).sum(1)

    def dense(x):
        d2 = dense_sqdist(x, x) + eye
        return ((d2.log() + (-1 / d2).exp()) * (1 - eye)).sum(1)

    assert_close(_nested(lazy, modes)(x), _nested(dense, modes)(exact(x)), 1e-9)


@pytest.mark.parametrize("modes", ["r", "rr", "rf", "fr"])
@pytest.mark.parametrize("name", ["logsumexp", "softmax product"])
def test_an_unused_row_of_minus_infinity_spoils_no_other(name, modes, device):
    x, y = clouds(4, 3, 2, device=device)
    bias = torch.tensor([[0.0], [0.5], [1.0], [-INF]], dtype=torch.float64, device=device)

    def reduce(scores, y):
        return (scores.logsumexp(1) if name == "logsumexp" else scores.softmax(1) @ y)[:3]

    got = _nested(lambda y: reduce(bias - lazy_sqdist(x, y), y), modes)(y)
    want = _nested(lambda y: reduce(exact(bias[:3]) - dense_sqdist(x[:3], y), y), modes)(exact(y))
    assert_close(got, want, 1e-10)


def test_cold_log_sum_exp_has_the_tangent_of_a_minimum(device):
    x, y = clouds(20, 30, dtype=torch.float32, device=device)
    got = func.jvp(lambda x: (-lazy_sqdist(x, y) / 1e-12).logsumexp(1), (x,), (x,))[1]
    assert_close(got * -1e-12, func.jvp(lambda x: dense_sqdist(x, y).amin(1), (exact(x),), (exact(x),))[1])
