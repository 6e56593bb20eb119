"""What a LazyTensor holds, how one is made, and how two are joined."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Final, NoReturn

import numpy as np

from kernfold.keops._core import frames
from kernfold.keops._core.arrays import Arrays, complex_dtype
from kernfold.keops._core.evaluation import as_points, held_input
from kernfold.keops._core.frames import OPEN, Frame, Shape
from kernfold.keops._core.nodes import (
    COMPLEX,
    FREE_NUMBER,
    PARAMETER,
    SYMBOLIC,
    Node,
    Number,
    Variable,
    constant,
    rebuilt,
    symbol,
    variables,
)
from kernfold.keops._core.operations import as_complex, call
from kernfold.keops._core.printing import held_leaves, spelled
from kernfold.keops._core.ranges import swap_axes
from kernfold.keops._core.tasks import Task

_new = object.__new__
_MOST_PIECES_PRINTED: Final = 2000


def as_number(value: object) -> complex | None:
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if isinstance(value, float | np.floating):
        return float(value)
    return complex(value) if isinstance(value, complex | np.complexfloating) else None


class _Reduced:
    """Stands for the formula of a deferred reduction, which has none to compute with."""

    def __get__(self, instance: object, owner: type) -> NoReturn:
        if instance is None:
            raise AttributeError
        raise ValueError("This LazyTensor is a reduction that waits to be called. It allows no more operations.")


def _same_ranges(first: Any, second: Any, arrays: Arrays) -> bool:
    return len(first) == len(second) and all(
        a is b or np.array_equal(arrays.read(a), arrays.read(b)) for a, b in zip(first, second, strict=True)
    )


class Base:
    __GenericLazyTensor__ = True
    # NumPy then leaves `array * lazy` to us.
    __array_ufunc__ = None

    _arrays: ClassVar[Arrays]
    # The real and the complex class of the framework.
    _classes: ClassVar[tuple[Any, Any]]

    _node: Node = _Reduced()  # type: ignore[assignment]
    _frame: Frame
    # Set on a deferred reduction, in place of `_node`.
    _task: Task | None = None
    _roots: Sequence[Node] = ()

    ranges: Any = None
    backend: str | None = None

    def __init_subclass__(cls) -> None:
        # Methods that a function has made take their own names, for pickles and for help.
        for name, method in vars(cls).items():
            if getattr(method, "__name__", None) == "method":
                method.__name__, method.__qualname__ = name, f"{cls.__name__}.{name}"

    def __init__(self, x: Any = None, axis: int | None = None, is_complex: bool = False) -> None:
        arrays = self._arrays
        if arrays.holds(x):
            dtype, has_parts = arrays.dtypes.get(x.dtype) or self._integers(x)
            self._frame, dim, category, spare_axis = frames.of_array(x.shape, axis, dtype, arrays.gpu(x))
            node: Node = Variable(x, dim, category, COMPLEX * has_parts, spare_axis)
        else:
            self._frame, node = OPEN, self._without_array(x, axis)
        if is_complex or node.flags & COMPLEX:
            node = as_complex(node) if node.flags & (SYMBOLIC | COMPLEX) else call("Real2Complex", [node])
            if not isinstance(self, self._classes[1]):
                self.__class__ = self._classes[1]
        self._node = node

    def _integers(self, array: Any) -> tuple[None, bool]:
        if not (self._arrays.takes_integers and array.dtype.kind in "biu"):
            raise ValueError(f"A LazyTensor cannot hold {array.dtype}. Convert the array to float32 or float64.")
        return None, False

    def _without_array(self, x: Any, axis: int | None) -> Node:
        if isinstance(x, tuple):
            if len(x) != 3 or not all(isinstance(each, int | np.integer) for each in x) or axis is not None:
                raise ValueError(f"A symbolic variable is (position, size, category), with no axis. Got {x}.")
            return symbol(*map(int, x))
        numbers = [*map(as_number, x if isinstance(x, list) else [0 if x is None else x])]
        if isinstance(x, list) and (None in numbers or not numbers):
            raise ValueError("A list must hold one or more numbers, and nothing else. For more axes, pass an array.")
        if None in numbers:
            raise self._arrays.refusal(x, "The operand of a LazyTensor")
        if axis not in (None, PARAMETER):
            raise ValueError(f"A number or a list is a parameter, and cannot have axis={axis}. Pass a 2-D array.")
        return constant(numbers)  # type: ignore[arg-type]

    def _with(self, node: Node, frame: Frame) -> Any:
        new = _new(self._classes[node.flags & COMPLEX])
        new._node = node
        new._frame = frame
        if self.ranges is not None or self.backend is not None:
            new.ranges, new.backend = self.ranges, self.backend
        return new

    def _operand(self, other: Any) -> Any:
        if other is None:
            raise TypeError("An operand of a LazyTensor cannot be None. For a bound that is absent, pass an infinity.")
        if not isinstance(other, Base):
            return self._classes[0](other)
        if other._arrays is not self._arrays:
            raise ValueError("Cannot combine a LazyTensor of NumPy arrays with one of torch tensors. Use one kind.")
        return other

    def _joined(self, others: Sequence[Any]) -> tuple[Any, list[Node]]:
        """A tensor with the frame, ranges and backend of all operands, and the nodes of the `others`."""
        joint = self._with(self._node, self._frame)
        nodes: list[Node] = []
        for other in others:
            if not isinstance(other, Base) and (number := as_number(other)) is not None:
                nodes.append(Number(number, FREE_NUMBER))
                continue
            operand = self._operand(other)
            nodes.append(operand._node)
            joint._frame = frames.joined(joint._frame, operand._frame)
            if operand.ranges is not None:
                if joint.ranges is not None and not _same_ranges(joint.ranges, operand.ranges, self._arrays):
                    raise ValueError("Cannot combine LazyTensors with different ranges. Set them on the result.")
                joint.ranges = operand.ranges
            if operand.backend is not None:
                if joint.backend not in (None, operand.backend):
                    raise ValueError(f"Cannot combine the backends {joint.backend!r} and {operand.backend!r}.")
                joint.backend = operand.backend
        return joint, nodes

    def _call(self, name: str, *others: Any, ints: tuple[Any, ...] = (), at: int = 0) -> Any:
        """The operation `name` on the `others`, with this tensor as argument `at`."""
        joint, nodes = self._joined(others)
        nodes.insert(at, self._node)
        return joint._with(call(name, nodes, tuple(_whole(each, name) for each in ints)), joint._frame)

    def _turned(self, node: Node) -> Any:
        new = self._with(node, self._frame.turned())
        new.ranges = swap_axes(self.ranges)
        return new

    @property
    def _shown(self) -> Node:
        return self._node if self._task is None else self._roots[0]

    @property
    def is_complex(self) -> bool:
        return bool(self._shown.flags & COMPLEX)

    @property
    def ndim(self) -> int:
        """The size of the vector, in real numbers. The number of axes is `dim()`."""
        return self._shown.dim * (1 + self.is_complex)

    @property
    def _shape(self) -> Shape:
        return (*self._frame.shape, self.ndim)

    @property
    def shape(self) -> Shape:
        """(batch axes, M, N, D), less D if it is 1."""
        dim = self._shown.dim
        return self._frame.shape if dim == 1 else (*self._frame.shape, dim)

    def dim(self) -> int:
        return len(self._frame.batch) + 3

    @property
    def dtype(self) -> str | None:
        dtype = self._frame.dtype or (None if self._frame.gpu is None else self._arrays.default_dtype())
        return complex_dtype(dtype) if dtype and self.is_complex else dtype

    @property
    def ni(self) -> int | None:
        return self._frame.rows

    @property
    def nj(self) -> int | None:
        return self._frame.cols

    @property
    def batchdims(self) -> Shape | None:
        return self._frame.batch or None

    @batchdims.setter
    def batchdims(self, batch: Sequence[int] | None) -> None:
        self._frame = self._frame._replace(batch=tuple(map(operator.index, batch or ())))

    @property
    def nbatchdims(self) -> int:
        return len(self._frame.batch)

    @property
    def axis(self) -> int | None:
        """For a variable, 0 if it is indexed by i, 1 if by j, and 2 for a parameter."""
        if self._task is not None:
            return self._task.axis
        return self._node.category if isinstance(self._node, Variable) else None

    @property
    def formula(self) -> str:
        """A formula string in the symbolic variables, which are followed by `variables`."""
        return spelled(self._shown)

    @property
    def variables(self) -> tuple[Any, ...]:
        """The arrays, shaped as for Genred, and the lists of numbers."""
        return tuple(map(self._shown_variable, held_leaves(self._shown)))

    def _shown_variable(self, leaf: Node) -> Any:
        if not isinstance(leaf, Variable) or isinstance(leaf.source, list):
            return [leaf.value] if isinstance(leaf, Number) else leaf.source  # type: ignore[attr-defined]
        points = as_points(held_input(leaf, self._arrays, self._frame), leaf)
        points = points[..., 0, :] if leaf.category == PARAMETER else points
        return self._arrays.as_pairs(points) if leaf.flags & COMPLEX else points

    @property
    def symbolic_variables(self) -> tuple[tuple[int, int, int], ...]:
        found = [each for each in variables(rebuilt([self._shown])) if each.flags & SYMBOLIC and each.key >= 0]
        return tuple(dict.fromkeys((each.key, each.dim, each.category) for each in found))

    def __str__(self) -> str:
        lines = ["KeOps LazyTensor", f"formula: {spelled(self._shown, _MOST_PIECES_PRINTED)}"]
        if symbols := self.symbolic_variables:
            lines.append("symbolic variables: " + ", ".join(f"Var{each}" for each in symbols))
        lines.append(f"shape: {self.shape}")
        if self._task is not None:
            lines.append(f"reduction: {self._task.name} (axis={self._task.axis})")
        return "\n    ".join(lines)

    def __repr__(self) -> str:
        return f"<KeOps {type(self).__name__} of shape {self.shape}, dtype {self.dtype}>"


def _whole(value: Any, name: str) -> Any:
    """An integer, or a tuple of them."""
    try:
        return tuple(map(operator.index, value)) if isinstance(value, tuple | list) else operator.index(value)
    except TypeError:
        raise ValueError(f"{name} takes integers here, not {value!r}.") from None
