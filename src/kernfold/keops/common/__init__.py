"""`pykeops.common`."""

from kernfold.keops.common import gpu_utils, lazy_tensor, utils

__all__ = ["gpu_utils", "lazy_tensor", "utils"]
