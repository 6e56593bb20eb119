"""Compile CUDA C++ to a cubin. This needs no GPU."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Final

from kernfold.backends.cuda.bindings import CudaUnavailableError, install_command, load

# Products are fused where the loop program says so and nowhere else, so every kernel rounds a formula alike.
OPTIONS: Final = ("--fmad=false", "--std=c++17")


@cache
def _nvrtc() -> Any:
    nvrtc = load("nvrtc")
    try:
        nvrtc.nvrtcVersion()
    except Exception as error:  # its type differs between versions of the bindings
        raise CudaUnavailableError(f"NVIDIA's run-time compiler was not found. Run: {install_command()}") from error
    return nvrtc


def _checked(outcome: Sequence[Any]) -> Any:
    if outcome[0]:
        raise RuntimeError(f"NVRTC failed: {outcome[0].name}")
    return outcome[1] if len(outcome) > 1 else None


def release() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def version() -> str:
    return "NVRTC {}.{}".format(*release())


def compile_cubin(source: str, architecture: int, options: Sequence[str] = OPTIONS) -> bytes:
    """`architecture` is the compute capability, such as 90."""
    nvrtc = _nvrtc()
    supported = _checked(nvrtc.nvrtcGetSupportedArchs())
    if architecture not in supported:
        extra = "cuda12" if architecture < min(supported) else "cuda13"
        raise CudaUnavailableError(
            f"{version()} cannot compile for this GPU (sm_{architecture}). "
            f"Install kernfold with its {extra} extra, in an environment without other CUDA packages."
        )
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernfold.cu", 0, [], []))
    try:
        # Only a target for that very chip has these instructions.
        target = f"sm_{architecture}{'a' * ('wgmma.' in source)}"
        flags = [flag.encode() for flag in (f"--gpu-architecture={target}", *options)]
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile a kernel:\n{log.decode(errors='replace')[:4000]}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_unit(source: str, architecture: int) -> bytes:
    """A cubin for the driver to link. In one piece, a long program takes NVRTC quadratic time and one thread."""
    return compile_cubin(source, architecture, (*OPTIONS, "--relocatable-device-code=true"))
