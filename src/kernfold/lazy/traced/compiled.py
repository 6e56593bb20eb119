"""What torch.compile must be told. It is imported only while that traces, since loading it takes seconds."""

import operator
from typing import Any

import torch
from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP, BuiltinVariable

from kernfold.lazy.array import LazyArray
from kernfold.lazy.traced.operator import emitted

torch.compiler.allow_in_graph(emitted)  # type: ignore[no-untyped-call]

# It traces `thing @ tensor` as a method of the tensor, but lacks the reflected one, and so would swap the factors.
for _product in (operator.matmul, operator.imatmul):
    BUILTIN_TO_TENSOR_RFN_MAP.setdefault(_product, torch.Tensor.__rmatmul__)


def _product_without_tensors(_: Any, tracer: Any, left: Any, right: Any) -> Any:
    """`@` is the one operator that it does not look up on objects. None leaves it to refuse those of others."""
    for own, other, method in ((left, right, "__matmul__"), (right, left, "__rmatmul__")):
        if isinstance(getattr(own, "value", None), LazyArray):
            return own.call_method(tracer, method, [other], {})
    return None


for _name in ("call_matmul", "call_imatmul"):
    if not hasattr(BuiltinVariable, _name):
        setattr(BuiltinVariable, _name, _product_without_tensors)
