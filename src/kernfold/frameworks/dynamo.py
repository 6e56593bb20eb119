"""Keep torch.compile out of our own code. Nothing here imports torch."""

import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_pending: set[CodeType] = set()


def hand_over() -> None:
    """Tell torch, if it has been imported, which frames to leave alone."""
    frames = getattr(getattr(getattr(sys.modules.get("torch"), "_C", None), "_dynamo", None), "eval_frame", None)
    while frames and _pending:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(_pending.pop(), frames._FrameExecStrategy(skip, skip))


def never_compiled(function: Function) -> Function:
    """Where it is not traced as a part of its caller, it runs eagerly, and so does all that it calls."""
    _pending.add(function.__code__)
    return function


def never_traced(function: Function) -> Function:
    """A call of it breaks the graph, and runs eagerly."""
    vars(never_compiled(function))["_torchdynamo_disable"] = True
    return function


def methods_never_traced(cls: type) -> None:
    """`never_traced` for the methods and properties of a class and its bases."""
    for owner in cls.__mro__:
        for member in vars(owner).values():
            if isinstance(function := member.fget if isinstance(member, property) else member, FunctionType):
                never_traced(function)
    hand_over()
