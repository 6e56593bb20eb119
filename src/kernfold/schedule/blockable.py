"""What `schedule.blocks` needs to know of a problem: its loops, and the values that pass between them."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import ITEMSIZE
from kernfold.formula.loops import Nest, executions
from kernfold.formula.node import COL, LOOPS, PAIR, Node
from kernfold.formula.rolling import rolled_components, rolled_sums, without_short_tables
from kernfold.problem.problem import Problem
from kernfold.problem.reductions import SoftmaxSum, Sum
from kernfold.schedule.body import Body, Inputs, arranged_as, body_of, flat, instructions

# A sum with more components is a product, and is kept in memory.
WIDEST_UNBLOCKED: Final = 7
# With fewer values of a row, all of them stay in registers.
_FEWEST_ROW_VALUES: Final = 12
# Of the loops, so that they pay for the values that they leave in memory.
_FEWEST_TURNS: Final = 8
_MOST_REGISTER_WORDS: Final = 16
# In instructions. The formula is written out for each row of a lane, and the loops for each member of a block.
_LONGEST_FORMULA: Final = 300
_LONGEST_CONTRACTIONS: Final = 400
_LONGEST_TERM: Final = 50


class Product(NamedTuple):
    """The terms of a wide sum, or the values of a wide average: `factors`, in the loops of `nest`."""

    nest: Nest
    factors: list[Node]
    per_row: list[Node]
    per_pair: list[Node]
    carried: list[Node]  # what those read that is the same for all components


def _read_by(nodes: Iterable[Node], roots: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys([*(arg for node in nodes for arg in node.args), *roots]))


def _product(nest: Nest, factors: list[Node]) -> Product | None:
    inside = graph.walk(factors, lambda node: node.depends > PAIR)
    carried = [node for node in _read_by(inside, factors) if node.depends in (COL, PAIR)]
    if any(node.op in LOOPS for node in inside) or any(node.op == "table" for node in carried):
        return None
    per_row, per_pair = ([node for node in inside if node.depends & COL == side] for side in (0, COL))
    return Product(nest, factors, per_row, per_pair, carried) if instructions(inside) <= _LONGEST_TERM else None


def at_each_column(roots: Sequence[Node], known: Collection[Node]) -> list[Node]:
    """What must be computed for `roots` outside their loops, arguments first."""
    nodes = graph.walk(roots, lambda node: bool(node.depends & COL) and node not in known)
    return [node for node in nodes if node.depends <= PAIR]


def _contractions(roots: Sequence[Node]) -> list[Node]:
    """The reductions over trailing axes that other operations read. Those in several loops count as one."""
    nodes, sums = at_each_column(roots, ()), set[Node]()
    for node in nodes:
        if (node.op in LOOPS and node.op != "table") or (node.op == "add" and sums.issuperset(node.args)):
            sums.add(node)
    users = (node for node in graph.walk(roots) if node not in sums)
    read = set(_read_by(users, roots))
    return [node for node in nodes if node in sums and node in read]


def _has_wide_rows(body: Body) -> bool:
    return 4 * body.row_words >= _FEWEST_ROW_VALUES * ITEMSIZE[body.float_dtype]


def _rolled(body: Body, inputs: Inputs) -> tuple[list[Nest], Inputs] | None:
    nests, rolled = list(body.nests), [list(each) for each in inputs]
    for at, reduction in enumerate(body.reductions):
        kind = type(reduction)
        if reduction.formulas[kind is SoftmaxSum].size <= WIDEST_UNBLOCKED:
            continue
        if kind not in (Sum, SoftmaxSum):
            return None
        if not nests[at].counters:
            if (found := rolled_components(inputs[at][kind is SoftmaxSum :])) is None:
                return None
            nests[at], rolled[at][kind is SoftmaxSum :] = found[0], [[node] for node in found[1]]
    nodes = without_short_tables(flat(rolled))
    return nests, arranged_as(rolled, rolled_sums(nodes) if _has_wide_rows(body) else nodes)


class Blockable(NamedTuple):
    """`body` has the loops. `products` has an entry for each reduction, which is None if that is narrow."""

    body: Body
    contractions: list[Node]
    products: list[Product | None]
    formula: list[Node]  # what is left to compute for each pair

    @property
    def turns(self) -> int:
        """Of all loops, for one pair."""
        loops = (node for node, _ in executions(at_each_column(self.contractions, ())) if node.op in LOOPS)
        contracted = sum(node.attr.turns for node in loops if node.op != "table")
        return contracted + sum(product.nest.turns for product in self.products if product)


@lru_cache(maxsize=256)
def blockable(problem: Problem) -> Blockable | None:
    """None if the problem is narrow, or wide in some other way."""
    plain = body_of(problem)
    is_narrow = not (_has_wide_rows(plain) or plain.result_words > WIDEST_UNBLOCKED or plain.has_loops)
    if is_narrow or plain.is_long:
        return None
    fast = _rolled(plain, plain.fast)
    exact = fast and (_rolled(plain, plain.exact) if plain.may_be_fast else fast)
    if not (fast and exact):
        return None
    body = plain.with_loops(*fast, exact[1])
    products, roots = list[Product | None](), list[Node]()
    for reduction, nest, inputs in zip(body.reductions, body.nests, body.fast, strict=True):
        nodes, first = flat([inputs]), isinstance(reduction, SoftmaxSum)
        product = _product(nest, nodes[first:]) if nest.counters else None
        if nest.counters and not product:
            return None
        products.append(product)
        roots += [*nodes[:first], *product.carried] if product else nodes
    contractions = _contractions(roots)
    found = Blockable(body, contractions, products, at_each_column(roots, contractions))
    contracted = instructions(node for node, _ in executions(at_each_column(contractions, ())))
    is_short = instructions(found.formula) <= _LONGEST_FORMULA and contracted <= _LONGEST_CONTRACTIONS
    is_light = is_short and body.register_words <= _MOST_REGISTER_WORDS
    has_tables = any(node.op == "table" for node in found.formula)
    return found if is_light and not has_tables and found.turns >= _FEWEST_TURNS else None
