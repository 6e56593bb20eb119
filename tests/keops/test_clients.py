"""GeomLoss and GPyTorch against their dense modes. Both fall back silently, so each test counts our launches."""

import pytest
import torch
from support import assert_close, random


def pairs_visited(launches):
    return {(launch.extent.rows, launch.extent.cols) for launch in launches}


def loss_and_gradients(loss, device, batch=()):
    x, y = (random(*batch, n, 3, seed=n, device=device, grad=True) for n in (500, 600))
    a, b = (random(*batch, n, seed=n + 1, device=device, grad=True) for n in (500, 600))
    value = loss(a / a.sum(-1, True), x, b / b.sum(-1, True), y**2 + 0.2)
    return value, *torch.autograd.grad(value.sum(), (x, y, a, b))


@pytest.mark.parametrize(("backend", "batch"), [("online", ()), ("online", (2,)), ("multiscale", ())])
@pytest.mark.parametrize(("name", "p"), [("sinkhorn", 2), ("sinkhorn", 1), ("gaussian", 2), ("energy", 2)])
def test_geomloss(name, p, backend, batch, device, launches):
    from geomloss import SamplesLoss

    options = {"p": p, "blur": 0.05, "scaling": 0.95 if backend == "multiscale" else 0.5}
    want = loss_and_gradients(SamplesLoss(name, backend="tensorized", **options), device, batch)
    assert not launches
    got = loss_and_gradients(SamplesLoss(name, backend=backend, **options), device, batch)
    assert {(500, 600), (600, 500)} <= pairs_visited(launches)
    # The multiscale Sinkhorn loop takes other steps, and the dense mode floors a distance at 1e-4.
    is_approximate, is_floored = name == "sinkhorn" and backend == "multiscale", p == 1 or name == "energy"
    assert any(launch.itinerary for launch in launches) == (backend == "multiscale" and name != "energy")
    for part, wanted in zip(got, want, strict=True):
        assert (part - wanted).norm() <= (3e-2 if is_approximate else 1e-3 if is_floored else 1e-5) * wanted.norm()


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("name", "options"),
    [("RBF", {}), *(("Matern", {"nu": nu}) for nu in (0.5, 1.5, 2.5)), ("Periodic", {})],
)
def test_gpytorch(name, options, batch, device, launches):
    import gpytorch

    x, y, v = (random(*batch, n, 2, seed=seed, device=device, grad=True) for seed, n in enumerate([40, 50, 50]))

    def product_and_gradients(kernels):
        kernel = getattr(kernels, f"{name}Kernel")(ard_num_dims=2, batch_shape=torch.Size(batch), **options)
        kernel = kernel.to(device, torch.float64)
        kernel.lengthscale = torch.tensor([0.4, 0.7], device=device)
        with gpytorch.settings.max_cholesky_size(0):
            result = kernel(x, y) @ v
            return result, *torch.autograd.grad(result.square().sum(), [x, y, v, *kernel.parameters()])

    want = product_and_gradients(gpytorch.kernels)
    assert not launches
    for got, wanted in zip(product_and_gradients(gpytorch.kernels.keops), want, strict=True):
        assert_close(got, wanted, 1e-8)
    assert {(40, 50), (50, 40)} <= pairs_visited(launches)


def test_geomloss_is_pruned_at_a_small_blur(device, pruned):
    from geomloss import SamplesLoss

    losses = [SamplesLoss("sinkhorn", blur=0.005, backend=backend) for backend in ("online", "tensorized")]
    for got, want in zip(*(loss_and_gradients(loss, device) for loss in losses), strict=True):
        assert (got - want).norm() <= 1e-5 * want.norm()
    assert len(pruned) > 40 and min(pruned) < 0.6
