"""The names and options under which NumPy, SciPy and torch ask for elementwise functions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kernfold.lazy import terms
from kernfold.lazy.array import LazyArray
from kernfold.lazy.catalogue import FUNCTIONS

AnyFunction = Callable[..., Any]


def _add(x: Any, y: Any, /, *, alpha: float = 1) -> Any:
    return _operator("add", x, y if alpha == 1 else alpha * y)


def _subtract(x: Any, y: Any, /, *, alpha: float = 1) -> Any:
    return _operator("sub", x, y if alpha == 1 else alpha * y)


def _operator(name: str, x: Any, y: Any) -> Any:
    return getattr(x, f"__{name}__")(y) if isinstance(x, LazyArray) else getattr(y, f"__r{name}__")(x)


def _divide(x: Any, y: Any, /, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "floor"):
        raise TypeError(f"Lazy arrays do not support rounding_mode={rounding_mode!r}. Use 'floor', or kf.trunc(x / y).")
    return _operator("floordiv" if rounding_mode else "truediv", x, y)


def _relu(x: LazyArray, /, inplace: bool = False) -> LazyArray:
    if inplace:
        raise TypeError("Lazy arrays do not support `relu` in place. Leave out inplace=True.")
    return x.relu()


def _refusing_other_options(function: AnyFunction, name: str) -> AnyFunction:
    def checked(*args: Any, **options: Any) -> Any:
        for option in options:
            known = inspect.signature(function).parameters.get(option)
            if known is None or known.kind is known.POSITIONAL_ONLY:
                raise TypeError(f"Lazy arrays do not support `{name}` with `{option}=`. Leave it out.")
        return function(*args, **options)

    return checked


def foreign_functions(own: Mapping[str, AnyFunction]) -> dict[str, AnyFunction]:
    """Each foreign name and its function, given kernfold's functions by their own names."""

    def softplus(x: LazyArray, /, beta: float = 1, threshold: float = 20) -> Any:
        scaled = x if beta == 1 else x * beta
        return own["where"](scaled > threshold, x, scaled.softplus() if beta == 1 else scaled.softplus() / beta)

    def clip(x: Any, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:  # noqa: A002
        return own["clip"](x, a_min if min is None else min, a_max if max is None else max)

    functions = dict(own)
    functions.update(add=_add, subtract=_subtract, divide=_divide, relu=_relu, softplus=softplus, clip=clip)
    found = {
        alias: functions[name]
        for name, (manual, _) in FUNCTIONS.items()
        for alias in (name, manual.reference, *manual.aliases.split())
        if alias
    }
    # torch's `equal` compares whole tensors. NumPy's arrives as "eq".
    del found["equal"]
    found |= {f"special_{alias}": function for alias, function in found.items()}
    found |= {
        "where": own["where"],
        "clamp_min": lambda x, /, min: own["clip"](x, min),  # noqa: A006
        "clamp_max": lambda x, /, max: own["clip"](x, None, max),  # noqa: A006
        "rint": lambda x, /: LazyArray(terms.floating(x._term)).round(),
    }
    return {name: _refusing_other_options(function, name) for name, function in found.items()}
