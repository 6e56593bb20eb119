"""Fold a formula over all pairs of two point sets, in linear memory, with derivatives, on CPU and GPU."""

from kernfold._version import __version__
from kernfold.backends.cuda.bindings import CudaUnavailableError
from kernfold.lazy.array import LazyArray
from kernfold.lazy.explain import explain
from kernfold.lazy.functions import abs, col_index, cols, cos, exp, log, row_index, rows, sin, sqrt, where  # noqa: A004
from kernfold.runtime.cores import get_num_threads, set_num_threads

__all__ = [
    "CudaUnavailableError",
    "LazyArray",
    "__version__",
    "abs",
    "col_index",
    "cols",
    "cos",
    "exp",
    "explain",
    "get_num_threads",
    "log",
    "row_index",
    "rows",
    "set_num_threads",
    "sin",
    "sqrt",
    "where",
]
