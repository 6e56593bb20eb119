"""Frameworks: who owns an array, how it is allocated, and how gradients reach it.

A framework is touched only once the user has imported it.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from kernfold.frameworks import numpy as numpy_framework
from kernfold.frameworks.place import ArrayInfo

_inspectors: dict[type, Callable[[Any], ArrayInfo]] = {np.ndarray: numpy_framework.inspect}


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
