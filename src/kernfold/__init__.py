"""Fold a formula over all pairs of two point sets, in linear memory, with derivatives, on CPU and GPU."""

from kernfold import linalg, pairs
from kernfold._version import __version__
from kernfold.backends.cuda.bindings import CudaUnavailableError
from kernfold.lazy import elementwise as _elementwise
from kernfold.lazy import functions as _functions
from kernfold.lazy import overrides as _overrides  # noqa: F401
from kernfold.lazy.array import LazyArray
from kernfold.lazy.elementwise import *  # noqa: F403
from kernfold.lazy.explain import explain
from kernfold.lazy.functions import *  # noqa: F403
from kernfold.runtime.cores import get_num_threads, set_num_threads

__all__ = [
    "CudaUnavailableError",
    "LazyArray",
    "__version__",
    "explain",
    "get_num_threads",
    "linalg",
    "pairs",
    "set_num_threads",
]
__all__ += _elementwise.__all__
__all__ += _functions.__all__
