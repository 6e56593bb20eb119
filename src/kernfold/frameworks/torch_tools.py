"""Tables of pair sets, built on a GPU by torch."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Final

import numpy as np
import torch

from kernfold._storage import BEYOND_OFFSETS, is_offset
from kernfold.formula.dtypes import INT32, INT64
from kernfold.frameworks.torch_state import current_stream, is_capturing
from kernfold.schedule.counting_sort import Ranking
from kernfold.sparse.tools import Table, Tools, Words

# So few keys are compared with each other in less time than torch takes to start its sort.
_MOST_RANKED: Final = 4096

_NOTHING: Final = nullcontext()


def address_of(tensor: torch.Tensor) -> int:
    """It refuses a tensor without memory, such as a DTensor or one whose storage was freed."""
    address: int = tensor.data_ptr()
    if address < BEYOND_OFFSETS and is_offset(tensor, address) and tensor.numel():
        raise TypeError(
            f"Cannot read a {type(tensor).__name__} of shape {tuple(tensor.shape)} that has no memory. "
            "Pass an ordinary tensor whose storage has not been freed."
        )
    return address


@contextmanager
def _outside() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), torch.inference_mode(False):
        yield


def outside_transforms() -> AbstractContextManager[None]:
    """A tensor that is made under torch.func or in inference mode would be of no use to later calls."""
    return _outside() if torch._C._are_functorch_transforms_active() or torch.is_inference_mode_enabled() else _NOTHING


def _sorted(keys: torch.Tensor, bound: int) -> Any:
    # A radix sort takes half as many passes over narrow keys.
    return torch.sort(keys.int() if bound < 2**31 else keys.long(), stable=True)


class TorchTools(Tools):
    xp = torch

    def __init__(self, gpu: int | None) -> None:
        self.gpu, self.device = gpu, torch.device("cpu") if gpu is None else torch.device("cuda", gpu)

    def __reduce__(self) -> tuple[Any, ...]:
        return torch_tools, (self.gpu,)

    def working(self) -> AbstractContextManager[Any]:
        return outside_transforms()

    def check_not_captured(self) -> None:
        if self.gpu is not None and is_capturing(self.gpu):
            raise RuntimeError(
                "The tables of a pair set cannot be built while a CUDA graph is captured. Build the set beforehand, "
                "and make the same call once with it before the capture."
            )

    def upload(self, array: np.ndarray) -> Table:
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"])).to(
            self.device, non_blocking=True
        )

    def download(self, table: Table) -> np.ndarray:
        with outside_transforms():
            return np.asarray(table.numpy(force=True))

    def address(self, table: Table) -> int:
        return address_of(table)

    def strides(self, table: Table) -> Sequence[int]:
        return [stride * table.itemsize for stride in table.stride()]

    def stream(self) -> int:
        return 0 if self.gpu is None else current_stream(self.gpu)

    def cast(self, table: Table, dtype: str, copy: bool = False) -> Table:
        wanted = getattr(torch, dtype)
        return (table if table.dtype is wanted and not copy else table.to(wanted, copy=copy)).contiguous()

    def take(self, table: Table, positions: Table) -> Table:
        return table.index_select(0, positions)

    def order(self, keys: Table, bound: int) -> Table:
        return _sorted(keys, bound).indices

    def grouped(self, keys: Table, bound: int) -> tuple[Table, Table]:
        if 0 < (count := len(keys)) <= _MOST_RANKED and bound <= 4 * _MOST_RANKED:
            words = Words(self, count=count, bound=bound)
            order, starts = self.empty((count,), INT64), self.empty((bound + 1,), INT64)
            words.keep(keys=self.cast(keys, INT32), order=order, starts=starts)
            words.run(Ranking(), max(count, bound + 1), 6 * count)
            return order, starts
        keys, order = _sorted(keys, bound)
        return order, torch.searchsorted(keys, torch.arange(bound + 1, dtype=keys.dtype, device=self.device))

    def middle(self, table: Table) -> Table:
        return table.sort(0).values[len(table) // 2]

    def repeated(self, values: Table, counts: Table, total: int) -> Table:
        return values.repeat_interleave(counts, output_size=total)

    def most_repeats(self, keys: Table) -> Table:
        """Keys that agree in their lower bits are counted together."""
        slots = 1 << len(keys).bit_length()
        return self.full(slots, 0).index_add_(0, keys & (slots - 1), self.full(1, 1).expand(len(keys))).max()

    def at_most(self, count: Table, bound: int) -> int:
        return bound


@cache
def torch_tools(gpu: int | None) -> TorchTools:
    return TorchTools(gpu)
