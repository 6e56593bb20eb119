"""An iteration of ours within a compiled program. It runs on XLA's buffers, as arrays of NumPy or of CuPy."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

from jax.extend.core import Primitive
from jax.interpreters import mlir

from kernfold.frameworks.jax import calls
from kernfold.frameworks.jax.buffers import Spec, host_views
from kernfold.frameworks.jax.ffi import Frame

Function = Callable[[list[Any]], Sequence[Any]]

_ITERATION: Final = Primitive("kernfold_iteration")


def iterated(function: Function, arrays: Sequence[Any], results: Sequence[Spec]) -> Sequence[Any]:
    """`function` of the arrays, without a derivative. It must hold no tracer, and call nothing of JAX."""
    found: Sequence[Any] = _ITERATION.bind(*calls.alike_in_shards(arrays), function=function, results=tuple(results))
    return found


def _run(function: Function, operands: Sequence[Spec], results: Sequence[Spec], frame: Frame) -> None:
    def call(views: Callable[[Sequence[int], Sequence[Spec]], list[Any]]) -> None:
        for view, found in zip(views(frame.results, results), function(views(frame.operands, operands)), strict=True):
            view[...] = found

    if frame.gpu is None:
        return call(host_views)
    from kernfold.frameworks import cupy

    with cupy.on_stream(frame.gpu, frame.stream):
        return call(lambda addresses, specs: [cupy.view(at, *spec) for at, spec in zip(addresses, specs, strict=True)])


def _lowered(context: Any, *values: Any, function: Function, results: Sequence[Spec]) -> list[Any]:
    operands, results = (
        [Spec(each.shape, each.dtype) for each in avals] for avals in (context.avals_in, context.avals_out)
    )
    job = partial(_run, function, operands, results)
    return calls.lowered(context, values, job, [spec.dtype for spec in (*operands, *results)])


def _lowered_for_gpu(context: Any, *values: Any, **parameters: Any) -> list[Any]:
    if not importlib.util.find_spec("cupy"):
        raise ImportError(
            "A solve on JAX arrays on a GPU needs CuPy for its dense algebra. "
            "Run: pip install cupy-cuda13x, or cupy-cuda12x if JAX uses CUDA 12."
        )
    return _lowered(context, *values, **parameters)


_ITERATION.multiple_results = True
_ITERATION.def_impl(lambda *arrays, **parameters: calls.compiled(_ITERATION, **parameters)(*arrays))
_ITERATION.def_abstract_eval(lambda *avals, function, results: calls.abstract_results(avals, results))
mlir.register_lowering(_ITERATION, _lowered, "cpu")
mlir.register_lowering(_ITERATION, _lowered_for_gpu, "cuda")
calls.set_batching_rule(
    _ITERATION, lambda arrays, axes, **more: calls.one_by_one(partial(_ITERATION.bind, **more), arrays, axes)
)
