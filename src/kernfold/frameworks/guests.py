"""Arrays of libraries that have no place of their own here. They are read as those of one that has."""

import importlib
import sys
from typing import Any, Final

import numpy as np

# DLPack's numbers for memory that the host can read, and for that on a CUDA GPU.
_ON_HOST: Final = (1, 3)
_ON_GPU: Final = (2, 13)


def _on_gpu(value: Any) -> Any:
    for name in sorted(("cupy", "torch"), key=lambda name: name not in sys.modules):
        try:
            library = importlib.import_module(name)
        except ImportError:
            continue
        return library.from_dlpack(value)
    raise TypeError(f"A {type(value).__name__} on a GPU is read through CuPy or torch. Install one of them.")


def guest_array(value: Any) -> Any | None:
    """A DLPack array, without a copy, or the values of a data frame or series. None for anything else."""
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        kind = int(value.__dlpack_device__()[0])
        if kind not in (*_ON_HOST, *_ON_GPU):
            raise ValueError(f"Cannot compute on this {type(value).__name__}. Move it to the CPU or to a CUDA device.")
        return np.from_dlpack(value) if kind in _ON_HOST else _on_gpu(value)
    if not hasattr(value, "to_numpy"):
        return None
    array = value.to_numpy()
    if array.dtype != object:
        return array
    # pandas gives objects for nullable numbers, and for numbers beside booleans.
    dtypes = value.dtypes.items() if array.ndim == 2 and hasattr(value, "columns") else [("", value.dtype)]
    if others := [f"{name} ({dtype})".strip() for name, dtype in dtypes if getattr(dtype, "kind", "O") not in "biuf"]:
        raise TypeError(f"Cannot compute with the columns {', '.join(others)}. Select those that hold numbers.")
    return value.astype("float64").to_numpy()
