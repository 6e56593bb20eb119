"""`pykeops.torch.test_install`."""

from kernfold.keops._core.references import check_bindings
from kernfold.keops.torch import Genred
from kernfold.keops.torch._arrays import ARRAYS


def test_torch_bindings() -> None:
    """Runs a small reduction, and says so if it is right."""
    check_bindings(Genred, ARRAYS, "torch")
