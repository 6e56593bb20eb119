"""Molecular dynamics in a periodic box: a Lennard-Jones crystal melts, at constant energy.

The forces are the gradient of the energy, summed over the neighbours within a cut-off, across the walls too.
"""

import torch
from _gallery import flags, panels, save

import kernfold as kf

options = flags(__doc__, device=True)
cells, steps = (4, 300) if options.small else (10, 500)
DENSITY, TEMPERATURE, CUTOFF, SKIN, TIME_STEP = 0.8, 2.5, 2.5, 0.5, 0.004  # in Lennard-Jones units

# A face-centred cubic lattice, with thermal velocities.
torch.manual_seed(0)
count = 4 * cells**3
side = (count / DENSITY) ** (1 / 3)
sites = torch.cartesian_prod(*3 * [torch.arange(2 * cells)])
x = (sites[sites.sum(1) % 2 == 0] + 0.5) * side / (2 * cells)
v = TEMPERATURE**0.5 * torch.randn(count, 3)
x, v, cell = (array.to(options.device, torch.float64) for array in (x, v - v.mean(0), side * torch.eye(3).double()))


def lennard_jones(r2):
    return 4 * (r2**-6 - r2**-3)


def squared_distances(x, pairs):
    return ((kf.rows(x) - (kf.cols(x) + pairs.shift(cell))) ** 2).sum(-1)


def energy_and_forces(x, pairs):
    x = x.detach().requires_grad_()
    r2 = squared_distances(x, pairs)
    energy = kf.where(r2 < CUTOFF**2, lennard_jones(r2) - lennard_jones(CUTOFF**2), 0).sum() / 2
    return energy.item(), -torch.autograd.grad(energy, x)[0]


def neighbours(x, radius):
    return kf.pairs.within(x, x, radius, cell, self_pairs=False)


pairs, listed_at = neighbours(x, CUTOFF + SKIN), x
potential, forces = energy_and_forces(x, pairs)
history = []
for _ in range(steps):  # of velocity Verlet
    v = v + TIME_STEP / 2 * forces
    x = x + TIME_STEP * v
    # The list holds every pair within the cut-off until some atom has moved by half the skin.
    if (x - listed_at).norm(dim=1).max() > SKIN / 2:
        pairs, listed_at = neighbours(x, CUTOFF + SKIN), x
    potential, forces = energy_and_forces(x, pairs)
    v = v + TIME_STEP / 2 * forces
    kinetic = v.square().sum().item() / 2
    history.append([kinetic, potential, kinetic + potential])

energies = torch.tensor(history) / count
print(f"{count:,} atoms, {len(pairs):,} listed pairs, {steps} steps")
print(f"Energy per atom: {energies[0, 2]:.4f} at first, {energies[-1, 2]:.4f} at last")

figure, (left, middle, right) = panels(3, 4)
slab = x[:, 2] % side < 1
places, arrows = (x % side)[slab, :2].cpu(), forces[slab, :2].cpu()
left.scatter(*places.T, s=(200 / side) ** 2, c="lightsteelblue", linewidths=0)
left.quiver(*places.T, *arrows.T, color="C3", scale=40, scale_units="xy", width=0.004)
left.set(title=f"{count:,} atoms: the forces in a slice", xlim=(0, side), ylim=(0, side), aspect=1)
middle.plot(TIME_STEP * torch.arange(1, steps + 1), energies, label=["kinetic", "potential", "total"])
middle.set(title="Energy per atom", xlabel="time")
middle.legend(loc=(0.6, 0.5))
counts, radii = squared_distances(x, neighbours(x, 4)).sqrt().values().cpu().histogram(80, range=(0, 4))
right.stairs(counts / (count * DENSITY * 4 / 3 * torch.pi * (radii**3).diff()), radii, fill=True)
right.set(title="Radial distribution of the liquid", xlabel="distance", ylabel="g(r)")
save(figure, options.output)
