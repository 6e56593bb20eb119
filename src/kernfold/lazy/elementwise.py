"""The elementwise functions, as `kf.exp` and the like."""

from collections.abc import Callable
from typing import Any, Final

from kernfold.lazy import terms
from kernfold.lazy.array import OVERRIDES, LazyArray
from kernfold.lazy.operators import unwrap

__all__ = ["abs", "cos", "exp", "log", "sin", "sqrt", "where"]


def _lazy(value: Any, name: str) -> LazyArray:
    if not isinstance(value, LazyArray):
        raise TypeError(f"{name} takes a lazy array, not a {type(value).__name__}. Start with kf.rows or kf.cols.")
    return value


def where(condition: Any, if_true: Any, if_false: Any) -> LazyArray:
    """`if_true` where `condition` holds, else `if_false`. The branch not taken adds nothing to a gradient."""
    operands = (condition, if_true, if_false)
    _lazy(next((operand for operand in operands if isinstance(operand, LazyArray)), condition), "where")
    return LazyArray(terms.elementwise("where", *map(unwrap, operands)))


def _function(name: str) -> Callable[[LazyArray], LazyArray]:
    method: Callable[[LazyArray], LazyArray] = getattr(LazyArray, name)

    def function(x: LazyArray) -> LazyArray:
        return method(_lazy(x, name))

    function.__name__, function.__qualname__, function.__doc__ = name, name, method.__doc__
    return function


abs = _function("abs")  # noqa: A001
exp = _function("exp")
log = _function("log")
sqrt = _function("sqrt")
sin = _function("sin")
cos = _function("cos")

# Each operator's method, the one for swapped operands, and its names in NumPy and torch.
_OPERATORS: Final = [
    ("add", "radd", "add"),
    ("sub", "rsub", "sub subtract"),
    ("mul", "rmul", "mul multiply"),
    ("truediv", "rtruediv", "div divide true_divide truediv"),
    ("pow", "rpow", "pow power"),
    ("lt", "gt", "lt less"),
    ("le", "ge", "le less_equal"),
    ("gt", "lt", "gt greater"),
    ("ge", "le", "ge greater_equal"),
    ("eq", "eq", "eq"),
    ("ne", "ne", "ne not_equal"),
    ("and", "rand", "and bitwise_and logical_and"),
    ("or", "ror", "or bitwise_or logical_or"),
    ("xor", "rxor", "xor bitwise_xor logical_xor"),
]
_METHODS: Final = {
    "__neg__": "neg negative",
    "__pos__": "positive",
    "__invert__": "invert bitwise_not logical_not",
    "abs": "abs absolute",
} | {name: name for name in ("exp", "log", "sqrt", "sin", "cos")}


def _operator(method: str, swapped: str) -> Callable[[Any, Any], Any]:
    forward, backward = getattr(LazyArray, f"__{method}__"), getattr(LazyArray, f"__{swapped}__")
    return lambda left, right: forward(left, right) if isinstance(left, LazyArray) else backward(right, left)


OVERRIDES.update({name: _operator(*methods) for *methods, names in _OPERATORS for name in names.split()})
OVERRIDES.update({name: getattr(LazyArray, method) for method, names in _METHODS.items() for name in names.split()})
OVERRIDES.update(where=where, square=lambda x: x**2)
