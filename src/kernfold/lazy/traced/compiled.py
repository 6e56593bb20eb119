"""What torch.compile must be told. It is imported only while that traces, since loading it takes seconds."""

import operator
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

from kernfold.lazy.array import LazyArray
from kernfold.lazy.traced.operator import emitted
from kernfold.lazy.traced.program import BINARY

torch.compiler.allow_in_graph(emitted)  # type: ignore[no-untyped-call]

_MIRRORED: Final = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
# For each operator, the methods of its left and of its right operand.
_METHODS: Final = {
    getattr(operator, f"__{in_place}{name}__"): (f"__{name}__", f"__r{name}__")
    for name in BINARY
    for in_place in ("", "i")
} | {getattr(operator, name): (f"__{name}__", f"__{other}__") for name, other in _MIRRORED.items()}

_own_handler: Final = BuiltinVariable._make_handler


def _handler(function: Any, kinds: Sequence[type], *more: Any) -> Any:
    """Operators on a lazy array go to its methods, as in Python. All else is left as it was.

    torch.compile has rules of its own for an object beside a tensor or a symbolic number. They swap the factors of
    `K @ b`, and fail on `K < s`.
    """
    usual = _own_handler(function, kinds, *more)  # type: ignore[arg-type]
    if len(kinds) != 2 or UserDefinedObjectVariable not in kinds or function not in _METHODS:
        return usual

    def handle(tracer: Any, args: Any, kwargs: Any) -> Any:
        for own, other, kind, method in zip(args, args[::-1], kinds, _METHODS[function], strict=True):
            if kind is UserDefinedObjectVariable and isinstance(own.value, LazyArray):
                return own.call_method(tracer, method, [other], {})
        return usual(tracer, args, kwargs)

    return handle


BuiltinVariable._make_handler = staticmethod(_handler)  # type: ignore[method-assign, assignment]
BuiltinVariable.call_function_handler_cache.clear()
