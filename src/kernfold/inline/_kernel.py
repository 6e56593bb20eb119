"""One kernel, and its launches."""

import ctypes
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, Final, NamedTuple

from kernfold.backends.cuda import driver
from kernfold.frameworks.dynamo import methods_never_traced
from kernfold.inline._arguments import Arguments
from kernfold.inline._arrays import current_place
from kernfold.inline._build import Build

Sizes = int | Sequence[int]

# What an operator has put in the place of each launch.
INSTEAD: Final[ContextVar[Callable[[], None] | None]] = ContextVar("instead of a launch", default=None)

_LARGEST: Final = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}


@contextmanager
def in_place_of_launches(instead: Callable[[], None] | None) -> Iterator[None]:
    token = INSTEAD.set(instead)
    try:
        yield
    finally:
        INSTEAD.reset(token)


def _sizes(given: Any, option: str) -> tuple[int, ...]:
    """Along x, y and z."""
    largest = _LARGEST[option]
    if type(given) is int and 0 <= given <= largest[0]:
        return given, 1, 1
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(type(each) is int or isinstance(each, numbers.Integral) for each in sizes):
        raise TypeError(f"{option} must be an integer or a tuple of up to 3, not {given!r}.")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    if not (0 <= x <= largest[0] and 0 <= y <= largest[1] and 0 <= z <= largest[2]):
        raise ValueError(f"{option} must lie between 0 and {largest}, not {given!r}.")
    return x, y, z


class _Loaded(NamedTuple):
    device: driver.Device
    function: Any
    most_threads: int
    most_shared: int


class _Parameters:
    """Room for values of these sizes, and the `address` of a list of their addresses."""

    def __init__(self, sizes: list[int]) -> None:
        self.values = ctypes.create_string_buffer(sum(sizes))
        starts = accumulate(sizes, initial=ctypes.addressof(self.values))
        self._starts = (ctypes.c_void_p * (len(sizes) + 1))(*starts)
        self.address = ctypes.addressof(self._starts)


class Kernel:
    """A `__global__` function. Call it with its arguments in order, then `grid=` and `block=`.

    `shared=` is the dynamic shared memory of a block, in bytes. The call returns at once: the kernel is queued on the
    current stream of the arrays' framework.
    """

    def __init__(self, symbol: str, build: Build, origin: tuple[object, str]) -> None:
        self._symbol, self._build, self._origin = symbol, build, origin
        self._signature = build.signatures[symbol]
        self.arguments = Arguments(self._signature)
        self._loaded: dict[int, _Loaded] = {}
        # The driver copies them during a launch, and threads may launch at once.
        self._spare: list[_Parameters] = []

    @property
    def arch(self) -> str:
        """What `cubin` was compiled for, such as "sm_90"."""
        return f"sm_{self._build.architecture}"

    @property
    def cubin(self) -> bytes:
        """The machine code of this kernel and of those that were compiled with it."""
        return self._build.cubin

    def __repr__(self) -> str:
        return str(self._signature)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, self._origin

    def _load(self, gpu: int) -> _Loaded:
        device = driver.device(gpu)
        build = self._build.like(device.architecture)
        if build.signatures.get(self._symbol) != self._signature:
            raise ValueError(f"{self} was compiled for {self.arch}, and is missing or different on {device}.")
        function = build.function(self._symbol, device)
        with device:
            most_threads, most_shared = device.limits(function)
            device.allow_shared(function, most_shared)
        return self._loaded.setdefault(gpu, _Loaded(device, function, most_threads, most_shared))

    def __call__(self, *arguments: Any, grid: Sizes, block: Sizes, shared: int = 0) -> None:
        if (instead := INSTEAD.get()) is not None:
            return instead()
        words, framework, gpu = self.arguments.packed(arguments)
        if framework is None:
            framework, gpu = current_place()
        if framework is not None and framework.is_tracing():
            raise RuntimeError(f"torch would leave {self} out of its trace. Register it with kf.inline.torch_op.")
        device, function, most_threads, most_shared = self._loaded.get(gpu) or self._load(gpu)
        blocks, threads = _sizes(grid, "grid"), _sizes(block, "block")
        if not 0 < threads[0] * threads[1] * threads[2] <= most_threads:
            raise ValueError(f"block must have from 1 to {most_threads} threads for {self}, not {block!r}.")
        if type(shared) is not int and not isinstance(shared, numbers.Integral):
            raise TypeError(f"shared must be a number of bytes, not {shared!r}.")
        if not 0 <= shared <= most_shared:
            raise ValueError(f"shared must be from 0 to {most_shared:,} bytes for {self} on {device}, not {shared:,}.")
        if 0 in blocks:
            return None
        stream = 0 if framework is None else framework.stream(gpu)
        try:
            parameters = self._spare.pop()
        except IndexError:
            parameters = _Parameters([*map(len, words)])
        parameters.values.raw = b"".join(words)
        device.launch_grid(function, (*blocks, *threads, int(shared)), stream, parameters.address)
        self._spare.append(parameters)
        return None


methods_never_traced(Kernel)
