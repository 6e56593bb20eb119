"""What the walks over a pair set share. Tables say what each task does; see `arguments.StageSizes`."""

from kernfold.formula.dtypes import INT64
from kernfold.problem.problem import Problem
from kernfold.schedule.ir import Builder, Value
from kernfold.schedule.plan import Schedule
from kernfold.schedule.task import Task, quotient_and_rest


class StageTask(Task):
    """Only rows that were cut into pieces go through the workspace. The others finish at once."""

    def __init__(self, builder: Builder, problem: Problem, schedule: Schedule) -> None:
        super().__init__(builder, problem, schedule, schedule.rows_per_lane)
        assert schedule.walk
        self._walk = schedule.walk
        # Batches run fastest, so that the longest tasks of all of them come first.
        task, batch = quotient_and_rest(builder.task(), self.batches)
        self._number = self._size("first_task") + task
        saving, records = self._size("saving"), self._size("records")
        self._saves = task < saving
        self._records, self._first_record = self.batches * records, batch * records
        own = self._saves.where(self._size("first_record"), self._size("spare_record") - saving) + task
        self.record = self._first_record + own
        self._enter_batch(batch)

    def _table(self, name: str, position: Value, dtype: str = INT64) -> Value:
        return self.builder.argument(self.layout.table(name), f"*{dtype}").advance(position)

    def _fields(self, name: str, position: Value, count: int) -> list[Value]:
        """One row of a table that has `count` columns."""
        start = self._table(name, position * count)
        return [start.gather(field) for field in range(count)]

    def saves(self) -> bool | Value:
        return self.schedule.split and self._saves
