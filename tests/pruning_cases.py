"""Formulas and awkward points for the tests of pruning. The same text serves lazy arrays and dense tensors."""

import torch
from support import INF, NAN, exact, random

import kernfold as kf


def sqdist(x_i, y_j):
    return ((x_i - y_j) ** 2).sum(-1)


def both_sides(x, y, lazy):
    return (kf.rows(x), kf.cols(y)) if lazy else (exact(x)[..., :, None, :], exact(y)[..., None, :, :])


def _matern(x_i, y_j, s):
    r = (5 * sqdist(x_i, y_j) + 1e-20).sqrt() * (2 / s)
    return (1 + r + r**2 / 3) * (-r).exp()


def _anisotropic(x_i, y_j, s):
    step = (x_i - y_j) / s
    return (-(step[..., 0] ** 2 * 3 + step[..., 0] * step[..., -1] + (step**2).sum(-1))).exp()


def _wendland(x_i, y_j, s):
    r = (sqdist(x_i, y_j) + 1e-20).sqrt() / (4 * s)
    return (1 - r).relu() ** 4 * (4 * r + 1)


def _cap(x_i, y_j, s):
    left = 1 - sqdist(x_i, y_j) / (4 * s) ** 2
    return torch.where(left > 0.25, torch.where(left > 0.25, left, 1).sqrt() - 0.5, 0)


def _periodic(x_i, y_j, s):
    step = x_i - y_j
    return (-((step - step.round()) ** 2).sum(-1) / (2 * s**2)).exp()


KERNELS = {
    "Gaussian": lambda x_i, y_j, s: (-sqdist(x_i, y_j) / (2 * s**2)).exp(),
    "Laplace": lambda x_i, y_j, s: (-(x_i - y_j).norm(dim=-1) * (4 / s)).exp(),
    "Matern": _matern,
    "anisotropic": _anisotropic,
    "a bandwidth for each point": lambda x_i, y_j, s: (-sqdist(x_i, y_j) / (s**2 * (1 + y_j[..., 0].sin() ** 2))).exp(),
    "Gabor": lambda x_i, y_j, s: (-sqdist(x_i, y_j) / s**2).exp() * (2 + ((x_i - y_j).sum(-1) / s).cos()),
    "L1": lambda x_i, y_j, s: (-(x_i - y_j).abs().sum(-1) * (4 / s)).exp(),
    "Chebyshev": lambda x_i, y_j, s: (-(((x_i - y_j).abs().amax(-1) / s) ** 2)).exp(),
    "sigmoid": lambda x_i, y_j, s: (4 - sqdist(x_i, y_j) / s**2).sigmoid(),
    "erfc": lambda x_i, y_j, s: ((x_i - y_j).norm(dim=-1) / s).erfc(),
    "periodic": _periodic,
    "Wendland": _wendland,
    "where": _cap,
}
# Their terms cancel at the edge of their support, where only an absolute error is promised.
COMPACT = {"Wendland", "where"}


def _clusters(points):
    return points * 0.02 + random(7, points.shape[1], seed=9)[torch.arange(len(points)) % 7]


def _with(points, value, count=3):
    points = points.clone()
    points[5 : 5 + 40 * count : 40, 0] = value
    return points


# From even points. Each side gets the same treatment.
SHAPES = {
    "even": lambda points: points,
    "far from the origin": lambda points: points + 1e4,
    "clusters": _clusters,
    "outliers": lambda points: _with(_with(points, 1e15), -1.3 - points[0, 0], 1),
    "on a grid, with repeats": lambda points: (points * 6).floor() / 6,
    "flat": lambda points: points * (torch.arange(points.shape[1]) > 0),
}
SPECIAL = {"NaN": NAN, "inf": INF, "-inf": -INF}


def points(shape, m, n, d=3, *, dtype=torch.float64, device="cpu", grad=False):
    sides = (SHAPES[shape](random(count, d, seed=seed)) for seed, count in enumerate((m, n), start=1))
    return [side.to(device, dtype).requires_grad_(grad) for side in sides]


def assert_within_contract(got, terms, axis=-1, rtol=0.0, floor=0.0):
    """A term's logarithm stands for the amplification of its roundings. Subnormal ones may be dropped."""
    info, sizes = torch.finfo(got.dtype), terms.detach().abs()
    scale = (sizes * (4 + sizes.clamp(info.tiny, 1).log().abs())).sum(axis)
    allowed = 16 * info.eps * (scale + floor) + rtol * sizes.sum(axis) + info.tiny * 1e3 * terms.shape[axis]
    assert got.shape == allowed.shape and ((exact(got) - terms.sum(axis)).abs() <= allowed).all()


def assert_same_bits(got, want):
    for part, wanted in zip(got, want, strict=True):
        torch.testing.assert_close(part, wanted, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(part.signbit() & (part == 0), wanted.signbit() & (wanted == 0))
