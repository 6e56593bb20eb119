"""`pykeops.config`. `gpu_available` is found out when first read. Set it to False to keep host arrays on the CPU."""

import importlib.util
import os
from typing import Any

import kernfold as kf

numpy_found = True
torch_found = importlib.util.find_spec("torch") is not None
gpu_available: bool


def get_build_folder() -> str:
    """The folder in which compiled kernels are kept."""
    return str(kf.get_cache_dir())


def __getattr__(name: str) -> Any:
    if name != "gpu_available":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, kf.gpu_count() > 0)


def _forget_the_gpu() -> None:
    # A forked child cannot use the GPU that its parent started.
    if globals().get("gpu_available"):
        del globals()["gpu_available"]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_gpu)
