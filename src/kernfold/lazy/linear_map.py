"""What solvers, and operators that are made of others, ask of an operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from kernfold import _limits as limits
from kernfold.formula.node import Shape
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.lazy import terms
from kernfold.lazy.layout import joint_batch
from kernfold.lazy.operands import joint_dtype
from kernfold.lazy.operators import Composite

if TYPE_CHECKING:
    from kernfold.lazy.linear import Operator

Array = Any
Change = Callable[[Array], Array]


def batch_of(parts: Sequence[Operator], doing: str) -> Shape:
    if (batch := joint_batch(*(part.shape[:-2] for part in parts))) is None:
        shapes = " and ".join(str(part.shape) for part in parts)
        raise ValueError(f"Cannot {doing} operators of shapes {shapes}: batch axes must match or be 1.")
    return batch


class LinearMap(Composite):
    """The part of `Operator` that checks no arguments."""

    shape: Shape
    # None while it holds no array.
    place: Place | None
    dtype_name: str
    # Whether applying it runs a function of the user's.
    calls_back = False
    # Set if it is spread over processes: a function from the shape of this one's block to a `linalg.points.Points`.
    spread: Callable[[Shape], Any] | None = None
    # How many matrices and factors one product applies, counting each use of a shared one.
    _steps = 1

    def _join(self, parts: Sequence[Operator], size: Shape, doing: str) -> None:
        self.place, self._steps = None, 0
        for part in parts:
            self._steps += part._steps
            self.place = terms.shared_place(self.place, part.place, parts[0].shape, part.shape)
        if self._steps > limits.MOST_OPERATIONS:
            raise ValueError(
                f"Cannot {doing} these operators: one product would take {self._steps:,} steps, and the limit "
                f"is {limits.MOST_OPERATIONS:,}. Store a shared part with .dense()."
            )
        self.calls_back = any(part.calls_back for part in parts)
        self.spread = next((part.spread for part in parts if part.spread), None)
        if self.spread and doing != "scale" and not all(part.spread or part.is_diagonal for part in parts):
            raise TypeError(
                f"Cannot {doing} a sharded array and a matrix of one rank, unless that is a kf.linalg.diag."
            )
        self.shape = (*batch_of(parts, doing), *size)
        placed = [part for part in parts if part.place] or parts
        self.dtype_name = joint_dtype(self.place or NUMPY, *(part.dtype_name for part in placed))

    def apply(self, vectors: Array, device: object = None) -> Array:
        """For solvers: the product with an array of shape (batch axes, N, E) that is known to fit."""
        raise NotImplementedError

    def _applied(self, vectors: Array, device: object) -> Array:
        return self.apply(vectors, device)

    def transposed(self) -> Operator:
        """For solvers: the same as `T`."""
        raise NotImplementedError

    def mapped(self, change: Change) -> Operator:
        """For solvers: the same operator on `change(array)` for each of its arrays, of the same shape and dtype."""
        raise NotImplementedError

    def own_diagonal(self, device: object) -> Array | None:
        """For solvers: the diagonal of a square operator, or None if it takes products to find."""
        return None

    def own_columns(self, positions: np.ndarray, device: object) -> Array | None:
        """For solvers: the columns at `positions`, or None if they take products to find."""
        return None

    def summands(self) -> Iterator[Operator]:
        """For solvers: the operators that add up to this one."""
        yield cast("Operator", self)

    @property
    def is_diagonal(self) -> bool:
        """For solvers: whether it is known to be diagonal."""
        return False

    @property
    def entries(self) -> int:
        """For solvers: how many entries one product visits, for one batch."""
        return self.shape[-2] * self.shape[-1]

    def arrays(self) -> list[Array]:
        """For solvers: the arrays that it holds, each once."""
        found: dict[int, Array] = {}
        self.mapped(lambda array: found.setdefault(id(array), array))
        return list(found.values())
