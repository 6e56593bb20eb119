"""A terrain rebuilt from scattered heights, by a thin-plate smoothing spline.

The kernel r^2 log r and the affine part make one symmetric, indefinite block system, which MINRES solves.
"""

import numpy as np
from _gallery import flags, panels, save
from matplotlib.cbook import get_sample_data
from matplotlib.colors import LightSource

import kernfold as kf

options = flags(__doc__)
count, stride = (400, 4) if options.small else (5000, 1)
SMOOTHING = 1e-4

with get_sample_data("jacksboro_fault_dem.npz") as survey:
    terrain = survey["elevation"][::stride, ::stride].astype(np.float64)
grid = np.indices(terrain.shape).reshape(2, -1).T / len(terrain)
chosen = np.random.default_rng(0).choice(terrain.size, count, replace=False)
x, heights = grid[chosen], terrain.ravel()[chosen]


def kernel(a, b):
    d2 = ((kf.rows(a) - kf.cols(b)) ** 2).sum(-1)
    return kf.xlogy(d2, d2) / 2


def affine(a):
    return np.column_stack([np.ones(len(a)), a])


# The last three equations keep the weights orthogonal to affine functions, and are not smoothed.
system = kf.linalg.block([[kernel(x, x), affine(x)], [affine(x).T, None]])
target, shift = np.r_[heights, 0, 0, 0], np.r_[np.full(count, SMOOTHING), 0, 0, 0]
solution, info = kf.linalg.solve(system, target, shift=shift, method="minres", rtol=1e-6, return_info=True)
spline = (kernel(grid, x) @ solution[:count] + affine(grid) @ solution[count:]).reshape(terrain.shape)

error = np.sqrt(np.mean((spline - terrain) ** 2))
print(f"{count:,} of {terrain.size:,} heights, {info.steps} steps of MINRES")
print(f"RMS error {error:.1f} m, on a relief of {np.ptp(terrain):.0f} m")

figure, (left, middle, right) = panels(3, 3.5, subplot_kw={"xticks": [], "yticks": []})
colours = {"vmin": 0, "vmax": terrain.max()}
dots = left.scatter(*(x * len(terrain)).T[::-1], c=heights, s=6, linewidths=0, cmap="gist_earth", **colours)
for axes, surface in (middle, spline), (right, terrain):
    axes.imshow(LightSource().shade(surface, dots.cmap, blend_mode="soft", dx=90 * stride, dy=90 * stride, **colours))
left.set(title=f"{count:,} heights", xlim=right.get_xlim(), ylim=right.get_ylim(), aspect=1)
middle.set(title=f"The spline: RMS error {error:.0f} m")
right.set(title="The terrain")
figure.colorbar(dots, ax=right, label="height, m", shrink=0.8)
save(figure, options.output)
