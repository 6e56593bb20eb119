"""`pykeops.numpy.utils`: dense references, and NumPy under the names that it shares with torch here."""

from typing import Any

import numpy as np

from kernfold.keops import config
from kernfold.keops._core import references
from kernfold.keops._core.arrays import Array
from kernfold.keops._core.references import squared_distances as squared_distances
from kernfold.keops._core.tools import Tools
from kernfold.keops.numpy import Genred, KernelSolve
from kernfold.keops.numpy._arrays import ARRAYS


def differences(x: Array, y: Array) -> Array:
    """Of shape (D, M, N)."""
    return x.T[:, :, None] - y.T[:, None, :]


def np_kernel(x: Array, y: Array, s: Any, kernel: str) -> Array:
    """The "gaussian", "laplacian", "cauchy" or "inverse_multiquadric" kernel of scale `s`, of shape (M, N)."""
    return references.radial_kernel(np, x, y, s, kernel)


def log_np_kernel(x: Array, y: Array, s: Any, kernel: str) -> Array:
    """The logarithm of `np_kernel`."""
    q = squared_distances(x, y)
    logarithms = {
        "gaussian": lambda: -q / s**2,
        "laplacian": lambda: -np.sqrt(q) / s,
        "cauchy": lambda: -np.log1p(q / s**2),
        "inverse_multiquadric": lambda: -np.log1p(q / s**2) / 2,
    }
    return references.chosen(logarithms, kernel)


def grad_np_kernel(x: Array, y: Array, s: Any, kernel: str) -> Array:
    """The derivative of `np_kernel` in the squared distance."""
    q = squared_distances(x, y)
    slopes_of_logarithm = {
        "gaussian": lambda: -1 / s**2,
        "laplacian": lambda: -1 / (2 * s * np.sqrt(q)),
        "cauchy": lambda: -1 / (s**2 + q),
        "inverse_multiquadric": lambda: -0.5 / (s**2 + q),
    }
    return references.chosen(slopes_of_logarithm, kernel) * np_kernel(x, y, s, kernel)


def np_kernel_sphere(nalpha: Array, nbeta: Array, s: Any, kernel: str) -> Array:
    """A kernel between unit vectors, of shape (M, N)."""
    p = nalpha @ nbeta.T
    kernels = {
        "binet": lambda: p**2,
        "linear": lambda: p,
        "gaussian_oriented": lambda: np.exp((2 * p - 2) / s**2),
        "gaussian_unoriented": lambda: np.exp((2 * p**2 - 2) / s**2),
    }
    return references.chosen(kernels, kernel)


def chain_rules(q: Array, ax: Array, by: Array, Aa: Array, p: Array) -> Array:
    """The gradient in `ax` of `sum(q * (K @ p))`, where `Aa` is the derivative of `K` in the squared distance."""
    return (2 * differences(ax, by) * (Aa * (q @ p.T))).sum(2).T


def log_sum_exp(mat: Array, axis: int = 0) -> Array:
    return np.logaddexp.reduce(mat, axis)


def WarmUpGpu() -> None:  # noqa: N802
    """Starts the GPU, if there is one."""
    if config.gpu_available:
        Genred("x|y", ["x = Vi(1)", "y = Vj(1)"])(*np.ones((2, 10, 1), np.float32))


class numpytools(Tools):  # noqa: N801
    Genred, KernelSolve = Genred, KernelSolve
    arraytype, float_types = np.ndarray, (float, np.floating)

    copy = staticmethod(np.copy)
    exp = staticmethod(np.exp)
    log = staticmethod(np.log)
    norm = staticmethod(np.linalg.norm)
    contiguous, detect_complex = staticmethod(np.ascontiguousarray), staticmethod(np.iscomplexobj)
    view = staticmethod(np.reshape)
    tile = staticmethod(np.tile)
    numpy = staticmethod(np.asarray)
    solve, view_as_real = staticmethod(np.linalg.solve), staticmethod(ARRAYS.as_pairs)

    @staticmethod
    def view_as_complex(x: Array) -> Array:
        return x[..., ::2] + 1j * x[..., 1::2]

    @staticmethod
    def is_tensor(x: object) -> bool:
        return isinstance(x, np.ndarray)

    @staticmethod
    def permute(x: Array, *args: int) -> Array:
        return x.transpose(*args)

    @staticmethod
    def long(x: Array) -> Array:
        return x.astype(np.int64)

    @staticmethod
    def device(x: object) -> str:
        return "cpu"

    @staticmethod
    def dtypename(dtype: Any) -> str:
        return str(np.dtype(dtype).name)

    @staticmethod
    def array(x: Any, dtype: Any = None, device: object = None) -> Array:
        return np.array(x, dtype)

    @staticmethod
    def rand(m: int, n: int, dtype: Any = None) -> Array:
        return np.random.rand(m, n).astype(dtype)

    @staticmethod
    def randn(m: int, n: int, dtype: Any = None) -> Array:
        return np.random.randn(m, n).astype(dtype)

    @staticmethod
    def eye(n: int, dtype: Any = None) -> Array:
        return np.eye(n, dtype=dtype)

    @staticmethod
    def zeros(shape: Any, dtype: Any = None, device: object = None, requires_grad: object = None) -> Array:
        return np.zeros(shape, dtype)

    empty = zeros
