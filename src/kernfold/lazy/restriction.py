"""The pair set of a term: how it passes through operations, and which shapes it fits."""

from collections.abc import Iterable

from kernfold.lazy.layout import Layout
from kernfold.sparse.source import Pairs


def described(pairs: Pairs) -> str:
    shape = pairs.source.shape
    return f"{pairs.source.name}{'.T' * pairs.turned}" + (f" of shape {pairs.oriented(shape)}" if shape else "")


def shared_pairs(found: Iterable[Pairs | None]) -> Pairs | None:
    first = None
    for pairs in filter(None, found):
        if first and pairs != first:
            remedy = "Transpose one of them." if first == pairs.T else "Build one set, and restrict both to it."
            raise ValueError(
                f"Cannot mix lazy arrays on different pair sets: {described(first)} and {described(pairs)}. {remedy}"
            )
        first = pairs
    return first


def check_fit(pairs: Pairs, layout: Layout, may_grow: bool = False) -> None:
    """If it `may_grow`, an axis of length 1 may yet be broadcast to what a set without a shape needs."""
    source, size = pairs.source, (layout.rows, layout.cols)
    if source.shape is not None:
        if size != pairs.oriented(source.shape):
            raise ValueError(
                f"The pair set ({described(pairs)}) does not fit a lazy array of shape {layout.shape}. "
                "Check that both were built from the same points, and whether one needs .T."
            )
        return
    for side, length, least in zip(("row", "column"), size, pairs.oriented(source.least_shape), strict=True):
        if length < least and not (may_grow and length == 1):
            remedy = "Build the set with shape=(M, N)." if length == 1 else "Check the indices, and which are the rows."
            raise ValueError(
                f"The pair set ({described(pairs)}) has the {side} {least - 1}, which is out of range for a lazy array "
                f"of shape {layout.shape}. {remedy}"
            )


def no_slices(pairs: Pairs, layout: Layout) -> ValueError:
    return ValueError(
        f"Cannot index the pair axes, or take a diagonal, of a lazy array of shape {layout.shape} on a pair set "
        f"({described(pairs)}). Do so before .on(...), or take .values()."
    )
