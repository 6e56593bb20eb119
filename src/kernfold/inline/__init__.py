"""Hand-written CUDA kernels, compiled in the process and launched on torch or CuPy arrays."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kernfold.inline._errors import CompileError
from kernfold.inline._kernel import Kernel
from kernfold.inline._module import KernelFamily, Module
from kernfold.inline._source import Source

__all__ = ["CompileError", "Kernel", "KernelFamily", "Module", "cuda", "torch_op"]


def cuda(
    source: str | os.PathLike[str],
    *,
    arch: str | None = None,
    defines: Mapping[str, object] | None = None,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    options: Iterable[str] = (),
    templates: Iterable[str] = (),
) -> Module:
    """Compile CUDA C++, given as text or as a `Path`. Each `__global__` function is an attribute of the result.

    It is compiled for the current GPU, or for an `arch` such as "sm_90", which needs no GPU. `defines` maps macros to
    their values, `include_dirs` are searched for headers, and `options` are NVRTC's. `templates` are instances such as
    "add<float>" to compile now; others are compiled when they are asked for. Faulty code raises `CompileError`.
    """
    return Module(Source.of(source, defines or {}, include_dirs, options, templates), arch)


def torch_op(
    name: str,
    launch: Callable[..., Any] | None = None,
    *,
    backward: Callable[..., Any] | None = None,
    mutates: Iterable[str] = (),
    fake: Callable[..., Any] | None = None,
) -> Any:
    """Register `launch` as the torch operator `name`, such as "mylib::add", and return that. Without it, a decorator.

    `launch` has type annotations, allocates its results and launches kernels. `mutates` names the parameters that it
    writes to. Tracers learn the results' shapes from `fake`, or else by running `launch` with its kernels left out.

    `backward` takes the gradient of the result, then by name any parameters of `launch`, or `result`. It returns a
    gradient, or None, for each parameter that is a tensor or a list of them.
    """
    from kernfold.inline._operator import operator_for

    def register(function: Callable[..., Any]) -> Any:
        return operator_for(name, function, backward, mutates, fake)

    return register if launch is None else register(launch)
