"""The instruction set that CPU kernels are compiled for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Final

import llvmlite.binding as llvm

from kernfold.schedule.plan import VectorUnit

_VECTOR_BYTES: Final = {"avx512": 64, "avx2": 32, "sse": 16, "neon": 16}
# Best first: the features that each needs, and the generic processor that has just those.
_X86: Final = {
    "avx512": (("avx512f", "avx512dq", "avx512bw", "avx512vl"), "x86-64-v4"),
    "avx2": (("avx2", "fma", "bmi2"), "x86-64-v3"),
    "sse": (("sse4.2",), "x86-64-v2"),
}


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    processor: str
    features: str
    isa: str

    @property
    def unit(self) -> VectorUnit:
        return VectorUnit(_VECTOR_BYTES[self.isa])

    @property
    def code_triple(self) -> str:
        """Windows runs the code of Linux, which needs nothing from outside.

        Its own would call `__chkstk`, and LLVM's loader ends the process if that lies over 2 GB away.
        """
        return self.triple.partition("-")[0] + "-unknown-linux-gnu" if "-windows" in self.triple else self.triple

    @property
    def convention(self) -> str:
        """That in which the platform's C calls a function, as LLVM names it."""
        return "win64cc" if self.triple.startswith("x86_64") and "-windows" in self.triple else "ccc"

    def __str__(self) -> str:
        return f"{self.processor}, {self.isa}"


def target_for(triple: str, processor: str, features: Mapping[str, bool], isa: str | None = None) -> CpuTarget:
    """For a machine as LLVM describes it, with its best instruction set or else `isa`."""
    if triple.startswith("x86_64"):
        available = [isa for isa, (needs, _) in _X86.items() if all(features.get(need) for need in needs)]
    else:
        available = ["neon"] if triple.startswith(("aarch64", "arm64")) else []
    if not available:
        raise RuntimeError(f"CPU kernels need x86-64 with SSE4.2, or 64-bit Arm. This is {processor} ({triple}).")
    isa = isa or available[0]
    if isa not in available:
        raise ValueError(f"KERNFOLD_CPU_ISA is {isa!r}, but this processor runs {', '.join(available)}. Choose one.")
    if isa != available[0]:
        return CpuTarget(triple, _X86[isa][1], "", isa)
    flags = [f"{'+' if present else '-'}{name}" for name, present in sorted(features.items())]
    if isa == "neon":
        # A processor's name can imply SVE where the system has it turned off. Windows and macOS own x18.
        flags += ["-sve", "+reserve-x18"]
    return CpuTarget(triple, processor, ",".join(flags), isa)


@cache
def host_target() -> CpuTarget:
    """This processor, held back to the instruction set that `KERNFOLD_CPU_ISA` names, if any."""
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = {}
    return target_for(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, os.environ.get("KERNFOLD_CPU_ISA"))
