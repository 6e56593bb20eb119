import gc
import weakref
from dataclasses import replace

import pytest
import torch
from support import (
    INF,
    assert_close,
    assert_same_derivatives,
    clouds,
    dense_gauss,
    dense_sqdist,
    exact,
    lazy_gauss,
    lazy_sqdist,
    random,
)

import kernfold as kf
from kernfold.formula.ops import OPS

REDUCTIONS = {
    "product": (lambda s, v: s.exp() @ v, None),
    "sum over rows": (lambda s, v: s.exp().sum(0) * v[:, 0], None),
    "sum of all": (lambda s, v: s.exp().sum() * v, None),
    "logsumexp": (lambda s, v: s.logsumexp(1), None),
    "logsumexp over rows": (lambda s, v: s.logsumexp(0), None),
    "softmax product": (lambda s, v: s.softmax(1) @ v, None),
    "softmax in a formula": (lambda s, v: (s.softmax(0) * s).sum(1), None),
    "min": (lambda s, v: s.min(1), lambda s, v: s.amin(1)),
    "max over rows": (lambda s, v: s.max(0), lambda s, v: s.amax(0)),
    "kmin": (lambda s, v: s.kmin(3, 1)[0], lambda s, v: s.topk(3, 1, largest=False)[0]),
    "kmin over rows": (lambda s, v: s.kmin(2, 0)[0], lambda s, v: s.topk(2, 0, largest=False)[0]),
    "dense": (lambda s, v: s.dense(), lambda s, v: s),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_rows_columns_and_parameters(name, device, dtype):
    on_lazy, on_dense = REDUCTIONS[name]
    options = {"dtype": dtype, "device": device, "grad": True}
    (x, y), v = clouds(21, 37, **options), random(37, 2, **options)
    scale, weights = random(seed=4, **options), random(3, seed=5, **options)
    got = on_lazy(-((kf.rows(x) - kf.cols(y)) ** 2 * weights).sum(-1) / (scale + 1), v)
    scores = -((exact(x)[:, None] - exact(y)) ** 2 * exact(weights)).sum(-1) / (exact(scale) + 1)
    want = (on_dense or on_lazy)(scores, exact(v))
    assert_same_derivatives(got, want, [x, y, v, scale, weights], order=2 if dtype == torch.float64 else 1)


def test_third_derivative_with_shared_points(device):
    x = random(9, 2, device=device, grad=True)
    assert_same_derivatives(lazy_gauss(x, x) @ x, dense_gauss(x, x) @ exact(x), [x], order=3)


@pytest.mark.parametrize(("m", "n"), [(1, 6), (6, 1), (1, 1), (5, 0), (0, 5), (3, 100_000)])
def test_degenerate_and_split_sizes(m, n, device):
    x, y = clouds(m, n, device=device, grad=True)
    assert_same_derivatives(lazy_gauss(x, y) @ y, dense_gauss(x, y) @ exact(y), [x, y])


def test_broadcast_batches(device):
    shapes = [(3, 1, 5, 2), (4, 7, 2), (7, 1), (3, 1, 1, 1)]
    x, y, b, p = inputs = [random(*shape, seed=seed, device=device, grad=True) for seed, shape in enumerate(shapes)]
    got, want = (-p * lazy_sqdist(x, y)).exp() @ b, (-exact(p) * dense_sqdist(x, y)).exp() @ exact(b)
    assert_same_derivatives(got, want, inputs, order=2)


def test_plain_arrays_as_rows_columns_and_whole_matrices(device):
    x, y = clouds(6, 8, device=device)
    inputs = [random(*shape, device=device, grad=True) for shape in [(6, 1), (8,), (6, 8)]]
    row, column, matrix = inputs
    got = ((lazy_gauss(x, y) * row + column) * matrix).T.logsumexp(1)
    want = ((dense_gauss(x, y) * exact(row) + exact(column)) * exact(matrix)).T.logsumexp(1)
    assert_same_derivatives(got, want, inputs, order=2)


def test_selections_of_vectors(device):
    x, y = clouds(6, 8, device=device, grad=True)
    lazy, dense = (kf.rows(x) - kf.cols(y)) ** 2, (exact(x)[:, None] - exact(y)) ** 2
    assert_same_derivatives(lazy.kmin(3, 1)[0], dense.topk(3, 1, largest=False)[0], [x, y])
    assert_same_derivatives(lazy.max(0), dense.amax(0), [x, y])
    assert_same_derivatives(lazy.logsumexp(0), dense.logsumexp(0), [x, y])


def test_mixed_precision(device):
    x, y = random(6, 3, dtype=torch.float32, device=device, grad=True), random(8, 3, device=device, grad=True)
    got = lazy_gauss(x, y).sum(1)
    assert got.dtype == torch.float64
    assert_same_derivatives(got, dense_gauss(x, y).sum(1), [x, y], tolerance=1e-5)


def test_gradients_over_one_axis_share_a_pass(device, launches):
    x, y = clouds(20, 30, device=device, grad=True)
    b = random(30, 1, device=device, grad=True)
    total = (lazy_gauss(x, y) @ b).sum()
    launches.clear()
    total.backward()
    assert sorted(len(launch.problem.results) for launch in launches) == [1, 2]


def test_only_the_gradients_asked_for_are_computed(device, launches):
    x, y = clouds(20, 30, device=device)
    total = lazy_gauss(x, y.requires_grad_()).sum(1).sum()
    launches.clear()
    total.backward()
    assert [launch.extent.rows for launch in launches] == [30]


def test_a_distance_has_gradient_zero_at_coincident_points(device, dtype):
    x, eye = random(9, 3, dtype=dtype, device=device, grad=True), torch.eye(9, dtype=torch.float64)
    want = (-((dense_sqdist(x, x) + eye).sqrt() - eye)).exp().sum(1)
    assert_same_derivatives((-lazy_sqdist(x, x).sqrt()).exp().sum(1), want, [x])


def test_a_branch_not_taken_adds_nothing(device):
    """Dense autograd gives NaN here, so the reference keeps the diagonal away from the pole."""
    x, eye = random(9, 3, device=device, grad=True), torch.eye(9, dtype=torch.float64)
    d2, safe = lazy_sqdist(x, x), dense_sqdist(x, x) + eye
    got = kf.where(d2 > 0, d2.log() + 1 / d2, 0).sum(1)
    assert_same_derivatives(got, ((safe.log() + 1 / safe) * (1 - eye)).sum(1), [x], order=2, tolerance=1e-8)


def test_a_branch_not_taken_shields_a_whole_row(device):
    x = torch.tensor([0.0, 2.0], device=device, requires_grad=True)
    y = torch.tensor([1.0, 3.0], device=device, requires_grad=True)
    kf.where(kf.rows(x) > 0, kf.rows(x).log() * kf.cols(y), 0).sum().backward()
    assert_close(x.grad, [0.0, 2.0])
    assert_close(y.grad, torch.tensor([2.0, 2.0]).log())


def test_a_branch_not_taken_shields_a_softmax(device):
    x = torch.tensor([1.0, -1.0], dtype=torch.float64, device=device, requires_grad=True)
    y = random(3, device=device, grad=True)
    got = kf.where(kf.rows(x) > 0, (kf.rows(x).sqrt() * kf.cols(y)).softmax(1), 0) @ y
    first = (exact(x[0]).sqrt() * exact(y)).softmax(0) @ exact(y)
    assert_same_derivatives(got, torch.stack([first, 0 * first]), [x, y])


def test_the_gradient_of_a_cost_matrix_at_a_low_temperature(device):
    cost = random(30, 50, dtype=torch.float32, device=device, grad=True)
    (-(kf.rows(torch.zeros(30, device=device)) + cost) / 1e-9).logsumexp(1).sum().backward()
    assert_close(cost.grad * -1e-9, torch.nn.functional.one_hot(cost.argmin(1), 50))


def test_a_zero_cotangent_without_memory(device):
    """The derivative of sign() is one."""
    x, y = clouds(5, 6, device=device, grad=True)
    assert_same_derivatives(lazy_gauss(x, y).sum(1).abs(), dense_gauss(x, y).sum(1).abs(), [x, y], order=2)


def test_pairs_that_min_passes_over_add_nothing(device):
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    y = torch.tensor([INF, 3.0, 3.0], device=device, requires_grad=True)
    (kf.rows(x) * kf.cols(y)).min(1).sum().backward()
    assert_close(x.grad, [3.0, 3.0])
    assert_close(y.grad, [0.0, 3.0, 0.0])


@pytest.mark.parametrize("temperature", [1e-4, 1e-12])
def test_cold_log_sum_exp_has_the_gradient_of_a_minimum(temperature, device):
    """Scores this large are off by more than 1 when rounded, so both passes must round them alike."""
    x, y = ((8 * points).round() for points in clouds(50, 1, dtype=torch.float32, device=device))
    y = torch.cat([y + 0.1, y + 100, y - 100]).repeat_interleave(torch.tensor([1, 40, 40], device=device), 0)
    (-lazy_sqdist(x.requires_grad_(), y.requires_grad_()) / temperature).logsumexp(1).sum().backward()
    want = 2 * (exact(y[0]) - exact(x))
    assert_close(x.grad * temperature, want)
    assert_close(y.grad[0] * temperature, -want.sum(0), 1e-4)


def test_an_input_that_only_steers_comparisons_has_gradient_zero(device):
    x, y = clouds(5, 6, device=device, grad=True)
    ((kf.rows(x) < 0.5) * kf.cols(y)).sum().backward()
    assert_close(x.grad, torch.zeros(5, 3))


def test_indices_carry_no_gradient(device):
    d2 = lazy_sqdist(*clouds(5, 6, device=device, grad=True))
    assert not d2.argmin(1).requires_grad and not d2.kmin(2, 1)[1].requires_grad


def test_a_result_may_be_changed_in_place(device):
    x, y = clouds(5, 6, device=device, grad=True)
    assert_same_derivatives(lazy_gauss(x, y).sum(1).mul_(2), 2 * dense_gauss(x, y).sum(1), [x, y])


def test_changing_an_input_before_backward_is_detected(device):
    x, y = clouds(5, 6, device=device)
    total = lazy_gauss(x.requires_grad_(), y).sum()
    y.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()


def test_nothing_keeps_an_input_alive(device):
    x, y = clouds(5, 6, device=device, grad=True)
    lazy_gauss(x, y).sum().backward()
    watcher = weakref.ref(x)
    del x
    gc.collect()
    assert watcher() is None


def test_a_planted_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(OPS, "sin", replace(OPS["sin"], partials=lambda result, x: [[result]]))
    # No other test has this width, so the wrong gradient stays out of their caches.
    x, y = clouds(4, 5, 13, grad=True)
    got, want = (kf.rows(x) * kf.cols(y)).sin().sum(1), (x[:, None] * y).sin().sum(1)
    assert_close(got, want)
    with pytest.raises(AssertionError):
        assert_same_derivatives(got, want, [x, y])
