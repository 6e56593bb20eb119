"""What the loop nest asks of a reduction."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernfold.problem.reductions import Reduction
from kernfold.schedule.ir import Value
from kernfold.schedule.task import Task


class Column(NamedTuple):
    """The reduction's inputs at one column: a list of components for each."""

    number: Value
    inputs: list[list[Value]]


class Accumulator:
    """A reduction as a monoid, written in the loop program. It is constructed holding the identity.

    A task absorbs columns in ascending order, then finishes; or it saves, and another task merges and finishes.
    """

    def __init__(self, task: Task, reduction: Reduction, first_result: int, row_factor: Value | None) -> None:
        self.task, self.builder, self.reduction, self.row_factor = task, task.builder, reduction, row_factor
        self.dtype, self.width = reduction.formulas[0].dtype, reduction.formulas[0].size
        self.result_numbers = {name: first_result + place for place, name in enumerate(reduction.keep)}
        self.start()

    def start(self) -> None:
        """Set the state to the identity."""

    def absorb(self, columns: Sequence[Column]) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Called after at most `BLOCK` columns, and before saving or finishing."""

    def save(self) -> None:
        """Leave the state in the task's record."""

    def merge(self) -> None:
        """Take in the records of all splits."""

    def finish(self) -> None:
        """Write the results."""

    def write(self, results: Mapping[str, Sequence[Value]]) -> None:
        for name, result in self.result_numbers.items():
            pointer = self.task.result_pointer(result, len(results[name]))
            for component, value in enumerate(results[name]):
                self.task.store(pointer, component, value)


class DenseStore(Accumulator):
    def absorb(self, columns: Sequence[Column]) -> None:
        for column in columns:
            pointer = self.task.result_pointer(self.result_numbers["value"], self.width, column.number)
            for component, value in enumerate(column.inputs[0]):
                self.task.store(pointer, component, value)
