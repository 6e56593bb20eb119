"""A launch in words."""

import math

from kernfold.runtime.launch import Launch
from kernfold.schedule.body import body_of
from kernfold.schedule.plan import Plan


def _coverage(launch: Launch) -> tuple[str, str, str]:
    """The pairs, the tasks, and what is left out."""
    plan, extent, batches = launch.plan, launch.extent, math.prod(launch.extent.batch)
    sizes, merged = f"{extent.rows:,} kept x {extent.cols:,} reduced", ", merged in order" * plan.schedule.split
    if isinstance(plan, Plan):
        return (
            f"{batches:,} x {sizes} = {batches * extent.rows * extent.cols:.3g}",
            f"{plan.tasks:,} = {batches:,} batches x {plan.row_blocks:,} row blocks x {plan.splits:,} column splits"
            f"{merged}",
            "none: every pair is visited",
        )
    assert launch.itinerary and plan.schedule.walk
    first = launch.itinerary.stages[0]
    form = "a list of columns for each row" if plan.schedule.walk.by_lists else "ranges of columns that rows share"
    return (
        f"{batches:,} x {extent.pairs:,} of {sizes}, as {form}",
        f"{batches * first.tasks:,} of at most {plan.span:,} steps; {batches * first.saving:,} hold pieces of longer "
        f"rows{merged}",
        "none: every pair of the set is visited",
    )


def describe(launch: Launch) -> str:
    schedule, body = launch.plan.schedule, body_of(launch.problem)
    columns = f"staged in shared memory {schedule.tile} at a time" if schedule.tile else "read in place"
    pairs, tasks, pruning = _coverage(launch)
    lines = {
        "reduction": ", ".join(f"{each.name} in {each.formulas[0].dtype}" for each in launch.problem.reductions),
        "pairs": pairs,
        "back end": launch.describe_device(),
        "tiles": f"{schedule.lanes} lanes x {schedule.rows_per_lane} rows each, "
        f"{schedule.chunk} of a block's {schedule.block} columns a step, {columns}",
        "tasks": tasks,
        "pruning": pruning,
        "cost": f"about {body.operations} operations and {body.exponentials} exp a pair, before the reduction's own",
    }
    return "\n".join(f"{name + ':':<11}{text}" for name, text in lines.items())
