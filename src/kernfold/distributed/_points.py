"""The vectors of a solve, spread over the ranks. All see the same totals, and so take the same steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from kernfold.distributed._ranks import Ranks
from kernfold.distributed._ring import as_bytes
from kernfold.frameworks.place import Place
from kernfold.linalg.points import Points


class SpreadPoints(Points):
    is_spread = True

    def __init__(self, place: Place, ranks: Ranks, lengths: tuple[int, ...]) -> None:
        super().__init__(place, sum(lengths))
        self._ranks, self._size = ranks, lengths[ranks.own]
        self.start, self.most = sum(lengths[: ranks.own]), max(lengths)

    def agree(self, *options: object) -> None:
        self._ranks.agree(options, None, 0, 0)

    def total(self, share: Any) -> Any:
        return self._ranks.reduced(share)

    def least(self, number: int) -> int:
        return int(min(self._ranks.gathered([number])[0]))

    def all(self, holds: Any) -> bool:
        return bool(self.least(int(holds.all())))

    def largest(self, sizes: Any, axis: int) -> Any:
        return self._ranks.reduced(sizes.amax(axis) if self._size else sizes.sum(axis), dist.ReduceOp.MAX)

    def own(self, positions: np.ndarray) -> tuple[Any, Any]:
        which = np.flatnonzero((self.start <= positions) & (positions < self.start + self._size))
        return self.place.from_host(positions[which] - self.start), self.place.from_host(which)

    def picker(self, positions: np.ndarray) -> Callable[[Any], Any]:
        where, which = self.own(positions)

        def at(array: Any) -> Any:
            """Each byte is 0 on all ranks but one, so that their sum is exact in any dtype."""
            own = self.place.packed(array.movedim(-1, 0)[where])
            found = own.new_zeros((len(positions), *own.shape[1:], own.itemsize), dtype=torch.uint8)
            found[which] = as_bytes(own).view(*own.shape, own.itemsize)
            return self.total(found).view(array.dtype)[..., 0].movedim(0, -1)

        return at

    def drawn(self, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
        (totals,) = self._ranks.gathered([float(weights.sum())], torch.float64)
        ends, own = np.cumsum([0, *totals]), self._ranks.own
        targets = shares * ends[-1]
        found = np.searchsorted(np.cumsum(weights), targets - ends[own], "right").clip(max=self._size - 1)
        owners = np.searchsorted(ends, targets, "right").clip(max=np.flatnonzero(totals)[-1] + 1) - 1
        return np.unique(self.total(torch.from_numpy((owners == own) * (self.start + found))).numpy())
