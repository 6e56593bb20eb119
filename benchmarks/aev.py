"""ANI-2x vectors of periodic water with their forces, beside torchani. Exits with 1 if a ratio is below its must."""

import argparse
import os
import sys
import warnings

import torch
from timing import hardware, in_turns, median_seconds

import kernfold as kf

MUST = 3
# Molecules in a cubic ångström, at 1 g/ml.
DENSITY = 0.0334
# All pairs of 30,000 atoms do not fit in memory, and on the CPU those of 3,000 take seconds.
NEIGHBOUR_LISTS = ["cell_list", "adaptive", "verlet_cell_list"]


def water(atoms, device):
    """Rigid molecules, turned at random, on a shaken lattice with some places left empty."""
    generator, molecules = torch.Generator().manual_seed(0), atoms // 3
    side, length = int(molecules ** (1 / 3) + 0.999), (molecules / DENSITY) ** (1 / 3)
    places = torch.cartesian_prod(*[torch.arange(side)] * 3)[torch.randperm(side**3, generator=generator)[:molecules]]
    oxygens = (places + 0.2 * torch.rand(molecules, 3, generator=generator)) * (length / side)
    turns = torch.linalg.qr(torch.randn(molecules, 3, 3, generator=generator)).Q
    shape = torch.tensor([[0, 0, 0], [0.757, 0.586, 0], [-0.757, 0.586, 0]])
    coordinates = (oxygens[:, None] + shape @ turns).reshape(1, -1, 3)
    inputs = torch.tensor([3, 0, 0]).repeat(1, molecules), coordinates, length * torch.eye(3), torch.ones(3, dtype=bool)
    return [each.to(device) for each in inputs]


def step(module, species, coordinates, cell, pbc, cotangent):
    coordinates = coordinates.clone().requires_grad_()

    def call():
        vectors = module(species, coordinates, cell, pbc)
        return vectors.detach(), torch.autograd.grad(vectors, coordinates, cotangent)[0]

    return call


def peers(atoms, device):
    from torchani import AEVComputer

    for name in NEIGHBOUR_LISTS + ["all_pairs"] * (device == "cuda" and atoms <= 3000):
        yield name, AEVComputer.like_2x(neighborlist=name).to(device)
    yield "cell_list, scripted", torch.jit.script(AEVComputer.like_2x(neighborlist="cell_list").to(device))


def fastest_peer(atoms, device, inputs):
    """Its name, and its step."""
    timed = []
    for name, module in peers(atoms, device):
        call = step(module, *inputs)
        # TorchScript optimises after some calls.
        for _ in range(3 * ("scripted" in name)):
            call()
        timed.append((median_seconds(call, device, 0.2, least_runs=2)[0], name, call))
    return min(timed)[1:]


def errors(call, device, species, coordinates, cell, pbc, cotangent):
    """The largest, of the vectors and of the gradient, over the largest entry of torchani's in float64."""
    from torchani import AEVComputer

    exact = AEVComputer.like_2x(neighborlist="cell_list").to(device).double()
    wanted = step(exact, species, coordinates.double(), cell.double(), pbc, cotangent.double())()
    return [float((got - want).abs().max() / want.abs().max()) for got, want in zip(call(), wanted, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    device, is_short = parser.parse_args().device, False
    os.environ["TORCHANI_NO_WARN_EXTENSIONS"] = "1"
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    print(f"{hardware(device)}\n")
    print("| atoms | torchani's fastest | its ms | eager, ms | ratio | scripted | compiled | errors | torchani's |")
    print("|--:|---|--:|--:|--:|--:|--:|--:|--:|")
    aev = kf.ops.AEV.ani2x()
    modules = [aev, torch.jit.script(aev), torch.compile(aev, fullgraph=True)]
    for atoms in (3000, 30_000):
        inputs = [*water(atoms, device), torch.randn(1, atoms, aev.out_features, device=device)]
        (name, peer), calls = fastest_peer(atoms, device, inputs), [step(module, *inputs) for module in modules]
        own, its = errors(calls[0], device, *inputs), errors(peer, device, *inputs)
        assert max(own) < 1e-5, own
        theirs, *ours = in_turns([(call, device) for call in (peer, *calls)], 3, 0.2, least_runs=2)
        is_short |= theirs / ours[0] < MUST
        cells = [f"{1e3 * theirs:.4g}", f"{1e3 * ours[0]:.3g}", *(f"{theirs / each:.3g}x" for each in ours)]
        cells += [", ".join(f"{error:.0e}" for error in both) for both in (own, its)]
        print(f"| {atoms:,} | {name} | {' | '.join(cells)} |")
    sys.exit(is_short)


if __name__ == "__main__":
    main()
