"""A fold over the columns of all ranks: their shards travel round a ring while each rank's rows stay.

A gradient along the columns is a fold of the transposed problem, in which the rows and their cotangents travel. So no
gradient is ever sent, and every rule of `frameworks.torch_autograd` holds as it is.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Final

import torch

from kernfold.distributed._ranks import Ranks
from kernfold.formula.dtypes import index_dtype
from kernfold.formula.node import COL
from kernfold.frameworks.place import Place
from kernfold.frameworks.torch import TorchPlace, place_on
from kernfold.problem.pieces import piece_of
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.merging import Merging
from kernfold.schedule.ir import GROUP_BYTES
from kernfold.sparse.source import Pairs

_described: Final = lru_cache(maxsize=1024)(repr)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Of a contiguous tensor."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Parcel:
    """How the operands along the columns lie in one message."""

    def __init__(self, problem: Problem, extent: Extent, operands: Sequence[Any]) -> None:
        self.slots = sorted({leaf.attr[0] for leaf in problem.leaves if COL in leaf.attr[1]})
        self._kinds = [
            (extent.operand_batches[at], problem.operands[at].shape, operands[at].dtype) for at in self.slots
        ]

    def _sizes(self, cols: int) -> list[int]:
        return [math.prod((*batch, cols, *value)) * dtype.itemsize for batch, value, dtype in self._kinds]

    def _starts(self, cols: int) -> list[int]:
        return [*accumulate((size + -size % GROUP_BYTES for size in self._sizes(cols)), initial=0)]

    def empty(self, cols: int, device: torch.device) -> torch.Tensor:
        return torch.empty(self._starts(cols)[-1], dtype=torch.uint8, device=device)

    def opened(self, message: torch.Tensor, cols: int) -> list[torch.Tensor]:
        return [
            message[start : start + size].view(dtype).view((*batch, cols, *value))
            for start, size, (batch, value, dtype) in zip(
                self._starts(cols), self._sizes(cols), self._kinds, strict=False
            )
        ]


class RingPlace(TorchPlace):
    """`longest` is the greater of the numbers of all rows and of all columns."""

    def __init__(self, gpu: int | None, ranks: Ranks, longest: int) -> None:
        super().__init__(gpu)
        self._ranks, self._longest = ranks, longest

    @property
    def local(self) -> Place:
        return place_on(self.gpu)

    def index_dtype(self, cols: int) -> str:
        return index_dtype(self._longest)

    def _shared(self, problem: Problem, operands: Sequence[Any]) -> list[object]:
        """What stands for the operands that all ranks must have alike."""
        found = [operands[slot] for slot, leaf in enumerate(problem.operands) if not leaf.attr[1]]
        return [
            hashlib.sha256(as_bytes(self.packed(each)).numpy(force=True).data).digest()
            if torch.is_tensor(each)
            else each
            for each in found
        ]

    def run(
        self, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None, pairs: Pairs | None
    ) -> list[Any]:
        ranks, local = self._ranks, self.local
        formula = _described(problem), extent.batch, extent.operand_batches
        rows, cols = ranks.agree(formula, self._shared(problem, operands), extent.rows, extent.cols)
        first_row = sum(rows[: ranks.own])
        if not sum(cols):
            return local.run(problem, extent, operands, gpu, None)
        parcel, merging, wire = _Parcel(problem, extent, operands), Merging(problem, torch), ranks.wire(self._device)
        message = parcel.empty(extent.cols, wire)
        for slot, room in zip(parcel.slots, parcel.opened(message, extent.cols), strict=True):
            room.copy_(self.packed(operands[slot]).detach().view(room.shape))

        def visit(owner: int) -> None:
            piece, first_col = piece_of(problem, cols[owner]), sum(cols[:owner])
            visiting = dict(zip(parcel.slots, parcel.opened(message.to(self._device), cols[owner]), strict=True))
            own = piece.operands(operands, first_row, first_col)
            for slot in piece.along_columns():
                own[slot] = visiting[piece.sources[slot]]
            results = local.run(piece.problem, piece.extent(extent._replace(cols=cols[owner])), own, gpu, None)
            merging.add(piece.problem, results, first_col)

        owners = [(ranks.own + step) % ranks.count for step in range(ranks.count)]
        for owner, follower in zip(owners, [*owners[1:], None], strict=True):
            incoming = parcel.empty(0 if follower is None else cols[follower], wire)
            wait = ranks.pass_on(incoming if follower is None else message, incoming)
            try:
                if cols[owner]:
                    visit(owner)
            finally:
                # The transport must be done with both messages before they are freed.
                wait()
            message = incoming
        return merging.results()
