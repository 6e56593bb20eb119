"""What one call reduces, and the two ways to hand it to kernfold."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

import kernfold as kf
from kernfold import LazyArray
from kernfold.keops._core.arrays import Array, Arrays
from kernfold.keops._core.evaluation import evaluated, held_input, spread
from kernfold.keops._core.frames import Frame, Shape
from kernfold.keops._core.nodes import Node, ordered
from kernfold.keops._core.ranges import Restriction
from kernfold.pairs import PairSet

# Takes the formula, and the weight if there is one.
Shaping = Callable[..., Any]

_MOST_PREPARED: Final = 64


class Program:
    """A template that is reduced over j. `keys` are those of its inputs, in order."""

    def __init__(self, roots: Sequence[Node], keys: Sequence[int]) -> None:
        self.roots, self.keys, self.nodes = roots, keys, ordered(roots)
        self.prepared: dict[Any, Callable[..., Any]] = {}

    def lazies(self, shape: Shape, pairs: PairSet | None, inputs: Sequence[Any]) -> list[LazyArray]:
        values = evaluated(self.nodes, dict(zip(self.keys, inputs, strict=True)))
        formula = spread(values[self.roots[0]], shape)
        return [formula if pairs is None else formula.on(pairs), *[values[root] for root in self.roots[1:]]]

    def shaped(self, shaping: Shaping, shape: Shape, pairs: PairSet | None, *inputs: Any) -> Any:
        return shaping(*self.lazies(shape, pairs, inputs))


class Terms(NamedTuple):
    """The inputs are what the leaves `held` hold, then `args`. `how` holds kernfold's own options, as items."""

    program: Program
    held: Sequence[Node]
    args: Sequence[Array]
    frame: Frame
    shape: Shape
    k: int
    restriction: Restriction | None
    how: tuple[tuple[str, Any], ...]
    arrays: Arrays

    def inputs(self, takes_numbers: bool = False) -> list[Any]:
        arrays, frame = self.arrays, self.frame
        return [*[held_input(leaf, arrays, frame, takes_numbers) for leaf in self.held], *self.args]

    def points(self) -> dict[int, Any]:
        """Each array is a view of its own, since kernfold takes one that is laid out twice for one variable."""
        inputs = [each if type(each) is float else each[...] for each in self.inputs()]
        return dict(zip(self.program.keys, inputs, strict=True))

    def lazies(self, is_restricted: bool = True) -> list[LazyArray]:
        """The formula, and the weight if there is one, of shape (batch axes, M, N, size)."""
        pairs = self.restriction.pairs if self.restriction and is_restricted else None
        return self.program.lazies(self.shape, pairs, [*self.points().values()])

    def reduced(self, names: str | tuple[str, ...], shaping: Shaping, **options: Any) -> Any:
        """kernfold's reductions of what `shaping` makes of `lazies`. Only the first such call builds those."""
        program, _, _, _, shape, _, restriction, how, _ = self
        # A pair set's tables go when its restriction does.
        known, key = (restriction or program).prepared, (program, shape, how)
        if (prepared := known.get(key)) is None:
            if len(known) >= _MOST_PREPARED:
                known.clear()
            function = partial(program.shaped, shaping, shape, restriction.pairs if restriction else None)
            known[key] = prepared = kf.prepare(function, names, len(shape) - 1, **dict(how), **options)
        # Without an array, nothing would say where to compute.
        return prepared(*self.inputs(takes_numbers=self.frame.gpu is not None))
