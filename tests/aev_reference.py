"""Atomic environment vectors from their definition, atom by atom, in float64. It uses nothing of kernfold."""

import itertools
import math

import torch


def _images(x, cell, pbc, radius):
    """Every periodic image that might be in range, as whole steps along the cell's vectors."""
    if cell is None or not any(pbc):
        return torch.zeros(1, 3, dtype=torch.float64)
    duals = torch.linalg.pinv(cell.detach() * torch.tensor(pbc)[:, None])
    spans = (x.detach() @ duals).amax(0) - (x.detach() @ duals).amin(0)
    reaches = (radius * duals.norm(dim=0) + spans).ceil() * torch.tensor(pbc)
    steps = itertools.product(*(range(-int(reach), int(reach) + 1) for reach in reaches))
    return torch.tensor([*steps], dtype=torch.float64)


def neighbours(species, x, cell, pbc, radius):
    """For each atom, the vectors to its neighbours and their species."""
    is_atom = species >= 0
    images = _images(x[is_atom], cell, pbc, radius) if is_atom.any() else torch.zeros(1, 3, dtype=torch.float64)
    shifts = images if cell is None else images @ cell
    for i in range(len(x)):
        d = (x[is_atom] - x[i] if is_atom[i] else x[:0])[:, None] + shifts
        is_self = (torch.arange(len(x))[is_atom][: len(d)] == i)[:, None] & (images == 0).all(1)
        is_near = (d.norm(dim=-1) <= radius) & ~is_self
        yield d[is_near], species[is_atom][: len(d), None].expand(is_near.shape)[is_near]


def _cutoff(r, radius):
    return torch.where(r <= radius, (1 + torch.cos(math.pi * r / radius)) / 2, 0)


def _one_atom(aev, d, species):
    count, r = aev.num_species, d.norm(dim=-1)
    mu, nu, theta = (d.new_tensor(each) for each in (aev.radial_shifts, aev.angular_shifts, aev.angles))
    terms = 0.25 * torch.exp(-aev.radial_eta * (r[:, None] - mu) ** 2) * _cutoff(r, aev.radial_cutoff)[:, None]
    radial = d.new_zeros(count, len(mu)).index_add(0, species, terms)

    j, k = torch.combinations(torch.arange(len(d))[r <= aev.angular_cutoff]).T
    cosine = 0.95 * (d[j] * d[k]).sum(1) / (r[j] * r[k]).clamp(min=1e-10)
    by_angle = ((1 + torch.cos(cosine.acos()[:, None] - theta)) / 2) ** aev.zeta
    by_distance = torch.exp(-aev.angular_eta * (((r[j] + r[k]) / 2)[:, None] - nu) ** 2)
    weight = 2 * _cutoff(r[j], aev.angular_cutoff) * _cutoff(r[k], aev.angular_cutoff)
    terms = weight[:, None, None] * by_distance[:, :, None] * by_angle[:, None]
    a, b = torch.minimum(species[j], species[k]), torch.maximum(species[j], species[k])
    angular = d.new_zeros(count * (count + 1) // 2, len(nu), len(theta))
    return torch.cat([radial.flatten(), angular.index_add(0, a * count - a * (a - 1) // 2 + b - a, terms).flatten()])


def dense_aev(aev, species, coordinates, cell=None, pbc=None):
    """With the constants of the module `aev`."""
    species, coordinates, count = species.cpu(), coordinates.to("cpu", torch.float64), len(species)
    cells = [None] * count if cell is None else cell.to("cpu", torch.float64).expand(count, 3, 3)
    axes = torch.as_tensor(True if pbc is None else pbc).expand(count, 3).tolist()
    radius = max(aev.radial_cutoff, aev.angular_cutoff)
    molecules = (neighbours(*each, radius) for each in zip(species, coordinates, cells, axes, strict=True))
    return torch.stack([torch.stack([_one_atom(aev, *around) for around in each]) for each in molecules])
