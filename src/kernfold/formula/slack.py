"""The pass that finds how large an error a value can take before it adds to the formula's own rounding.

A node has the *slack* s if an error of `eps * (|node| + s)` does no more harm than roundings that the formula commits
anyway: `exp(-d2 / 4)` cannot tell a change of `4 * eps` in `d2` from the rounding of its own result.
"""

from collections.abc import Mapping, Sequence

from kernfold.formula import node as graph
from kernfold.formula.node import COL, Node, apply
from kernfold.formula.ops.elementary import LOG2_E

# None stands for 0.
Slack = Node | None


def _of_argument(user: Node, place: int, slack: Slack, may_vary: bool) -> Slack:
    def size(at: int) -> Slack:
        return apply("abs", user.args[at]) if may_vary or not user.args[at].depends & COL else None

    def beside(other: Slack) -> Slack:
        return other + slack if other and slack else other or slack

    op = user.op
    if op == "exp2":
        return graph.const(LOG2_E, user.dtype)
    if op == "neg" or (op == "where" and place):
        return slack
    if op in ("add", "sub"):
        return beside(size(1 - place))
    if op == "fma" and place == 2:
        return slack
    if op in ("mul", "fma"):
        whole, factor = beside(size(2)) if op == "fma" else slack, size(1 - place)
        return whole and factor and whole * (1 / factor)
    if op in ("div", "rough_div") and not place:
        return slack and (divisor := size(1)) and slack * divisor
    if op in ("sqrt", "rough_sqrt") and may_vary:
        return slack and user * slack * 2
    return None


def slacks(roots: Mapping[Node, Slack], values: Sequence[Node], may_vary: bool) -> list[Slack]:
    """Those of `values` under `roots` in machine arithmetic. Unless they `may_vary`, they suit all columns."""
    order, above, found = graph.walk(roots), set(values), dict(roots)
    for node in order:
        if not above.isdisjoint(node.args):
            above.add(node)
    for user in reversed(order):
        for place, arg in enumerate(user.args):
            if arg in above:
                own = _of_argument(user, place, found[user], may_vary) if arg.dtype == user.dtype else None
                other = found.get(arg, own)
                found[arg] = own if own is other else own and other and apply("capped", own, other)
    return [found.get(value) for value in values]
