"""Print a loop program as CUDA C++: a task is a block, a lane a thread. It needs no headers."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from kernfold.backends.cuda import intrinsics
from kernfold.formula.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, ITEMSIZE
from kernfold.schedule.ir import GROUP_BYTES, Do, Kernel, Loop, Ref, Statement, When, defined_in, statements

# The driver's limit on parameters passed by value is 4 KiB; more go through device memory.
MOST_WORDS_BY_VALUE: Final = 512

_NEXT_UNIT: Final = "\n\n// This part can be compiled on its own.\n"
_SEGMENTS_PER_UNIT: Final = 3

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
    "set": "{0} = {1}", "barrier": "__syncthreads()", "leave_if": "if ({0}) break",
    "arena": "arena", "part": "{0}.at[{attr}]",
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
    if op == "middle_on_rows":
        return f"{op}({', '.join(args)})"
    if op == "on_any_row":
        return _EXPRESSIONS["any_lane"].format(" | ".join(args))
    if op == "count_bits":
        return f"__popc{'ll' * (dtype == INT64)}({args[0]})"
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
    if do.op == "intrinsic":
        return f"{f'auto {do.result.name} = ' if do.result else ''}{intrinsics.name_of(do.attr)}({', '.join(args)});"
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


class _Function(NamedTuple):
    signature: str
    lines: list[str]

    def __str__(self) -> str:
        return "\n".join([f"\n{self.signature} {{", *self.lines, "}"])


def _device_function(result: str, name: str, parameters: Iterable[Ref], lines: list[str], first: str = "") -> _Function:
    listed = ", ".join(filter(None, [first, *(f"{_type(each.dtype)} {each.name}" for each in parameters)]))
    return _Function(f'extern "C" __device__ __noinline__ {result} {name}({listed})', lines)


def _read_by(statement: Statement) -> Sequence[Ref]:
    if isinstance(statement, Do):
        return statement.args
    return (statement.start, statement.stop) if isinstance(statement, Loop) else (statement.condition,)


def _segment_call(body: list[Statement], segments: list[_Function]) -> str:
    """A segment hands its results on through scratch memory, so it takes what it reads by value."""
    read = dict.fromkeys(ref for each in statements(body) for ref in _read_by(each))
    own = defined_in(body)
    name, inputs = f"segment{len(segments)}", [ref for ref in read if ref.name and ref not in own]
    lines = _block(body, "  ", segments)
    segments.append(_device_function("void", name, inputs, lines, "const Arguments& arguments, char* scratch"))
    return f"{name}({', '.join(['arguments', 'scratch', *map(_name, inputs)])});"


def _block(body: list[Statement], indent: str, segments: list[_Function]) -> list[str]:
    lines = []
    for statement in body:
        if isinstance(statement, Do):
            lines.append(indent + _operation(statement))
        elif isinstance(statement, When) and statement.is_segment:
            lines.append(indent + _segment_call(statement.body, segments))
        else:
            if isinstance(statement, When):
                test = ("__builtin_expect({}, 0)" if statement.is_rare else "{}").format(_name(statement.condition))
                lines.append(f"{indent}if ({test}) {{")
            else:
                lines += [f"{indent}#pragma unroll {statement.unroll}", indent + _loop_header(statement)]
            lines += [*_block(statement.body, indent + "  ", segments), indent + "}"]
    return lines


def _loop_header(loop: Loop) -> str:
    index, start, stop = loop.index.name, _name(loop.start), _name(loop.stop)
    return f"for ({_type(loop.index.dtype)} {index} = {start}; {index} < {stop}; {index} += {loop.step}) {{"


def _subroutines(kernels: Sequence[Kernel]) -> Iterator[_Function]:
    calls = (do for kernel in kernels for do in statements(kernel.body) if isinstance(do, Do) and do.op == "subroutine")
    for name, build in dict(call.attr for call in calls).items():
        parameters, result, body = build()
        lines = [*_block(body, "  ", []), f"  return {_name(result)};"]
        yield _device_function(_type(result.dtype), name, parameters, lines)


def _kernel(kernel: Kernel, segments: list[_Function]) -> _Function:
    count = kernel.argument_count
    parameter = "const Arguments arguments" if count <= MOST_WORDS_BY_VALUE else "const Arguments& arguments"
    # Told that one block may be all there is, the compiler stops saving registers.
    bounds = f"{kernel.lanes}, {kernel.resident}" if kernel.wants_registers else kernel.lanes
    if kernel.scratch_bytes:
        lines = [
            f"  char* scratch = (char*)arguments.word[{count - 2}] + blockIdx.x * {kernel.scratch_bytes}LL;",
            f"  for (long long task = blockIdx.x; task < arguments.word[{count - 1}]; task += gridDim.x) {{",
            *_block(kernel.body, "    ", segments),
            "  }",
        ]
    else:
        lines = ["  char* scratch = 0;", "  long long task = blockIdx.x;", *_block(kernel.body, "  ", segments)]
    return _Function(f'extern "C" __global__ void __launch_bounds__({bounds}) {kernel.name}({parameter})', lines)


def _intrinsics(kernels: Sequence[Kernel]) -> list[str]:
    steps = [each for kernel in kernels for each in statements(kernel.body) if isinstance(each, Do)]
    used = dict.fromkeys(do.attr or do.op for do in steps if do.op in ("intrinsic", "middle_on_rows"))
    arena = ["extern __shared__ __align__(16) unsigned char arena[];"] * any(each.shared_bytes for each in kernels)
    return [*arena, *[intrinsics.GROUP] * bool(used), *map(intrinsics.source_of, used)]


def print_module(kernels: Sequence[Kernel]) -> str:
    """Declarations, the kernels, and then any segments. It compiles as it is, or as its `separate_units`."""
    segments: list[_Function] = []
    subroutines, entries = list(_subroutines(kernels)), [_kernel(kernel, segments) for kernel in kernels]
    header = [f"struct Arguments {{ long long word[{kernels[0].argument_count}]; }};", *_intrinsics(kernels)]
    header += [f"{function.signature};" for function in subroutines + segments]
    groups = (segments[at : at + _SEGMENTS_PER_UNIT] for at in range(0, len(segments), _SEGMENTS_PER_UNIT))
    parts = ["\n".join(header), *("\n".join(map(str, part)) for part in (subroutines + entries, *groups))]
    return (_NEXT_UNIT if segments else "\n").join(parts) + "\n"


def separate_units(source: str) -> list[str]:
    header, *parts = source.split(_NEXT_UNIT)
    return [header + part for part in parts] or [source]
