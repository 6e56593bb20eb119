"""Write scalar nodes into the loop program."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOAT64, FLOATS, INT64, ITEMSIZE, LARGEST
from kernfold.formula.loops import LONGEST_PLAIN_SUM, Counter, Nest, loop_body
from kernfold.formula.node import COL, LOOPS, PAIR, ROW, Node
from kernfold.schedule.compensated import CompensatedSum, plus_products
from kernfold.schedule.ir import GROUP_BYTES, Cell, Ref, Value
from kernfold.schedule.storage import held_dtype, widened
from kernfold.schedule.task import Pair, Slots, Task

# Terms of a sum over a wide axis that are added plainly before a compensated step.
_CHAIN: Final = 16
# A back end that wants to may unroll an innermost loop to this many operations.
_UNROLLED_BODY: Final = 640
# So deep in a nest, with so many columns, a loop is unrolled just twice: NVRTC takes a second for four times.
_DEEP: Final = 3
_MANY_COLUMNS: Final = 8
# In a loop that gathers a wide point, so that one load serves all of them.
_TURNS_AT_ONCE: Final = 4


class Scope(NamedTuple):
    """The values at one column, the `ahead`-th of those that are evaluated together."""

    known: dict[Node, Value]
    pair: Pair | None = None
    ahead: int = 0


def worst_value(dtype: str, largest_wins: bool) -> float:
    highest = math.inf if dtype in FLOATS else LARGEST[dtype]
    return -highest - 1 if largest_wins else highest


def _plus_multiple(total: Value, term: Value, factor: int) -> Value:
    if not term.ref.name:
        return total + term.ref.constant * factor if term.ref.constant else total
    term = term if factor == 1 else term * factor
    return total + term if total.ref.name or total.ref.constant else term


class Evaluator:
    """Several columns share each loop, and with it the loads of what depends on the row alone."""

    def __init__(self, task: Task) -> None:
        self._task, self._builder = task, task.builder
        # The counters of loops that take `_TURNS_AT_ONCE`: each is so many past a multiple of that.
        self._phases: dict[Ref, tuple[Value, int]] = {}
        self._places: dict[tuple[Node, int], int] = {}

    def new_scope(self, known: Mapping[Node, Value], pair: Pair | None = None, ahead: int = 0) -> Scope:
        return Scope(dict(known), pair, ahead)

    def evaluate(self, nodes: Sequence[Node], scopes: Sequence[Scope]) -> None:
        """Add the values of `nodes`, whose arguments are known or come earlier, to each scope."""
        self._emit(nodes, scopes)

    def values_of(self, roots: Sequence[Node], scope: Scope) -> list[Value]:
        """Evaluates whatever they need that the scope does not know yet."""
        nodes = graph.walk(roots, lambda node: node not in scope.known)
        self.evaluate([node for node in nodes if node.depends <= PAIR], [scope])
        return [scope.known[root] for root in roots]

    def _emit(self, nodes: Sequence[Node], scopes: Sequence[Scope]) -> None:
        for are_loops, run in groupby(nodes, lambda node: node.op in LOOPS):
            if are_loops:
                for node in run:
                    sharing = scopes if node.depends & COL else scopes[:1]
                    values = (self._table if node.op == "table" else self._reduction)(node, sharing)
                    for position, scope in enumerate(scopes):
                        scope.known[node] = values[position % len(values)]
                continue
            straight, first = list(run), scopes[0]
            for scope in scopes:
                points: dict[object, Value] = {}
                for node in straight:
                    is_own = scope is first or node.depends & COL
                    scope.known[node] = self._value(node, scope, points) if is_own else first.known[node]

    def _value(self, node: Node, scope: Scope, points: dict[object, Value]) -> Value:
        task, b, op = self._task, self._builder, node.op
        if op == "counter":
            return scope.known[node]
        args = [scope.known[arg] for arg in node.args]
        if op == "const":
            return b.const(node.attr, node.dtype)
        if op == "number":
            word = task.layout.first_operand + node.attr[0]
            return b.argument(word, FLOAT64 if node.dtype in FLOATS else INT64).cast(node.dtype)
        if op == "index":
            return task.index(node.attr, scope.pair)
        if op in ("element", "element_at"):
            return widened(self._element(node, args, scope, points), task.stored_dtype(node.attr.slot))
        if op == "read" and task.schedule.registers and not node.depends & ROW:
            return Slots(args[0], task.own_rows).get_first(args[1]).cast(node.dtype)
        if op == "read":
            value = Slots(args[0], task.own_rows).get(args[1] if args[1].ref.name else int(args[1].ref.constant))
            return self._same_on_all_lanes(node, value.cast(node.dtype))
        if op == "step":
            return _plus_multiple(args[0], args[1], node.attr)
        if op in ("quotient", "modulo"):
            return b.op("div" if op == "quotient" else "rem", args[0], node.attr)
        if op in ("cast", "rounded"):
            return args[0].cast(node.dtype)
        return b.op(op, *args)

    def _element(self, node: Node, args: Sequence[Value], scope: Scope, points: dict[object, Value]) -> Value:
        task, (slot, axes, component, width) = self._task, node.attr
        if (slot, axes) not in points:
            points[slot, axes] = task.point(slot, axes, width, scope.pair)
        point = points[slot, axes]
        if not (self._loads_groups(node) and point.ref.varying) or (args and args[0].ref not in self._phases):
            point = point.advance(args[0]) if args else point
            # In a pair set, lanes that read different points are the rule.
            return point.gather(component) if task.schedule.walk else point.load(component, never_written=bool(args))
        base, ahead = self._phases[args[0].ref] if args else (None, 0)
        group, member = divmod(component + ahead, GROUP_BYTES // ITEMSIZE[node.dtype])
        key = (slot, axes, ROW in axes and task.row.ref, scope.pair and scope.pair.entry.ref, base and base.ref, group)
        first = component + ahead - member
        members = self._builder.once(key, lambda: (point.advance(base) if base else point).gather_group(first))
        return members[int(member)]

    def _loads_groups(self, element: Node) -> bool:
        (slot, axes, _, width), schedule = element.attr, self._task.schedule
        if not (schedule.walk or schedule.registers or schedule.cores) or self._task.stored_dtype(slot) not in FLOATS:
            return False
        group = GROUP_BYTES // ITEMSIZE[element.dtype]
        return bool(axes) and not width % group and not schedule.lanes % group

    @staticmethod
    def _same_on_all_lanes(node: Node, value: Value) -> Value:
        """What depends on neither point may steer a loop, and so must be uniform."""
        return value if node.depends else value.first_lane()

    def turns(
        self, nest: Nest, roots: Sequence[Node], scopes: Sequence[Scope], settle: Callable[[], None] | None = None
    ) -> Iterator[list[Value]]:
        """Yields the counters in the innermost loop, where the scopes know `roots`: once for each turn written out.

        `settle` is called after every `_CHAIN` turns or fewer.
        """
        counters: list[Value] = []

        def inside(remaining: Sequence[Counter]) -> Iterator[list[Value]]:
            if not remaining:
                yield counters
                return
            counter, body = remaining[0], loop_body(roots, remaining[0])
            is_innermost = len(remaining) == 1 and not any(node.op in LOOPS for node in body)
            fitting = [times for times in (4, 2) if times * len(body) * len(scopes) <= _UNROLLED_BODY]
            is_slow_to_compile = counter.depth >= _DEEP and len(scopes) >= _MANY_COLUMNS
            unroll = fitting[-is_slow_to_compile] if is_innermost and fitting else 1
            gathers = any(node.op == "element_at" and self._gathers(node) for node in body)
            at_once = is_innermost and gathers and bool(fitting) and not counter.length % _TURNS_AT_ONCE
            for value in self._count(counter.length, unroll, at_once, settle if len(remaining) == 1 else None):
                counters.append(value)
                for scope in scopes:
                    scope.known[counter.node()] = value
                self._emit(body, scopes)
                yield from inside(remaining[1:])
                counters.pop()

        return inside(nest.counters)

    def _gathers(self, element: Node) -> bool:
        schedule = self._task.schedule
        has_lists = bool(schedule.cores or (schedule.walk and schedule.walk.by_lists))
        return self._loads_groups(element) and (element.attr.axes != (COL,) or has_lists)

    def _turns_of(self, start: Value | int, stop: Value, unroll: int, at_once: bool) -> Iterator[Value]:
        if not at_once:
            yield from self._builder.loop(start, stop, unroll=unroll)
            return
        # Beside tensor cores few warps are resident, so each must keep more loads under way.
        for base in self._builder.loop(start, stop, _TURNS_AT_ONCE, unroll=4 if self._task.schedule.cores else 1):
            for ahead in range(_TURNS_AT_ONCE):
                counter = base + ahead
                self._phases[counter.ref] = base, ahead
                yield counter

    def _count(self, length: int, unroll: int, at_once: bool, settle: Callable[[], None] | None) -> Iterator[Value]:
        b = self._builder
        stop = b.const(length, INT64)
        if settle and length > LONGEST_PLAIN_SUM:
            for start in b.loop(0, stop, _CHAIN):
                yield from self._turns_of(start, (start + _CHAIN).at_most(stop), unroll, at_once)
                settle()
        else:
            yield from self._turns_of(0, stop, unroll, at_once)
            if settle:
                settle()

    def _stored(self, node: Node, ahead: int = 0) -> Slots:
        """The scratch memory of a table, or of one value."""
        dtype = held_dtype(node.dtype)
        if (node, ahead) not in self._places:
            self._places[node, ahead] = self._task.reserve_scratch(dtype, node.attr.size if node.op == "table" else 1)
        return self._task.scratch(dtype, self._places[node, ahead])

    def _table(self, node: Node, scopes: Sequence[Scope]) -> list[Value]:
        tables = [self._stored(node, scope.ahead) for scope in scopes]
        for value, (nest, start, steps) in zip(node.args, node.attr.fills, strict=True):
            for counters in self.turns(nest, [value], scopes):
                position: Value | int = start
                if counters:
                    position = self._builder.const(start, INT64)
                    for counter, step in zip(counters, steps, strict=True):
                        position = _plus_multiple(position, counter, step)
                for table, scope in zip(tables, scopes, strict=True):
                    table.set(position, scope.known[value].cast(table.start.dtype[1:]))
        return [table.start for table in tables]

    def _reduction(self, node: Node, scopes: Sequence[Scope]) -> list[Value]:
        values = (self._sum if node.op == "loop_sum" else self._extremum)(node, scopes)
        return values if node.depends & PAIR else [self._same_on_all_lanes(node, value) for value in values]

    def _chain(self, node: Node, start: Value | int, stop: Value, scopes: Sequence[Scope]) -> list[Value]:
        """The plain sum of some terms. Each column's is added at once, which leaves the registers to the sums."""
        (counter,) = node.attr.counters
        body = loop_body(node.args, counter)
        shared, own = ([each for each in body if each.depends & COL == side] for side in (0, COL))
        gathers = any(each.op == "element_at" and self._gathers(each) for each in body)
        if any(each.op in LOOPS for each in body):
            shared, own, gathers = body, [], False
        # Adding to -0 changes no term.
        cells = [Cell(self._builder.const(-0.0, node.dtype)) for _ in scopes]
        for value in self._turns_of(start, stop, 1, gathers and not counter.length % _TURNS_AT_ONCE):
            for scope in scopes:
                scope.known[counter.node()] = value
            self._emit(shared, scopes)
            for cell, scope in zip(cells, scopes, strict=True):
                self._emit(own, [scope])
                term, factor = (scope.known[arg] for arg in node.args)
                cell.set(plus_products(cell.get(), [(term, factor)]))
        return [cell.get() for cell in cells]

    def run_length(self, node: Node) -> int:
        """If `node` is a sum that goes by runs of chains, the terms of a run. Else 0."""
        chains, is_sum = self._task.schedule.chains, node.op == "loop_sum" and node.dtype in FLOATS
        return chains * _CHAIN if chains > 1 and is_sum and len(node.attr.counters) == 1 else 0

    def run_total(self, node: Node, start: Value, scopes: Sequence[Scope]) -> list[Value]:
        """The plain sum of the chains of the run from `start` on."""
        stop = (start + self.run_length(node)).at_most(node.attr.turns)
        cells = [Cell(self._builder.const(0, node.dtype)) for _ in scopes]
        for first in self._builder.loop(start, stop, _CHAIN):
            chains = self._chain(node, first, (first + _CHAIN).at_most(stop), scopes)
            for cell, chain in zip(cells, chains, strict=True):
                cell.set(cell.get() + chain)
        return [cell.get() for cell in cells]

    def _sum_by_runs(self, node: Node, scopes: Sequence[Scope]) -> list[Value]:
        b, turns, run = self._builder, node.attr.turns, self.run_length(node)
        if turns <= LONGEST_PLAIN_SUM:
            return self._chain(node, 0, b.const(turns, INT64), scopes)
        if turns <= run:
            return self.run_total(node, b.const(0, INT64), scopes)
        totals = [CompensatedSum(b.const(0, node.dtype)) for _ in scopes]
        for start in b.loop(0, b.const(turns, INT64), run):
            for total, part in zip(totals, self.run_total(node, start, scopes), strict=True):
                total.settle(total.recent() + part)
        return [total.value() for total in totals]

    def _sum(self, node: Node, scopes: Sequence[Scope]) -> list[Value]:
        if self.run_length(node):
            return self._sum_by_runs(node, scopes)
        totals = [CompensatedSum(self._builder.const(0, node.dtype)) for _ in scopes]

        def settle() -> None:
            for total in totals:
                total.settle()

        term, factor = node.args
        for _ in self.turns(node.attr, node.args, scopes, settle if node.attr.turns > LONGEST_PLAIN_SUM else None):
            for total, scope in zip(totals, scopes, strict=True):
                total.add_products([(scope.known[term], scope.known[factor])])
        return [total.value() for total in totals]

    def _extremum(self, node: Node, scopes: Sequence[Scope]) -> list[Value]:
        largest_wins = node.op == "loop_amax"
        cells = [Cell(self._builder.const(worst_value(node.dtype, largest_wins), node.dtype)) for _ in scopes]
        for _ in self.turns(node.attr, node.args, scopes):
            for cell, scope in zip(cells, scopes, strict=True):
                best, value = cell.get(), scope.known[node.args[0]]
                stays = (best >= value if largest_wins else best <= value) | ~best.equals(best)
                cell.set(stays.where(best, value))
        return [cell.get() for cell in cells]
