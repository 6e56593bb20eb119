"""A Swiss roll unrolled by a diffusion map: the leading eigenvectors of a normalised Gaussian kernel.

The kernel is written over all pairs. It is narrow, so most of them cannot count, and kernfold skips those.
"""

import numpy as np
from _gallery import flags, panels, save

import kernfold as kf

options = flags(__doc__)
count, bandwidth = (1500, 1.3) if options.small else (20_000, 1.0)

# The sheet is about 89 long and 55 wide, and its inner turns are sampled more densely.
rng = np.random.default_rng(0)
angle, height = rng.uniform(1.5 * np.pi, 4.5 * np.pi, count), rng.uniform(0, 55, count)
x = np.column_stack([angle * np.cos(angle), angle * np.sin(angle), height]).astype(np.float32)

d2 = ((kf.rows(x) - kf.cols(x)) ** 2).sum(-1)
K = (-d2 / (2 * bandwidth**2)).exp()

# Dividing by the density at both ends makes the result independent of how the sheet was sampled.
density = K.sum(axis=1)
K = K / (kf.rows(density) * kf.cols(density))

# The random walk K / degree has the same eigenvalues as this symmetric matrix. The first is 1, for a constant.
root = np.sqrt(K.sum(axis=1))
values, vectors, info = kf.linalg.eigsh(K / (kf.rows(root) * kf.cols(root)), 3, rtol=1e-5, return_info=True)
embedding = vectors[:, 1:] / vectors[:, :1]
print(f"{count:,} points, {info.steps} block products; eigenvalues {values}")

figure, (left, right) = panels(2, 4.2, width_ratios=[2, 3])
left.remove()
left = figure.add_subplot(left.get_subplotspec(), projection="3d", elev=62, azim=-70)
colours = {"c": angle, "cmap": "turbo", "s": 5, "linewidths": 0}
left.scatter(*x.T, depthshade=False, **colours)
left.set(title=f"{count:,} points on a Swiss roll", xticks=[], yticks=[], zticks=[], box_aspect=(1, 1, 1))
dots = right.scatter(*embedding.T, **colours)
right.set(title="Their diffusion map", xlabel="second eigenvector", ylabel="third eigenvector")
figure.colorbar(dots, label="angle along the roll, radians")
save(figure, options.output)
