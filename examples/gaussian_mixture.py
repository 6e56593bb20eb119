"""A Gaussian mixture with full covariances, fitted by expectation-maximisation to points in the shape of a horse.

The responsibilities stay lazy, so no array of points by components is stored.
"""

import numpy as np
from _gallery import flags, panels, save
from matplotlib.collections import EllipseCollection
from skimage.data import horse

import kernfold as kf

options = flags(__doc__)
count, components, steps = (2000, 8, 15) if options.small else (200_000, 60, 100)
FLOOR = 1e-6  # of the variances

rng = np.random.default_rng(0)
pixels = np.argwhere(~horse()[::-1].T)
x = (rng.choice(pixels, count) + rng.random((count, 2))) / 400


def log_joint(x, weights, means, covariances):
    """log p(point i, component j), lazy."""
    d = kf.rows(x) - kf.cols(means)
    precisions = kf.cols(np.linalg.inv(covariances), axis=-3)
    constants = np.log(weights) - np.linalg.slogdet(2 * np.pi * covariances).logabsdet / 2
    return kf.cols(constants) - kf.einsum("...a,...ab,...b->...", d, precisions, d) / 2


start = kf.ops.kmeans(x, components).centres
weights, means, covariances = np.full(components, 1 / components), start, np.tile(1e-3 * np.eye(2), (components, 1, 1))
history = []
for _ in range(steps):
    scores = log_joint(x, weights, means, covariances)
    evidence = scores.logsumexp(axis=1)
    history.append(evidence.mean())
    responsibilities = (scores - kf.rows(evidence)).exp()
    sizes = responsibilities.sum(axis=0)
    weights, means = sizes / count, responsibilities.T @ x / sizes[:, None]
    d = kf.rows(x) - kf.cols(means)
    covariances = kf.einsum("ij,ija,ijb->jab", responsibilities, d, d) / sizes[:, None, None] + FLOOR * np.eye(2)

history.append(log_joint(x, weights, means, covariances).logsumexp(axis=1).mean())
best = -np.log(len(pixels) / 400**2)
print(f"Mean log-likelihood: {history[0]:.3f} at first, then {history[-1]:.3f}; the true density has {best:.3f}")

figure, (left, middle, right) = panels(3, 3.7, width_ratios=[4, 4, 3])
left.hist2d(*x.T, bins=(200, 164), range=[(0, 1), (0, 0.82)], cmap="Greys", vmax=count / 3500)
variances, directions = np.linalg.eigh(covariances)
angles = np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))
outline = {"units": "xy", "offsets": means, "offset_transform": left.transData, "facecolor": "none", "edgecolor": "C3"}
left.add_collection(EllipseCollection(*3 * np.sqrt(variances).T, angles, **outline))
left.set(title=f"{count:,} points, {components} components", aspect=1, xticks=[], yticks=[])
grid = np.stack(np.meshgrid(np.arange(400), np.arange(328)), axis=-1).reshape(-1, 2) / 400
density = log_joint(grid, weights, means, covariances).exp().sum(axis=1)
middle.imshow(density.reshape(328, 400), origin="lower", cmap="magma")
middle.set(title="The density of the mixture", xticks=[], yticks=[])
right.plot(history, label="mixture")
right.axhline(best, color="grey", linestyle="dashed", label="true density")
right.set(title="Mean log-likelihood", xlabel="step")
right.legend()
save(figure, options.output)
