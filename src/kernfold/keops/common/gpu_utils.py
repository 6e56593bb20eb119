"""`pykeops.common.gpu_utils`."""

from kernfold import gpu_count as get_gpu_number

__all__ = ["get_gpu_number"]
