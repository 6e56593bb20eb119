"""The sorted columns in leaves, and a box around the values of each leaf and of each run of leaves.

`columns` holds a record for each leaf, with one value of all its columns after another. `boxes` holds a record for each
node, with the ends of each value. Leaf `n` is node `first_leaf + n`, and shifting a node right gives its parent. The
root is node 1. Nodes take no notice of groups: a box around more columns is still right.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kernfold.formula.dtypes import FLOATS, INT32, INT64, ITEMSIZE
from kernfold.formula.enclosure import end_of
from kernfold.formula.node import COL, Node
from kernfold.schedule.ir import GROUP_BYTES, Cell, Kernel, Value
from kernfold.schedule.pruning.task import ItemTask, PrunedTask
from kernfold.schedule.storage import held_dtype
from kernfold.schedule.task import quotient_and_rest


class Records:
    """Each holds `repeats` numbers for each of `values`. Those of one dtype start at a multiple of `GROUP_BYTES`."""

    def __init__(self, values: Sequence[Node], repeats: int) -> None:
        self.places: dict[Node, tuple[str, int]] = {}
        counts: Counter[str] = Counter()
        for value in values:
            dtype = held_dtype(value.dtype)
            self.places[value] = dtype, counts[dtype]
            counts[dtype] += repeats
        self.bytes, self._starts, self._counts = 0, {}, counts
        for dtype, count in counts.items():
            self._starts[dtype] = self.bytes // ITEMSIZE[dtype]
            self.bytes += math.ceil(count * ITEMSIZE[dtype] / GROUP_BYTES) * GROUP_BYTES

    def padding(self) -> list[tuple[str, int]]:
        """The places that are loaded with the last group of floats, and hold nothing."""
        return [
            (dtype, count + extra)
            for dtype, count in self._counts.items()
            if dtype in FLOATS
            for extra in range(-count % (GROUP_BYTES // ITEMSIZE[dtype]))
        ]

    def at(self, task: PrunedTask, table: str, record: Value, within: Value | None = None) -> "Record":
        pointers = {}
        for dtype, start in self._starts.items():
            offset = record.cast(INT64) * (self.bytes // ITEMSIZE[dtype]) + start
            pointers[dtype] = task.table(table, dtype).advance(offset + within.cast(INT64) if within else offset)
        return Record(self, pointers)


class Record(NamedTuple):
    records: Records
    pointers: dict[str, Value]

    def get(self, value: Node, which: int = 0, by_groups: bool = False) -> Value:
        """As it is stored. On a GPU, floats may be loaded `by_groups`."""
        dtype, offset = self.records.places[value]
        pointer = self.pointers[dtype]
        if not (by_groups and dtype in FLOATS):
            return pointer.load(offset + which, never_written=True)
        member = (offset + which) % (GROUP_BYTES // ITEMSIZE[dtype])
        first = offset + which - member
        return pointer.builder.once((pointer.ref, first), lambda: pointer.gather_group(first))[member]

    def set(self, value: Node, which: int, number: Value, mask: Value) -> None:
        dtype, offset = self.records.places[value]
        self.pointers[dtype].store(offset + which, number.cast(dtype), mask)


class Tree:
    def __init__(self, values: list[Node], leaf: int) -> None:
        self.values, self._leaf = values, leaf
        self.columns, self.boxes = Records(values, leaf), Records(values, 2)

    def box(self, task: PrunedTask, node: Value) -> dict[Node, Value]:
        record = self.boxes.at(task, "boxes", node)
        return {
            end_of(value, is_high): record.get(value, is_high, bool(task.schedule.tile)).cast(value.dtype)
            for value in self.values
            for is_high in (False, True)
        }

    def _leaves(self, task: PrunedTask) -> Value:
        return (task.total(COL) + (self._leaf - 1)) / self._leaf

    def packing(self, task: ItemTask) -> Kernel:
        """The last column fills up the last leaf."""
        item, is_own = task.item(self._leaves(task) * self._leaf)
        position = item.at_most(task.total(COL) - 1)
        point = task.table("col_points", INT32).advance(position).load()
        record = self.columns.at(task, "columns", *quotient_and_rest(item, task.builder.const(self._leaf, INT64)))
        for value, number in zip(self.values, task.values_at(COL, position, point, self.values), strict=True):
            record.set(value, 0, number, is_own)
        return task.kernel("pack")

    def boxing(self, task: ItemTask, of_leaves: bool) -> Kernel:
        """The boxes of the leaves, or else of the nodes that hold `2 ** step` of them."""
        b, step, bits, last_leaf = task.builder, task.size("step"), task.tiling.fan_bits, self._leaves(task) - 1
        item, is_own = task.item((last_leaf >> step) + 1)
        first_leaf = task.size("first_leaf")

        def ends(part: Value) -> list[tuple[Value, Value]]:
            if of_leaves:
                record = self.columns.at(task, "columns", item, part)
                return [(number, number) for number in map(record.get, self.values)]
            child = ((item << bits) + part).at_most(last_leaf >> (step - bits))
            record = self.boxes.at(task, "boxes", (first_leaf >> (step - bits)) + child)
            return [(record.get(value), record.get(value, 1)) for value in self.values]

        cells = [(Cell(low), Cell(high)) for low, high in ends(b.const(0, INT64))]
        for part in b.loop(1, b.const(self._leaf if of_leaves else 1 << bits, INT64), unroll=4):
            for (least, most), (low, high) in zip(cells, ends(part), strict=True):
                least.set(low.equals(low).where(least.get().at_most(low), low))
                most.set(most.get().at_least(high))
        record = self.boxes.at(task, "boxes", (first_leaf >> step) + item)
        for value, both in zip(self.values, cells, strict=True):
            for which, cell in enumerate(both):
                record.set(value, which, cell.get(), is_own)
        for dtype, offset in self.boxes.padding() if task.schedule.tile else ():
            record.pointers[dtype].store(offset, b.const(0, dtype), is_own)
        return task.kernel("leaves" if of_leaves else "parents")
