"""What the loop nest asks of a reduction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

from kernfold.formula import scalars
from kernfold.formula.dtypes import INT64
from kernfold.formula.loops import Nest
from kernfold.formula.node import Node
from kernfold.formula.ops.intervals import Range
from kernfold.problem.reductions import Reduction
from kernfold.schedule.accumulators.allowance import Allowance
from kernfold.schedule.blockable import WIDEST_UNBLOCKED
from kernfold.schedule.compensated import Masks
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import Cell, NewCell, Value, Variable
from kernfold.schedule.task import Pair, Slots, Task

State = TypeVar("State")
# A position among the components of a formula: fixed if they are unrolled, else a loop's counter.
Component = int | Value


class Chunk(NamedTuple):
    """A reduction's inputs at some neighbouring columns. An input has one node, or one for each component."""

    evaluator: Evaluator
    scopes: Sequence[Scope]
    nest: Nest
    inputs: Sequence[Sequence[Node]]

    @property
    def pairs(self) -> list[Pair]:
        return [scope.pair for scope in self.scopes if scope.pair]

    @property
    def masks(self) -> Masks:
        return [pair.present for pair in self.pairs if pair.present]

    def padded(self, values: Sequence[Value], absent: float) -> Sequence[Value]:
        """`values` with `absent` on the lanes that have no pair."""
        return [mask.where(value, absent) for mask, value in zip(self.masks, values, strict=False)] or values

    def values(self, which: int, component: int = 0) -> list[Value]:
        """Input number `which`, at each column."""
        return [scope.known[self.inputs[which][component]] for scope in self.scopes]

    def components(self, *wanted: int) -> Iterator[tuple[Component, list[list[Value]]]]:
        """Each component, with the `values` of the inputs `wanted` there."""
        if not self.nest.counters:
            for fixed in range(len(self.inputs[wanted[0]])):
                yield fixed, [self.values(which, fixed) for which in wanted]
            return
        for first, *rest in self.evaluator.turns(self.nest, [self.inputs[which][0] for which in wanted], self.scopes):
            position = first
            for counter, value in zip(self.nest.counters[1:], rest, strict=True):
                position = position * counter.length + value
            yield position, [self.values(which) for which in wanted]


class Box(NamedTuple):
    """The ranges of a reduction's inputs over so many `columns`, and the lowest of their indices.

    `costs` collects what skipping them would take from each allowance, if that leaves enough for so many `claimants`.
    """

    ranges: Sequence[Sequence[Range]]
    value_of: Callable[[Node], Value]
    doubt: Callable[[Node], Value]  # `value_of` an `unsure`, which may be known to be false
    first_index: Value
    columns: Value
    claimants: Value
    costs: list[tuple[Allowance, Value]]


def any_of(conditions: Iterable[Value]) -> Value:
    return reduce(Value.__or__, conditions)


class _ScratchCell(NamedTuple):
    slots: Slots
    slot: Component

    def get(self) -> Value:
        return self.slots.get(self.slot)

    def set(self, value: Value) -> None:
        self.slots.set(self.slot, value)


class PerComponent(Generic[State]):
    """A state for each component: in registers if they are few, else in scratch memory.

    `create` builds one out of the cells that it asks for, and must change nothing.
    """

    def __init__(self, task: Task, width: int, create: Callable[[NewCell], State]) -> None:
        self._task, self._width, self._create = task, width, create
        widest = WIDEST_UNBLOCKED if task.schedule.registers else scalars.WIDEST_UNROLLED
        self._unrolled = [create(Cell) for _ in range(width)] if width <= widest else None
        self._banks: list[Slots] = []
        if self._unrolled is None:
            initial: list[Value] = []

            def new_bank(value: Value) -> Variable:
                initial.append(value)
                self._banks.append(task.scratch(value.dtype, task.reserve_scratch(value.dtype, width)))
                return _ScratchCell(self._banks[-1], 0)

            create(new_bank)
            for component in self._components():
                for bank, value in zip(self._banks, initial, strict=True):
                    bank.set(component, value)

    def _components(self) -> Iterator[Component]:
        b = self._task.builder
        yield from b.loop(0, b.const(self._width, INT64)) if self._unrolled is None else range(self._width)

    def __getitem__(self, component: Component) -> State:
        if self._unrolled is not None:
            assert isinstance(component, int)
            return self._unrolled[component]
        banks = iter(self._banks)
        return self._create(lambda _: _ScratchCell(next(banks), component))

    def some(self, start: int, count: int) -> Iterator[tuple[Component, State]]:
        """Those from `start` on, each with its number among them."""
        b = self._task.builder
        numbers = b.loop(0, b.const(count, INT64)) if self._unrolled is None else range(count)
        return ((number, self[number + start]) for number in numbers)

    def __iter__(self) -> Iterator[tuple[Component, State]]:
        return ((component, self[component]) for component in self._components())


class Accumulator:
    """A reduction as a monoid, written in the loop program. It is constructed holding the identity.

    A task absorbs columns, then finishes; or it saves, and another task merges and finishes. Columns come in ascending
    order unless the task prunes.
    """

    def __init__(self, task: Task, reduction: Reduction, first_result: int, row_factor: Value | None) -> None:
        self.task, self.builder, self.reduction, self.row_factor = task, task.builder, reduction, row_factor
        self.dtype, self.width = reduction.formulas[0].dtype, reduction.formulas[0].size
        self.result_numbers = {name: first_result + place for place, name in enumerate(reduction.keep)}
        self.start()

    def start(self) -> None:
        """Set the state to the identity."""

    def absorb(self, chunk: Chunk) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Called after at most a block of columns, and before saving or finishing."""

    def is_moved_by(self, box: Box) -> Value:
        """Whether a column within `box` may count, given those that have been absorbed and settled."""
        raise NotImplementedError

    def save(self) -> None:
        """Leave the state in the task's record."""

    def merge(self) -> None:
        """Take in the records of all splits."""

    def finish(self) -> None:
        """Write the results."""

    def writer(self, pair: Pair | None = None) -> Callable[[Component, Mapping[str, Value]], None]:
        """A function that stores one component of some results, if they are kept."""
        pointers = {name: self.task.result_pointer(result, pair) for name, result in self.result_numbers.items()}

        def write(component: Component, values: Mapping[str, Value]) -> None:
            for name, value in values.items():
                if name in pointers:
                    self.task.store(pointers[name], component, value, pair)

        return write


class DenseStore(Accumulator):
    def absorb(self, chunk: Chunk) -> None:
        writers = [self.writer(pair) for pair in chunk.pairs]
        for component, (values,) in chunk.components(0):
            for write, value in zip(writers, values, strict=True):
                write(component, {"value": value})
