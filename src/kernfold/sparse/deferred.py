"""A pair set whose arrays are only being traced. It is built when the traced program runs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, NoReturn

from kernfold.problem.problem import Extent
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

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"This needs the values of a pair set ({self.name}), which is only being traced or prepared. Reductions "
            "along one axis and sums do not. Otherwise, call it outside the compiled or prepared function."
        )

    indices = row_counts = longest = _structure = refuse


def fitted(source: Source, turned: bool, size: Size) -> Pairs:
    """Kernels trust that a set fits its array."""
    pairs = Pairs(source, turned)
    rows, cols = own = pairs.oriented(size)
    if source.shape not in (None, own) or source.least_shape[0] > rows or source.least_shape[1] > cols:
        raise ValueError(
            f"The pair set ({source.name}) needs the shape {source.shape or source.least_shape}, and does not fit "
            f"a lazy array of {rows} rows and {cols} columns. Check that both are of the same points."
        )
    return pairs


class Detached(NamedTuple):
    """A pair set without its arrays, which a graph passes beside it. It has a `source`, or else a `recipe`."""

    turned: bool
    source: Source | None = None
    recipe: Recipe | None = None
    traits: Traits | None = None

    @staticmethod
    def of(pairs: Pairs) -> tuple["Detached", Sequence[Any]]:
        if not isinstance(source := pairs.source, Deferred):
            return Detached(pairs.turned, source), ()
        return Detached(pairs.turned, None, source.recipe, source.traits._replace(shape=None, length=0)), source.arrays

    def traced(self, arrays: Sequence[Any], count: int) -> Pairs:
        if self.source:
            return Pairs(self.source, self.turned)
        assert self.recipe and self.traits
        return Pairs(Deferred(self.recipe, arrays, self.traits._replace(length=count)), self.turned)

    def built(self, arrays: Sequence[Any], extent: Extent) -> tuple[Pairs, Extent]:
        """With the true number of pairs."""
        size = extent.rows, extent.cols
        source = self.recipe.build((size[self.turned], size[not self.turned]), arrays) if self.recipe else self.source
        assert source
        pairs = fitted(source, self.turned, size)
        if extent.pairs not in (UNKNOWN, count := pairs.data_length(size)):
            raise ValueError(f"The pair set ({source.name}) needs data of {count} entries, not {extent.pairs}.")
        return pairs, Extent(*extent[:4], count)
