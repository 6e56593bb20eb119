"""Launches on a GPU's tensor cores."""

from __future__ import annotations

import math
from collections.abc import Mapping

from kernfold.formula.dtypes import INT32
from kernfold.formula.node import COL, ROW
from kernfold.problem.hoisting import Hoisting, hoisting
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime import settings
from kernfold.runtime.cuda_launch import CudaLaunch
from kernfold.runtime.launch import Arguments, Launch, Loaded
from kernfold.runtime.memory import Memory
from kernfold.runtime.steps import Route, Step
from kernfold.schedule.plan import Multiprocessors, Outline, PairPlan, Plan, tensor_cores
from kernfold.schedule.tensor_cores.packing import centres
from kernfold.schedule.tensor_cores.sheets import GROUP, padded
from kernfold.schedule.tensor_cores.study import study


class CoreLaunch(CudaLaunch):
    """The vectors of its points are operands, which `preludes` may have to compute."""

    def __init__(
        self,
        problem: Problem,
        extent: Extent,
        gpu: int,
        route: Route | None,
        is_fast: bool,
        preludes: list[tuple[Hoisting, Launch]],
    ) -> None:
        found = study(problem, is_fast)
        assert found
        self.study, self._is_fast, self._batches = found, is_fast, math.prod(extent.batch)
        self._sheet_bytes = found.sheets.total_bytes(self._batches, extent.rows, extent.cols)
        super().__init__(problem, extent, gpu, route, tries_cores=False)
        self._preludes = preludes
        assert isinstance(self.machine, Multiprocessors)
        self.gain = max(tensor_cores.gain(problem, found, self.machine) / tensor_cores.LEAST_GAIN, 1)

    def _dense_plan(self) -> Plan:
        assert isinstance(self.machine, Multiprocessors)
        return tensor_cores.dense_plan(self.problem, self.extent, self.machine, self._is_fast)

    def _pair_plan(self, outline: Outline) -> PairPlan:
        assert isinstance(self.machine, Multiprocessors)
        return tensor_cores.ranges_plan(self.problem, self.extent, self.machine, outline, self._is_fast)

    def _numbered(self, steps: list[Step], loaded: Loaded) -> list[tuple[int, Step]]:
        widest = max((leaf.size for leaf in centres(self.study).values()), default=0)
        groups = (padded(self.extent.rows) + padded(self.extent.cols)) // GROUP
        fold, *merges = (step for _, step in super()._numbered(steps, loaded))
        first = [fold._replace(tasks=self._batches * count) for count in (widest, groups) if count]
        own = list(enumerate(first + [fold] * (1 if self.study.selects else 2)))
        return own + [(len(own), step) for step in merges]

    def _visit(self, arguments: Arguments, memory: Memory, own: Mapping[str, int]) -> None:
        tasks = self.first_step.tasks
        sheets = memory.empty((self._sheet_bytes // 8 + tasks,), "int64")
        retreats = memory.address(sheets) + self._sheet_bytes
        super()._visit(arguments, memory, {**own, "sheets": memory.address(sheets), "retreats": retreats})
        if (findings := settings.current().findings) is not None and not self.study.selects:
            findings.append(float(self.read(retreats, tasks, INT32, memory).mean()))


def core_launches(direct: CudaLaunch, gpu: int, route: Route | None) -> dict[str, Launch | str]:
    """For each precision that may use them, the launch or else why there is none."""
    problem, extent, machine = direct.problem, direct.extent, direct.machine
    assert isinstance(machine, Multiprocessors)
    preludes: list[tuple[Hoisting, Launch]] = []
    for side in (COL, ROW):
        if parts := hoisting(problem, side, with_slices=True):
            (first, extent), problem = parts.extents(extent), parts.rest
            preludes.append((parts, CudaLaunch(parts.first, first, gpu, None)))
    if obstacle := tensor_cores.obstacle(problem, extent, machine):
        return dict.fromkeys(("full", "fast"), obstacle)
    return {each: CoreLaunch(problem, extent, gpu, route, each == "fast", preludes) for each in ("full", "fast")}
