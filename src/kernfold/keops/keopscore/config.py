"""`keopscore.config`, which some releases also have as `keopscore.config.config`."""

import sys
from typing import Any

from kernfold.keops import config as _own
from kernfold.keops.config import get_build_folder as get_build_folder

__path__: list[str] = []
config = sys.modules[f"{__name__}.config"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name != "use_cuda":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _own.gpu_available
