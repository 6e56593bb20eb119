"""The same term on other arrays."""

import copy
from collections.abc import Callable
from typing import Any

from kernfold.lazy.terms import Term, walk


def with_arrays(root: Term, change: Callable[[Any], Any]) -> Term:
    """`change` gives an array of the same shape, dtype and place for each one that `root` holds."""
    new: dict[Term, Term] = {}
    for term in walk(root):
        new[term] = twin = copy.copy(term)
        twin.args = tuple([new[arg] for arg in term.args])
        if term.step[0] == "array":
            twin.held = change(term.held)
    return new[root]
