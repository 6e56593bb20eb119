"""`pykeops.torch`: LazyTensor, Genred and KernelSolve on torch tensors."""

from kernfold.keops._core.deep_paths import FRAMEWORK, add_deep_paths
from kernfold.keops._core.genred import GenericGenred, GenericKernelSolve, generic
from kernfold.keops._core.tensor.reducing import ComplexGenericLazyTensor, GenericLazyTensor, variable_makers
from kernfold.keops.torch import cluster as cluster
from kernfold.keops.torch._arrays import ARRAYS
from kernfold.torch import outside_graphs

__all__ = [
    "ComplexLazyTensor",
    "Genred",
    "KernelSolve",
    "LazyTensor",
    "Pm",
    "Vi",
    "Vj",
    "generic_argkmin",
    "generic_argmin",
    "generic_logsumexp",
    "generic_sum",
]


class LazyTensor(GenericLazyTensor):
    __doc__, _arrays = GenericLazyTensor.__doc__, ARRAYS


class ComplexLazyTensor(ComplexGenericLazyTensor):
    __doc__, _arrays = ComplexGenericLazyTensor.__doc__, ARRAYS


class Genred(GenericGenred):
    __doc__, _arrays = GenericGenred.__doc__, ARRAYS


class KernelSolve(GenericKernelSolve):
    __doc__, _arrays = GenericKernelSolve.__doc__, ARRAYS


LazyTensor._classes = ComplexLazyTensor._classes = LazyTensor, ComplexLazyTensor
Var, Vi, Vj, Pm = variable_makers(LazyTensor)
generic_sum, generic_logsumexp = generic(Genred, "Sum"), generic(Genred, "LogSumExp")
generic_argmin, generic_argkmin = generic(Genred, "ArgMin"), generic(Genred, "ArgKMin")
add_deep_paths(__name__, FRAMEWORK)
outside_graphs(LazyTensor, ComplexLazyTensor, Genred, KernelSolve, Var, Vi, Vj, Pm)

# These need the classes above.
from kernfold.keops.torch import test_install as test_install  # noqa: E402
from kernfold.keops.torch import utils as utils  # noqa: E402
