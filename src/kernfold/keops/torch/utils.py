"""`pykeops.torch.utils`: dense references, and torch under the names that it shares with NumPy here."""

from typing import Any

import torch
from torch import Tensor

from kernfold.keops._core import references
from kernfold.keops._core.references import squared_distances as squared_distances
from kernfold.keops._core.tools import Tools
from kernfold.keops.torch import Genred, KernelSolve
from kernfold.keops.torch._arrays import ARRAYS


def is_on_device(x: Tensor) -> bool:
    return x.is_cuda


def torch_kernel(x: Tensor, y: Tensor, s: Any, kernel: str) -> Any:
    """The "gaussian", "laplacian", "cauchy" or "inverse_multiquadric" kernel of scale `s`, of shape (M, N)."""
    return references.radial_kernel(torch, x, y, s, kernel)


def _dtype(dtype: Any) -> Any:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


class torchtools(Tools):  # noqa: N801
    Genred, KernelSolve = Genred, KernelSolve
    arraytype, float_types = Tensor, (float,)

    copy = staticmethod(torch.clone)
    exp = staticmethod(torch.exp)
    log = staticmethod(torch.log)
    norm = staticmethod(torch.norm)
    is_tensor, detect_complex = staticmethod(torch.is_tensor), staticmethod(torch.is_complex)
    contiguous, long = staticmethod(Tensor.contiguous), staticmethod(Tensor.long)
    view = staticmethod(Tensor.view)
    permute = staticmethod(Tensor.permute)
    tile = staticmethod(Tensor.repeat)
    solve, view_as_real = staticmethod(torch.linalg.solve), staticmethod(ARRAYS.as_pairs)

    @staticmethod
    def view_as_complex(x: Tensor) -> Tensor:
        return torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))

    @staticmethod
    def numpy(x: Tensor) -> Any:
        return x.numpy(force=True)

    @staticmethod
    def device(x: object) -> torch.device | None:
        return x.device if isinstance(x, Tensor) else None

    @staticmethod
    def dtypename(dtype: torch.dtype) -> str:
        return str(dtype).removeprefix("torch.")

    @staticmethod
    def array(x: Any, dtype: Any = None, device: Any = None) -> Tensor:
        return torch.as_tensor(x, dtype=_dtype(dtype), device=device)

    @staticmethod
    def rand(m: int, n: int, dtype: Any = None, device: Any = None) -> Tensor:
        return torch.rand(m, n, dtype=_dtype(dtype), device=device)

    @staticmethod
    def randn(m: int, n: int, dtype: Any = None, device: Any = None) -> Tensor:
        return torch.randn(m, n, dtype=_dtype(dtype), device=device)

    @staticmethod
    def eye(n: int, dtype: Any = None, device: Any = None) -> Tensor:
        return torch.eye(n, dtype=_dtype(dtype), device=device)

    @staticmethod
    def zeros(shape: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
        return torch.zeros(shape, dtype=_dtype(dtype), device=device, requires_grad=requires_grad)

    empty = zeros
