"""The elementwise operators and methods of a lazy array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, overload

from kernfold.lazy import terms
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


def unwrap(operand: Any) -> Any:
    return operand._term if isinstance(operand, Elementwise) else operand


def _arithmetic(name: str, reflected: bool = False) -> _Binary:
    return lambda self, other: type(self)(terms.arithmetic(name, self._term, unwrap(other), reflected))


def _binary(name: str, reflected: bool = False) -> _Binary:
    def method(self: Lazy, other: Any) -> Lazy:
        operands = (unwrap(other), self._term) if reflected else (self._term, unwrap(other))
        return type(self)(terms.elementwise(name, *operands))

    return method


def _unary(name: str, doc: str) -> _Unary:
    def method(self: Lazy) -> Lazy:
        return type(self)(terms.unary(name, self._term))

    method.__name__, method.__doc__ = name, doc
    return method


class Elementwise:
    """The part of `LazyArray` that acts on each value alone."""

    __slots__ = ("_term",)

    def __init__(self, term: Term) -> None:
        self._term = term

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", reflected=True)
    __le__, __ge__ = _binary("le"), _binary("le", reflected=True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __rpow__ = _binary("pow", reflected=True)
    __neg__ = _unary("neg", "The negative.")
    __abs__ = abs = _unary("abs", "The absolute value.")
    exp = _unary("exp", "The exponential. A subnormal result may become 0.")
    log = _unary("log", "The natural logarithm.")
    sqrt = _unary("sqrt", "The square root. Its derivative at exactly 0 is taken as 0.")
    sin = _unary("sin", "The sine.")
    cos = _unary("cos", "The cosine.")

    def __pos__(self) -> Self:
        return self

    def __invert__(self) -> Self:
        return type(self)(terms.elementwise("not", self._term))

    def __pow__(self, exponent: Any) -> Self:
        return type(self)(terms.power(self._term, unwrap(exponent)))
