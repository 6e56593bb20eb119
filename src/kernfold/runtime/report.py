"""A launch in words."""

from kernfold.runtime.launch import Launch
from kernfold.schedule.body import body_of


def describe(launch: Launch) -> str:
    problem, extent, plan = launch.problem, launch.extent, launch.plan
    schedule, body = plan.schedule, body_of(problem)
    pairs = plan.batches * extent.rows * extent.cols
    columns = f"staged in shared memory {schedule.tile} at a time" if schedule.tile else "read in place"
    merged = ", merged in order" if schedule.split else ""
    lines = {
        "reduction": ", ".join(f"{each.name} in {each.formulas[0].dtype}" for each in problem.reductions),
        "pairs": f"{plan.batches:,} x {extent.rows:,} kept x {extent.cols:,} reduced = {pairs:.3g}",
        "back end": launch.describe_device(),
        "tiles": f"{schedule.lanes} lanes x {schedule.rows_per_lane} rows each, "
        f"{schedule.chunk} of a block's {schedule.block} columns a step, {columns}",
        "tasks": f"{plan.tasks:,} = {plan.batches:,} batches x {plan.row_blocks:,} row blocks x "
        f"{plan.splits:,} column splits{merged}",
        "pruning": "none: every pair is visited",
        "cost": f"about {body.operations} operations and {body.exponentials} exp a pair, before the reduction's own",
    }
    return "\n".join(f"{name + ':':<11}{text}" for name, text in lines.items())
