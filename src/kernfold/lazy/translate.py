"""Turn a list of steps into a problem. This runs once for each structure."""

from functools import lru_cache
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import BOOL
from kernfold.formula.node import COL, Node
from kernfold.formula.ops import fixed_power
from kernfold.lazy.terms import Step
from kernfold.problem.problem import Problem, pose
from kernfold.problem.reductions import KMin, Reduction

# Each step is followed by the positions, among the steps, of its arguments. The reduction's formulas come first.
Steps = tuple[Step | int, ...]


class Request(NamedTuple):
    kind: type[Reduction]
    pair_axis: int
    keep: tuple[str, ...] = ("value",)
    k: int = 0


def _node(name: str, dtype: str, attr: Any, args: list[Node], slot: int) -> Node:
    if name == "array":
        return graph.array(slot, attr[0], attr[1], dtype)
    if name == "number":
        return graph.number(slot, dtype)
    if name == "index":
        return graph.index(attr)
    if name == "const":
        return graph.const(attr, dtype)
    if name == "where":
        return graph.apply(name, graph.cast(args[0], BOOL), *(graph.cast(arg, dtype) for arg in args[1:]))
    args = [graph.cast(arg, dtype) for arg in args]
    if name == "cast":
        return args[0]
    if name == "transpose":
        return graph.transpose(args)[0]
    if name == "reshape":
        return graph.reshape(args[0], attr)
    if name == "sum":
        return graph.reshape(graph.total(args[0], attr[0]), attr[1])
    if name == "fixed_power":
        return fixed_power(args[0], attr)
    return graph.apply(name, *args)


@lru_cache(maxsize=1024)
def translate(steps: Steps, formula_count: int, request: Request) -> tuple[Problem, tuple[int, ...]]:
    """The problem, and for each of its operands the position of the step that holds it."""
    entries: list[tuple[Step, list[int]]] = []
    for item in steps:
        if isinstance(item, int):
            entries[-1][1].append(item)
        else:
            entries.append((item, []))
    nodes: dict[int, Node] = {}
    for position in TopologicalSorter({position: args for position, (_, args) in enumerate(entries)}).static_order():
        (name, dtype, attr), args = entries[position]
        nodes[position] = _node(name, dtype, attr, [nodes[arg] for arg in args], position)
    formulas = [nodes[position] for position in range(formula_count)]
    if request.pair_axis != COL:
        formulas = graph.transpose(formulas)
    kind, _, keep, k = request
    return pose([KMin(tuple(formulas), keep, k) if kind is KMin else kind(tuple(formulas), keep)])
