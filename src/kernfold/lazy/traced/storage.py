"""A program as text, for saved modules. It names public functions alone, and so outlives changes to the compiler."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Final, NamedTuple

import numpy as np
import torch

from kernfold.formula.dtypes import WORKING
from kernfold.frameworks.torch_op import as_tensor
from kernfold.lazy.terms import dtype_name
from kernfold.lazy.traced.program import SETTINGS, Instruction, Program, is_known

VERSION: Final = 1

_DEEPEST: Final = 64


class Stored(NamedTuple):
    """It reads so many tensors and sizes."""

    program: Program
    tensors: int
    sizes: int


def written(program: Program, tensors: list[Any], sizes: list[Any]) -> str:
    """The tensors and symbolic sizes that `program` holds are added to the lists, and only their places written."""

    def place_among(known: list[Any], value: Any) -> int:
        if not any(each is value for each in known):
            known.append(value)
        return next(at for at, each in enumerate(known) if each is value)

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return {"numpy": [dtype_name(value.dtype), list(value.shape), plain(value.ravel().tolist())]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [*map(plain, value)]
        if isinstance(value, dict):
            return {"named": plain([*map(list, value["named"])])} if "named" in value else dict(value)
        if isinstance(value, torch.SymFloat):
            value = as_tensor(value, torch.device("cpu"))
        if isinstance(value, torch.Tensor | torch.SymInt):
            kind, known = ("tensor", tensors) if isinstance(value, torch.Tensor) else ("size", sizes)
            return {kind: place_among(known, value)}
        if isinstance(value, torch.dtype | np.dtype | type):
            return dtype_name(value)
        if isinstance(value, torch.device):
            return str(value)
        if isinstance(value, tuple | range):
            return {"tuple": plain(list(value))}
        if isinstance(value, slice):
            return {"slice": plain([value.start, value.stop, value.step])}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if value is ...:
            return {"ellipsis": []}
        raise TypeError(f"Cannot store a {type(value).__name__} in a formula. Pass a tensor, a number or a list.")

    def named(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: plain(value) for name, value in values.items()}

    if any(name == "pairs.held" for name, *_ in program):
        raise NotImplementedError(
            "A pair set was built outside the function that is being stored. Build it within, from tensors."
        )
    calls = [
        [name, plain(list(args)), named(kwargs), list(uses), named(settings)]
        for name, args, kwargs, uses, settings in program
    ]
    whole = {"kernfold": VERSION, "tensors": len(tensors), "sizes": len(sizes), "calls": calls}
    return json.dumps(whole, separators=(",", ":"))


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _is_below(value: Any, bound: float) -> bool:
    return type(value) is int and 0 <= value < bound


def _array(dtype: Any, shape: Any, entries: Any) -> Any:
    _require(dtype in WORKING, "an array has an unknown dtype")
    return np.array(entries, dtype).reshape(shape)[()]


_BUILDERS: Final[dict[str, Callable[..., Any]]] = {
    "tuple": lambda *entries: entries,
    "slice": slice,
    "complex": lambda real, imag: complex(float(real), float(imag)),
    "ellipsis": lambda: ...,
    "numpy": _array,
    "named": lambda *items: {"named": [(str(name), value) for name, value in items]},
}


def _value(plain: Any, counts: Mapping[str, int], depth: int = 0) -> Any:
    _require(depth < _DEEPEST, "an argument is nested too deeply")
    if isinstance(plain, list):
        return [_value(each, counts, depth + 1) for each in plain]
    if not isinstance(plain, dict):
        return plain
    ((kind, content),) = plain.items()
    if kind in counts:
        _require(_is_below(content, counts[kind]), f"an argument names the {kind} {content!r:.20}, which is not there")
        return plain
    _require(kind in _BUILDERS and isinstance(content, list), f"an argument is of the unknown kind {kind!r:.40}")
    return _BUILDERS[kind](*_value(content, counts, depth + 1))


def _instruction(call: Any, position: int, counts: Mapping[str, int]) -> Instruction:
    _require(isinstance(call, list) and [*map(type, call)] == [str, list, dict, list, dict], "a call is malformed")
    name, args, kwargs, uses, settings = call
    _require(is_known(name) and name != "pairs.held", f"it calls {name!r:.40}, which kernfold does not have")
    _require(all(_is_below(use, position) for use in uses), "a call uses a result that does not come before it")
    _require(settings.keys() <= set(SETTINGS), "a call has an unknown setting")
    counts = {**counts, "use": len(uses)}
    args = _value(args, counts)
    _require(name[0] != "." or (args and isinstance(args[0], dict)), "a method is called on a constant")
    kwargs, settings = ({key: _value(value, counts) for key, value in each.items()} for each in (kwargs, settings))
    return name, args, kwargs, uses, settings


@lru_cache(maxsize=256)
def read(text: str) -> Stored:
    """The text may come from anyone. The functions that it calls check their own arguments, as for any caller."""
    try:
        whole = json.loads(text)
        _require(isinstance(whole, dict) and type(whole.get("kernfold")) is int, "it has no format version")
        _require(
            whole["kernfold"] == VERSION,
            f"it has the format {whole['kernfold']}, and this release reads {VERSION}. Upgrade kernfold",
        )
        _require(whole.keys() == {"kernfold", "tensors", "sizes", "calls"}, "it has other parts than it should")
        counts = {"tensor": whole["tensors"], "size": whole["sizes"]}
        _require(all(_is_below(count, 2**31) for count in counts.values()), "it miscounts its inputs")
        _require(isinstance(whole["calls"], list) and whole["calls"], "it calls nothing")
        program = [_instruction(call, at, counts) for at, call in enumerate(whole["calls"])]
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot load a stored kernfold formula: {error}.") from None
    return Stored(program, *counts.values())
