"""Reductions whose formula is built once, for calls so small that building it would be much of their time."""

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Final, NoReturn

from kernfold import frameworks
from kernfold.formula.dtypes import COMPLEXES, INEXACT, real_of
from kernfold.frameworks.dynamo import never_compiled
from kernfold.lazy import reduce, terms
from kernfold.lazy.array import LazyArray, checked_options
from kernfold.lazy.inputs import is_array_like
from kernfold.lazy.jobs import Options
from kernfold.lazy.operators import unwrap
from kernfold.lazy.pair_set import PairSet
from kernfold.lazy.stand_in import StandIn, revealed
from kernfold.lazy.terms import Term
from kernfold.lazy.traced.entries import is_recording
from kernfold.runtime.settings import Using, changed
from kernfold.sparse.deferred import Deferred, Detached, Recipe, Traits
from kernfold.sparse.source import Pairs

_MOST_PLANS: Final = 64


def _described(value: Any) -> object:
    """All that a plan depends on."""
    if type(value) is PairSet:
        return type(source := value._pairs.source), source.shape, source.repeats, value._pairs.turned
    return None if type(value) is float else frameworks.inspect(value)


def _is_guest(value: Any) -> bool:
    return not (isinstance(value, LazyArray) or frameworks.inspect(value)) and is_array_like(value)


def _without_pairs(given: PairSet, at: int) -> PairSet:
    """It has the shape alone, so that a plan holds no tables."""
    source = given._pairs.source
    traits = Traits(source.name, source.shape, source.repeats, source.has_ranges)
    return PairSet(Pairs(Deferred(Recipe(f"input {at}", _never_built), (), traits), given._pairs.turned), given._place)


def _never_built(*_: object) -> NoReturn:
    raise TypeError("A pair set has left the prepared function that it was an input of.")


def _stand_ins(inputs: Sequence[Any]) -> list[Any]:
    infos = [*map(frameworks.inspect, inputs)]
    for at, (each, info) in enumerate(zip(inputs, infos, strict=True)):
        if not (info or isinstance(each, Real | PairSet)):
            raise TypeError(f"Input {at} must be a pair set, an array or a real number, not a {type(each).__name__}.")
    arrays = [info for info in infos if info]
    if not arrays:
        raise TypeError("A prepared reduction needs an array among its inputs, to set its dtype and device.")
    place, floats = arrays[0][0], [real_of(dtype) for _, _, dtype in arrays if dtype in INEXACT]
    dtype = functools.reduce(place.common_dtype, floats) if floats else place.default_float()

    def stand_in(at: int) -> Any:
        if isinstance(each := inputs[at], PairSet):
            return _without_pairs(each, at)
        return StandIn(each) if infos[at] else LazyArray(terms.run_time_number(dtype, place))

    return [*map(stand_in, range(len(inputs)))]


class _Plan:
    """For inputs of certain shapes, dtypes and devices. It holds none of them."""

    def __init__(
        self, formula: Any, stand_ins: Sequence[Any], names: Sequence[str], axis: int, options: Options
    ) -> None:
        term, weights = map(unwrap, formula if isinstance(formula, tuple) and len(formula) == 2 else (formula, None))
        if not isinstance(term, Term):
            raise TypeError(f"A prepared function must return a lazy array, not a {type(term).__name__}.")
        self._jobs, call = reduce.first_pass(term, names, axis, options._replace(weights=weights))
        sets = {each._pairs.source: at for at, each in enumerate(stand_ins) if isinstance(each, PairSet)}
        self._set = sets.get(call.pairs.source) if call.pairs else None
        if self._set is not None and "mean" in names:
            raise ValueError("prepare takes no mean over a pair set that is an input. Divide a sum by a count.")
        places = {id(revealed(unwrap(each))): at for at, each in enumerate(stand_ins)}
        sources = [places.get(id(leaf), places.get(id(leaf.held))) for leaf in call.leaves]
        for slot in call.problem.array_slots:
            if sources[slot] is None or len(call.leaves[slot].step[2][0]) == 2:
                raise ValueError(
                    f"A prepared formula reads an array of shape {call.leaves[slot].info[1]} that is not an input "
                    "as it was given, or has a value for each pair. Compute, reshape or slice it first, and pass it in."
                )
        self._arrays = [(slot, sources[slot]) for slot in call.problem.array_slots]
        self._numbers = [pair for pair in enumerate(sources) if pair[1] is not None and pair not in self._arrays]
        self._complex = [slot for slot, _ in self._arrays if call.leaves[slot].dtype in COMPLEXES]
        fixed = [operand if source is None else None for operand, source in zip(call.operands, sources, strict=True)]
        self._call = call._replace(operands=fixed, leaves=[])
        # The jobs refer to the terms.
        for each in terms.walk(*[root for root in (term, weights) if isinstance(root, Term)]):
            if each.step[0] == "array" and id(each.held) in places:
                each.held = None

    def check_set(self, inputs: Sequence[Any]) -> None:
        if self._set is not None:
            inputs[self._set]._pairs.source.check_serves(self._call.problem)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        call, pairs, extent = self._call, self._call.pairs, self._call.extent
        if self._set is not None and pairs:
            pairs, extent = Detached(pairs.turned, inputs[self._set]._pairs.source).built((), extent)
        place, operands = call.place, call.operands.copy()
        for slot, source in self._arrays:
            operands[slot] = inputs[source]  # type: ignore[index]
        for slot, source in self._numbers:
            operands[slot] = float(inputs[source])  # type: ignore[index]
        for slot in self._complex:
            operands[slot] = place.as_real(operands[slot])
        for slot in call.detached:
            operands[slot] = place.detached(operands[slot])
        results = place.fold(call.problem, extent, operands, call.gpu, pairs)
        return reduce.finished(self._jobs, call.picked(results), call)


def prepare(
    function: Callable[..., Any], reduction: str | Sequence[str], axis: int, **options: Any
) -> Callable[..., Any]:
    """A function of arrays, numbers and a pair set that gives `function(*inputs).reduce(reduction, axis, **options)`.

    `function` runs once for each set of shapes, dtypes and devices. It gets the numbers as lazy floats of shape (1, 1),
    and for the arrays stand-ins that only lazy operations take. It returns a lazy array that reads no other arrays, or
    for "logsumexp" perhaps that and weights.

    `reduction` is a name other than "prod", which gives one result, or a list, which gives a tuple. `axis` is one pair
    axis.
    """
    is_one = isinstance(reduction, str)
    names = (reduction,) if isinstance(reduction, str) else tuple(reduction)
    if "prod" in names or "weights" in options or type(axis) is not int:
        raise ValueError("prepare takes one pair axis, and any reduction but prod. Return weights from the function.")
    given = dict(options)
    settings = [options.pop(name, None) for name in ("prune", "rtol", "precision")]
    chosen = checked_options("prepare", options)
    plans: dict[tuple[object, ...], _Plan] = {}

    def recorded(*inputs: Any) -> Any:
        formula = function(*inputs)
        lazy, weights = formula if isinstance(formula, tuple) else (formula, None)
        results = lazy.reduce(list(names), axis, weights=weights, **given)
        return results[0] if is_one else results

    def prepared(*inputs: Any) -> Any:
        if (plan := plans.get(key := tuple(map(_described, inputs)))) is None:
            if any(map(_is_guest, inputs)):
                return prepared(*[terms.as_array(each)[0] if _is_guest(each) else each for each in inputs])
            if any(isinstance(each, PairSet) and isinstance(each._pairs.source, Deferred) for each in inputs):
                return recorded(*inputs)
            stand_ins = _stand_ins(inputs)
            formula = function(*stand_ins)
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plan = _Plan(formula, stand_ins, names, axis, chosen)
            plan.check_set(inputs)
            plans[key] = plan
        results = plan.run(inputs)
        return results[0] if is_one else tuple(results)

    def with_settings(*inputs: Any) -> Any:
        with Using(changed(*settings)):
            return prepared(*inputs)

    changed(*settings)
    run = prepared if all(each is None for each in settings) else with_settings

    @never_compiled
    def either(*inputs: Any) -> Any:
        return recorded(*inputs) if is_recording() else run(*inputs)

    return either
