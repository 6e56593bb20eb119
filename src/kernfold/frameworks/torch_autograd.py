"""torch's derivatives and transforms. Each rule folds more problems through the same route, so they nest freely."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from kernfold.formula.dtypes import FLOATS
from kernfold.frameworks.folds import Fold
from kernfold.frameworks.place import Place
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.settings import Using, current
from kernfold.sparse.source import Pairs

# `is_grads_batched` and `vectorize=True` use an older vmap than torch.func, which knows no custom rules.
_is_batched_the_old_way = _functorch.is_legacy_batchedtensor
_OLD_VMAP_LEVELS = range(1, 64)


def _remember(ctx: Any, call: Fold, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> list[Any]:
    """Set up `ctx`, and return the tensors that derivatives read."""
    problem, ctx.call = call.problem, call
    ctx.numbers = [None if isinstance(operand, torch.Tensor) else operand for operand in operands]
    if fixed := [result for result, kind in zip(results, problem.results, strict=True) if not kind.differentiable]:
        ctx.mark_non_differentiable(*fixed)
    ctx.set_materialize_grads(False)
    read = [operands[slot] for slot in problem.array_slots]
    read += [result if is_read else None for result, is_read in zip(results, problem.is_residual, strict=True)]
    ctx.save_for_backward(*read)
    return read


def _recall(ctx: Any) -> list[Any]:
    """The operands, then the results."""
    saved = iter(ctx.saved_tensors)
    return [*[next(saved) if number is None else number for number in ctx.numbers], *saved]


def _gradients(ctx: Any, sources: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
    """`sources` holds the operands, the results, then their cotangents."""
    with Using(pruning := ctx.call.pruning):
        gradients = _passes_back(ctx, sources)
    # The orders go when the saved tensors do.
    if pruning.memo.orders and not torch._C._autograd._get_current_graph_task_keep_graph():
        pruning.memo.orders.clear()
    return gradients


def _passes_back(ctx: Any, sources: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
    call, needed = ctx.call, ctx.needs_input_grad[1:]
    found = call.gradients(sources, tuple([slot for slot in call.problem.array_slots if needed[slot]]))
    # An operand that only steers comparisons has the gradient 0. Autograd converts those of narrow operands.
    return None, *(
        (found[slot] if slot in found else torch.zeros_like(sources[slot])) if is_needed else None
        for slot, is_needed in enumerate(needed)
    )


class _Function(torch.autograd.Function):
    """For plain autograd. A call costs a fraction of one of `_TransformedFunction`."""

    @staticmethod
    def forward(ctx: Any, call: Fold, *operands: Any) -> tuple[torch.Tensor, ...]:
        results = call.run(operands)
        _remember(ctx, call, operands, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return _gradients(ctx, [*_recall(ctx), *cotangents])


def unwrapped(value: Any) -> Any:
    """Without the wrappers of transforms that have returned, as `vjp` has when its function is called."""
    while isinstance(value, torch.Tensor) and (inner := _functorch.unwrap_if_dead(value)) is not value:
        value = inner
    return value


def _converted(tangent: torch.Tensor | None, operand: Any) -> torch.Tensor | None:
    """torch lets a tangent have another dtype than its primal."""
    if tangent is None or (tangent.dtype, tangent.device) == (operand.dtype, operand.device):
        return tangent
    with forward_ad._set_fwd_grad_enabled(True):
        return tangent.to(operand.device, operand.dtype)


class _TransformedFunction(torch.autograd.Function):
    """For forward mode and torch.func."""

    @staticmethod
    def forward(call: Fold, *operands: Any) -> tuple[torch.Tensor, ...]:
        return tuple(call.run([*map(unwrapped, operands)]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.save_for_forward(*_remember(ctx, inputs[0], inputs[1:], output))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return _gradients(ctx, [*map(unwrapped, (*_recall(ctx), *cotangents))])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # torch turns forward mode off here, so an outer one would take any ordinary operation for a constant.
        # Hence every tangent comes straight out of one fold.
        call, known = ctx.call, _recall(ctx)
        problem, count = call.problem, len(tangents)
        found = call.tangents(known[:count], [*map(_converted, tangents, known)], known[count:])
        for position, result in enumerate(problem.results):
            if position not in found and result.differentiable and result.dtype in FLOATS:
                found[position] = call.place.empty(call.extent.shape_of(result), result.dtype).zero_()
        return tuple(map(found.get, range(len(problem.results))))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: Fold, *operands: Any) -> tuple[tuple[Any, ...], int]:
        moved = [each if axis is None else each.movedim(axis, 0) for each, axis in zip(operands, axes[1:], strict=True)]
        return tuple(call.mapped(info.batch_size, moved, [axis is not None for axis in axes[1:]])), 0


def _old_batch_axis_first(value: Any, level: int) -> torch.Tensor | None:
    """None if `value` is not batched at `level`. torch then broadcasts it to the length that it is told."""
    if not (isinstance(value, torch.Tensor) and _is_batched_the_old_way(value)):
        return None
    first, second = (torch._remove_batch_dim(value, level, length, 0) for length in (1, 2))
    return first if first.shape == second.shape else None


def _fold_old_batch(call: Fold, operands: Sequence[Any]) -> Sequence[Any]:
    for level in _OLD_VMAP_LEVELS:
        exposed = [_old_batch_axis_first(operand, level) for operand in operands]
        if lengths := [len(each) for each in exposed if each is not None]:
            moved = [operand if each is None else each for operand, each in zip(operands, exposed, strict=True)]
            results = call.mapped(lengths[0], moved, [each is not None for each in exposed])
            return [torch._add_batch_dim(result, 0, level) for result in results]
    raise NotImplementedError("Cannot find the batch axis of batched gradients. Use torch.func.jacrev or vmap instead.")


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def is_tracked(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or _functorch.is_functorch_wrapped_tensor(tensor) or _has_tangent(tensor)


def without_transforms(tensor: torch.Tensor, mapped_too: bool = False) -> torch.Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor) and not mapped_too:
            raise ValueError("vmap cannot map over what a pair set is built from. Build one set, with batch labels.")
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def fold(
    place: Place, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None, pairs: Pairs | None
) -> Sequence[Any]:
    if torch._C._is_tracing():
        raise NotImplementedError(
            "A lazy array was built outside the function that is being traced. Build it within, from tensors."
        )
    arrays = [operands[slot] for slot in problem.array_slots]
    if any(map(_is_batched_the_old_way, arrays)):
        return _fold_old_batch(Fold(place, problem, extent, gpu, pairs, current()), operands)
    function: Any = _Function
    if torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0 and any(map(_has_tangent, arrays))
    ):
        function = _TransformedFunction
    elif not (torch.is_grad_enabled() and any([array.requires_grad for array in arrays])):  # noqa: C419
        return place.run(problem, extent, operands, gpu, pairs)
    with Using(pruning := current().for_derivatives()):
        results = function.apply(Fold(place, problem.with_residuals, extent, gpu, pairs, pruning), *operands)
    returned = [results[position] for position in problem.places_among_residuals]
    for position in problem.values_read_back:
        # The user may change it in place.
        returned[position] = returned[position].clone()
    return returned
