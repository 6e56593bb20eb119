"""The elementwise operators and methods of a lazy array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, overload

from kernfold.lazy import terms
from kernfold.lazy.catalogue import FUNCTIONS
from kernfold.lazy.terms import Term

Lazy = TypeVar("Lazy", bound="Elementwise")


class _Unary(Protocol):
    """A method that returns its own class."""

    @overload
    def __get__(self, instance: None, owner: type[Lazy]) -> Callable[[Lazy], Lazy]: ...
    @overload
    def __get__(self, instance: Lazy, owner: type[Lazy]) -> Callable[[], Lazy]: ...


class _Binary(Protocol):
    """A method that takes any operand and returns its own class."""

    @overload
    def __get__(self, instance: None, owner: type[Lazy]) -> Callable[[Lazy, Any], Lazy]: ...
    @overload
    def __get__(self, instance: Lazy, owner: type[Lazy]) -> Callable[[Any], Lazy]: ...


class Composite:
    """What is made of lazy arrays without being one, and so answers for arithmetic with them."""


def unwrap(operand: Any) -> Any:
    return operand._term if isinstance(operand, Elementwise) else operand


def _arithmetic(name: str, reflected: bool = False) -> _Binary:
    def method(self: Lazy, other: Any) -> Any:
        if isinstance(other, Elementwise):
            other = other._term
        elif isinstance(other, Composite):
            return NotImplemented
        return type(self)(terms.arithmetic(name, self._term, other, reflected))

    return method


def _described(method: Any, name: str) -> Any:
    manual = FUNCTIONS[name].manual
    first, *rest = manual.parameters
    operands = f"`{first}` is this array" + "".join(f", and `{each}` is `other`, which broadcasts" for each in rest)
    method.__name__, method.__doc__ = name, f"{manual.meaning}.\n\nElementwise and lazy. {operands}."
    return method


def _binary(name: str, reflected: bool = False) -> _Binary:
    build = FUNCTIONS[name].build

    def method(self: Lazy, other: Any) -> Lazy:
        return type(self)(build(unwrap(other), self._term) if reflected else build(self._term, unwrap(other)))

    described: _Binary = _described(method, name)
    return described


def _unary(name: str) -> _Unary:
    build = FUNCTIONS[name].build
    described: _Unary = _described(lambda self: type(self)(build(self._term)), name)
    return described


class Elementwise:
    """The part of `LazyArray` that acts on each value alone."""

    __slots__ = ("_term",)

    def __init__(self, term: Term) -> None:
        self._term = term

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", reflected=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __lshift__, __rlshift__ = _binary("bitwise_left_shift"), _binary("bitwise_left_shift", reflected=True)
    __rshift__, __rrshift__ = _binary("bitwise_right_shift"), _binary("bitwise_right_shift", reflected=True)
    __lt__, __gt__ = _binary("less"), _binary("greater")
    __le__, __ge__ = _binary("less_equal"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    __xor__ = __rxor__ = _binary("bitwise_xor")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")

    abs = _unary("abs")
    acos = _unary("acos")
    acosh = _unary("acosh")
    asin = _unary("asin")
    asinh = _unary("asinh")
    atan = _unary("atan")
    atanh = _unary("atanh")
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

    atan2 = _binary("atan2")
    copysign = _binary("copysign")
    floor_divide = _binary("floor_divide")
    hypot = _binary("hypot")
    logaddexp = _binary("logaddexp")
    logical_and = _binary("logical_and")
    logical_or = _binary("logical_or")
    logical_xor = _binary("logical_xor")
    maximum = _binary("maximum")
    minimum = _binary("minimum")
    nextafter = _binary("nextafter")
    pow = _binary("pow")
    remainder = _binary("remainder")
    xlogy = _binary("xlogy")

    def round(self, decimals: int = 0) -> Self:
        """The nearest number with so many decimals. Halves go to the even one."""
        return type(self)(FUNCTIONS["round"].build(self._term, decimals))

    def clip(self, min: Any = None, max: Any = None) -> Self:  # noqa: A002
        """The values, raised to `min` and then lowered to `max`. Either may be None."""
        return type(self)(FUNCTIONS["clip"].build(self._term, unwrap(min), unwrap(max)))

    clamp = clip
