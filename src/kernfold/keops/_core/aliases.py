"""The declarations of a formula's arguments, such as "x = Vi(3)"."""

import re
from collections.abc import Sequence
from typing import Final

from kernfold.keops._core.nodes import COLS, PARAMETER, ROWS, Variable, symbol
from kernfold.keops._core.parser import nearest

_ALIAS: Final = re.compile(r"(?:([^\W\d]\w*)=)?(\w+)\((\d+(?:,\d+)*)\)")
_CATEGORIES: Final = {"Vi": ROWS, "Vj": COLS, "Pm": PARAMETER}
_OBSOLETE: Final = {"Vx": "Vi", "Vy": "Vj"}


def parse_alias(text: str, position: int) -> tuple[str | None, Variable]:
    """Its name, if it has one, and its variable. `position` is its place in the list."""
    match = _ALIAS.fullmatch("".join(text.split())) if isinstance(text, str) else None
    if match is None:
        raise ValueError(
            f"Cannot read alias {position}, {text!r}. Write it as 'x = Vi(3)', 'x = Vj(1,3)' or 'Var(1,3,2)'."
        )
    name, kind, numbers = match[1], _OBSOLETE.get(match[2], match[2]), [*map(int, match[3].split(","))]
    if kind == "Var" and len(numbers) == 3:
        return name, symbol(*numbers)
    if kind in _CATEGORIES and len(numbers) <= 2:
        return name, symbol(numbers[0] if len(numbers) == 2 else position, numbers[-1], _CATEGORIES[kind])
    if kind in ("Var", *_CATEGORIES):
        forms = "Var(position,size,category)" if kind == "Var" else f"{kind}(size) or {kind}(position,size)"
        raise ValueError(f"Alias {position}, {text!r}, must be {forms}.")
    hint = nearest(kind, ["Var", *_CATEGORIES])
    raise ValueError(f"Alias {position}, {text!r}, has the unknown kind {kind!r}. The nearest known one is {hint!r}.")


def parse_aliases(texts: Sequence[str]) -> tuple[dict[str, Variable], list[Variable]]:
    """Those that have names, and all of them. Of two with one name, the later counts."""
    found = [parse_alias(text, position) for position, text in enumerate(texts)]
    return {name: variable for name, variable in found if name}, [variable for _, variable in found]
