"""LDDMM surface matching: from two voxel masks to meshes, and a smooth invertible flow that takes one onto the other.

The flow is a geodesic, shot from a momentum at each vertex. The meshes have different vertices, so they are compared
as varifolds, which needs no correspondence. The gradient goes back through every step of the flow.
"""

import numpy as np
import torch
from _gallery import flags, panels, save
from scipy.ndimage import gaussian_filter
from skimage.measure import marching_cubes

import kernfold as kf

options = flags(__doc__, device=True)
side, iterations = (20, 25) if options.small else (44, 60)
FLOW_WIDTH, MATCH_WIDTH, STIFFNESS, STEPS = 0.25, 0.15, 1e-3, 5

# Two segmentations: an ellipsoid, and a bent bone with a knob at each end.
u, v, w = np.meshgrid(*3 * [np.linspace(-1, 1, side)], indexing="ij")
source_mask = (u / 0.75) ** 2 + (v / 0.4) ** 2 + (w / 0.4) ** 2 < 1
target_mask = (np.hypot(v, w - 0.2 + 0.9 * u**2) < 0.22) & (abs(u) < 0.55)
for centre, radius in ((-0.52, 0, -0.12), 0.36), ((0.58, 0.2, -0.12), 0.26), ((0.58, -0.2, -0.12), 0.26):
    target_mask |= np.linalg.norm(np.stack([u, v, w], -1) - centre, axis=-1) < radius


def mesh(mask):
    smooth = gaussian_filter(mask.astype(np.float32), side / 50)
    vertices, faces, _, _ = marching_cubes(smooth, 0.5, gradient_direction="ascent")
    vertices = torch.tensor(2 * vertices / (side - 1) - 1, device=options.device)
    return vertices, torch.tensor(faces.astype(np.int64), device=options.device)


def gaussian(x_i, y_j, width):
    return (-((x_i - y_j) ** 2).sum(-1) / (2 * width**2)).exp()


def hamilton(q, p):
    """The rates of change of the positions and the momenta."""
    q_i = kf.rows(q)
    K = gaussian(q_i, kf.cols(q), FLOW_WIDTH)
    return K @ p, -kf.grad(K * (kf.rows(p) * kf.cols(p)).sum(-1), q_i).sum(1)


def shoot(q, p):
    for _ in range(STEPS):  # of the midpoint rule
        dq, dp = hamilton(q, p)
        dq, dp = hamilton(q + dq / (2 * STEPS), p + dp / (2 * STEPS))
        q, p = q + dq / STEPS, p + dp / STEPS
    return q


def varifold(vertices, faces):
    """The centre, the unit normal and the area of each triangle."""
    a, b, c = vertices[faces].unbind(1)
    normals = torch.linalg.cross(b - a, c - a)
    return (a + b + c) / 3, torch.nn.functional.normalize(normals), normals.norm(dim=1) / 2


def product(first, second):
    (x, m, a), (y, n, b) = first, second
    return a @ (gaussian(kf.rows(x), kf.cols(y), MATCH_WIDTH) * (kf.rows(m) * kf.cols(n)).sum(-1) ** 2 @ b)


(source, faces), (target, target_faces) = mesh(source_mask), mesh(target_mask)
goal = varifold(target, target_faces)
goal_norm = product(goal, goal)
momenta = torch.zeros_like(source, requires_grad=True)
optimiser = torch.optim.LBFGS([momenta], max_iter=iterations, line_search_fn="strong_wolfe")


def objective():
    optimiser.zero_grad()
    shape = varifold(shoot(source, momenta), faces)
    energy = (momenta * (gaussian(kf.rows(source), kf.cols(source), FLOW_WIDTH) @ momenta)).sum()
    loss = STIFFNESS * energy + product(shape, shape) - 2 * product(shape, goal) + goal_norm
    loss.backward()
    return loss


optimiser.step(objective)
match = shoot(source, momenta.detach())
before, after = (kf.ops.chamfer(q, target, "euclidean") * (side - 1) / 4 for q in (source, match))
print(f"{len(source):,} and {len(target):,} vertices: {before:.2f} voxels apart on average, then {after:.2f}")

figure, frames = panels(4, 3, subplot_kw={"projection": "3d", "elev": 22, "azim": -55})
frames[0].voxels(*np.meshgrid(*3 * [np.linspace(-1, 1, side + 1)], indexing="ij"), target_mask, facecolors="wheat")
meshes = (target, target_faces, "wheat"), (source, faces, "skyblue"), (match, faces, "skyblue")
for axes, (vertices, triangles, colour) in zip(frames[1:], meshes, strict=True):
    axes.plot_trisurf(*vertices.cpu().T, triangles=triangles.cpu(), color=colour, antialiased=False)
for axes, title in zip(frames, ["Target mask", "Target mesh", "Source mesh", "Source after the flow"], strict=True):
    axes.set(title=title, xlim=(-0.9, 0.9), ylim=(-0.9, 0.9), zlim=(-0.9, 0.9))
    axes.set_box_aspect((1, 1, 1), zoom=1.55)
    axes.set_axis_off()
save(figure, options.output)
