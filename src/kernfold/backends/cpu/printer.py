"""Print a loop program as LLVM IR: a varying value is a vector, a uniform one a scalar."""

import struct
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from kernfold.backends.cpu import helpers
from kernfold.backends.cpu.helpers import ELEMENT, MANGLED, STORED
from kernfold.backends.cpu.target import CpuTarget
from kernfold.formula.dtypes import BOOL, FLOAT32, FLOATS, ITEMSIZE
from kernfold.schedule.ir import (
    CACHE_LINE,
    SMALL_INTEGERS,
    Do,
    Kernel,
    Loop,
    Ref,
    Statement,
    Subroutine,
    When,
    statements,
)

_FLOAT_BINARY: Final = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv",
    "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une",
}  # fmt: skip
_INTEGER_BINARY: Final = {
    "add": "add", "sub": "sub", "mul": "mul", "div": "sdiv", "rem": "srem", "and": "and", "or": "or", "xor": "xor",
    "shift_left": "shl", "shift_right": "ashr", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne",
}  # fmt: skip
# fmuladd is a fused multiply-add wherever the processor has one.
_FLOAT_INTRINSICS: Final = {"fma": "fmuladd", "abs": "fabs", "sqrt": "sqrt", "floor": "floor"}
# The arguments that stay scalar in a varying operation.
_SCALAR_ARGUMENTS: Final = {"advance": (0, 1), "load_lanes": (0,), "store_lanes": (0,)}


def _literal(ref: Ref) -> str:
    if ref.dtype == BOOL:
        return "true" if ref.constant else "false"
    if ref.dtype not in FLOATS:
        return str(ref.constant)
    value = float(np.float32(ref.constant)) if ref.dtype == FLOAT32 else ref.constant
    return "0x" + struct.pack(">d", value).hex()


def _is_varying(do: Do) -> bool:
    return do.result.varying if do.result else do.op == "store_lanes" or any(arg.varying for arg in do.args)


def _spread_values(body: list[Statement]) -> set[Ref]:
    """The uniform values that vector operations read."""
    return {
        arg
        for do in statements(body)
        if isinstance(do, Do) and _is_varying(do)
        for position, arg in enumerate(do.args)
        if arg.name and not arg.varying and position not in _SCALAR_ARGUMENTS.get(do.op, ())
    }


class _Function:
    def __init__(self, kernel: Kernel, declarations: dict[str, str]) -> None:
        self._lanes, self._declarations = kernel.lanes, declarations
        self._scratch_word = kernel.argument_count - 2
        self._spread = _spread_values(kernel.body)
        self._cells: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._loops: list[str] = []
        # Varying pointers that are another one plus a uniform offset.
        self._advanced: dict[Ref, tuple[Ref, ...]] = {}
        self._block(kernel.body)
        self.lines = self._cells + self._lines

    def _subroutine(self, name: str, routine: Subroutine) -> str:
        lines = _Function(Kernel(name, self._lanes, 0, False, 0, routine.body), self._declarations).lines
        parameters = ", ".join(self._typed(parameter, True) for parameter in routine.parameters)
        signature = f"{self._type(routine.result.dtype, True)} @{name}({parameters})"
        return helpers.subroutine(signature, [*lines, f"ret {self._typed(routine.result, True)}"])

    def _type(self, dtype: str, varying: bool) -> str:
        element = ELEMENT.get(dtype, "ptr")
        return f"<{self._lanes} x {element}>" if varying else element

    def _name(self, ref: Ref, varying: bool) -> str:
        if not ref.name:
            return f"splat ({ELEMENT[ref.dtype]} {_literal(ref)})" if varying else _literal(ref)
        return f"%{ref.name}.all" if varying and not ref.varying else f"%{ref.name}"

    def _typed(self, ref: Ref, varying: bool) -> str:
        return f"{self._type(ref.dtype, varying)} {self._name(ref, varying)}"

    def _temporary(self, expression: str) -> str:
        self._count += 1
        self._lines.append(f"%t{self._count} = {expression}")
        return f"%t{self._count}"

    def _call(self, result: str, name: str, args: Sequence[tuple[str, str]]) -> str:
        """A call of an intrinsic; each argument is its type and its value."""
        self._declarations[name] = f"declare {result} @{name}({', '.join(kind for kind, _ in args)})"
        return f"call {result} @{name}({', '.join(f'{kind} {value}' for kind, value in args)})"

    def _middle(self, values: Sequence[Ref]) -> str:
        dtype, ends = values[0].dtype, list[str]()
        kind, element, suffix = self._type(dtype, True), ELEMENT[dtype], f"v{self._lanes}{MANGLED[dtype]}"
        for end in ("min", "max"):
            held = self._name(values[0], True)
            for other in values[1:]:
                both = [(kind, held), (kind, self._name(other, True))]
                held = self._temporary(self._call(kind, f"llvm.{end}num.{suffix}", both))
            ends.append(self._temporary(self._call(element, f"llvm.vector.reduce.f{end}.{suffix}", [(kind, held)])))
        return f"fmul {element} {self._temporary(f'fadd {element} {ends[0]}, {ends[1]}')}, 0.5"

    def _define(self, ref: Ref, expression: str) -> None:
        self._lines.append(f"%{ref.name} = {expression}")
        # Spread once, where it is defined, rather than in the loops that read it.
        if ref in self._spread:
            vector = self._type(ref.dtype, True)
            first = self._temporary(f"insertelement {vector} poison, {self._typed(ref, False)}, i32 0")
            self._lines.append(
                f"%{ref.name}.all = shufflevector {vector} {first}, {vector} poison, "
                f"<{self._lanes} x i32> zeroinitializer"
            )

    def _block(self, body: list[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, When):
                self._when(statement)
            elif statement.op == "leave_if":
                self._leave_if(statement.args[0])
            elif statement.op == "prefetch":
                for address in self._lane_addresses(statement):
                    self._prefetch(address, locality=3)
            elif statement.op == "store_lanes" and len(statement.args) > 2:
                self._masked_store(statement)
            elif statement.result is None:
                self._lines.append(self._effect(statement))
            elif statement.op == "gather_group":
                addresses = list(self._lane_addresses(statement))
                self._lines += helpers.gather_group(statement.result.name, addresses, statement.result.dtype)
            elif statement.op == "cell":
                self._cells.append(f"%{statement.result.name} = alloca {self._type(*statement.result[1:3])}")
            else:
                self._define(statement.result, self._expression(statement, statement.result))

    def _loop(self, loop: Loop) -> None:
        name, kind = loop.index.name, ELEMENT[loop.index.dtype]
        start, stop = self._name(loop.start, False), self._name(loop.stop, False)
        # No pass folds constants, and a way round the loop would cost a copy of each variable.
        if loop.start.name or loop.stop.name or loop.start.constant >= loop.stop.constant:
            any_turn = self._temporary(f"icmp slt {kind} {start}, {stop}")
            self._lines.append(f"br i1 {any_turn}, label %{name}.enter, label %{name}.done")
        else:
            self._lines.append(f"br label %{name}.enter")
        self._lines += [f"{name}.enter:", f"br label %{name}.turn", f"{name}.turn:"]
        self._define(loop.index, f"phi {kind} [{start}, %{name}.enter], [%{name}.next, %{name}.step]")
        if loop.is_long:
            asked = self._temporary("load atomic i64, ptr %stop monotonic, align 8")
            stops = self._temporary(f"icmp ne i64 {asked}, 0")
            self._lines += [f"br i1 {stops}, label %end, label %{name}.on, !prof !0", f"{name}.on:"]
        self._loops.append(name)
        self._block(loop.body)
        self._loops.pop()
        self._lines += [
            f"br label %{name}.step",
            f"{name}.step:",
            f"%{name}.next = add nuw nsw {kind} %{name}, {loop.step}",
            f"%{name}.again = icmp slt {kind} %{name}.next, {stop}",
            f"br i1 %{name}.again, label %{name}.turn, label %{name}.done",
            f"{name}.done:",
        ]

    def _leave_if(self, condition: Ref) -> None:
        self._count += 1
        label = f"stay{self._count}"
        self._lines += [
            f"br {self._typed(condition, False)}, label %{self._loops[-1]}.done, label %{label}",
            f"{label}:",
        ]

    def _lane_bits(self, condition: Ref) -> str:
        return f"i{self._lanes} " + self._temporary(f"bitcast {self._typed(condition, True)} to i{self._lanes}")

    def _when(self, when: When) -> None:
        condition = self._name(when.condition, False)
        if when.condition.varying:
            condition = self._temporary(f"icmp ne {self._lane_bits(when.condition)}, 0")
        self._count += 1
        label = f"when{self._count}"
        self._lines += [f"br i1 {condition}, label %{label}, label %{label}.done, !prof !0", f"{label}:"]
        self._block(when.body)
        self._lines += [f"br label %{label}.done", f"{label}.done:"]

    def _address(self, do: Do) -> str:
        pointer = do.args[0]
        if not do.attr:
            return self._name(pointer, False)
        stored = STORED[pointer.dtype[1:]]
        return self._temporary(f"getelementptr {stored}, {self._typed(pointer, pointer.varying)}, i64 {do.attr}")

    def _lane_addresses(self, do: Do) -> Iterator[str]:
        """Uniform offsets are added last, so that accesses to one point share the work of taking its vector apart."""
        pointer, *steps = self._advanced.get(do.args[0], do.args[:1])
        for lane in range(self._lanes if pointer.varying else 1):
            address = self._name(pointer, False)
            if pointer.varying:
                address = self._temporary(f"extractelement {self._typed(pointer, True)}, i32 {lane}")
            for offset in (*(self._typed(step, False) for step in steps), f"i64 {do.attr}"):
                address = self._temporary(f"getelementptr {STORED[pointer.dtype[1:]]}, ptr {address}, {offset}")
            yield address

    def _prefetch(self, address: str, locality: int) -> None:
        for_reading = [("ptr", address), ("i32", "0"), ("i32", str(locality)), ("i32", "1")]
        self._lines.append(self._call("void", "llvm.prefetch.p0", for_reading))

    def _gather(self, do: Do) -> str:
        """Lane by lane, which is faster than the gather instructions of AMD's processors and of many of Intel's."""
        element, vector = STORED[do.args[0].dtype[1:]], "poison"
        kind = f"<{self._lanes} x {element}>"
        for lane, address in enumerate(self._lane_addresses(do)):
            loaded = self._temporary(f"load {element}, ptr {address}, align 1")
            vector = self._temporary(f"insertelement {kind} {vector}, {element} {loaded}, i32 {lane}")
        return f"bitcast {kind} {vector} to {kind}"

    def _effect(self, do: Do) -> str:
        target, value = do.args[:2]
        if do.op == "set":
            return f"store {self._typed(value, target.varying)}, ptr %{target.name}"
        if do.op == "store_lanes":
            return f"store {self._typed(value, True)}, ptr {self._address(do)}, align {ITEMSIZE[value.dtype]}"
        assert do.op == "store", do
        if not target.varying:
            return f"store {self._typed(value, False)}, ptr {self._address(do)}"
        name, self._declarations[f"scatter.{value.dtype}"] = helpers.scatter(value.dtype, self._lanes)
        pointers = f"{self._type(target.dtype, True)} {self._address(do)}"
        return f"call fastcc void @{name}({self._typed(value, True)}, {pointers}, {self._typed(do.args[2], True)})"

    def _masked_store(self, do: Do) -> None:
        _, value, mask = do.args
        stored, values = f"<{self._lanes} x {STORED[value.dtype]}>", self._name(value, True)
        if value.dtype == BOOL:
            values = self._temporary(f"zext {self._typed(value, True)} to {stored}")
        address = self._address(do)
        # The next rows go to the next line. Each column is a stream of its own, which is too many for the hardware.
        self._prefetch(self._temporary(f"getelementptr i8, ptr {address}, i64 {CACHE_LINE}"), locality=2)
        args = [(stored, values), ("ptr", address), ("i32", "1"), self._typed(mask, True).rpartition(" ")[::2]]
        # Most masks are full, and AMD's processors without AVX-512 take many times as long over a masked store.
        is_full = self._temporary(f"icmp eq {self._lane_bits(mask)}, -1")
        label = f"store{self._count}"
        self._lines += [
            f"br i1 {is_full}, label %{label}.full, label %{label}.masked",
            f"{label}.full:",
            f"store {stored} {values}, ptr {address}, align 1",
            f"br label %{label}.done",
            f"{label}.masked:",
            self._call("void", f"llvm.masked.store.v{self._lanes}{MANGLED[value.dtype]}.p0", args),
            f"br label %{label}.done",
            f"{label}.done:",
        ]

    def _load(self, do: Do, result: Ref) -> str:
        target, address = do.args[0].dtype[1:], self._address(do)
        stored = f"<{self._lanes} x {STORED[target]}>" if result.varying else STORED[target]
        if do.args[0].varying and do.op == "gather":
            loaded = self._gather(do)
        elif do.args[0].varying:
            name, self._declarations[f"gather.{target}"] = helpers.gather(target, self._lanes)
            loaded = f"call fastcc {stored} @{name}(<{self._lanes} x ptr> {address})"
        else:
            loaded = f"load {stored}, ptr {address}, align {1 if target in SMALL_INTEGERS else ITEMSIZE[target]}"
        if target == BOOL:
            return f"icmp ne {stored} {self._temporary(loaded)}, zeroinitializer"
        if target in SMALL_INTEGERS:
            extend = "zext" if target.startswith("u") else "sext"
            return f"{extend} {stored} {self._temporary(loaded)} to {self._type(result.dtype, result.varying)}"
        return loaded

    def _cast(self, source: Ref, result: Ref) -> str:
        value, kind = self._typed(source, result.varying), self._type(result.dtype, result.varying)
        from_float, to_float = source.dtype in FLOATS, result.dtype in FLOATS
        wider = ITEMSIZE[result.dtype] > ITEMSIZE[source.dtype]
        if result.dtype == BOOL:
            return f"{'fcmp une' if from_float else 'icmp ne'} {value}, zeroinitializer"
        if source.dtype == BOOL:
            return f"{'uitofp' if to_float else 'zext'} {value} to {kind}"
        if from_float and not to_float:
            # NaN and values out of range give some integer, as in C, but not LLVM's poison.
            return f"freeze {kind} {self._temporary(f'fptosi {value} to {kind}')}"
        if from_float:
            return f"{'fpext' if wider else 'fptrunc'} {value} to {kind}"
        return f"{'sitofp' if to_float else 'sext' if wider else 'trunc'} {value} to {kind}"

    def _avx512(self, do: Do, result: Ref) -> str:
        kind, mask = self._type(result.dtype, True), f"i{self._lanes}"
        suffix = "ps.512" if result.dtype == FLOAT32 else "pd.512"
        first, zero, rounding = (kind, self._name(do.args[0], True)), (kind, "zeroinitializer"), ("i32", "4")
        if do.op == "fraction":
            round_down_quietly = ("i32", "9")
            args = [first, round_down_quietly, zero, (mask, "-1"), rounding]
            return self._call(kind, f"llvm.x86.avx512.mask.reduce.{suffix}", args)
        bits = self._temporary(f"bitcast {self._typed(do.args[2], True)} to {mask}")
        args = [first, (kind, self._name(do.args[1], True)), zero, (mask, bits), rounding]
        return self._call(kind, f"llvm.x86.avx512.mask.scalef.{suffix}", args)

    def _expression(self, do: Do, result: Ref) -> str:
        op, varying = do.op, result.varying
        kind = self._type(result.dtype, varying)
        if op in ("argument", "scratch"):
            word = do.attr if op == "argument" else self._scratch_word
            return f"load {kind}, ptr {self._temporary(f'getelementptr i64, ptr %arguments, i64 {word}')}"
        if op == "task":
            return "add i64 %task, 0"
        if op == "lane":
            return f"add {kind} <{', '.join(f'i32 {do.attr + lane}' for lane in range(self._lanes))}>, zeroinitializer"
        first = do.args[0]
        if op == "lane_bits":
            return f"zext {self._lane_bits(first)} to {kind}"
        if op in ("on_any_row", "on_all_rows"):
            join, test, bits = ("or", "ne", 0) if op == "on_any_row" else ("and", "eq", -1)
            joined = self._name(first, True)
            for other in do.args[1:]:
                joined = self._temporary(f"{join} {self._typed(other, True)}, {joined}")
            return f"icmp {test} {self._lane_bits(first._replace(name=joined[1:]))}, {bits}"
        if op == "middle_on_rows":
            return self._middle(do.args)
        if op == "count_bits":
            return self._call(kind, f"llvm.ctpop.{kind}", [(kind, self._name(first, False))])
        if op == "opaque":
            return f"freeze {self._typed(first, varying)}"
        if op == "first_lane":
            return f"extractelement {self._typed(first, True)}, i32 0"
        if op == "get":
            return f"load {kind}, ptr %{first.name}"
        if op == "member":
            return f"bitcast {kind} %{first.name}.{do.attr} to {kind}"
        if op in ("load", "load_input", "load_lanes", "gather"):
            return self._load(do, result)
        if op == "advance":
            if first.varying and not do.args[1].varying:
                self._advanced[result] = do.args
            return f"getelementptr {STORED[first.dtype[1:]]}, {', '.join(self._typed(a, a.varying) for a in do.args)}"
        if op == "cast":
            return self._cast(first, result)
        if op in ("fraction", "scale_or_zero"):
            return self._avx512(do, result)
        if op == "subroutine":
            name, build = do.attr
            if name not in self._declarations:
                self._declarations[name] = self._subroutine(name, build())
            return f"call fastcc {kind} @{name}({', '.join(self._typed(arg, True) for arg in do.args)})"
        return self._arithmetic(do, result)

    def _arithmetic(self, do: Do, result: Ref) -> str:
        op, varying, first = do.op, result.varying, do.args[0]
        kind, operand = self._type(result.dtype, varying), self._typed(first, varying)
        is_float = first.dtype in FLOATS
        binary = _FLOAT_BINARY if is_float else _INTEGER_BINARY
        if op in binary:
            return f"{binary[op]} {operand}, {self._name(do.args[1], varying)}"
        if op == "where":
            return f"select {', '.join(self._typed(arg, varying) for arg in do.args)}"
        if op == "bitcast":
            return f"bitcast {operand} to {kind}"
        if op == "not":
            return f"xor {operand}, {self._name(Ref('', BOOL, constant=True), varying)}"
        if op == "neg":
            return f"fneg {operand}" if is_float else f"sub {kind} zeroinitializer, {self._name(first, varying)}"
        suffix = (f"v{self._lanes}" if varying else "") + MANGLED[result.dtype]
        args = [(kind, self._name(arg, varying)) for arg in do.args]
        if op == "abs" and not is_float:
            return self._call(kind, f"llvm.abs.{suffix}", [*args, ("i1", "false")])
        return self._call(kind, f"llvm.{do.attr if op == 'call' else _FLOAT_INTRINSICS[op]}.{suffix}", args)


def print_module(kernels: Sequence[Kernel], target: CpuTarget) -> str:
    mode = helpers.ARM_MODE if target.isa == "neon" else helpers.X86_MODE
    declarations = {"mode": mode.declarations}
    functions = [
        helpers.task_function(kernel.name, _Function(kernel, declarations).lines, target.convention, mode)
        for kernel in kernels
    ]
    footer = helpers.footer(8 * target.unit.vector_bytes)
    return "\n".join([f'target triple = "{target.code_triple}"', *functions, *declarations.values(), footer])
