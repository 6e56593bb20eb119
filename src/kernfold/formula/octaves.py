"""The exponential of a score in the fewest instructions: its constants take up the change of base.

Each product moves one part of the score by half a unit in the last place, as the score's own roundings do.
"""

from kernfold.formula.node import PAIR, Node, apply
from kernfold.formula.ops.elementary import LOG2_E


def _in_octaves(score: Node) -> Node:
    if score.depends == PAIR and score.op in ("mul", "fma") and not score.args[1].depends:
        core, scale, *rest = score.args
        return apply(score.op, core, scale * LOG2_E, *map(_in_octaves, rest))
    return score * LOG2_E


def exponential(score: Node) -> Node:
    """Of a scalar formula in its fast form. It may overflow, or be NaN, although the score is a moderate number."""
    return apply("exp2", _in_octaves(score))
