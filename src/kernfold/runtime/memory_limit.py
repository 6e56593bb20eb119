"""How much of a GPU's memory a call on host arrays may take."""

import operator
import os

_chosen: int | None = None


def get_gpu_memory_limit() -> int | None:
    """The bytes that `set_gpu_memory_limit` or `KERNFOLD_GPU_MEMORY_LIMIT` has set, if any."""
    if _chosen is not None or not (setting := os.environ.get("KERNFOLD_GPU_MEMORY_LIMIT", "").strip()):
        return _chosen
    if not setting.isdecimal() or not int(setting):
        raise ValueError(f"KERNFOLD_GPU_MEMORY_LIMIT is {setting!r}. Set it to a whole number of bytes, or unset it.")
    return int(setting)


def set_gpu_memory_limit(size: int | None) -> None:
    """A call that sends host arrays through a GPU takes at most `size` bytes there. None goes back to the default.

    Larger arrays go through in pieces. By default those do that exceed half of the card's memory, or what is free.
    """
    global _chosen  # noqa: PLW0603
    if size is not None and (size := operator.index(size)) < 1:
        raise ValueError(f"Cannot limit a call to {size} bytes. Pass 1 or more, or None for the default.")
    _chosen = size
