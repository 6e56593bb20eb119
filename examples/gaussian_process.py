"""Gaussian-process regression, with the bandwidth, the amplitude and the noise learned from the marginal likelihood.

The kernel matrix is never stored: a solve and an estimate of its log-determinant give the likelihood and its gradient.
"""

import torch
from _gallery import flags, panels, save

import kernfold as kf

options = flags(__doc__, device=True)
count = 500 if options.small else 5000
TRUE_BANDWIDTH, TRUE_NOISE, STEPS = 0.1, 0.3, 30

# Noisy values of a draw from a Gaussian process, made of random Fourier features.
torch.manual_seed(0)
frequencies, phases = torch.randn(2, 1000).double() / TRUE_BANDWIDTH, 2 * torch.pi * torch.rand(1000).double()


def field(x):
    return (x @ frequencies + phases).cos().sum(1) * (2 / len(phases)) ** 0.5


x = torch.rand(count, 2).double()
y = field(x) + TRUE_NOISE * torch.randn(count)
grid = torch.cartesian_prod(*2 * [torch.linspace(0, 1, 150).double()])
x, y, grid, truth = (array.to(options.device) for array in (x, y, grid, field(grid)))


def kernel(a, b, bandwidth, amplitude):
    d2 = ((kf.rows(a) - kf.cols(b)) ** 2).sum(-1)
    return amplitude**2 * (-d2 / (2 * bandwidth**2)).exp()


logarithms = x.new_tensor([0.4, 1.0, 1.0]).log().requires_grad_()
# The gradient is a noisy estimate. Rprop takes only its signs, and its steps are kept from shrinking too far.
optimiser = torch.optim.Rprop([logarithms], lr=0.2, step_sizes=(0.02, 0.3))
history = []
for step in range(STEPS):
    bandwidth, amplitude, noise = logarithms.exp()
    history.append([bandwidth.item(), noise.item()])
    K = kernel(x, x, bandwidth, amplitude)
    inverse = kf.linalg.preconditioner(K, noise**2)
    fit = y @ kf.linalg.solve(K, y, shift=noise**2, precond=inverse, rtol=1e-4)
    complexity = kf.linalg.logdet(K, shift=noise**2, precond=inverse, probes=8, seed=step)
    optimiser.zero_grad()
    ((fit + complexity) / 2).backward()
    optimiser.step()

bandwidth, amplitude, noise = logarithms.detach().exp()
weights = kf.linalg.solve(kernel(x, x, bandwidth, amplitude), y, shift=noise**2)
mean = kernel(grid, x, bandwidth, amplitude) @ weights
print(f"Bandwidth {bandwidth:.3f} (true: {TRUE_BANDWIDTH}), noise {noise:.3f} (true: {TRUE_NOISE})")
print(f"RMS error of the posterior mean: {(mean - truth).square().mean().sqrt():.3f}")

figure, (left, middle, right) = panels(3, 3.8)
colours = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3}
left.scatter(*x.cpu().T, c=y.cpu(), s=9, linewidths=0, **colours)
left.set(title=f"{count:,} noisy values", xlim=(0, 1), ylim=(0, 1), aspect=1)
image = middle.imshow(mean.cpu().numpy().reshape(150, 150).T, origin="lower", extent=(0, 1, 0, 1), **colours)
middle.set(title="Posterior mean")
figure.colorbar(image, shrink=0.8)
right.plot(history, label=["bandwidth", "noise"])
right.hlines([TRUE_BANDWIDTH, TRUE_NOISE], 0, STEPS - 1, "grey", "dashed", label="true values")
right.set(title="Maximising the likelihood", xlabel="step", ylim=0)
right.legend()
save(figure, options.output)
