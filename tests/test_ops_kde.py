"""kde, against scikit-learn, SciPy and dense float64."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.special import gammaln, logsumexp
from scipy.stats import gaussian_kde
from sklearn.neighbors import KernelDensity
from support import INF, NAN, assert_close, assert_same_derivatives, clouds, dense_sqdist, exact, random
from test_ops_inputs import colours, host, kind, large, patches, shuffled_labels, tensor, tumours  # noqa: F401

import kernfold as kf

# ruff: noqa: F811

PROFILES = {
    "gaussian": lambda r: (-(r**2) / 2).exp(),
    "exponential": lambda r: (-r).exp(),
    "tophat": lambda r: (r < 1) + 0 * r,
    "epanechnikov": lambda r: (r < 1) * (1 - r**2),
    "linear": lambda r: (r < 1) * (1 - r),
    "cosine": lambda r: (r < 1) * (math.pi / 2 * r).cos(),
}


def log_integral(kernel, d):
    """By quadrature along the radius, in units of the integrand's peak."""
    scale = {"gaussian": d**0.5, "exponential": d}.get(kernel, 1)

    def integrand(t):
        return float(PROFILES[kernel](torch.tensor(t * scale, dtype=torch.float64))) * t ** (d - 1)

    stop = 40 if kernel in ("gaussian", "exponential") else 1
    radial = quad(integrand, 0, stop, epsabs=0, epsrel=1e-12, points=[stop / 40, stop / 20], limit=200)[0]
    return math.log(2 * radial) + d * math.log(scale) + d / 2 * math.log(math.pi) - gammaln(d / 2)


def dense(x, y, h, kernel, weights=None):
    weights = torch.ones(y.shape[:-1], dtype=torch.float64) if weights is None else exact(weights)
    h, d = exact(torch.as_tensor(h, dtype=torch.float64))[..., None], x.shape[-1]
    terms = PROFILES[kernel](dense_sqdist(x, y).sqrt() / h[..., None]) * weights[..., None, :]
    return (terms.sum(-1) / weights.sum(-1, keepdim=True)).log() - d * h.log() - log_integral(kernel, d)


@pytest.mark.parametrize("kernel", PROFILES)
def test_colours_as_in_scikit_learn(kernel, kind):
    x, y, weights = colours(200).astype(np.float32), colours(1500, 1).astype(np.float32), np.arange(1500) % 5 + 0.5
    for given in (None, weights):
        want = KernelDensity(bandwidth=0.21, kernel=kernel).fit(y, sample_weight=given).score_samples(x)
        got = kind.read(kf.ops.kde(kind(x), kind(y), 0.21, kernel, weights=given if given is None else kind(given)))
        assert got.dtype == np.float32
        assert_close(got, want)


@pytest.mark.parametrize("kernel", PROFILES)
@pytest.mark.parametrize("d", [1, 2, 3, 4, 64])
def test_each_kernel_integrates_to_1(kernel, d):
    peak = kf.ops.kde(np.zeros((1, d)), np.zeros((1, d)), 0.7, kernel)
    assert_close(peak, [-d * math.log(0.7) - log_integral(kernel, d)], 1e-10)


@pytest.mark.parametrize("kernel", PROFILES)
def test_derivatives_in_points_weights_and_bandwidths_under_batch_axes(kernel, device):
    x, y = clouds(14, 40, device=device, grad=True)
    h, weights = random(2, device=device, grad=True), random(2, 40, device=device, grad=True)
    got = kf.ops.kde(x.reshape(2, 7, 3), y, 0.7 + h / 4, kernel, weights=weights)
    want = dense(x.reshape(2, 7, 3), y, 0.7 + h / 4, kernel, weights)
    assert_same_derivatives(got, want, [x, y, h, weights], order=1 + (kernel == "gaussian"), tolerance=1e-9)


@pytest.mark.parametrize("kernel", ["tophat", "epanechnikov", "linear", "cosine"])
def test_out_of_reach_on_the_edge_and_nan(kernel, tensor):
    x, y = tensor([0.5, 2, 9, 0]).requires_grad_(), tensor([0.0]).requires_grad_()
    got = kf.ops.kde(x, y, 2, kernel)
    assert got.isinf().tolist() == [False, True, True, False]
    assert all(each.isfinite().all() for each in torch.autograd.grad(got[0] + got[3], (x, y)))
    assert kf.ops.kde(tensor([NAN]), y, 2, kernel).isnan().all()


@pytest.mark.parametrize("rule", ["scott", "silverman"])
def test_rules_as_in_scipy_for_one_axis_and_in_scikit_learn_for_standardised_ones(rule, kind):
    y, weights = tumours(), 1 + np.arange(569) % 7
    line = (100 + 30 * y[:, 0]).astype(np.float32)
    got = kf.ops.kde(kind(line[:50]), kind(line), rule, weights=kind(weights))
    assert_close(kind.read(got), gaussian_kde(line.astype(float), rule, weights).logpdf(line[:50]))
    got = kf.ops.kde(kind(y[:50], np.float32), kind(y, np.float32), rule)
    assert_close(kind.read(got), KernelDensity(bandwidth=rule).fit(y).score_samples(y[:50]))


def test_a_rule_is_differentiable(device):
    x, y = clouds(7, 40, device=device, grad=True)
    want = dense(x, y, 40 ** (-1 / 7) * exact(y).var(0).mean().sqrt(), "gaussian")
    assert_same_derivatives(kf.ops.kde(x, y), want, [x, y], tolerance=1e-9)


@pytest.mark.parametrize("bandwidth", [1.5, "scott", "each"])
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_each_ragged_cloud_has_its_own_density(bandwidth, kernel, kind):
    x, y = np.split(tumours()[:400].astype(np.float32) / 4, [60])
    batch_x, batch_y, weights = shuffled_labels(30, 10, 20), shuffled_labels(300, 0, 30, 10), 1 + np.arange(340) % 3
    widths = [1.5, 1, 2, 3]
    given = kind(widths) if bandwidth == "each" else bandwidth
    labels = {"batch_x": kind(batch_x), "batch_y": kind(batch_y)}
    got = kind.read(kf.ops.kde(kind(x), kind(y), given, kernel, weights=kind(weights), **labels))
    assert (got[batch_x == 1] == -INF).all()
    for b in (0, 2):
        own, w = y[batch_y == b].astype(float), weights[batch_y == b]
        h = widths[b] if bandwidth == "each" else bandwidth
        if h == "scott":
            h = (w.sum() ** 2 / (w**2).sum()) ** (-1 / 7) * np.sqrt(np.cov(own.T, aweights=w).trace() / 3)
        want = dense(torch.tensor(x[batch_x == b]), torch.tensor(own), h, kernel, torch.tensor(w))
        assert_close(np.exp(got[batch_x == b]), want.exp())


def test_a_cloud_without_samples_spoils_no_gradient(tensor):
    x, y = clouds(4, 6, device=tensor.device, grad=True)
    got = kf.ops.kde(x, y, batch_x=tensor([0, 0, 1, 2]), batch_y=tensor([0, 0, 0, 2, 2, 2]))
    assert all(each.isfinite().all() for each in torch.autograd.grad(got[[0, 1, 3]].sum(), (x, y)))


@pytest.mark.parametrize(("data", "h"), [(colours, 0.004), (patches, 0.05)])
def test_far_from_the_origin_and_far_in_the_tails(data, h, tensor):
    x, y = ((data(count, count) + 1e4).astype(np.float32) for count in (100, 1000))
    x[:10] += 3
    scores = -dense_sqdist(torch.tensor(x), torch.tensor(y)).numpy() / (2 * h * h)
    want = logsumexp(scores, 1) - math.log(1000) - x.shape[1] / 2 * math.log(2 * math.pi * h * h)
    assert want.min() < -1e4
    np.testing.assert_allclose(host(kf.ops.kde(tensor(x), tensor(y), h)), want, rtol=2e-6, atol=2e-6 * x.shape[1])


@pytest.mark.parametrize("kernel", PROFILES)
def test_narrow_kernels_are_pruned(kernel, tensor, large, visited):
    y, weights = tensor(colours(large), np.float32), tensor(1 + np.arange(large) % 3, np.float32)
    got = kf.ops.kde(y, y, 0.002, kernel, weights=weights)
    assert len(visited) == 1 and visited[0] < 0.4
    assert_close(got[:20], dense(y[:20], y, 0.002, kernel, weights))


def test_bad_values_on_the_gpu_give_nan_without_a_wait(gpu):
    x, y = clouds(5, 9, device=gpu)
    assert kf.ops.kde(x, y, torch.tensor(-1.0, device=gpu)).isnan().all()
    assert kf.ops.kde(x, y, 1.0, weights=torch.arange(9, device=gpu) - 1).isnan().all()


def test_bad_input():
    x = tumours()[:9]
    for error, words, options in [
        (ValueError, "kernel must be one of", {"kernel": "normal"}),
        (ValueError, "'scott', 'silverman'", {"bandwidth": "auto"}),
        (ValueError, "positive and finite", {"bandwidth": 0}),
        (ValueError, "positive and finite", {"bandwidth": np.array(NAN)}),
        (ValueError, "scale the points", {"bandwidth": np.ones(3)}),
        (TypeError, "array of numbers", {"bandwidth": None}),
        (ValueError, r"weights must have the shape \(9,\)", {"weights": np.ones((9, 1))}),
        (ValueError, "negative", {"weights": np.arange(9) - 1}),
        (ValueError, "All weights", {"weights": np.zeros(9)}),
        (ValueError, "needs samples", {"y": x[:0]}),
        (ValueError, "do not all coincide", {"y": x[:1]}),
        *((ValueError, "do not all coincide", {"y": np.full((count, 3), 0.1)}) for count in range(2, 20)),
    ]:
        with pytest.raises(error, match=words):
            kf.ops.kde(**{"x": x, "y": x, **options})


@pytest.mark.parametrize(("scale", "dtype"), [(1e38, np.float32), (1e-60, np.float64), (1e300, np.float64)])
def test_weights_of_any_scale_and_a_batch_entry_without_any(scale, dtype):
    x, y = clouds(4, 20, dtype=torch.float32)
    weights = np.stack([np.linspace(1, 2, 20) * scale, np.zeros(20)]).astype(dtype)
    terms = (-dense_sqdist(x, y) / (2 * 0.2**2)).exp() * torch.linspace(1, 2, 20) / 30
    got = kf.ops.kde(x.numpy().astype(">f4"), np.stack([y.numpy()] * 2), 0.2, weights=weights)
    assert_close(got[0], (terms.sum(1) / (2 * math.pi * 0.2**2) ** 1.5).log())
    assert (got[1] == -INF).all()


def test_a_boolean_is_no_bandwidth():
    with pytest.raises(ValueError, match="not True"):
        kf.ops.kde(*clouds(4, 5), True)
