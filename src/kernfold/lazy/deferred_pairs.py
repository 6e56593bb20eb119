"""Constructors of pair sets on arrays that are only being traced."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple, cast

import numpy as np

from kernfold import frameworks
from kernfold.frameworks.place import Place
from kernfold.lazy import terms
from kernfold.lazy.pair_set import PairSet, as_size
from kernfold.lazy.traced.entries import Function
from kernfold.sparse.deferred import Deferred, Recipe, Traits
from kernfold.sparse.source import Pairs, Size, Source


class _Slot(NamedTuple):
    position: int


# The passes of one step come with the same values. Addresses would not tell: compiled graphs reuse their memory.
_latest: Final[deque[tuple[Any, Sequence[Any], Source]]] = deque(maxlen=4)


def _built(key: Any, arrays: Sequence[Any], build: Callable[[Sequence[Any]], PairSet]) -> Source:
    infos = [terms.as_array(array)[1] for array in arrays]
    for known, copies, source in list(_latest)[::-1]:
        if known == (key, infos) and all((copy == array).all() for copy, array in zip(copies, arrays, strict=True)):
            return source
    copies = [
        place.xp.asarray(place.detached(array), copy=True) for array, (place, _, _) in zip(arrays, infos, strict=True)
    ]
    pairs: Pairs = build(copies)._pairs
    _latest.append(((key, infos), copies, pairs.source))
    return pairs.source


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list) or type(value) is tuple:
        found = [_each(each, change) for each in value]
        return found if isinstance(value, list) else tuple(found)
    return change(value)


def _deferred(constructor: Callable[..., PairSet], given: Mapping[str, Any], traits: Traits, place: Place) -> Deferred:
    arrays: list[Any] = []
    slots: dict[int, _Slot] = {}

    def slot(value: Any) -> Any:
        if kind := frameworks.symbolic_kind(value):
            return kind(value)
        # The spelling of these says all about them.
        if value is None or isinstance(value, int | float | str | range | np.generic):
            return value
        if id(value) not in slots:
            array, (home, _, _) = terms.as_array(value)
            slots[id(value)] = _Slot(len(arrays))
            arrays.append(array if home.framework == place.framework else place.from_host(home.to_host(array)))
        return slots[id(value)]

    template = {name: _each(value, slot) for name, value in given.items() if name != "shape"}
    spelled = f"{constructor.__name__}({template})"

    def build(size: Size, found: Sequence[Any]) -> Source:
        def call(copies: Sequence[Any]) -> PairSet:
            options = {
                name: _each(value, lambda each: copies[each.position] if isinstance(each, _Slot) else each)
                for name, value in template.items()
            }
            return constructor(**options, **({"shape": size} if "shape" in given else {}))

        return _built((spelled, size), found, call)

    return Deferred(Recipe(spelled, build), arrays, traits)


def deferrable(traits_of: Callable[..., Traits]) -> Callable[[Function], Function]:
    """`traits_of` takes the constructor's arguments by name, with a size or None for `shape`."""

    def decorate(constructor: Function) -> Function:
        signature = inspect.signature(constructor)

        @functools.wraps(constructor)
        def either(*args: Any, **kwargs: Any) -> PairSet:
            values = [
                each for value in (*args, *kwargs.values()) for each in (value if type(value) is tuple else [value])
            ]
            if (place := frameworks.tracing_place(values)) is None:
                return cast(PairSet, constructor(*args, **kwargs))
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = dict(bound.arguments)
            if given.get("shape") is not None:
                given["shape"] = as_size(given["shape"])
            source = _deferred(constructor, given, traits_of(**given), place)
            cell = given.get("cell")
            return PairSet(Pairs(source), place, None if cell is None else terms.as_array(cell, place)[0])

        return cast(Function, either)

    return decorate
