"""The interface of pykeops 2.3, on kernfold's kernels. This module stands for `pykeops` itself.

Import from it as from pykeops, call `install()` to have `import pykeops` lead here, or run a program with
`python -m kernfold.keops`.
"""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import kernfold as kf
from kernfold.keops import config
from kernfold.keops._core.switch import install
from kernfold.keops.config import get_build_folder, numpy_found, torch_found

__all__ = [
    "check_health",
    "clean_pykeops",
    "config",
    "default_device_id",
    "get_build_folder",
    "install",
    "numpy_found",
    "set_build_folder",
    "set_verbose",
    "show_cuda_status",
    "test_numpy_bindings",
    "test_torch_bindings",
    "torch_found",
    "verbose",
]

# That of the interface, which clients check.
__version__ = "2.3"

verbose = "0" not in (os.environ.get("PYKEOPS_VERBOSE"), os.environ.get("KEOPS_VERBOSE"))
default_device_id = 0
show_cuda_status: bool


def set_verbose(val: bool) -> None:
    """With a true `val`, prints a line about each argument that is ignored."""
    global verbose  # noqa: PLW0603
    verbose = bool(val)


def set_build_folder(path: str | os.PathLike[str] | None = None) -> None:
    """Keeps compiled kernels in `path`. None restores the default, which may be within KEOPS_CACHE_FOLDER."""
    shared = os.environ.get("KEOPS_CACHE_FOLDER")
    if path is None and shared and not os.environ.get("KERNFOLD_CACHE_DIR"):
        path = Path(shared, "kernfold")
    kf.set_cache_dir(path)


def clean_pykeops(recompile_jit_binaries: bool = True) -> None:
    """Deletes the compiled kernels, as `kf.clear_cache` does. Its argument has no effect."""
    kf.clear_cache()


def check_health() -> None:
    """Prints what `kernfold doctor` finds."""
    command = [sys.executable, "-m", "kernfold", "doctor"]
    environment = {**os.environ, "KERNFOLD_CACHE_DIR": get_build_folder()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    print(done.stdout + done.stderr, end="")


def test_numpy_bindings() -> None:
    """Runs a small reduction on NumPy arrays, and says so if it is right."""
    importlib.import_module(f"{__name__}.numpy").test_install.test_numpy_bindings()


def test_torch_bindings() -> None:
    """Runs a small reduction on torch tensors, and says so if it is right."""
    importlib.import_module(f"{__name__}.torch").test_install.test_torch_bindings()


if os.environ.get("KEOPS_CACHE_FOLDER") and not os.environ.get("KERNFOLD_CACHE_DIR"):
    set_build_folder()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "show_cuda_status":
            return config.gpu_available
        if name in ("common", "numpy") or (name == "torch" and torch_found):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
