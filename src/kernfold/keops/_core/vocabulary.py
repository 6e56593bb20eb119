"""The functions that a formula string may call: the whitelist."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple

from kernfold.keops._core import sizes
from kernfold.keops._core.nodes import Node, Number, constant, symbol
from kernfold.keops._core.operations import IN_STRINGS, as_complex, as_pairs, call


class Word(NamedTuple):
    """`signature` is as for an operation, with z for a complex formula. `make` takes the arguments in that order."""

    signature: str
    make: Callable[..., Node]


def _operation(name: str, *args: Any) -> Node:
    return call(name, [arg for arg in args if isinstance(arg, Node)], tuple(a for a in args if not isinstance(a, Node)))


def _word(name: str, signature: str) -> Word:
    return Word(signature, partial(_operation, name))


def _ratio(numerator: int, denominator: int) -> Node:
    sizes.need(denominator != 0, "It divides by 0.")
    return Number(numerator / denominator)


def _zeros(dim: int) -> Node:
    return call("SumT", [constant([0])], (dim,))


def _complex_repeats(z: Node, reals: int) -> Node:
    sizes.need(not reals % 2, "The size of a complex vector counts its reals, and so is even.")
    return call("SumT", [z], (reals // 2,))


_ON_COMPLEX: Final = ("ComplexReal", "ComplexImag", "ComplexAngle", "ComplexSquareAbs", "Conj")
WORDS: Final = {
    **{name: _word(name, "z" if name in _ON_COMPLEX else op.signature) for name, op in IN_STRINGS.items()},
    **{f"Complex{name}": _word(name, "z") for name in ("Abs", "Exp", "Sum")},
    **{f"Complex{name}": _word(name, "zz") for name in ("Add", "Subtract", "Mult", "Divide")},
    "ComplexRealScal": _word("Mult", "fz"),
    "ComplexSumT": Word("zn", _complex_repeats),
    # Shared parts are always computed once.
    "Factorize": Word("ff", lambda formula, _: formula),
    "AutoFactorize": Word("f", lambda formula: formula),
    "Var": Word("nnn", symbol),
    "IntCst": Word("n", Number),
    "IntInv": Word("n", partial(_ratio, 1)),
    "RatCst": Word("nn", _ratio),
    "Zero": Word("n", _zeros),
}

_KINDS: Final = {"f": "a formula", "z": "a formula", "n": "an integer", "l": "a list of integers"}


def _taken(kind: str, value: Any) -> Any:
    """The value as an argument of that kind, or None if it is not one."""
    if kind in "fz":
        node = Number(value) if isinstance(value, int) else value
        return (as_complex if kind == "z" else as_pairs)(node) if isinstance(node, Node) else None
    if kind == "n":
        whole = value.value if isinstance(value, Number) else value
        return whole if isinstance(whole, int) else None
    return value if isinstance(value, tuple) and all(isinstance(each, int) for each in value) else None


def said(name: str, values: list[Any]) -> Node:
    """The word `name` on nodes, integers and tuples."""
    signature, make = WORDS[name]
    least = sum(kind.islower() for kind in signature)
    if not least <= len(values) <= len(signature):
        counts = f"{least} or {len(signature)}" if least < len(signature) else least
        raise ValueError(f"{name} takes {counts} argument(s), not {len(values)}.")
    args = [_taken(kind, value) for kind, value in zip(signature.lower(), values, strict=False)]
    if None in args:
        at = args.index(None)
        raise ValueError(f"Argument {at + 1} of {name} must be {_KINDS[signature[at].lower()]}.")
    return make(*args)
