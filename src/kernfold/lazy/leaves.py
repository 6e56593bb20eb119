"""The same term on other arrays."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from kernfold.lazy.terms import Term, as_array, walk
from kernfold.sparse.deferred import Deferred, fitted
from kernfold.sparse.source import Pairs, Source


def laid(leaf: Term, pair_axis: int) -> Term:
    """An array that is read along that axis, though it may have but one entry there, which would be broadcast."""
    twin = copy.copy(leaf)
    twin.step = "array", leaf.dtype, ((pair_axis,), leaf.layout.value)
    return twin


def on_new_args(term: Term, new: Mapping[Term, Term]) -> Term:
    """A copy of `term` whose arguments are those that `new` has for its own."""
    twin = copy.copy(term)
    twin.args = tuple([new[arg] for arg in term.args])
    return twin


def _source_with_arrays(root: Term, change: Callable[[Any], Any]) -> Source | None:
    """None unless the term's pair set is only being traced. It is built once its arrays have values."""
    if not (root.pairs and isinstance(source := root.pairs.source, Deferred)):
        return None
    arrays, size = [*map(change, source.arrays)], (root.layout.rows, root.layout.cols)
    if any(as_array(array)[1][0].is_traced(array) for array in arrays):
        return Deferred(source.recipe, arrays, source.traits)
    return fitted(source.recipe.build(root.pairs.oriented(size), arrays), root.pairs.turned, size).source


def with_arrays(root: Term, change: Callable[[Any], Any]) -> Term:
    """`change` gives an array of the same shape and dtype for each one that `root` holds. All are in one place."""
    new: dict[Term, Term] = {}
    place, source = root.place, _source_with_arrays(root, change)
    for term in walk(root):
        new[term] = twin = on_new_args(term, new)
        if source and term.pairs:
            twin.pairs = Pairs(source, term.pairs.turned)
        if term.step[0] == "array":
            twin.held = change(term.held)
            place = as_array(twin.held)[1][0]
            twin.info = (place, *term.info[1:])
    for twin in new.values():
        twin.place = twin.place and place
    return new[root]
