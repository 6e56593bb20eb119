"""Frameworks: who owns an array, how it is allocated, and how gradients reach it.

A framework is touched only once the user has imported it.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Final

import numpy as np

from kernfold.frameworks import numpy as numpy_framework
from kernfold.frameworks.place import ArrayInfo, Place

_inspectors: dict[type, Callable[[Any], ArrayInfo]] = {np.ndarray: numpy_framework.inspect}
_SYMBOLIC: Final = {"SymInt": int, "SymFloat": float}


def inspect(value: Any) -> ArrayInfo | None:
    """The place, shape and dtype of an array, or None for anything else."""
    inspector = _inspectors.get(type(value))
    if inspector is None:
        if isinstance(value, np.ndarray):
            inspector = numpy_framework.inspect
        elif "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ())):
            from kernfold.frameworks import torch as torch_framework

            inspector = torch_framework.inspect
        else:
            return None
        _inspectors[type(value)] = inspector
    return inspector(value)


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
    return not str(getattr(value, "layout", "")).startswith("torch.sparse")
