"""The elementwise functions, as `kf.exp` and the like."""

from collections.abc import Callable
from typing import Any

from kernfold.lazy import terms
from kernfold.lazy.array import LazyArray, unwrapped
from kernfold.lazy.catalogue import FUNCTIONS
from kernfold.lazy.foreign import foreign_functions
from kernfold.lazy.methods import OVERRIDES
from kernfold.lazy.traced.entries import make_recordable

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matern",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "reciprocal",
    "relu",
    "remainder",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinc",
    "sinh",
    "softplus",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
    "xlogy",
]  # fmt: skip


def where(condition: Any, if_true: Any, if_false: Any) -> LazyArray:
    """`if_true` where `condition` holds, else `if_false`. The branch not taken adds nothing to a gradient.

    The three broadcast, and at least one must be a lazy array. So is the result.
    """
    return LazyArray(terms.elementwise("where", *unwrapped("where", condition, if_true, if_false)))


def clip(x: Any, min: Any = None, max: Any = None) -> LazyArray:  # noqa: A002
    """`x`, raised to `min` and then lowered to `max`. Either may be None.

    The three broadcast, and at least one must be a lazy array. So is the result.
    """
    return LazyArray(FUNCTIONS["clip"].build(*unwrapped("clip", x, min, max)))


def round(x: LazyArray, decimals: int = 0) -> LazyArray:  # noqa: A001
    """The nearest number with so many decimals. Halves go to the even one."""
    return LazyArray(FUNCTIONS["round"].build(*unwrapped("round", x), decimals))


def matern(d2: LazyArray, nu: float) -> LazyArray:
    """The Matern kernel of a squared distance, for `nu` = 0.5, 1.5 or 2.5.

    With s = sqrt(2 nu d2), it is exp(-s) times 1, 1 + s or 1 + s + s ** 2 / 3. Divide `d2` by the square of the length
    scale first. The derivatives in the points that exist at distance 0, up to order 2 nu - 1, are exact there.
    """
    return LazyArray(FUNCTIONS["matern"].build(*unwrapped("matern", d2), nu))


def _described(function: Any, name: str) -> None:
    manual = FUNCTIONS[name].manual
    is_unary = len(manual.parameters) == 1
    takes = "It takes a lazy array" if is_unary else "The operands broadcast, and at least one must be a lazy array"
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{manual.call}`: {manual.meaning}.\n\nElementwise and lazy. {takes}."


def _unary(name: str) -> Callable[[LazyArray], LazyArray]:
    build = FUNCTIONS[name].build

    def function(x: LazyArray) -> LazyArray:
        return LazyArray(build(x._term) if isinstance(x, LazyArray) else build(*unwrapped(name, x)))

    _described(function, name)
    return function


def _binary(name: str) -> Callable[[Any, Any], LazyArray]:
    build = FUNCTIONS[name].build

    def function(first: Any, second: Any, /) -> LazyArray:
        return LazyArray(build(*unwrapped(name, first, second)))

    _described(function, name)
    return function


abs = _unary("abs")  # noqa: A001
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
cos = _unary("cos")
cosh = _unary("cosh")
erf = _unary("erf")
erfc = _unary("erfc")
exp = _unary("exp")
exp2 = _unary("exp2")
expm1 = _unary("expm1")
floor = _unary("floor")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
lgamma = _unary("lgamma")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
reciprocal = _unary("reciprocal")
relu = _unary("relu")
rsqrt = _unary("rsqrt")
sigmoid = _unary("sigmoid")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinc = _unary("sinc")
sinh = _unary("sinh")
softplus = _unary("softplus")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")  # noqa: A001
remainder = _binary("remainder")
subtract = _binary("subtract")
xlogy = _binary("xlogy")

OVERRIDES.update(foreign_functions({name: globals()[name] for name in __all__}))
make_recordable(globals(), __all__)
