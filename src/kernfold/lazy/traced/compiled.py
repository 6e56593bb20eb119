"""Imported only while torch.compile traces, since loading its compiler takes seconds."""

import operator

import torch
from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP

from kernfold.lazy.traced.operator import emitted

torch.compiler.allow_in_graph(emitted)  # type: ignore[no-untyped-call]

# It traces `thing @ tensor` as a method of the tensor, but lacks the reflected one, and so would swap the factors.
for _product in (operator.matmul, operator.imatmul):
    BUILTIN_TO_TENSOR_RFN_MAP.setdefault(_product, torch.Tensor.__rmatmul__)
