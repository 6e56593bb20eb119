"""Optimal transport from a disc to a horse, by Sinkhorn's algorithm in the log domain.

An update is one log-sum-exp over all pairs. As the temperature falls, fewer pairs count, and kernfold skips the rest.
"""

import math

import numpy as np
import torch
from _gallery import flags, panels, save
from matplotlib import colormaps
from skimage.data import horse

import kernfold as kf

options = flags(__doc__, device=True)
count, blur = (500, 0.02) if options.small else (20_000, 0.01)
TOLERANCE = 0.01

rng = np.random.default_rng(0)
radius, angle = 0.4 * np.sqrt(rng.random(count)), 2 * np.pi * rng.random(count)
disc = np.column_stack([0.5 + radius * np.cos(angle), 0.41 + radius * np.sin(angle)])
shape = (rng.choice(np.argwhere(~horse()[::-1].T), count) + rng.random((count, 2))) / 400
x, y = (torch.tensor(points, dtype=torch.float32, device=options.device) for points in (disc, shape))

cost = ((kf.rows(x) - kf.cols(y)) ** 2).sum(-1) / 2
f, g = x.new_zeros(count), y.new_zeros(count)
for step in range(2000):
    # Cooling from the size of the scene, and overshooting each update, both save many steps.
    epsilon = max(0.5 * 0.9**step, blur) ** 2
    new_f = -epsilon * (((kf.cols(g) - cost) / epsilon).logsumexp(dim=1) - math.log(count))
    f = f.lerp(new_f, 1.8)
    new_g = -epsilon * (((kf.rows(f) - cost) / epsilon).logsumexp(dim=0) - math.log(count))
    g = g.lerp(new_g, 1.8)
    if epsilon == blur**2 and (new_g - g).abs().mean() < TOLERANCE * epsilon:
        break

log_plan = (kf.rows(f) + kf.cols(g) - cost) / epsilon - 2 * math.log(count)
plan = log_plan.exp()
misplaced = sum((plan.sum(axis) - 1 / count).abs().sum() for axis in (0, 1)) / 2
transport_cost = (plan * cost).sum()
destination = log_plan.softmax(dim=1) @ y
print(f"{count:,} points a side, {step + 1} steps: cost {transport_cost:.5f}, marginals off by {misplaced:.2%}")

figure, frames = panels(4, 2.9, subplot_kw={"xticks": [], "yticks": []})
colours = colormaps["turbo"](disc[:, 0])[:, :3] * np.where(np.floor(disc / 0.1).sum(1, keepdims=True) % 2, 1, 0.6)
for axes, time in zip(frames, (0, 1 / 3, 2 / 3, 1), strict=True):
    axes.scatter(*x.lerp(destination, time).cpu().T, c=colours, s=5, linewidths=0)
    axes.set(title=f"{time:.0%} of the way", xlim=(0, 1), ylim=(-0.02, 0.84), aspect=1)
save(figure, options.output)
