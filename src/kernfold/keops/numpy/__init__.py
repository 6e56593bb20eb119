"""`pykeops.numpy`: LazyTensor, Genred and KernelSolve on NumPy arrays."""

from collections.abc import Sequence

from kernfold.keops._core.deep_paths import FRAMEWORK, add_deep_paths
from kernfold.keops._core.genred import GenericGenred, GenericKernelSolve, generic
from kernfold.keops._core.tensor.reducing import ComplexGenericLazyTensor, GenericLazyTensor, variable_makers
from kernfold.keops.numpy import cluster as cluster
from kernfold.keops.numpy._arrays import ARRAYS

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

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        varinvalias: str,
        axis: int = 0,
        dtype: object = None,
        opt_arg: object = None,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: object = None,
        use_fast_math: bool = True,
    ) -> None:
        super().__init__(formula, aliases, varinvalias, axis, dtype_acc, use_double_acc, sum_scheme, dtype=dtype)


LazyTensor._classes = ComplexLazyTensor._classes = LazyTensor, ComplexLazyTensor
Var, Vi, Vj, Pm = variable_makers(LazyTensor)
generic_sum, generic_logsumexp = generic(Genred, "Sum"), generic(Genred, "LogSumExp")
generic_argmin, generic_argkmin = generic(Genred, "ArgMin"), generic(Genred, "ArgKMin")
add_deep_paths(__name__, FRAMEWORK)

# These need the classes above.
from kernfold.keops.numpy import test_install as test_install  # noqa: E402
from kernfold.keops.numpy import utils as utils  # noqa: E402
