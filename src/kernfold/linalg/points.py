"""The axis along which the vectors of a system lie. Here one process holds all of it; `kf.distributed` spreads it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernfold.frameworks.place import Place
from kernfold.lazy.linear import Array


class Points:
    """There are `count` in all, and this process has those from `start` on. No process has more than `most`."""

    is_spread = False

    def __init__(self, place: Place, size: int) -> None:
        self.place, self.start, self.count, self.most = place, 0, size, size

    def agree(self, *options: object) -> None:
        """Raise unless all processes have these."""

    def total(self, share: Array) -> Array:
        """The sum over the processes."""
        return share

    def least(self, number: int) -> int:
        return number

    def all(self, holds: Array) -> bool:
        return bool(holds.all())

    def largest(self, sizes: Array, axis: int) -> Array:
        """`sizes` are not negative."""
        return self.place.xp.amax(sizes, axis)

    def own(self, positions: np.ndarray) -> tuple[Any, Any]:
        """Where some of the `positions` are in this process's vectors, and which they are."""
        return self.place.from_host(positions), self.place.from_host(np.arange(len(positions)))

    def picker(self, positions: np.ndarray) -> Callable[[Array], Array]:
        """A function that gives those entries along the last axis."""
        where = self.place.from_host(positions)
        return lambda array: array[..., where]

    def drawn(self, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The distinct points at which the running sum of the weights passes those shares of their total."""
        totals = np.cumsum(weights)
        return np.unique(np.searchsorted(totals, shares * totals[-1], "right").clip(max=len(weights) - 1))
