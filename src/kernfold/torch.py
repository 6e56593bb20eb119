"""Formulas as torch modules. Importing this also lets a process run saved modules that hold a formula or an AEV."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

from kernfold.frameworks.dynamo import hand_over, methods_never_traced, never_traced
from kernfold.lazy.traced import storage
from kernfold.lazy.traced.entries import ACTIVITY
from kernfold.lazy.traced.recorder import Recorded, Step
from kernfold.ops import aev as _aev  # noqa: F401

__all__ = ["FrozenFormula", "freeze", "outside_graphs"]


class FrozenFormula(torch.fx.GraphModule):
    """The module that `freeze` returns. It takes the tensors that the frozen function took, and gives its results."""

    def __init__(self, owner: torch.nn.Module, graph: torch.fx.Graph) -> None:
        # TorchScript reads the source of this method, and would warn about that of the base class.
        super().__init__(owner, graph, "FrozenFormula")


def _parameters(function: Callable[..., Any]) -> list[str]:
    """Those without a default."""
    found = inspect.signature(function).parameters.values()
    required = [each for each in found if each.default is each.empty and each.kind is not each.VAR_KEYWORD]
    if not required or any(each.kind in (each.VAR_POSITIONAL, each.KEYWORD_ONLY) for each in required):
        raise TypeError("freeze takes a function with one named parameter for each tensor, as in `def conv(x, y, b)`.")
    return [each.name for each in required]


def _recorded(function: Callable[..., Any], count: int) -> tuple[Step, bool]:
    """The step that gives all results, and whether there is just one."""
    inputs = [Step("input", (), {}) for _ in range(count)]
    for position, step in enumerate(inputs):
        step.args = ({"tensor": position},)
    token = ACTIVITY.set("freezing")
    try:
        with torch.enable_grad():
            outcome = function(*map(Recorded, inputs))
    finally:
        ACTIVITY.reset(token)
    is_one = not isinstance(outcome, list | tuple)
    results = [outcome] if is_one else outcome
    if not results or not all(isinstance(each, Recorded) for each in results):
        raise TypeError("A frozen function must return one or several results of its inputs: a tensor or a flat tuple.")
    return Step("together", results, {}), is_one


def freeze(function: Callable[..., Any]) -> FrozenFormula:
    """A module that does what `function` does, and that `torch.jit.script` accepts.

    `function` takes tensors, builds and reduces lazy arrays, and returns a tensor or a tuple of them. It is called
    once, on stand-ins that have the methods of a lazy array, and the module then serves any shapes, dtypes and device.
    Other tensors that it reads become parameters or buffers of the module.
    """
    names = _parameters(function)
    last, is_one = _recorded(function, len(names))
    tensors: list[Any] = [None] * len(names)
    text = storage.written(last.program(), tensors, [])

    owner, graph = torch.nn.Module(), torch.fx.Graph()
    nodes = [graph.placeholder(name, torch.Tensor) for name in names]
    for position, tensor in enumerate(tensors[len(names) :]):
        if tensor.grad_fn is not None:
            raise ValueError(
                "A frozen function reads a tensor that was computed from a parameter, and would keep that one value. "
                "Pass it as an input, or take kf.asarray of the parameter before computing with it."
            )
        register = owner.register_parameter if isinstance(tensor, torch.nn.Parameter) else owner.register_buffer
        register(f"held_{position}", tensor)
        nodes.append(graph.get_attr(f"held_{position}"))
    results = graph.call_function(torch.ops.kernfold.replay, (text, nodes, []))
    each = tuple(graph.call_function(operator.getitem, (results, at)) for at in range(len(last.args)))
    graph.output(each[0] if is_one else each)
    return FrozenFormula(owner, graph)


def outside_graphs(*targets: Any) -> None:
    """Make torch.compile run these functions, and the methods of these classes, eagerly. It loads no compiler."""
    for target in targets:
        if isinstance(target, type):
            methods_never_traced(target)
        else:
            never_traced(target)
    hand_over()
