"""Kriging with a non-stationary kernel, in which each point carries its own covariance matrix.

A field varies slowly along the arms of a spiral, and quickly across them. Covariances that follow the arms recover it
from samples that are too sparse for an isotropic kernel. Each pair solves a 2 by 2 system, within the formula.
"""

import numpy as np
from _gallery import flags, panels, save
from matplotlib.collections import EllipseCollection

import kernfold as kf

options = flags(__doc__)
count, side, turns = (150, 40, 2) if options.small else (700, 400, 6)
ALONG, ACROSS, NOISE = 0.3, 0.25 / turns, 0.05


def field(x):
    radius, angle = np.hypot(*x.T), np.arctan2(x[:, 1], x[:, 0])
    return np.tanh(5 * radius) * np.sin(2 * np.pi * turns * radius - 3 * angle)


def covariances(x):
    """Narrow across the arms. Along them, as long as their curvature allows."""
    radius = np.hypot(*x.T)[:, None]
    normal = 2 * np.pi * turns * radius * x + 3 * x[:, ::-1] * [1, -1]
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    across = normal[:, :, None] * normal[:, None, :]
    return ACROSS**2 * np.eye(2) + (ALONG * radius[..., None]) ** 2 * (np.eye(2) - across)


def nonstationary(a, b):
    """The kernel of Paciorek and Schervish, which is positive definite whatever the covariances."""
    A, B = kf.rows(covariances(a), axis=-3), kf.cols(covariances(b), axis=-3)
    d, S = kf.rows(a) - kf.cols(b), (A + B) / 2
    return (kf.det(A) * kf.det(B)) ** 0.25 / kf.det(S).sqrt() * (-(d * kf.solve(S, d)).sum(-1) / 2).exp()


def isotropic(bandwidth):
    return lambda a, b: (-((kf.rows(a) - kf.cols(b)) ** 2).sum(-1) / (2 * bandwidth**2)).exp()


rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, (count, 2))
y = field(x) + NOISE * rng.normal(size=count)
grid = np.stack(np.meshgrid(*2 * [np.linspace(-1, 1, side)]), axis=-1).reshape(-1, 2)


def krige(kernel):
    return kernel(grid, x) @ kf.linalg.solve(kernel(x, x), y, shift=NOISE**2)


def error(estimate):
    return np.sqrt(np.mean((estimate - field(grid)) ** 2))


steered = krige(nonstationary)
plain = min((krige(isotropic(bandwidth)) for bandwidth in ACROSS * np.geomspace(0.5, 3, 8)), key=error)
print(f"RMS error: {error(steered):.3f}, and {error(plain):.3f} with the best of 8 isotropic kernels")

figure, (left, middle, right) = panels(3, 4.2, subplot_kw={"xticks": [], "yticks": []})
for axes, values in (left, field(grid)), (middle, plain), (right, steered):
    axes.imshow(values.reshape(side, side), origin="lower", extent=(-1, 1, -1, 1), cmap="RdBu_r", vmin=-1.5, vmax=1.5)
variances, directions = np.linalg.eigh(covariances(x[:30]))
angles = np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))
outline = {"units": "xy", "offsets": x[:30], "offset_transform": left.transData, "facecolor": "none", "edgecolor": "k"}
left.add_collection(EllipseCollection(*2 * np.sqrt(variances).T, angles, **outline))
left.scatter(*x.T, s=5, c="k", linewidths=0)
left.set(title=f"Field, {count} samples, some covariances", xlim=(-1, 1), ylim=(-1, 1))
middle.set(title=f"Best isotropic kernel: RMS error {error(plain):.2f}")
right.set(title=f"Non-stationary kernel: RMS error {error(steered):.2f}")
save(figure, options.output)
