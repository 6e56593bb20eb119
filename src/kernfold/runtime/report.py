"""A launch in words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernfold.runtime import settings
from kernfold.runtime.launch import Launch
from kernfold.runtime.memory import Memory
from kernfold.schedule.blockable import blockable
from kernfold.schedule.body import body_of
from kernfold.schedule.plan import Plan

if TYPE_CHECKING:
    from kernfold.runtime.pruning.pruner import Pruner


def _coverage(launch: Launch, count: int) -> tuple[str, str]:
    """The pairs and the tasks. A pair set has `count` pairs."""
    plan, extent, batches = launch.plan, launch.extent, math.prod(launch.extent.batch)
    sizes, merged = f"{extent.rows:,} kept x {extent.cols:,} reduced", ", merged in order" * plan.schedule.split
    if isinstance(plan, Plan):
        return (
            f"{batches:,} x {sizes} = {batches * extent.rows * extent.cols:.3g}",
            f"{plan.tasks:,} = {batches:,} batches x {plan.row_blocks:,} row blocks x {plan.splits:,} column splits"
            f"{merged}",
        )
    assert launch.itinerary and plan.schedule.walk
    first = launch.itinerary.stages[0]
    form = "a list of columns for each row" if plan.schedule.walk.by_lists else "ranges of columns that rows share"
    return (
        f"{batches:,} x {count:,} of {sizes}, as {form}",
        f"{batches * first.tasks:,} of at most {plan.span:,} steps; {batches * first.saving:,} hold pieces of longer "
        f"rows{merged}",
    )


def _pruning(launch: Launch, operands: Sequence[Any], memory: Memory) -> tuple[str, Pruner | None]:
    """With the pruner, if it is used."""
    chosen, findings = settings.current(), list[Any]()
    none = f"none: every pair{' of the set' * bool(launch.itinerary)} is visited, as"
    if isinstance(pruner := launch.pruner(chosen.prune), str):
        return f"{none} {pruner}", None
    with settings.Using(chosen._replace(memo=None, findings=findings)):
        launch.run(operands, memory)
    ((estimate, visited),) = findings
    if visited is None:
        most = pruner.plan.largest_share
        return f"{none} a sample needed {estimate:.0%} of them, and pruning pays up to {most:.0%}", None
    size = f"{pruner.schedule.rows_per_task} rows x {pruner.leaf} columns"
    tolerance = f", at rtol = {chosen.rtol:g}" * bool(chosen.rtol)
    return f"used: {100 * visited:.3g}% of the tiles of {size} are visited{tolerance}", pruner


def _blocks(launch: Launch) -> str:
    study = blockable(launch.problem)
    assert study
    counts = {"contractions": len(study.contractions), "wide sums": len([*filter(None, study.products)])}
    listed = ", ".join(f"{name}: {count}" for name, count in counts.items())
    return f"{study.turns:,} terms a pair are added in register blocks ({listed})"


def _cores(launch: Launch, operands: Sequence[Any], memory: Memory) -> dict[str, str]:
    from kernfold.runtime.core_launch import CoreLaunch
    from kernfold.schedule.tensor_cores.tiling import tiling

    assert isinstance(launch, CoreLaunch)
    study, findings = launch.study, list[Any]()
    parts = [
        f"a {'distance' if each.difference else 'dot product'} of {each.width:,} components in {form.words}"
        for each, form, *_ in study.contractions
    ]
    parts += [f"a sum of {sweep.wide.term.width:,} columns" for sweep in study.sweeps if sweep.wide]
    with settings.Using(settings.current()._replace(prune=False, findings=findings)):
        launch.run(operands, memory)
    outcome = f"{findings[0]:.0%} of the tasks sum directly instead" if findings else "candidates are summed directly"
    shape = tiling(study, study.sweeps[0], launch.plan.schedule)
    return {
        "tiles": f"{launch.plan.schedule.lanes} rows; a warp takes {8 * shape.rows} rows x {shape.step} columns a step",
        "cores": f"tensor cores take {' and '.join(parts)}; {outcome}",
    }


def describe(launch: Launch, count: int, operands: Sequence[Any], memory: Memory, with_source: bool) -> str:
    """A call that may prune is probed, and one that does, or that uses tensor cores, is run."""
    precision = settings.current().precision
    launch, obstacle = launch.runner(precision), launch.core_obstacle(precision)
    (pairs, tasks), (pruning, pruner) = _coverage(launch, count), _pruning(launch, operands, memory)
    schedule, body = (pruner or launch.plan).schedule, body_of(launch.problem)
    if pruner:
        tasks = f"{pruner.tasks:,} blocks of sorted rows"
    columns = f"staged in shared memory {schedule.tile} at a time" if schedule.tile else "read in place"
    lines = {
        "reduction": ", ".join(f"{each.name} in {each.formulas[0].dtype}" for each in launch.problem.reductions),
        "pairs": pairs,
        "back end": launch.describe_device(),
        "tiles": f"{schedule.lanes} lanes x {schedule.rows_per_lane} rows each, "
        f"{schedule.chunk} of a block's {schedule.block} columns a step, {columns}",
        **({"blocks": _blocks(launch)} if schedule.registers else {}),
        **(_cores(launch, operands, memory) if schedule.cores else {}),
        **({"cores": f"no tensor cores, as {obstacle}"} if obstacle else {}),
        "tasks": tasks,
        "pruning": pruning,
        "cost": f"about {body.operations} operations and {body.exponentials} exp a pair, before the reduction's own",
    }
    text = "\n".join(f"{name + ':':<11}{text}" for name, text in lines.items())
    return f"{text}\n\n{launch.source(schedule)}" if with_source else text
