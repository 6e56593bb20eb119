"""The instruction set that CPU kernels are compiled for."""

import os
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

    def __str__(self) -> str:
        return f"{self.processor}, {self.isa}"


@cache
def host_target() -> CpuTarget:
    """This processor, held back to the instruction set that `KERNFOLD_CPU_ISA` names, if any."""
    triple, processor = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = llvm.FeatureMap()
    if triple.startswith("x86_64"):
        available = [isa for isa, (needs, _) in _X86.items() if all(features.get(need) for need in needs)]
    else:
        available = ["neon"] if triple.startswith(("aarch64", "arm64")) else []
    if not available:
        raise RuntimeError(f"CPU kernels need x86-64 with SSE4.2, or 64-bit Arm. This is {processor} ({triple}).")
    isa = os.environ.get("KERNFOLD_CPU_ISA") or available[0]
    if isa not in available:
        raise ValueError(f"KERNFOLD_CPU_ISA is {isa!r}, but this processor runs {', '.join(available)}. Choose one.")
    if isa != available[0]:
        return CpuTarget(triple, _X86[isa][1], "", isa)
    return CpuTarget(triple, processor, features.flatten(), isa)
