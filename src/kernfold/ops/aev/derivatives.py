"""The derivatives of an AEV to any order, as plain functions of tensors for graphs that cannot look inside.

Order 0 is the AEV of the leaves: the coordinates, and any cell. Each other order is the pullback of the one before, and
takes its inputs followed by the cotangents of its results.
"""

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

Tensors = Sequence[torch.Tensor]

_VIEWS: Final = torch._C.DispatchKey.ADInplaceOrView


class _Token(bytearray):
    """While a tensor over this lives, order 1 finds the autograd graph of order 0, and need not search again."""

    graph: tuple[Any, Tensors]


_living: Final[weakref.WeakValueDictionary[int, _Token]] = weakref.WeakValueDictionary()


def inputs_before(order: int, leaves: int) -> int:
    """How many inputs the order before has, and so how many results this one."""
    inputs, results = leaves, 1
    for _ in range(order - 1):
        inputs, results = inputs + results, inputs
    return inputs


def _derivative(function: Callable[..., torch.Tensor], inputs: Tensors, order: int, leaves: int) -> Tensors:
    if not order:
        return [function(*inputs)]
    count = inputs_before(order, leaves)
    results = _derivative(function, inputs[:count], order - 1, leaves)
    # Only an outer order differentiates in the cotangents.
    return torch.autograd.grad(results, inputs[:count], inputs[count:], create_graph=inputs[-1].requires_grad)


def _token_of(result: torch.Tensor, leaves: Tensors) -> torch.Tensor:
    _living[number := secrets.randbits(63) | 1] = token = _Token(8)
    token.graph = torch.autograd.graph.get_gradient_edge(result), leaves
    return torch.frombuffer(token, dtype=torch.int64).fill_(number)


def derivative(
    function: Callable[..., torch.Tensor], inputs: Tensors, token: torch.Tensor | None, order: int, leaves: int
) -> list[torch.Tensor]:
    """The results, followed by a token."""
    # An operator runs below autograd and its tracking of views, which these turn on again.
    with torch.inference_mode(False), torch._C._SetExcludeDispatchKeyGuard(_VIEWS, False):
        if order == 1 and token is not None and (known := _living.get(int(token[0]))):
            found: Tensors = torch.autograd.grad(*known.graph, inputs[-1], retain_graph=True)
        else:
            # Copies, since a compiled graph reuses its memory.
            count = inputs_before(order, leaves)
            own = [each.detach().clone().requires_grad_() for each in inputs[:count]]
            found = _derivative(function, [*own, *(each.detach() for each in inputs[count:])], order, leaves)
        token = torch.zeros(1, dtype=torch.int64, device="cpu") if order else _token_of(found[0], own)
    return [*(each.detach().contiguous() for each in found), token]
