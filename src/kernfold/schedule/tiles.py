"""How a task gets the values of a column: straight from the operands, or from a tile in shared memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import NamedTuple

from kernfold.formula.dtypes import INT64, ITEMSIZE
from kernfold.formula.node import Node
from kernfold.schedule.body import Body, ColumnWork
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import GROUP_BYTES, Value
from kernfold.schedule.storage import held_dtype
from kernfold.schedule.task import Pair, Task


class DirectColumns:
    # Positions within a tile are 32-bit.
    length = 1 << 30

    def __init__(self, task: Task, body: Body, evaluator: Evaluator, row_values: dict[Node, Value]) -> None:
        self._task, self._body, self._evaluator, self._row_values = task, body, evaluator, row_values
        self.work = body.columns

    def prepare(self, first: Value) -> None:
        """Make the columns from `first` on available."""

    def read(self, position: Value, ahead: int, pair: Pair) -> Scope:
        """All that is known before the pair's own arithmetic. `pair` is at `position + ahead` within the tile."""
        scope = self._evaluator.new_scope(self._row_values, pair, ahead)
        self._evaluator.evaluate(self.work.nodes, [scope])
        return scope


class _Place(NamedTuple):
    """Of a value in the tile of that dtype: where the first column has it, and the step to the next column's."""

    dtype: str
    offset: int
    pitch: int


def _places(work: ColumnWork, length: int) -> tuple[dict[Node, _Place], Counter[str]]:
    """With the size of each tile. The values of a column fill whole loads, and one or two that are over lie apart."""
    places, sizes = dict[Node, _Place](), Counter[str]()
    dtypes = {node: held_dtype(node.dtype) for node in work.values}
    for dtype in dict.fromkeys(dtypes.values()):
        own, per_load = [node for node in work.values if dtypes[node] == dtype], GROUP_BYTES // ITEMSIZE[dtype]
        over = len(own) % per_load
        whole = len(own) - over * (over <= 2)
        for nodes, pitch in ((own[:whole], -(-whole // per_load) * per_load), (own[whole:], len(own) - whole)):
            places |= {node: _Place(dtype, sizes[dtype] + at, pitch) for at, node in enumerate(nodes)}
            sizes[dtype] += pitch * length
    return places, sizes


class StagedColumns(DirectColumns):
    """Lanes compute one column each and share the results, packed so that one wide load fetches several."""

    def __init__(
        self,
        task: Task,
        body: Body,
        evaluator: Evaluator,
        row_values: dict[Node, Value],
        works: Sequence[ColumnWork] = (),
    ) -> None:
        """`work` is the first of the `works`, and may be exchanged for another of them."""
        super().__init__(task, body, evaluator, row_values)
        self.work, self.length = works[0] if works else self.work, task.schedule.tile
        layouts = {id(work): _places(work, self.length) for work in works or [self.work]}
        self._places = {key: places for key, (places, _) in layouts.items()}
        sizes = reduce(Counter.__or__, (sizes for _, sizes in layouts.values()))
        self._tiles = {dtype: task.builder.shared(dtype, size) for dtype, size in sizes.items()}

    def _entries(self, position: Value) -> Iterator[tuple[Node, Value, _Place]]:
        places = self._places[id(self.work)]
        kinds = dict.fromkeys((dtype, pitch) for dtype, _, pitch in places.values())
        starts = {(dtype, pitch): self._tiles[dtype].advance(position * pitch) for dtype, pitch in kinds}
        return ((node, starts[place.dtype, place.pitch], place) for node, place in places.items())

    def _computed(self, first: Value, position: Value) -> dict[Node, Value]:
        pair = self._task.pair_at((first + position.cast(INT64)).at_most(self._task.stop - 1))
        return super().read(position, 0, pair).known

    def prepare(self, first: Value) -> None:
        task, b = self._task, self._task.builder
        lanes = task.schedule.rows_per_task
        b.barrier()
        for round_start in b.loop(0, self.length, lanes, unroll=1 if self._body.has_loops else 4):
            position = round_start + b.lane()
            with b.when(position < self.length) if self.length < lanes else nullcontext():
                known = self._computed(first, position)
                for node, start, place in self._entries(position):
                    start.store(place.offset, known[node].cast(place.dtype))
        b.barrier()

    def read(self, position: Value, ahead: int, pair: Pair) -> Scope:
        known = dict(self._row_values)
        for node, start, place in self._entries(position):
            known[node] = start.load(ahead * place.pitch + place.offset).cast(node.dtype)
        return Scope(known, pair, ahead)
