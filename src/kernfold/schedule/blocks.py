"""Wide formulas on the CPU, as a matrix product is done: a block of results stays in registers through a loop.

A task takes a tile of columns at a time, in three steps that pass values through scratch memory:

1. each contraction, such as a squared distance, for several columns at once;
2. the formula and the narrow reductions, column by column;
3. each wide sum, over the whole tile for several components at once.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from kernfold.formula.dtypes import INT64
from kernfold.formula.node import ROW, Node
from kernfold.schedule.accumulators.base import Accumulator, Chunk, PerComponent
from kernfold.schedule.accumulators.exponentials import SoftmaxSumAccumulator
from kernfold.schedule.accumulators.sums import SumAccumulator
from kernfold.schedule.blockable import Blockable, Product, at_each_column
from kernfold.schedule.compensated import CompensatedSum, plus_products
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.storage import held_dtype
from kernfold.schedule.task import Slots, Task


class BlockedColumns:
    def __init__(
        self,
        task: Task,
        study: Blockable,
        evaluator: Evaluator,
        row_values: Mapping[Node, Value],
        accumulators: Sequence[Accumulator],
    ) -> None:
        self._task, self._builder, self._study = task, task.builder, study
        self._evaluator, self._row_values, self._accumulators = evaluator, row_values, accumulators
        self._carried = list(dict.fromkeys(node for each in study.products if each for node in each.carried))
        self._tiles = {node: self._new_tile(node.dtype) for node in [*study.contractions, *self._carried]}
        self._weights: dict[Accumulator, Slots] = {
            accumulator: self._new_tile(accumulator.dtype)
            for accumulator, product in zip(accumulators, study.products, strict=True)
            if product and isinstance(accumulator, SoftmaxSumAccumulator)
        }

    def _new_tile(self, dtype: str) -> Slots:
        stored = held_dtype(dtype)
        return self._task.scratch(stored, self._task.reserve_scratch(stored, self._task.schedule.block))

    def _keep(self, node: Node, position: Value, scope: Scope) -> None:
        tile = self._tiles[node]
        tile.set(position, scope.known[node].cast(tile.start.dtype[1:]))

    def _scope(self, column: Value, position: Value, kept: Iterable[Node], ahead: int = 0) -> Scope:
        known = dict(self._row_values)
        for node in kept:
            tile = self._tiles[node]
            value = tile.get(position) if node.depends & ROW else tile.get_first(position)
            known[node] = value.cast(node.dtype)
        return Scope(known, self._task.pair_at(column), ahead)

    def visit(self, stop: Value) -> None:
        """The positions of the task's span, up to `stop`."""
        task, length = self._task, self._task.schedule.block
        for first in self._builder.loop(task.start, stop, length, is_long=True):
            count = (stop - first).at_most(length)
            for at, node in enumerate(self._study.contractions):
                self._contract(node, self._study.contractions[:at], first, count)
            for position in self._builder.loop(0, count):
                self._apply_formula(first + position, position)
            for accumulator, product in zip(self._accumulators, self._study.products, strict=True):
                if product:
                    self._multiply(accumulator, product, first, count)
                else:
                    accumulator.settle()

    def _chunks(self, kept: Sequence[Node], first: Value, count: Value) -> Iterator[tuple[list[Value], list[Scope]]]:
        """Inside a loop over the tile, some positions and their scopes. Those past the end repeat the last column."""
        chunk = self._task.schedule.chunk
        for start in self._builder.loop(0, count, chunk):
            positions = [start + ahead for ahead in range(chunk)]
            within = (position.at_most(count - 1) for position in positions)
            yield positions, [self._scope((first + at).opaque(), at, kept, ahead) for ahead, at in enumerate(within)]

    def _contract(self, node: Node, earlier: Sequence[Node], first: Value, count: Value) -> None:
        nodes, run = at_each_column([node], earlier), self._evaluator.run_length(node)
        if not run or node.attr.turns <= run:
            chunk = self._task.schedule.chunk
            for positions, scopes in self._chunks(earlier, first, count):
                if not earlier:
                    self._task.prefetch_columns(first + positions[0] + 2 * chunk, chunk)
                self._evaluator.evaluate(nodes, scopes)
                for position, scope in zip(positions, scopes, strict=True):
                    self._keep(node, position, scope)
            return
        # A run of the rows' components stays in the cache while all the tile's columns meet it.
        b, zero = self._builder, self._builder.const(0, node.dtype)
        totals = PerComponent(self._task, self._task.schedule.block, partial(CompensatedSum, zero))
        for start in b.loop(0, b.const(node.attr.turns, INT64), run):
            for positions, scopes in self._chunks(earlier, first, count):
                self._evaluator.evaluate(nodes[:-1], scopes)
                for position, part in zip(positions, self._evaluator.run_total(node, start, scopes), strict=True):
                    totals[position].settle(totals[position].recent() + part)
        for slot, total in totals:
            self._tiles[node].set(slot, total.value())

    def _rescale_weights(self, weights: Slots, count: Value, factor: Value) -> None:
        for position in self._builder.loop(0, count):
            weights.set(position, weights.get(position) * factor)

    def _apply_formula(self, column: Value, position: Value) -> None:
        study = self._study
        if self._task.schedule.prefetched:
            self._task.prefetch(column)
        scope = self._scope(column, position, study.contractions)
        self._evaluator.evaluate(study.formula, [scope])
        for node in self._carried:
            self._keep(node, position, scope)
        for accumulator, nest, inputs in zip(self._accumulators, study.body.nests, study.body.fast, strict=True):
            chunk = Chunk(self._evaluator, [scope], nest, inputs)
            if weights := self._weights.get(accumulator):
                assert isinstance(accumulator, SoftmaxSumAccumulator)
                (weight,) = accumulator.weigh(chunk, partial(self._rescale_weights, weights, position))
                weights.set(position, weight)
            elif not nest.counters:
                accumulator.absorb(chunk)

    def _component_groups(self, product: Product) -> Iterator[list[list[Value]]]:
        """Inside each loop over groups of components, the counters of each member."""
        b, schedule = self._builder, self._task.schedule
        # A component holds its sum in registers, and each value that it reads of the row.
        held = 1 + sum(node.op == "read" and bool(node.depends & ROW) for node in product.per_row)
        size = max(schedule.registers // (held * schedule.rows_per_lane), schedule.chunk - 1)

        def inside(outer: list[Value]) -> Iterator[list[list[Value]]]:
            length = product.nest.counters[len(outer)].length
            if len(outer) + 1 < len(product.nest.counters):
                for counter in b.loop(0, b.const(length, INT64)):
                    yield from inside([*outer, counter])
                return
            # Groups of two sizes, so that none is too small to hide the latency of its sums.
            groups = -(-length // size)
            small, large_groups = divmod(length, groups)
            middle = large_groups * (small + 1)
            for start, stop, members in ((0, middle, small + 1), (middle, length, small)):
                for counter in b.loop(start, b.const(stop, INT64), members) if start < stop else ():
                    yield [[*outer, counter + member] for member in range(members)]

        return inside([])

    def _multiply(self, accumulator: Accumulator, product: Product, first: Value, count: Value) -> None:
        assert isinstance(accumulator, SumAccumulator | SoftmaxSumAccumulator)
        if isinstance(accumulator, SoftmaxSumAccumulator):
            accumulator.settle_total()
        weights = self._weights.get(accumulator)
        for group in self._component_groups(product):
            members = [self._member(accumulator.sums, product, counters) for counters in group]
            for position in self._builder.loop(0, count):
                shared = self._scope(first + position, position, product.carried)
                masks = [shared.pair.present] if shared.pair and shared.pair.present else []
                weight = [weights.get(position)] if weights else []
                for known, _, cell in members:
                    scope = shared._replace(known=shared.known | known)
                    self._evaluator.evaluate(product.per_pair, [scope])
                    term, factor = [*weight, *(scope.known[node] for node in product.factors)]
                    cell.set(plus_products(cell.get(), [(term, factor)], masks))
            for _, total, cell in members:
                total.settle(cell.get())

    def _member(
        self, sums: PerComponent[CompensatedSum], product: Product, counters: Sequence[Value]
    ) -> tuple[dict[Node, Value], CompensatedSum, Cell]:
        """What one component knows of the row, its sum, and a register for that sum's recent terms."""
        scope, component = Scope(dict(self._row_values)), counters[0]
        scope.known.update(zip((counter.node() for counter in product.nest.counters), counters, strict=True))
        self._evaluator.evaluate(product.per_row, [scope])
        for counter, value in zip(product.nest.counters[1:], counters[1:], strict=True):
            component = component * counter.length + value
        return scope.known, sums[component], Cell(sums[component].recent())
