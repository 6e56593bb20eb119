"""Turn a list of steps into a problem. This runs once for each structure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kernfold import _limits as limits
from kernfold.formula import node as graph
from kernfold.formula.node import COL, ROW, Node
from kernfold.lazy.bounds import DERIVATIVES, check_growth
from kernfold.lazy.lowering import Lowered, lower
from kernfold.lazy.terms import Step
from kernfold.problem.problem import Problem, pose
from kernfold.problem.reductions import KMin, Reduction, Selection

# Each step is followed by the positions, among the steps, of its arguments. The reductions' formulas come first.
Steps = tuple[Step | int, ...]


class Part(NamedTuple):
    """One reduction, of the next `formulas` formulas."""

    kind: type[Reduction]
    keep: tuple[str, ...] = ("value",)
    formulas: int = 1
    k: int = 0


class Request(NamedTuple):
    """With `diagonal`, the column of each pair is its row. With `repeats`, a row may have a column twice."""

    pair_axis: int
    parts: tuple[Part, ...]
    diagonal: bool = False
    repeats: bool = False


class Translation(NamedTuple):
    """`sources` gives the step that holds each operand, and `picks` the results asked for, unless those are all.

    `detached` lists the array operands that no derivative reaches.
    """

    problem: Problem
    sources: tuple[int, ...]
    picks: tuple[int, ...] | None
    detached: tuple[int, ...]


def _turned(step: Step) -> Step:
    name, dtype, attr = step
    if name == "array":
        return name, dtype, (tuple(map(graph.turned, attr[0])), attr[1])
    return (name, dtype, graph.turned(attr)) if name == "index" else step


def _formulas(steps: Steps, count: int, turned: bool) -> list[Node]:
    """Each step is lowered at most twice: as it is in an even slot, and transposed in the odd slot after it."""
    entries: list[tuple[Step, list[int]]] = []
    for item in steps:
        if isinstance(item, int):
            entries[-1][1].append(item)
        else:
            entries.append((item, []))
    roots = [2 * position + turned for position in range(count)]
    done: dict[int, Lowered] = {}
    # How many nested derivatives lie above each slot, and up to it.
    above: dict[int, int] = dict.fromkeys(roots, 0)
    orders: dict[int, int] = {}
    pending = list(roots)
    while pending:
        slot = pending[-1]
        if slot in done:
            pending.pop()
            continue
        step, positions = entries[slot // 2]
        args = [2 * position + (slot + (step[0] == "transpose")) % 2 for position in positions]
        is_derivative = step[0] in DERIVATIVES
        if missing := [arg for arg in args if arg not in done]:
            pending += missing
            above.update((arg, above[slot] + (is_derivative and arg == args[0])) for arg in missing)
            continue
        orders[slot] = orders[args[0]] + 1 if is_derivative else max(map(orders.__getitem__, args), default=0)
        if step[0] == "transpose":
            done[slot] = done[args[0]]
        else:
            done[slot] = lower(_turned(step) if slot % 2 else step, [done[arg] for arg in args], slot)
        if is_derivative and above[slot]:
            check_growth(done[args[0]].value, done[slot].value, orders[slot], orders[slot] + above[slot])
    return [value for root in roots if isinstance(value := done[root].value, Node)]


def _on_the_diagonal(leaf: Node) -> Node:
    if leaf.op == "array" and leaf.depends:
        slot, _, stored = leaf.attr
        return graph.array(slot, (ROW,), leaf.shape, leaf.dtype, stored)
    return graph.index(ROW) if leaf.op == "index" else leaf


def _shared(reductions: Sequence[Reduction]) -> tuple[list[Reduction], tuple[int, ...]]:
    """Reductions that differ only in what they keep, such as min and argmin, become one."""
    kept: dict[Reduction, dict[str, None]] = {}
    asked = [(replace(reduction, keep=()), name) for reduction in reductions for name in reduction.keep]
    for reduction, name in asked:
        kept.setdefault(reduction, {})[name] = None
    given = [(reduction, name) for reduction, names in kept.items() for name in names]
    return [replace(each, keep=tuple(names)) for each, names in kept.items()], tuple(map(given.index, asked))


def translate(steps: Steps, request: Request) -> Translation:
    formulas = _formulas(steps, sum(part.formulas for part in request.parts), request.pair_axis != COL)
    remaining = iter(graph.substitute(formulas, _on_the_diagonal) if request.diagonal else formulas)
    reductions: list[Reduction] = []
    for kind, keep, count, k in request.parts:
        own = tuple(next(remaining) for _ in range(count))
        if (width := max(each.size for each in own) * max(k, 1)) > limits.WIDEST_STORED:
            raise limits.too_wide(
                f"keep the k = {limits.shown(k)} best as" if k else "return", width, limits.WIDEST_STORED
            )
        reductions.append(kind(own, keep, k) if issubclass(kind, KMin) else kind(own, keep))
        if request.repeats and isinstance(reductions[-1], Selection):
            reductions[-1] = replace(reductions[-1], repeats=True)
    reductions, picks = _shared(reductions)
    problem, slots = pose(reductions)
    reached = {node.attr[0] for node in graph.walk(formulas, lambda node: node.op != "detach") if node.op == "array"}
    detached = tuple(at for at in problem.array_slots if slots[at] not in reached)
    sources = tuple(slot // 2 for slot in slots)
    return Translation(problem, sources, None if picks == (*range(len(picks)),) else picks, detached)
