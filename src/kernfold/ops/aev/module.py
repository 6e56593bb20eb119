"""The module that users hold."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch

from kernfold.ops.aev import operators


def _numbers(name: str, given: Any) -> list[float]:
    values = [float(each) for each in given]
    if not values or not all(map(math.isfinite, values)):
        raise ValueError(f"{name} must hold one or more finite numbers, not {values}.")
    return values


def _positive(name: str, given: Any) -> float:
    if not 0 < (value := float(given)) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value}.")
    return value


class AEV(torch.nn.Module):
    """The atomic environment vectors of an ANI potential: for each atom, its radial terms and then its angular ones.

    Neighbours within `radial_cutoff` give a Gaussian of the distance for each of `radial_shifts`, with the factor
    `radial_eta` in its exponent. Pairs of neighbours within `angular_cutoff` give a term for each of `angular_shifts`
    and each of `angles`, whose sharpness `angular_eta` and `zeta` set. `ani1x` and `ani2x` have the published values.

    Lengths are in the unit of the coordinates, and `angles` in radians. `out_features` is the sum of `radial_features`
    and `angular_features`. It has no parameters or buffers, and follows the dtype and device of the coordinates.
    """

    def __init__(
        self,
        num_species: int,
        *,
        radial_cutoff: float,
        radial_eta: float,
        radial_shifts: Iterable[float],
        angular_cutoff: float,
        angular_eta: float,
        angular_shifts: Iterable[float],
        zeta: float,
        angles: Iterable[float],
    ) -> None:
        super().__init__()
        self.num_species = operator.index(num_species)
        if self.num_species < 1:
            raise ValueError(f"num_species must be 1 or more, not {num_species}.")
        self.radial_cutoff = _positive("radial_cutoff", radial_cutoff)
        self.radial_eta = _positive("radial_eta", radial_eta)
        self.radial_shifts = _numbers("radial_shifts", radial_shifts)
        self.angular_cutoff = _positive("angular_cutoff", angular_cutoff)
        self.angular_eta = _positive("angular_eta", angular_eta)
        self.angular_shifts = _numbers("angular_shifts", angular_shifts)
        self.zeta = _positive("zeta", zeta)
        self.angles = _numbers("angles", angles)
        self.radial_features, self.angular_features = operators.as_constants(*self._spelled()).widths
        self.out_features = self.radial_features + self.angular_features

    @classmethod
    def _ani(
        cls, species: int, first: float, cutoff: float, etas: tuple[float, float], zeta: float, shape: tuple[int, int]
    ) -> Self:
        """The published models hold all but their cutoffs in float32."""
        shifts, angles = shape

        def stored(values: Any) -> Any:
            return np.asarray(values, np.float32).tolist()

        return cls(
            species,
            radial_cutoff=cutoff,
            radial_eta=stored(etas[0]),
            radial_shifts=stored(np.linspace(first, cutoff, 16, endpoint=False)),
            angular_cutoff=3.5,
            angular_eta=stored(etas[1]),
            angular_shifts=stored(np.linspace(first, 3.5, shifts, endpoint=False)),
            zeta=stored(zeta),
            angles=stored((np.arange(angles) + 0.5) * math.pi / angles),
        )

    @classmethod
    def ani1x(cls) -> Self:
        """For the species H, C, N and O, in ångströms. It has 384 features."""
        return cls._ani(4, first=0.9, cutoff=5.2, etas=(16, 8), zeta=32, shape=(4, 8))

    @classmethod
    def ani2x(cls) -> Self:
        """For the species H, C, N, O, S, F and Cl, in ångströms. It has 1,008 features."""
        return cls._ani(7, first=0.8, cutoff=5.1, etas=(19.7, 12.5), zeta=14.1, shape=(8, 4))

    def _spelled(self) -> tuple[int, list[float], list[float], list[float], list[float]]:
        numbers = [self.radial_cutoff, self.radial_eta, self.angular_cutoff, self.angular_eta, self.zeta]
        return self.num_species, numbers, self.radial_shifts, self.angular_shifts, self.angles

    def forward(
        self,
        species: torch.Tensor,
        coordinates: torch.Tensor,
        cell: torch.Tensor | None = None,
        pbc: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The vectors, of shape (molecules, atoms, `out_features`). They are differentiable in coordinates and cell.

        `species` (molecules, atoms) counts from 0, with -1 for padding. `coordinates` is (molecules, atoms, 3). The
        rows of `cell` are its vectors, and `pbc` says which are periodic; by default all. Either may have a first axis
        for the molecules.
        """
        spelled = self._spelled()
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if not (torch.compiler.is_compiling() or torch._C._is_tracing()):
                return operators.aev(species, coordinates, cell, pbc, *spelled)
            if pbc is not None and not isinstance(pbc, torch.Tensor):
                pbc = torch.tensor(pbc)
            if cell is not None and not isinstance(cell, torch.Tensor):
                cell = operators.as_cell(cell, coordinates)
        found: torch.Tensor = torch.ops.kernfold.aev(species, coordinates, cell, pbc, *spelled)
        return found

    def extra_repr(self) -> str:
        """The sizes that torch shows when it prints the module."""
        return f"num_species={self.num_species}, out_features={self.out_features}"
