"""Frameworks: who owns an array, how it is allocated, and how gradients reach it.

A framework is touched only once the user has imported it.
"""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Final

import numpy as np

from kernfold.frameworks import numpy as numpy_framework
from kernfold.frameworks.place import ArrayInfo, Place
from kernfold.runtime.settings import current

_inspectors: dict[type, Callable[[Any], ArrayInfo]] = {np.ndarray: numpy_framework.inspect}
# A library, its class of arrays, and our module for them.
_KINDS: Final = (
    ("numpy", "ndarray", "numpy"),
    ("torch", "Tensor", "torch"),
    ("jax", "Array", "jax.place"),
    ("kernfold.frameworks.jax.place", "Blank", "jax.place"),
    ("cupy", "ndarray", "cupy"),
)
_SYMBOLIC: Final = {"SymInt": int, "SymFloat": float}


def _module_for(value: Any) -> str | None:
    for library, kind, module in _KINDS:
        if isinstance(value, getattr(sys.modules.get(library), kind, ())):
            return module
    return None


def inspect(value: Any) -> ArrayInfo | None:
    """The place, shape and dtype of an array, or None for anything else."""
    inspector = _inspectors.get(type(value))
    if inspector is None:
        if (module := _module_for(value)) is None:
            return None
        inspector = _inspectors[type(value)] = importlib.import_module(f"{__name__}.{module}").inspect
    return inspector(value)


@contextmanager
def announced(scope: AbstractContextManager[None]) -> Iterator[None]:
    """A block of settings, of which JAX is told: it would otherwise keep what it traced under others."""
    with scope, ExitStack() as stack:
        if "jax" in sys.modules:
            from kernfold.frameworks.jax.place import SETTINGS

            stack.enter_context(SETTINGS(current()[:3]))
        yield


def symbolic_kind(value: Any) -> type | None:
    """`int` or `float`, for a number whose value torch leaves open while it traces."""
    kind = type(value)
    return _SYMBOLIC.get(kind.__name__) if kind.__module__ == "torch" else None


def tracing_place(values: Iterable[Any]) -> Place | None:
    """The place of an array among `values` that is only being traced, or else torch's while torch traces."""
    for value in values:
        if _is_strided(value) and (info := inspect(value)) and info[0].is_traced(value):
            return info[0]
    torch_framework = sys.modules.get("kernfold.frameworks.torch")
    found: Place | None = torch_framework.tracing_place() if torch_framework else None
    return found


def _is_strided(value: Any) -> bool:
    torch, layout = sys.modules.get("torch"), getattr(value, "layout", None)
    return torch is None or not isinstance(layout, torch.layout) or layout is torch.strided
