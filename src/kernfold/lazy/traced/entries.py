"""The functions whose calls can be recorded, and whether they are now."""

import functools
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Final, Literal, TypeVar, cast

from kernfold.frameworks import announced
from kernfold.frameworks.dynamo import never_compiled

Function = TypeVar("Function", bound=Callable[..., Any])

# By the names that stored programs know them by.
ENTRIES: Final[dict[str, Callable[..., Any]]] = {}
# What this thread is doing, beyond what torch knows of.
ACTIVITY: Final = ContextVar[Literal["", "freezing", "replaying"]]("kernfold.tracing", default="")


def is_recording() -> bool:
    torch: Any = sys.modules.get("torch")
    # It is None while torch is being imported.
    if (compiler := getattr(torch, "compiler", None)) is None:
        return False
    if activity := ACTIVITY.get():
        return activity == "freezing"
    return bool(torch._C._is_tracing() or compiler.is_exporting())


def _surely() -> bool:
    return True


# torch.compile traces this in its place. It would otherwise copy all of `sys.modules`, which changes as it does so.
vars(is_recording)["_torchdynamo_inline"] = _surely


def recordable(name: str) -> Callable[[Function], Function]:
    """A name that starts with a dot is that of a method."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def entry(*args: Any, **kwargs: Any) -> Any:
            if is_recording():
                # torch.compile carries out an import as it traces, and so can come across our operators.
                from kernfold.lazy.traced import recorder

                return recorder.record(name, args, kwargs)
            return function(*args, **kwargs)

        if not name.startswith("."):
            ENTRIES[name] = function
        return cast(Function, never_compiled(entry))

    return decorate


def make_recordable(namespace: dict[str, Any], names: Iterable[str], prefix: str = "") -> None:
    for name in names:
        namespace[name] = entry = recordable(prefix + name)(namespace[name])
        # Pickle looks for it there, and the module that defined the function may hold just the plain one.
        entry.__module__ = namespace["__name__"]


def recordable_scope(function: Function, *options: str) -> Function:
    """For a context manager that sets these `options`, in the order of its arguments."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if is_recording():
            from kernfold.lazy.traced import recorder

            return recorder.Scope(options, args, kwargs)
        return announced(function(*args, **kwargs))

    entry.__module__ = "kernfold"
    return cast(Function, never_compiled(entry))
