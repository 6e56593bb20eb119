"""A place is one framework on one device. There is one object for each, so they compare by identity."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Final

import numpy as np

from kernfold.formula.dtypes import FLOAT64, INT64, WORKING, index_dtype
from kernfold.formula.node import Axes, Shape
from kernfold.frameworks.implicit import Implicit
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime import settings
from kernfold.runtime.dispatch import launch_for
from kernfold.runtime.launch import Launch
from kernfold.sparse.deferred import Deferred
from kernfold.sparse.source import Pairs
from kernfold.sparse.tools import HOST, Table, Tools

TRACED_INDEX: Final = (
    "An index into a lazy array is read on the host, so it cannot be traced. "
    "Index the points before kf.rows or kf.cols."
)

_REMEDIES: Final = {
    "masked": "Its mask would be ignored. Fill in the masked entries, and leave them out with kf.where.",
    "sparse": "Make it dense, or pass it to kf.pairs.from_sparse and its values to that set's .data.",
    "ragged": "Its parts may differ in length. Join them, and label the points for kf.pairs.segments or batch_x.",
}


class Place:
    """Implements `runtime.memory.Memory`, and the framework's own rules."""

    framework: str
    gpu: int | None = None
    # The framework's functions. Only those are used that all frameworks spell alike.
    xp: Any = np
    # Whether an array with no axes, or a NumPy scalar, leaves the dtype of an operation to the other operand.
    scalars_are_weak = False
    # Likewise a formula of indices and numbers alone.
    indices_are_weak = False
    may_wait = True
    # What builds the tables of pair sets for arrays here.
    tools: Tools = HOST

    def __repr__(self) -> str:
        return f"{self.framework} on {'cpu' if self.gpu is None else f'cuda:{self.gpu}'}"

    @property
    def local(self) -> "Place":
        """The place whose folds involve no other process."""
        return self

    def index_dtype(self, cols: int) -> str:
        """That which numbers the columns of a fold that has so many here."""
        return index_dtype(cols)

    def packed(self, array: Any) -> Any:
        raise NotImplementedError

    def aligned(self, array: Any) -> Any:
        return self.packed(array)

    def plain(self, array: Any) -> Any:
        """A user's array as one that the framework's own operations take as usual, without a copy."""
        return array

    def to_table(self, array: Any) -> Table:
        """The values alone, for `tools`. They may share the array's memory."""
        return np.asarray(array)

    def from_table(self, table: Table) -> Any:
        return table

    def memory_of(self, array: Any) -> int:
        """The address of the first element, whatever the strides."""
        address: int = array.ctypes.data
        return address

    def argsort(self, array: Any, axis: int) -> Any:
        """Stable."""
        return array.argsort(axis, kind="stable")

    def empty(self, shape: Shape, dtype: str) -> Any:
        raise NotImplementedError

    def address(self, array: Any) -> int:
        raise NotImplementedError

    def stream(self) -> int:
        return 0

    def default_gpu(self) -> int:
        """The GPU that `device="cuda"` means."""
        return 0

    def without_repeats(self, array: Any, axes: int) -> Any:
        """A view in which each of the first `axes` axes that only repeats its first entry has length 1."""
        raise NotImplementedError

    def is_tracked(self, array: Any) -> bool:
        """Whether a derivative in `array` may be asked for."""
        return False

    def is_traced(self, array: Any) -> bool:
        """Whether `array` has no values yet."""
        return False

    def is_weak(self, array: Any) -> bool:
        """Whether `array` stands for a Python number, and so leaves the dtype to the other operand."""
        return False

    def detached(self, array: Any) -> Any:
        return array

    def native_dtype(self, dtype: str) -> Any:
        raise NotImplementedError

    def granted_dtype(self, dtype: str) -> str:
        """What an array gets that asks for `dtype`."""
        return dtype

    def default_float(self) -> str:
        return FLOAT64

    def common_dtype(self, first: str, second: str) -> str:
        raise NotImplementedError

    def function_dtype(self, dtype: str) -> str:
        """That of a function such as `exp` of integers or booleans."""
        return self.default_float()

    def total_dtype(self, dtype: str) -> str:
        """That of a sum or product of integers or booleans."""
        return INT64

    def converted(self, array: Any, dtype: str) -> Any:
        raise NotImplementedError

    def as_real(self, array: Any) -> Any:
        """A complex array as real numbers, with a last axis of length 2."""
        raise NotImplementedError

    def as_complex(self, array: Any) -> Any:
        """The inverse of `as_real`, for a contiguous array."""
        raise NotImplementedError

    def from_parts(self, real: Any, imag: Any) -> Any:
        raise NotImplementedError

    def permuted(self, array: Any, order: Axes) -> Any:
        return array.transpose(order)

    def flipped(self, array: Any, axis: int) -> Any:
        return self.xp.flip(array, axis)

    def take_along(self, array: Any, positions: Any, axis: int) -> Any:
        return self.xp.take_along_axis(array, positions, axis)

    def placed(self, values: Any, positions: Any, length: int) -> Any:
        """Zeros, with `values` added along axis 1 at `positions`, which come from `tools`."""
        raise NotImplementedError

    def from_host(self, array: np.ndarray) -> Any:
        raise NotImplementedError

    def to_host(self, array: Any) -> np.ndarray:
        raise NotImplementedError

    def from_list(self, values: Sequence[Any], float_dtype: str) -> Any:
        """An array here. `float_dtype` is that of the formula that the list joins."""
        raise NotImplementedError

    def from_number(self, number: Any, dtype: str) -> Any:
        """An array without axes, of a number that may be symbolic."""
        raise NotImplementedError

    def traced_table(self, source: Deferred, name: str, shape: Shape, dtype: str) -> Any:
        """The table `name` that the set will have once it is built."""
        raise NotImplementedError(
            "The shift of a periodic set has an entry for each pair, whose number is not known while the points are "
            "traced. Build the set outside the compiled function."
        )

    def welcome(self, array: Any, home: "Place") -> Any | None:
        """`array` moved here, if dense code would do so without being asked."""
        return None

    def implicit(self, rule: Implicit, arrays: Sequence[Any]) -> Sequence[Any]:
        with np.errstate(all="ignore"), settings.Using(settings.current().for_iteration()):
            return rule.forward(arrays)

    def pull_back(self, function: Callable[..., Any], arrays: Sequence[Any], cotangent: Any) -> Sequence[Any]:
        """The partial derivatives of `function(*arrays)` against `cotangent`, for `Implicit.backward`."""
        raise NotImplementedError

    def full_precision(self) -> AbstractContextManager[Any]:
        """Within it, the framework's matrix products keep their dtype."""
        return nullcontext()

    def device_bytes(self) -> int | None:
        """The memory of the GPU, free or not."""
        return None

    def launch(self, problem: Problem, extent: Extent, gpu: int | None, pairs: Pairs | None) -> Launch:
        return launch_for(problem, extent, gpu) if pairs is None else pairs.launch(problem, extent, gpu, self)

    def is_direct(self) -> bool:
        """Whether a fold now goes to its launch as it is, neither traced nor mapped."""
        return True

    def allocates_now(self) -> bool:
        """Whether a new array takes memory at once, on the device that `gpu` names."""
        return self.is_direct()

    def run(
        self, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None, pairs: Pairs | None
    ) -> list[Any]:
        """`fold`, below the framework's derivatives."""
        return self.launch(problem, extent, gpu, pairs).run(operands, self)

    def fold(
        self, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None, pairs: Pairs | None = None
    ) -> Sequence[Any]:
        """The results of `problem` over `pairs` or else all pairs, computed on `gpu` or else on the CPU."""
        return self.launch(problem, extent, gpu, pairs).run(operands, self)


# An array's place, shape and dtype.
ArrayInfo = tuple[Place, Shape, str]


def first_of_repeats(strides: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(None) if stride else slice(1) for stride in strides)


def refusal(kind: str, what: str, error: type[Exception] = TypeError) -> Exception:
    return error(f"Cannot take a {kind} {what}. {_REMEDIES[kind]}")


def unsupported_dtype(dtype: object) -> TypeError:
    return TypeError(f"Cannot compute with dtype {dtype}. Convert the array to one of: {', '.join(WORKING)}.")
