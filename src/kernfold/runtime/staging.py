"""Host arrays through a GPU: all at once if they fit, or else in pieces."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from kernfold.backends.cuda import driver
from kernfold.formula.dtypes import ITEMSIZE
from kernfold.formula.node import COL, ROW, Axes, Shape
from kernfold.problem.pieces import piece_of, shaped
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime import settings
from kernfold.runtime.dispatch import launch_for
from kernfold.runtime.launch import Launch
from kernfold.runtime.memory import Memory, host_view
from kernfold.runtime.memory_limit import get_gpu_memory_limit
from kernfold.runtime.merging import Merging

logger = logging.getLogger("kernfold")

# A piece that is not contiguous is first copied on the host.
_LARGEST_PIECE: Final = 2 << 30
# With less room than this, and no limit that asks for it, the GPU is as good as full.
_LEAST_ROOM: Final = 1 << 20


class _Buffer(NamedTuple):
    address: int
    size: int


class DriverMemory:
    """Device memory for one call on host arrays."""

    may_wait = True

    def __init__(self, gpu: int, host: Memory) -> None:
        self.gpu: int | None = gpu
        self._device, self._host, self.limit = driver.device(gpu), host, get_gpu_memory_limit()
        self._buffers: list[_Buffer] = []

    def _allocate(self, size: int) -> _Buffer:
        if self.limit and (total := size + sum(buffer.size for buffer in self._buffers)) > self.limit:
            raise MemoryError(f"A call needs {total:,} bytes or more on the GPU, and its limit is {self.limit:,}.")
        self._buffers.append(_Buffer(self._device.allocate(size), size))
        return self._buffers[-1]

    def packed(self, array: Any) -> _Buffer:
        if isinstance(array, _Buffer):
            return array
        buffer = self._allocate(array.nbytes)
        array = self._host.packed(array)
        self._device.upload(buffer.address, self._host.address(array), buffer.size, self.stream())
        return buffer

    aligned = packed

    def empty(self, shape: Shape, dtype: str) -> _Buffer:
        return self._allocate(math.prod(shape) * ITEMSIZE[dtype])

    def address(self, array: _Buffer) -> int:
        return array.address

    memory_of = address

    def stream(self) -> int:
        return 0

    def run(self, launch: Launch, operands: Sequence[Any], addresses: Sequence[int]) -> None:
        """The results go to those addresses on the host."""
        with self._device:
            try:
                for address, buffer in zip(addresses, launch.run(operands, self), strict=True):
                    self._device.download(address, buffer.address, buffer.size, 0)
            finally:
                while self._buffers:
                    self._device.free(self._buffers.pop().address)


class _Cutting:
    """Lengths and cuts have an entry for each batch axis, then one for the rows and one for the columns."""

    def __init__(self, problem: Problem, extent: Extent, operands: Sequence[Any]) -> None:
        self._problem, self._extent, self._operands = problem, extent, operands
        self.whole = (*extent.batch, extent.rows, extent.cols)
        # The axes of each array, and its bytes for one entry along them.
        self._arrays = [
            (self._axes(extent.operand_batches[slot], axes), leaf.size * operands[slot].itemsize)
            for leaf in problem.leaves
            if leaf.op == "array"
            for slot, axes in [leaf.attr[:2]]
        ]
        for result in problem.results:
            entry = math.prod(result.shape) * ITEMSIZE[result.dtype]
            self._arrays.append((self._axes(extent.batch, result.axes), entry))

    def _axes(self, batch: Shape, pair_axes: Axes) -> list[int | None]:
        """None stands for a batch axis that is broadcast."""
        rank = len(self._extent.batch)
        own = [None if length == 1 else axis for axis, length in enumerate(batch, rank - len(batch))]
        return [*own, *(rank + (axis != ROW) for axis in pair_axes)]

    def bytes_of(self, lengths: Sequence[int]) -> int:
        return sum(math.prod(lengths[at] for at in axes if at is not None) * entry for axes, entry in self._arrays)

    def within(self, room: int) -> Shape | None:
        """The lengths of a piece. Each step halves the axis that saves the most, and on a tie not the columns."""
        lengths = self.whole
        while (size := self.bytes_of(lengths)) > room:
            halved = [(*lengths[:at], -(-length // 2), *lengths[at + 1 :]) for at, length in enumerate(lengths)]
            if self.bytes_of(lengths := min(halved, key=self.bytes_of)) == size:
                return None
        return lengths

    def _part(self, array: Any, batch: Shape, pair_axes: Axes, cuts: Sequence[slice]) -> Any:
        return array[(*(slice(None) if at is None else cuts[at] for at in self._axes(batch, pair_axes)), ...)]

    def _run_piece(self, cuts: Sequence[slice], merges: bool, memory: DriverMemory) -> tuple[Problem, list[Any]]:
        *batch, rows, cols = (cut.stop - cut.start for cut in cuts)
        piece = piece_of(self._problem, cols if merges else None)
        whole = piece.extent(self._extent)
        operands, batches = piece.operands(self._operands, cuts[-2].start, cuts[-1].start), [*whole.operand_batches]
        for slot in piece.problem.array_slots:
            leaf, own = piece.problem.operands[slot], batches[slot]
            array = shaped(operands[slot], leaf, own, whole.rows, whole.cols)
            operands[slot] = self._part(array, own, leaf.attr[1], cuts)
            batches[slot] = tuple(operands[slot].shape[: len(own)])
        extent = Extent(tuple(batch), rows, cols, tuple(batches))
        results = [np.empty(extent.shape_of(result), result.dtype) for result in piece.problem.results]
        memory.run(launch_for(piece.problem, extent, memory.gpu), operands, [each.ctypes.data for each in results])
        return piece.problem, results

    def run(self, lengths: Shape, memory: DriverMemory, addresses: Sequence[int]) -> None:
        problem, batch = self._problem, self._extent.batch
        *blocks, columns = (
            [slice(start, min(start + length, whole)) for start in range(0, whole, length or 1)] or [slice(0, 0)]
            for length, whole in zip(lengths, self.whole, strict=True)
        )
        outputs = [
            (host_view(address, self._extent.shape_of(result), result.dtype), result.axes)
            for address, result in zip(addresses, problem.results, strict=True)
        ]
        merges, of_pairs = len(columns) > 1, [output for output in outputs if COL in output[1]]
        for block in itertools.product(*blocks):
            merging = Merging(problem, np)
            for cut in columns:
                piece, found = self._run_piece((*block, cut), merges, memory)
                own = [array for array, result in zip(found, piece.results, strict=True) if COL in result.axes]
                for (output, axes), array in zip(of_pairs, own, strict=True):
                    self._part(output, batch, axes, (*block, cut))[...] = array
                if merges:
                    merging.add(piece, found, cut.start)
            for (output, axes), array in zip(outputs, merging.results() if merges else found, strict=True):
                if COL not in axes:
                    self._part(output, batch, axes, block)[...] = array


def through_gpu(launch: Launch, gpu: int, operands: Sequence[Any], host: Memory, results: Sequence[Any]) -> None:
    """Write the results of `launch`. What it needs beside its arrays shows only as it runs, so pieces may shrink."""
    memory, addresses = DriverMemory(gpu, host), [*map(host.address, results)]
    if launch.itinerary or settings.current().findings is not None:
        try:
            return memory.run(launch, operands, addresses)
        except MemoryError as error:
            raise MemoryError(f"{error} A call on a pair set, and kf.explain, cannot go through in pieces.") from None
    room, failure = memory.limit or driver.device(gpu).memory_bytes // 2, ""
    if (size := sum(each.nbytes for each in (*(operands[at] for at in launch.problem.array_slots), *results))) <= room:
        try:
            return memory.run(launch, operands, addresses)
        except MemoryError as error:
            failure = f" {error}"
    cutting, room = _Cutting(launch.problem, launch.extent, operands), min(room // 2, size // 2, _LARGEST_PIECE)
    while (memory.limit or room >= _LEAST_ROOM) and (lengths := cutting.within(room)):
        logger.debug("A call of shape %s goes through the GPU in pieces of %s.", cutting.whole, lengths)
        try:
            return cutting.run(lengths, memory, addresses)
        except MemoryError as error:
            room, failure = cutting.bytes_of(lengths) // 2, f" {error}"
    remedy = "Raise kf.set_gpu_memory_limit." if memory.limit else "Free some of its memory."
    raise MemoryError(f"The GPU has no room for even a small piece of a call of {size:,} bytes.{failure} {remedy}")
