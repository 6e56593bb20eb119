"""The operators that stand for an AEV in torch's graphs.

Saved modules name `kernfold::aev`, so its schema must stay as it is. Run on values, it is the eager code. Traced
without them, it becomes `kernfold::aev_derivative`, which hides the lengths that depend on neighbours. torch.compile
keeps calls of that in its cache on disk, so with another schema it needs another name.
"""

from collections.abc import Sequence
from typing import Any, Final

import torch

from kernfold.ops.aev.derivatives import Tensors, derivative, inputs_before
from kernfold.ops.aev.vectors import Constants, environment_vectors

_CONSTANTS: Final = "int num_species, float[] numbers, float[] radial_shifts, float[] angular_shifts, float[] angles"
# An internal key of torch.func, without which it would not see the rules of an autograd function.
_TRANSFORMS: Final = "FuncTorchDynamicLayerFrontMode"
_LIBRARY: Final[Any] = torch.library.Library("kernfold", "FRAGMENT")  # type: ignore[no-untyped-call]


def as_constants(num_species: int, numbers: Sequence[float], *shifts: Sequence[float]) -> Constants:
    """From the arguments of an operator, which may come from a file."""
    if len(numbers) != 5 or num_species < 1 or not all(shifts):
        raise ValueError("An AEV needs 5 numbers, and at least one species, shift of each kind and angle.")
    return Constants(num_species, *numbers, *map(tuple, shifts))  # type: ignore[arg-type]


def _check(species: Any, coordinates: Any) -> None:
    if not (isinstance(species, torch.Tensor) and isinstance(coordinates, torch.Tensor)):
        raise TypeError(f"An AEV takes tensors, not {type(species).__name__} and {type(coordinates).__name__}.")
    if species.ndim not in (1, 2) or coordinates.shape != (*species.shape, 3):
        raise ValueError(
            "species must have the shape (molecules, atoms) and coordinates (molecules, atoms, 3), "
            f"not {tuple(species.shape)} and {tuple(coordinates.shape)}."
        )
    if not coordinates.is_floating_point():
        raise TypeError(f"coordinates must hold floats, not {coordinates.dtype}.")


def as_cell(cell: Any, coordinates: torch.Tensor) -> torch.Tensor:
    """A tensor that can have a gradient."""
    if isinstance(cell, torch.Tensor) and cell.is_floating_point():
        return cell
    return torch.as_tensor(cell, dtype=coordinates.dtype, device=coordinates.device)


def aev(species: Any, coordinates: Any, cell: Any, pbc: Any, *spelled: Any) -> torch.Tensor:
    _check(species, coordinates)
    if not (torch._C._len_torch_dispatch_stack() or coordinates.is_meta):
        return environment_vectors(as_constants(*spelled), species, coordinates, cell, pbc)
    inputs = [coordinates] if cell is None else [coordinates, as_cell(cell, coordinates)]
    pbc = None if pbc is None else torch.as_tensor(pbc)
    found: torch.Tensor = torch.ops.kernfold.aev_derivative(inputs, 0, len(inputs), species, pbc, None, *spelled)[0]
    return found


def _run(inputs: Tensors, order: int, leaves: int, species: Any, pbc: Any, token: Any, *spelled: Any) -> list[Any]:
    def function(coordinates: torch.Tensor, cell: torch.Tensor | None = None) -> torch.Tensor:
        return environment_vectors(as_constants(*spelled), species, coordinates, cell, pbc)

    return derivative(function, inputs, token, order, leaves)


def _empty(inputs: Tensors, order: int, leaves: int, species: Any, pbc: Any, token: Any, *spelled: Any) -> list[Any]:
    found = [each.new_empty(each.shape) for each in inputs[: inputs_before(order, leaves)]]
    if not order:
        found = [inputs[0].new_empty((*species.shape, sum(as_constants(*spelled).widths)))]
    return [*found, torch.empty(1, dtype=torch.int64, device="cpu")]


class _Call:
    """The arguments that are no tensors. Not a tuple, which torch.func would take apart."""

    def __init__(self, order: int, leaves: int, spelled: Sequence[Any]) -> None:
        self.order, self.leaves, self.spelled = order, leaves, spelled

    def raised(self, by: int, *tensors: Any) -> tuple[Any, ...]:
        """The results of a higher order, and its token."""
        call = _Call(self.order + by, self.leaves, self.spelled)
        return tuple(_Derivative.apply(call, *tensors))  # type: ignore[no-untyped-call]


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, token: Any, species: Any, pbc: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            operator = torch.ops.kernfold.aev_derivative
            return tuple(operator(inputs, call.order, call.leaves, species, pbc, token, *call.spelled))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.call, ctx.results = inputs[0], [(each.shape, each.dtype, each.device) for each in output[:-1]]
        ctx.mark_non_differentiable(output[-1])
        ctx.save_for_backward(output[-1], *inputs[2:])
        ctx.save_for_forward(output[-1], *inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[Any, ...]:
        return None, None, None, None, *ctx.call.raised(1, *ctx.saved_tensors, *cotangents[:-1])[:-1]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        """The transpose of the pullback, which is linear in its cotangents."""
        zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.results]
        return *ctx.call.raised(2, *ctx.saved_tensors, *zeros, *tangents[4:])[-1 - len(zeros) : -1], None

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: _Call, *tensors: Any) -> tuple[tuple[Any, ...], int]:
        def entry(at: int) -> tuple[Any, ...]:
            both = zip(tensors, axes[1:], strict=True)
            return call.raised(0, *(each if axis is None else each.select(axis, at) for each, axis in both))

        return tuple(map(torch.stack, zip(*map(entry, range(info.batch_size)), strict=True))), 0


def _differentiated(inputs: Any, order: int, leaves: int, species: Any, pbc: Any, token: Any, *spelled: Any) -> Any:
    return list(_Call(order, leaves, spelled).raised(0, token, species, pbc, *inputs))


_LIBRARY.define(
    f"aev(Tensor species, Tensor coordinates, Tensor? cell, Tensor? pbc, {_CONSTANTS}) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_LIBRARY.define(
    "aev_derivative(Tensor[] inputs, int order, int leaves, Tensor species, Tensor? pbc, Tensor? token, "
    f"{_CONSTANTS}) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_LIBRARY.impl("aev", aev, "CompositeImplicitAutograd")
_LIBRARY.impl("aev", aev, _TRANSFORMS)
_LIBRARY.impl("aev_derivative", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("aev_derivative", _differentiated, "Autograd")
_LIBRARY.impl("aev_derivative", _differentiated, _TRANSFORMS)
torch.library.register_fake("kernfold::aev_derivative", _empty, lib=_LIBRARY)
