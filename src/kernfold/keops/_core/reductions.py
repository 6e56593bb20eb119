"""KeOps's reductions over j."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np

import kernfold as kf
from kernfold import LazyArray
from kernfold.keops._core.arrays import Array
from kernfold.keops._core.terms import Terms


def _beside(terms: Terms, table: np.ndarray, array: Array) -> Array:
    return terms.arrays.moved(table, terms.arrays.gpu(array))


def _as_given(*lazies: LazyArray) -> Any:
    return lazies if len(lazies) > 1 else lazies[0]


def _averaging(formula: LazyArray, weight: LazyArray) -> LazyArray:
    return formula.softmax(-2) * weight


def _sum(terms: Terms) -> Array:
    return terms.reduced("sum", _as_given)


def _logsumexp(terms: Terms) -> Array:
    return terms.reduced("logsumexp", _as_given)


def _softmax(terms: Terms) -> Array:
    average = terms.reduced("sum", _averaging)
    # kernfold takes an average of nothing for an empty sum.
    if terms.restriction is None:
        return average if terms.shape[-1] else average * math.nan
    is_empty = terms.restriction.empty_rows
    if not is_empty.any():
        return average
    return terms.arrays.xp.where(_beside(terms, is_empty[:, None], average), math.nan, average)


def shifted_sums(terms: Terms, with_total: bool = False) -> Array:
    """The largest score, then the weighted sums of the exponentials less that; if asked, the plain sum first."""
    xp, how, (formula, *weights) = terms.arrays.xp, dict(terms.how), terms.lazies()
    largest = _padded(formula, not (terms.restriction or terms.shape[-1])).max(-2, device=how.get("device"))
    growth = (formula - kf.rows(xp.where(xp.isfinite(largest), largest, 0))).exp()
    parts = [growth] * (with_total or not weights) + [growth * weight for weight in weights]
    return xp.concatenate([largest, kf.concat(parts, -1).sum(-2, **how)], -1)


def _padded(lazy: LazyArray, is_short: bool) -> LazyArray:
    """On a pair set, short rows are padded rather than refused."""
    return lazy.on(kf.pairs.band(None, None)) if is_short else lazy


def _for_selection(is_list: bool, is_short: bool, formula: LazyArray) -> LazyArray:
    return _padded(formula.sum(-1) if is_list and formula.shape[-1] == 1 else formula, is_short)


def _first_visited(terms: Terms, names: tuple[str, ...], **options: Any) -> list[Any]:
    """Ties go to the lowest index, so the columns are put in the order in which the ranges list them."""
    assert terms.restriction
    lazy = _for_selection("k" in options, False, *terms.lazies(is_restricted=False))
    xp, axis = terms.arrays.xp, len(terms.shape) - 1
    best: list[Array] = []
    for columns, pairs in terms.restriction.visits():
        results = kf.take(lazy, columns, axis).on(pairs).reduce(names, axis, **dict(terms.how), **options)
        *values, places = results[0] if "k" in options else results
        found = [*values, _beside(terms, columns, places)[places]]
        best = [xp.where(places < 0, old, new) for old, new in zip(best or [*values, places], found, strict=True)]
    return [best] if "k" in options else best


def _selection(*names: str, kept: slice = slice(None)) -> Callable[[Terms], Any]:
    """`names` are kernfold's reductions, of whose results those are `kept`."""
    is_list, has_index = names == ("kmin",), names[-1] not in ("min", "max")

    def run(terms: Terms) -> Any:
        restriction, length, options = terms.restriction, terms.shape[-1], {"k": terms.k} if is_list else {}
        is_short = not restriction and (length < terms.k if is_list else not (length or has_index))
        if has_index and restriction and not restriction.is_ascending:
            found = _first_visited(terms, names, **options)
        else:
            found = terms.reduced(names, partial(_for_selection, is_list, is_short), **options)
        results = [*(found[0] if is_list else found)]
        if has_index and (restriction or is_short):
            results[-1] = results[-1].clip(min=0)
        results = results[kept]
        return results[0] if len(results) == 1 else tuple(results)

    return run


class Reduction(NamedTuple):
    run: Callable[[Terms], Any]
    is_sum: bool = False
    # Whether it takes a scalar, and perhaps a weight as its second formula.
    is_of_exponentials: bool = False
    needs_weight: bool = False
    needs_k: bool = False


REDUCTIONS: Final[dict[str, Reduction]] = {
    "Sum": Reduction(_sum, is_sum=True),
    **{name: Reduction(_selection(name.lower())) for name in ("Min", "Max", "ArgMin", "ArgMax")},
    "Min_ArgMin": Reduction(_selection("min", "argmin")),
    "Max_ArgMax": Reduction(_selection("max", "argmax")),
    "KMin": Reduction(_selection("kmin", kept=slice(1)), needs_k=True),
    "ArgKMin": Reduction(_selection("kmin", kept=slice(1, 2)), needs_k=True),
    "KMin_ArgKMin": Reduction(_selection("kmin"), needs_k=True),
    "LogSumExp": Reduction(_logsumexp, True, True),
    "LogSumExpWeight": Reduction(_logsumexp, True, True),
    "SumSoftMaxWeight": Reduction(_softmax, True, True, needs_weight=True),
    "SoftMax": Reduction(_softmax, True, True, needs_weight=True),
    "Max_SumShiftExp": Reduction(shifted_sums, True, True),
    "Max_SumShiftExpWeight": Reduction(shifted_sums, True, True),
}
