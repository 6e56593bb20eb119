"""Tell which arrays of a formula are shards, and along which axis. One rank cannot: its shard may have length 1."""

from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch

from kernfold.distributed._ranks import Ranks
from kernfold.formula.node import COL, ROW, turned
from kernfold.lazy import terms
from kernfold.lazy.leaves import laid, on_new_args
from kernfold.lazy.operators import unwrap
from kernfold.lazy.terms import Term


class Lengths(NamedTuple):
    """Those of the shards, by rank."""

    rows: tuple[int, ...]
    cols: tuple[int, ...]

    def along(self, pair_axis: int) -> tuple[int, ...]:
        return self.rows if pair_axis == ROW else self.cols


def _check_steps(order: list[Term]) -> None:
    steps = {term.step[0] for term in order}
    if order[-1].pairs:
        raise NotImplementedError("A lazy array on a pair set cannot be sharded. Use a mask, with kf.where.")
    if "softmax" in steps:
        raise ValueError("A softmax over pairs would see one shard alone. Take it of the sharded array.")
    if "select" in steps:
        raise ValueError("A slice along a pair or batch axis cannot be sharded. Slice the tensors before kf.rows.")


def _turns(order: list[Term]) -> dict[Term, set[bool]]:
    """Whether each term is used as it is, transposed, or both."""
    found = {order[-1]: {False}}
    for term in reversed(order):
        for arg in term.args:
            found.setdefault(arg, set()).update(each != (term.step[0] == "transpose") for each in found[term])
    return found


def _is_leaf(term: Term) -> bool:
    return term.step[0] in ("array", "index") or hasattr(term, "laid_along")


def _check_not_ambiguous(leaf: Term, axis: int) -> None:
    """All shards along `axis` have length 1. Taken for a parameter, a shard would get another's gradient."""
    if not hasattr(leaf, "laid_along") and leaf.step[0] == "array" and terms.is_tracked(leaf):
        has_axis = len(leaf.info[1]) > len(leaf.layout.value) + (axis == ROW)
        if has_axis:
            raise ValueError(
                f"With one point on each rank, a tensor of shape {leaf.info[1]} may or may not be a shard. "
                "Pass it through kf.rows or kf.cols, or else remove its axes of length 1."
            )


def _settled_leaf(leaf: Term, axis: int, first: int, device: torch.device) -> Term:
    if leaf.step[0] != "array":
        # Indices count across the ranks.
        leaf = terms.points_term(torch.arange(first, first + leaf.layout.length(axis), device=device), 0, axis)
    return laid(leaf, axis)


def settled(root: Term, ranks: Ranks, rows: int, cols: int, device: torch.device) -> tuple[Term, Lengths]:
    """The same formula on each rank, for a block of that size, with every shard marked as one."""
    order = terms.walk(root)
    leaves, turns = [*filter(_is_leaf, order)], _turns(order)
    outline = [(getattr(leaf, "laid_along", 0), sorted(turns[leaf])) for leaf in leaves]
    try:
        _check_steps(order)
    except (ValueError, NotImplementedError):
        # A slice leaves no step on a rank where it takes everything. That rank must not be left waiting.
        with suppress(ValueError):
            ranks.agree("refused", None, rows, cols)
        raise
    lengths = Lengths(*ranks.agree(("sharded", outline, root.layout.batch, root.layout.value), None, rows, cols))
    places = [*product(leaves, (ROW, COL))]
    new: dict[Term, Term] = {}
    found = ranks.gathered([leaf.layout.length(axis) for leaf, axis in places]) if places else []
    for (leaf, axis), own in zip(places, found, strict=True):
        wanted = {lengths.along(turned(axis) if is_turned else axis) for is_turned in turns[leaf]}
        if set(own) == {1} and (wanted != {own} or getattr(leaf, "laid_along", 0) != axis):
            if wanted == {own} and ranks.count > 1:
                _check_not_ambiguous(leaf, axis)
            continue
        if leaf in new:
            raise ValueError("An array with a value for each pair cannot be sharded. Compute it within the formula.")
        if wanted != {own}:
            raise ValueError(f"An operand has the lengths {own} on the ranks, and the shards {min(wanted - {own})}.")
        new[leaf] = _settled_leaf(leaf, axis, sum(own[: ranks.own]), device)
    for term in order:
        if term not in new:
            new[term] = on_new_args(term, new)
    return new[root], lengths


def device_of(term: Term) -> torch.device:
    return torch.device("cpu" if term.place is None or term.place.gpu is None else term.place.gpu)


def joined(block: Any, ranks: Ranks) -> tuple[Term, Lengths]:
    if not isinstance(term := unwrap(block), Term):
        raise TypeError(f"sharded takes a lazy array, not a {type(block).__name__}. Start with kf.rows and kf.cols.")
    if term.place is None or term.place.framework != "torch" or term.place.is_traced(None):
        raise TypeError(
            f"sharded takes a formula of torch tensors with values, not of {term.place or 'numbers alone'}. "
            "For NumPy arrays, use torch.from_numpy."
        )
    return settled(term, ranks, term.layout.rows, term.layout.cols, device_of(term))
