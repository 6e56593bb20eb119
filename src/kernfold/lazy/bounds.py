"""The limits on the size of a formula, applied to terms before anything is built from them."""

import math
from collections.abc import Sequence
from typing import Final

from kernfold import _limits as limits
from kernfold.formula import node as graph
from kernfold.formula.complex import Complex
from kernfold.formula.matrices import MATRIX_OPS
from kernfold.lazy.lowering import Value
from kernfold.lazy.terms import Term

# These need no operation.
_FREE: Final = frozenset({"cast", "transpose", "reshape", "broadcast", "permute", "real", "exactly", "select"})
_SELECTING: Final = frozenset({"slice", "gather"})
DERIVATIVES: Final = frozenset({"jacobian", "jvp", "vjp"})
_MOST_REMEMBERED: Final = 1024
# Smaller derivatives are made in no time, and their growth says little.
_FEWEST_TO_FORESEE: Final = 5000

# The numbers of terms of formulas that have passed `check_length_early`, so that a warm call counts nothing.
_passed: Final[set[int]] = set()


def _studied(term: Term, is_whole: bool) -> limits.Study:
    step, value = term.step, term.layout.value
    if not term.args:
        return id(term) if step[0] in ("array", "number") else step, 0, True
    if (name := step[0]) in _FREE:
        return None, 0, True
    if name in _SELECTING:
        return step, 0, name == "slice" and value == term.args[0].layout.value
    if name in MATRIX_OPS and is_whole and len(matrix := term.args[0].layout.value) == 2:
        return step, (matrix[0] ** 3 - matrix[0]) * (6 if name == "inv" else 1) // 2, True
    return step, limits.operations_of(math.prod(value)) if value and is_whole else 1, name not in DERIVATIVES


def check_length(formulas: Sequence[Term]) -> None:
    limits.check_size(formulas, _studied)


def check_length_early(formulas: Sequence[Term], count: int) -> None:
    """It lets through any formulas with the `count` of terms of some that passed, so `check_length` must follow."""
    if count not in _passed:
        check_length(formulas)
        if len(_passed) >= _MOST_REMEMBERED:
            _passed.clear()
        _passed.add(count)


def _nodes(value: Value) -> int:
    return len(graph.walk(filter(None, (value.re, value.im) if isinstance(value, Complex) else (value,))))


def check_growth(formula: Value, derivative: Value, order: int, last_order: int) -> None:
    """The last orders would take far the longest, so their size is foreseen.

    It is taken to grow as the power of the order that fits this step. Most formulas grow faster than that.
    """
    if (count := _nodes(derivative)) < _FEWEST_TO_FORESEE:
        return
    power = max(math.log(count / _nodes(formula)), 0) / math.log((order + 1) / order)
    if power * math.log((last_order + 1) / (order + 1)) > math.log(limits.MOST_OPERATIONS / count):
        raise ValueError(
            f"Cannot take {last_order} nested derivatives: the first {order} come to {count:,} operations, and all "
            f"would be over {limits.MOST_OPERATIONS:,} operations long. Take a lower order."
        )
