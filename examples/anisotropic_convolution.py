"""A noisy 3-D image of curved fibres, smoothed by a Gaussian that is long along the fibres and narrow across them.

If one filter serves the whole grid, a dense convolution by FFT is the better tool: the script times both. kernfold is
for what that cannot do, such as a filter that turns from voxel to voxel, or samples that are not on a grid.
"""

import time

import numpy as np
from _gallery import flags, panels, save
from scipy.signal import fftconvolve

import kernfold as kf

options = flags(__doc__)
side = 20 if options.small else 64
ALONG, ACROSS, NOISE = 3.0, 0.7, 0.5  # the widths are in voxels

# The fibres are helices around the last axis. A real image would take its directions from a structure tensor.
voxels = np.indices(3 * [side], np.float32).reshape(3, -1).T - (side - 1) / 2
u, v, w = voxels.T
rise = side / 8
tangents = np.column_stack([-v, u, np.full_like(w, rise)])
tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
rng = np.random.default_rng(0)
cross_section = (u + 1j * v) * np.exp(-1j * w / rise)
clean = np.sin(0.8 * np.hypot(u, v)) ** 2 * np.cos(3 * np.angle(cross_section)) ** 2
noisy = clean + NOISE * rng.standard_normal(len(voxels), np.float32)


def gaussian(d, direction):
    """Of offsets `d`, lazy or plain."""
    along = (d * direction).sum(-1)
    return np.exp(-((d - along[..., None] * direction) ** 2).sum(-1) / (2 * ACROSS**2) - along**2 / (2 * ALONG**2))


def by_pairs(direction):
    K = gaussian(kf.rows(voxels) - kf.cols(voxels), direction)
    total, weight = (K @ np.column_stack([noisy, np.ones_like(noisy)])).T
    return total / weight


def by_fft(direction):
    reach = int(5 * ALONG)
    taps = gaussian(np.moveaxis(np.indices(3 * [2 * reach + 1], np.float32), 0, -1) - reach, direction)
    total, weight = (fftconvolve(a.reshape(3 * [side]), taps, "same") for a in (noisy, np.ones_like(noisy)))
    return (total / weight).ravel()


def timed(name, smooth, direction):
    smooth(direction)  # compiles
    start = time.perf_counter()
    result = smooth(direction)
    print(f"{name}: {time.perf_counter() - start:.3f} s, RMS error {np.sqrt(np.mean((result - clean) ** 2)):.3f}")
    return result


oblique = np.float32([2, -2, 1]) / 3
dense = timed("One filter, by FFT", by_fft, oblique)
fixed = timed("One filter, by kernfold", by_pairs, oblique)
steered = timed("A filter for each voxel, by kernfold", by_pairs, kf.rows(tangents))
print(f"With one filter, the two differ by at most {np.abs(fixed - dense).max():.1e}")

figure, frames = panels(4, 3.3, subplot_kw={"xticks": [], "yticks": []})
titles = f"A slice of {side}³ voxels", "With noise", "One filter: use an FFT", "A filter for each voxel"
for axes, volume, title in zip(frames, (clean, noisy, fixed, steered), titles, strict=True):
    axes.imshow(volume.reshape(3 * [side])[..., side // 2], cmap="gray", vmin=0, vmax=1)
    axes.set(title=title)
save(figure, options.output)
