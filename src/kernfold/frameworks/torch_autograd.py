"""torch autograd. The backward pass folds more problems through the same route, so it is differentiable too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from kernfold.formula.dtypes import index_dtype
from kernfold.frameworks.place import Place
from kernfold.frameworks.totals import total_to_shape
from kernfold.problem.gradient import gradient_passes
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.dispatch import launch_for


class Call(NamedTuple):
    place: Place
    problem: Problem
    extent: Extent
    gpu: int | None


def _gradients(call: Call, known: list[Any], cotangents: Sequence[Any], wanted: tuple[int, ...]) -> dict[int, Any]:
    """`known` holds the operands, then the results."""
    place, problem, extent, gpu = call
    has_cotangent = tuple(cotangent is not None for cotangent in cotangents)
    sources = [*known, *cotangents]
    gradients: dict[int, Any] = {}
    for step in gradient_passes(problem, wanted, has_cotangent, index_dtype(extent.cols)):
        results = place.fold(step.problem, step.extent(extent), [sources[source] for source in step.sources], gpu)
        for (slot, is_parameter), result in zip(step.targets, results, strict=True):
            point_axes = (1,) if is_parameter else ()
            kept = extent.operand_batches[slot] + point_axes + tuple(result.shape[len(extent.batch) + is_parameter :])
            share = total_to_shape(place, result, kept, problem.operands[slot].dtype, gpu).reshape(known[slot].shape)
            gradients[slot] = gradients[slot] + share if slot in gradients else share
    return gradients


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Any) -> tuple[torch.Tensor, ...]:
        place, problem, extent, gpu = ctx.call = call
        results = launch_for(problem, extent, gpu).run(operands, place)
        ctx.numbers = [None if isinstance(operand, torch.Tensor) else operand for operand in operands]
        ctx.save_for_backward(*(operands[slot] for slot in problem.array_slots), *_residuals(problem, results))
        ctx.mark_non_differentiable(
            *(result for result, kind in zip(results, problem.results, strict=True) if not kind.differentiable)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        problem = ctx.call.problem
        saved = iter(ctx.saved_tensors)
        known = [next(saved) if number is None else number for number in ctx.numbers]
        known += saved
        needed = ctx.needs_input_grad[1:]
        gradients = _gradients(ctx.call, known, cotangents, tuple(slot for slot in problem.array_slots if needed[slot]))
        # An operand that only steers comparisons has the gradient 0.
        return None, *(
            (gradients[slot] if slot in gradients else torch.zeros_like(known[slot])) if is_needed else None
            for slot, is_needed in enumerate(needed)
        )


def _residuals(problem: Problem, results: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """Only what the gradient reads is saved, so that the user may change the other results in place."""
    is_read = [name in reduction.residuals for reduction in problem.reductions for name in reduction.keep]
    return [result if read else None for result, read in zip(results, is_read, strict=True)]


def _is_transformed(tensor: torch.Tensor) -> bool:
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def is_tracked(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or _is_transformed(tensor)


def fold(place: Place, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None) -> Sequence[Any]:
    tracked = [operands[slot] for slot in problem.array_slots if is_tracked(operands[slot])]
    if any(map(_is_transformed, tracked)):
        raise NotImplementedError(
            "Lazy reductions do not support torch.func or forward-mode derivatives. Use torch.autograd.grad."
        )
    if not (tracked and torch.is_grad_enabled()):
        return launch_for(problem, extent, gpu).run(operands, place)
    results = _Fold.apply(Call(place, problem.with_residuals, extent, gpu), *operands)  # type: ignore[no-untyped-call]
    return [results[position] for position in problem.places_among_residuals]
