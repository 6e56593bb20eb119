"""`pykeops.numpy.test_install`."""

from kernfold.keops._core.references import check_bindings
from kernfold.keops.numpy import Genred
from kernfold.keops.numpy._arrays import ARRAYS


def test_numpy_bindings() -> None:
    """Runs a small reduction, and says so if it is right."""
    check_bindings(Genred, ARRAYS, "numpy")
