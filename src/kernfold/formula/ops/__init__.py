"""The table of elementwise primitives."""

from typing import Final

from kernfold.formula.ops import basic, elementary, matern, piecewise, special
from kernfold.formula.ops.basic import fixed_power
from kernfold.formula.ops.record import Argument, Bound, Factors, Manual, Op, Takes

__all__ = ["OPS", "Argument", "Bound", "Factors", "Manual", "Op", "Takes", "fixed_power"]

OPS: Final[dict[str, Op]] = {
    op.name: op for module in (basic, piecewise, elementary, special, matern) for op in module.TABLE
}
