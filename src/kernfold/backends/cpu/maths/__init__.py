"""Maths functions written in the loop program, so that they run on whole vectors."""

from functools import partial

from kernfold.backends.cpu.maths import circular, division, exponential, logarithm, special
from kernfold.backends.cpu.maths.circular import Angle, half_turns, of_angle
from kernfold.backends.cpu.maths.common import on_vectors, sqrt
from kernfold.backends.portable import PORTABLE
from kernfold.schedule.ir import Library, Value


def library(isa: str, lanes: int) -> Library:
    radians = partial(circular.radians, has_fma=isa != "sse")
    return {
        **PORTABLE,
        "any_lane": lambda condition: condition,  # a branch on a vector asks just that
        "capped": lambda x, bound: (x < bound).where(x, bound),
        "floored": lambda x, bound: (x > bound).where(x, bound),
        "rough_div": Value.__truediv__,
        "moderate_div": Value.__truediv__,
        "flushing_reciprocal": lambda x: x.builder.op("div", 1, x),
        "rough_sqrt": sqrt,
        "flushing_sqrt": sqrt,
        "rough_rsqrt": lambda x: x.builder.op("div", 1, sqrt(x)),
        "fmod": on_vectors(division.fmod),
        "truncated_quotient": on_vectors(division.quotient),
        "exp2": on_vectors(partial(exponential.exp2_avx512, lanes=lanes)) if isa == "avx512" else exponential.exp2,
        "precise_exp": exponential.precise_exp,
        "expm1": exponential.expm1,
        "sinh": exponential.sinh,
        "cosh": exponential.cosh,
        "tanh": exponential.tanh,
        "log": logarithm.log,
        "log2": logarithm.log2,
        "log10": logarithm.log10,
        "log1p": logarithm.log1p,
        "pow": logarithm.power,
        "asinh": logarithm.asinh,
        "acosh": logarithm.acosh,
        "atanh": logarithm.atanh,
        "sin": of_angle(radians, Angle.sin),
        "cos": of_angle(radians, Angle.cos),
        "tan": of_angle(radians, Angle.tan),
        "sinpi": of_angle(half_turns, Angle.sin),
        "cospi": of_angle(half_turns, Angle.cos),
        "asin": circular.asin,
        "acos": circular.acos,
        "atan": circular.atan,
        "atan2": circular.atan2,
        "hypot": circular.hypot,
        "erf": special.erf,
        "erfc": special.erfc,
        "lgamma": on_vectors(special.lgamma),
    }
