"""Print a loop program as CUDA C++: a task is a block, a lane a thread. It needs no headers."""

import math
import struct
from collections.abc import Sequence
from typing import Final

from kernfold.formula.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, ITEMSIZE
from kernfold.schedule.ir import GROUP_BYTES, Do, Kernel, Loop, Ref, Statement, When, statements

# The driver's limit on parameters passed by value is 4 KiB; more go through device memory.
MOST_WORDS_BY_VALUE: Final = 512

_TYPES: Final = {
    BOOL: "bool", INT32: "int", INT64: "long long", FLOAT32: "float", FLOAT64: "double",
    "int8": "signed char", "uint8": "unsigned char", "int16": "short", "uint16": "unsigned short",
}  # fmt: skip
_EXPRESSIONS: Final = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "rem": "{0} % {1}", "neg": "-{0}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "!{0}",
    "shift_left": "{0} << {1}", "shift_right": "{0} >> {1}", "where": "{0} ? {1} : {2}",
    "any_lane": "__any_sync(0xffffffff, {0})",
    "get": "{0}", "first_lane": "{0}", "cast": "({type}){0}", "advance": "{0} + {1}",
    "task": "task", "scratch": "({type})scratch", "lane": "threadIdx.x + {attr}",
    "load": "{0}[{attr}]", "load_lanes": "{0}[threadIdx.x + {attr}]",
    "set": "{0} = {1}", "barrier": "__syncthreads()",
}  # fmt: skip
# Integer overflow wraps in dense code but is undefined in C++.
_WRAPPING: Final = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "0 - {0}"}
_BITCASTS: Final = {
    INT32: "__float_as_int",
    FLOAT32: "__int_as_float",
    INT64: "__double_as_longlong",
    FLOAT64: "__longlong_as_double",
}
_FUNCTIONS: Final = {"abs": "fabs"} | {
    name: name for name in ("fma", "sqrt", "floor", "exp2", "log", "pow", "sin", "cos")
}
# Single-precision instructions of the special function unit. Those marked ftz flush subnormal numbers.
_INSTRUCTIONS: Final = {
    "exp2": "ex2.approx.ftz.f32",
    "flushing_reciprocal": "rcp.approx.ftz.f32",
    "flushing_sqrt": "sqrt.approx.ftz.f32",
    "rough_div": "div.full.f32",
    "rough_sqrt": "sqrt.approx.f32",
    "rough_rsqrt": "rsqrt.approx.f32",
}


def _type(dtype: str) -> str:
    return f"{_TYPES[dtype[1:]]}*" if dtype.startswith("*") else _TYPES[dtype]


def _name(ref: Ref) -> str:
    if ref.name:
        return ref.name
    if ref.dtype not in FLOATS:
        # The lowest integer has no literal.
        whole = int(ref.constant)
        return f"({_TYPES[ref.dtype]})({whole}LL)" if whole >= 0 else f"({_TYPES[ref.dtype]})(~{~whole}LL)"
    if math.isfinite(ref.constant):
        return f"({ref.constant!r}{'f' if ref.dtype == FLOAT32 else ''})"
    (bits,) = struct.unpack("q", struct.pack("d", ref.constant))
    return f"({_TYPES[ref.dtype]})__longlong_as_double({bits}LL)"


def _argument(do: Do, dtype: str) -> str:
    word = f"arguments.word[{do.attr}]"
    return f"__longlong_as_double({word})" if dtype == FLOAT64 else f"({_type(dtype)}){word}"


def _expression(do: Do, dtype: str) -> str:
    op, args = do.op, [_name(arg) for arg in do.args]
    if op == "argument":
        return _argument(do, dtype)
    if op == "subroutine":
        return f"{do.attr[0]}({', '.join(args)})"
    if op == "on_all_rows":
        return f"__syncthreads_and({' & '.join(args)})"
    if op == "member":
        return f"{args[0]}.{'xyzw'[do.attr]}"
    if op in ("load_input", "gather"):
        # Free to move ahead of stores.
        return f"__ldg(({'char*' if dtype == BOOL else _type(do.args[0].dtype)}){args[0]} + {do.attr})"
    if op == "bitcast":
        return f"{_BITCASTS[dtype]}({args[0]})"
    if dtype in (INT32, INT64):
        unsigned = [f"(unsigned {_TYPES[dtype]}){arg}" for arg in args]
        if op in _WRAPPING:
            return _WRAPPING[op].format(*unsigned)
        if op == "abs":
            return f"{args[0]} < 0 ? 0 - {unsigned[0]} : {unsigned[0]}"
    if op == "call" or op in _FUNCTIONS:
        return f"{_FUNCTIONS.get(op, do.attr)}{'f' if dtype == FLOAT32 else ''}({', '.join(args)})"
    return _EXPRESSIONS[op].format(*args, type=_type(dtype), attr=do.attr)


def _operation(do: Do) -> str:
    args = [_name(arg) for arg in do.args]
    if do.result is None:
        if do.op in ("store", "store_lanes"):
            offset = do.attr if do.op == "store" else f"threadIdx.x + {do.attr}"
            return (f"if ({args[2]}) " if len(args) > 2 else "") + f"{args[0]}[{offset}] = {args[1]};"
        return _EXPRESSIONS[do.op].format(*args, attr=do.attr) + ";"
    name, dtype = do.result.name, do.result.dtype
    if do.op == "cell":
        return f"{_type(dtype)} {name};"
    if do.op == "shared":
        return f"__shared__ __align__(16) {_type(dtype[1:])} {name}[{do.attr}];"
    if do.op == "gather_group":
        group = f"{_type(dtype)}{GROUP_BYTES // ITEMSIZE[dtype]}"
        return f"{group} {name} = __ldg(({group}*)({args[0]} + {do.attr}));"
    if do.op in _INSTRUCTIONS and dtype == FLOAT32:
        places = ", ".join(f"%{place}" for place in range(len(args) + 1))
        inputs = ", ".join(f'"f"({arg})' for arg in args)
        return f'float {name}; asm("{_INSTRUCTIONS[do.op]} {places};" : "=f"({name}) : {inputs});'
    return f"{_type(dtype)} {name} = {_expression(do, dtype)};"


def _block(body: list[Statement], indent: str, lines: list[str]) -> None:
    for statement in body:
        if isinstance(statement, Do):
            lines.append(indent + _operation(statement))
            continue
        closing = "}"
        if isinstance(statement, When) and statement.is_segment:
            lines.append(f"{indent}if ({_name(statement.condition)}) [&]() __attribute__((noinline)) {{")
            closing = "}();"
        elif isinstance(statement, When):
            lines.append(f"{indent}if (__builtin_expect({_name(statement.condition)}, 0)) {{")
        else:
            lines += [f"{indent}#pragma unroll {statement.unroll}", indent + _loop_header(statement)]
        _block(statement.body, indent + "  ", lines)
        lines.append(indent + closing)


def _loop_header(loop: Loop) -> str:
    index, start, stop = loop.index.name, _name(loop.start), _name(loop.stop)
    return f"for ({_type(loop.index.dtype)} {index} = {start}; {index} < {stop}; {index} += {loop.step}) {{"


def _subroutines(kernels: Sequence[Kernel], lines: list[str]) -> None:
    calls = (do for kernel in kernels for do in statements(kernel.body) if isinstance(do, Do) and do.op == "subroutine")
    for name, build in dict(call.attr for call in calls).items():
        parameters, result, body = build()
        signature = ", ".join(f"{_type(parameter.dtype)} {parameter.name}" for parameter in parameters)
        lines.append(f"\nstatic __device__ __noinline__ {_type(result.dtype)} {name}({signature}) {{")
        _block(body, "  ", lines)
        lines += [f"  return {_name(result)};", "}"]


def print_module(kernels: Sequence[Kernel]) -> str:
    count = kernels[0].argument_count
    lines = [f"struct Arguments {{ long long word[{count}]; }};"]
    _subroutines(kernels, lines)
    for kernel in kernels:
        parameter = "const Arguments arguments" if count <= MOST_WORDS_BY_VALUE else "const Arguments& arguments"
        # Told that one block may be all there is, the compiler stops saving registers.
        bounds = f"{kernel.lanes}, 1" if kernel.wants_registers else kernel.lanes
        lines.append(f'\nextern "C" __global__ void __launch_bounds__({bounds}) {kernel.name}({parameter}) {{')
        if kernel.scratch_bytes:
            lines += [
                f"  char* scratch = (char*)arguments.word[{count - 2}] + blockIdx.x * {kernel.scratch_bytes}LL;",
                f"  for (long long task = blockIdx.x; task < arguments.word[{count - 1}]; task += gridDim.x) {{",
            ]
            _block(kernel.body, "    ", lines)
            lines.append("  }")
        else:
            lines.append("  long long task = blockIdx.x;")
            _block(kernel.body, "  ", lines)
        lines.append("}")
    return "\n".join(lines) + "\n"
