"""torch's derivatives of `Implicit` results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _functorch

from kernfold.frameworks.implicit import Implicit
from kernfold.frameworks.torch_autograd import unwrapped
from kernfold.runtime.settings import Settings, Using, current


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(rule: Implicit, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.autocast(arrays[0].device.type, enabled=False), Using(current().for_iteration()):
            return tuple(rule.forward([unwrapped(array).detach() for array in arrays]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.rule, *arrays = inputs
        ctx.pruning = Settings(*current()[:3])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[None] * ctx.rule.unread, *arrays[ctx.rule.unread :], *output)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved, wanted = [*map(unwrapped, ctx.saved_tensors)], ctx.needs_input_grad[1:]
        arrays, results = saved[: len(wanted)], saved[len(wanted) :]
        if all(each is None for each in cotangents):
            return (None,) * (1 + len(wanted))
        with torch.autocast(results[0].device.type, enabled=False), Using(ctx.pruning):
            return None, *ctx.rule.backward(arrays, results, [*map(unwrapped, cotangents)], wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            f"kf.linalg.{ctx.rule.name} has no forward-mode derivative. Use backward, or torch.func.jacrev."
        )

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], rule: Implicit, *arrays: Any) -> tuple[tuple[Any, ...], int]:
        def entry(at: int) -> Sequence[Any]:
            chosen = [
                each if axis is None else each.select(axis, at) for each, axis in zip(arrays, axes[1:], strict=True)
            ]
            return implicit(rule, chosen)

        return tuple(torch.stack(each) for each in zip(*map(entry, range(info.batch_size)), strict=True)), 0


def implicit(rule: Implicit, arrays: Sequence[Any]) -> Sequence[Any]:
    if any(map(_functorch.is_legacy_batchedtensor, arrays)):
        raise NotImplementedError(f"kf.linalg.{rule.name} does not take batched gradients. Use torch.func.jacrev.")
    results: Sequence[Any] = _Function.apply(rule, *arrays)  # type: ignore[no-untyped-call]
    return results


def pull_back(function: Callable[..., Any], arrays: Sequence[Any], cotangent: Any) -> Sequence[Any]:
    if torch._C._are_functorch_transforms_active() or not all(array.requires_grad for array in arrays):
        result, pull, *_ = torch.func.vjp(function, *arrays)
        gradients: Sequence[Any] = pull(cotangent.to(result.dtype).broadcast_to(result.shape))
        return gradients
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views, since one array may have been computed from another, and each needs its own share alone.
        views = [array.view_as(array) for array in arrays]
        result = function(*views)
    if not result.requires_grad:
        return [None] * len(arrays)
    cotangent = cotangent.to(result.dtype).broadcast_to(result.shape)
    return torch.autograd.grad(result, views, cotangent, create_graph=is_recorded, allow_unused=True)
