"""A pair set whose arrays are only being traced. It is built when the traced program runs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, NoReturn

from kernfold.sparse.source import Kept, Pairs, Size, Source

# The number of pairs, where the values of the arrays decide it.
UNKNOWN: Final = -1


def is_unknown(count: int) -> bool:
    """A symbolic count is known, and must not be compared."""
    return type(count) is int and count == UNKNOWN


@dataclass(frozen=True)
class Recipe:
    """`build` takes the size and the arrays. Recipes that are `spelled` alike build alike."""

    spelled: str
    build: Callable[[Size, Sequence[Any]], Source] = field(compare=False, repr=False)

    def pairs(self, arrays: Sequence[Any], size: Size, turned: bool, expected: int) -> Pairs:
        """For an array of `size`, and data of `expected` pairs. Kernels trust that it fits both."""
        own = (size[1], size[0]) if turned else size
        source = self.build(own, arrays)
        if source.shape not in (None, own) or source.least_shape[0] > own[0] or source.least_shape[1] > own[1]:
            raise ValueError(
                f"The pair set ({source.name}) needs the shape {source.shape or source.least_shape}, and does not fit "
                f"a lazy array of {own[0]} rows and {own[1]} columns. Check that both are of the same points."
            )
        pairs = Pairs(source, turned)
        if expected not in (UNKNOWN, count := pairs.length(size)):
            raise ValueError(f"The pair set ({source.name}) has {count} pairs, but its data has {expected} entries.")
        return pairs


class Traits(NamedTuple):
    """What can be said of a set without its values."""

    name: str
    shape: Size | None
    repeats: bool
    has_ranges: bool
    length: int = UNKNOWN


class Deferred(Source):
    def __init__(self, recipe: Recipe, arrays: Sequence[Any], traits: Traits) -> None:
        super().__init__()
        self.recipe, self.arrays, self.traits = recipe, tuple(arrays), traits
        self.name, self.shape, self.repeats, self.has_ranges, _ = traits
        # Of a periodic set, for each place. A second table would have a length of its own in the trace.
        self.images: dict[Hashable, Any] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Deferred) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.recipe)

    def _identity(self) -> tuple[Any, ...]:
        return self.recipe, *map(id, self.arrays)

    def kept(self, key: Hashable, build: Callable[[], Kept]) -> Kept:
        return build()

    def count(self, size: Size) -> int:
        return self.traits.length

    def refuse(self, *_: object) -> NoReturn:
        raise NotImplementedError(
            f"This needs the values of a pair set ({self.name}), which is only being traced. Reductions along one "
            "axis, sums and means do not. Otherwise, call it outside the compiled function."
        )

    indices = row_counts = longest = _structure = refuse
