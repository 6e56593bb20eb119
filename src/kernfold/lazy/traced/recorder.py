"""Record calls. torch.compile traces this module, so it keeps to plain Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NoReturn

import numpy as np
import torch

from kernfold.frameworks.dynamo import hand_over, never_compiled
from kernfold.lazy.array import LazyArray
from kernfold.lazy.catalogue import FUNCTIONS
from kernfold.lazy.overrides import TopK
from kernfold.lazy.pair_set import PairSet
from kernfold.lazy.terms import Term
from kernfold.lazy.traced.entries import ACTIVITY, is_recording
from kernfold.lazy.traced.operator import emitted
from kernfold.lazy.traced.program import (
    LAZY,
    METHODS,
    OPERATORS,
    PROPERTIES,
    Instruction,
    Program,
    called,
    replayed,
    substituted,
)

# These give no array, which spares a replay to find that out.
_ALWAYS_LAZY: Final = frozenset(
    {"rows", "cols", "asarray", "row_index", "col_index", "where", ".on", ".T", ".data", ".shift", *FUNCTIONS}
    | {f".{name}" for name in (*FUNCTIONS, *OPERATORS) if "matmul" not in name and name != "__getitem__"}
) - {".__divmod__"}
# A tensor like the lazy array answers these.
_FACTS: Final = frozenset({".shape", ".ndim", ".dtype", ".device", ".size", ".numel", ".dim", ".is_complex"})
_GIVE_TWO: Final = frozenset({"kmin", "kmax", "topk", "slogdet", "indices", "__divmod__", "linalg.eigsh"})
# Their steps depend on values, or they take a function.
_NEED_VALUES: Final = frozenset(
    f"linalg.{name}" for name in ("solve", "lstsq", "logdet", "eigsh", "preconditioner", "from_function")
)

_scopes: Final[list[Mapping[str, Any]]] = []


class Scope:
    """Settings for the calls that are recorded within it."""

    def __init__(self, options: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given = {**dict(zip(options, args, strict=False)), **kwargs}
        if len(args) > 1 or any(name not in options for name in given):
            raise TypeError(f"This block takes only the options {options}, and all but the first by name.")
        self._given = {name: value for name, value in given.items() if value is not None}

    def __enter__(self) -> None:
        _scopes.append({**(_scopes[-1] if _scopes else {}), **self._given})

    def __exit__(self, *exception: object) -> None:
        _scopes.pop()


def _is_freezing() -> bool:
    return not torch.compiler.is_dynamo_compiling() and ACTIVITY.get() == "freezing"


def _refuse(reason: str) -> NoReturn:
    """Where the graph may break, the call then runs eagerly."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(reason)
    raise NotImplementedError(reason)


def _is_numpy_input(value: Any) -> bool:
    return torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray) and value.ndim > 0


class Step:
    """One call. `uses` are the steps whose results are among its arguments."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.name, self.settings = name, _scopes[-1] if _scopes else {}
        if _is_freezing() and not torch.is_grad_enabled():
            self.settings = {**self.settings, "no_grad": True}
        self.uses: list[Step] = []
        # Its result, once that has been needed outside a trace.
        self.built: Any = None
        self.args = tuple([self._noted(each) for each in args])
        self.kwargs = {key: self._noted(each) for key, each in kwargs.items()}

    def _noted(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            found = [self._noted(each) for each in value]
            return found if isinstance(value, list) else tuple(found)
        if isinstance(value, slice):
            return slice(self._noted(value.start), self._noted(value.stop), self._noted(value.step))
        if isinstance(value, dict):
            return {"named": [(key, self._noted(each)) for key, each in value.items()]}
        if isinstance(value, Recorded) and value._step is not None:
            step = value._step
        elif isinstance(value, PairSet):
            if value._pairs.source.shares_data:
                _refuse("A set of triples cannot be a part of a graph. Use it outside, or allow graph breaks.")
            name, args = value._as_call()
            step = Step(name, [torch.from_numpy(each) if _is_numpy_input(each) else each for each in args], {})
        elif _is_numpy_input(value):
            _refuse("torch.compile would treat this NumPy array as a tensor, whose rules differ. Pass a tensor.")
        elif isinstance(value, LAZY):
            _refuse("A lazy array was built outside the function that is being traced. Build it within, from tensors.")
        else:
            return value
        self.uses.append(step)
        return {"use": len(self.uses) - 1}

    def _needed(self, is_done: Callable[[Step], bool]) -> dict[Step, int]:
        """The positions of this step and those before it, as far back as those that are done."""
        positions: dict[Step, int] = {}
        pending = [self]
        while pending:
            top = pending[-1]
            if top in positions:
                pending.pop()
            elif missing := [step for step in top.uses if step not in positions and not is_done(top)]:
                pending += missing
            else:
                positions[top] = len(positions)
        return positions

    def _instruction(self, positions: Mapping[Step, int]) -> Instruction:
        return self.name, self.args, self.kwargs, [positions[step] for step in self.uses], self.settings

    def program(self) -> Program:
        positions = self._needed(lambda step: False)
        return [step._instruction(positions) for step in positions]

    def value(self) -> Any:
        """Each step runs once, so that two arrays on one pair set get the same set."""
        if self.built is None:
            positions = self._needed(lambda step: step.built is not None)
            program: Program = [
                step._instruction(positions) if step.built is None else ("input", [{"built": at}], {}, [], {})
                for step, at in positions.items()
            ]
            results = replayed(program, {"built": [step.built for step in positions]})
            for step, result in zip(positions, results, strict=True):
                step.built = result
        return self.built


def _item(step: Step, position: int) -> Step:
    return Step(".__getitem__", (Recorded(step), position), {})


def _delivered(outcome: Any, step: Step) -> Any:
    if outcome is None:
        return Recorded(step)
    if not isinstance(outcome, list | tuple):
        return outcome
    parts = [_delivered(each, _item(step, at)) for at, each in enumerate(outcome)]
    is_topk = step.name == ".topk" or (step.name == "override" and step.args[0] == "topk")
    return TopK(*parts) if is_topk else parts if isinstance(outcome, list) else tuple(parts)


def _expected(step: Step) -> Any:
    """The form of a result, by the name of the call alone."""
    name = step.args[0] if step.name == "override" else step.name.removeprefix(".")
    if name == "reduce":
        return (None,) * len(step.kwargs["names"] if "names" in step.kwargs else step.args[1])
    return (None, None) if name in _GIVE_TWO else None


def _pair_set(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recorded:
    """Of copies, since it is built only at a reduction. Its shift reads the cell itself, as outside a trace."""
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def copied(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        for original, copy in copies:
            if original is value:
                return copy
        copies.append((value, value.detach().clone()))
        return copies[-1][1]

    named = {key: substituted(value, copied) for key, value in kwargs.items()}
    pairs = Recorded(Step(name, substituted(args, copied), named))
    cell = args[3] if name == "pairs.within" and len(args) > 3 else kwargs.get("cell")
    return Recorded(Step("pairs.with_cell", (pairs, cell), {})) if isinstance(cell, torch.Tensor) else pairs


def record(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        from kernfold.lazy.traced import compiled  # noqa: F401
    if name == ".size" and _is_freezing():
        return lambda dim=None: args[0].shape if dim is None else args[0].shape[dim]
    if name in _FACTS and not _is_freezing():
        if isinstance(blank := record("blank", args[:1], {}), Recorded):
            return None
        member = getattr(blank, name[1:])
        return member if name[1:] in PROPERTIES else member(*args[1:], **kwargs)
    if name.startswith("pairs.") and not _is_freezing():
        return _pair_set(name, args, kwargs)
    if name in _NEED_VALUES and (torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()):
        _refuse(f"kf.{name} cannot be a part of a compiled or exported graph. Call it outside, or allow graph breaks.")
    step = Step(name, args, kwargs)
    if name in _ALWAYS_LAZY or name.startswith("pairs."):
        return Recorded(step)
    if _is_freezing():
        return _delivered(_expected(step), step)
    return _delivered(emitted(step.program()), step)


def _real(value: Any) -> Any:
    return value._value() if isinstance(value, Recorded) else value


class Recorded(LazyArray):
    """Stands for a lazy array, an operator or a pair set. Once the trace is over, it builds that and acts as it."""

    def __init__(self, step: Step | Term) -> None:
        """A term comes from a method of the base class that was called through that class."""
        self._step = step if isinstance(step, Step) else None
        self._lazy = None if isinstance(step, Step) else LazyArray(step)

    def _value(self) -> Any:
        return self._lazy if self._step is None else self._step.value()

    @property
    def _term(self) -> Any:  # type: ignore[override]
        return getattr(self._value(), "_term", self._value())

    @property
    def _pairs(self) -> Any:
        return getattr(self._value(), "_pairs", None)

    def __len__(self) -> int:
        if not is_recording():
            return len(self._value())
        if not torch.compiler.is_dynamo_compiling() and (_is_freezing() or torch._C._is_tracing()):
            raise TypeError(
                "len() would fix one size in a graph that serves any. Use .shape[0], for a set of .indices()[0]."
            )
        length: int = record("as_long_as", (self,), {}).shape[0]
        return length

    def __bool__(self) -> NoReturn:
        raise TypeError("A recorded array has no truth value. Select with kf.where.")

    def __iter__(self) -> NoReturn:
        raise TypeError("Cannot unpack or iterate over a recorded value, whose length is not known. Index it.")

    def __repr__(self) -> str:
        return "LazyArray(recorded)" if is_recording() else repr(self._value())


def _member(name: str) -> Any:
    @never_compiled
    def member(*args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return record(name, args, kwargs)
        return called(name, substituted(args, _real), {key: substituted(each, _real) for key, each in kwargs.items()})

    return member


for _name in METHODS:
    setattr(Recorded, _name, _member(f".{_name}"))
for _name in PROPERTIES:
    setattr(Recorded, _name, property(_member(f".{_name}")))
never_compiled(Recorded.__len__)
hand_over()
