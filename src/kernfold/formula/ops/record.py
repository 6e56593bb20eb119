"""What is recorded of each elementwise primitive, and the helpers that its rules are written with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Final, NamedTuple, NoReturn

from kernfold.formula.dtypes import FLOAT32
from kernfold.formula.node import Node, apply, const
from kernfold.formula.ops.intervals import Rule

# A partial derivative is a product, given as its factors so that the reverse pass can move some out of the sum.
# The first may be a boolean: where it fails the derivative is absent, even if it would multiply an infinity.
Factors = Sequence[Node]
Partials = Callable[..., Sequence[Factors | None]]

Interval = tuple[float, float]
REALS: Final = (-math.inf, math.inf)
POSITIVES: Final = (0.0, math.inf)


class Takes(Enum):
    """The dtypes that a primitive computes in."""

    ANY = "any"
    NUMBERS = "numbers"
    FLOATS = "floats"  # integers and booleans are converted
    BITS = "integers or booleans"


class Argument(Enum):
    """What a primitive needs of its arguments, which a sum may compute with a few more roundings than dense code."""

    ANY = auto()
    RIGHT_SIGN = auto()  # the first must not be pushed below 0
    EXACT = auto()  # the least change could cross a step or leave the domain


class Bound(NamedTuple):
    """An error bound that varies: `ulps(result, *args)` on NumPy arrays, and the same in words."""

    words: str
    ulps: Callable[..., Any]


class Manual(NamedTuple):
    """What users are told of a function, and what its tests check."""

    call: str  # as "atan2(y, x)"
    meaning: str
    reference: str = ""  # its name in NumPy or scipy.special
    ulps: float | Bound = 0
    domain: tuple[Interval, ...] = ()  # of each argument, if not all floats
    kinks: str = ""
    aliases: str = ""  # its other names in NumPy and torch
    ulps_in_sums: float | None = None
    flushed: int = 0  # results below this many times the smallest normal number may become 0

    @property
    def name(self) -> str:
        return self.call.partition("(")[0]

    @property
    def parameters(self) -> list[str]:
        return self.call.partition("(")[2].removesuffix(")").split(", ")


class Lowering(NamedTuple):
    """What an expansion knows of its node: the attribute, and whether this is the fast form."""

    attr: Any
    fast: bool


def constant(result: Node, *args: Node) -> Sequence[None]:
    """The rule of an op that is piecewise constant."""
    return [None] * len(args)


def _missing(result: Node, *args: Node) -> NoReturn:
    raise NotImplementedError(f"The operation `{result.op}` has no derivative rule.")


@dataclass(frozen=True)
class Op:
    """`partials(result, *args)` gives one entry per argument, None where the derivative is absent.

    `expansion(lowering, *args)` writes the op on scalars, in ops that have none. For an op that has none itself,
    `cost` is roughly its instructions, for the scheduler, and `bounds` is its interval rule, without which no pair is
    skipped on its account. An op without a `manual` is not offered to users as it is.
    """

    name: str
    takes: Takes
    partials: Partials = field(default=_missing)
    manual: Manual | None = None
    cost: int = 1
    argument: Argument = Argument.ANY
    expansion: Callable[..., Node] | None = None
    bounds: Rule | None = None


def like(node: Node, value: float) -> Node:
    return const(value, node.dtype)


def where(condition: Node, if_true: Node | float, if_false: Node | float) -> Node:
    return apply("where", condition, if_true, if_false)


def below(left: Node | float, right: Node | float) -> Node:
    return apply("lt", left, right)


def is_zero(x: Node) -> Node:
    return apply("eq", x, 0)


def both(left: Node, right: Node) -> Node:
    return apply("and", left, right)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """For expansions. The lowest degree comes first."""
    result = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = apply("fma", result, x, coefficient)
    return result


def moderate_reciprocal(x: Node, how: Lowering) -> Node:
    """For expansions: `1 / x`, where neither is subnormal."""
    return apply("flushing_reciprocal", x) if how.fast and x.dtype == FLOAT32 else 1 / x
