"""Pickling and copying of operators, with no recursion however deep they or their formulas nest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernfold.lazy.terms import Term, walk

_Record = tuple[type, dict[str, Any]]


class _Earlier(NamedTuple):
    position: int


def _swapped(value: Any, kind: type, swap: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return swap(value)
    return type(value)(_swapped(each, kind, swap) for each in value) if type(value) in (list, tuple) else value


# Pickles name this function and `_Earlier`.
def _rebuilt(_terms: Sequence[Term], records: Sequence[_Record]) -> Any:
    built: list[Any] = []
    for cls, state in records:
        made: Any = object.__new__(cls)
        for name, value in state.items():
            setattr(made, name, _swapped(value, _Earlier, lambda earlier: built[earlier.position]))
        built.append(made)
    return built[-1]


class Nested:
    """An attribute may be a term, or hold others of this kind, also within lists and tuples."""

    def __reduce__(self) -> tuple[Any, ...]:
        places: dict[int, _Earlier] = {}
        roots: list[Term] = []
        records: list[_Record] = []
        pending = [self]
        while pending:
            if id(top := pending[-1]) in places:
                pending.pop()
                continue
            parts: list[Nested] = []
            _swapped([*vars(top).values()], Nested, parts.append)
            if missing := [part for part in parts if id(part) not in places]:
                pending += missing
                continue
            state = {name: _swapped(value, Nested, lambda part: places[id(part)]) for name, value in vars(top).items()}
            roots += [value for value in state.values() if isinstance(value, Term)]
            places[id(top)] = _Earlier(len(records))
            records.append((type(top), state))
        # Pickle meets each term after its arguments, and only refers to them.
        return _rebuilt, (walk(*roots), records)
