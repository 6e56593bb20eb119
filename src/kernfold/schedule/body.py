"""A problem's formulas as scalar machine arithmetic, sorted by how often each value must be computed."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from kernfold._concurrency import cached_property
from kernfold.formula import node as graph
from kernfold.formula.arithmetic import Arithmetic
from kernfold.formula.dtypes import FLOAT32, FLOAT64, FLOATS, ITEMSIZE, LARGEST, SMALLEST_NORMAL
from kernfold.formula.loops import Nest, executions, nest_executions
from kernfold.formula.node import COL, LOOPS, PAIR, ROW, Node, apply
from kernfold.formula.octaves import exponential
from kernfold.formula.ops import OPS
from kernfold.formula.prescaled import Prescaled, prescaled
from kernfold.formula.scalars import result_nest, scalarise
from kernfold.problem.matrix_form import NARROWEST
from kernfold.problem.problem import Problem, formulas_of
from kernfold.problem.reductions import LogSumExp, Reduction, Sum, WeightedLogSumExp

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
    "rounded": 0,
    "counter": 0,
    "step": 0,
}
# Of a formula that is compiled in one piece.
_MOST_NODES: Final = 8000
_MOST_ALIVE: Final = 512
_EXP2_SIZE: Final = 10
# In operations. Beside more, those of a shift are not worth a second loop.
_LIGHT_SCORE: Final = 24
# Instructions of one function's copies.
_MOST_INLINED: Final = 1400


def flat(inputs: Inputs) -> list[Node]:
    return [node for reduction in inputs for components in reduction for node in components]


def arranged_as(inputs: Inputs, nodes: Iterable[Node]) -> Inputs:
    """The inverse of `flat`, with `nodes` in the places of those of `inputs`."""
    remaining = iter(nodes)
    return [[[next(remaining) for _ in components] for components in reduction] for reduction in inputs]


def _two_factors(term: Node) -> Sequence[Node]:
    product = term.args[0] if term.op == "rounded" else term
    is_new_at_each_pair = product.op == "mul" and product.depends & PAIR == PAIR
    return product.args if is_new_at_each_pair else (term, graph.const(1, term.dtype))


def _as_inputs(reduction: Reduction, formulas: list[list[Node]]) -> list[list[Node]]:
    """A sum takes each term as two factors, to add their product in one instruction."""
    if not isinstance(reduction, Sum):
        return formulas
    pairs = [_two_factors(term) for term in formulas[0]]
    return [[left for left, _ in pairs], [right for _, right in pairs]]


def _computed(reduction: Reduction) -> Sequence[Node]:
    return reduction.formulas[:2] if isinstance(reduction, WeightedLogSumExp) else reduction.formulas


def _reduced(reduction: Reduction) -> Sequence[Node]:
    return _computed(reduction)[: 1 if isinstance(reduction, Sum) else None]


def _cost(node: Node) -> int:
    return _MACHINE_COSTS.get(node.op, OPS[node.op].cost if node.op in OPS else 1)


def instructions(nodes: Iterable[Node]) -> int:
    return sum(map(_cost, nodes))


def _often_repeated_functions(nodes: Iterable[Node]) -> frozenset[str]:
    """Those worth a call, as compilers take more than linear time over long code."""
    sizes: Counter[str] = Counter()
    for node in nodes:
        size = _EXP2_SIZE if node.op == "exp2" else _cost(node)
        if size >= _EXP2_SIZE:
            sizes[node.op] += size
    return frozenset(op for op, size in sizes.items() if size > _MOST_INLINED)


def _all_normal(values: Sequence[Node]) -> Node | None:
    every = None
    for value in values:
        size = apply("abs", value)
        for check in (apply("le", SMALLEST_NORMAL[size.dtype], size), apply("le", size, LARGEST[size.dtype])):
            every = check if every is None else apply("and", every, check)
    return every


def _most_alive(nodes: Sequence[Node], uses: Counter[Node]) -> int:
    left, alive, most = uses.copy(), 0, 0
    for node in sorted(nodes, key=lambda node: node.depends & PAIR):
        # What is the same at each column stays alive for the next.
        left.subtract(arg for arg in node.args if arg.depends & COL == node.depends & COL)
        alive += (node.op != "const") - sum(not left[arg] and arg.op != "const" for arg in set(node.args))
        most = max(most, alive)
    return most


def words(nodes: Iterable[Node]) -> int:
    """The 32-bit words that the nodes occupy."""
    return sum(max(ITEMSIZE[node.dtype] // 4, 1) for node in nodes)


class ColumnWork(NamedTuple):
    """What is computed once for each column, and those of its values that pairs read."""

    nodes: list[Node]
    values: list[Node]


def _read_by_pairs(nodes: Sequence[Node], roots: Sequence[Node], depends: int) -> list[Node]:
    read = dict.fromkeys([*(arg for node in nodes if node.depends >= PAIR for arg in node.args), *roots])
    return [node for node in read if node.depends == depends]


def _column_work(nodes: Sequence[Node], roots: Sequence[Node]) -> ColumnWork:
    return ColumnWork([node for node in nodes if node.depends == COL], _read_by_pairs(nodes, roots, COL))


class Centred(NamedTuple):
    """Formulas that may run instead of others, if `conditions` hold on all rows. See `formula.prescaled`."""

    conditions: list[Node]
    columns: ColumnWork
    per_pair: list[Node]
    roots: list[Node]

    @staticmethod
    def of(form: Prescaled) -> Centred:
        nodes = graph.walk(form.roots)
        per_pair = [node for node in nodes if node.depends == PAIR]
        return Centred(form.conditions, _column_work(nodes, form.roots), per_pair, form.roots)


class Body:
    def __init__(self, reductions: Sequence[Reduction]) -> None:
        self.reductions = reductions
        components = iter(scalarise([formula for reduction in reductions for formula in _computed(reduction)]))
        scalars = [[next(components) for _ in _computed(reduction)] for reduction in reductions]
        # For each reduction, the loops over its components. Its wide formulas have one shape.
        self.nests = [max(map(result_nest, reduction.formulas)) for reduction in reductions]
        arithmetic = Arithmetic(flat(scalars))

        def lowered(reduction: Reduction, formulas: list[list[Node]], exact: bool) -> list[list[Node]]:
            form = arithmetic.exact if exact else arithmetic.fast
            return _as_inputs(reduction, [[form(node) for node in formula] for formula in formulas])

        both = list(zip(reductions, scalars, strict=True))
        self.fast: Inputs = [lowered(reduction, formulas, reduction.exact) for reduction, formulas in both]
        self._kept_exact = arithmetic.kept_exact
        # Whether each factor that was folded is in range. If not, `exact` runs instead.
        self.may_be_fast = _all_normal(arithmetic.folded_factors(flat(self.fast)))
        self.exact: Inputs = [lowered(*pair, exact=True) for pair in both] if self.may_be_fast else self.fast
        self.row_factors = [
            arithmetic.exact(formulas[1][0]) if isinstance(reduction, Sum) and len(formulas) > 1 else None
            for reduction, formulas in both
        ]

        self.under_row_factors = [node for node in graph.walk(filter(None, self.row_factors)) if node.depends <= PAIR]
        self._sort_nodes()

    def with_loops(self, nests: list[Nest], fast: Inputs, exact: Inputs) -> Body:
        """The same arithmetic, as `formula.rolling` has arranged it."""
        body = copy.copy(self)
        body.nests, body.fast, body.exact, body.centred, body.unshifted = nests, fast, exact, [], None
        body._sort_nodes()
        return body

    def _sort_nodes(self) -> None:
        roots = flat(self.fast) + flat(self.exact)
        wanted = [*roots, *filter(None, [self.may_be_fast, *self.row_factors])]
        nodes = graph.walk(wanted)
        self.uses = Counter([*wanted, *(arg for node in nodes for arg in node.args)])
        self.is_long = len(nodes) > _MOST_NODES or _most_alive(nodes, self.uses) > _MOST_ALIVE
        self.has_loops = any(node.op in LOOPS for node in nodes) or any(nest.counters for nest in self.nests)
        self.per_row = [node for node in nodes if node.depends in (0, ROW)]
        self.columns = _column_work(nodes, roots)
        self.fast_per_pair, self.exact_per_pair = (
            [node for node in graph.walk(flat(inputs)) if node.depends == PAIR] for inputs in (self.fast, self.exact)
        )
        self.row_words = words(_read_by_pairs(nodes, roots, ROW))
        self.outlined = _often_repeated_functions(nodes)
        self._measure(nodes)

    @cached_property
    def has_vectors(self) -> bool:
        """Whether some value of a pair is wide enough for a matrix product."""
        nodes = graph.walk(formulas_of(self.reductions))
        return any(node.size >= NARROWEST and node.depends for node in nodes)

    @cached_property
    def centred(self) -> list[Centred]:
        """For the fast form of sums, or for the `unshifted` term. The cheapest comes last."""
        only_adds = all(isinstance(reduction, Sum) for reduction in self.reductions)
        if self.has_loops or self.is_long or not (only_adds or self.unshifted):
            return []
        roots = [self.unshifted] if self.unshifted else flat(self.fast)
        return [*map(Centred.of, prescaled(roots, self._kept_exact))]

    @cached_property
    def unshifted(self) -> Node | None:
        """The term of a lone log-sum-exp, if it may round otherwise than its score does: no derivative needs that."""
        reduction, *others = self.reductions
        if others or type(reduction) is not LogSumExp or reduction.keep != ("value",) or self.has_loops or self.is_long:
            return None
        score, *more = self.fast[0][0]
        return None if more or score.depends != PAIR or len(self.fast_per_pair) > _LIGHT_SCORE else exponential(score)

    def _measure(self, nodes: Sequence[Node]) -> None:
        """Estimates for the planner."""
        sizes = [
            (words([formula]) * formula.size, formula.size > len(components))
            for reduction, inputs in zip(self.reductions, self.fast, strict=True)
            for formula, components in zip(_reduced(reduction), inputs, strict=False)
        ]
        self.result_words = sum(size for size, _ in sizes)
        self.register_words = sum(size for size, is_looped in sizes if not is_looped)
        runs = list(executions(self.fast_per_pair))
        for nest, inputs in zip(self.nests, self.fast, strict=True):
            runs += nest_executions(nest, flat([inputs]))
        dtypes = {node.dtype for node in [*(node for node, _ in runs), *flat(self.fast)]} & FLOATS
        self.float_dtype = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.exponentials = sum(times for node, times in runs if node.op == "exp2")
        # Instructions for one pair, exponentials and the reduction aside: those that run, and those in the code.
        self.operations = sum(_cost(node) * times for node, times in runs)
        self.code_size = instructions(node for node, _ in runs)
        self.column_operations = sum(_cost(node) * times for node, times in executions(self.columns.nodes))
        tables = [(node.depends & COL, words([node]) * node.attr.size) for node in nodes if node.op == "table"]
        self.row_table_words = sum(size for per_column, size in tables if not per_column)
        self.column_table_words = sum(size for per_column, size in tables if per_column)


@lru_cache(maxsize=256)
def body_of(problem: Problem) -> Body:
    return Body(problem.reductions)
