"""Find NVIDIA's headers for device code. Our own kernels include none."""

import importlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from kernfold.backends.cuda import nvrtc
from kernfold.backends.cuda.bindings import pip_command


class _Part(NamedTuple):
    """A set of headers: one of them, its name in cuda-pathfinder, and its wheel and folder in CUDA 12 and later."""

    header: str
    library: str
    old_wheel: str
    old_folder: str
    wheel: str
    folder: str


_PARTS: Final = (
    _Part("cuda_fp16.h", "cudart", "runtime-cu12", "cuda_runtime/include", "runtime", "include"),
    _Part("crt/mma.h", "nvcc", "nvcc-cu12", "cuda_nvcc/include", "crt", "include"),
    _Part("cuda/std/version", "cccl", "cccl-cu12", "cuda_cccl/include", "cccl", "include/cccl"),
)


def _folder(part: _Part) -> Path | None:
    """The wheels of NVRTC's own major version come first, then conda or a toolkit."""
    major = nvrtc.release()[0]
    within = part.old_folder if major == 12 else f"cu{major}/{part.folder}"
    for site in sys.path:
        if (folder := Path(site, "nvidia", within).absolute()).joinpath(part.header).is_file():
            return folder
    # Old versions of cuda-pathfinder lack the function, or the library.
    with suppress(ImportError, AttributeError, RuntimeError):
        found = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory(part.library)
        if found and Path(found, part.header).is_file():
            return Path(found)
    return None


def folders() -> dict[Path, int]:
    """Each with the time of its installation, which stands for its contents."""
    found = {folder: folder / part.header for part in _PARTS if (folder := _folder(part))}
    return {folder: max(folder.stat().st_mtime_ns, header.stat().st_mtime_ns) for folder, header in found.items()}


def install_command() -> str | None:
    """The pip command for those that are missing, if any."""
    major = nvrtc.release()[0]
    missing = [part.old_wheel if major == 12 else f"{part.wheel}=={major}.*" for part in _PARTS if not _folder(part)]
    return pip_command(*(f"nvidia-cuda-{wheel}" for wheel in missing)) if missing else None
