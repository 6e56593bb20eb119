"""`pykeops.common.utils`."""

import importlib
from typing import Any


def axis2cat(axis: int) -> int:
    """The category of the result of a reduction along `axis`, and the reverse."""
    if axis not in (0, 1):
        raise ValueError(f"An axis, like the category of a result, is 0 or 1, not {axis!r}.")
    return 1 - axis


cat2axis = axis2cat


def get_tools(lang: str) -> Any:
    """The `numpytools` or the `torchtools`."""
    if lang not in ("numpy", "torch", "pytorch"):
        raise ValueError(f"Unknown framework {lang!r}. Choose 'numpy' or 'torch'.")
    name = lang.removeprefix("py")
    return getattr(importlib.import_module(f"kernfold.keops.{name}.utils"), f"{name}tools")()
