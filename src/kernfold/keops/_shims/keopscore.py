"""Found first by a child of `python -m kernfold.keops`. It puts kernfold's keopscore in its own place."""

from kernfold.keops._core.switch import replace_shim

replace_shim(__name__)
