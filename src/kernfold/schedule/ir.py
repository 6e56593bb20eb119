"""The loop program: structured scalar code that runs on many lanes at once.

A lane is one element of a CPU vector or one GPU thread. A value is *varying* if lanes may hold different numbers,
else *uniform*. Loop bounds are uniform. A pointer's dtype is that of its target with `*` in front.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Protocol, TypeVar

from kernfold.formula.dtypes import BOOL, INT32, INT64, ITEMSIZE, LARGEST, as_python
from kernfold.formula.node import COMPARISONS

# Integers that exist in memory alone. Loading one gives an int32.
SMALL_INTEGERS: Final = frozenset({"int8", "uint8", "int16", "uint16"})
# The widest load of one lane.
GROUP_BYTES: Final = 16
CACHE_LINE: Final = 64

Built = TypeVar("Built")


class Ref(NamedTuple):
    """A value as printers see it. A constant has no name."""

    name: str
    dtype: str
    varying: bool = False
    constant: float = 0


@dataclass(frozen=True, slots=True)
class Do:
    """One operation, with or without a result."""

    op: str
    args: tuple[Ref, ...]
    result: Ref | None = None
    attr: Any = None


@dataclass(frozen=True, slots=True)
class Loop:
    index: Ref
    start: Ref
    stop: Ref
    step: int
    unroll: int
    body: list[Statement] = field(default_factory=list)
    is_long: bool = False  # so that at each turn a CPU task ends, if its call has been interrupted


@dataclass(frozen=True, slots=True)
class When:
    """Runs if the condition holds on any lane. The body must leave the other lanes' results unchanged."""

    condition: Ref
    body: list[Statement] = field(default_factory=list)
    is_segment: bool = False  # of a long formula, to be compiled on its own if the back end can
    is_rare: bool = True


Statement = Do | Loop | When


class Kernel(NamedTuple):
    """The code of one task. It reads `argument_count` 64-bit words.

    If it has `scratch_bytes`, the last two words are the address of that much memory for each worker, and the number
    of tasks. A worker is a CPU thread, which is given its own address, or a GPU block, which then takes many tasks.
    """

    name: str
    lanes: int
    argument_count: int
    wants_registers: bool  # rather than many resident threads
    scratch_bytes: int
    body: list[Statement]
    shared_bytes: int = 0  # of `Builder.arena`
    resident: int = 1  # the blocks that must fit a multiprocessor, if it `wants_registers`


class Program(NamedTuple):
    """Unless it prunes: the kernel `fold`, then `merge` if it leaves partial results."""

    kernels: list[Kernel]
    record_bytes: int
    # Whether even a task that leaves no partial results may write to its record.
    works_in_record: bool


class Subroutine(NamedTuple):
    """A function of varying values, which is compiled once for all its calls."""

    parameters: tuple[Ref, ...]
    result: Ref
    body: list[Statement]


class WarpgroupChains(NamedTuple):
    """An intrinsic: sums of products of 64 rows by so many `columns`, in the 16-bit type `kind`.

    It takes a pointer into the arena, then 4 words of rows for each product, whose columns lie `offsets` further on.
    """

    kind: str
    columns: int
    offsets: tuple[tuple[int, ...], ...]


def statements(body: list[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones included."""
    for statement in body:
        yield statement
        if not isinstance(statement, Do):
            yield from statements(statement.body)


def defined_in(body: list[Statement]) -> frozenset[Ref]:
    results = (s.index if isinstance(s, Loop) else s.result if isinstance(s, Do) else None for s in statements(body))
    return frozenset(result for result in results if result is not None)


class Value:
    """A value under construction; its operators append to the builder. Numbers take the other operand's dtype."""

    __slots__ = ("builder", "dtype", "ref")

    def __init__(self, builder: Builder, ref: Ref) -> None:
        self.builder, self.ref, self.dtype = builder, ref, ref.dtype

    def __add__(self, other: Value | float) -> Value:
        return self.builder.op("add", self, other)

    def __radd__(self, other: float) -> Value:
        return self + other if other else self

    def __sub__(self, other: Value | float) -> Value:
        return self.builder.op("sub", self, other)

    def __mul__(self, other: Value | float) -> Value:
        return self.builder.op("mul", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        """Integers are divided with truncation."""
        return self.builder.op("div", self, other)

    def __mod__(self, other: Value | int) -> Value:
        """Of integers, with the sign of `self`."""
        return self.builder.op("rem", self, other)

    def __neg__(self) -> Value:
        return self.builder.op("neg", self)

    def __abs__(self) -> Value:
        return self.builder.op("abs", self)

    def __lt__(self, other: Value | float) -> Value:
        return self.builder.op("lt", self, other)

    def __le__(self, other: Value | float) -> Value:
        return self.builder.op("le", self, other)

    def __gt__(self, other: Value | float) -> Value:
        return self.builder.op("lt", other, self)

    def __ge__(self, other: Value | float) -> Value:
        return self.builder.op("le", other, self)

    def equals(self, other: Value | float) -> Value:
        return self.builder.op("eq", self, other)

    def __and__(self, other: Value | int) -> Value:
        return self.builder.op("and", self, other)

    def __or__(self, other: Value | int) -> Value:
        return self.builder.op("or", self, other)

    def __xor__(self, other: Value | int) -> Value:
        return self.builder.op("xor", self, other)

    def __invert__(self) -> Value:
        return self.builder.op("not", self)

    def __lshift__(self, bits: Value | int) -> Value:
        return self.builder.op("shift_left", self, bits)

    def __rshift__(self, bits: Value | int) -> Value:
        return self.builder.op("shift_right", self, bits)

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        return self.builder.op("fma", self, factor, addend)

    def where(self, if_true: Value | float, if_false: Value | float) -> Value:
        return self.builder.op("where", self, if_true, if_false)

    def at_most(self, bound: Value | float) -> Value:
        """The smaller of the two; `self` if either is NaN."""
        return (self > bound).where(bound, self)

    def at_least(self, bound: Value | float) -> Value:
        """The larger of the two; `self` if either is NaN."""
        return (self < bound).where(bound, self)

    def cast(self, dtype: str) -> Value:
        return self if dtype == self.dtype else self.builder.define("cast", (self,), dtype)

    def bits_as(self, dtype: str) -> Value:
        return self.builder.define("bitcast", (self,), dtype)

    def count_bits(self) -> Value:
        return self.builder.define("count_bits", (self,), self.dtype)

    def first_lane(self) -> Value:
        """A varying value that is known to be the same on all lanes, as a uniform one."""
        return self.builder.define("first_lane", (self,), self.dtype, varying=False)

    def opaque(self) -> Value:
        """The same value, which LLVM will not work out anew before each loop that uses it. Only for the CPU."""
        return self.builder.define("opaque", (self,), self.dtype)

    def advance(self, elements: Value) -> Value:
        return self.builder.define("advance", (self, elements), self.dtype)

    @property
    def _loaded_dtype(self) -> str:
        return INT32 if self.dtype[1:] in SMALL_INTEGERS else self.dtype[1:]

    def load(self, offset: int = 0, never_written: bool = False) -> Value:
        return self.builder.define("load_input" if never_written else "load", (self,), self._loaded_dtype, attr=offset)

    def gather(self, offset: int = 0) -> Value:
        """`load`, from memory that is never written, in the form for an inner loop."""
        return self.builder.define("gather", (self,), self._loaded_dtype, attr=offset)

    def gather_group(self, offset: int) -> list[Value]:
        """`gather` of `GROUP_BYTES`, which must be aligned, from a varying pointer."""
        b, target = self.builder, self.dtype[1:]
        group = b.define("gather_group", (self,), target, attr=offset)
        return [b.define("member", (group,), target, attr=at) for at in range(GROUP_BYTES // ITEMSIZE[target])]

    def store(self, offset: int, value: Value, mask: Value | None = None) -> None:
        self.builder.perform("store", self, value, *([] if mask is None else [mask]), attr=offset)

    def load_lanes(self, offset: int) -> Value:
        """Consecutive elements, one for each lane, from a uniform pointer."""
        return self.builder.define("load_lanes", (self,), self.dtype[1:], attr=offset, varying=True)

    def store_lanes(self, offset: int, value: Value, mask: Value | None = None) -> None:
        self.builder.perform("store_lanes", self, value, *([] if mask is None else [mask]), attr=offset)


class Variable(Protocol):
    def get(self) -> Value: ...

    def set(self, value: Value) -> None: ...


# Makes a varying variable from its first value.
NewCell = Callable[[Value], Variable]


class Cell:
    """A variable in a register."""

    def __init__(self, initial: Value, varying: bool = True) -> None:
        self._cell = initial.builder.define("cell", (), initial.dtype, varying=varying)
        self.set(initial)

    def get(self) -> Value:
        return self._cell.builder.define("get", (self._cell,), self._cell.dtype)

    def set(self, value: Value) -> None:
        self._cell.builder.perform("set", self._cell, value)


# Operations that a back end writes out in terms of simpler ones.
Library = Mapping[str, Callable[..., Value]]


class Builder:
    """The operations named in `outlined` become calls of subroutines."""

    def __init__(self, library: Library, outlined: Container[str] = ()) -> None:
        self._outlined = outlined
        self.body: list[Statement] = []
        self._block = self.body
        self._library = library
        self._count = 0
        self._built: dict[Hashable, Any] = {}

    def _fresh(self, dtype: str, varying: bool) -> Ref:
        self._count += 1
        return Ref(f"v{self._count}", dtype, varying)

    def const(self, value: float, dtype: str) -> Value:
        return Value(self, Ref("", dtype, False, as_python(value, dtype)))

    def define(
        self, op: str, args: tuple[Value, ...], dtype: str, attr: Any = None, varying: bool | None = None
    ) -> Value:
        refs = tuple([arg.ref for arg in args])
        result = self._fresh(dtype, any(ref.varying for ref in refs) if varying is None else varying)
        self._block.append(Do(op, refs, result, attr))
        return Value(self, result)

    def perform(self, op: str, *args: Value, attr: Any = None) -> None:
        self._block.append(Do(op, tuple(arg.ref for arg in args), None, attr))

    def op(self, name: str, *operands: Value | float) -> Value:
        dtype = next(operand.dtype for operand in operands[name == "where" :] if isinstance(operand, Value))
        args = tuple([value if isinstance(value, Value) else self.const(value, dtype) for value in operands])
        if name in self._outlined:
            result = self.subroutine(
                f"{name}_{dtype}", lambda *inner: inner[0].builder.op(name, *inner), args, self._library
            )
            return result if any(arg.ref.varying for arg in args) else result.first_lane()
        if name in self._library:
            return self._library[name](*args)
        return self.define(name, args, BOOL if name in COMPARISONS else dtype)

    def subroutine(self, name: str, function: Callable[..., Value], args: tuple[Value, ...], library: Library) -> Value:
        """A call of `function`, whose result has the dtype of its first argument. Its body is built with `library`."""

        def build() -> Subroutine:
            inner = Builder(library)
            parameters = [inner.parameter(arg.dtype) for arg in args]
            result = function(*parameters)
            return Subroutine(tuple(parameter.ref for parameter in parameters), result.ref, inner.body)

        return self.define("subroutine", args, args[0].dtype, attr=(name, build), varying=True)

    def call(self, function: str, *args: Value) -> Value:
        """An LLVM intrinsic or a CUDA maths function, named without its type, whose arguments are of its own dtype."""
        return self.define("call", args, args[0].dtype, attr=function)

    def once(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """What `build` gave for `key` earlier in this block, or else what it gives now."""
        key = (id(self._block), key)
        if key not in self._built:
            self._built[key] = build()
        built: Built = self._built[key]
        return built

    def parameter(self, dtype: str) -> Value:
        """One of a subroutine."""
        return Value(self, self._fresh(dtype, True))

    def argument(self, word: int, dtype: str = INT64) -> Value:
        """Word `word` of the arguments, as an int64, a float64 or a pointer."""
        return self.define("argument", (), dtype, attr=word)

    def task(self) -> Value:
        return self.define("task", (), INT64)

    def scratch(self, dtype: str) -> Value:
        """A pointer to the worker's own memory."""
        return self.define("scratch", (), f"*{dtype}")

    def lane(self) -> Value:
        return self.define("lane", (), INT32, attr=0, varying=True)

    def shared(self, dtype: str, count: int) -> Value:
        """A pointer to memory that all lanes of a task see, once they have passed a `barrier`."""
        return self.define("shared", (), f"*{dtype}", attr=count)

    def arena(self) -> Value:
        """A pointer to as many bytes of such memory as the kernel asks for at its launch."""
        return self.define("arena", (), "*uint8")

    def intrinsic(self, name: str | WarpgroupChains, dtype: str, *args: Value) -> Value:
        """A call of one of `backends.cuda.intrinsics`."""
        return self.define("intrinsic", args, dtype, attr=name, varying=True)

    def intrinsic_group(self, name: str | WarpgroupChains, dtype: str, count: int, *args: Value) -> list[Value]:
        """A call of one that has several results."""
        group = self.intrinsic(name, dtype, *args)
        return [self.define("part", (group,), dtype, attr=at) for at in range(count)]

    def on_all_rows(self, condition: Value) -> Value:
        """Whether `condition` holds for the whole task. It is a barrier too."""
        return self.define("on_all_rows", (condition,), BOOL, varying=False)

    def middle_on_rows(self, value: Value) -> Value:
        """Halfway between the lowest and the highest float in the whole task, NaN aside. It is a barrier too."""
        return self.define("middle_on_rows", (value,), value.dtype, varying=False)

    def on_any_row(self, condition: Value) -> Value:
        """Whether `condition` holds anywhere in the task, which on a GPU must be one warp."""
        return self.define("on_any_row", (condition,), BOOL, varying=False) if condition.ref.varying else condition

    def leave_if(self, condition: Value) -> None:
        """End the innermost loop, on a uniform condition."""
        self.perform("leave_if", condition)

    def barrier(self) -> None:
        self.perform("barrier")

    @contextmanager
    def _inside(self, statement: Loop | When) -> Iterator[None]:
        outer, self._block = self._block, statement.body
        outer.append(statement)
        yield
        self._block = outer

    def loop(
        self, start: Value | int, stop: Value | int, step: int = 1, unroll: int = 1, is_long: bool = False
    ) -> Iterator[Value]:
        """Yields the index once; what the `for` statement's body builds becomes the loop's body."""
        dtype = next((bound.dtype for bound in (start, stop) if isinstance(bound, Value)), INT32)
        first, end = (bound if isinstance(bound, Value) else self.const(bound, dtype) for bound in (start, stop))
        index = self._fresh(dtype, False)
        with self._inside(Loop(index, first.ref, end.ref, step, unroll, is_long=is_long)):
            yield Value(self, index)

    def forever(self) -> Iterator[Value]:
        """A loop that `leave_if` must end."""
        return self.loop(0, int(LARGEST[INT32]), is_long=True)

    @contextmanager
    def when(self, condition: Value, is_segment: bool = False, is_rare: bool = True) -> Iterator[None]:
        with self._inside(When(condition.ref, is_segment=is_segment, is_rare=is_rare)):
            yield
