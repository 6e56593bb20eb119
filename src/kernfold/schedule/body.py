"""A problem's formulas as scalar machine arithmetic, sorted by how often each value must be computed."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from kernfold.formula import node as graph
from kernfold.formula.arithmetic import Arithmetic
from kernfold.formula.dtypes import FLOAT32, FLOAT64, FLOATS, ITEMSIZE
from kernfold.formula.node import COL, PAIR, Node
from kernfold.formula.ops import OPS
from kernfold.formula.scalars import scalarise
from kernfold.problem.problem import Problem
from kernfold.problem.reductions import Reduction, Sum

# For each reduction, for each of its inputs, the components.
Inputs = list[list[list[Node]]]

_MACHINE_COSTS: Final = {
    "neg": 0,
    "exp2": 0,
    "rough_div": 8,
    "moderate_div": 5,
    "rough_sqrt": 4,
    "rough_rsqrt": 4,
    "element": 4,
}


def _flat(inputs: Inputs) -> list[Node]:
    return [node for reduction in inputs for components in reduction for node in components]


def _as_inputs(reduction: Reduction, formulas: list[list[Node]]) -> list[list[Node]]:
    """A sum takes each term as two factors, to add their product in one instruction."""
    if not isinstance(reduction, Sum):
        return formulas
    pairs = [
        term.args if term.op == "mul" and term.depends == PAIR else (term, graph.const(1, term.dtype))
        for term in formulas[0]
    ]
    return [[left for left, _ in pairs], [right for _, right in pairs]]


def words(nodes: Iterable[Node]) -> int:
    """The 32-bit words that the nodes occupy."""
    return sum(max(ITEMSIZE[node.dtype] // 4, 1) for node in nodes)


class Body:
    def __init__(self, problem: Problem) -> None:
        self.reductions = reductions = problem.reductions
        components = iter(scalarise([formula for reduction in reductions for formula in reduction.formulas]))
        scalars = [[next(components) for _ in reduction.formulas] for reduction in reductions]
        arithmetic = Arithmetic(_flat(scalars))

        def lowered(reduction: Reduction, formulas: list[list[Node]], exact: bool) -> list[list[Node]]:
            form = arithmetic.exact if exact else arithmetic.fast
            return _as_inputs(reduction, [[form(node) for node in formula] for formula in formulas])

        both = list(zip(reductions, scalars, strict=True))
        self.fast: Inputs = [lowered(reduction, formulas, reduction.exact) for reduction, formulas in both]
        self.folded_factors = arithmetic.folded_factors(_flat(self.fast))
        # What runs instead of `fast` when one of the folded factors is out of range.
        self.exact: Inputs = [lowered(*pair, exact=True) for pair in both] if self.folded_factors else self.fast
        self.row_factors = [
            arithmetic.exact(formulas[1][0]) if isinstance(reduction, Sum) and len(formulas) > 1 else None
            for reduction, formulas in both
        ]

        roots = _flat(self.fast) + _flat(self.exact)
        nodes = graph.walk([*roots, *self.folded_factors, *filter(None, self.row_factors)])
        self.per_row = [node for node in nodes if not node.depends & COL]
        self.per_column = [node for node in nodes if node.depends == COL]
        self.fast_per_pair, self.exact_per_pair = (
            [node for node in graph.walk(_flat(inputs)) if node.depends == PAIR] for inputs in (self.fast, self.exact)
        )
        read = dict.fromkeys([arg for node in self.fast_per_pair + self.exact_per_pair for arg in node.args] + roots)
        self.column_values = [node for node in read if node.depends == COL]
        self.row_words = words(node for node in read if node.depends == graph.ROW)
        self.result_words = words(node for inputs in self.fast for node in inputs[0]) + words(
            node
            for reduction, inputs in zip(reductions, self.fast, strict=True)
            if not isinstance(reduction, Sum)
            for values in inputs[1:]
            for node in values
        )
        dtypes = {node.dtype for node in self.fast_per_pair + roots} & FLOATS
        self.float_dtype = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.exponentials = sum(node.op == "exp2" for node in self.fast_per_pair)
        # Instructions for one pair, exponentials and the reduction aside.
        self.operations = sum(
            _MACHINE_COSTS.get(node.op, OPS[node.op].cost if node.op in OPS else 1) for node in self.fast_per_pair
        )


body_of = lru_cache(maxsize=256)(Body)
