"""Find NVIDIA's Python bindings, and say what to install when something is missing."""

import importlib
import sys
from typing import Any


class CudaUnavailableError(RuntimeError):
    """The GPU cannot be used. The message says what is missing and how to get it."""


def install_command() -> str:
    """The pip command for the CUDA libraries, in the major version of torch's if torch is in use."""
    torch_cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
    if torch_cuda.startswith("12"):
        return "pip install 'cuda-bindings>=12.8,<13' cuda-pathfinder nvidia-cuda-nvrtc-cu12"
    return "pip install 'cuda-bindings>=13,<14' cuda-pathfinder 'nvidia-cuda-nvrtc>=13,<14'"


def load(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise CudaUnavailableError(f"The GPU needs NVIDIA's Python bindings. Run: {install_command()}") from error
