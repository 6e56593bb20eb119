"""The atomic environment vectors of ANI potentials. Importing this registers the operators that saved modules call."""

from kernfold.ops.aev.module import AEV

__all__ = ["AEV"]
