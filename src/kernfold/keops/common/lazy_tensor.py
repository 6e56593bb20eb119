"""`pykeops.common.lazy_tensor`: the base classes."""

from kernfold.keops._core.tensor.reducing import ComplexGenericLazyTensor, GenericLazyTensor

__all__ = ["ComplexGenericLazyTensor", "GenericLazyTensor"]
