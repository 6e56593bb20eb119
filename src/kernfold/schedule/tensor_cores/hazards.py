"""The parts of a formula at which a contraction that is merely accurate may not do."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.arithmetic import needs_of
from kernfold.formula.dtypes import FLOATS
from kernfold.formula.node import Node, apply
from kernfold.formula.ops import OPS, Argument
from kernfold.formula.ops.record import constant
from kernfold.problem.problem import formulas_of
from kernfold.problem.reductions import LogSumExp, Reduction


class Hazards(NamedTuple):
    # Terms of scores whose weights another pass computes too. A large one must have the same bits in both.
    scores: Sequence[Node] = ()
    # Comparisons and roundings, which must come out as for a direct sum.
    steps: Sequence[Node] = ()
    # Whether some function has an end to its domain, which coincident points must not be pushed over.
    has_ends: bool = False


def above(roots: Sequence[Node], leaves: Sequence[Node]) -> dict[Node, None]:
    """The nodes under `roots` that depend on the `leaves`, in order."""
    found = dict.fromkeys(leaves)
    for node in graph.walk(roots):
        if any(arg in found for arg in node.args):
            found[node] = None
    return found


def _terms(score: Node, moved: Container[Node], depth: int = 8) -> Iterator[Node]:
    """Those that a contraction moves. Their sum may cancel, and so says nothing of their errors."""
    places = [at for at, arg in enumerate(score.args) if arg in moved and arg.dtype in FLOATS]
    if depth and score.op in ("add", "sub", "neg", "where", "reshape"):
        for at in places:
            yield from _terms(score.args[at], moved, depth - 1)
    elif depth and ((score.op == "mul" and len(places) == 1) or (score.op == "div" and places == [0])):
        for term in _terms(score.args[places[0]], moved, depth - 1):
            yield apply(score.op, *(term if at in places else arg for at, arg in enumerate(score.args)))
    elif score in moved:
        yield score


def _is_step(node: Node) -> bool:
    return needs_of(node) is Argument.EXACT and (node.op == "cast" or OPS[node.op].partials is constant)


def find(reductions: Sequence[Reduction], leaves: Sequence[Node]) -> Hazards:
    moved = above(formulas_of(reductions), leaves)
    scores = [each.formulas[0] for each in reductions if isinstance(each, LogSumExp) and "shift" in each.keep]
    scores += [node.args[0] for node in moved if node.op == "shifted_exp"]
    terms = dict.fromkeys(term for score in scores for term in _terms(score, moved))
    has_ends = any(needs_of(node) is not Argument.ANY for node in moved)
    return Hazards([*terms], [*filter(_is_step, moved)], has_ends)
