"""Solves, eigenpairs and log-determinants of matrices that are never stored."""

from kernfold.lazy.linear import Operator
from kernfold.lazy.traced.entries import make_recordable as _make_recordable
from kernfold.linalg.determinant import LogdetInfo, logdet
from kernfold.linalg.eigen import eigsh
from kernfold.linalg.least_squares import lstsq
from kernfold.linalg.matrices import block, diag, from_function, low_rank
from kernfold.linalg.outcome import ConvergenceError, Info, Progress
from kernfold.linalg.preconditioners import Preconditioner
from kernfold.linalg.solvers import preconditioner, solve

__all__ = [
    "ConvergenceError",
    "Info",
    "LogdetInfo",
    "Operator",
    "Preconditioner",
    "Progress",
    "block",
    "diag",
    "eigsh",
    "from_function",
    "logdet",
    "low_rank",
    "lstsq",
    "preconditioner",
    "solve",
]
_make_recordable(globals(), [name for name in __all__ if name.islower()], "linalg.")
