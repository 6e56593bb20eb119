"""Replay a program within torch's graphs: as it is while compiling, and as an operator where the graph is stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

import torch

from kernfold.frameworks.dynamo import hand_over, never_compiled
from kernfold.frameworks.torch_op import LIBRARY, TRANSFORMS_KEY, keep_out_of_cache
from kernfold.frameworks.torch_state import is_traced
from kernfold.lazy.traced import storage
from kernfold.lazy.traced.program import LAZY, Program, replayed, substituted
from kernfold.runtime.settings import Settings, Using

# What a traced program does not set is left to the settings of the call that runs the graph.
_UNSET: Final = Settings(None, None, None)  # type: ignore[arg-type]


def _tensor_or_none(value: Any) -> torch.Tensor | None:
    if not isinstance(value, (torch.Tensor, *LAZY)):
        # Of this kind, so that torch.compile may break the graph.
        raise NotImplementedError(
            f"A traced call must give tensors, not a {type(value).__name__}. Build the formula from tensors."
        )
    return value if isinstance(value, torch.Tensor) else None


def _outcome(program: Program, given: Any = None) -> Any:
    """A tensor, None for what stays lazy, or a tuple of those."""
    if not is_traced():
        return substituted(replayed(program, given)[-1], _tensor_or_none)
    with Using(_UNSET):
        outcome = substituted(replayed(program, given)[-1], _tensor_or_none)
    _forget_lengths(_flat(outcome))
    return outcome


def _flat(outcome: Any) -> list[Any]:
    return [each for part in outcome for each in _flat(part)] if isinstance(outcome, list | tuple) else [outcome]


@never_compiled
def _replay(text: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    keep_out_of_cache()
    stored = storage.read(text)
    if (len(tensors), len(sizes)) != stored[1:]:
        raise ValueError(
            f"This stored kernfold formula takes {stored.tensors} tensors and {stored.sizes} sizes, "
            f"not {len(tensors)} and {len(sizes)}."
        )
    results = _flat(_outcome(stored.program, {"tensor": tensors, "size": sizes}))
    if any(result is None for result in results):
        raise TypeError("A frozen function must return tensors, not a lazy array. Reduce it within the function.")
    # An operator must not return its own input.
    return [result.clone() if any(result is each for each in tensors) else result for result in results]


LIBRARY.define(  # type: ignore[no-untyped-call]
    "replay(str program, Tensor[] tensors, SymInt[] sizes) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,)
)
for _key in ("CompositeImplicitAutograd", TRANSFORMS_KEY):
    LIBRARY.impl("replay", _replay, _key)  # type: ignore[no-untyped-call]
hand_over()


def _forget_lengths(but_those_of: Sequence[torch.Tensor | None]) -> None:
    """torch expects each length that depends on values to show in a result. That of a pair set often does not."""
    if shapes := getattr(torch._guards.detect_fake_mode(), "shape_env", None):
        lengths: list[Any] = [length for each in but_those_of if each is not None for length in each.shape]
        shown = {length.node.expr for length in lengths if isinstance(length, torch.SymInt)}
        shapes.pending_fresh_unbacked_symbols[:] = [
            each for each in shapes.pending_fresh_unbacked_symbols if each in shown
        ]


@contextmanager
def _off_the_record() -> Iterator[None]:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with disable_proxy_modes_tracing():
            yield
        _forget_lengths([])
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@never_compiled
def emitted(program: Program) -> Any:
    """`_outcome`, in the graph that is being made."""
    if not (torch._C._is_tracing() or torch.compiler.is_exporting()):
        return _outcome(program)
    tensors: list[Any] = []
    sizes: list[Any] = []
    text = storage.written(program, tensors, sizes)
    with _off_the_record():
        outcome = _outcome(program)
    if all(each is None for each in _flat(outcome)):
        return outcome
    results = iter(torch.ops.kernfold.replay.default(text, tensors, sizes))
    return substituted(outcome, lambda _: next(results))
