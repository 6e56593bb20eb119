"""Ready-made jobs. Each is a short client of the public interface."""

from typing import TYPE_CHECKING

__all__: list[str] = []

if TYPE_CHECKING:
    from kernfold.ops.aev import AEV as AEV
else:

    def __getattr__(name: str) -> object:
        # It is a torch module, and the other jobs need no torch.
        if name == "AEV":
            from kernfold.ops.aev import AEV

            return AEV
        raise AttributeError(f"module 'kernfold.ops' has no attribute {name!r}")
