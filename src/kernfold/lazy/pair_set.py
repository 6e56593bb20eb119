"""The pair set that users hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernfold.formula.dtypes import INT32, INT64, WORKING
from kernfold.formula.node import ROW
from kernfold.frameworks.gathers import moved, picks_of
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.lazy import shapes, terms, trailing
from kernfold.lazy.array import Array, LazyArray
from kernfold.lazy.layout import Layout, fixed, length_of, points_layout, whole_number
from kernfold.lazy.pair_calls import SHIFT, checked_count
from kernfold.lazy.restriction import check_fit, described
from kernfold.lazy.terms import Term
from kernfold.lazy.traced.entries import recordable
from kernfold.lazy.values import pair_indices
from kernfold.sparse.band import Band
from kernfold.sparse.deferred import UNKNOWN, Deferred, is_unknown
from kernfold.sparse.source import Pairs, Size
from kernfold.sparse.tokens import token_of
from kernfold.sparse.within import Within


def as_size(shape: Any) -> Size:
    """From (M, N), or from one number for both."""
    lengths = shapes.whole_numbers([shape], "A length in `shape`", length_of)
    if not isinstance(shape, tuple | list):
        lengths *= 2
    if len(lengths) != 2 or any(length < 0 for length in lengths):
        raise ValueError(f"The shape of a pair set is (M, N), both 0 or more, not {shape}.")
    return lengths[0], lengths[1]


class PairSet:
    """Some of the pairs (i, j), in a fixed order, for `LazyArray.on`. The functions of `kf.pairs` build one.

    It keeps what kernels need to visit it, so build it once. It serves arrays of any framework and device.
    """

    __slots__ = ("_cell", "_pairs", "_place", "_token")

    def __init__(self, pairs: Pairs, place: Place, cell: Array | None = None) -> None:
        self._pairs, self._place, self._cell = pairs, place, cell
        # No graph takes triples.
        self._token = None if pairs.source.shares_data else token_of(pairs.source)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {"_cell": self._cell, "_pairs": self._pairs, "_place": self._place}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        PairSet.__init__(self, *(state[1][name] for name in ("_pairs", "_place", "_cell")))

    def _as_call(
        self,
    ) -> tuple[str, tuple[Any, ...]]:
        """The name and arguments of a call that gives this set again. Only that of a band can be stored."""
        source, turned = self._pairs.source, self._pairs.turned
        if isinstance(source, Band):
            return "pairs.held_band", (*source.ends, source.shape, turned)
        traits = (source.name, source.shape, source.repeats, source.has_ranges)
        return "pairs.held", (self._token, traits, turned, self._cell, self._place.gpu)

    @property
    @recordable(".T")
    def T(self) -> PairSet:  # noqa: N802
        """The pairs (j, i), in the same order."""
        return PairSet(self._pairs.T, self._place, self._cell)

    @property
    def shape(self) -> Size | None:
        """(M, N), or None for a set that takes the shape of the array that it restricts."""
        shape = self._pairs.source.shape
        return shape and self._pairs.oriented(shape)

    def _own_size(self) -> Size | None:
        """One that shows all the pairs."""
        source = self._pairs.source
        return self.shape or (None if isinstance(source, Band | Deferred) else self._pairs.oriented(source.least_shape))

    def __len__(self) -> int:
        if (size := self._own_size()) is None:
            raise TypeError(f"A pair set ({described(self._pairs)}) without a shape has no length. Pass shape=(M, N).")
        if is_unknown(count := self._pairs.length(size)):
            raise TypeError(f"The length of this pair set ({described(self._pairs)}) is not known while it is traced.")
        return count

    def __deepcopy__(self, memo: object) -> PairSet:
        return self

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        has_length = self._own_size() and not isinstance(self._pairs.source, Deferred)
        return f"PairSet({described(self._pairs)}" + (f", {len(self):,} pairs)" if has_length else ")")

    @recordable(".indices")
    def indices(self, shape: Any = None) -> tuple[Array, Array]:
        """The int64 row and column of each pair, as arrays of the kind that the set was built from.

        A band that was built without a `shape` needs one here.
        """
        size = self._own_size() if shape is None else as_size(shape)
        if size is None:
            raise ValueError(
                f"The pairs of this set ({described(self._pairs)}) depend on the shape of the array. "
                "Pass shape=(M, N), or call K.on(pairs).indices()."
            )
        check_fit(self._pairs, Layout((), *size, ()))
        return pair_indices(self._pairs, size, self._place)

    @recordable(".data_indices")
    def data_indices(self) -> Array:
        """The entry of `data` that each pair reads, as int64: the third index of triples, and else its own place."""
        source, tools = self._pairs.source, self._place.tools
        with source.tools.working(), tools.working():
            found = source.data_indices() if source.shares_data else source.tools.arange(len(self))
            return self._place.from_table(tools.cast(tools.taken(found, source.tools), INT64, True))

    @recordable(".data")
    def data(self, values: Array, axis: int = -2) -> LazyArray:
        """One value for each pair, in the order of `indices`, as a lazy array on this set. Triples gather theirs.

        `axis` names the axis of the values, as in `kf.rows`: batch axes come before it, and trailing axes after it.
        """
        array, info = terms.as_array(values, self._place)
        layout = points_layout(info[1], whole_number(axis, "axis"), ROW)
        term = terms.data_term(array, info, layout.batch, layout.value, self._pairs)
        if size := self._own_size():
            checked_count(self._pairs, self._pairs.data_length(size), term)
        return LazyArray(term)

    @recordable(".shift")
    def shift(self, cell: Array | None = None) -> LazyArray:
        """What to add to `y_j` for its periodic image, of shape (M, N, D). It is differentiable in `cell`.

        By default that is the array that the set was built with, which it holds by reference.
        """
        source = self._pairs.source
        if not isinstance(source, Within | Deferred) or self._cell is None:
            remedy = "Pass one to kf.pairs.within"
            remedy += ", and take the shift outside any prepared function" * isinstance(source, Deferred)
            raise ValueError(f"This pair set ({described(self._pairs)}) has no cell. {remedy}.")
        if isinstance(cell, np.ndarray) and self._place is not NUMPY:
            cell = self._place.converted(self._place.from_host(cell), terms.as_array(self._cell)[1][2])
        cell, (place, shape, _) = terms.as_array(self._cell if cell is None else cell, self._place)
        if shape != (own := tuple(self._cell.shape)):
            raise ValueError(
                f"The set was built with a cell of shape {own}, so its shift cannot take the shape {shape}."
            )
        vectors = terms.floating(_cell_of_each_row(source, cell))
        images = _images(source, place, width := int(shape[-1]))
        counts = terms.data_term(*terms.as_array(images), (), (width, 1), Pairs(source))
        steps = terms.elementwise("mul", terms.derived(counts, "cast", SHIFT, dtype=vectors.dtype), vectors)
        shift = trailing.total(steps, (0,), keepdims=False)
        return LazyArray(terms.transposed(terms.unary("neg", shift)) if self._pairs.turned else shift)


def _images(source: Within | Deferred, place: Place, width: int) -> Array:
    if isinstance(source, Deferred):
        if place not in source.images:
            source.images[place] = place.traced_table(source, "images", (UNKNOWN, width), INT32)
        return source.images[place]
    tools = place.tools
    with tools.working():
        return source.kept(("images", place), lambda: place.from_table(tools.taken(source.images, source.tools)))


def _cell_of_each_row(source: Within | Deferred, cell: Array) -> Term:
    cell, info = terms.as_array(cell)
    place, shape, dtype = info
    if shape[:-2] in ((), (1,)) or (isinstance(source, Within) and source.row_labels is None):
        return terms.array_term(cell, info, Layout((), 1, 1, fixed(shape[-2:])))
    if isinstance(source, Deferred):
        assert source.shape
        each = cell[place.traced_table(source, "row_labels", source.shape[:1], INT64)]
        return terms.stored_term(each, Layout((), source.shape[0], 1, fixed(shape[-2:])))
    tools = place.tools
    with tools.working():
        picks = source.kept(
            ("cells", tools), lambda: picks_of(tools, tools.taken(source.row_labels, source.tools), len(cell))
        )
    flat = place.converted(cell, WORKING[dtype]).reshape((1, len(cell), -1))
    each = moved(place, flat, WORKING[dtype], picks, True, place.gpu)
    return terms.stored_term(each, Layout((), each.shape[1], 1, shape[-2:]))
