"""Atomic environment vectors as two sums: over the edges of each atom, and over its angles."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

import kernfold as kf


class Constants(NamedTuple):
    num_species: int
    radial_cutoff: float
    radial_eta: float
    angular_cutoff: float
    angular_eta: float
    zeta: float
    radial_shifts: tuple[float, ...]
    angular_shifts: tuple[float, ...]
    angles: tuple[float, ...]

    @property
    def widths(self) -> tuple[int, int]:
        """Of the radial and the angular part."""
        count = self.num_species
        return count * len(self.radial_shifts), count * (count + 1) // 2 * len(self.angular_shifts) * len(self.angles)


def _cutoff(r: kf.LazyArray, radius: float) -> Any:
    return ((r * (math.pi / radius)).clamp(max=math.pi).cos() + 1) * 0.5


def _radial(constants: Constants, edges: kf.pairs.PairSet, vectors: Any, shifts: Any) -> Any:
    r = kf.cols(vectors).on(edges).norm(axis=-1, keepdims=True)
    return ((r - shifts) ** 2 * -constants.radial_eta).exp() * (_cutoff(r, constants.radial_cutoff) * 0.25)


def _angular(constants: Constants, angles: kf.pairs.PairSet, vectors: Any, shifts: Any, directions: Any) -> Any:
    first, second = kf.cols(vectors), angles.data(vectors)
    r, s = (each.norm(axis=-1, keepdims=True) for each in (first, second))
    cosine = (first * second).sum(-1, keepdims=True) * 0.95 / (r * s).clamp(min=1e-10)
    towards = kf.asarray(directions, trailing=2)
    # Half of 1 + cos(angle - theta), which rounding must not take to 0 or below.
    closeness = (cosine * towards[..., 0] + (1 - cosine**2).sqrt() * towards[..., 1] + 0.5).clamp(min=1e-30)
    by_angle = (closeness.log() * constants.zeta).exp()
    by_distance = (((r + s) * 0.5 - shifts) ** 2 * -constants.angular_eta).exp()
    weight = _cutoff(r, constants.angular_cutoff) * _cutoff(s, constants.angular_cutoff) * 2
    return by_distance[..., :, None] * (by_angle * weight)[..., None, :]


@lru_cache(maxsize=32)
def _sums(constants: Constants, dtype: torch.dtype, device: torch.device) -> Callable[..., tuple[Any, Any]]:
    radial, angular = (kf.prepare(partial(formula, constants), "sum", axis=1) for formula in (_radial, _angular))
    directions = [[[(math.cos(angle) / 2, math.sin(angle) / 2) for angle in constants.angles]]]
    # They outlive this call, and whatever mode it is in.
    with torch._C._DisableFuncTorch(), torch.inference_mode(False):
        tables = [
            torch.tensor(each, dtype=dtype, device=device)
            for each in (constants.radial_shifts, constants.angular_shifts, directions)
        ]

    def sums(around: kf.pairs.Neighbourhoods) -> tuple[Any, Any]:
        vectors = around.vectors()
        return radial(around.edges, vectors, tables[0]), angular(around.angles, vectors, *tables[1:])

    return sums


def environment_vectors(
    constants: Constants, species: torch.Tensor, coordinates: torch.Tensor, cell: Any, pbc: Any
) -> torch.Tensor:
    if coordinates.itemsize < 4:
        return environment_vectors(constants, species, coordinates.float(), cell, pbc).to(coordinates.dtype)
    around = kf.pairs.neighbourhoods(
        coordinates,
        max(constants.radial_cutoff, constants.angular_cutoff),
        cell,
        pbc,
        angle_radius=constants.angular_cutoff,
        species=species,
        num_species=constants.num_species,
    )
    parts = zip(_sums(constants, coordinates.dtype, coordinates.device)(around), constants.widths, strict=True)
    return torch.cat([part.view(*species.shape, width) for part, width in parts], -1)
